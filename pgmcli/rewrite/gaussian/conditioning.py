"""Integrates one normal unknown out of the residual terms of each element.

Each residual term conditions the unknown and is replaced by its marginal (edge reversal: Lai et al. 2023).
Nothing is divided by a variance, so a scale may tend to 0.

Rows that read the same element are first reduced to one term, by a step of weighted Gram-Schmidt per group.
If the weights are constant up to a common scale, this is precomputed, and gives centred, numerically stable
sufficient statistics.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from pgmcli.expr.analysis.affine import AffineForm, AffineTerm, find_affine_form
from pgmcli.expr.analysis.dependence import scatter_term
from pgmcli.expr.autodiff import split_factors
from pgmcli.expr.evaluate import evaluate_fixed
from pgmcli.expr.graph import Axes, Expr, count_elements, find_inputs, get_shape, iota, make_data, to_expr
from pgmcli.expr.ops import arithmetic as ops
from pgmcli.expr.ops.indexing import take
from pgmcli.rewrite.gaussian.residuals import ResidualTerm
from pgmcli.rewrite.step import NotApplicable

MAX_TRACKED_VARIABLES = 40  # other variables whose weights are reduced too


@dataclass(frozen=True, eq=False)
class AffineResidual:
    """A normalised residual term whose residual is stored as the affine `form`."""

    form: AffineForm
    variance: Expr
    source: ResidualTerm | None = None  # supplies the axes and censoring limits

    @property
    def is_censored(self) -> bool:
        return self.source is not None and self.source.is_censored

    def to_residual_term(self) -> ResidualTerm:
        assert self.source
        return replace(self.source, residual=self.form.expr, variance=self.variance)


@dataclass(frozen=True)
class NormalConditional:
    """The unknown is normal with mean `mean`. A censored marginal adds `gain` times its true residual."""

    mean: AffineForm
    variance: Expr
    marginals: list[AffineResidual]
    log_jacobian: Expr
    gain: Expr | None = None


def condition_term(term: AffineTerm, residuals: Sequence[AffineResidual]) -> NormalConditional:
    """Integrate `term` out of `residuals`. Residuals that do not contain it pass through unchanged."""
    residuals = sorted(residuals, key=lambda residual: residual.is_censored)
    dependents = [residual for residual in residuals if term in residual.form.weights]
    candidates = (residual for residual in dependents if not residual.is_censored)
    pivot_residual = next((x for x in candidates if _is_nonzero_constant(x.form.weights[term])), None)
    if pivot_residual is None:
        raise NotApplicable("some of its elements have neither a proper prior nor data")
    if sum(residual.is_censored for residual in dependents) > 1:
        raise NotApplicable("more than one censored node depends on it")
    pivot = pivot_residual.form.weights[term]
    mean = pivot_residual.form.drop_term(term).scale_by(-1 / pivot)
    variance = pivot_residual.variance / ops.square(pivot)
    updated_residuals, gain = {}, to_expr(0)
    for residual in dependents:
        if residual is not pivot_residual:
            weight = residual.form.weights[term]
            marginal_variance = residual.variance + ops.square(weight) * variance
            marginal = residual.form.drop_term(term).add_form(mean.scale_by(weight))
            updated_residuals[residual] = replace(residual, form=marginal, variance=marginal_variance)
            gain = -(weight * variance / marginal_variance)
            variance *= residual.variance / marginal_variance
            mean = mean if residual.is_censored else mean.add_form(marginal.scale_by(gain))
    # Priors stay before data, which keeps their weights at 1 for the next unknown.
    marginals = [updated_residuals.get(x, x) for x in residuals if x is not pivot_residual]
    censored_gain = gain if dependents[-1].is_censored else None
    return NormalConditional(mean, variance, marginals, -ops.log(abs(pivot)), censored_gain)


def _is_nonzero_constant(weight: Expr) -> bool:
    return weight.is_fixed and bool(np.all(np.abs(evaluate_fixed(weight)) > 0))


def reduce_by_group(residual: ResidualTerm, term: AffineTerm) -> tuple[ResidualTerm, ResidualTerm]:
    """Split the unnormalised `residual` into a per-group term and a remainder without `term`."""
    unknown, access = term.unknown, term.access
    form = _find_maximal_affine_form(residual.residual, unknown)
    (term,) = form.get_terms(unknown)
    pivot = form.weights[term]
    shared_variance, row_variance = split_factors(residual.variance, residual.axes)
    precision = scatter_term(ops.square(pivot) / row_variance, residual.axes, access)
    has_data = scatter_term(ops.not_equal(pivot, 0), residual.axes, access) > 0
    has_data = to_expr(1) if has_data.is_fixed and evaluate_fixed(has_data).all() else has_data

    def regress_column(column: Expr) -> Expr:
        cross_product = scatter_term(pivot * column / row_variance, residual.axes, access)
        return ops.where(has_data, cross_product / precision, 0)

    offset, group_weights, remainder_weights = form.offset, {AffineTerm.from_unknown(unknown): has_data}, {}
    for other_term, weight in form.drop_term(term).weights.items():
        if (group_term := _reindex_by_group(other_term, term, residual.axes)) is None:
            offset += AffineForm({other_term: weight}, to_expr(0)).expr
        else:
            group_weights[group_term] = slope = regress_column(weight)
            remainder_weights[other_term] = weight - pivot * take(slope, access)
    group_offset = regress_column(offset)
    remainder = AffineForm(remainder_weights, offset - pivot * take(group_offset, access))
    group_residual = AffineForm(group_weights, group_offset).expr
    group_variance = shared_variance * ops.where(has_data, 1 / precision, 1)
    per_group_term = ResidualTerm(group_residual, group_variance, unknown.axes, is_normalised=False)
    return per_group_term, ResidualTerm(remainder.expr, residual.variance, residual.axes, is_normalised=False)


def _find_maximal_affine_form(residual: Expr, unknown: Expr) -> AffineForm:
    candidates = [x for x in find_inputs(residual) if x is not unknown][:MAX_TRACKED_VARIABLES]
    if form := find_affine_form(residual, {unknown, *candidates}):
        return form
    tracked_variables = [unknown]
    form = find_affine_form(residual, tracked_variables)
    for candidate in candidates:
        if extended_form := find_affine_form(residual, [*tracked_variables, candidate]):
            tracked_variables.append(candidate)
            form = extended_form
    assert form
    return form


def _reindex_by_group(other_term: AffineTerm, term: AffineTerm, row_axes: Axes) -> AffineTerm | None:
    """Reindex `other_term` by the groups of `term`; return None if its index varies within a group."""
    if other_term.reduced_axes:
        return None
    axes = term.unknown.axes
    row_indices = tuple(evaluate_fixed(index, row_axes).astype(np.intp).ravel() for index in term.indices)
    group_indices = np.ravel_multi_index(row_indices, get_shape(axes), mode="clip")
    indices = []
    for axis, index in zip(other_term.unknown.axes, other_term.indices, strict=True):
        index_by_row, index_by_group = evaluate_fixed(index, row_axes).ravel(), np.zeros(count_elements(axes))
        index_by_group[group_indices] = index_by_row
        if not np.array_equal(index_by_group[group_indices], index_by_row):
            return None
        is_identity = axis in axes and np.array_equal(index_by_row, row_indices[axes.index(axis)])
        indices.append(iota(axis) if is_identity else make_data(index_by_group, axes))
    return AffineTerm(other_term.unknown, tuple(indices))
