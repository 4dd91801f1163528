"""Square matrices over a `row` and a `column` axis, and structural proofs of their properties."""

import functools

import numpy as np

from pgmcli.expr.evaluate import evaluate_fixed
from pgmcli.expr.graph import Axis, Expr, iota, merge_axes, to_expr
from pgmcli.expr.ops import arithmetic as ops
from pgmcli.expr.ops.arithmetic import add, equal, is_finite, multiply, square, where
from pgmcli.expr.ops.elementwise import Expansion, Operation
from pgmcli.expr.ops.indexing import reduce_all, reduce_sum, rename_axis, restrict, take

MAX_DEPTH = 100  # of the structural analysis; deeper expressions are checked at run time

# Annotates a matrix with a condition under which it is symmetric positive semidefinite. The two index
# arguments identify its axes; the annotation is void once a gather has been pushed inside it.
_semidefinite_marker = Operation(
    "semidefinite_marker",
    lambda x, *metadata: np.broadcast_arrays(x, *metadata)[0],
    lambda r, x, *metadata: (1, None, None, None),
    Expansion(lambda x, *metadata: x),
    lambda x, *metadata: x,
    lambda x, condition, row, column: None if row.axes and column.axes else x,
)


def mark_semidefinite(matrix: Expr, condition: Expr, row: Axis, column: Axis) -> Expr:
    """Mark `matrix` as positive semidefinite where `condition` is true, which skips its check."""
    return _semidefinite_marker(matrix, condition, iota(row), iota(column))


def identity(row: Axis, column: Axis) -> Expr:
    return equal(*map(iota, merge_axes([row, column])))


def transpose(matrix: Expr, row: Axis, column: Axis) -> Expr:
    return take(matrix, {row: iota(column), column: iota(row)})


def diagonal(matrix: Expr, row: Axis, column: Axis) -> Expr:
    """Return the diagonal of `matrix`, indexed by `row`."""
    return restrict(matrix, {column: iota(row)})


def matvec(matrix: Expr, vector: Expr, row: Axis, column: Axis) -> Expr:
    """Return the product of `matrix` and `vector`, which is indexed by `row`."""
    return reduce_sum(matrix * rename_axis(vector, row, column), [column])


@functools.lru_cache(maxsize=256)
def get_auxiliary_axis(axis: Axis) -> Axis:
    """Return the cached copy of `axis` that serves as the contraction axis of a matrix product."""
    return Axis(axis.name, axis.size, axis.static)


def matmul(a: Expr, b: Expr, row: Axis, column: Axis) -> Expr:
    inner_axis = get_auxiliary_axis(row)
    return reduce_sum(rename_axis(a, column, inner_axis) * rename_axis(b, row, inner_axis), [inner_axis])


def is_symmetric(matrix: Expr, row: Axis, column: Axis) -> bool:
    """Return whether `matrix` is symmetric by construction."""

    @functools.cache
    def is_transpose(a: Expr, b: Expr, depth: int) -> bool:
        if a is transpose(b, row, column) or (a is b and _is_marked(a, row, column)):
            return True
        if a.is_fixed and b.is_fixed:
            axes, axis_swap = merge_axes(a.axes, b.axes, [row, column]), {row: column, column: row}
            swapped_axes = tuple(axis_swap.get(axis, axis) for axis in axes)
            return np.array_equal(evaluate_fixed(a, axes), evaluate_fixed(b, swapped_axes))
        if a.op is not b.op or not isinstance(a.op, Operation) or depth > MAX_DEPTH:
            return False
        a_args, b_args, is_commutative = a.args, b.args, a.op in (add, multiply)
        if a is b and a.op is where and a_args[0] is identity(row, column):
            a_args = b_args = a_args[2:]
        elif a.op in (square, ops.absolute) and a_args[0].op is b_args[0].op is ops.subtract:
            a_args, b_args, is_commutative = a_args[0].args, b_args[0].args, True
        pairings = (zip(a_args, args, strict=True) for args in (b_args, b_args[::-1])[: 1 + is_commutative])
        return any(all(is_transpose(x, y, depth + 1) for x, y in pairs) for pairs in pairings)

    return is_transpose(matrix, matrix, 0)


def prove_semidefinite(matrix: Expr, row: Axis, column: Axis) -> Expr:
    """Return a cheap sufficient, but not necessary, condition for `matrix` to be positive semidefinite."""

    @functools.cache
    def build_condition(x: Expr, depth: int) -> Expr:
        if row not in x.axes and column not in x.axes:
            return (x >= 0) & is_finite(x)
        if _is_marked(x, row, column):
            return x.args[1]
        if x is identity(row, column):
            return to_expr(1)
        if depth > MAX_DEPTH:
            return to_expr(0)
        if x.op is where and x.args[0] is identity(row, column) and x.args[2].literal == 0:
            diagonal_elements = diagonal(x.args[1], row, column)
            return reduce_all((diagonal_elements >= 0) & is_finite(diagonal_elements), [row])
        is_row_scaled = x.op is multiply and column not in x.args[0].axes
        if is_row_scaled and x.args[1] is rename_axis(x.args[0], row, column):  # an outer product
            return reduce_all(is_finite(x.args[0]), [row])
        if x.op in (add, multiply, square):  # products, by the Schur product theorem
            return build_condition(x.args[0], depth + 1) & build_condition(x.args[-1], depth + 1)
        if x.op is ops.divide and {row, column}.isdisjoint(x.args[1].axes):
            return build_condition(x.args[0], depth + 1) & (x.args[1] > 0)
        return to_expr(0)

    return build_condition(matrix, 0)


def _is_marked(x: Expr, row: Axis, column: Axis) -> bool:
    return x.op is _semidefinite_marker and set(x.args[2:]) == {iota(row), iota(column)}
