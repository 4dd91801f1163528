"""Integrates out normal latents that every row may depend on, such as regression coefficients."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pgmcli import limits
from pgmcli.expr.analysis.affine import find_affine_form, split_terms
from pgmcli.expr.analysis.dependence import scatter_term
from pgmcli.expr.autodiff import split_factors
from pgmcli.expr.evaluate import evaluate_fixed
from pgmcli.expr.graph import Axes, Axis, Expr, count_elements, make_data, make_input, substitute, to_expr
from pgmcli.expr.linalg.decompositions import cholesky, invert_matrix, log_determinant, solve_system
from pgmcli.expr.linalg.structure import diagonal, matvec
from pgmcli.expr.ops import arithmetic as ops
from pgmcli.expr.ops.indexing import reduce_max, reduce_sum, rename_axis, take
from pgmcli.rewrite.factor_graph import Factor, FactorGraph, depends_on
from pgmcli.rewrite.gaussian.independent import GaussianStep
from pgmcli.rewrite.gaussian.residuals import GaussianSplit, ResidualTerm
from pgmcli.rewrite.step import EliminationStep, NotApplicable, draw_normal

MAX_COEFFICIENTS = 5000


def integrate_coefficients(graph: FactorGraph, latents: Sequence[Expr]) -> EliminationStep:
    """Integrate out `latents` exactly: the joint density over the conditional's, both at its mean."""
    sizes = [count_elements(latent.axes) for latent in latents]
    if (size := sum(sizes)) > MAX_COEFFICIENTS:
        raise NotApplicable(f"its {size:,} coupled elements exceed the limit of {MAX_COEFFICIENTS:,}")
    row, column = Axis("coefficient", size), Axis("coefficient", size)
    joint_vector = make_input("coefficients", [row])
    slices = {}
    for latent, indices in zip(latents, np.split(np.arange(size), np.cumsum(sizes)[:-1]), strict=True):
        slices[latent] = take(joint_vector, {row: make_data(indices, latent.axes)})
    split = GaussianSplit()
    for factor in graph.get_adjacent_factors(*latents):
        if factor.node or factor.gaussian_form:
            split.add_factor(factor)
        else:
            _add_quadratic_terms(split, factor, latents)
    if split.indicators or any(residual_term.is_censored for residual_term in split.terms):
        raise NotApplicable("its children are censored, or mixtures")
    precision, information = to_expr(0), to_expr(0)
    for residual_term in split.terms:
        form = find_affine_form(substitute([residual_term.residual], slices)[0], [joint_vector])
        if form is None or depends_on(latents, residual_term.variance):
            raise NotApplicable("it does not enter its children linearly")
        axes, row_count = residual_term.axes, count_elements(residual_term.axes)
        if row_count * size > limits.MAX_ELEMENTS:
            matrix = f"its {row_count:,} by {size:,} design matrix"
            raise NotApplicable(f"{matrix} exceeds the limit of {limits.MAX_ELEMENTS:,} elements")
        weights = form.weights.items()
        design = ops.add_all(scatter_term(weight, term.reduced_axes, term.access) for term, weight in weights)
        shared_variance, row_variance = split_factors(residual_term.variance, axes)
        precision += _compute_gram_matrix(design, 1 / row_variance, axes, row, column) / shared_variance
        information -= reduce_sum(design * form.offset / row_variance, residual_term.axes) / shared_variance
    mean = solve_system(precision, information, row, column)

    def split_vector(vector: Expr) -> list[Expr]:
        return substitute(list(slices.values()), {joint_vector: vector})

    means = dict(zip(latents, split_vector(mean), strict=True))
    split.terms = [replace(term, residual=substitute([term.residual], means)[0]) for term in split.terms]
    log_volume = 0.5 * (row.size * math.log(math.tau) - log_determinant(precision, row, column))
    factors = [Factor(factor.log_density, factor.axes) for factor in split.to_factors(latents)]
    graph.eliminate_variables(latents, *factors, Factor(log_volume, ()))
    noise = make_input("noise", [row])
    correlated_noise = matvec(cholesky(precision, row, column), noise, row, column)
    values = split_vector(mean + solve_system(precision, correlated_noise, row, column))
    step = GaussianStep(tuple(latents), "normal, integrated out together", values, {noise: draw_normal})
    variance = diagonal(invert_matrix(precision, row, column), row, column)
    variances = dict(zip(latents, split_vector(variance), strict=True))
    step.element_moments = {latent: (means[latent], variances[latent]) for latent in latents}
    step.max_variance_inflation = reduce_max(variance * diagonal(precision, row, column), [row])
    return step


def _add_quadratic_terms(split: GaussianSplit, factor: Factor, latents: Sequence[Expr]) -> None:
    """Add `factor`, such as a roughness penalty, to `split` if each term is a negated square."""
    for term, weight in split_terms(factor.log_density).items():
        term, scale = _extract_scale(term, latents)
        for subterm, inner_weight in split_terms(term).items():
            if not depends_on(latents, subterm):
                split.other_factors.append(Factor(weight * inner_weight * scale * subterm, factor.axes))
            elif subterm.op is ops.square:
                variance = -0.5 / (weight * inner_weight * scale)
                split.terms.append(ResidualTerm(subterm.args[0], variance, factor.axes, is_normalised=False))
            else:
                raise NotApplicable(f"{factor.display_name} is not quadratic in it")


def _extract_scale(term: Expr, latents: Sequence[Expr]) -> tuple[Expr, Expr]:
    scale = to_expr(1)
    while term.op in (ops.multiply, ops.divide):
        a, b = term.args
        if not depends_on(latents, b):
            term, scale = a, term.op(scale, b)
        elif term.op is ops.multiply and not depends_on(latents, a):
            term, scale = b, scale * a
        else:
            break
    return term, scale


def _compute_gram_matrix(design: Expr, weights: Expr, axes: Axes, row: Axis, column: Axis) -> Expr:
    if not (design.is_fixed and weights.is_fixed):
        return reduce_sum(design * weights * rename_axis(design, row, column), axes)
    matrix = evaluate_fixed(design, (*axes, row)).reshape(-1, row.size)
    return make_data(matrix.T @ (matrix * evaluate_fixed(weights, axes).reshape(-1, 1)), [row, column])
