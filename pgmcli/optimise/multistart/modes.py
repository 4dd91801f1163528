"""Finds the modes of the posterior, and fits an approximate Gaussian to each."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pgmcli.diagnostics.mcmc import NumericArray
from pgmcli.expr.graph import Array
from pgmcli.optimise.multistart import batched_newton
from pgmcli.optimise.multistart.batched_newton import IterateBatch, compute_log_volumes, evaluate_log_density
from pgmcli.optimise.newton import ROUNDOFF
from pgmcli.runtime.deadline import Deadline
from pgmcli.target.protocols import DifferentiableDensity, Target

MAX_SEARCH_DIMENSIONS = 40  # beyond this, Newton's method costs more than a NUTS run
MAX_MODES = 48
LOG_MASS_CUTOFF = 12.0  # a mode this far below the maximum log mass is dropped
SUBSAMPLING_NOISE = 200.0  # error in log density differences, before scaling to all rows
SEARCH_ROUNDS = 6
SEARCH_NANOSECONDS = 1e7
SEGMENT_FRACTIONS = np.array([0.031, 0.17, 0.41, 0.73])  # uneven, since aliases are periodic
TWO_SIGMA_DROP = 2.0  # in a Gaussian log density, two standard deviations from the mode
MIN_MASS_RATIO = 0.02  # relative to the largest mode, for a mode that the chains must visit
MAX_PILOT_DIMENSIONS = 100
PILOT_DRAWS, PILOT_STARTS = 256, 16


class ZeroDensityError(Exception):
    """Raised if the density is zero at every point evaluated."""

    def __init__(self, points: Array) -> None:
        super().__init__(f"none of the {len(points):,} initial points has a finite log density")
        self.points = points


@dataclass(frozen=True)
class Mode:
    point: Array
    log_density: float
    mean: Array  # of the Gaussian; differs from `point` if the mode is skewed
    scale_factor: Array  # [coordinate, axis], a square root of its covariance

    @property
    def log_mass(self) -> float:
        log_volume = float(compute_log_volumes(self.scale_factor))
        return self.log_density + log_volume + len(self.point) / 2 * math.log(math.tau)


def invert_factors(factors: Array) -> Array:
    scales = np.abs(factors).max(axis=-1, keepdims=True)
    return np.linalg.inv(factors / scales) / scales.swapaxes(-2, -1)


def compute_square_factor(axes: Array) -> Array:
    """Return a square factor of `axes @ axes.T`, regularised so that rounding cannot make it singular."""
    return np.linalg.qr(np.vstack([axes.T, np.diag(1e-14 * np.abs(axes).max(axis=1))])).R.T


def find_modes(
    target: Target, rngs: Sequence[np.random.Generator], deadline: Deadline
) -> tuple[list[Mode], IterateBatch]:
    """Return the modes by decreasing mass, and the first round's maxima. Each of `rngs` draws its starts."""
    subsampled = target.get_subsampled_density()
    dimensions = len(target.coordinate_names)
    run_cost = 20 * (dimensions + 6) * (2 * subsampled.cost + 30 * dimensions)
    start_count = int(np.clip(SEARCH_NANOSECONDS / run_cost / len(rngs), 4 if dimensions < 200 else 1, 32))

    def run_multistart(density: DifferentiableDensity, count: int) -> tuple[IterateBatch, IterateBatch]:
        points = np.concatenate([draw_initial_points(target, density, count, rng, deadline) for rng in rngs])
        return maximise_from(target, density, points, deadline)

    initial_results = run_multistart(subsampled, start_count)
    modes = merge_modes(target, [], *initial_results, deadline)
    if not modes:  # the rows outside the subsample give zero density at every maximum
        subsampled = target
        initial_results = run_multistart(subsampled, start_count)
        modes = merge_modes(target, [], *initial_results, deadline)
    # Several modes suggest that there are more, so double the search until it finds no significant one.
    for _ in range(SEARCH_ROUNDS):
        if len(modes) < 2 or len(modes) == MAX_MODES or deadline.expired:
            break
        known_modes, start_count = modes, 2 * start_count
        modes = merge_modes(target, known_modes, *run_multistart(subsampled, start_count), deadline)
        new_modes = [mode for mode in modes if not any(mode is known for known in known_modes)]
        if all(mode.log_mass < modes[0].log_mass - LOG_MASS_CUTOFF / 2 for mode in new_modes):
            break
    return modes, initial_results[0]


def maximise_from(
    target: Target, subsampled: DifferentiableDensity, points: Array, deadline: Deadline
) -> tuple[IterateBatch, IterateBatch]:
    """Maximise `subsampled`, then `target` from its distinct maxima. Return as `maximise_batch` does."""
    bounded, factors = np.array(target.bounded_mask), guess_scale_factors(target, points)
    if subsampled is not target:
        noise = SUBSAMPLING_NOISE * target.cost / subsampled.cost
        maxima, funnels = batched_newton.maximise_batch(subsampled, points, factors, bounded, deadline, noise)
        indices = _select_distinct_maxima(subsampled, [], maxima, noise)[: MAX_MODES // 4]
        best_funnel = np.argsort(-funnels.log_masses)[:1]
        points = np.vstack([maxima.points[indices], funnels.points[best_funnel]])
        factors = np.vstack([maxima.scale_factors[indices], funnels.scale_factors[best_funnel]])
    return batched_newton.maximise_batch(target, points, factors, bounded, deadline)


def guess_scale_factors(target: Target, points: Array) -> Array:
    """Return diagonal scale factors at `points`, which need only be within a few orders of magnitude."""
    scales = np.where(np.array(target.bounded_mask) | (points == 0), 1.0, np.abs(points))
    return scales[:, :, None] * np.eye(points.shape[1]) / 4


def merge_modes(
    target: Target,
    known_modes: Sequence[Mode],
    maxima: IterateBatch,
    funnels: IterateBatch,
    deadline: Deadline,
) -> list[Mode]:
    """Return `known_modes`, the distinct `maxima`, and a funnel iterate if it has more mass than all."""
    modes = list(known_modes)
    for index in _select_distinct_maxima(target, known_modes, maxima):
        if modes and deadline.expired:
            break
        modes.append(fit_mode(target, *maxima.get_row(index)))
    gaussians = [fit_local_gaussian(target, *funnels.get_row(i)) for i in np.argsort(-funnels.log_masses)[:3]]
    for gaussian in sorted(gaussians, key=lambda gaussian: -gaussian.log_mass)[:1]:
        if all(gaussian.log_mass > mode.log_mass + 1 for mode in modes):
            modes.append(gaussian)
    modes.sort(key=lambda mode: -mode.log_mass)
    return [mode for mode in modes[:MAX_MODES] if mode.log_mass >= modes[0].log_mass - LOG_MASS_CUTOFF]


def fit_local_gaussian(density: DifferentiableDensity, point: Array, value: float, factor: Array) -> Mode:
    """Fit a Gaussian to the mass around a non-stationary `point`, whose log density is `value`."""
    factor = _refine_scale_factor(density, point, factor)
    values = evaluate_log_density(density, point + np.stack([factor.T, -factor.T]))
    # If the gradient is large, the curvature overestimates the width of the region of similar density.
    return _build_mode(point, value, point, factor / np.clip(np.abs(values - value).min(axis=0) / 2, 1, 1e6))


def fit_mode(density: DifferentiableDensity, point: Array, log_density: float, factor: Array) -> Mode:
    """Fit a Laplace approximation at `point`, with each axis rescaled to the measured density decrease.

    The rescaling handles support boundaries, breakpoints and plateaus, where the Hessian is uninformative.
    """
    factor = _refine_scale_factor(density, point, factor)
    directions = np.concatenate([factor.T, -factor.T])
    forward, backward = _find_drop_distances(density, point, log_density, directions).reshape(2, -1)
    mean = point + factor @ (forward - backward) / 4
    # Many small shifts can sum to a large decrease in log density.
    if not evaluate_log_density(density, mean) > log_density - len(point):
        mean = point
    return _build_mode(point, log_density, mean, factor * (forward + backward) / 4)


def _build_mode(point: Array, log_density: float, mean: Array, factor: Array) -> Mode:
    if np.isfinite(factor).all() and np.isfinite(
        compute_log_volumes(factor := compute_square_factor(factor))
    ):
        return Mode(point, log_density, mean, factor)
    return Mode(point, log_density, point, np.diag(1e-8 * np.abs(point) + 1e-100))


def _refine_scale_factor(density: DifferentiableDensity, point: Array, factor: Array) -> Array:
    """Update `factor` from the curvature over one standard deviation around `point`."""
    gradient = density.compute_gradient(point[None])[1]
    steps = np.outer([0.5, -0.5], np.ones(len(point)))
    for _ in range(3):
        one_sided = batched_newton.estimate_curvature(density, point[None], factor[None], gradient, steps)
        forward, backward = one_sided[:, None]
        curvature = np.where(np.isfinite(forward), forward, backward)
        curvature = np.where(np.isfinite(backward), (curvature + backward) / 2, curvature)
        curvature[np.abs(curvature).max(axis=2) < 1e-9] = np.nan
        transform = batched_newton.compute_whitening(curvature)
        factor = factor @ transform[0]
        if batched_newton.is_near_identity(transform)[0]:
            break
    return factor


def _find_drop_distances(density: DifferentiableDensity, point: Array, value: float, axes: Array) -> Array:
    """Return the distance along each row of `axes` at which the log density drops by `TWO_SIGMA_DROP`."""
    drops = value - evaluate_log_density(density, point + 2 * axes)
    distances = 2 * np.sqrt(TWO_SIGMA_DROP / drops)
    irregular_rows = np.flatnonzero(~((drops > TWO_SIGMA_DROP / 2) & (drops < TWO_SIGMA_DROP * 2)))
    if irregular_rows.size:
        low, high = np.full(irregular_rows.size, -60.0), np.full(irregular_rows.size, 60.0)  # log2
        for _ in range(9):
            middle = (low + high) / 2
            probes = point + 2 ** middle[:, None] * axes[irregular_rows]
            has_dropped = evaluate_log_density(density, probes) < value - TWO_SIGMA_DROP
            low, high = np.where(has_dropped, low, middle), np.where(has_dropped, middle, high)
        distances[irregular_rows] = 2**high
    return distances


def _select_distinct_maxima(
    density: DifferentiableDensity, known_modes: Sequence[Mode], maxima: IterateBatch, noise: float = 0
) -> NumericArray:
    """Return the indices of the `maxima`, best first, separated from `known_modes` and all better maxima.

    Ursem's (1999) hill-valley test needs no metric, and also merges runs that stalled in the same basin.
    """
    if not len(maxima.log_densities):
        return np.empty(0, int)
    max_value = max([maxima.log_densities.max(), *(mode.log_density for mode in known_modes)])
    # A maximum of low density can still have significant mass if it is wide.
    log_masses = maxima.log_masses
    best_mass = log_masses[maxima.log_densities.argmax()] - (maxima.log_densities.max() - max_value)
    has_mass = log_masses > best_mass - 2 * LOG_MASS_CUTOFF
    is_candidate = (maxima.log_densities >= max_value - LOG_MASS_CUTOFF - noise) | has_mass
    remaining = np.flatnonzero(is_candidate)
    remaining = remaining[np.argsort(-maxima.log_densities[remaining], kind="stable")]

    def filter_separated(point: Array, log_density: float) -> NumericArray:
        if not remaining.size:
            return remaining
        starts = maxima.points[remaining]
        segments = batched_newton.compute_line_points(starts, point - starts, SEGMENT_FRACTIONS)
        endpoint_min = np.minimum(maxima.log_densities[remaining], log_density)
        segment_min = evaluate_log_density(density, segments).min(axis=1)
        return remaining[segment_min < endpoint_min - 0.02 - ROUNDOFF * np.abs(endpoint_min)]

    for mode in known_modes:
        remaining = filter_separated(mode.point, mode.log_density)
    selected: list[int] = []
    while remaining.size and len(selected) < MAX_MODES:
        selected.append(int(remaining[0]))
        remaining = remaining[1:]
        remaining = filter_separated(maxima.points[selected[-1]], maxima.log_densities[selected[-1]])
    return np.array(selected, int)


def draw_initial_points(
    target: Target, density: DifferentiableDensity, count: int, rng: np.random.Generator, deadline: Deadline
) -> Array:
    """Return `count` prior draws: half of the highest `density`, and half arbitrary, for diversity."""
    draw_count = count * int(np.clip(2e4 / density.cost, 8, 32))
    prior_draws = target.draw_prior(draw_count, rng)
    points, log_densities = prior_draws, evaluate_log_density(density, prior_draws)
    for attempt in range(1, 25):
        if np.isfinite(log_densities).sum() >= (1 if deadline.expired else count):
            break
        # The likelihood may be nonzero only in the far tails of the prior.
        draws = target.draw_prior(max(draw_count, int(min(4000, 2e7 / density.cost))), rng)
        scale = rng.standard_cauchy(draws.shape if attempt % 2 else (len(draws), 1)) * 1.3**attempt
        draws = draws + scale * (rng.permutation(draws) - draws) * (attempt > 3)
        points = np.vstack([points, draws])
        log_densities = np.append(log_densities, evaluate_log_density(density, draws))
    finite_rows = np.flatnonzero(np.isfinite(log_densities))
    if not finite_rows.size:
        raise ZeroDensityError(prior_draws[:64])
    other_rows = finite_rows[count // 2 :]
    best_rows = other_rows[np.argsort(-log_densities[other_rows])[: count - count // 2]]
    return points[np.append(finite_rows[: count // 2], best_rows)]


def draw_pilot_points(target: Target, rng: np.random.Generator) -> Array:
    """Return the prior draws of highest density, or none if `target` exceeds `MAX_PILOT_DIMENSIONS`."""
    if not 0 < len(target.coordinate_names) <= MAX_PILOT_DIMENSIONS:
        return np.empty((0, len(target.coordinate_names)))
    with np.errstate(all="ignore"):
        points = target.draw_prior(PILOT_DRAWS, rng)
        log_densities = evaluate_log_density(target.get_subsampled_density(), points)
        return points[np.argsort(-log_densities)[:PILOT_STARTS]]


def sample_near_mode(
    target: Target, initial_points: Array, draw_count: int, rng: np.random.Generator, deadline: Deadline
) -> tuple[Array, float]:
    """Maximise `target` from `initial_points`, and sample the Laplace approximation at the mode of most mass.

    Return `draw_count` points and that mode's log mass, or an empty array and -inf if no mode is found.
    """
    points, maxima = initial_points, None
    with np.errstate(all="ignore"):
        if len(points):
            points = points[np.isfinite(evaluate_log_density(target.get_subsampled_density(), points))]
        if len(points):
            maxima = maximise_from(target, target.get_subsampled_density(), points, deadline)[0]
    if maxima is None or not np.isfinite(maxima.log_masses).any():
        return initial_points[:0], -math.inf
    best_index = np.nan_to_num(maxima.log_masses, nan=-math.inf, posinf=-math.inf).argmax()
    offsets = rng.standard_normal((draw_count, initial_points.shape[1])) @ maxima.scale_factors[best_index].T
    return maxima.points[best_index] + offsets, float(maxima.log_masses[best_index])


def select_significant_modes(modes: Sequence[Mode]) -> list[Mode]:
    """Return the sorted `modes` whose mass may exceed `MIN_MASS_RATIO`, allowing for Laplace error."""
    return [mode for mode in modes if mode.log_mass > modes[0].log_mass + np.log(MIN_MASS_RATIO) - 3]
