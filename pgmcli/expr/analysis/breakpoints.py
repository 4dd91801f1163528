"""Analysis of an expression in one variable: linearity, discontinuities and non-smooth points."""

import math
from collections.abc import Callable

import numpy as np

from pgmcli.expr import graph
from pgmcli.expr.analysis.affine import find_affine_form
from pgmcli.expr.graph import Expr, Op, drop_axes, find_dependents, to_expr, toposort
from pgmcli.expr.ops import arithmetic as ops
from pgmcli.expr.ops.elementwise import Operation
from pgmcli.expr.ops.indexing import Take, reduce_sum, restrict
from pgmcli.expr.ops.special import erf, log_normal_cdf, normal_cdf
from pgmcli.expr.ops.transcendental import expm1, log10, tanh

MAX_BREAKPOINTS = 128  # per comparison, such as the knots of an `interp`
MAX_INVERSION_STEPS = 64  # per equation
COMPARISON_OPS = (ops.less, ops.less_equal, ops.equal, ops.not_equal)
MIN_MAX_OPS = (ops.minimum, ops.maximum)
# These operations are non-smooth (`SINGULAR_OPS`) or may be steep (`SIGMOID_OPS`) where their argument is 0.
SINGULAR_OPS = (ops.sign, ops.absolute, ops.sqrt)
SIGMOID_OPS = (ops.sigmoid, normal_cdf, log_normal_cdf, erf, tanh, ops.softplus)

# The preimages of `y` under each operation, and the boundary points of its domain.
_INVERSES: dict[Op, Callable[[Expr], list[Expr]]] = {
    ops.negative: lambda y: [-y],
    ops.exp: lambda y: [ops.log(y)],
    ops.log: lambda y: [ops.exp(y), to_expr(0)],
    ops.log1p: lambda y: [expm1(y), to_expr(-1)],
    log10: lambda y: [10**y, to_expr(0)],
    ops.sqrt: lambda y: [y * y, to_expr(0)],
    ops.square: lambda y: [ops.sqrt(y), -ops.sqrt(y)],
    ops.absolute: lambda y: [y, -y],
    ops.sigmoid: lambda y: [ops.log(y) - ops.log1p(-y)],
}


def find_linear_coefficients(expr: Expr, x: Expr) -> tuple[Expr, Expr] | None:
    """Return the intercept and slope of `expr` in `x`, or None if it is not linear in `x`."""
    form = find_affine_form(expr, [x])
    if form is None:
        return None
    slopes = (reduce_sum(weight, term.reduced_axes) for term, weight in form.weights.items())
    return form.offset, ops.add_all(slopes)


def find_step_points(expr: Expr, x: Expr) -> list[Expr] | None:
    """Return the values of `x` between which `expr` is constant, or None if that cannot be proved."""
    dependents, breakpoints, continuous_nodes = find_dependents([expr], [x]), [], {x}
    for node in toposort([expr], dependents.__contains__):
        if continuous_nodes.isdisjoint(node.args):
            continue
        if node.op not in COMPARISON_OPS:
            continuous_nodes.add(node)
        elif (crossings := _find_crossings(node.args[0], node.args[1], x, dependents)) is None:
            return None
        else:
            breakpoints += crossings
    return None if expr in continuous_nodes else list(dict.fromkeys(breakpoints))


def find_breakpoints(expr: Expr, x: Expr) -> tuple[list[Expr], list[Expr]]:
    """Return values of `x` where `expr` is non-smooth, and where it may be steep; some may be missed."""
    dependents = find_dependents([expr], [x])
    nonsmooth_points: list[Expr] = []
    steep_points: list[Expr] = []
    for node in toposort([expr], dependents.__contains__):
        if node not in dependents or not isinstance(node.op, Operation):
            continue
        if node.op in (*COMPARISON_OPS, *MIN_MAX_OPS):
            a, b = node.args
            knots = _find_knots(a, b, x, dependents) or _find_knots(b, a, x, dependents)
            nonsmooth_points += knots or _find_crossings(a, b, x, dependents) or []
        elif node.op in (*SINGULAR_OPS, *SIGMOID_OPS):
            points = nonsmooth_points if node.op in SINGULAR_OPS else steep_points
            points += _find_crossings(node.args[0], to_expr(0), x, dependents) or []
    return list(dict.fromkeys(nonsmooth_points)), list(dict.fromkeys(steep_points))


def _find_knots(entry: Expr, search_value: Expr, x: Expr, dependents: set[Expr]) -> list[Expr] | None:
    """Return the values of `x` at which `search_value` equals an element of the table of `entry`."""
    if not isinstance(entry.op, Take) or entry not in dependents or entry.args[0] in dependents:
        return None
    return _find_crossings(search_value, entry.args[0], x, dependents)


def _find_crossings(a: Expr, b: Expr, x: Expr, dependents: set[Expr]) -> list[Expr] | None:
    """Return a superset of the values of `x` at which the order of `a` and `b` can change."""
    if a not in dependents:
        a, b = b, a
    if b in dependents:
        a, b = a - b, to_expr(0)
        dependents = dependents | {a}
    if b.literal is not None and math.isinf(b.literal):
        return []
    roots, equations = [], [(a, b)]
    for _ in range(MAX_INVERSION_STEPS):
        expr, target = equations.pop()
        if coefficients := find_linear_coefficients(expr, x):
            roots.append((target - coefficients[0]) / coefficients[1])
        elif (subequations := _invert_operation(expr, target, dependents)) is None:
            return None
        else:
            equations += subequations
        if not equations:
            return _list_roots(roots, x)
    return None


def _list_roots(roots: list[Expr], x: Expr) -> list[Expr] | None:
    """Split `roots` into their elements along the axes that `x` lacks; None beyond `MAX_BREAKPOINTS`."""
    if sum(graph.count_elements(drop_axes(root.axes, x.axes)) for root in roots) > MAX_BREAKPOINTS:
        return None
    elements = []
    for root in roots:
        axes = drop_axes(root.axes, x.axes)
        for index in np.ndindex(graph.get_shape(axes)):
            elements.append(restrict(root, dict(zip(axes, index, strict=True))))
    return elements


def _invert_operation(expr: Expr, y: Expr, dependents: set[Expr]) -> list[tuple[Expr, Expr]] | None:
    """Reduce the equation `expr = y` to equations in the arguments of `expr`."""
    op, args, zero = expr.op, expr.args, to_expr(0)
    if op in _INVERSES:
        return [(args[0], value) for value in _INVERSES[op](y)]
    if op is ops.where and args[0] not in dependents:
        return [(branch, y) for branch in args[1:] if branch in dependents]
    if len(args) != 2 or (args[0] in dependents) == (args[1] in dependents):
        return None
    is_left_dependent = args[0] in dependents
    dependent_arg, constant = args if is_left_dependent else reversed(args)
    preimages: dict[Op, list[Expr]] = {
        ops.add: [y - constant],
        ops.subtract: [y + constant if is_left_dependent else constant - y],
        ops.multiply: [y / constant],
        ops.divide: [y * constant] if is_left_dependent else [constant / y, zero],
        **{min_max_op: [y] for min_max_op in MIN_MAX_OPS},
    }
    if op is ops.power and not is_left_dependent:
        preimages[op] = [ops.log(y) / ops.log(constant)]
    elif op is ops.power:
        root = abs(y) ** (1 / constant)
        preimages[op] = [root, -root, zero]
    return [(dependent_arg, value) for value in preimages[op]] if op in preimages else None
