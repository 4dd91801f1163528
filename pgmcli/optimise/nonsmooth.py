"""Decomposes the objective into a smooth function minus a sum of absolute values."""

import math
from collections.abc import Container, Iterator

from pgmcli.expr.analysis.affine import split_terms
from pgmcli.expr.analysis.intervals import RangeAnalysis
from pgmcli.expr.graph import Axes, Expr, to_expr, toposort
from pgmcli.expr.ops import arithmetic as ops
from pgmcli.expr.ops.indexing import Reduce
from pgmcli.rewrite import Plan
from pgmcli.rewrite.factor_graph import Factor

L1_OPS = (ops.absolute, ops.maximum, ops.minimum)  # expressible by an absolute value
NONSMOOTH_OPS = (*L1_OPS, ops.floor, ops.remainder, ops.sign, ops.where)
ObjectiveTerm = tuple[Expr, Axes, bool]  # the flag is set if the absolute value is subtracted


def split_l1_terms(plan: Plan) -> tuple[list[Factor], list[Factor]]:
    """Return smooth and L1 terms, such that the objective is `sum(smooth) - sum(abs(l1))`."""
    smooth_terms, l1_terms, ranges = [], [], RangeAnalysis()
    for factor in plan.factors:
        terms = list(_decompose_terms(factor.log_density, factor.axes, to_expr(1), ranges))
        l1_terms += [Factor(expr, axes) for expr, axes, is_l1 in terms if is_l1]
        remainder = [Factor(expr, axes) for expr, axes, is_l1 in terms if not is_l1]
        smooth_terms += remainder if len(remainder) < len(terms) else [factor]
    return smooth_terms, l1_terms


def _decompose_terms(expr: Expr, axes: Axes, scale: Expr, ranges: RangeAnalysis) -> Iterator[ObjectiveTerm]:
    for term, weight in split_terms(expr).items():
        op, args, coefficient = term.op, term.args, weight * scale
        nonsmooth = [contains_op(arg, L1_OPS) for arg in args]
        if term.is_fixed:
            yield coefficient * term, axes, False
        elif op is ops.absolute and ranges.is_at_least(-coefficient, 0):
            yield coefficient * args[0], axes, True
        elif op in (ops.maximum, ops.minimum) and all(map(ranges.is_finite, args)):
            half_sign = 0.5 if op is ops.maximum else -0.5
            yield 0.5 * coefficient * (args[0] + args[1]), axes, False
            yield from _decompose_terms(half_sign * abs(args[0] - args[1]), axes, coefficient, ranges)
        elif op is ops.where and args[2].literal == -math.inf and ranges.is_at_least(coefficient, 0):
            yield ops.mask_log_prob(args[0], 0), axes, False
            yield from _decompose_terms(args[1], axes, coefficient, ranges)
        elif op is ops.where and args[0].is_fixed:
            for condition, branch in ((args[0], args[1]), (~args[0], args[2])):
                for subterm, subterm_axes, is_l1 in _decompose_terms(branch, axes, coefficient, ranges):
                    yield ops.where(condition, subterm, 0), subterm_axes, is_l1
        elif op is ops.multiply and sum(nonsmooth) == 1:
            yield from _decompose_terms(args[nonsmooth[1]], axes, coefficient * args[nonsmooth[0]], ranges)
        elif op is ops.divide and nonsmooth == [True, False]:
            yield from _decompose_terms(args[0], axes, coefficient / args[1], ranges)
        elif nonsmooth[:1] == [True] and (summed_axes := match_sum(term, (*axes, *coefficient.axes))):
            yield from _decompose_terms(args[0], (*axes, *summed_axes), coefficient, ranges)
        else:
            yield coefficient * term, axes, False


def contains_op(root: Expr, operations: Container[object]) -> bool:
    """Return whether a variable subexpression of `root` applies one of `operations`."""
    nodes = toposort([root], lambda node: node.is_variable)
    return any(node.op in operations and node.is_variable for node in nodes)


def match_sum(node: Expr, outer_axes: Axes = ()) -> Axes:
    """Return the axes over which `node` is a plain sum, or () if it is not, or sums over `outer_axes`."""
    op = node.op
    if isinstance(op, Reduce) and op.kind == "sum" and not op.target_axes:
        return op.reduced_axes if set(outer_axes).isdisjoint(op.reduced_axes) else ()
    return ()
