"""LAPACK-backed operations on symmetric matrices. Use them through `decompositions`.

Operations that use a factorisation take it as their last argument, so that it is shared. They take the matrix
as their first only to propagate its adjoint, which is cheaper than differentiating the factorisation.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from pgmcli.expr import graph
from pgmcli.expr.graph import Array, Axes, Axis, Expr, align_axes, drop_axes, intern_node, iota, merge_axes
from pgmcli.expr.linalg import lapack
from pgmcli.expr.linalg.structure import get_auxiliary_axis
from pgmcli.expr.ops.arithmetic import mul_no_nan
from pgmcli.expr.ops.indexing import reduce_sum, rename_axis

MAX_UNROLLED_ROWS = 6  # up to this size, LAPACK call overhead far exceeds the arithmetic
MAX_BATCHED_ROWS = 24  # up to this size, one loop over all matrices is faster than a LAPACK call for each
CALL_NANOSECONDS = 6_000
FLOP_NANOSECONDS = 0.05


def factorise_matrix(matrix: Expr, row: Axis, column: Axis) -> Expr:
    return Cholesky(*merge_axes([row, column]))(matrix)


def _add_axes(x: Expr, *axes: Axis) -> Expr:
    for axis in drop_axes(axes, x.axes):
        x = x + 0 * iota(axis)
    return x


@dataclass(frozen=True)
class _DenseOp(graph.ArrayOp):
    flop_factor: ClassVar[float] = 1  # floating-point operations per matrix, divided by its size cubed
    row: Axis
    column: Axis

    @property
    def matrix_axes(self) -> Axes:
        return merge_axes([self.row, self.column])

    def estimate_cost(self, node: Expr) -> float:
        matrix_count = graph.count_elements(drop_axes(node.args[-1].axes, self.matrix_axes))
        return matrix_count * (CALL_NANOSECONDS + FLOP_NANOSECONDS * self._count_flops(node))

    def _count_flops(self, node: Expr) -> float:
        return self.flop_factor * self.row.size**3

    def _stack_matrices(self, array: Array, axes: Axes) -> Array:
        """Return a view of `array` with the matrix axes last."""
        return align_axes(array, axes, (*drop_axes(axes, self.matrix_axes), *self.matrix_axes))

    def _sum_cotangent(self, node: Expr, cotangent: Expr) -> Expr:
        """Sum `cotangent`, which is given per element of `node`, to the axes of the matrix argument."""
        return reduce_sum(cotangent, drop_axes(merge_axes(node.axes, self.matrix_axes), node.args[0].axes))


class _MatrixValuedOp(_DenseOp):
    def __call__(self, *args: Expr) -> Expr:
        args = tuple(_add_axes(arg, *self.matrix_axes) for arg in args)
        return intern_node(self, args, merge_axes(*(arg.axes for arg in args)))

    def evaluate(self, node: Expr, arrays: Sequence[Array]) -> Array:
        out = np.empty((max(map(len, arrays)), *graph.get_shape(node.axes)))
        self.evaluate_into(node, arrays, out)
        return out

    def evaluate_into(self, node: Expr, arrays: Sequence[Array], out: Array) -> None:
        results = self._stack_matrices(out, node.axes)
        pairs = zip(arrays, node.args, strict=True)
        operands = (graph.broadcast_axes(array, arg.axes, node.axes) for array, arg in pairs)
        stacks = [np.broadcast_to(self._stack_matrices(x, node.axes), results.shape) for x in operands]
        for index in np.ndindex(results.shape[:-2]):
            result = results[index]
            buffer = np.ascontiguousarray(result)
            self._write_matrix(buffer, *(stack[index] for stack in stacks))
            if buffer is not result:
                result[...] = buffer

    def _write_matrix(self, out: Array, *matrices: Array) -> None:
        raise NotImplementedError


class Cholesky(_MatrixValuedOp):
    """The upper triangular U with U'U = the matrix, or NaN. Elements below the diagonal are undefined."""

    flop_factor = 1 / 3

    def evaluate_into(self, node: Expr, arrays: Sequence[Array], out: Array) -> None:
        if self.row.size > MAX_BATCHED_ROWS:
            return super().evaluate_into(node, arrays, out)
        factors = _factorise_stack(self._stack_matrices(arrays[0], node.axes))
        return np.copyto(self._stack_matrices(out, node.axes), factors)

    def _write_matrix(self, out: Array, *matrices: Array) -> None:
        out[...] = matrices[0]
        _factorise_in_place(out)

    def build_vjp(self, node: Expr, adjoint: Expr, arg_index: int) -> Expr:
        return _CholeskyAdjoint(self.row, self.column)(adjoint, node)


class PackedCholesky(_MatrixValuedOp):
    """The `Cholesky` factor of one matrix from its row-major packed upper triangle; not differentiable."""

    def __call__(self, *args: Expr) -> Expr:
        return intern_node(self, args, self.matrix_axes)

    def evaluate_into(self, node: Expr, arrays: Sequence[Array], out: Array) -> None:
        n = self.row.size
        for triangle, result in zip(arrays[0], out, strict=True):
            lapack.try_routine("dtpttr", b"L", n, np.ascontiguousarray(triangle), result, n)
            _factorise_in_place(result)

    def estimate_cost(self, node: Expr) -> float:
        return CALL_NANOSECONDS + FLOP_NANOSECONDS * Cholesky.flop_factor * self.row.size**3


def _factorise_in_place(matrix: Array) -> None:
    if not lapack.try_routine("dpotrf", b"L", len(matrix), matrix, len(matrix)):
        matrix.fill(math.nan)


def _factorise_stack(matrices: Array) -> Array:
    """Factorise `matrices`, bisecting the stack on failure: NumPy raises if any is not definite."""
    try:
        return np.asarray(np.linalg.cholesky(matrices, upper=True), dtype=float)
    except np.linalg.LinAlgError:
        stack = matrices.reshape(-1, *matrices.shape[-2:])
        if len(stack) == 1:
            return np.full(matrices.shape, math.nan)
        factors = [_factorise_stack(substack) for substack in np.array_split(stack, 2)]
        return np.concatenate(factors).reshape(matrices.shape)


class _CholeskyAdjoint(_MatrixValuedOp):
    """The adjoint of `Cholesky`: Murray (2016), "Differentiation of the Cholesky decomposition", eq. 10."""

    flop_factor = 3

    def _write_matrix(self, out: Array, *matrices: Array) -> None:
        upper_factor, n, lower_mask = np.ascontiguousarray(matrices[1]), len(out), _make_lower_mask(len(out))
        adjoint = np.ascontiguousarray(np.where(lower_mask, 0.0, matrices[0]))
        if not adjoint.any():  # an unused matrix need not be positive definite
            return out.fill(0)
        lapack.call_routine("dtrmm", b"L", b"L", b"T", b"N", n, n, 0.5, upper_factor, n, adjoint, n)
        out[...] = np.where(lower_mask, adjoint.T, adjoint)
        lapack.call_routine("dtrsm", b"L", b"L", b"T", b"N", n, n, 1.0, upper_factor, n, out, n)
        return lapack.call_routine("dtrsm", b"R", b"L", b"N", b"N", n, n, 1.0, upper_factor, n, out, n)


class Inverse(_MatrixValuedOp):
    def _write_matrix(self, out: Array, *matrices: Array) -> None:
        out[...] = matrices[1]
        lapack.try_routine("dpotri", b"L", len(out), out, len(out))
        np.copyto(out, out.T.copy(), where=_make_lower_mask(len(out)))

    def build_vjp(self, node: Expr, adjoint: Expr, arg_index: int) -> Expr | None:
        if arg_index:
            return None
        row, column, inner_axis = self.row, self.column, get_auxiliary_axis(self.row)
        product = adjoint
        for axis, inverse_axis in ((column, row), (row, column)):  # multiply on the right, then on the left
            factors = rename_axis(product, axis, inner_axis), rename_axis(node, inverse_axis, inner_axis)
            product = reduce_sum(mul_no_nan(*factors), [inner_axis])
        return -product


@functools.lru_cache(maxsize=4)
def _make_lower_mask(size: int) -> np.ndarray:
    return np.tri(size, k=-1, dtype=bool)


class MatrixRoot(_MatrixValuedOp):
    """A square root R, with R R' = the matrix."""

    def evaluate_into(self, node: Expr, arrays: Sequence[Array], out: Array) -> None:
        if self.row.size > MAX_BATCHED_ROWS:
            return super().evaluate_into(node, arrays, out)
        axes = (*drop_axes(node.axes, self.matrix_axes), self.row, self.column)
        roots = _compute_batched_roots(align_axes(arrays[0], node.axes, axes))
        return np.copyto(align_axes(out, node.axes, axes), roots)

    def _write_matrix(self, out: Array, *matrices: Array) -> None:
        view = out if self.matrix_axes[0] is self.row else out.T
        view[...] = lapack.compute_pivoted_root(matrices[0]) if np.isfinite(matrices[0]).all() else math.nan


def _compute_batched_roots(matrices: Array) -> Array:
    """Compute the pivoted Cholesky factors of all `matrices` simultaneously."""
    schur_complement, roots, size = matrices.copy(), np.empty(matrices.shape), matrices.shape[-1]
    tolerance = size * np.finfo(float).eps * np.diagonal(matrices, 0, -2, -1)
    for step in range(size):
        diagonal = np.diagonal(schur_complement, 0, -2, -1)
        diagonal = np.where(diagonal > tolerance, diagonal, 0)
        pivot = diagonal.max(axis=-1, keepdims=True)
        column = np.take_along_axis(schur_complement, diagonal.argmax(axis=-1)[..., None, None], -1)[..., 0]
        max_magnitude = np.sqrt(np.maximum(diagonal, np.abs(tolerance)))  # rounding must not add variance
        column = np.where(pivot > 0, np.clip(column / np.sqrt(pivot), -max_magnitude, max_magnitude), 0)
        roots[..., step] = column
        schur_complement -= column[..., :, None] * column[..., None, :]
    return np.where(np.isfinite(matrices).all(axis=(-2, -1), keepdims=True), roots, math.nan)


class MinEigenvalue(_DenseOp):
    def __call__(self, *args: Expr) -> Expr:
        matrix = _add_axes(args[0], *self.matrix_axes)
        return intern_node(self, (matrix,), drop_axes(matrix.axes, self.matrix_axes))

    def evaluate(self, node: Expr, arrays: Sequence[Array]) -> Array:
        matrices = self._stack_matrices(arrays[0], node.args[0].axes)
        finite_mask = np.isfinite(matrices).all(axis=(-2, -1))
        eigenvalues = np.linalg.eigvalsh(np.where(np.expand_dims(finite_mask, (-2, -1)), matrices, 0))
        return np.where(finite_mask, eigenvalues[..., 0], math.nan)


class LogDeterminant(_DenseOp):
    def __call__(self, *args: Expr) -> Expr:
        return intern_node(self, args, drop_axes(args[1].axes, self.matrix_axes))

    def evaluate(self, node: Expr, arrays: Sequence[Array]) -> Array:
        pivots = np.diagonal(self._stack_matrices(arrays[1], node.args[1].axes), 0, -2, -1)
        return 2 * np.log(np.ascontiguousarray(pivots)).sum(axis=-1)

    def estimate_cost(self, node: Expr) -> float:
        return 10 * self.row.size * graph.count_elements(node.axes)

    def build_vjp(self, node: Expr, adjoint: Expr, arg_index: int) -> Expr | None:
        if arg_index:
            return None
        return self._sum_cotangent(node, mul_no_nan(adjoint, Inverse(*self.matrix_axes)(*node.args)))


class _SolveOp(_DenseOp):
    """A solve for the vectors along `row` in the second argument, batched per matrix."""

    reduces_rows: ClassVar[bool] = False

    def __call__(self, *args: Expr) -> Expr:
        matrix, vectors, upper_factor = args
        reduced_axes = self.matrix_axes if self.reduces_rows else (self.column,)
        axes = drop_axes(merge_axes(vectors.axes, upper_factor.axes), reduced_axes)
        return intern_node(self, (matrix, _add_axes(vectors, self.row), upper_factor), axes)

    def _solve_triangular(self, node: Expr, arrays: Sequence[Array], *flags: bytes) -> tuple[Array, Axes]:
        """Solve with the factor once for each of `flags`, which are BLAS transpose flags."""
        _, vectors, upper_factor = node.args
        batch_axes, n = drop_axes(upper_factor.axes, self.matrix_axes), self.row.size
        axes = (*batch_axes, *drop_axes(vectors.axes, [*batch_axes, self.row]), self.row)
        solution = np.empty((max(map(len, arrays)), *graph.get_shape(axes)))
        solution[...] = align_axes(arrays[1], vectors.axes, axes)
        triangles = self._stack_matrices(arrays[2], upper_factor.axes)
        triangles = np.broadcast_to(triangles, (len(solution), *triangles.shape[1:]))
        for index in np.ndindex(triangles.shape[:-2]):
            triangle, block = np.ascontiguousarray(triangles[index]), solution[index]
            operands, rhs_count = (triangle, n, block), block.size // n
            for flag in flags:
                if rhs_count == 1:
                    lapack.call_routine("dtrsv", b"L", flag, b"N", n, *operands, 1)
                else:
                    lapack.call_routine("dtrsm", b"L", b"L", flag, b"N", n, rhs_count, 1.0, *operands, n)
        return solution, axes

    def _count_flops(self, node: Expr) -> float:
        rhs_count = graph.count_elements(drop_axes(node.args[1].axes, node.args[2].axes))
        return self.row.size**2 * (4 + 2 * rhs_count)


class Solve(_SolveOp):
    def evaluate(self, node: Expr, arrays: Sequence[Array]) -> Array:
        return align_axes(*self._solve_triangular(node, arrays, b"N", b"T"), node.axes)

    def build_vjp(self, node: Expr, adjoint: Expr, arg_index: int) -> Expr | None:
        matrix, vectors, upper_factor = node.args
        if arg_index == 2:
            return None
        is_used = reduce_sum(abs(adjoint), [self.row]) & 1
        vector_adjoint = mul_no_nan(is_used, self(matrix, adjoint, upper_factor))
        if arg_index:
            return reduce_sum(vector_adjoint, drop_axes(node.axes, vectors.axes))
        outer_product = mul_no_nan(vector_adjoint, rename_axis(node, self.row, self.column))
        return -self._sum_cotangent(node, outer_product)


class InverseQuadraticForm(_SolveOp):
    """The quadratic form v' K^-1 v."""

    reduces_rows = True

    def evaluate(self, node: Expr, arrays: Sequence[Array]) -> Array:
        whitened_vectors, axes = self._solve_triangular(node, arrays, b"N")
        return align_axes(np.square(whitened_vectors).sum(axis=-1), axes[:-1], node.axes)

    def build_vjp(self, node: Expr, adjoint: Expr, arg_index: int) -> Expr | None:
        if arg_index == 2:
            return None
        solution = Solve(self.row, self.column)(*node.args)
        weighted_solution = mul_no_nan(adjoint, solution)
        if arg_index:
            return 2 * reduce_sum(weighted_solution, drop_axes(node.axes, node.args[1].axes))
        outer_product = mul_no_nan(-weighted_solution, rename_axis(solution, self.row, self.column))
        return self._sum_cotangent(node, outer_product)


CHOLESKY_CONSUMERS = (Inverse, LogDeterminant, Solve, InverseQuadraticForm)
