"""Run a tuned sampler until it converges, times out or stalls."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Protocol

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike

from pgmcli.expr.graph import Array
from pgmcli.failures import Failure
from pgmcli.infer.chains import Chains
from pgmcli.infer.checks.convergence import ChainDraws, check_convergence
from pgmcli.runtime.budget import Budget
from pgmcli.runtime.checkpoints import Stage
from pgmcli.runtime.deadline import Deadline
from pgmcli.target.draws import thin_sample_stats
from pgmcli.target.protocols import Target

MAX_STORED_VALUES = 1 << 23  # in memory, unless `ess` requires more
MIN_CHUNK_DRAWS = 4
CHUNK_NANOSECONDS = 2.5e8  # between deadline checks
MAX_REPORTED_FAILURES = 4  # slow mixing fails every check at once
MAX_GROWTH_FACTOR = 3.0
STALL_NANOSECONDS = 3e9
MAX_EMCEE_DIMENSIONS = 1000  # its warm-up stores many dense matrices of this size


class Sampler(Protocol):
    @property
    def chain_count(self) -> int: ...

    @property
    def walker_count(self) -> int: ...

    @property
    def step_cost(self) -> float:
        """The estimated nanoseconds for one step of all chains, from operation counts and not timing."""

    @property
    def state_key(self) -> Sequence[ArrayLike]:
        """The arrays that identify the sampler's state in a checkpoint key."""

    def draw_samples(self, draw_count: int, thin: int) -> Array:
        """Return `draw_count` thinned draws, `[coordinate, chain, walker, step]`, with log density last."""


class StopReason(Enum):
    DECIDED = auto()  # converged, or failed at any run length
    TIMEOUT = auto()
    STALLED = auto()
    STEP_LIMIT = auto()  # convergence requires more than `max_steps`


@dataclass(frozen=True)
class SamplingResult:
    target: Target
    draws: ChainDraws
    failures: list[Failure]  # worst first
    stop_reason: StopReason
    start_time: float  # `deadline.elapsed` at the end of warm-up
    draw_more: Callable[[], Array]

    @property
    def length_ratio(self) -> float:
        return self.failures[0].length_ratio if self.failures else 0

    @property
    def points(self) -> Array:
        return _merge_walkers(self.draws.coordinates[:-1])

    def to_chains(self, method: str, deadline: Deadline) -> Chains:
        failures = self.failures[:MAX_REPORTED_FAILURES]
        if self.stop_reason is StopReason.TIMEOUT:
            failures.append(Failure("sampling_timeout", threshold=deadline.timeout))
        primary, walker_count = _merge_walkers(self.draws.primary), self.draws.primary.shape[2]
        if self.stop_reason is StopReason.STALLED:
            failures.append(Failure("stalled", value=math.prod(primary.shape[:2])))
        seconds = deadline.elapsed - self.start_time
        chains = Chains(self.target, method, self.points, primary, seconds, self.draw_more, walker_count)
        stats = {"lp": self.draws.coordinates[-1], **self.draws.sample_stats}
        flat_stats = {name: x.reshape(len(x), -1) for name, x in stats.items()}
        return replace(chains, sample_stats=flat_stats, convergence_failures=failures)


def _merge_walkers(values: Array) -> Array:
    """Reshape `values` from `[element, chain, walker, step]` to `[chain, draw, element]`."""
    element_count, chain_count, walker_count, step_count = values.shape
    return np.moveaxis(values.reshape(element_count, chain_count, walker_count * step_count), 0, -1)


def _flatten_draws(coordinates: Array) -> Array:
    """Reshape `coordinates` to `[draw, coordinate]`, dropping the log density."""
    return np.ascontiguousarray(coordinates.reshape(len(coordinates), -1)[:-1].T)


class SamplingLoop:
    """A loop that accumulates the draws of `sampler` and checks their convergence.

    `rng` draws the marginalised primary parameters. `check_sampler` returns sampler-specific failures.
    """

    checkpointed = ("target", "sampler", "rng", "step_count", "_target_steps", "_thin", "_chunks", "_ratios")

    def __init__(
        self,
        target: Target,
        sampler: Sampler,
        budget: Budget,
        rng: Generator,
        check_sampler: Callable[[], list[Failure]] = list,
    ) -> None:
        self.target, self.sampler, self.budget, self.rng = target, sampler, budget, rng
        self.check_sampler = check_sampler
        self.deadline = budget.deadline
        self.step_count = 0
        self._is_reproducible = not self.deadline.expired  # samplers truncate their work after the deadline
        self._target_steps = 0  # the step count at which convergence is next checked
        self._thin = 1
        self._chunks: list[ChainDraws] = []
        self._ratios: dict[int, float] = {}  # length ratios, by step count

    def run_until_converged(self, initial_steps: int, max_steps: float = math.inf) -> SamplingResult:
        """Take `initial_steps`, then extend the chains until they converge at each ESS target in turn."""
        start_time, self._target_steps = self.deadline.elapsed, initial_steps
        for ess in self.budget.ess_targets:
            self._ratios = {}
            stage = self.budget.open_stage(self, [[ess, self.step_count], *self.sampler.state_key])
            result = self._sample_to_ess(ess, max_steps * (ess / self.budget.ess), stage)
            if self._is_reproducible:
                stage.save(math.inf if result.stop_reason is StopReason.TIMEOUT else None)
            if result.failures:
                break
        return replace(result, start_time=start_time)

    def draw_more(self) -> Array:
        return _flatten_draws(self.sampler.draw_samples(self._choose_chunk_size(self.step_count), self._thin))

    def _sample_to_ess(self, ess: float, max_steps: float, stage: Stage) -> SamplingResult:
        deadline, estimated_steps = self.deadline, float(self._target_steps)
        start = deadline.elapsed
        while True:
            self._update_thinning(ess)
            is_complete = self._extend_chains(estimated_steps, stage)
            draws = self._merge_chunks()
            failures = self.check_sampler() + check_convergence(self.target, draws, ess, self.budget.mapper)
            result = SamplingResult(self.target, draws, failures, StopReason.DECIDED, start, self.draw_more)
            if result.length_ratio in (0, math.inf):
                return result
            estimated_steps = self.step_count * result.length_ratio
            if deadline.expired or not is_complete:
                return replace(result, stop_reason=StopReason.TIMEOUT)
            self._ratios[self.step_count] = result.length_ratio
            if estimated_steps > max_steps:
                return replace(result, stop_reason=StopReason.STEP_LIMIT)
            if self._is_stalled():
                return replace(result, stop_reason=StopReason.STALLED)
            elapsed = deadline.elapsed - start
            required_seconds = elapsed * (result.length_ratio - 1)
            if elapsed > deadline.timeout / 20 and required_seconds > 4 * deadline.remaining:
                return replace(result, stop_reason=StopReason.TIMEOUT)
            growth_factor = np.clip(1.1 * result.length_ratio, 1.2, MAX_GROWTH_FACTOR)
            self._target_steps = math.ceil(self.step_count * growth_factor)

    def _extend_chains(self, estimated_steps: float, stage: Stage) -> bool:
        """Sample to `_target_steps`; return False before a chunk that would overrun the deadline."""
        deadline, chunk_seconds = self.deadline, 0.0
        while self.step_count < self._target_steps:
            if self._chunks and deadline.remaining <= 2 * chunk_seconds:
                return False
            self.budget.progress("sampling", self.step_count / max(estimated_steps, self._target_steps))
            start_time = deadline.elapsed
            draw_count = self._choose_chunk_size(self._target_steps - self.step_count)
            self._chunks.append(self._draw_chunk(draw_count))
            self.step_count += draw_count * self._thin
            chunk_seconds, self._is_reproducible = deadline.elapsed - start_time, not deadline.expired
            if self._is_reproducible:
                stage.save_if_due()
        return True

    def _is_stalled(self) -> bool:
        """Return whether a long run has not halved its length ratio since it was much shorter."""
        length_ratio = self._ratios[self.step_count]
        growth_factor = 20 if length_ratio > 3 else 200
        earlier_ratios = [ratio for n, ratio in self._ratios.items() if n * growth_factor <= self.step_count]
        is_long = self.step_count * self.sampler.step_cost > STALL_NANOSECONDS
        return is_long and bool(earlier_ratios) and length_ratio > earlier_ratios[-1] / 2

    def _update_thinning(self, ess: float) -> None:
        """Double the thinning interval until the draws of `_target_steps` fit in memory."""
        total_walkers = self.sampler.chain_count * self.sampler.walker_count
        values_per_draw = len(self.target.coordinate_names) + 1 + len(self.target.primary_parameters)
        values_per_step = total_walkers * values_per_draw
        preferred_draws = min(max(6 * ess / total_walkers, 200), 8 * MAX_STORED_VALUES / values_per_step)
        max_draws = max(MAX_STORED_VALUES / values_per_step, preferred_draws, 2.5 * ess / total_walkers, 100)
        while self._target_steps > int(max_draws) * self._thin:
            self._thin *= 2
            if self._chunks:
                draws = self._merge_chunks()
                draw_count = draws.coordinates.shape[-1]
                indices = np.arange((draw_count + 1) % 2, draw_count, 2)
                coordinates, primary = (x.take(indices, axis=-1) for x in (draws.coordinates, draws.primary))
                sample_stats = thin_sample_stats(draws.sample_stats, indices)
                self._chunks = [ChainDraws(coordinates, primary, sample_stats)]

    def _choose_chunk_size(self, remaining_steps: int) -> int:
        """Return the number of draws to take before the next deadline check."""
        draw_count = min(CHUNK_NANOSECONDS / self.sampler.step_cost, remaining_steps) / self._thin
        return MIN_CHUNK_DRAWS if self.deadline.expired else max(MIN_CHUNK_DRAWS, math.ceil(draw_count))

    def _draw_chunk(self, draw_count: int) -> ChainDraws:
        coordinates = self.sampler.draw_samples(draw_count, self._thin)
        primary = self.target.draw_primary_values(_flatten_draws(coordinates), self.rng).T
        return ChainDraws(coordinates, primary.reshape(len(primary), *coordinates.shape[1:]))

    def _merge_chunks(self) -> ChainDraws:
        if len(self._chunks) > 1:
            coordinates = np.concatenate([chunk.coordinates for chunk in self._chunks], axis=-1)
            primary = np.concatenate([chunk.primary for chunk in self._chunks], axis=-1)
            stats = [chunk.sample_stats for chunk in self._chunks]
            merged_stats = {name: np.concatenate([s[name] for s in stats], axis=-1) for name in stats[0]}
            self._chunks = [ChainDraws(coordinates, primary, merged_stats)]
        return self._chunks[0]
