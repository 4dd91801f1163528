"""Checks that a solution is a finite, strict and unique mode. Every solver uses these criteria."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from pgmcli.errors import join_names
from pgmcli.expr.evaluate import evaluate
from pgmcli.expr.graph import Array, Expr, broadcast_axes, find_inputs, substitute
from pgmcli.failures import Failure
from pgmcli.optimise.newton import estimate_roundoff
from pgmcli.optimise.result import BOUND_SENTINEL, BoolArray
from pgmcli.rewrite import Plan
from pgmcli.rewrite.factor_graph import sum_factors
from pgmcli.rewrite.reparameterise.centring import match_location_scale
from pgmcli.target.evaluator import unpack_values

NEAR_BOUND_COORDINATE = 15.0  # a log or logit coordinate of greater magnitude is near its bound
MAX_LOG_COORDINATE = 60.0  # and one greater than this is numerically at its bound
MAX_BOUND_GRADIENT = 1e-3  # in such a coordinate; it vanishes at the bound if the density is finite there
MIN_RELATIVE_WIDTH = 1e-12  # a narrower maximum, relative to its coordinate, is a singularity
MIN_DENSITY_DROP = 1e-4  # in log density, one standard deviation from a mode
DENSITY_TOLERANCE = 1e-6  # log densities that differ by less are equal
SECONDARY_MODE_MARGIN = 5.0  # in log density; a secondary mode within this margin is reported
MAX_COVARIANCE_SIZE = 2_500  # coordinates
NO_SD_NOTE = (
    f"standard deviations are not computed for more than {MAX_COVARIANCE_SIZE:,} unknowns; `pgm run` "
    "computes them"
)


def find_support(direction: Array) -> BoolArray:
    """Return a mask of the coordinates in which `direction` is not negligible."""
    return ~(abs(direction) < 1e-3 * abs(direction).max())


def find_node_names(plan: Plan, mask: BoolArray, variables: Sequence[Expr] = ()) -> tuple[str, ...]:
    """Return the nodes with a coordinate in `mask`, which concatenates `variables`, or else the plan's."""
    masks = unpack_values(mask[None].astype(float), variables or plan.free_variables)
    return tuple(block.node.name for block in plan.sampled_nodes if masks[block.free_variable].any())


def build_failure(code: str, plan: Plan, direction: Array) -> Failure:
    """Return the failure `code` of the nodes that vary along `direction`."""
    return Failure(code, find_node_names(plan, find_support(direction)))


def check_funnel(plan: Plan, point: Array) -> Failure | None:
    """Fail if the density is unbounded as a scale tends to 0, which a local solver can miss."""
    log_density = sum_factors(plan.factors)
    for block in plan.sampled_nodes:
        variable = block.free_variable
        if block.value is not variable or not (parameters := match_location_scale(block.node)):
            continue
        location, scale_expr = substitute(parameters, plan.values)
        scale_inputs = find_inputs(scale_expr)
        for scale in (other for other in plan.sampled_nodes if other.free_variable in scale_inputs):
            values = unpack_values(np.vstack([point, point]), plan.free_variables)
            log_scales = values[scale.free_variable]
            log_scales[0], log_scales[1] = -MAX_LOG_COORDINATE, -2 * MAX_LOG_COORDINATE
            if not values.keys() >= set(find_inputs(location)):
                continue
            values[variable] = broadcast_axes(evaluate([location], values)[0], location.axes, variable.axes)
            outer_value, inner_value = evaluate([log_density], values)[0]
            if np.isfinite(outer_value) and inner_value > outer_value + 1 + 1e-9 * abs(outer_value):
                return Failure("unbounded_funnel", (scale.node.name,), detail=block.node.name)
    return None


def find_steep_bounds(point: Array, gradient: Array) -> BoolArray:
    """Return a mask of the log or logit coordinates in which the log density increases towards the bound."""
    return np.sign(point) * gradient > MAX_BOUND_GRADIENT


def find_unbounded_coordinates(
    log_density: Callable[[Array], Array], point: Array, bounded_mask: BoolArray, is_stationary: bool
) -> BoolArray:
    """Return a mask of the coordinates at whose bound the batched `log_density` is infinite.

    Unlike `find_steep_bounds`, this needs no gradient, but costs an evaluation for each coordinate.
    """
    (value,) = log_density(point[None])
    at_bound = bounded_mask & (abs(point) >= BOUND_SENTINEL)
    unbounded_mask = np.zeros(len(point), bool)
    for index in np.flatnonzero(at_bound):
        midpoint = np.where(np.arange(len(point)) == index, point / 2, point)
        unbounded_mask[index] = log_density(midpoint[None])[0] < value - DENSITY_TOLERANCE
    shifts = np.diag(np.where(bounded_mask, 0, MIN_RELATIVE_WIDTH * point))
    values = log_density(np.vstack([point + shifts, point - shifts]))
    is_singular = (values.reshape(2, -1).max(axis=0) < value - 0.01).any()
    if is_singular or not is_stationary:
        limit = NEAR_BOUND_COORDINATE if is_singular else MAX_LOG_COORDINATE
        unbounded_mask |= bounded_mask & ~at_bound & (abs(point) > limit)
    return unbounded_mask


def is_asymptote(value: float, neighbour_values: Iterable[float]) -> bool:
    """Return whether the log density, one standard deviation from a stationary point, is not below `value`.

    The gradient and curvature also vanish along an asymptote, as in separated logistic regression.
    """
    return any(neighbour > value - MIN_DENSITY_DROP for neighbour in neighbour_values)


def check_tie(value: float, secondary_value: float, names: tuple[str, ...]) -> Failure | None:
    """Fail if a distinct mode, which differs in `names`, has the log density `value` of the best one."""
    difference, threshold = value - secondary_value, max(DENSITY_TOLERANCE, 1e3 * estimate_roundoff(value))
    return Failure("tied_modes", names, difference, threshold) if difference < threshold else None


def format_secondary_mode(difference: float, names: Sequence[str]) -> str:
    return f"a secondary mode, {difference:.2g} lower in log density, differs in {join_names(names)}"
