"""Integrates out a latent with a dense normal prior, such as a Gaussian process."""

from dataclasses import dataclass
from functools import partial

from pgmcli.distributions import MvNormal
from pgmcli.expr.analysis.affine import AffineTerm, find_affine_form
from pgmcli.expr.graph import Expr, drop_axes, find_inputs, iota, make_input
from pgmcli.expr.linalg import structure
from pgmcli.expr.linalg.decompositions import compute_matrix_root, gaussian_log_density, solve_system
from pgmcli.expr.ops import arithmetic as ops
from pgmcli.expr.ops.indexing import rename_axis
from pgmcli.rewrite.factor_graph import Factor, FactorGraph
from pgmcli.rewrite.gaussian.conditioning import condition_term
from pgmcli.rewrite.gaussian.independent import extract_local_residuals
from pgmcli.rewrite.gaussian.residuals import GaussianSplit, is_unrollable, list_conditions
from pgmcli.rewrite.step import EliminationStep, NotApplicable, ReparameterisedStep, draw_normal


@dataclass(frozen=True)
class VectorResidual:
    """A zero-mean normal residual. `covariance` is a matrix if `is_dense`, else its diagonal."""

    residual: Expr
    covariance: Expr
    is_dense: bool


def integrate_dense(graph: FactorGraph, latent: Expr) -> EliminationStep | None:
    node = graph.latents[latent]
    dist = node.dist
    if node.is_observed or not isinstance(dist, MvNormal) or is_unrollable(dist.event_axes):
        return None
    prior_factor = graph.get_prior_factor(latent)
    if dist.cov is None:
        raise NotApplicable("it is parameterised by `precision`, not `cov`")
    if prior_factor is None or node.chain_axis:
        raise NotApplicable("it is part of a chain, or its mean was integrated out")
    row, column, split = dist.axis, dist.column_axis, GaussianSplit()
    split.other_factors += prior_factor.build_constraints(list_conditions(dist))
    child = _merge_children(graph, latent, split)
    form, identity_term = find_affine_form(child.residual, [latent]), AffineTerm.from_unknown(latent)
    if form is None or list(form.weights) != [identity_term] or latent in find_inputs(child.covariance):
        raise NotApplicable("it does not enter its correlated child linearly and elementwise")
    weight = form.weights[identity_term]
    signal_covariance = dist.cov * weight * rename_axis(weight, row, column)
    diagonal_mask = ops.equal(iota(row), iota(column))
    noise_covariance = child.covariance if child.is_dense else ops.where(diagonal_mask, child.covariance, 0)
    covariance = signal_covariance + noise_covariance
    marginal = VectorResidual(form.offset + weight * dist.mu, covariance, is_dense=True)
    log_marginal = gaussian_log_density(covariance, marginal.residual, row, column)
    marginal_factor = Factor(log_marginal, prior_factor.axes, gaussian_form=marginal)
    graph.eliminate_variables([latent], *split.to_factors([latent]), marginal_factor)

    matvec = partial(structure.matvec, row=row, column=column)
    # Matheron's rule: correct a prior draw by the residual of its simulated data (Wilson et al. 2020).
    prior_noise, data_noise = make_input("noise", latent.axes), make_input("noise", latent.axes)
    prior_draw = dist.mu + matvec(compute_matrix_root(dist.cov, row, column), prior_noise)
    if child.is_dense:
        error_draw = matvec(compute_matrix_root(child.covariance, row, column), data_noise)
    else:
        error_draw = ops.sqrt(child.covariance) * data_noise
    residual_draw = form.offset + weight * prior_draw + error_draw
    value = prior_draw - matvec(dist.cov, weight * solve_system(covariance, residual_draw, row, column))
    samplers = dict.fromkeys((prior_noise, data_noise), draw_normal)
    return ReparameterisedStep((latent,), "normal with a dense covariance, integrated out", [value], samplers)


def _merge_children(graph: FactorGraph, latent: Expr, split: GaussianSplit) -> VectorResidual:
    """Combine the child factors into one residual per element of `latent`."""
    prior, factors = graph.latents[latent].dist, graph.get_child_factors(latent)
    if len(factors) == 1 and set(factors[0].axes) == set(drop_axes(latent.axes, prior.event_axes)):
        (factor,) = factors
        dist = factor.node.dist if factor.node else None
        if isinstance(factor.gaussian_form, VectorResidual):
            return factor.gaussian_form
        is_aligned = dist and dist.event_axes == prior.event_axes and factor.included_mask.literal == 1
        if is_aligned and isinstance(dist, MvNormal) and dist.cov is not None:
            split.other_factors += factor.build_constraints(list_conditions(dist))
            return VectorResidual(factor.value - dist.mu, dist.cov, is_dense=True)
    for factor in factors:
        split.add_factor(factor)
    split.require_uncoupled(graph, split.terms)
    if any(residual_term.is_censored for residual_term in split.terms):
        raise NotApplicable("its children are censored")
    local_residuals = extract_local_residuals(graph, split, latent)
    if len(local_residuals) == 1:
        return VectorResidual(local_residuals[0].form.expr, local_residuals[0].variance, is_dense=False)
    conditional = condition_term(AffineTerm.from_unknown(latent), local_residuals)
    split.terms += (marginal.to_residual_term() for marginal in conditional.marginals)
    split.other_factors.append(Factor(conditional.log_jacobian, latent.axes))
    return VectorResidual(latent - conditional.mean.expr, conditional.variance, is_dense=False)
