"""Sample discrete variables by Gibbs sweeps, alternating with HMC updates of any continuous values."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike

from pgmcli.diagnostics import mcmc
from pgmcli.discrete.network import FactorBlock, Network
from pgmcli.discrete.simplify import reduce_network
from pgmcli.expr.graph import Array, get_shape
from pgmcli.failures import Failure
from pgmcli.infer.chains import Chains, DiscretePosterior, choose_draw_count
from pgmcli.infer.checks.convergence import ChainDraws
from pgmcli.infer.mcmc.driver import SamplingLoop
from pgmcli.infer.mcmc.gibbs import ais, ising, sweep_loops, sweeps
from pgmcli.infer.mcmc.gibbs.field import GibbsField
from pgmcli.infer.mcmc.gibbs.marginal_counts import MarginalCounts
from pgmcli.infer.mcmc.gibbs.sweeps import GibbsChain
from pgmcli.infer.mcmc.hmc import HmcTransition
from pgmcli.native.kernel import MIN_THREAD_NANOSECONDS, Kernel
from pgmcli.native.python_subset.statements import compile_function
from pgmcli.native.python_subset.types import Ints
from pgmcli.optimise.multistart.modes import ZeroDensityError
from pgmcli.rewrite.marginalise.barren import BarrenStep
from pgmcli.runtime.budget import Budget
from pgmcli.target.discrete import DiscreteVariables, MixedTarget
from pgmcli.target.protocols import CHAIN_LANES

# Only disagreement reveals trapped chains, and a few chains could share one local mode by chance.
GIBBS_CHAIN_COUNT, CONSTRAINED_CHAIN_COUNT, MIN_CHAIN_COUNT = 8, 16, 4
LARGE_FIELD_SIZE = 1 << 17  # variables
INITIAL_CANDIDATES = 16  # for a chain's continuous values
INITIAL_WINDOW, MIN_HMC_WINDOW, MAX_WINDOW = 25, 200, 3200  # steps; warm-up windows double
MAX_WARMUP_R_HAT = 1.1
WOLFF_AUTOCORRELATION_TIME = 4  # above this, Wolff updates are enabled
PILOT_CLUSTERS, FLIPS_PER_STEP = 20, 2  # clusters whose size is measured; flips of each variable
MIN_STEPS, REDUCIBILITY_STEPS = 200, 1000
CALL_NANOSECONDS = 60_000
BATCH_ELEMENTS = 1 << 19  # over all chains, so that a batch fits in the CPU cache
CONSTRAINED_NOTE = (
    "some combinations of states are forbidden, so Gibbs sweeps may not reach every feasible state; "
    "compare a smaller version of the model with `method: exact`"
)


class GibbsSampler:
    """A batch of Gibbs chains. Construction raises `ZeroDensityError` if a chain has no feasible start."""

    walker_count = 1
    checkpointed = ("rng", "chains", "hmc", "counts", "_points")

    def __init__(self, target: MixedTarget, budget: Budget, rng: Generator) -> None:
        self.target, self.discrete, self.budget, self.rng = target, target.discrete_variables, budget, rng
        self.mapper = budget.mapper
        discrete, plan, tables = self.discrete, target.plan, target.discrete_variables.grounding.tables
        dynamic_tables = [table for table in tables if table.log_values.is_variable]
        shapes = [(len(table.scopes), *get_shape(table.state_axes)) for table in dynamic_tables]
        blocks = [FactorBlock(t.scopes, np.zeros(s)) for t, s in zip(dynamic_tables, shapes, strict=True)]
        blocks += [table.to_block({}) for table in tables if not table.log_values.is_variable]
        self.field = GibbsField(Network(discrete.cardinalities, blocks))
        outputs = [(table.log_values, table.axes) for table in dynamic_tables]
        self._kernel = Kernel(plan.free_variables, outputs, target.jobs, CHAIN_LANES) if outputs else None
        self.is_constrained = any(b.scopes.shape[1] > 1 and np.isneginf(b.log_tables).any() for b in blocks)
        preferred_count = CONSTRAINED_CHAIN_COUNT if self.is_constrained else GIBBS_CHAIN_COUNT
        is_large = len(discrete.cardinalities) > LARGE_FIELD_SIZE
        self.chain_count = MIN_CHAIN_COUNT if is_large else preferred_count
        self.hmc: HmcTransition | None = None
        if target.coordinate_names:
            self.hmc = HmcTransition(plan, discrete.continuous_indices, self.chain_count, target.jobs)
        self._points = self._draw_initial_points()
        potentials = self.field.build_potentials(self.field.log_potentials)
        self.chains: list[GibbsChain] = []
        for state in self._points[:, discrete.discrete_indices] - discrete.min_values:
            if dynamic_tables:
                potentials = self.field.build_potentials(self.field.log_potentials.copy())
            self.chains.append(self.field.create_chain(potentials, state, rng))
        self._update_potentials()
        if not all(self.mapper(self.field.find_feasible_state, self.chains)):
            raise ZeroDensityError(self._points)
        self.counts = MarginalCounts(discrete, self.chains)

    @property
    def step_cost(self) -> float:
        sweep_cost = self.chain_count * self.field.step_cost * (2 if self.chains[0].wolff_clusters else 1)
        if self.hmc:
            return 2 * sweep_cost + self.chain_count * CALL_NANOSECONDS + self.hmc.cost
        return sweep_cost

    @property
    def state_key(self) -> list[ArrayLike]:
        return [self._points[:, self.discrete.continuous_indices], *(c.rng_state for c in self.chains)]

    def draw_points(self, draw_count: int, thin: int) -> tuple[Array, Array]:
        """Return `draw_count` points per chain, `[chain, draw, coordinate]`, and their log densities."""
        return self._alternate_updates(draw_count, thin) if self.hmc else self._run_sweeps(draw_count, thin)

    def draw_samples(self, draw_count: int, thin: int) -> Array:
        return self.draw_chunk(draw_count, thin, self.rng).coordinates

    def draw_chunk(self, draw_count: int, thin: int, rng: Generator) -> ChainDraws:
        # Short early batches give `counts` a snapshot at which to split the run.
        run_draws = max(self.counts.step_count // thin, draw_count)
        batch_size = max(1, min(BATCH_ELEMENTS // self._points.size, run_draws // 4))
        coordinates, primary_batches = [], []
        for start in range(0, draw_count, batch_size):
            batch_draws = min(batch_size, draw_count - start)
            points, log_densities = self.draw_points(batch_draws, thin)
            self.counts.add_draws(points, log_densities, thin)
            coordinates.append(np.dstack([points[..., self.discrete.continuous_indices], log_densities]))
            primary = self.target.draw_primary_values(points.reshape(self.chain_count * batch_draws, -1), rng)
            primary_batches.append(primary.reshape(self.chain_count, batch_draws, -1))
        draws = [np.moveaxis(np.hstack(x), 2, 0)[:, :, None] for x in (coordinates, primary_batches)]
        return ChainDraws(draws[0], draws[1])

    def run_warmup(self) -> None:
        """Run doubling windows until the chains agree on the log density and the continuous values."""
        step_count = INITIAL_WINDOW
        while not self.budget.deadline.expired:
            self.budget.progress("warming up", None)
            late_draws = self._run_window(step_count)
            if self.hmc:
                self.hmc.update_metric(late_draws[:-1])
            is_tuned = not self.hmc or step_count >= MIN_HMC_WINDOW
            is_mixed = is_tuned and not (mcmc.compute_split_r_hat(late_draws) > MAX_WARMUP_R_HAT).any()
            if is_mixed or step_count >= MAX_WINDOW:
                break
            step_count *= 2
        late_draws = self._run_window(max(step_count // 4, 2 * INITIAL_WINDOW))
        if self.hmc:
            self.hmc.end_adaptation()
        elif mcmc.compute_autocorrelation_time(late_draws)[0] > WOLFF_AUTOCORRELATION_TIME:
            self._enable_wolff_updates()
        self.counts = MarginalCounts(self.discrete, self.chains)

    def check_mixing(self) -> list[Failure]:
        return [*self._check_reachability(), *self.counts.check_r_hat()]

    def _enable_wolff_updates(self) -> None:
        """Enable Wolff updates, which mix faster near criticality. Their count must then stay fixed."""
        potentials, flip_clusters = self.chains[0].potentials, compile_function(ising.flip_wolff_clusters)
        if potentials.is_ising and not potentials.unary_log_odds.any() and not potentials.pair_log_odds.any():
            flip_counts = [flip_clusters(self.field.layout, chain, PILOT_CLUSTERS) for chain in self.chains]
            mean_size = np.mean(flip_counts) / PILOT_CLUSTERS
            for chain in self.chains:
                chain.wolff_clusters = math.ceil(FLIPS_PER_STEP * len(chain.state) / mean_size)

    def _check_reachability(self) -> Iterator[Failure]:
        """Yield a failure for states that may be feasible, but that no single-site update can reach."""
        reachable, starts = np.array([chain.reachable for chain in self.chains]), self.discrete.state_offsets
        frozen_mask = (np.add.reduceat(reachable, starts, axis=1) == 1).all(axis=0)
        frozen_slots = frozen_mask.repeat(self.discrete.cardinalities)
        unreachable_mask = np.where(frozen_slots, ~reachable.all(axis=0), ~reachable.any(axis=0))
        if unreachable_mask.any():
            log_potentials = np.max([chain.potentials.log_potentials for chain in self.chains], axis=0)
            unreachable_mask &= ~self.field.find_infeasible_slots(log_potentials, unreachable_mask)
        if len(stuck_indices := np.flatnonzero(np.logical_or.reduceat(unreachable_mask, starts))):
            names = tuple(self.discrete.get_element_names(stuck_indices.tolist()))
            length_ratio = math.inf if self.counts.step_count >= REDUCIBILITY_STEPS else 3
            yield Failure("unreachable_states", names, length_ratio=length_ratio)

    def _run_window(self, step_count: int) -> Array:
        """Return the continuous values and log density, `[element, chain, step]`, after the first third."""
        stage = self.budget.open_stage(self, [step_count, *self.state_key])
        return stage.run_once(lambda: self._sample_window(step_count))

    def _sample_window(self, step_count: int) -> Array:
        batch_size, batches = max(1, min(BATCH_ELEMENTS // self._points.size, INITIAL_WINDOW)), []
        for _ in range(0, step_count, batch_size):
            points, log_densities = self.draw_points(batch_size, 1)
            batches.append(np.dstack([points[..., self.discrete.continuous_indices], log_densities]))
            if self.budget.deadline.expired:
                break
        draws = np.moveaxis(np.hstack(batches), 2, 0)
        return draws[..., draws.shape[2] // 3 :]

    def _run_sweeps(self, draw_count: int, thin: int) -> tuple[Array, Array]:
        """Return the discrete values, `[chain, draw, element]`, and the sums of their log potentials."""
        values = np.empty((self.chain_count, draw_count * len(self.discrete.cardinalities)))
        log_densities = np.empty((self.chain_count, draw_count))
        run_steps, layout = compile_function(sweep_loops.run_steps), self.field.layout

        def run_chain(i: int) -> None:
            run_steps(layout, self.chains[i], thin, self.discrete.min_values, values[i], log_densities[i])

        is_parallel = draw_count * thin * self.field.step_cost > MIN_THREAD_NANOSECONDS
        list((self.mapper if is_parallel else map)(run_chain, range(self.chain_count)))
        return values.reshape(self.chain_count, draw_count, -1), log_densities

    def _alternate_updates(self, draw_count: int, thin: int) -> tuple[Array, Array]:
        assert self.hmc
        points = np.empty((self.chain_count, draw_count, self._points.shape[1]))
        for draw_index in range(draw_count):
            for _ in range(thin):
                self._points[:, self.discrete.discrete_indices] = self._run_sweeps(1, 1)[0][:, 0]
                self.hmc.update_points(self._points, self.rng)
                self._update_potentials()
            points[:, draw_index] = self._points
        return points, self.target.log_density(np.concatenate(points)).reshape(self.chain_count, draw_count)

    def _update_potentials(self) -> None:
        if self._kernel:
            for chain, log_potentials in zip(self.chains, self._kernel(self._points), strict=True):
                np.fmax(log_potentials, -math.inf, out=chain.potentials.log_potentials[: len(log_potentials)])
                compile_function(sweeps.decompose_potentials)(self.field.layout, chain.potentials)

    def _draw_initial_points(self) -> Array:
        if self.hmc:
            return np.array([self._draw_initial_point(self.hmc) for _ in range(self.chain_count)])
        cardinalities = self.discrete.cardinalities
        states = self.rng.integers(cardinalities, size=(self.chain_count, len(cardinalities)))
        states[0], states[1] = 0, cardinalities - 1  # extreme states reveal an ordered phase
        return (self.discrete.min_values + states).astype(float)

    def _draw_initial_point(self, hmc: HmcTransition) -> Array:
        """Return the highest-density candidate, drawn from the prior or, in case it is vague, near 0."""
        discrete, rng = self.discrete, self.rng
        for _ in range(INITIAL_CANDIDATES):
            points = self.target.draw_prior(INITIAL_CANDIDATES, rng)
            states = np.nan_to_num(points[:, discrete.discrete_indices] - discrete.min_values)
            states = states.clip(0, discrete.cardinalities - 1)
            points[:, discrete.discrete_indices] = discrete.min_values + states
            shape = INITIAL_CANDIDATES // 2, len(discrete.continuous_indices)
            points[::2, discrete.continuous_indices] = rng.uniform(-2, 2, shape)
            log_densities = np.where(np.isfinite(points).all(axis=1), hmc.log_density(points), -math.inf)
            if np.isfinite(log_densities.max()):
                return points[log_densities.argmax()]
        raise ZeroDensityError(points)


class _GibbsLoop(SamplingLoop):
    """A loop whose sampler computes the primary parameters, since the draws omit discrete values."""

    sampler: GibbsSampler

    def draw_more(self) -> Array:
        thin = max(self._thin, self.sampler.counts.thin_interval)
        max_draws = BATCH_ELEMENTS // self.sampler.target.plan.dimension_count
        draw_count = min(self._choose_chunk_size(self.step_count) * self._thin // thin, max_draws)
        return np.concatenate(self.sampler.draw_points(max(1, draw_count), thin)[0])

    def _draw_chunk(self, draw_count: int) -> ChainDraws:
        return self.sampler.draw_chunk(draw_count, self._thin, self.rng)


def sample_gibbs(target: MixedTarget, budget: Budget, rng: Generator) -> Chains:
    """Sample `target` by Gibbs sweeps. Raise `ZeroDensityError` if no initial point is valid."""
    deadline, discrete = budget.deadline, target.discrete_variables
    sampler = GibbsSampler(target, budget, rng)
    sampler.run_warmup()
    loop = _GibbsLoop(target, sampler, budget, rng, sampler.check_mixing)
    result = loop.run_until_converged(choose_draw_count(budget.ess, MIN_STEPS, sampler.chain_count))
    chains, points = result.to_chains("gibbs", deadline), sampler.counts.points
    estimate = ais.LogZEstimate()
    if not (sampler.hmc or result.failures or budget.chains_only):
        budget.progress("annealing", None)
        late_draws = np.concatenate(points[:, :: max(1, points.shape[1] // 4)])
        estimate = ais.estimate_log_z(sampler.field, late_draws - discrete.min_values, rng, budget.mapper)
    target.check_random_states(points[:, 0], rng)
    mode = None if budget.chains_only else _find_joint_mode(discrete)
    marginals = discrete.split_marginals(sampler.counts.probabilities)
    assignment = {} if mode is None else discrete.split_assignment(mode)
    posterior = DiscretePosterior(marginals, assignment, estimate.log_z, estimate.error)
    notes = (*estimate.notes, *[CONSTRAINED_NOTE] * (sampler.is_constrained and not result.failures))
    stats = {"lp": sampler.counts.log_densities}
    return replace(chains, points=points, discrete_posterior=posterior, notes=notes, sample_stats=stats)


def _find_joint_mode(discrete: DiscreteVariables) -> Ints | None:
    """Return the joint mode if tractable; no latent may be continuous or, unless barren, marginalised."""
    if len(discrete.continuous_indices) or not all(isinstance(s, BarrenStep) for s in discrete.plan.steps):
        return None
    if discrete.is_tractable:
        return discrete.solver.find_map_assignment()
    from pgmcli.discrete.min_cut import find_map_by_min_cut

    return find_map_by_min_cut(reduce_network(discrete.network, discrete.evidence))
