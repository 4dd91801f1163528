"""Refines one local maximum to full precision, including at breakpoints and bounds.

L1 terms are smoothed by a decreasing amount, with their signs as dual variables (Chan, Golub and Mulet 1999).
Residuals that vanish with the smoothing are then set to zero. Duals in [-1, 1] that cancel the gradient
certify the result.
"""

from dataclasses import dataclass, replace

import numpy as np

from pgmcli.expr.autodiff import build_gradient
from pgmcli.expr.graph import Array, make_input, merge_axes
from pgmcli.expr.ops.arithmetic import add_all
from pgmcli.expr.ops.indexing import reduce_sum
from pgmcli.native.kernel import Kernel
from pgmcli.optimise import newton
from pgmcli.optimise.checks import DENSITY_TOLERANCE, MAX_LOG_COORDINATE
from pgmcli.optimise.multistart import batched_newton
from pgmcli.optimise.nonsmooth import split_l1_terms
from pgmcli.optimise.result import BOUND_SENTINEL, BoolArray
from pgmcli.rewrite.simplify.sum_factors import build_optimised_sum
from pgmcli.runtime.deadline import Deadline
from pgmcli.target.compiled import CompiledTarget

SMOOTHING_SCHEDULE = 10.0 ** -np.arange(2, 10.1, 2)  # in units of log density
SCALED_ACTIVE_TOLERANCE = 1e-7  # for a residual, relative to its change over one standard deviation


@dataclass(frozen=True)
class NewtonIterate:
    point: Array
    value: float
    basis: Array  # a covariance square root on the null space of the active constraints
    is_stationary: bool = False
    duals: Array | None = None
    active_mask: BoolArray | None = None  # the L1 terms with zero residual

    @property
    def tolerance(self) -> float:
        return newton.estimate_roundoff(self.value)


def refine_maximum(
    objective: SmoothedObjective, point: Array, basis: Array, deadline: Deadline
) -> NewtonIterate:
    iterate = NewtonIterate(point, float(objective.evaluate(point[None])[0]), basis)
    for _ in range(4):
        iterate = _follow_smoothing_path(objective, iterate, deadline)
        interior = _release_bound(objective, iterate)
        if interior is None:
            return _project_onto_active_set(objective, iterate) if objective.has_l1_terms else iterate
        iterate = interior
    return iterate


def _follow_smoothing_path(
    objective: SmoothedObjective, iterate: NewtonIterate, deadline: Deadline
) -> NewtonIterate:
    iterate = _DenseNewton(objective, iterate, np.ones(1), update_basis=True).solve(deadline)
    if objective.has_l1_terms and iterate.duals is not None and iterate.basis.size:
        # An L1 term whose gradient is small relative to the basis needs proportionally less smoothing.
        jacobian = objective.build_model(iterate.point, iterate.basis, iterate.duals).jacobian
        row_norms = np.linalg.norm(jacobian, axis=1)
        scales = np.where(row_norms > 0, np.minimum(row_norms, 1), 1)
        for smoothing in SMOOTHING_SCHEDULE:
            iterate = _DenseNewton(objective, iterate, smoothing * scales, update_basis=False).solve(deadline)
        (residuals,) = objective.compute_residuals(iterate.point[None])
        iterate = replace(iterate, active_mask=np.abs(residuals) < SCALED_ACTIVE_TOLERANCE * scales)
    return replace(iterate, value=float(objective.evaluate(iterate.point[None])[0]))


class _DenseNewton(newton.NewtonSolver):
    """Solves for each step with a dense Hessian, in a basis that excludes the active bounds."""

    max_iterations = 150
    step_lengths = np.array([[1, 0.5, 0.2, 0.05, 0.01, 1e-3, 1e-5, 3]])

    def __init__(
        self, objective: SmoothedObjective, start: NewtonIterate, smoothing: Array, update_basis: bool
    ):
        self.objective, self.smoothing, self.update_basis = objective, smoothing, update_basis
        self.point, self.basis, self.duals = start.point, start.basis, start.duals
        self.value = float(self.evaluate(self.point[None])[0])

    def solve(self, deadline: Deadline) -> NewtonIterate:
        is_stationary = (not deadline.expired and self.maximise(deadline)) or not self.basis.size
        return NewtonIterate(self.point, self.value, self.basis, is_stationary, self.duals)

    def evaluate(self, points: Array) -> Array:
        return self.objective.evaluate(points, self.smoothing)

    def solve_step(self) -> newton.NewtonStep | None:
        if not self.basis.size:
            return None
        (residuals,) = self.objective.compute_residuals(self.point[None])
        radii = np.hypot(residuals, self.smoothing)
        signs = residuals / radii
        self.duals = signs if self.duals is None else self.duals
        model = self.objective.build_model(self.point, self.basis, signs)
        weights = (1 - self.duals * signs) / radii
        curvature = model.curvature + model.jacobian.T @ (weights[:, None] * model.jacobian)
        if not np.isfinite(curvature).all() or not np.isfinite(model.gradient).all():
            return None
        basis, is_stable = self.basis, True
        if self.update_basis:
            (transform,) = batched_newton.compute_whitening(curvature[None])
            self.basis, is_stable = basis @ transform, batched_newton.is_near_identity(transform[None])[0]
        else:
            transform = newton.decompose_curvature(curvature).inverse_sqrt
        scaled_gradient = model.gradient @ transform
        step = transform @ scaled_gradient
        self._next_duals = np.clip(signs + weights * (model.jacobian @ step), -1 + 1e-12, 1 - 1e-12)
        direction = basis @ step
        log_step = np.abs(direction[self.objective.bounded_mask]).max(initial=1e-300)
        damping = min(1, batched_newton.MAX_LOG_STEP / log_step)
        return newton.NewtonStep(damping * direction, float(np.linalg.norm(scaled_gradient)), is_stable)

    def accept_step(self, point: Array, value: float) -> None:
        self.point, self.value, self.duals = point, value, self._next_duals

    def activate_bound(self) -> bool:
        (indices,) = np.nonzero(self.objective.bounded_mask & (np.abs(self.point) < BOUND_SENTINEL))
        if not len(indices):
            return False
        bounds = np.repeat([-BOUND_SENTINEL, BOUND_SENTINEL], len(indices))
        candidates = np.tile(self.point, (len(bounds), 1))
        candidates[np.arange(len(bounds)), np.tile(indices, 2)] = bounds
        values = self.evaluate(candidates)
        if values.max() < self.value - newton.estimate_roundoff(self.value):
            return False
        self.point, self.value = candidates[values.argmax()], float(values.max())
        index = indices[values.argmax() % len(indices)]
        self.basis = self.basis @ _compute_null_space(self.basis[[index]] / np.abs(self.basis[index]).max())
        self.basis[index] = 0
        return True


def _release_bound(objective: SmoothedObjective, iterate: NewtonIterate) -> NewtonIterate | None:
    for index in np.flatnonzero(objective.is_at_bound(iterate.point)).tolist():
        candidates, values = objective.scan_interior(iterate.point, index)
        if values.max() > iterate.value + 10 * iterate.tolerance:
            basis = np.column_stack([iterate.basis, np.arange(len(iterate.point)) == index])
            return NewtonIterate(candidates[values.argmax()], float(values.max()), basis)
    return None


def _project_onto_active_set(objective: SmoothedObjective, iterate: NewtonIterate) -> NewtonIterate:
    point, basis = iterate.point, iterate.basis
    (residuals,) = objective.compute_residuals(point[None])
    if not basis.size or iterate.duals is None or (active_mask := iterate.active_mask) is None:
        return iterate
    signs = np.where(active_mask, iterate.duals, np.sign(residuals))
    model = objective.build_model(point, basis, signs)
    if not np.isfinite(model.jacobian).all():
        return replace(iterate, is_stationary=False)
    for _ in range(2):
        active_residuals = objective.compute_residuals(point[None])[0, active_mask]
        point = point - basis @ np.linalg.lstsq(model.jacobian[active_mask], active_residuals)[0]
    null_space = _compute_null_space(model.jacobian[active_mask])
    sds = np.linalg.norm(basis, axis=1)
    is_fixed = np.linalg.norm(basis @ null_space, axis=1) <= 1e-7 * sds
    point = np.where(is_fixed & (np.abs(point) < 1e-9 * sds), 0, point)
    transform = newton.decompose_curvature(null_space.T @ model.curvature @ null_space).inverse_sqrt
    basis = np.where(is_fixed[:, None], 0, basis @ null_space @ transform)
    value = float(objective.evaluate(point[None])[0])
    is_stationary = iterate.is_stationary and value > iterate.value - DENSITY_TOLERANCE
    return NewtonIterate(point, value, basis, is_stationary, signs)


def _compute_null_space(matrix: Array) -> Array:
    reduced = np.linalg.qr(matrix, mode="r") if len(matrix) > matrix.shape[1] else matrix
    _, singular_values, vt = np.linalg.svd(reduced)
    return vt[np.count_nonzero(singular_values > 1e-8 * singular_values.max(initial=0)) :].T


@dataclass(frozen=True)
class QuadraticModel:
    """The derivatives at a point along a basis, with each L1 term linearised by a fixed sign."""

    gradient: Array
    curvature: Array  # the negated Hessian
    jacobian: Array  # [L1 term, axis]


class SmoothedObjective:
    def __init__(self, target: CompiledTarget) -> None:
        self.target, free = target, target.plan.free_variables
        self.bounded_mask = np.array(target.bounded_mask)
        smooth_terms, l1_terms = split_l1_terms(target.plan)
        self.has_l1_terms = bool(l1_terms)
        if l1_terms:
            signs = [make_input("sign", term.axes) for term in l1_terms]
            products = (reduce_sum(s * t.log_density, t.axes) for s, t in zip(signs, l1_terms, strict=True))
            lagrangian = build_optimised_sum(smooth_terms) - add_all(products)
            gradients = zip(build_gradient(lagrangian, free), (unknown.axes for unknown in free), strict=True)
            self._gradient_kernel = Kernel([*free, *signs], list(gradients), target.jobs)
            residuals = [(term.log_density, merge_axes(term.axes)) for term in l1_terms]
            self._residual_kernel = Kernel(free, residuals, target.jobs)

    def is_at_bound(self, point: Array) -> BoolArray:
        return self.bounded_mask & (np.abs(point) == BOUND_SENTINEL)

    def compute_residuals(self, points: Array) -> Array:
        return self._residual_kernel(points) if self.has_l1_terms else points[:, :0]

    def evaluate(self, points: Array, smoothing: Array | None = None) -> Array:
        values = batched_newton.evaluate_log_density(self.target, points)
        if not self.has_l1_terms or smoothing is None:
            return values
        magnitudes = np.abs(self.compute_residuals(points))
        excess = smoothing**2 / (np.hypot(magnitudes, smoothing) + magnitudes)
        return np.fmax(values - excess.sum(axis=1), -np.inf)

    def scan_interior(self, point: Array, index: int) -> tuple[Array, Array]:
        """Return copies of `point` with coordinate `index` on a grid between its bounds, and their values."""
        grid = np.arange(-MAX_LOG_COORDINATE, MAX_LOG_COORDINATE)
        points = np.where(np.arange(len(point)) == index, grid[:, None], point)
        return points, self.evaluate(points)

    def build_model(
        self, point: Array, basis: Array, signs: Array, step: float = newton.DIFFERENCE_STEP
    ) -> QuadraticModel:
        """Difference the exact gradient. The error slows Newton's method but does not change its limit."""
        steps = step / np.maximum(1, np.abs(basis[self.bounded_mask]).max(axis=0, initial=0))
        shifts = basis.T * steps[:, None]
        points = np.vstack([point, point + shifts, point - shifts])
        if self.has_l1_terms:
            gradients = self._gradient_kernel(np.hstack([points, np.tile(signs, (len(points), 1))]))
        else:
            gradients = self.target.compute_gradient(points)[1]
        gradients = np.where(basis.any(axis=1), gradients, 0) @ basis
        forward_gradients, backward_gradients = np.split(gradients[1:], 2)
        forward, backward = np.split(self.compute_residuals(points[1:]), 2)
        curvature = (backward_gradients - forward_gradients) / (2 * steps[:, None])
        jacobian = (forward - backward) / (2 * steps[:, None])
        return QuadraticModel(gradients[0], (curvature + curvature.T) / 2, jacobian.T)
