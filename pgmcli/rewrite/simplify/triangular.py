"""Computes only the triangle that a Cholesky factorisation reads, for densities with no gradient."""

import numpy as np

from pgmcli.expr.graph import Axis, Expr, make_data, rewrite_graph, substitute, toposort
from pgmcli.expr.linalg import dense
from pgmcli.expr.ops.elementwise import Operation
from pgmcli.expr.ops.indexing import take

MAX_PACKED_ROWS = 2000  # above this size the factorisation dominates the cost


def pack_cholesky_inputs(density: Expr) -> Expr:
    """Return `density` with packed Cholesky inputs. The result is equal, but not differentiable."""
    return rewrite_graph([density], _pack_cholesky_input)[0]


def _pack_cholesky_input(node: Expr) -> Expr:
    op, args = node.op, node.args
    if isinstance(op, dense.Cholesky) and len(node.axes) == 2 and not node.carries:
        is_packable = dense.MAX_BATCHED_ROWS < op.row.size <= MAX_PACKED_ROWS
        return dense.PackedCholesky(*op.matrix_axes)(_pack_upper_triangle(args[0])) if is_packable else node
    if isinstance(op, dense.CHOLESKY_CONSUMERS) and isinstance(args[-1].op, dense.PackedCholesky):
        return op(args[-1], *args[1:])  # the matrix is an argument only for its adjoint
    return node


def _pack_upper_triangle(matrix: Expr) -> Expr:
    """Pack the upper triangle of `matrix` by row. One-axis operands are still computed once per row."""
    matrix_axes, triangle_indices = matrix.axes, np.triu_indices(matrix.axes[0].size)
    pair_axis = Axis("pair", len(triangle_indices[0]))
    indices = {axis: make_data(x, [pair_axis]) for axis, x in zip(matrix_axes, triangle_indices, strict=True)}

    def is_elementwise(node: Expr) -> bool:
        return node.is_variable and node.axes == matrix_axes and isinstance(node.op, Operation)

    operands = (node for node in toposort([matrix], is_elementwise) if not is_elementwise(node))
    return substitute([matrix], {operand: take(operand, indices) for operand in operands})[0]
