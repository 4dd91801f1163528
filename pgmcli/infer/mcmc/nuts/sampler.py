"""Sample with NUTS: initialise the chains, and retune them if they diverge or mix slowly."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.random import Generator

from pgmcli.expr.graph import Array
from pgmcli.failures import Failure
from pgmcli.infer.chains import Chains
from pgmcli.infer.checks.convergence import ChainDraws
from pgmcli.infer.checks.propriety import check_propriety, check_propriety_from_draws
from pgmcli.infer.mcmc.driver import MIN_CHUNK_DRAWS, SamplingLoop, StopReason
from pgmcli.infer.mcmc.nuts import metric, trajectory
from pgmcli.infer.mcmc.nuts.adaptation import WindowAdaptation
from pgmcli.infer.mcmc.nuts.chain_batch import NUTS_CHAIN_COUNT, AdaptationWindow, ChainBatch
from pgmcli.native.python_subset.statements import compile_function
from pgmcli.optimise.multistart import modes as mode_search
from pgmcli.optimise.multistart.batched_newton import evaluate_log_density
from pgmcli.optimise.multistart.modes import Mode, ZeroDensityError, find_modes, select_significant_modes
from pgmcli.runtime.budget import Budget
from pgmcli.target.protocols import Target

TARGET_ACCEPTANCES = (0.8, 0.92, 0.98, 0.995)  # each run that diverges advances to the next
MIN_DRAWS = 100  # per chain
RETUNE_LENGTH_RATIO = 30  # a run that needs more than this multiple of the planned draws is retuned
MAX_DIVERGENCE_RATE = 2.5e-3  # as a fraction of the target rejection rate


class _NutsLoop(SamplingLoop):
    """A sampling loop that adds each trajectory's statistics to the draws."""

    sampler: ChainBatch

    def _draw_chunk(self, draw_count: int) -> ChainDraws:
        draws = super()._draw_chunk(draw_count)
        return replace(draws, sample_stats=self.sampler.get_sample_stats())


def compile_trajectory() -> None:
    compile_function(trajectory.run_group)


def sample_nuts(target: Target, budget: Budget, rng: Generator, initial_modes: Sequence[Mode] = ()) -> Chains:
    """Sample `target`, from `initial_modes` if given. Raise `ZeroDensityError` if no start is valid."""
    deadline, progress = budget.deadline, budget.progress
    impropriety, mode_count = None, 1
    if not initial_modes and len(target.coordinate_names) <= mode_search.MAX_SEARCH_DIMENSIONS:
        progress("finding modes", None)
        modes, maxima = find_modes(target, rng.spawn(4), deadline)
        impropriety = check_propriety(target, modes, maxima, deadline)
        initial_modes = select_significant_modes(modes)
        mode_count = len(initial_modes)
    progress("tuning", None)
    batch = _initialise_chains(target, initial_modes, budget, rng)
    adaptation, acceptances = WindowAdaptation(batch), list(TARGET_ACCEPTANCES)
    if not impropriety:
        adaptation.run_burn_in()
    for retune_count in range(len(TARGET_ACCEPTANCES)):
        # Check between the phases, since the second is slow on an improper ridge.
        for run_phase in (adaptation.run_initial_window, adaptation.finish_adaptation):
            if not impropriety:
                run_phase(acceptances[0], 2**retune_count)
                impropriety = check_propriety_from_draws(batch.target, *adaptation.get_latest_draws())
        adaptation.windows = ()  # frees their memory
        check_divergences = partial(_check_divergences, batch, acceptances[0])
        loop = _NutsLoop(batch.target, batch, budget, rng, check_divergences)
        if impropriety:
            batch.truncate_trajectories()
            result = loop.run_until_converged(MIN_CHUNK_DRAWS, 0)
            return replace(result.to_chains("nuts", deadline), impropriety=impropriety)
        initial_steps = max(MIN_DRAWS, math.ceil(1.1 * budget.ess / NUTS_CHAIN_COUNT))
        max_steps = math.inf if retune_count >= 2 else RETUNE_LENGTH_RATIO * initial_steps * 2**retune_count
        result = loop.run_until_converged(initial_steps, max_steps)
        if result.failures and (mode_count > 1 or retune_count) and _are_chains_separated(result.points):
            failures = (Failure("separated_chains"), result.failures[0])
            return replace(result.to_chains("nuts", deadline), convergence_failures=failures)
        if deadline.expired and check_divergences():
            result = replace(result, stop_reason=StopReason.TIMEOUT)
        needs_retuning = check_divergences() or result.stop_reason is StopReason.STEP_LIMIT
        if result.stop_reason is StopReason.TIMEOUT or not needs_retuning:
            break
        acceptances = acceptances[bool(check_divergences()) :]
        progress("tuning", None)
    return result.to_chains("nuts", deadline)


def _are_chains_separated(points: Array) -> bool:
    """Return whether well-mixed chains in `points`, `[chain, draw, coordinate]`, are far apart."""
    points = points[:, -MIN_DRAWS:]
    sds, jump_sds = points.std(axis=1), np.diff(points, axis=1).std(axis=1)
    separated_mask = np.ptp(points.mean(axis=1), axis=0) > 6 * sds.max(axis=0)
    return points.shape[1] == MIN_DRAWS and bool((separated_mask & (jump_sds > 0.5 * sds).all(axis=0)).any())


def _initialise_chains(target: Target, modes: Sequence[Mode], budget: Budget, rng: Generator) -> ChainBatch:
    if modes:
        chain_modes = [modes[chain % len(modes)] for chain in range(NUTS_CHAIN_COUNT)]
        states = [_draw_initial_state(target, mode, rng) for mode in chain_modes]
        metrics = [metric.build_factored_metric(mode.scale_factor) for mode in chain_modes]
    else:
        # A vague prior gives extreme initial points, even of high density, so half start near the origin.
        prior_points = mode_search.draw_initial_points(target, target, NUTS_CHAIN_COUNT, rng, budget.deadline)
        chain_indices = np.arange(NUTS_CHAIN_COUNT)
        prior_points = prior_points[chain_indices % len(prior_points)]
        uniform_points = rng.uniform(-1, 1, prior_points.shape)
        thresholds = np.where(chain_indices % 2, evaluate_log_density(target, prior_points), -np.inf)
        uniform_mask = evaluate_log_density(target, uniform_points) > thresholds
        points = np.where(uniform_mask[:, None], uniform_points, prior_points)
        if not len((window := AdaptationWindow.from_points(target, points)).points):
            raise ZeroDensityError(points)
        rows = [chain % len(window.points) for chain in range(NUTS_CHAIN_COUNT)]
        states = [window.get_state(row) for row in rows]
        metrics = [
            metric.build_diagonal_metric(1 / np.sqrt(1 + np.abs(window.gradients[row]))) for row in rows
        ]
    batch = ChainBatch(target, metrics, budget, rng)
    for chain, state in zip(batch.chains, states, strict=True):
        chain.state[:] = state
    return batch


def _draw_initial_state(target: Target, mode: Mode, rng: Generator) -> Array:
    """Return the state at a draw from the Gaussian at `mode`, shrunk until its density is typical."""
    dimensions = len(mode.point)
    offsets = rng.standard_normal((16, dimensions)) @ mode.scale_factor.T
    points = mode.point + 0.5 ** np.arange(16)[:, None] * offsets
    if not len((window := AdaptationWindow.from_points(target, points)).points):
        return np.hstack([mode.point, np.zeros(dimensions), mode.log_density])
    min_log_density = min(mode.log_density - 10 - 2 * dimensions, window.log_densities.max())
    return window.get_state(int(np.argmax(window.log_densities >= min_log_density)))


def _check_divergences(batch: ChainBatch, target_acceptance: float) -> list[Failure]:
    """Check the divergence rate. Its limit falls as `target_acceptance` rises, which hides divergences."""
    divergence_count = batch.divergence_count
    max_count = MAX_DIVERGENCE_RATE * (1 - target_acceptance) * batch.draw_count
    if divergence_count <= max_count:
        return []
    points = np.vstack([chain.draws.reshape(-1, chain.row_width)[:, :-1] for chain in batch.chains])
    mean_position = sum(chain.divergence_sums for chain in batch.chains) / divergence_count
    z_scores = np.nan_to_num(np.abs(mean_position - points.mean(axis=0)) / points.std(axis=0))
    weights = np.where(batch.target.bounded_mask, 3, 1)  # a scale is the usual cause
    name = batch.target.coordinate_names[int((z_scores * weights).argmax())]
    return [Failure("divergences", (name,), divergence_count, max_count, f"{batch.draw_count:,}")]
