"""Reduces normal rows that are linear in a few quantities to the R factor of a QR factorisation."""

import numpy as np

from pgmcli.expr.analysis.affine import find_affine_form
from pgmcli.expr.analysis.dependence import scatter_term
from pgmcli.expr.autodiff import split_factors
from pgmcli.expr.evaluate import evaluate_fixed
from pgmcli.expr.graph import Array, Axis, Expr, count_elements, make_data, toposort
from pgmcli.expr.ops.arithmetic import add_all, sqrt, where
from pgmcli.expr.ops.indexing import reduce_sum
from pgmcli.rewrite.factor_graph import Factor
from pgmcli.rewrite.gaussian.residuals import GaussianSplit, ResidualTerm
from pgmcli.rewrite.step import NotApplicable

MIN_ROWS = 64
MAX_DESIGN_ELEMENTS = 50_000_000


def summarise_factor(factor: Factor) -> list[Factor] | None:
    """Return factors equivalent to `factor` whose cost is independent of the row count, or None."""
    split = GaussianSplit()
    try:
        split.add_factor(factor)
    except NotApplicable:
        return None
    if count_elements(factor.axes) < MIN_ROWS or len(split.terms) != 1 or split.indicators:
        return None
    (residual_term,) = split.terms
    residual, row_axes = residual_term.residual, residual_term.axes
    shared_variance, row_variance = split_factors(residual_term.variance, row_axes)
    row_nodes = toposort([residual], lambda x: x.is_variable and not set(row_axes).isdisjoint(x.axes))
    atoms = {node for node in row_nodes if node.is_variable and set(row_axes).isdisjoint(node.axes)}
    has_row_input = any(node.is_variable and not node.args for node in set(row_nodes) - atoms)
    if residual_term.is_censored or not row_variance.is_fixed or has_row_input:
        return None
    form = find_affine_form(residual, atoms)
    if form is None or not form.weights or not all(x.is_fixed for x in (form.offset, *form.weights.values())):
        return None
    column_count = 1 + sum(count_elements(term.unknown.axes) for term in form.weights)
    cost = count_elements(row_axes) * sum(count_elements(term.reduced_axes) for term in form.weights)
    if 2 * column_count**2 > cost or count_elements(row_axes) * column_count > MAX_DESIGN_ELEMENTS:
        return None
    blocks = []
    for term, weight in form.weights.items():
        block_expr = scatter_term(weight, term.reduced_axes, term.access)
        block_axes = (*row_axes, *term.unknown.axes)
        blocks.append(evaluate_fixed(block_expr, block_axes).reshape(count_elements(row_axes), -1))
    design = np.column_stack([*blocks, evaluate_fixed(form.offset, row_axes).ravel()])
    design /= evaluate_fixed(sqrt(row_variance), row_axes).reshape(-1, 1)
    if not np.isfinite(design).all():
        return None
    r_factor = np.linalg.qr(design, mode="r")
    axis = Axis("statistic", len(r_factor))
    *columns, offset = np.split(r_factor, np.cumsum([block.shape[1] for block in blocks]), axis=1)
    terms = [_multiply_block(x, axis, term.unknown) for x, term in zip(columns, form.weights, strict=True)]
    split.strip_normaliser(residual_term)
    statistic = add_all([make_data(offset, [axis]), *terms])
    split.terms = [ResidualTerm(statistic, shared_variance, (axis,), is_normalised=False)]
    return split.to_factors([])


def _multiply_block(block: Array, axis: Axis, unknown: Expr) -> Expr:
    """Multiply `block` by `unknown`, masking the elements that no row uses, which may be NaN."""
    used_mask = block.any(axis=0)
    matrix = make_data(block, (axis, *unknown.axes))
    vector = unknown if used_mask.all() else where(make_data(used_mask, unknown.axes), unknown, 0)
    return reduce_sum(matrix * vector, unknown.axes)
