"""Refines and verifies a high-dimensional, box-constrained mode by projected Newton (Bertsekas 1982)."""

import math
from functools import cached_property

import numpy as np

from pgmcli.expr.evaluate import evaluate, evaluate_fixed
from pgmcli.expr.graph import Array, broadcast_axes, count_elements, get_shape
from pgmcli.native.kernel import Kernel
from pgmcli.optimise import newton
from pgmcli.optimise.checks import MAX_COVARIANCE_SIZE
from pgmcli.optimise.newton import DIFFERENCE_STEP, HESSIAN_ACCURACY
from pgmcli.optimise.result import BoolArray
from pgmcli.optimise.solvers.conjugate_gradients import HessianOperator, NotConvergedError
from pgmcli.rewrite import Plan
from pgmcli.rewrite.reparameterise.transforms import SampledNode
from pgmcli.runtime.deadline import Deadline
from pgmcli.target.compiled import CompiledDensity
from pgmcli.target.evaluator import unpack_values

MAX_CG_ITERATIONS = 3_000
LOWER_BOUND, UPPER_BOUND = 1e-60, 1 - 1e-13  # the extremes at which gradients are still computable
BOUND_TOLERANCE = 1e-6  # scaled distance within which a coordinate is projected onto its bound
BATCH_SIZE = 128


class ReducedHessian:
    """The negated Hessian at `point`, scaled by `scales`, over the coordinates with no active bound."""

    def __init__(
        self, objective: BoxObjective, point: Array, scales: Array, active_mask: BoolArray, deadline: Deadline
    ) -> None:
        self.objective, self.point, self.active_mask = objective, point, active_mask
        self.free_indices = np.flatnonzero(~active_mask)
        self.scales = scales[self.free_indices]
        self._slack = objective.compute_slack(point)[self.free_indices]
        size = len(self.free_indices)
        self._operator = HessianOperator(self._matvec, size, HESSIAN_ACCURACY, MAX_CG_ITERATIONS, deadline)
        self.is_dense = len(point) <= MAX_COVARIANCE_SIZE
        self._negative_direction: Array | None = None

    def expand_rows(self, reduced: Array) -> Array:
        full_array = np.zeros((len(self.point), *reduced.shape[1:]))
        full_array[self.free_indices] = reduced
        return full_array

    def _matvec(self, vector: Array) -> Array:
        if not vector.any():
            return vector
        step = min(DIFFERENCE_STEP / abs(vector).max(), np.min(0.5 * self._slack / abs(self.scales * vector)))
        shift = self.expand_rows(step * self.scales * vector)
        backward, forward = (self.objective.evaluate(self.point + sign * shift)[1] for sign in (-1, 1))
        product = self.scales * (backward - forward)[self.free_indices] / (2 * step)
        if vector @ product < -100 * HESSIAN_ACCURACY * (vector @ vector):
            self._negative_direction = vector.copy()
        return product

    @cached_property
    def _spectrum(self) -> newton.Spectrum:
        steps = np.minimum(DIFFERENCE_STEP * self.scales, 0.5 * self._slack)
        rows = [np.empty((0, len(steps)))]
        for start in range(0, len(steps), BATCH_SIZE):
            batch_steps = steps[start : start + BATCH_SIZE]
            shifts = self.expand_rows(np.eye(len(steps), len(batch_steps), -start) * batch_steps).T
            backward = self.objective.compute_gradients(self.point - shifts)
            forward = self.objective.compute_gradients(self.point + shifts)
            rows.append((backward - forward)[:, self.free_indices] / (2 * batch_steps[:, None]))
        matrix = np.vstack(rows) * self.scales * self.scales[:, None]
        if not np.isfinite(matrix).all():
            raise NotConvergedError
        return newton.decompose_curvature((matrix + matrix.T) / 2)

    def compute_newton_step(self, gradient: Array) -> Array:
        rhs = self.scales * gradient[self.free_indices]
        if self.is_dense:
            step = self._spectrum.inverse_sqrt @ (rhs @ self._spectrum.inverse_sqrt)
        else:
            step = self._operator.solve(rhs, 1e-4, 1e-11)
        return self.expand_rows(self.scales * step)

    def find_null_vector(self, rng: np.random.Generator) -> Array | None:
        """Return a direction in which the log density is not strictly concave, or None."""
        if self.is_dense:
            flat_axes = self._spectrum.eigenvectors[:, self._spectrum.eigenvalues < 10 * HESSIAN_ACCURACY]
            return self.expand_rows(np.linalg.norm(flat_axes, axis=1)) if flat_axes.size else None
        direction = self._operator.find_null_vector(rng)
        direction = self._negative_direction if direction is None else direction
        return None if direction is None else self.expand_rows(direction)

    def compute_scale_factor(self) -> Array:
        return self.expand_rows(self.scales[:, None] * self._spectrum.inverse_sqrt)


class ProjectedNewton(newton.NewtonSolver):
    """Solves for each step in the coordinates with no active bound. The solution is `hessian.point`."""

    max_iterations = 30
    stalled_tolerance = 3e-5
    hessian: ReducedHessian
    step: newton.NewtonStep  # from `hessian.point`

    def __init__(self, objective: BoxObjective, point: Array, scales: Array, deadline: Deadline) -> None:
        self.objective, self.point, self.scales, self.deadline = objective, point, scales, deadline

    def solve(self) -> ProjectedNewton:
        self.is_stationary = self.maximise(self.deadline)
        self.point, self.value = self.hessian.point, self._hessian_value
        return self

    def evaluate(self, points: Array) -> Array:
        return np.array([self.objective.evaluate(x)[0] for x in self.objective.project_points(points)])

    def solve_step(self) -> newton.NewtonStep | None:
        active_mask = self._update_active_set()
        self.value, gradient = self.objective.evaluate(self.point)
        self.hessian = ReducedHessian(self.objective, self.point, self.scales, active_mask, self.deadline)
        self._hessian_value = self.value
        try:
            direction = self.hessian.compute_newton_step(gradient)
        except NotConvergedError:
            self.step = newton.NewtonStep(np.where(active_mask, 0, self.scales**2 * gradient), math.inf)
            return None
        self.step = newton.NewtonStep(direction, float(np.sqrt(direction @ gradient)))
        return None if math.isnan(self.step.decrement) else self.step  # NaN unless it is an ascent direction

    def release_weak_bounds(self) -> ReducedHessian:
        """Return `hessian` with weakly active bounds released, since the mode may extend from them."""
        objective, scales, active_mask = self.objective, self.scales, self.hessian.active_mask
        is_weak = active_mask & (abs(scales * objective.evaluate(self.point)[1]) < DIFFERENCE_STEP)
        if not is_weak.any():
            return self.hessian
        interior = objective.project_points(self.point, 2 * DIFFERENCE_STEP * scales)
        point = np.where(is_weak, interior, self.point)
        return ReducedHessian(objective, point, scales, active_mask & ~is_weak, self.deadline)

    def _update_active_set(self) -> BoolArray:
        """Project near-bound coordinates onto their bounds, or move them inwards if the density increases."""
        objective, point, margin = self.objective, self.point, BOUND_TOLERANCE * self.scales
        at_lower, at_upper = point - objective.lower < margin, objective.upper - point < margin
        projection = np.where(at_lower, objective.lower, np.where(at_upper, objective.upper, point))
        gradient = self.scales * objective.evaluate(projection)[1]
        active_mask = (at_lower & (gradient < BOUND_TOLERANCE)) | (at_upper & (gradient > -BOUND_TOLERANCE))
        self.point = np.where(active_mask, projection, objective.project_points(point, margin / 2))
        return active_mask


class BoxObjective:
    """The log density with log coordinates mapped to (0, inf), and logit coordinates to (0, 1)."""

    def __init__(self, plan: Plan, jobs: int) -> None:
        self.density = CompiledDensity(plan.free_variables, plan.factors, jobs)
        self._scalar_kernel = Kernel(plan.free_variables, self.density.gradient_outputs, width=1)
        masks = [_find_bound_masks(plan, block) for block in plan.sampled_nodes]
        has_lower, has_upper = (np.concatenate(mask) for mask in zip(*masks, strict=True))
        self.bounded_mask, self._logit_mask = has_lower | has_upper, has_lower & has_upper
        self._sign = np.where(has_upper & ~has_lower, -1.0, 1.0)
        self.lower = np.where(self.bounded_mask, LOWER_BOUND, -math.inf)
        self.upper = np.where(self._logit_mask, UPPER_BOUND, math.inf)

    def constrain_point(self, point: Array) -> Array:
        transformed = np.where(self._logit_mask, 1 / (1 + np.exp(-point)), np.exp(self._sign * point))
        return self.project_points(np.where(self.bounded_mask, transformed, point))

    def unconstrain_points(self, points: Array) -> Array:
        if not self.bounded_mask.any():
            return points
        transformed = self._sign * np.log(points) - np.where(self._logit_mask, np.log1p(-points), 0)
        return np.where(self.bounded_mask, transformed, points)

    def compute_jacobian(self, points: Array) -> Array:
        """Return the diagonal of the Jacobian of `unconstrain_points` at `points`."""
        complement = np.where(self._logit_mask, 1 - points, 1)
        return np.where(self.bounded_mask, self._sign / (points * complement), 1)

    def project_points(self, points: Array, margin: Array | float = 0) -> Array:
        return np.clip(points, self.lower + margin, self.upper - margin)

    def compute_slack(self, point: Array) -> Array:
        return np.minimum(point - self.lower, self.upper - point)

    def evaluate_free(self, free_point: Array) -> tuple[float, Array]:
        result = self._scalar_kernel(free_point[None])[0]
        return (float(result[0]) if np.isfinite(result).all() else -math.inf), result[1:]

    def evaluate(self, point: Array) -> tuple[float, Array]:
        value, gradient = self.evaluate_free(self.unconstrain_points(point))
        return value, gradient * self.compute_jacobian(point)

    def compute_gradients(self, points: Array) -> Array:
        return self.density.compute_gradient(self.unconstrain_points(points))[1] * self.compute_jacobian(
            points
        )


def _find_bound_masks(plan: Plan, block: SampledNode) -> tuple[BoolArray, BoolArray]:
    """Return masks of the elements of `block` that have a lower bound, and an upper bound."""
    axes, value = block.free_variable.axes, block.unobserved.gather_values(block.value)
    is_bounded = evaluate_fixed(block.transformed_mask, axes).ravel() != 0
    if block.node.dist.event_axes or block.node.ordered_axis or not is_bounded.any():
        return is_bounded, np.zeros(count_elements(axes), bool)
    inputs = unpack_values(np.zeros((2, plan.dimension_count)), plan.free_variables)
    inputs[block.free_variable] = np.multiply.outer([-1e4, 1e4], np.ones(get_shape(axes)))
    is_finite = np.isfinite(broadcast_axes(evaluate([value], inputs)[0], value.axes, axes).reshape(2, -1))
    return is_bounded & is_finite[0], is_bounded & is_finite[1]
