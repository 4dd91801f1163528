"""Lowers an expression graph to the primitive operations that have native code."""

from collections.abc import Sequence

from pgmcli.expr.graph import Expr, toposort
from pgmcli.expr.ops.elementwise import Expansion, Operation
from pgmcli.expr.ops.indexing import LOG_SUMS, CumulativeSum, Reduce, reduce_sum
from pgmcli.expr.ops.scan import scan


def lower_to_primitives(roots: Sequence[Expr]) -> list[Expr]:
    lowered_nodes: dict[Expr, Expr] = {}

    def lower_expr(root: Expr) -> Expr:
        for node in toposort([root], lambda node: not node.is_fixed and node not in lowered_nodes):
            if node in lowered_nodes:
                continue
            if node.is_fixed or not node.args:
                lowered_nodes[node] = node
                continue
            rebuilt_node = node.op(*(lowered_nodes[arg] for arg in node.args))
            expansion = _expand_node(rebuilt_node)
            if expansion is None and rebuilt_node.op == node.op:
                lowered_nodes[rebuilt_node] = lowered_nodes[node] = rebuilt_node
            else:
                lowered_nodes[node] = lower_expr(expansion if expansion is not None else rebuilt_node)
        return lowered_nodes[root]

    return [lower_expr(root) for root in roots]


def _expand_node(node: Expr) -> Expr | None:
    op = node.op
    if node.is_fixed:
        return None
    if isinstance(op, Operation) and isinstance(op.native, Expansion):
        return op.native.formula(*node.args)
    if isinstance(op, CumulativeSum):
        (exclusive_sum,) = scan(op.axis, [0], lambda running_sum: [running_sum + node.args[0]], op.reverse)
        return exclusive_sum + node.args[0]
    if isinstance(op, Reduce) and op.kind in LOG_SUMS and node.axes:
        return reduce_sum(LOG_SUMS[op.kind](node.args[0]), op.reduced_axes)
    return None
