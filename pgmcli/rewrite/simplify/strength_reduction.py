"""Replaces operations by cheaper forms where interval analysis proves that safe."""

from collections import Counter
from collections.abc import Sequence
from functools import partial

from pgmcli.expr.analysis.intervals import RangeAnalysis
from pgmcli.expr.graph import Expr, rewrite_graph, to_expr, toposort
from pgmcli.expr.ops import arithmetic as ops
from pgmcli.expr.ops.elementwise import MAX_FLOAT, MIN_FLOAT
from pgmcli.expr.ops.transcendental import hypot

MIN_INVERTIBLE = 1e-300  # the reciprocal of a much smaller number overflows


def reduce_strength(roots: Sequence[Expr], ranges: RangeAnalysis) -> list[Expr]:
    """Simplify `roots`. Inputs of discontinuous ops keep their rounding: x / x must not fall below 1."""
    roots = rewrite_graph(roots, partial(_apply_exact_rules, ranges))
    sensitive_nodes = _find_rounding_sensitive(roots, ranges)
    roots = rewrite_graph(roots, lambda x: x if x in sensitive_nodes else _apply_inexact_rules(ranges, x))
    return _share_reciprocals(roots, sensitive_nodes, ranges)


def _apply_exact_rules(ranges: RangeAnalysis, node: Expr) -> Expr:
    op, args = node.op, node.args
    if ops.is_condition(node) and (folded_condition := ranges.fold_condition(node)) is not node:
        return folded_condition
    if op is ops.where:
        return op(ranges.fold_condition(args[0]), *args[1:])
    if op in (ops.logical_and, ops.logical_or):
        return op(*map(ranges.fold_condition, args))
    if op is ops.mul_no_nan and (ranges.is_finite(args[1]) or ranges.is_at_least(args[0], MIN_FLOAT)):
        return args[0] * args[1]
    if op is ops.multiply and args[0].literal == 0 and ranges.is_finite(args[1]):
        return to_expr(0)
    return node


def _find_rounding_sensitive(roots: Sequence[Expr], ranges: RangeAnalysis) -> set[Expr]:
    """Return the nodes whose rounding could change a comparison, `floor` or index, finiteness tests aside."""

    def is_discontinuous(node: Expr) -> bool:
        if node.is_fixed or node.op in (ops.logical_and, ops.logical_or) or ranges.is_continuous(node):
            return False
        has_limit = any(abs(arg.literal or 0) >= MAX_FLOAT for arg in node.args)
        is_finiteness_test = has_limit or len(set(node.args)) < len(node.args)
        return not (is_finiteness_test and ops.is_condition(node))

    def is_variable(node: Expr) -> bool:
        return not node.is_fixed

    return set(toposort(filter(is_discontinuous, toposort(roots, is_variable)), is_variable))


def _apply_inexact_rules(ranges: RangeAnalysis, node: Expr) -> Expr:
    op, args = node.op, node.args
    if op is hypot:
        return ops.sqrt(_simplify_square(args[0], ranges) + _simplify_square(args[1], ranges))
    if op is ops.square:
        return _simplify_square(args[0], ranges)
    if op is ops.divide and _is_loop_invariant(args[1], node):
        return args[0] * (1 / args[1])
    if op is ops.power and ranges.is_at_least(args[0], MIN_FLOAT) and ranges.is_finite(args[1]):
        return ops.exp(args[1] * _simplify_log(args[0], ranges))
    return _simplify_log(args[0], ranges) if op is ops.log else node


def _share_reciprocals(roots: Sequence[Expr], excluded_nodes: set[Expr], ranges: RangeAnalysis) -> list[Expr]:
    """Compute the reciprocal of a repeated divisor once, since a division costs ten multiplications."""
    nodes = toposort(roots, lambda node: not node.is_fixed)
    quotients = {node for node in nodes if node.op is ops.divide and node.axes and node.is_variable}
    quotients -= excluded_nodes
    divisors = (node.args[1] for node in quotients)
    divisor_counts = Counter(divisor for divisor in divisors if ranges.is_at_least(divisor, MIN_INVERTIBLE))
    replacements: dict[Expr, Expr] = {}
    for node in nodes if max(divisor_counts.values(), default=0) > 1 else ():
        args = tuple(replacements.get(arg, arg) for arg in node.args)
        if node in quotients and divisor_counts[node.args[1]] > 1:
            replacements[node] = args[0] * (1 / args[1])
        elif args != node.args:
            replacements[node] = node.op(*args)
    return [replacements.get(root, root) for root in roots]


def _is_loop_invariant(operand: Expr, parent: Expr) -> bool:
    return bool(parent.axes) and (operand.is_fixed or operand.axes != parent.axes)


def _simplify_square(x: Expr, ranges: RangeAnalysis) -> Expr:
    if x.op is ops.sqrt and ranges.is_at_least(x.args[0], 0):
        return x.args[0]
    if x.op is ops.divide and x.args[1].op is ops.sqrt and ranges.is_at_least(x.args[1].args[0], 0):
        return _simplify_square(x.args[0], ranges) * (1 / x.args[1].args[0])
    return ops.square(x)


def _simplify_log(x: Expr, ranges: RangeAnalysis) -> Expr:
    if x.is_fixed or x.op not in (ops.multiply, ops.divide):
        return ops.log(x)
    is_split_cheaper = all(arg.op is ops.exp or _is_loop_invariant(arg, x) or not arg.axes for arg in x.args)
    if is_split_cheaper and all(ranges.is_at_least(arg, MIN_FLOAT) for arg in x.args):
        a, b = (_simplify_log(arg, ranges) for arg in x.args)
        return a + b if x.op is ops.multiply else a - b
    return ops.log(x)
