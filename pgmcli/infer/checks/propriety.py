"""Detect an improper posterior, which convergence diagnostics can miss."""

from collections.abc import Sequence

import numpy as np

from pgmcli.expr.graph import Array, Mask
from pgmcli.failures import Failure
from pgmcli.native.python_subset.types import Ints
from pgmcli.optimise.multistart.batched_newton import IterateBatch, evaluate_log_density, maximise_batch
from pgmcli.optimise.multistart.modes import Mode, fit_mode, invert_factors
from pgmcli.runtime.deadline import Deadline
from pgmcli.target.protocols import ConditionalDensity, Target

MAX_LOG_MAGNITUDE = 150.0  # exp(150) is 1e65, beyond any choice of units
MARGINAL_LOG_STEP = 10.0
MAX_ASPECT_RATIO = 1e11
MAX_SAMPLED_ASPECT_RATIO = 1e9
RIDGE_TEST_DISTANCE = 1000
MAX_RAY_COORDINATES = 24  # flat-prior coordinates, largest scale first
# In standard deviations; rounding error moves a much longer ray off a ridge.
RAY_DISTANCES: Array = 3 * np.exp2(np.arange(38.0))


def check_propriety(
    target: Target, modes: Sequence[Mode], maxima: IterateBatch, deadline: Deadline
) -> Failure | None:
    """Return a failure if the posterior is improper at `modes[0]`, and None otherwise."""
    mode, improper_mask = modes[0], np.array(target.improper_mask)
    unbounded_mask = _find_unbounded(target, mode, maxima, deadline) if improper_mask.any() else improper_mask
    collapsed_mask = np.linalg.norm(mode.scale_factor, axis=1) < 4 * np.spacing(np.abs(mode.point))
    return _make_failure(target, mode.point, unbounded_mask, collapsed_mask)


def check_propriety_from_draws(target: Target, points: Array, gradients: Array) -> Failure | None:
    """Check propriety from the draws `points` and their `gradients`, without a dense matrix."""
    centre, scales = points[-1], points.std(axis=0)
    unbounded_mask = np.zeros(len(centre), bool)
    if len(flat_indices := np.flatnonzero(target.improper_mask)):
        unbounded_mask = scales * gradients.std(axis=0) > MAX_SAMPLED_ASPECT_RATIO
        unbounded_mask |= _is_extreme(target, centre, scales)
        flat_indices = flat_indices[np.argsort(-scales[flat_indices])]
        unbounded_mask |= _find_flat_ridge(target, centre, scales, flat_indices[: len(points) - 2], gradients)
        flat_indices = flat_indices[:MAX_RAY_COORDINATES]
        deviations = points - points.mean(axis=0)
        covariances = deviations[:, flat_indices].T @ deviations / len(points)
        unbounded_mask |= _find_flat_rays(target, centre, scales, flat_indices, covariances)
    return _make_failure(target, centre, unbounded_mask, np.zeros(len(centre), bool))


def _find_flat_ridge(target: Target, point: Array, scales: Array, indices: Ints, gradients: Array) -> Mask:
    """Return a mask of the `indices` in the null direction of `gradients`, if the density is flat."""
    magnitudes = np.maximum(np.abs(gradients[:, indices]).max(axis=0), 1e-150)
    direction = np.zeros(len(point))
    _, singular_values, right_vectors = np.linalg.svd(gradients[:, indices] / magnitudes, full_matrices=False)
    direction[indices] = right_vectors[-1] / magnitudes
    loadings = np.nan_to_num(np.abs(direction) / scales)
    # Gradients do not detect a support boundary. The rounding error grows as `distance` squared.
    distance = RIDGE_TEST_DISTANCE / loadings.max()
    log_densities = evaluate_log_density(target, point + np.outer([0, distance, -distance], direction))
    equal_mask = np.abs(log_densities[1:] - log_densities[0]) < 1 + 1e-13 * distance**2
    is_flat = singular_values[-1] < singular_values[0] / MAX_SAMPLED_ASPECT_RATIO and equal_mask.any()
    return (loadings > 1e-3 * loadings.max()) & is_flat


def _make_failure(target: Target, point: Array, unbounded_mask: Mask, collapsed_mask: Mask) -> Failure | None:
    names, improper_mask = np.array(target.coordinate_names), np.array(target.improper_mask)
    divergent_mask = np.array(target.bounded_mask) & (np.abs(point) > MAX_LOG_MAGNITUDE)
    if (failed_mask := improper_mask & (unbounded_mask | divergent_mask)).any():
        return Failure("improper", tuple(names[failed_mask].tolist()))
    if (failed_mask := divergent_mask if divergent_mask.any() else collapsed_mask).any():
        return Failure("degenerate", tuple(names[failed_mask].tolist()))
    return None


def _find_unbounded(target: Target, mode: Mode, maxima: IterateBatch, deadline: Deadline) -> Mask:
    # Only rounding error limits the length of an exact ridge, so its aspect ratio is extreme.
    scales = np.linalg.norm(mode.scale_factor, axis=1)
    ridge_mask = scales * np.linalg.norm(invert_factors(mode.scale_factor), axis=0) > MAX_ASPECT_RATIO
    flat_indices = np.flatnonzero(target.improper_mask)
    covariances = mode.scale_factor[flat_indices] @ mode.scale_factor.T
    ray_mask = _find_flat_rays(target, mode.point, scales, flat_indices, covariances)
    unbounded_mask = ridge_mask | _is_extreme(target, mode.mean, scales) | ray_mask | _find_long_ridge(maxima)
    if not unbounded_mask.any() and len(unbounded_mask) > 1:
        for index in np.flatnonzero(np.logical_and(target.improper_mask, target.bounded_mask)):
            unbounded_mask[index] = _has_flat_marginal(target, mode, int(index), deadline)
    return unbounded_mask


def _is_extreme(target: Target, centre: Array, scales: Array) -> Mask:
    limits = np.where(target.bounded_mask, MAX_LOG_MAGNITUDE, np.exp(MAX_LOG_MAGNITUDE))
    return np.abs(centre) + 4 * scales > limits


def _has_flat_marginal(target: Target, mode: Mode, index: int, deadline: Deadline) -> bool:
    """Return whether the marginal density of the scale at `index` fails to decay as it increases."""
    point, scales = np.delete(mode.point, index), np.delete(np.linalg.norm(mode.scale_factor, axis=1), index)
    index_mask = np.arange(len(mode.point)) == index
    free_indices = np.flatnonzero(~index_mask).tolist()
    density, offset = target.get_subsampled_density(), MARGINAL_LOG_STEP * index_mask
    slices = [ConditionalDensity(density, mode.point + step * offset, free_indices) for step in (1, 2)]
    near_log_density, far_log_density = (evaluate_log_density(conditional, point) for conditional in slices)
    if not near_log_density - far_log_density < MARGINAL_LOG_STEP * len(mode.point):
        return False
    log_masses = []
    for conditional in slices:
        factors = np.diag(scales)[None]
        maxima, _ = maximise_batch(conditional, point[None], factors, np.zeros(len(point)), deadline)
        slice_mode = fit_mode(conditional, maxima.points[0], maxima.log_densities[0], maxima.scale_factors[0])
        log_masses.append(slice_mode.log_mass)
    return log_masses[1] > log_masses[0] - 0.2 * MARGINAL_LOG_STEP


def _find_flat_rays(target: Target, point: Array, scales: Array, indices: Ints, covariances: Array) -> Mask:
    """Return a mask of the coordinates that vary along a ray from `point` whose mass diverges.

    `covariances` has one row for each of the flat-prior coordinates `indices`.
    """
    # Directions: each flat-prior coordinate's axis, its regression line, and the radial direction.
    axis_directions = scales * (indices[:, None] == np.arange(len(point)))
    regression_directions = covariances / scales[indices, None]
    radial_direction = np.where(target.improper_mask, point, 0)
    directions = np.vstack([axis_directions, regression_directions, radial_direction])
    directions = np.vstack([directions, -directions])
    flat_mask = np.ones(len(directions), bool)
    for density in dict.fromkeys([target.get_subsampled_density(), target]):
        for ray in np.flatnonzero(flat_mask):
            ray_points = point + RAY_DISTANCES[:, None] * directions[ray]
            flat_mask[ray] = _has_flat_tail(evaluate_log_density(density, ray_points))
    flat_mask &= directions.any(axis=1)
    if flat_mask[: len(indices)].any() or flat_mask[len(flat_mask) // 2 :][: len(indices)].any():
        flat_mask &= np.count_nonzero(directions, axis=1) == 1
    return (np.abs(directions[flat_mask]) > 0.1 * scales).any(axis=0)


def _has_flat_tail(log_densities: Array) -> bool:
    """Return whether the mass between `RAY_DISTANCES` stops decreasing at the last finite values."""
    log_masses = (log_densities + np.log(RAY_DISTANCES))[np.isfinite(log_densities)]
    return len(log_masses) >= 3 and bool((np.diff(log_masses[-3:]) > -0.02).all())


def _find_long_ridge(maxima: IterateBatch) -> Mask:
    """Return a mask of the coordinates in which equally high `maxima` span many orders of magnitude."""
    if not len(maxima.points):
        return np.zeros(maxima.points.shape[1], bool)
    best_points = maxima.points[maxima.log_densities >= maxima.log_densities.max() - 0.01]
    scale_factor = maxima.scale_factors[maxima.log_densities.argmax()]
    exponents = np.log2(np.abs(best_points) + 1e-300).round()
    magnitude_counts = np.array([len(np.unique(column)) for column in exponents.T])
    wide_mask = np.ptp(best_points, axis=0) > np.abs(scale_factor).min(axis=1)
    return (magnitude_counts >= 6) & (np.ptp(exponents, axis=0) > 12) & wide_mask
