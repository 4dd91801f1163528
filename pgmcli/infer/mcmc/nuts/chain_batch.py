"""Run independent NUTS chains in groups that fill the SIMD lanes of the gradient kernel."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike

from pgmcli.expr.graph import Array
from pgmcli.infer.mcmc.driver import CHUNK_NANOSECONDS
from pgmcli.infer.mcmc.nuts import trajectory
from pgmcli.infer.mcmc.nuts.metric import Metric
from pgmcli.native.python_subset import xoshiro
from pgmcli.native.python_subset.statements import compile_function
from pgmcli.native.python_subset.types import ForeignFunction
from pgmcli.runtime.budget import Budget
from pgmcli.target.draws import SampleStats
from pgmcli.target.protocols import CHAIN_LANES, Target

NUTS_CHAIN_COUNT = 8
MAX_WINDOW_VALUES = 1 << 22  # per chain


@dataclass(frozen=True)
class AdaptationWindow:
    """The draws of one chain in one warm-up window."""

    points: Array
    gradients: Array
    log_densities: Array

    @classmethod
    def from_points(cls, target: Target, points: Array) -> AdaptationWindow:
        """Evaluate `target` at `points`, omitting those with a non-finite log density or gradient."""
        results = target.get_lane_kernel()(points)
        finite_mask = np.isfinite(results).all(axis=1)
        return cls(points[finite_mask], results[finite_mask, 1:], results[finite_mask, 0])

    def get_state(self, row: int) -> Array:
        return np.hstack([self.points[row], self.gradients[row], self.log_densities[row]])


class ChainBatch:
    """A batch of NUTS chains, whose draws are independent of the thread count and the chunk sizes."""

    chain_count = NUTS_CHAIN_COUNT
    walker_count = 1
    checkpointed = ("chains", "draw_count", "steps_per_draw")

    def __init__(self, target: Target, metrics: Sequence[Metric], budget: Budget, rng: Generator) -> None:
        self.target, self.budget, self.deadline, self.mapper = target, budget, budget.deadline, budget.mapper
        self.chains = [trajectory.create_chain(metric, xoshiro.seed_state(rng)) for metric in metrics]
        self.dimensions = len(target.coordinate_names)
        self.draw_count = 0  # over all chains, since `clear_counts`
        self.steps_per_draw = 1.0  # leapfrog steps of the slowest chain in the last window

    @property
    def diagonal_leapfrog_cost(self) -> float:
        """The estimated nanoseconds for one leapfrog step with a diagonal metric."""
        return self.target.get_lane_kernel().cost_ns + 4 * self.dimensions + 200

    @property
    def leapfrog_cost(self) -> float:
        return self.diagonal_leapfrog_cost + max(chain.metric.cost for chain in self.chains)

    @property
    def step_cost(self) -> float:
        return NUTS_CHAIN_COUNT * self.steps_per_draw * self.leapfrog_cost

    @property
    def divergence_count(self) -> int:
        return sum(chain.divergence_count for chain in self.chains)

    @property
    def state_key(self) -> list[ArrayLike]:
        return [array for chain in self.chains for array in (chain.rng_state, chain.state)]

    def clear_counts(self) -> None:
        self.draw_count = 0
        for chain in self.chains:
            chain.leapfrog_count = chain.divergence_count = chain.boundary_count = 0
            chain.divergence_sums[:] = 0

    def truncate_trajectories(self) -> None:
        """Limit every later trajectory to one leapfrog step."""
        for chain in self.chains:
            chain.max_depth = 1

    def sample_window(self, draw_count: int) -> list[AdaptationWindow]:
        """Take at least `draw_count` draws per chain, thinned to fit in memory. Faster chains take more."""
        self.clear_counts()
        dimensions = self.dimensions
        max_stored_draws = max(16, MAX_WINDOW_VALUES // (2 * dimensions))
        thin = -(-draw_count // max_stored_draws)
        extra_draws = min(draw_count // 2, max_stored_draws * thin - draw_count)
        stage = self.budget.open_stage(self, [draw_count, *self.state_key])
        stage.run_once(lambda: self._run_chains(draw_count, extra_draws, thin, 2 * dimensions + 1))
        self.steps_per_draw = max(chain.leapfrog_count / chain.draw_count for chain in self.chains)
        for chain in self.chains:
            chain.point_count = 0  # discard any unfinished trajectory, since the metric will change
        draws = self._get_stored_draws()
        return [AdaptationWindow(rows[:, :dimensions], rows[:, dimensions:-1], rows[:, -1]) for rows in draws]

    def draw_samples(self, draw_count: int, thin: int) -> Array:
        draws = np.empty((self.dimensions + 1, NUTS_CHAIN_COUNT, 1, draw_count))
        self._run_chains(draw_count * thin, 0, thin, self.dimensions + 1)
        for chain_index, rows in enumerate(self._get_stored_draws()):
            draws[:, chain_index, 0] = rows.T
        return draws

    def get_sample_stats(self) -> SampleStats:
        """Return the statistics of the last `draw_samples` call, each `[chain, walker, step]`."""
        rows = np.stack([chain.stats for chain in self.chains])
        columns = np.moveaxis(rows.reshape(NUTS_CHAIN_COUNT, 1, -1, trajectory.STATS_WIDTH), -1, 0)
        step_counts = columns[trajectory.STEP_COUNT].astype(np.int64)
        return {
            "energy": columns[trajectory.ENERGY],
            "diverging": columns[trajectory.DIVERGING] > 0,
            "reached_max_treedepth": columns[trajectory.REACHED_MAX_DEPTH] > 0,
            "tree_depth": np.log2(step_counts).astype(np.int64) + 1,
            "n_steps": step_counts,
            "step_size": columns[trajectory.STEP_SIZE],
            "acceptance_rate": columns[trajectory.ACCEPTANCE_RATE],
        }

    def _run_chains(self, draw_count: int, extra_draws: int, thin: int, row_width: int) -> None:
        for chain in self.chains:
            chain.requested_draws, chain.extra_draws, chain.draw_count = draw_count, extra_draws, 0
            chain.thin, chain.row_width = thin, row_width
            chain.draws = np.empty((draw_count + extra_draws) // thin * row_width)
            chain.stats = np.zeros(-(-(draw_count + extra_draws) // thin) * trajectory.STATS_WIDTH)
        kernel, run_group = self.target.get_lane_kernel(), compile_function(trajectory.run_group)
        max_calls = 1 + int(CHUNK_NANOSECONDS / (CHAIN_LANES * self.leapfrog_cost))

        def advance_group(group: trajectory.ChainGroup) -> bool:
            is_done = run_group(group, kernel.get_workspace(), max_calls)
            kernel.raise_pending_error()
            return is_done

        groups, function = [], ForeignFunction(kernel.address)
        for start in range(0, NUTS_CHAIN_COUNT, CHAIN_LANES):
            chains = self.chains[start : start + CHAIN_LANES]
            points, results = (np.empty(CHAIN_LANES * n) for n in (self.dimensions, self.dimensions + 1))
            groups.append(trajectory.ChainGroup(chains, function, kernel.table.ctypes.data, points, results))
        while groups:  # in chunks, to respond to the deadline and SIGINT
            if self.deadline.expired:
                self.truncate_trajectories()
            done_flags = list(self.mapper(advance_group, groups))
            groups = [group for group, is_done in zip(groups, done_flags, strict=True) if not is_done]
        self.draw_count += sum(chain.draw_count for chain in self.chains)

    def _get_stored_draws(self) -> list[Array]:
        return [c.draws.reshape(-1, c.row_width)[: c.draw_count // c.thin] for c in self.chains]
