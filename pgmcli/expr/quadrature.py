"""Gauss-Legendre and double-exponential quadrature between limits that are expressions."""

import functools
import math
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from pgmcli.expr.evaluate import evaluate_fixed
from pgmcli.expr.graph import Array, Axis, Expr, Operand, make_data, to_expr, toposort
from pgmcli.expr.ops.arithmetic import is_finite, where
from pgmcli.expr.ops.indexing import reduce_sum

MAX_PANEL_POINTS = 128
LOG_CUTOFF = 40  # an integrand may be truncated where its log has decreased by this much

QuadratureRule = tuple[Expr, Expr, Axis]  # points, weights, and their axis


def is_finite_limit(limit: Expr) -> Expr:
    """Return the condition that `limit` is finite, as a literal if it is equal for all elements."""
    if limit.is_fixed:
        infinite_mask = np.isinf(evaluate_fixed(limit))
        is_uniform = infinite_mask.all() or not infinite_mask.any()
        return to_expr(not infinite_mask.any()) if is_uniform else is_finite(limit)
    nodes = toposort([limit], lambda node: not node.is_fixed)
    may_be_infinite = any(node.is_fixed and np.isinf(evaluate_fixed(node)).any() for node in nodes)
    return is_finite(limit) if may_be_infinite else to_expr(1)


@functools.cache
def _compute_legendre_rule(point_count: int) -> tuple[Array, Array]:
    """Return points and weights on [-1, 1], in equal panels since high-order rules are slow to compute."""
    panel_count = -(-point_count // MAX_PANEL_POINTS)
    points, weights = np.polynomial.legendre.leggauss(point_count // panel_count)
    midpoints = 2 * np.arange(panel_count) + 1 - panel_count
    return np.add.outer(midpoints, points).ravel() / panel_count, np.tile(weights, panel_count) / panel_count


def build_gauss_legendre(low: Expr, high: Expr, point_count: int) -> QuadratureRule:
    axis, (points, weights) = Axis("abscissa", point_count), _compute_legendre_rule(point_count)
    length = high - low
    return low + length * make_data((points + 1) / 2, [axis]), length * make_data(weights / 2, [axis]), axis


def build_double_exponential(
    low: Expr, high: Expr, scale: Operand, point_count: int, log_range: float
) -> QuadratureRule:
    """Build the rule of Takahasi and Mori (1974) for `low < high`, which may be infinite or singular.

    Points come within `exp(-log_range)` of a finite limit, and extend to `scale * exp(log_range)`.
    """
    axis, t_max = Axis("abscissa", point_count), math.asinh(2 * log_range / math.pi)
    t = t_max * (2 * np.arange(point_count) + 1 - point_count) / point_count
    log_offsets, step_weights = math.pi / 2 * np.sinh(t), math.pi * np.cosh(t) * t_max / point_count
    has_low, has_high = is_finite_limit(low), is_finite_limit(high)

    def to_data(values: ArrayLike) -> Expr:
        return make_data(values, [axis])

    def select_by_limits(bounded: Expr, lower_only: Expr, upper_only: Expr, unbounded: Expr) -> Expr:
        return where(has_low, where(has_high, bounded, lower_only), where(has_high, upper_only, unbounded))

    fraction, offset = 1 / (1 + np.exp(abs(log_offsets))), scale * to_data(np.exp(log_offsets))
    nearest_limit = where(to_data(log_offsets < 0), low, high)
    interior = nearest_limit - (high - low) * to_data(np.sign(log_offsets) * fraction)
    points = select_by_limits(interior, low + offset, high - offset, scale * to_data(np.sinh(log_offsets)))
    interior_jacobian = (high - low) * to_data(fraction * (1 - fraction))
    jacobian = select_by_limits(interior_jacobian, offset, offset, scale * to_data(np.cosh(log_offsets)))
    return points, jacobian * to_data(step_weights), axis


@functools.cache
def _build_unit_rule() -> QuadratureRule:
    return build_gauss_legendre(to_expr(0), to_expr(1), 32)


def integrate_interval(integrand: Callable[[Expr], Expr], start: Expr, length: Expr) -> Expr:
    """Integrate `integrand` from `start` over `length` by a 32-point Gauss-Legendre rule."""
    points, weights, axis = _build_unit_rule()
    return length * reduce_sum(weights * integrand(start + length * points), [axis])
