"""Sample with emcee, using independent ensembles that each have an adapted proposal."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import emcee
import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike

from pgmcli.errors import InputError
from pgmcli.expr.graph import Array
from pgmcli.infer.chains import CHAIN_COUNT, Chains
from pgmcli.infer.checks.convergence import MIN_AUTOCORRELATION_TIMES
from pgmcli.infer.mcmc import driver
from pgmcli.infer.mcmc.driver import MAX_EMCEE_DIMENSIONS, SamplingResult, StopReason
from pgmcli.infer.mcmc.ensemble.adaptation import ProposalFit
from pgmcli.infer.mcmc.ensemble.moves import (
    LEAPFROG_STEPS,
    IndependenceMove,
    LocalMove,
    Population,
    apply_de_move,
    apply_hmc_move,
)
from pgmcli.infer.mcmc.ensemble.warmup import EmceeWarmup, PoorMixingError, WarmupResult
from pgmcli.optimise.multistart.batched_newton import evaluate_log_density
from pgmcli.optimise.multistart.modes import Mode, select_significant_modes
from pgmcli.runtime.budget import Budget
from pgmcli.runtime.deadline import Deadline
from pgmcli.runtime.threads import Mapper
from pgmcli.target.protocols import Target

MIN_ACCEPTANCE = 0.4
FALLBACK_AUTOCORRELATION_TIME = 20  # evaluations per effective draw
MAX_RETUNES = 3
STEP_NANOSECONDS = 5e4  # overhead of emcee and a move, excluding the density
MAX_PLANNED_AUTOCORRELATION_TIME = 30.0  # above it, local moves determine the mixing rate
HMC_FRACTION = 0.7  # of the local moves
RETUNE_POINTS = 8000
MIN_FAIL_FAST_DIMENSIONS = 5  # below this, a mixture fits almost any posterior, so emcee runs to completion


def sample_emcee(target: Target, budget: Budget, rng: Generator) -> Chains:
    return EmceeDriver(target, budget, rng).sample_chains()


def sample_with_fallback(target: Target, budget: Budget, rng: Generator) -> Chains:
    """Sample with emcee, or with NUTS if emcee would mix poorly. Each is the fallback of the other."""

    def run_nuts(initial_modes: Sequence[Mode]) -> Chains:
        from pgmcli.infer.mcmc.nuts.sampler import sample_nuts

        return sample_nuts(target, budget, rng, initial_modes)

    sampler = EmceeDriver(target, budget, rng)
    try:
        chains = sampler.sample_chains(fail_fast=len(target.coordinate_names) >= MIN_FAIL_FAST_DIMENSIONS)
    except PoorMixingError as error:
        return replace(run_nuts(error.modes), run_fallback=partial(sample_emcee, target, budget, rng))
    modes = sampler.fallback_modes
    return replace(chains, run_fallback=partial(run_nuts, modes)) if modes else chains


class EmceeDriver:
    """Runs warm-up and sampling, and retunes if the chains mix worse than warm-up predicted."""

    def __init__(self, target: Target, budget: Budget, rng: Generator) -> None:
        if (dimensions := len(target.coordinate_names)) > MAX_EMCEE_DIMENSIONS:
            message = f"the model has {dimensions:,} dimensions to sample, which exceeds emcee's limit of "
            raise InputError(f"{message}{MAX_EMCEE_DIMENSIONS:,}; use {{option}}", option="method=nuts")
        self.target, self.budget, self.deadline = target, budget, budget.deadline
        tuning_rng, self.rng = rng.spawn(2)
        self.warmup = EmceeWarmup(target, budget, tuning_rng)
        self.fallback_modes: Sequence[Mode] = ()  # initial modes for NUTS, if it may mix better

    def sample_chains(self, fail_fast: bool = False) -> Chains:
        """Sample the target. If `fail_fast`, raise `PoorMixingError` once a single mode mixes poorly."""
        deadline = self.deadline
        tuning = self.warmup.tune_proposals(fail_fast)
        previous_result: SamplingResult | None = None
        for retune_count in range(MAX_RETUNES + 1):
            modes = select_significant_modes(tuning.modes)
            is_unimodal = len(modes) == 1 and not tuning.impropriety
            self.fallback_modes = [*modes, *tuning.missed_regions] if is_unimodal else ()
            is_slow_mixing = tuning.autocorrelation_time > FALLBACK_AUTOCORRELATION_TIME
            has_poor_fit = tuning.acceptance < MIN_ACCEPTANCE or tuning.missed_regions
            mixes_poorly = is_slow_mixing or has_poor_fit or retune_count
            if fail_fast and mixes_poorly and self.fallback_modes and not deadline.expired:
                raise PoorMixingError(self.fallback_modes)
            result = self._run_ensembles(tuning, is_last_attempt=retune_count == MAX_RETUNES)
            if previous_result and deadline.expired and previous_result.length_ratio < result.length_ratio:
                result = replace(previous_result, stop_reason=StopReason.TIMEOUT)  # retuning took too long
            if tuning.impropriety:
                break
            if result.length_ratio == math.inf:
                self.fallback_modes = ()
                break
            is_final = retune_count == MAX_RETUNES or (tuning.missed_regions and retune_count)
            has_converged = not (result.failures or tuning.missed_regions)
            if is_final or has_converged or result.stop_reason is StopReason.TIMEOUT:
                break
            previous_result, points = result, result.points
            tuning = self.warmup.retune_proposals(tuning, points[:, :: 1 + points.shape[1] // RETUNE_POINTS])
        chains = replace(result.to_chains("emcee", deadline), impropriety=tuning.impropriety)
        log_z = float(np.median([fit.log_evidence for fit in tuning.fits]))
        return replace(chains, modes=tuning.modes, log_evidence=log_z, missed_regions=tuning.missed_regions)

    def _run_ensembles(self, tuning: WarmupResult, is_last_attempt: bool) -> SamplingResult:
        ensembles = EnsembleBatch(self.target, tuning, self.budget, self.rng)
        if tuning.impropriety:
            initial_steps, max_steps = driver.MIN_CHUNK_DRAWS, 0.0
        else:
            ensembles.run_burn_in(self.deadline)
            initial_steps = ensembles.planned_steps
            # A longer run implies regions that warm-up missed.
            max_steps = math.inf if is_last_attempt else 8 * initial_steps
            if tuning.missed_regions:  # this failure is independent of the run length
                max_steps = 0
        loop = driver.SamplingLoop(self.target, ensembles, self.budget, self.rng)
        return loop.run_until_converged(initial_steps, max_steps)


class _EnsembleSampler(emcee.EnsembleSampler):
    """An emcee sampler that does not copy its RNG state at each step, which costs more than a move."""

    random_state = property(lambda self: None, emcee.EnsembleSampler.random_state.fset)


class Ensemble:
    checkpointed = ("independence_move", "walkers", "move_rng_state")

    def __init__(
        self, target: Target, fit: ProposalFit, walker_count: int, local_weight: float, rng: Generator
    ) -> None:
        self.local_weight = local_weight
        self.independence_move = IndependenceMove(fit.proposal, rng)
        log_density = partial(evaluate_log_density, target)
        hmc_weight = HMC_FRACTION * local_weight if fit.step_size else 0
        de_move = LocalMove(partial(apply_de_move, log_density, rng=rng))
        moves = [(self.independence_move, 1 - local_weight), (de_move, local_weight - hmc_weight)]
        if step_size := fit.step_size:
            transition = partial(apply_hmc_move, target, metrics=fit.mixture, step_size=step_size, rng=rng)
            moves.append((LocalMove(transition), hmc_weight))
        dimensions = len(target.coordinate_names)
        self.sampler = _EnsembleSampler(walker_count, dimensions, log_density, moves=moves, vectorize=True)
        self.move_rng_state = np.random.RandomState(rng.integers(1 << 32)).get_state()
        self.walkers = fit.draw_initial_points(walker_count, rng)

    @property
    def move_rng_state(self) -> Any:
        """The state of the generator with which emcee selects a move."""
        return emcee.EnsembleSampler.random_state.fget(self.sampler)

    @move_rng_state.setter
    def move_rng_state(self, state: Any) -> None:
        self.sampler.random_state = state

    def draw_samples(self, draw_count: int, thin: int) -> Array:
        """Return `draw_count` thinned draws, `[step, walker, coordinate]`, with the log density last."""
        self.independence_move.expected_steps = math.ceil(draw_count * thin * (1 - self.local_weight))
        draws = np.empty((draw_count, self.sampler.nwalkers, self.sampler.ndim + 1))
        start = emcee.State(*self.walkers)
        states = self.sampler.sample(
            start, iterations=draw_count, thin_by=thin, store=False, skip_initial_state_check=True
        )
        for step_draws, state in zip(draws, states, strict=True):
            step_draws[:, :-1], step_draws[:, -1] = state.coords, state.log_prob
        self.walkers = Population(state.coords, state.log_prob)
        return draws


class EnsembleBatch:
    """One ensemble per chain, sized so that a run which reaches `budget.ess` is long enough to diagnose."""

    chain_count = CHAIN_COUNT
    checkpointed = ("_ensembles",)

    def __init__(self, target: Target, tuning: WarmupResult, budget: Budget, rng: Generator) -> None:
        uses_hmc = any(fit.step_size for fit in tuning.fits)
        # A long autocorrelation time with moderate acceptance implies that a few walkers are stuck.
        min_local_weight = 0.15 * math.log(max(1, tuning.autocorrelation_time / 2))
        local_weight = float(np.clip(max(0.7 - tuning.acceptance, min_local_weight), 0.025, 0.6))
        base_time = 1 + 1.5 * max(0, tuning.autocorrelation_time - 1)  # warm-up underestimates it
        max_time = MAX_PLANNED_AUTOCORRELATION_TIME / (3 if uses_hmc else 1)
        self.autocorrelation_time = min(base_time / (1 - local_weight), max_time)
        min_walkers = 32 if self.autocorrelation_time > 5 else 16
        walker_count = np.clip(budget.ess / (CHAIN_COUNT * 2.5 * MIN_AUTOCORRELATION_TIMES), min_walkers, 512)
        self.walker_count = 16 * math.ceil(walker_count / 16)  # each half fills the kernel's lanes
        safety_factor = 1.08 if target.cost > 1e4 else 1.3  # extra cheap steps cost less than a second check
        walker_ess = safety_factor * budget.ess / (CHAIN_COUNT * self.walker_count)
        run_length = max(walker_ess, 1.5 * MIN_AUTOCORRELATION_TIMES)  # in autocorrelation times
        self.planned_steps = math.ceil(self.autocorrelation_time * run_length)
        draw_cost = target.cost + tuning.fits[0].proposal.cost
        evaluations = 1 + uses_hmc * HMC_FRACTION * local_weight * LEAPFROG_STEPS
        self.step_cost = CHAIN_COUNT * evaluations * (STEP_NANOSECONDS + self.walker_count * draw_cost)
        # The GIL serialises the threads unless density evaluation dominates the cost.
        self._mapper: Mapper = budget.mapper if self.walker_count * draw_cost > STEP_NANOSECONDS else map
        chains = zip(tuning.fits, rng.spawn(CHAIN_COUNT), strict=True)
        self._ensembles = [Ensemble(target, fit, self.walker_count, local_weight, r) for fit, r in chains]

    @property
    def state_key(self) -> list[ArrayLike]:
        return [ensemble.walkers.points for ensemble in self._ensembles]

    def run_burn_in(self, deadline: Deadline) -> None:
        """Run a burn-in, which is short since importance resampling initialises the walkers."""
        for _ in range(math.ceil(2 * self.autocorrelation_time - 2)):
            if not deadline.expired:
                self.draw_samples(1, 2)

    def draw_samples(self, draw_count: int, thin: int) -> Array:
        draws = self._mapper(lambda ensemble: ensemble.draw_samples(draw_count, thin), self._ensembles)
        return np.ascontiguousarray(np.stack(list(draws)).transpose(3, 0, 2, 1))
