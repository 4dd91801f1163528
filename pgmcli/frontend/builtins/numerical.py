"""Implements the `integrate` and `interp` built-ins."""

import math
from dataclasses import dataclass, replace
from functools import reduce

from pgmcli.errors import InputError
from pgmcli.expr import graph, quadrature
from pgmcli.expr.evaluate import evaluate_fixed
from pgmcli.expr.graph import Axis, Expr, count_elements, find_dependents, iota, merge_axes, to_expr
from pgmcli.expr.ops.arithmetic import equal, exp, is_finite, logical_or, maximum, minimum, not_equal, where
from pgmcli.expr.ops.indexing import reduce_all, reduce_sum, take
from pgmcli.expr.quadrature import QuadratureRule, is_finite_limit
from pgmcli.frontend.lowering.expressions import Lowering
from pgmcli.frontend.lowering.registry import Builtin, bind_arguments
from pgmcli.model.missing import is_cross_element
from pgmcli.model.plates import check_element_count, format_plates, merge_plates
from pgmcli.model.provenance import ErrorLocator
from pgmcli.model.quadrature_error import MAX_QUADRATURE_ORDER, Approximation
from pgmcli.model.values import Numeric, Value
from pgmcli.spec.expression.ast import Call, Name

TOLERANCE = 5e-9  # relative to the integral of |f|
MIN_POINTS = 16
MIN_ORDER_FOR_ZERO = 8  # at lower orders, an all-zero integrand may have a peak between points


@dataclass(frozen=True)
class _Integral:
    f: Expr
    u: Expr
    low: Expr
    high: Expr

    @property
    def has_finite_limits(self) -> bool:
        return (is_finite_limit(self.low) & is_finite_limit(self.high)).literal == 1

    def make_rule(self, order: int) -> QuadratureRule:
        low, high = self.low, self.high
        if self.has_finite_limits:
            return quadrature.build_gauss_legendre(low, high, MIN_POINTS * order)
        limits, max_offset = (minimum(low, high), maximum(low, high)), 30 + 10 * math.log2(order)
        points, weights, axis = quadrature.build_double_exponential(*limits, 1, 64 * order, max_offset)
        return points, where(equal(low, high), 0, where(low < high, weights, -weights)), axis

    def compute_sums(self, rule: QuadratureRule) -> tuple[Expr, Expr]:
        """Return the estimates that `rule` gives of the integrals of `f` and of `|f|`."""
        points, weights, axis = rule
        f = self.f
        if not self.has_finite_limits:
            # Valid integrands can be NaN at the outermost points: inf / inf, or 0 / 0 at a limit.
            nodes = sorted(find_dependents([f], [self.u]), key=lambda node: node.serial)
            has_overflow = reduce(logical_or, (equal(n, math.inf) for n in nodes if n.op is exp), to_expr(0))
            f = where((has_overflow & ~(abs(f) > 0)) | ((abs(weights) < 1e-13) & ~is_finite(f)), 0, f)
        terms = weights * graph.substitute([f], {self.u: points})[0]
        return reduce_sum(terms, [axis]), reduce_sum(abs(terms), [axis])

    def make_approximation(self, rule: QuadratureRule, order: int, call: Call) -> Approximation:
        coarse, (fine, magnitude) = self.compute_sums(rule)[0], self.compute_sums(self.make_rule(2 * order))
        if order < MIN_ORDER_FOR_ZERO:
            fine = where(equal(magnitude, 0) & not_equal(self.low, self.high), math.nan, fine)
        return Approximation("the integral", call.location, coarse, fine, TOLERANCE, magnitude)


def _lower_integrate(lowering: Lowering, call: Call) -> Value:
    args, state = bind_arguments(call, ("f", "u", "low", "high")), lowering.scope.quadrature
    name = args["u"]
    if not isinstance(name, Name) or name.table:
        message = "argument `u` of `integrate` must be the name of the integration variable"
        raise InputError(message, name.location, "write `integrate(u^2, u, 0, 1)`")
    low, high = lowering.lower_numerics([args["low"], args["high"]])
    u = graph.make_input(name.name)
    bindings = {**lowering.local_bindings, name.name: Numeric(u)}
    f = replace(lowering, local_bindings=bindings).lower_numeric(args["f"])
    dependent_nodes, limit_axes = find_dependents([f.expr], [u]), merge_axes(low.expr.axes, high.expr.axes)
    for axis in limit_axes:
        if any(is_cross_element(node, axis) and node.args[0] in dependent_nodes for node in dependent_nodes):
            cause = f"the limits of `integrate` are indexed by `{axis.name}`"
            raise InputError(f"{cause}, so the integrand cannot operate along that plate", args["f"].location)
    integral, order = _Integral(f.expr, u, low.expr, high.expr), state.order
    point_size = max(count_elements(merge_axes(node.axes, limit_axes)) for node in dependent_nodes)
    # Choosing a rule evaluates the limits, so the size of the smallest rule is checked first.
    check_element_count(point_size * MIN_POINTS, "the quadrature grid of the integral", call.location)
    while True:
        rule = integral.make_rule(order)
        check_element_count(point_size * rule[2].size, "the quadrature grid of the integral", call.location)
        approximation = integral.make_approximation(rule, order, call)
        state.substitute_placeholders({u: rule[0]})
        if not (approximation.coarse_estimate.is_fixed and approximation.fine_estimate.is_fixed):
            state.approximations.append(approximation)
            break
        if evaluate_fixed(approximation.compute_max_error_ratio()) <= 1:
            break
        if (order := 2 * order) > MAX_QUADRATURE_ORDER:
            hint = "the integrand must be smooth and the integral finite; "
            hint += "split the interval at any non-smooth point or narrow peak"
            message = f"the integral over `{name.name}` does not converge to a relative error of 1e-8"
            raise InputError(message, call.location, hint)
    return Numeric(approximation.coarse_estimate, merge_plates(f.plates, low.plates, high.plates))


def _lower_interp(lowering: Lowering, call: Call) -> Value:
    args = bind_arguments(call, ("x", "xp", "fp"))
    x, xp, fp = lowering.lower_numerics([args["x"], args["xp"], args["fp"]])
    if len(xp.plates) != 1:
        message = f"`xp` must be indexed by one plate, but is indexed by {format_plates(xp.plates)}"
        raise InputError(message, args["xp"].location)
    (plate,) = xp.plates
    if plate not in fp.plates:
        detail = f"is indexed by {format_plates(fp.plates)}"
        message = f"`fp` must be indexed by `{plate.name}`, like `xp`, but {detail}"
        raise InputError(message, args["fp"].location)
    axis, locator = plate.axis, ErrorLocator(lowering.scope)
    previous_knot = take(xp.expr, {axis: iota(axis) - 1})
    is_increasing = is_finite(xp.expr) & ((iota(axis) < 1) | (previous_knot < xp.expr))
    locator.check_missing_values(xp.expr)
    if is_increasing.is_fixed and (element := locator.find_first(~is_increasing)):
        knot, previous = (f"{locator.evaluate_at(expr, element):.7g}" for expr in (xp.expr, previous_knot))
        detail = f"{knot} follows {previous}" if element.indices[axis] else f"{knot} is the first value"
        message = f"`xp` of `interp` must be finite and strictly increasing, but {detail}"
        raise locator.make_error(message, element, args["xp"].location, xp.expr)
    value = _interpolate_linearly(x.expr, xp.expr, fp.expr, axis)
    plates = merge_plates(x.plates, (fp_plate for fp_plate in fp.plates if fp_plate is not plate))
    value = value if is_increasing.is_fixed else where(reduce_all(is_increasing, [axis]), value, math.nan)
    return Numeric(value, plates)


def _interpolate_linearly(x: Expr, xp: Expr, fp: Expr, axis: Axis) -> Expr:
    if axis.size == 1:
        return take(fp, {axis: 0})
    left, last_index = to_expr(0), graph.make_size([axis]) - 1
    for log2_step in reversed(range((axis.size - 2).bit_length())):
        candidate = minimum(left + 2**log2_step, last_index - 1)
        left = where(take(xp, {axis: candidate}) <= x, candidate, left)
    x0, x1, f0, f1 = (take(table, {axis: index}) for table in (xp, fp) for index in (left, left + 1))
    return f0 + (f1 - f0) * ((minimum(maximum(x, x0), x1) - x0) / (x1 - x0))


NUMERICAL_BUILTINS = {"integrate": Builtin(_lower_integrate), "interp": Builtin(_lower_interp)}
