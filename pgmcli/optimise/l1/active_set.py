"""Checks second-order conditions on the active set of an L1 solution, and computes variances."""

from dataclasses import dataclass

import numpy as np

from pgmcli.expr.graph import Array
from pgmcli.optimise.checks import find_support, is_asymptote
from pgmcli.optimise.l1.interior_point import ACTIVE_TOLERANCE, InteriorPointSolver
from pgmcli.optimise.l1.loss import SmoothLoss
from pgmcli.optimise.l1.problem import L1Penalty
from pgmcli.optimise.l1.proximal import MAX_HESSIAN_SIZE, get_max_hessian_size
from pgmcli.optimise.newton import compute_diagonal_scales, decompose_curvature
from pgmcli.optimise.result import Indices

MIN_EIGENVALUE = 1e-11  # of a matrix scaled to unit diagonal
WEAKLY_ACTIVE_TOLERANCE = 1e-6  # a term whose multiplier is this close to 1 is only weakly active


@dataclass(frozen=True)
class ActiveSetAnalysis:
    variance: Array | None  # 0 for coordinates that the active set fixes
    flat_indices: Indices | None  # coordinates in which the optimum is not strict; None if unknown


def analyse_separable_solution(loss: SmoothLoss, penalty: L1Penalty, x: Array) -> ActiveSetAnalysis:
    weight, centre = penalty.coordinate_terms
    is_inactive = (x != centre) | (weight == 0)
    free_indices = np.flatnonzero(is_inactive | (abs(loss(x)[1]) > (1 - WEAKLY_ACTIVE_TOLERANCE) * weight))
    if len(free_indices) > get_max_hessian_size(loss):
        return ActiveSetAnalysis(None, None)
    hessian = loss.build_hessian(x).compute_submatrix(free_indices)
    scale_factor, null_space = split_null_space(hessian)
    if null_space.size:
        return ActiveSetAnalysis(None, free_indices[_find_support(null_space)])
    if not (mask := is_inactive[free_indices]).all():
        scale_factor = split_null_space(hessian[np.ix_(mask, mask)])[0]
    return _compute_variance(loss, penalty, x, np.flatnonzero(is_inactive), scale_factor)


def analyse_general_solution(solver: InteriorPointSolver, x: Array) -> ActiveSetAnalysis:
    matrix, is_active = solver.matrix, abs(solver.penalty(x)) < ACTIVE_TOLERANCE
    hessian_op = solver.smooth_loss.build_hessian(x)
    if len(x) > MAX_HESSIAN_SIZE:
        # Inverse iteration converges to a zero-curvature direction, if one exists.
        solve = solver.factorise_hessian(x, np.where(is_active, 1.0, MIN_EIGENVALUE))
        direction = solver.rng.normal(size=len(x))
        for _ in range(3):
            direction = solve(direction / np.linalg.norm(direction))
        residual_step = matrix @ direction
        active_step = residual_step[is_active]
        curvature = direction @ hessian_op.matvec(direction) + active_step @ active_step
        is_flat = curvature <= 100 * MIN_EIGENVALUE * (residual_step @ residual_step)
        return ActiveSetAnalysis(None, _find_support(direction[:, None]) if is_flat else np.zeros(0, np.intp))
    gram = (matrix[is_active].T @ matrix[is_active]).toarray()
    hessian = hessian_op.compute_submatrix(np.arange(len(x)))
    basis = split_null_space(gram)[1]
    basis = np.where(abs(basis) > 1e-9, basis, 0) / compute_diagonal_scales(gram.diagonal())[:, None]
    diagonal = abs(hessian.diagonal()) @ basis**2
    scale_factor, null_space = split_null_space(basis.T @ hessian @ basis, diagonal)
    if null_space.size:
        directions = basis @ (null_space / compute_diagonal_scales(diagonal)[:, None])
        return ActiveSetAnalysis(None, _find_support(directions))
    return _compute_variance(solver.smooth_loss, solver.penalty, x, np.arange(len(x)), basis @ scale_factor)


def _compute_variance(
    smooth_loss: SmoothLoss, penalty: L1Penalty, x: Array, rows: Indices, scale_factor: Array
) -> ActiveSetAnalysis:
    """Return the variances, unless the loss is asymptotically flat in the direction of most variance."""
    variance, step = np.zeros((2, len(x)))
    variance[rows] = np.sum(scale_factor**2, axis=1)
    if variance.any() and not smooth_loss.is_quadratic:
        step[rows] = scale_factor @ scale_factor[variance[rows].argmax()] / np.sqrt(variance.max())
        values = [-smooth_loss(point)[0] - abs(penalty(point)).sum() for point in (x, x + step, x - step)]
        if is_asymptote(values[0], values[1:]):
            return ActiveSetAnalysis(None, _find_support(step[:, None]))
    return ActiveSetAnalysis(variance, rows[:0])


def split_null_space(hessian: Array, diagonal: Array | None = None) -> tuple[Array, Array]:
    """Return a square root of the inverse of `hessian`, and its null space scaled by `diagonal`."""
    scales = compute_diagonal_scales(abs(hessian.diagonal()) if diagonal is None else diagonal)[:, None]
    spectrum = decompose_curvature(np.nan_to_num(hessian / scales / scales.T), MIN_EIGENVALUE)
    is_positive = spectrum.eigenvalues > MIN_EIGENVALUE
    return spectrum.inverse_sqrt[:, is_positive] / scales, spectrum.eigenvectors[:, ~is_positive]


def _find_support(directions: Array) -> Indices:
    return np.flatnonzero(find_support(np.linalg.norm(directions, axis=1)))
