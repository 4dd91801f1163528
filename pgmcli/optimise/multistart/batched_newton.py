"""Runs Newton's method from many initial points in lockstep, so that each density call is one batch.

Each iterate has a scale factor: a matrix whose columns are about one standard deviation long. The Hessian is
computed in that basis and then updates it, so no badly scaled matrix is ever factorised.
"""

from dataclasses import dataclass, replace

import numpy as np

from pgmcli.diagnostics.mcmc import NumericArray
from pgmcli.expr.graph import Array
from pgmcli.runtime.deadline import Deadline
from pgmcli.target.protocols import DifferentiableDensity

MAX_ITERATIONS = 150
MAX_STALLED_ITERATIONS = 4  # without improvement, unless the scale factor is still too small to show any
MAX_EXPANSION_ITERATIONS = 40
MAX_LOG_STEP = 5.0  # a longer step can increase the density but reach a degenerate region
MIN_IMPROVEMENT = 1e-3
PRUNING_MARGIN = 30.0
FUNNEL_MASS_DROP = 6.0  # decrease in log mass during the ascent
FUNNEL_DISTANCE = 3.0  # in the logarithm of a scale parameter
MIN_CURVATURE = 1e-3  # limits the growth rate of a scale factor
STEP_LENGTHS = np.array([1, 0.3, 3, 12])
BACKTRACK_LENGTHS = np.array([0.1, 0.025, 6e-3, 6e-4, 6e-5, 6e-7, 6e-9, 6e-12, 6e-16, 6e-22])
PLATEAU_STEPS = np.outer([1, -1], 2.0 ** np.arange(-8, 6)).ravel()


@dataclass(frozen=True)
class IterateBatch:
    points: Array  # [start, coordinate]
    log_densities: Array
    scale_factors: Array  # [start, coordinate, axis]

    def select_rows(self, rows: NumericArray) -> IterateBatch:
        return IterateBatch(self.points[rows], self.log_densities[rows], self.scale_factors[rows])

    def get_row(self, row: int) -> tuple[Array, float, Array]:
        return self.points[row], self.log_densities[row], self.scale_factors[row]

    def assign_rows(self, rows: NumericArray, source: IterateBatch) -> None:
        self.points[rows], self.log_densities[rows] = source.points, source.log_densities
        self.scale_factors[rows] = source.scale_factors

    @property
    def log_masses(self) -> Array:
        """The Laplace estimates of the log masses, up to an additive constant."""
        return self.log_densities + compute_log_volumes(self.scale_factors)


def maximise_batch(
    density: DifferentiableDensity,
    points: Array,
    factors: Array,
    bounded_mask: Array,
    deadline: Deadline,
    noise: float = 0,
) -> tuple[IterateBatch, IterateBatch]:
    """Return the final iterates from `points`, and the maximum-mass iterates of runs that entered a funnel.

    As a scale tends to 0, a hierarchical density can increase without limit while its mass vanishes. The log
    density never decreases. A run stops at a support boundary or breakpoint, or early if it cannot come
    within `noise` of the best run.
    """
    current = IterateBatch(points.copy(), evaluate_log_density(density, points), factors.copy())
    running = np.flatnonzero(np.isfinite(current.log_densities))
    max_mass, max_log_mass = current.select_rows(np.arange(len(points))), np.full(len(points), -np.inf)
    in_funnel = np.zeros(len(points), bool)
    stall_counts, gain_rate = np.zeros(len(points), int), np.zeros(len(points))
    for iteration in range(MAX_ITERATIONS):
        if not running.size or deadline.expired:
            break
        previous = current.select_rows(running)
        old_volumes = compute_log_volumes(previous.scale_factors)
        updated, is_stable = _take_newton_step(density, previous, bounded_mask)
        previous = replace(previous, scale_factors=updated.scale_factors)
        volumes = compute_log_volumes(previous.scale_factors)
        log_masses = previous.log_densities + volumes
        has_more_mass = log_masses > max_log_mass[running]
        max_mass.assign_rows(running[has_more_mass], previous.select_rows(has_more_mass))
        max_log_mass[running[has_more_mass]] = log_masses[has_more_mass]
        distance = np.abs((previous.points - max_mass.points[running]) * bounded_mask).max(axis=1)
        has_lost_mass = log_masses < max_log_mass[running] - FUNNEL_MASS_DROP
        in_funnel[running] = has_lost_mass & (distance > FUNNEL_DISTANCE)

        current.assign_rows(running, updated)
        improvement = updated.log_densities - previous.log_densities
        is_expanding = (volumes > old_volumes + 3) & (iteration < MAX_EXPANSION_ITERATIONS)
        is_stalled = (improvement < MIN_IMPROVEMENT) & ~is_expanding
        stall_counts[running] = np.where(is_stalled, stall_counts[running] + 1, 0)
        gain_rate[running] = np.maximum(improvement, gain_rate[running] / 2)
        is_done = stall_counts[running] >= MAX_STALLED_ITERATIONS
        is_done |= is_stable & (improvement < 10 * MIN_IMPROVEMENT)
        if iteration >= MAX_STALLED_ITERATIONS:
            best_index = np.where(in_funnel, -np.inf, current.log_densities).argmax()
            margin = gain_rate[running] * min(20, MAX_ITERATIONS - iteration) + PRUNING_MARGIN + noise
            best_value = current.log_densities[best_index]
            best_mass = best_value + compute_log_volumes(current.scale_factors[best_index])
            is_done |= (previous.log_densities + margin < best_value) & (log_masses + margin < best_mass)
            is_done |= in_funnel[running] & (distance > 4 * FUNNEL_DISTANCE)
        running = running[~is_done]
    is_maximum = ~in_funnel & np.isfinite(current.log_densities)
    return current.select_rows(is_maximum), max_mass.select_rows(in_funnel)


def compute_log_volumes(factors: Array) -> Array:
    scales = np.abs(factors).max(axis=-1, keepdims=True)
    return np.linalg.slogdet(factors / scales)[1] + np.log(scales).sum(axis=(-2, -1))


def compute_line_points(points: Array, directions: Array, lengths: Array) -> Array:
    """Return `points + lengths * directions`, indexed `[point, length, coordinate]`."""
    return points[:, None] + lengths[..., None] * directions[:, None]


def evaluate_log_density(density: DifferentiableDensity, points: Array) -> Array:
    """Return the log density at `points` of any shape, with -inf for points that overflowed."""
    rows = points.reshape(-1, points.shape[-1])
    values = np.where(np.isfinite(rows).all(axis=1), density.log_density(rows), -np.inf)
    return np.where(values < np.inf, values, -np.inf).reshape(points.shape[:-1])


def estimate_curvature(
    density: DifferentiableDensity, points: Array, factors: Array, gradients: Array, steps: Array
) -> Array:
    """Return the negated Hessians in the bases `factors`. A step outside the support gives a NaN row."""
    probes = points[:, None] + steps[..., None] * factors.swapaxes(1, 2)
    values, probe_gradients = density.compute_gradient(probes.reshape(-1, points.shape[1]))
    probe_gradients = np.where(np.isfinite(values)[:, None], probe_gradients, np.nan)
    return (gradients[:, None] - probe_gradients.reshape(probes.shape)) @ factors / steps[..., None]


def compute_whitening(curvatures: Array) -> Array:
    """Return the transforms that map `curvatures` to the identity, using absolute eigenvalues."""
    is_finite: NumericArray = np.asarray(np.isfinite(curvatures).all(axis=2))
    identity = np.eye(curvatures.shape[1])
    finite_mask = is_finite[:, :, None] & is_finite[:, None]
    curvatures = np.where(finite_mask, curvatures / 2 + curvatures.swapaxes(1, 2) / 2, identity)
    diagonal = np.abs(curvatures.diagonal(axis1=1, axis2=2))
    scales = np.maximum(diagonal, MIN_CURVATURE) ** -0.5
    equilibrated = np.clip(curvatures * scales[:, :, None] * scales[:, None], -1e6, 1e6)
    eigenvalues, eigenvectors = np.linalg.eigh(equilibrated)
    min_eigenvalue = np.where(diagonal.min(axis=1, keepdims=True) < MIN_CURVATURE, 0.1, MIN_CURVATURE)
    scaled_vectors = eigenvectors * np.maximum(np.abs(eigenvalues), min_eigenvalue)[:, None] ** -0.5
    return scales[:, :, None] * (scaled_vectors @ eigenvectors.swapaxes(1, 2))


def is_near_identity(transforms: Array) -> NumericArray:
    return np.abs(transforms - np.eye(transforms.shape[1])).max(axis=(1, 2)) < 0.25


def _take_newton_step(
    density: DifferentiableDensity, iterates: IterateBatch, bounded_mask: Array
) -> tuple[IterateBatch, NumericArray]:
    """Return the next iterates, and a mask of those whose scale factors are stable."""
    points, log_densities, factors = iterates.points, iterates.log_densities, iterates.scale_factors
    gradients = density.compute_gradient(points)[1]
    gradients = np.where(np.isfinite(gradients), gradients, 0)
    derivatives = (gradients[:, None] @ factors)[:, 0]
    # Difference in the descent direction, away from support boundaries. A large gradient needs a longer step,
    # to exceed the rounding error.
    max_steps = 0.01 / np.abs(factors * bounded_mask[:, None]).max(axis=1)
    steps = np.copysign(np.maximum(0.01, np.minimum(1e-5 * abs(derivatives), max_steps)), -derivatives)
    curvatures = estimate_curvature(density, points, factors, gradients, steps)
    is_flat = (derivatives == 0) & ~curvatures.any(axis=2)
    curvatures[is_flat] = np.nan  # otherwise the axis would grow without limit
    transforms = compute_whitening(curvatures)
    transforms *= np.where(np.isfinite(curvatures).all(axis=2) | is_flat, 1, 0.1)[:, None]
    new_factors = factors @ transforms
    factors = np.where(np.isfinite(new_factors).all(axis=(1, 2), keepdims=True), new_factors, factors)

    derivatives = (gradients[:, None] @ factors)[:, 0]
    directions = (factors @ derivatives[..., None])[..., 0]
    damping = np.minimum(1, MAX_LOG_STEP / np.abs(directions * bounded_mask).max(axis=1, keepdims=True))
    derivatives, directions = derivatives * damping, directions * damping
    updated = IterateBatch(points.copy(), log_densities.copy(), factors)
    _search_lines(density, updated, directions, STEP_LENGTHS)
    decrement = np.linalg.norm(derivatives, axis=1)
    is_rejected = (updated.log_densities <= log_densities) & np.isfinite(decrement)
    retry_rows = np.flatnonzero(is_rejected & (decrement**2 > MIN_IMPROVEMENT))
    if retry_rows.size:
        backtracked = updated.select_rows(retry_rows)
        length_indices = _search_lines(density, backtracked, directions[retry_rows], BACKTRACK_LENGTHS)
        shrinkage = 1 - np.sqrt(np.maximum(BACKTRACK_LENGTHS[length_indices], 1e-6))
        unit_vectors = derivatives[retry_rows] / decrement[retry_rows, None]
        correction = directions[retry_rows] * (shrinkage / decrement[retry_rows])[:, None]
        backtracked.scale_factors[:] -= correction[:, :, None] * unit_vectors[:, None]
        updated.assign_rows(retry_rows, backtracked)
    for axis in np.flatnonzero(is_flat.all(axis=0)):  # piecewise constant, so the gradient is uninformative
        _search_lines(density, updated, factors[:, :, axis], PLATEAU_STEPS)
    return updated, is_near_identity(transforms)


def _search_lines(
    density: DifferentiableDensity, iterates: IterateBatch, directions: Array, lengths: Array
) -> NumericArray:
    """Move each of `iterates` by the best of `lengths` if that improves it; return the best indices."""
    candidates = compute_line_points(iterates.points, directions, lengths)
    values = evaluate_log_density(density, candidates)
    indices = values.argmax(axis=1)
    rows = np.flatnonzero(values.max(axis=1) > iterates.log_densities)
    iterates.points[rows] = candidates[rows, indices[rows]]
    iterates.log_densities[rows] = values[rows, indices[rows]]
    return indices
