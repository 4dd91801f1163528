"""Adapt one chain's independence proposal to the posterior.

Each round refits the proposal to its importance-weighted draws (population Monte Carlo). Those draws omit the
regions that it does not cover, so a population of exploration walkers also takes local steps.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.random import Generator

from pgmcli.expr.graph import Array
from pgmcli.infer.mcmc.ensemble.moves import LEAPFROG_STEPS, Population, apply_de_move, apply_hmc_move
from pgmcli.infer.mcmc.ensemble.surrogate import Surrogate
from pgmcli.infer.mcmc.student_mixture import StudentMixture
from pgmcli.optimise.multistart.batched_newton import evaluate_log_density
from pgmcli.optimise.multistart.modes import Mode, compute_square_factor
from pgmcli.runtime.deadline import Deadline
from pgmcli.target.protocols import DifferentiableDensity

MAX_ROUNDS = 24
UNBUDGETED_ROUNDS = 5  # allowed even if they exceed `BUDGET_NANOSECONDS`
BUDGET_NANOSECONDS = 1.5e8
MAX_STALLED_ROUNDS = 3
TARGET_AUTOCORRELATION_TIME = 1.3  # refitting cannot improve much on this
MAX_AUTOCORRELATION_TIME = 3.5
MAX_COMPONENTS = 20
EM_STEPS = 4
BATCH_VALUES = 1 << 21
MIN_HMC_DIMENSIONS = 5
DIAGNOSTIC_NANOSECONDS = 250  # per coordinate of a stored draw
SAVING_MULTIPLIER = 3  # a batch misses most high-weight regions, so it underestimates a refit's saving
ROUND_NANOSECONDS = 2e6  # cost of a refit, excluding density evaluations
MAX_SURROGATE_DIMENSIONS = 6
SURROGATE_ROUNDS, SURROGATE_DRAWS = 3, 1500
KNOT_NANOSECONDS = 60  # per surrogate knot and draw, including the refit


@dataclass(frozen=True)
class ProposalFit:
    """A proposal, with mixing statistics estimated from a batch of its draws."""

    mixture: StudentMixture  # the fitted components
    proposal: StudentMixture  # `mixture` plus defensive components
    batch: Population
    log_weights: Array
    acceptance: float  # estimated for an independence sampler
    autocorrelation_time: float  # evaluations per effective draw
    explorers: Population | None
    step_size: float | None = None  # for HMC moves, if `explorers` used them

    @property
    def log_evidence(self) -> float:
        max_log_weight = self.log_weights.max()
        return max_log_weight + np.log(np.exp(self.log_weights - max_log_weight).mean())

    def draw_initial_points(self, count: int, rng: Generator) -> Population:
        """Resample `count` approximate posterior draws, without replacement if the batch allows."""
        order = np.argsort(-(self.log_weights + rng.gumbel(size=len(self.log_weights))))
        candidates = self.batch.select_rows(order[: np.isfinite(self.log_weights).sum()])
        if self.explorers is not None:
            candidates = Population.concatenate(self.explorers, candidates)
        return candidates.select_rows(np.arange(count) % len(candidates.log_densities))


class ProposalAdapter:
    checkpointed = ("rng", "_step_size")

    def __init__(
        self, density: DifferentiableDensity, ess: float, rng: Generator, deadline: Deadline
    ) -> None:
        """Scale the adaptation cost to `ess`, the effective draws required of this chain."""
        self.density, self.target_ess, self.rng, self.deadline = density, ess, rng, deadline
        self._step_size: float | None = None

    def fit_initial_proposal(self, modes: Sequence[Mode]) -> ProposalFit:
        mixture = StudentMixture.from_modes(modes, 40 + 8 * len(modes[0].point))
        affordable_size = np.clip(1e6 / (self.density.cost + mixture.cost), 48, 1000)
        batch_size = max(affordable_size, min(self.target_ess / 12, 4000))
        return self._evaluate_proposal(mixture, modes, 0.025, int(batch_size) + 32 * (len(modes) - 1), None)

    def add_regions(self, fit: ProposalFit, modes: Sequence[Mode], regions: Sequence[Mode]) -> ProposalFit:
        """Add components at `regions`, which are a subset of `modes`, and adapt the proposal."""
        components = StudentMixture.from_modes(regions, 8)
        mixture = StudentMixture.from_mixtures((0.8, fit.mixture), (0.2, components))
        fit = self._evaluate_proposal(mixture, modes, 0.1, len(fit.log_weights), fit.explorers)
        return self.adapt_proposal(fit, modes)

    def refit_to_draws(self, fit: ProposalFit, modes: Sequence[Mode], points: Array) -> ProposalFit:
        """Refit the proposal to the chain's draws `points`, which reach regions that it does not cover."""
        visited = Population(points, evaluate_log_density(self.density, points))
        rows = self.rng.choice(len(points), _count_explorers(fit.mixture.dimensions))
        mixture = self._refit_mixture(fit, visited, len(points) / 4)
        fit = self._evaluate_proposal(mixture, modes, 0.1, len(fit.log_weights), visited.select_rows(rows))
        return self.adapt_proposal(fit, modes)

    def adapt_proposal(self, fit: ProposalFit, modes: Sequence[Mode]) -> ProposalFit:
        fit = self._refit_to_surrogate(fit, modes)
        best_fit, stalled_rounds, total_cost = fit, 0, 0.0
        min_batch_size = 20 * _count_parameters(fit.mixture.dimensions) + 200
        max_batch_size = min(30_000, BATCH_VALUES / fit.mixture.dimensions)
        for round_index in range(MAX_ROUNDS):
            draw_cost = self.density.cost + fit.proposal.cost
            base_size = np.clip(3e6 / draw_cost, min_batch_size, 4 * min_batch_size)
            batch_size = int(min(base_size * (1 + round_index / 3), max_batch_size))
            refit_cost = batch_size * (draw_cost + EM_STEPS * fit.mixture.cost) + ROUND_NANOSECONDS
            diagnostic_cost = DIAGNOSTIC_NANOSECONDS * fit.mixture.dimensions
            best_time = best_fit.autocorrelation_time
            saved_draws = SAVING_MULTIPLIER * (best_time - TARGET_AUTOCORRELATION_TIME) * self.target_ess
            expected_saving = saved_draws * (draw_cost + diagnostic_cost)
            is_too_costly = expected_saving < refit_cost and best_time < MAX_AUTOCORRELATION_TIME
            total_cost += refit_cost
            is_over_budget = total_cost > BUDGET_NANOSECONDS and round_index >= UNBUDGETED_ROUNDS
            is_stalled = stalled_rounds >= MAX_STALLED_ROUNDS
            if is_too_costly or is_over_budget or is_stalled or self.deadline.expired:
                break
            mixture, visited, visited_ess = fit.mixture, None, 0.0
            if fit.autocorrelation_time > MAX_AUTOCORRELATION_TIME or fit.explorers is not None:
                fit, visited, visited_ess = self._advance_explorers(fit, batch_size)
            if visited is not None or len(fit.log_weights) >= min_batch_size / 2:
                mixture = self._refit_mixture(fit, visited, visited_ess)
            fit = self._evaluate_proposal(mixture, modes, 0.1, batch_size, fit.explorers)
            # The batch size bounds the estimated autocorrelation time, so new mass also counts as progress.
            has_higher_acceptance = fit.acceptance > 1.1 * best_fit.acceptance + 0.005
            has_improved = fit.autocorrelation_time < 0.8 * best_time or has_higher_acceptance
            has_more_mass = fit.log_evidence > best_fit.log_evidence + 0.5
            stalled_rounds = 0 if has_improved or has_more_mass else stalled_rounds + 1
            total_cost -= refit_cost * has_more_mass
            if has_more_mass or _score_fit(fit) > 0.9 * _score_fit(best_fit):
                best_fit = fit
        return replace(best_fit, explorers=fit.explorers, step_size=self._step_size)

    def _refit_to_surrogate(self, fit: ProposalFit, modes: Sequence[Mode]) -> ProposalFit:
        """Refit `fit` to a surrogate density if the expected saving exceeds the cost."""
        dimensions, cost = fit.mixture.dimensions, self.density.cost
        knot_count = 6 * _count_parameters(dimensions) + 12
        surrogate_cost = SURROGATE_ROUNDS * SURROGATE_DRAWS * knot_count * KNOT_NANOSECONDS
        refit_cost = (knot_count + len(fit.log_weights)) * cost + surrogate_cost
        expected_saving = SAVING_MULTIPLIER * (fit.autocorrelation_time - 1.05) * self.target_ess * cost
        is_unsupported = len(modes) > 1 or len(fit.mixture) > 1 or dimensions > MAX_SURROGATE_DIMENSIONS
        if is_unsupported or expected_saving < refit_cost or self.deadline.expired:
            return fit
        points = StudentMixture.from_modes(modes, 30, 1.7).draw_points(knot_count, self.rng)
        surrogate = Surrogate(modes[0], Population(points, evaluate_log_density(self.density, points)))
        mixture = StudentMixture.from_modes(modes, 8, 1.2)
        for _ in range(SURROGATE_ROUNDS):
            proposal = _add_defensive_components(mixture, modes, 0.1)
            points = proposal.draw_points(SURROGATE_DRAWS, self.rng)
            batch = Population(points, surrogate.log_density(points))
            if not np.isfinite(log_weights := _compute_log_weights(proposal, batch)).any():
                return fit
            round_fit = replace(fit, mixture=mixture, batch=batch, log_weights=log_weights)
            mixture = self._refit_mixture(round_fit, None, 0)
        surrogate_fit = self._evaluate_proposal(mixture, modes, 0.05, len(fit.log_weights), fit.explorers)
        # Both scores are noisy and the refit uses more information, so reject only a clearly worse one.
        return surrogate_fit if _score_fit(surrogate_fit) > 0.7 * _score_fit(fit) else fit

    def _evaluate_proposal(
        self,
        mixture: StudentMixture,
        modes: Sequence[Mode],
        defensive_weight: float,
        batch_size: int,
        explorers: Population | None,
    ) -> ProposalFit:
        proposal = _add_defensive_components(mixture, modes, defensive_weight)
        points = proposal.draw_points(batch_size, self.rng)
        log_densities = evaluate_log_density(self.density, points)
        if not np.isfinite(log_densities).any():
            points[0], log_densities[0] = modes[0].point, modes[0].log_density
        batch = Population(points, log_densities)
        log_weights = _compute_log_weights(proposal, batch)
        weights = np.exp(log_weights - log_weights.max())
        acceptance, autocorrelation_time = _estimate_mixing(log_weights, log_weights, weights / weights.sum())
        if explorers is not None:
            uniform_weights = np.full(len(explorers.log_densities), 1 / len(explorers.log_densities))
            explorer_log_weights = _compute_log_weights(proposal, explorers)
            explorer_mixing = _estimate_mixing(log_weights, explorer_log_weights, uniform_weights)
            acceptance = (acceptance + explorer_mixing[0]) / 2
            autocorrelation_time = max(autocorrelation_time, explorer_mixing[1])
        return ProposalFit(mixture, proposal, batch, log_weights, acceptance, autocorrelation_time, explorers)

    def _advance_explorers(self, fit: ProposalFit, batch_size: int) -> tuple[ProposalFit, Population, float]:
        """Advance the exploration walkers. Return the updated `fit`, the visited points and their ESS."""
        dimensions = fit.mixture.dimensions
        walker_count = _count_explorers(dimensions)
        explorers = fit.draw_initial_points(walker_count, self.rng)
        # The batch is already evaluated, so use it for independence steps first.
        rows = np.arange(walker_count)
        log_weights = np.append(_compute_log_weights(fit.proposal, explorers), fit.log_weights)
        for step in range(1, min(len(log_weights) // walker_count, 9)):
            proposal_rows = step * walker_count + np.arange(walker_count)
            thresholds = log_weights[proposal_rows] + self.rng.standard_exponential(walker_count)
            rows = np.where(thresholds > log_weights[rows], proposal_rows, rows)
        explorers = Population.concatenate(explorers, fit.batch).select_rows(rows)

        sweep_count = max(4, int(batch_size / walker_count * (2 if fit.acceptance < 0.3 else 0.5)))
        # The cost of differential evolution is proportional to the dimension; HMC scales better.
        mixes_poorly = fit.acceptance < 0.5 or fit.autocorrelation_time > 20
        uses_hmc = dimensions >= MIN_HMC_DIMENSIONS and (mixes_poorly or self._step_size is not None)
        if uses_hmc:
            sweep_count = max(4, sweep_count // (2 * LEAPFROG_STEPS))
        snapshots = []
        for remaining_sweeps in reversed(range(sweep_count)):
            explorers = apply_de_move(partial(evaluate_log_density, self.density), explorers, self.rng)
            if uses_hmc:
                explorers = self._apply_adaptive_hmc(explorers, fit.mixture)
            if remaining_sweeps % (1 + sweep_count // 16) == 0:
                snapshots.append(explorers)
            if self.deadline.expired and snapshots:
                break
        visited_ess = walker_count * (1 + sweep_count / (3 if uses_hmc else 6 * dimensions))
        return replace(fit, explorers=explorers), Population.concatenate(*snapshots), visited_ess

    def _apply_adaptive_hmc(self, explorers: Population, mixture: StudentMixture) -> Population:
        step_size = self._step_size or mixture.dimensions**-0.25
        updated_explorers = apply_hmc_move(self.density, explorers, mixture, step_size, self.rng)
        acceptance = updated_explorers.differs_from(explorers).mean()
        self._step_size = float(np.clip(step_size * np.exp(1.5 * (acceptance - 0.6)), 0.05, 1.5))
        return updated_explorers

    def _refit_mixture(self, fit: ProposalFit, visited: Population | None, ess: float) -> StudentMixture:
        """Add components where the importance weights are high, then run EM. `ess` is that of `visited`."""
        points, log_weights = fit.batch.points, fit.log_weights
        weights, exponent = _temper_weights(log_weights)
        # Tempered weights represent the proposal more than the target.
        weights *= exponent**2 / (weights @ weights)
        if visited is not None:
            points = np.vstack([points, visited.points])
            log_weights = np.append(log_weights, _compute_log_weights(fit.proposal, visited))
            weights = np.append(weights, np.full(len(visited.points), ess / len(visited.points)))
        total_ess = weights.sum()
        # Subsample the low-weight points without bias, since every point costs the same in EM.
        min_weight = 0.25 * min(1, total_ess / 500)
        retained_mask = weights > min_weight * self.rng.random(len(weights))
        if not retained_mask.any():
            return fit.mixture
        points, log_weights = points[retained_mask], log_weights[retained_mask]
        weights = np.maximum(weights[retained_mask], min_weight)

        dimensions = fit.mixture.dimensions
        mixture = fit.mixture.rescale_components(1, 4 + 2 * dimensions)
        max_components = min(MAX_COMPONENTS, total_ess / (2 * _count_parameters(dimensions) + 10))
        if (added_count := int(min(max_components - len(mixture), 1 + len(mixture) // 2))) > 0:
            keys = np.log(weights) + log_weights + self.rng.gumbel(size=len(points))
            centres = points[np.argsort(-keys)[:added_count]]
            new_weights, dofs = np.full((2, len(centres)), [[1 / len(centres)], [mixture.dofs[0]]])
            nearest_indices = mixture.compute_log_responsibilities(centres).argmax(axis=0)
            scale_factors = 0.8 * mixture.scale_factors[nearest_indices]
            new_components = StudentMixture(new_weights, centres, scale_factors, dofs)
            mixture = StudentMixture.from_mixtures((len(mixture), mixture), (added_count / 2, new_components))
        for _ in range(EM_STEPS):
            mixture = mixture.run_em_step(points, weights)
        return mixture


def _count_parameters(dimensions: int) -> int:
    return dimensions * (dimensions + 3) // 2


def _count_explorers(dimensions: int) -> int:
    return 32 * min(32, 4 + dimensions // 4)


def _compute_log_weights(proposal: StudentMixture, population: Population) -> Array:
    log_weights = population.log_densities - proposal.log_density(population.points)
    return np.where(np.isfinite(log_weights), log_weights, -np.inf)


def _score_fit(fit: ProposalFit) -> float:
    """Score `fit`. Autocorrelation time alone would favour a batch that missed high-weight regions."""
    return fit.acceptance**2 / np.sqrt(fit.autocorrelation_time)


def _add_defensive_components(base: StudentMixture, modes: Sequence[Mode], weight: float) -> StudentMixture:
    """Add heavy tails, which bound the weights (Hesterberg 1995) and cover `modes` that EM dropped."""
    centre, root_weights = base.select_dominant_component().centres, np.sqrt(base.weights)[:, None]
    offsets = root_weights * (base.centres - centre)
    scale_factor = compute_square_factor(
        np.hstack([offsets.T, *(root_weights[..., None] * base.scale_factors)])
    )
    envelope = StudentMixture(np.ones(1), centre, scale_factor[None], np.ones(1))
    mode_tails = StudentMixture.from_modes(modes, 3, 1.2)
    tails = mode_tails, envelope.rescale_components(1.3, 4), envelope.rescale_components(2, 1)
    weighted_tails = zip((weight * 0.4, weight * 0.4, weight * 0.2), tails, strict=True)
    return StudentMixture.from_mixtures((1 - weight, base), *weighted_tails)


def _estimate_mixing(log_weights: Array, state_log_weights: Array, masses: Array) -> tuple[float, float]:
    """Estimate an independence sampler's acceptance rate and autocorrelation time from holding times.

    `log_weights` are the log importance weights of proposal draws, and `state_log_weights` those of
    posterior draws, which have the probability `masses`.
    """
    weights = np.sort(np.exp(log_weights - log_weights.max()))
    state_weights = np.exp(np.clip(state_log_weights - log_weights.max(), -200, 20))
    ranks = np.searchsorted(weights, state_weights)
    partial_sums = np.append(0, np.cumsum(weights))[ranks]
    acceptance = (partial_sums / state_weights + len(weights) - ranks) / len(weights)
    return float(masses @ acceptance), float(masses @ (2 / acceptance - 1))


def _temper_weights(log_weights: Array) -> tuple[Array, float]:
    """Return normalised weights, tempered until their ESS suffices for EM, and the exponent used."""
    finite_mask = np.isfinite(log_weights)
    relative_log_weights = np.where(finite_mask, log_weights - log_weights.max(), 0)
    for exponent in 0.7 ** np.arange(30):
        weights = np.exp(exponent * relative_log_weights) * finite_mask
        weights /= weights.sum()
        if 1 / (weights @ weights) >= 0.1 * finite_mask.sum():
            break
    return weights, exponent
