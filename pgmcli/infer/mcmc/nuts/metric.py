"""Estimate the inverse mass matrix of HMC, as a diagonal scaling with a low-rank correction.

It is fitted to draws and their gradients by minimising the Fisher divergence, as in nutpie (Seyboldt, Carlson
and Carpenter). For a Gaussian this is exact in the span of the draws, however few they are.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pgmcli.expr.graph import Array
from pgmcli.native.python_subset.types import Floats, simd_range
from pgmcli.optimise.multistart.modes import invert_factors

MAX_DIRECTION_VALUES = 1 << 21  # per metric
MIN_VARIANCE_RATIO = 1.7  # for a direction to be retained
REGULARISATION = 1e-5
ELEMENT_NANOSECONDS = 0.4  # per element of `directions`, per leapfrog step
MIN_SPLIT_DRAWS = 12
PRODUCTS_PER_DRAW = 2  # Hessian-vector products
MAX_PRODUCTS = 400
HESSIAN_PRODUCT_STEP = 0.01  # in standard deviations

Gradient = Callable[[Array], Array]


@dataclass
class Metric:
    scales: Floats
    directions: Floats  # flattened orthonormal rows, in units of `scales`
    variances: Floats  # along `directions`; 1 in their orthogonal complement

    @property
    def log_volume(self) -> float:
        return float(np.log(self.scales).sum() + np.log(self.variances).sum() / 2)

    @property
    def cost(self) -> float:
        return ELEMENT_NANOSECONDS * len(self.directions)

    def truncate_rank(self, diagonal_cost: float) -> Metric:
        """Keep the leading directions that minimise the cost per draw, given `diagonal_cost` per step."""
        tail_variances = np.append(self.variances, [MIN_VARIANCE_RATIO, 1 / MIN_VARIANCE_RATIO])[::-1]
        condition_numbers = np.maximum.accumulate(tail_variances) / np.minimum.accumulate(tail_variances)
        step_counts, dimensions = np.sqrt(condition_numbers)[:0:-1], len(self.scales)
        step_costs = diagonal_cost + ELEMENT_NANOSECONDS * dimensions * np.arange(len(step_counts))
        rank = int(np.argmin(step_counts * step_costs))
        return Metric(self.scales, self.directions[: rank * dimensions], self.variances[:rank])


def build_diagonal_metric(scales: Array) -> Metric:
    return Metric(np.ascontiguousarray(scales), np.empty(0), np.empty(0))


def build_factored_metric(scale_factor: Array) -> Metric:
    """Return the metric whose covariance has the square root `scale_factor`."""
    gradient_scales = np.linalg.norm(invert_factors(scale_factor), axis=0)
    scales = np.sqrt(np.linalg.norm(scale_factor, axis=1) / gradient_scales)
    directions, sds, _ = np.linalg.svd(scale_factor / scales[:, None])
    return _build_metric(scales, directions.T, sds**2)


def fit_metric(
    previous_metric: Metric, points: Array, gradients: Array, has_boundary: bool, gradient: Gradient | None
) -> Metric:
    """Fit a metric to `points` and `gradients`.

    Gradients ignore support boundaries, so `has_boundary` caps each scale at that of `points`. If `gradient`
    is given, the Hessian at the mean supplies directions that few draws cannot resolve.
    """
    centre = points.mean(axis=0)
    points, gradients = points - centre, gradients - gradients.mean(axis=0)
    point_scale, gradient_scale = _compute_rms(points), _compute_rms(gradients)
    max_scales = point_scale * np.where(has_boundary | (gradient_scale == 0), 1, 1e3)
    scales = np.minimum(np.sqrt(point_scale / gradient_scale), max_scales)
    valid_mask = np.isfinite(scales) & (scales > 0)
    if not valid_mask.any():
        return previous_metric
    scales = np.where(valid_mask, scales, previous_metric.scales)
    points, gradients = np.where(valid_mask, points / scales, 0), np.where(valid_mask, gradients * scales, 0)
    draw_count, dimensions = points.shape
    if gradient is None or draw_count >= 2 * dimensions or draw_count < MIN_SPLIT_DRAWS:
        directions, variances = _compute_geometric_mean(points, gradients)
    else:
        if not has_boundary:
            correction = _correct_scales(previous_metric, scales, points, gradients)
            scales, points, gradients = scales * correction, points / correction, gradients * correction
        product_count = min(PRODUCTS_PER_DRAW * draw_count, MAX_PRODUCTS)
        initial_block = np.vstack([points[-2:], gradients[-2:]])
        candidate_axes = _find_hessian_axes(gradient, centre, scales, initial_block, product_count)
        directions, variances = _fit_cross_validated(points, gradients, candidate_axes)
    if has_boundary:
        variances = np.minimum(variances, np.maximum(1, _compute_rms(points @ directions.T) ** 2))
    return _build_metric(scales, directions, variances)


def _correct_scales(previous_metric: Metric, scales: Array, points: Array, gradients: Array) -> Array:
    """Return factors that remove from `scales` the inflation due to the ridges of `previous_metric`."""
    strong_mask = np.abs(np.log(previous_metric.variances)) > 2 * math.log(MIN_VARIANCE_RATIO)
    axes = previous_metric.directions.reshape(-1, len(scales))[strong_mask]
    # A long axis transforms as a displacement and a short axis as a gradient, so they scale inversely.
    exponents = np.sign(previous_metric.variances[strong_mask, None] - 1)
    axes = axes * (previous_metric.scales / scales) ** exponents
    axes, sds = _validate_directions(np.linalg.qr(axes.T).Q.T, points, gradients)
    points, gradients = _scale_rows(points, axes, 1 / sds), _scale_rows(gradients, axes, sds)
    correction = np.sqrt(_compute_rms(points) / _compute_rms(gradients))
    return np.clip(np.nan_to_num(correction, nan=1), 0.2, 2) if len(axes) else np.ones(len(scales))


def _find_hessian_axes(gradient: Gradient, centre: Array, scales: Array, block: Array, rank: int) -> Array:
    """Return eigenvectors of the scaled Hessian by block Lanczos, which finds the extreme ones first."""
    dimensions, centre_gradient = len(centre), gradient(centre[None])
    basis, images = np.empty((2, min(rank, dimensions), dimensions))
    basis_size = 0
    while basis_size < len(basis):
        block = block[: len(basis) - basis_size]
        for _ in range(2):  # reorthogonalise, since rounding errors grow
            block = np.linalg.qr((block - block @ basis[:basis_size].T @ basis[:basis_size]).T).Q.T
        differences = centre_gradient - gradient(centre + HESSIAN_PRODUCT_STEP * scales * block)
        image = differences * (scales / HESSIAN_PRODUCT_STEP)
        if not np.isfinite(image).all():
            break
        rows = slice(basis_size, basis_size + len(block))
        basis[rows], images[rows] = block, image
        basis_size, block = rows.stop, image
    projected_hessian = basis[:basis_size] @ images[:basis_size].T
    axes = np.linalg.eigh(projected_hessian + projected_hessian.T).eigenvectors.T @ basis[:basis_size]
    # If the Hessian has few distinct eigenvalues, a block can fall in the span of earlier blocks.
    return axes if np.allclose(axes @ axes.T, np.eye(basis_size)) else np.linalg.qr(axes.T).Q.T


def _fit_cross_validated(points: Array, gradients: Array, candidate_axes: Array) -> tuple[Array, Array]:
    """Validate `candidate_axes` on the draws, then add axes fitted to one half and valid on the other."""
    first_axes, first_sds = _validate_directions(candidate_axes, points, gradients)
    points = _scale_rows(points, first_axes, 1 / first_sds)
    gradients = _scale_rows(gradients, first_axes, first_sds)
    split_index = len(points) // 2
    fitted_axes, _ = _compute_geometric_mean(points[:split_index], gradients[:split_index])
    second_axes, second_sds = _validate_directions(fitted_axes, points[split_index:], gradients[split_index:])
    basis = np.linalg.qr(np.vstack([first_axes, second_axes]).T).Q.T
    scale_factor = _scale_rows(_scale_rows(basis, second_axes, second_sds), first_axes, first_sds) @ basis.T
    _, sds, axes = np.linalg.svd(scale_factor)
    return axes @ basis, sds**2


def _validate_directions(directions: Array, points: Array, gradients: Array) -> tuple[Array, Array]:
    """Return the `directions` whose variance differs significantly from 1, and their sds."""
    variances = _compute_rms(points @ directions.T) / _compute_rms(gradients @ directions.T)
    log_deviations = np.abs(np.log(variances))
    significant_mask = np.isfinite(log_deviations) & (log_deviations > math.log(MIN_VARIANCE_RATIO))
    return directions[significant_mask], np.sqrt(variances[significant_mask])


def _scale_rows(rows: Array, directions: Array, factors: Array) -> Array:
    return rows + (rows @ directions.T * (factors - 1)) @ directions


def _compute_geometric_mean(points: Array, gradients: Array) -> tuple[Array, Array]:
    """Return the eigenvectors and eigenvalues of S, where S cov(`gradients`) S = cov(`points`)."""
    draw_count, dimensions = points.shape
    stacked_rows = np.vstack([points, gradients]) / math.sqrt(draw_count)
    basis = None
    if dimensions > 2 * draw_count:
        basis, triangular_factor = np.linalg.qr(stacked_rows.T)
        stacked_rows = triangular_factor.T
    ridge = REGULARISATION if draw_count < 3 * dimensions else REGULARISATION**2
    regulariser, blocks = math.sqrt(ridge) * np.eye(stacked_rows.shape[1]), np.split(stacked_rows, 2)
    point_factor, gradient_factor = (np.linalg.qr(np.vstack([block, regulariser])).R for block in blocks)
    left_vectors, singular_values, _ = np.linalg.svd(point_factor @ gradient_factor.T)
    _, sds, axes = np.linalg.svd((left_vectors / np.sqrt(singular_values)).T @ point_factor)
    return axes if basis is None else axes @ basis.T, sds**2


def _compute_rms(values: Array) -> Array:
    return np.sqrt(np.square(values).mean(axis=0))


def _build_metric(scales: Array, directions: Array, variances: Array) -> Metric:
    variances = np.clip(variances, 1e-12, 1e12)
    log_deviations = np.abs(np.log(variances))
    significant_count = np.count_nonzero(log_deviations > math.log(MIN_VARIANCE_RATIO))
    rank = min(significant_count, MAX_DIRECTION_VALUES // len(scales))
    retained_indices = np.argsort(-log_deviations)[:rank]
    return Metric(scales, directions[retained_indices].ravel(), variances[retained_indices])


def apply_covariance(metric: Metric, vector: Floats, result: Floats) -> None:
    scales = metric.scales
    for index in simd_range(len(scales)):
        result[index] = scales[index] * vector[index]
    for axis in range(len(metric.variances)):
        _scale_along_direction(result, metric.directions[axis * len(scales) :], metric.variances[axis])
    for index in simd_range(len(scales)):
        result[index] *= scales[index]


def draw_momentum(metric: Metric, noise: Floats) -> None:
    """Transform the standard normal `noise` into a momentum, in place."""
    scales = metric.scales
    for axis in range(len(metric.variances)):
        factor = 1 / math.sqrt(metric.variances[axis])
        _scale_along_direction(noise, metric.directions[axis * len(scales) :], factor)
    for index in simd_range(len(scales)):
        noise[index] /= scales[index]


def _scale_along_direction(vector: Floats, direction: Floats, factor: float) -> None:
    projection = 0.0
    for index in simd_range(len(vector)):
        projection += vector[index] * direction[index]
    projection *= factor - 1
    for index in simd_range(len(vector)):
        vector[index] += projection * direction[index]
