"""Builds the design blocks of a least-squares problem as dense matrices, sparse matrices or operators."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pgmcli.expr.analysis.affine import AffineForm, AffineTerm, find_affine_form
from pgmcli.expr.autodiff import build_gradient, split_factors
from pgmcli.expr.evaluate import evaluate, evaluate_fixed
from pgmcli.expr.graph import Array, Axes, Expr, broadcast_axes, count_elements, get_shape, make_input
from pgmcli.expr.ops import arithmetic as ops
from pgmcli.expr.ops.indexing import to_index
from pgmcli.optimise.least_squares.residuals import SquaredResidual
from pgmcli.optimise.result import Indices
from pgmcli.target.evaluator import pack_values, unpack_values

MAX_DENSE_ELEMENTS = 2_000_000  # a matrix this small is always dense; also the batch limit
MIN_DENSE_FRACTION = 0.1
GRAM_PROBE_COUNT = 16
MAX_NOISE_RATIO = 30  # bounds the sampling error of a mean square over `GRAM_PROBE_COUNT` probes
CooEntries = tuple[Indices, Indices, Array]  # rows, columns and weights


@dataclass(frozen=True)
class DesignBlock:
    """A block of rows whose residuals are `scale * (matrix @ point) + offset`."""

    matrix: Any  # an array, a sparse array or a `LinearOperator`
    scale: Array
    offset: Array

    def matvec(self, point: Array) -> Array:
        return self.scale * (self.matrix @ point)

    def rmatvec(self, residuals: Array) -> Array:
        return self.matrix.T @ (self.scale * residuals)

    def to_dense(self, rows: slice) -> Array:
        block = self.matrix[rows]
        return self.scale[rows, None] * (block if isinstance(block, np.ndarray) else block.toarray())

    def compute_gram_diagonal(self, rng: np.random.Generator) -> Array:
        """Return the Gram diagonal. For an operator, estimate it and replace noise with the median."""
        if isinstance(self.matrix, np.ndarray):
            return np.einsum("i,ij,ij->j", self.scale**2, self.matrix, self.matrix)
        if hasattr(self.matrix, "power"):
            return self.matrix.power(2).T @ self.scale**2
        probes = (rng.standard_normal(len(self.scale)) for _ in range(GRAM_PROBE_COUNT))
        estimate = np.mean([self.rmatvec(probe) ** 2 for probe in probes], axis=0)
        median = np.median(estimate)
        is_noise = (estimate > median / MAX_NOISE_RATIO) & (estimate < median * MAX_NOISE_RATIO)
        return np.where(is_noise, median, estimate)

    def compute_sparse_gram(self) -> Any:
        from scipy.sparse import csr_array, diags_array

        scaled_matrix = diags_array(self.scale) @ csr_array(self.matrix)
        return scaled_matrix.T @ scaled_matrix


def build_design_block(squared_term: SquaredResidual, free: Sequence[Expr], materialise: bool) -> DesignBlock:
    """Build the block for `squared_term`. An operator becomes a matrix only if `materialise` is set."""
    axes, residual = squared_term.axes, squared_term.residual
    if not evaluate_fixed(squared_term.precision).all():  # elements with zero precision may be NaN
        residual = ops.where(squared_term.precision > 0, residual, 0)
    scale = np.sqrt(evaluate_fixed(squared_term.precision, axes)).ravel()
    form = find_affine_form(residual, free)
    if form is None:
        origin = {unknown: np.zeros((1, *get_shape(unknown.axes))) for unknown in free}
        offset = _evaluate_flat([residual], [make_input("residual", axes)], origin, 1)[0]
        return DesignBlock(_build_operator(residual, axes, free, materialise), scale, scale * offset)
    offset = scale * evaluate_fixed(form.offset, axes).ravel()
    if len(free) == len(form.weights) == 1:  # ordinary regression, which needs no copy of the data
        ((term, weight),) = form.weights.items()
        if _is_full_contraction(term):
            row_scale, design = split_factors(weight, term.reduced_axes)
            if design.op is ops.negative:
                row_scale, design = -row_scale, design.args[0]
            matrix = evaluate_fixed(design, (*axes, *term.reduced_axes)).reshape(len(scale), -1)
            return DesignBlock(matrix, scale * evaluate_fixed(row_scale, axes).ravel(), offset)
    return DesignBlock(_assemble_matrix(form, axes, free), scale, offset)


def _is_full_contraction(term: AffineTerm) -> bool:
    return term == AffineTerm.from_unknown(term.unknown)._replace(reduced_axes=term.unknown.axes)


def compute_slices(variables: Sequence[Expr]) -> dict[Expr, slice]:
    """Return the slice of each of `variables` in the concatenation of their elements."""
    offsets = np.cumsum([0, *(count_elements(variable.axes) for variable in variables)]).tolist()
    return {variable: slice(*offsets[i : i + 2]) for i, variable in enumerate(variables)}


def find_entries(term: AffineTerm, axes: Axes, weights: Array, span: slice) -> CooEntries:
    """Return the nonzero `weights` of `term`, with rows over `axes` and its unknown's columns at `span`."""
    loop_axes = (*axes, *term.reduced_axes)
    columns = np.zeros(get_shape(loop_axes), np.intp)
    for axis, index in term.access.items():
        columns = columns * axis.size + to_index(evaluate_fixed(index, loop_axes), axis)
    nonzero = np.flatnonzero(weights)
    rows = nonzero // count_elements(term.reduced_axes)
    return rows, span.start + columns.ravel()[nonzero], weights.ravel()[nonzero]


def _assemble_matrix(form: AffineForm, axes: Axes, free: Sequence[Expr]) -> Any:
    slices = compute_slices(free)
    row_count, column_count = count_elements(axes), slices[free[-1]].stop
    entry_count = row_count * sum(count_elements(term.reduced_axes) for term in form.weights)
    is_dense = row_count * column_count <= max(MAX_DENSE_ELEMENTS, entry_count / MIN_DENSE_FRACTION)
    if is_dense:
        matrix: Any = np.zeros((row_count, column_count))
    else:
        from scipy.sparse import csr_array

        matrix = csr_array((row_count, column_count))
    for term, weight in form.weights.items():
        weights = evaluate_fixed(weight, (*axes, *term.reduced_axes)).reshape(row_count, -1)
        if is_dense and _is_full_contraction(term):
            matrix[:, slices[term.unknown]] += weights
            continue
        rows, columns, entries = find_entries(term, axes, weights, slices[term.unknown])
        if is_dense:
            np.add.at(matrix, (rows, columns), entries)
        else:
            matrix += csr_array((entries, (rows, columns)), matrix.shape)
    return matrix


def _build_operator(residual: Expr, axes: Axes, free: Sequence[Expr], materialise: bool) -> Any:
    """Build the linear part of `residual` by differentiating its adjoint, so no offset must cancel."""
    dual, column_count = make_input("dual", axes), sum(count_elements(unknown.axes) for unknown in free)
    adjoint = build_gradient(dual * residual, free)
    forward = ops.add_all(build_gradient(a * x, [dual])[0] for a, x in zip(adjoint, free, strict=True))

    def apply_forward(points: Array) -> Array:
        return _evaluate_flat([forward], [dual], unpack_values(points, free), len(points))

    def apply_adjoint(residuals: Array) -> Array:
        values = unpack_values(residuals.reshape(1, -1), [dual])
        return _evaluate_flat(adjoint, free, values, 1)[0]

    if materialise:
        batch_count = min(column_count, 1 + column_count * count_elements(axes) // MAX_DENSE_ELEMENTS)
        batches = np.array_split(np.eye(column_count), batch_count)
        return np.concatenate([apply_forward(batch) for batch in batches]).T
    from scipy.sparse.linalg import LinearOperator

    shape = count_elements(axes), column_count
    return LinearOperator(shape, lambda x: apply_forward(x.reshape(1, -1))[0], apply_adjoint, dtype=float)


def _evaluate_flat(
    roots: Sequence[Expr], layout: Sequence[Expr], values: dict[Expr, Array], count: int
) -> Array:
    """Evaluate `roots` at `count` points, and concatenate them with the axes of `layout`."""
    results = zip(evaluate(roots, values), roots, layout, strict=True)
    blocks = {x: broadcast_axes(array, root.axes, x.axes) for array, root, x in results}
    return pack_values(layout, blocks, count)
