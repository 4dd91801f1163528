"""Finds and verifies the mode of a smooth, high-dimensional density."""

import math
from functools import partial

import numpy as np

from pgmcli.expr.graph import Array
from pgmcli.failures import Failure
from pgmcli.optimise import checks
from pgmcli.optimise.multistart.modes import ZeroDensityError
from pgmcli.optimise.result import ModeSolver, Optimum
from pgmcli.optimise.solvers.conjugate_gradients import NotConvergedError
from pgmcli.optimise.solvers.lbfgs import LbfgsOptimiser
from pgmcli.optimise.solvers.projected_newton import BoxObjective, ProjectedNewton
from pgmcli.rewrite import Plan
from pgmcli.runtime.deadline import Deadline
from pgmcli.target.recovery import PriorSampler

START_COUNT, PRIOR_DRAWS = 3, 16
LOG_SCALE_STAGES = 2  # further stages would only approach the bounds slowly
MIN_MODE_DISTANCE = 0.1  # scaled distance beyond which two solutions are distinct modes


def create_solver(plan: Plan, jobs: int) -> ModeSolver:
    description = "L-BFGS-B on exact gradients and then Newton's method, since the model is large and smooth."
    return ModeSolver(description, partial(_find_optimum, plan, jobs))


@np.errstate(all="ignore")
def _find_optimum(plan: Plan, jobs: int, rng: np.random.Generator, deadline: Deadline) -> Optimum:
    objective = BoxObjective(plan, jobs)
    initial_points = _choose_initial_points(plan, objective, rng)
    if failure := checks.check_funnel(plan, initial_points[0]):
        return Optimum(initial_points[0], failures=(failure,))
    candidates = [_maximise_from(objective, start, rng, deadline) for start in initial_points]
    candidates.sort(key=lambda candidate: -objective.evaluate(candidate.point)[0])
    optimum = candidates.pop(0).solve()
    point = objective.unconstrain_points(optimum.point)
    if failure := _check_optimum(plan, optimum, rng):
        return Optimum(point, failures=(failure,))
    notes = [] if optimum.hessian.is_dense else [checks.NO_SD_NOTE]
    for other in candidates:
        # Refinement is expensive, and can merge the two solutions, so test before and after it.
        if _is_secondary(other, optimum) and other.solve().is_stationary and _is_secondary(other, optimum):
            mask = checks.find_support((other.point - optimum.point) / optimum.scales)
            names = checks.find_node_names(plan, mask)
            if failure := checks.check_tie(optimum.value, other.value, names):
                return Optimum(point, failures=(failure,))
            notes.append(checks.format_secondary_mode(optimum.value - other.value, names))
    jacobian = objective.compute_jacobian(optimum.point)[:, None]
    scale_factor = jacobian * optimum.hessian.compute_scale_factor() if optimum.hessian.is_dense else None
    point = np.where(optimum.hessian.active_mask, np.copysign(math.inf, point), point)
    return Optimum(point, scale_factor, notes=tuple(dict.fromkeys(notes)))


def _choose_initial_points(plan: Plan, objective: BoxObjective, rng: np.random.Generator) -> list[Array]:
    """Return a point near the origin, which is often a saddle, and the best of some dispersed draws."""
    near_origin = np.array([[0.01], [1]]) * rng.standard_normal((2, plan.dimension_count))
    points = np.vstack([near_origin, PriorSampler(plan).draw_points(PRIOR_DRAWS, rng)])
    log_densities = np.array([objective.evaluate_free(point)[0] for point in points])
    valid_indices = [i for i in (0, *(1 + np.argsort(-log_densities[1:]))) if log_densities[i] > -math.inf]
    if not valid_indices:
        raise ZeroDensityError(points)
    start_count = START_COUNT if plan.dimension_count <= checks.MAX_COVARIANCE_SIZE else START_COUNT - 1
    return list(points[valid_indices[:start_count]])


def _maximise_from(
    objective: BoxObjective, start: Array, rng: np.random.Generator, deadline: Deadline
) -> ProjectedNewton:
    """Maximise in log coordinates to find the scales, then in box coordinates to resolve the bounds."""
    bounded_mask, lower, upper = objective.bounded_mask, objective.lower, objective.upper
    limits = np.where(bounded_mask, checks.MAX_LOG_COORDINATE, math.inf)
    max_scales = np.where(bounded_mask, 1.0, 1e100)
    max_stages = LOG_SCALE_STAGES if bounded_mask.any() else None
    optimiser = LbfgsOptimiser(objective.evaluate_free, -limits, limits, max_scales, max_stages)
    point, scales = optimiser.maximise(np.clip(start, -limits, limits), np.ones(len(start)), rng, deadline)
    if bounded_mask.any():
        point = objective.constrain_point(point)
        box_scales = np.maximum(scales / abs(objective.compute_jacobian(point)), 1e-6)
        optimiser = LbfgsOptimiser(objective.evaluate, lower, upper, np.minimum(upper, 1e100))
        point, scales = optimiser.maximise(point, np.where(bounded_mask, box_scales, scales), rng, deadline)
    return ProjectedNewton(objective, point, scales, deadline)


def _is_secondary(candidate: ProjectedNewton, optimum: ProjectedNewton) -> bool:
    if not (abs(candidate.point - optimum.point) > MIN_MODE_DISTANCE * optimum.scales).any():
        return False
    return optimum.objective.evaluate(candidate.point)[0] > optimum.value - checks.SECONDARY_MODE_MARGIN


def _check_optimum(plan: Plan, optimum: ProjectedNewton, rng: np.random.Generator) -> Failure | None:
    objective, step = optimum.objective, optimum.step
    point = objective.unconstrain_points(optimum.point)
    is_near_bound = abs(point) > checks.NEAR_BOUND_COORDINATE
    at_bound = optimum.hessian.active_mask if optimum.is_stationary else is_near_bound
    is_steep = checks.find_steep_bounds(point, objective.evaluate_free(point)[1])
    if (unbounded_mask := objective.bounded_mask & at_bound & is_steep).any():
        return Failure("unbounded_density", checks.find_node_names(plan, unbounded_mask))
    try:
        if not optimum.is_stationary:
            raise NotConvergedError
        if (null_vector := optimum.release_weak_bounds().find_null_vector(rng)) is not None:
            return checks.build_failure("singular_hessian", plan, null_vector)
    except NotConvergedError:
        failure = checks.build_failure("newton_not_converged", plan, step.direction / optimum.scales)
        if optimum.deadline.expired:
            return Failure("newton_timeout", failure.parameters, threshold=optimum.deadline.timeout)
        return failure
    probe = optimum.point + step.direction / step.decrement
    is_interior = step.decrement > 0 and (objective.compute_slack(probe) > 0).all()
    if is_interior and checks.is_asymptote(optimum.value, [objective.evaluate(probe)[0]]):
        return checks.build_failure("asymptote", plan, step.direction / optimum.scales)
    return None
