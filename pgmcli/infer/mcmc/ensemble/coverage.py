"""Search new draws, from the prior and near the modes, for posterior mass that the proposals miss."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator

from pgmcli.expr.graph import Array
from pgmcli.infer.mcmc.ensemble.adaptation import ProposalFit
from pgmcli.infer.mcmc.student_mixture import StudentMixture
from pgmcli.optimise.multistart import modes as mode_search
from pgmcli.optimise.multistart.batched_newton import evaluate_log_density
from pgmcli.optimise.multistart.modes import Mode, fit_local_gaussian, guess_scale_factors
from pgmcli.runtime.deadline import Deadline
from pgmcli.target.protocols import Target

COVERAGE_NANOSECONDS = 4e6
MODE_DOF_AND_SCALE = 4, 2.5  # for the draws near the modes
MAX_CANDIDATES = 16
CANDIDATE_LOG_WEIGHT = 3.0  # log of posterior over proposal, above which a draw starts an optimiser run
MISSED_LOG_WEIGHT = 5.0  # above this, the chains almost never reach the draw
MIN_MASS_FRACTION = 1e-3  # less mass, as in the far tails of most posteriors, is ignored


@dataclass(frozen=True)
class CoverageResult:
    modes: list[Mode]  # known and newly found
    missed_modes: list[Mode]
    local_gaussians: list[Mode]  # away from the modes, where the proposal density is too low
    missed_gaussians: list[Mode]  # those whose log weight exceeds `MISSED_LOG_WEIGHT`


def check_coverage(
    target: Target, modes: Sequence[Mode], fits: Sequence[ProposalFit], rng: Generator, deadline: Deadline
) -> CoverageResult:
    subsampled = target.get_subsampled_density()
    log_evidence = float(np.median([fit.log_evidence for fit in fits]))
    draw_count = int(np.clip(COVERAGE_NANOSECONDS / (subsampled.cost + 300), 5000, 50_000))
    if max(len(fit.mixture) for fit in fits) > len(modes) + 2:  # complex shapes are harder to cover
        draw_count = min(50_000, 4 * draw_count)
    if subsampled.cost > 1e4:
        draw_count = max(500, int(draw_count * 1e4 / subsampled.cost))
    points = target.draw_prior(draw_count, rng)
    # A vague prior has no draws in the posterior's tails, but a subsampled density is inaccurate there.
    if subsampled is target:
        mode_mixture = StudentMixture.from_modes(modes, *MODE_DOF_AND_SCALE)
        points = np.vstack([points, mode_mixture.draw_points(draw_count // 3, rng)])
    log_densities = evaluate_log_density(subsampled, points)

    def compute_log_weights(points: Array, log_densities: Array, upper_bound: bool = False) -> Array:
        log_proposal = StudentMixture.log_density_lower_bound if upper_bound else StudentMixture.log_density
        proposal_log_densities = np.median([log_proposal(fit.proposal, points) for fit in fits], axis=0)
        return np.nan_to_num(log_densities - log_evidence - proposal_log_densities, nan=-np.inf)

    # One proposal suffices to select the few draws that are tested against all proposals.
    approximate_log_weights = np.nan_to_num(log_densities - fits[0].proposal.log_density(points), nan=-np.inf)
    if subsampled is target:
        candidates = np.flatnonzero(approximate_log_weights > log_evidence - CANDIDATE_LOG_WEIGHT)
        upper_bounds = compute_log_weights(points[candidates], log_densities[candidates], upper_bound=True)
        candidates = candidates[upper_bounds > CANDIDATE_LOG_WEIGHT]
        points, log_densities = points[candidates], log_densities[candidates]
    else:
        points = points[np.argsort(-approximate_log_weights)[:MAX_CANDIDATES]]
        log_densities = evaluate_log_density(target, points)
    log_weights = compute_log_weights(points, log_densities)
    candidates = np.flatnonzero(log_weights > CANDIDATE_LOG_WEIGHT)
    if not candidates.size:
        return CoverageResult(list(modes), [], [], [])

    # Draws of high weight may lead to new modes; draws of high density have the most local mass.
    by_density = candidates[np.argsort(-log_densities[candidates])]
    by_weight = candidates[np.argsort(-log_weights[candidates])]
    groups = by_density, by_density[log_weights[by_density] > MISSED_LOG_WEIGHT], by_weight
    start_indices = np.unique(np.concatenate([group[: MAX_CANDIDATES // 2] for group in groups]))
    maxima = mode_search.maximise_from(target, target, points[start_indices], deadline)
    all_modes = mode_search.merge_modes(target, modes, *maxima, deadline)
    min_log_mass = log_evidence + np.log(MIN_MASS_FRACTION)
    major_modes = [mode for mode in all_modes if mode.log_mass > min_log_mass]
    mode_weights = (compute_log_weights(m.point[None], np.array([m.log_density]))[0] for m in major_modes)
    missed_regions = [m for m, w in zip(major_modes, mode_weights, strict=True) if w > CANDIDATE_LOG_WEIGHT]
    if missed_regions:
        return CoverageResult(all_modes, missed_regions, [], [])
    gaussians = {i: _fit_typical_gaussian(target, points[i], log_densities[i]) for i in start_indices}
    gaussians = {index: gaussian for index, gaussian in gaussians.items() if gaussian.log_mass > min_log_mass}
    missed_regions = [gaussian for i, gaussian in gaussians.items() if log_weights[i] > MISSED_LOG_WEIGHT]
    return CoverageResult(all_modes, [], list(gaussians.values()), missed_regions)


def _fit_typical_gaussian(target: Target, point: Array, log_density: float) -> Mode:
    """Fit a local Gaussian, treating `point` as a member of its typical set and not as its mode."""
    gaussian = fit_local_gaussian(target, point, log_density, guess_scale_factors(target, point[None])[0])
    return replace(gaussian, log_density=log_density + len(point) / 2)
