"""Integrates out a normal latent whose factors are all normal and linear in it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from pgmcli.distributions import MvNormal, Truncated
from pgmcli.distributions.combinators import Switch
from pgmcli.distributions.real import Flat, Normal
from pgmcli.expr.analysis.affine import AffineForm, AffineTerm, compute_affine_moments, find_affine_form
from pgmcli.expr.graph import Axes, Expr, drop_axes, find_inputs, iota, make_input, substitute, to_expr
from pgmcli.expr.ops import arithmetic as ops
from pgmcli.expr.ops.indexing import select_item
from pgmcli.model import Node
from pgmcli.rewrite.factor_graph import Factor, FactorGraph, depends_on
from pgmcli.rewrite.gaussian import conditioning
from pgmcli.rewrite.gaussian.conditioning import AffineResidual, NormalConditional
from pgmcli.rewrite.gaussian.kalman import filter_chain
from pgmcli.rewrite.gaussian.residuals import (
    GaussianSplit,
    ResidualTerm,
    is_normal_mixture,
    is_unrollable,
    iterate_indices,
)
from pgmcli.rewrite.lags import find_scan_order
from pgmcli.rewrite.step import EliminationStep, NoiseSampler, NotApplicable, ReparameterisedStep, draw_normal


@dataclass
class GaussianStep(ReparameterisedStep):
    element_moments: Mapping[Expr, tuple[Expr, Expr]] = field(default_factory=dict)  # means and variances
    max_variance_inflation: Expr | None = None  # the largest variance inflation factor of an element

    def compute_moments(self, expr: Expr) -> tuple[Expr, Expr] | None:
        used_variables = [latent for latent in find_inputs(expr) if latent in self.variables]
        if len(used_variables) != 1 or used_variables[0] not in self.element_moments:
            return None
        return compute_affine_moments(expr, used_variables[0], *self.element_moments[used_variables[0]])


def is_normal(node: Node) -> bool:
    dist = node.dist
    is_short_vector = isinstance(dist, MvNormal) and is_unrollable(dist.event_axes)
    return isinstance(dist, Normal | Flat) or is_short_vector or is_normal_mixture(dist)


def integrate_normal(graph: FactorGraph, latent: Expr) -> EliminationStep | None:
    node = graph.latents[latent]
    if isinstance(node.dist, Switch) and not node.is_observed:
        raise NotApplicable("its `first` distribution is not normal; use a wide normal for the Kalman filter")
    if node.is_observed or not (is_normal(node) or isinstance(getattr(node.dist, "base", None), Normal)):
        return None
    if isinstance(node.dist, Truncated) or node.ordered_axis:
        raise NotApplicable("it is truncated or ordered, so not normal")
    unrolled_axes = tuple(axis for axis in latent.axes[1:] if is_unrollable((axis,)))
    if not node.dist.event_axes:
        try:
            return _integrate_block(graph, latent, ())
        except NotApplicable:
            if not unrolled_axes or not is_unrollable(unrolled_axes):
                raise
    return _integrate_block(graph, latent, unrolled_axes or node.dist.event_axes)


def _integrate_block(graph: FactorGraph, latent: Expr, unrolled_axes: Axes) -> EliminationStep:
    """Integrate out the block of `latent`, with one unknown per element of `unrolled_axes`."""
    block = _find_chain_block(graph, latent)
    split = GaussianSplit()
    for factor in graph.get_adjacent_factors(*block):
        split.add_factor(factor)
    unknowns: list[Expr] = []
    stacked_values = {}
    for member in block:
        axes = drop_axes(member.axes, unrolled_axes)
        components = [make_input("part", axes) for _ in iterate_indices(unrolled_axes)]
        stacked_values[member] = select_item(_build_flat_index(unrolled_axes), components)
        unknowns += components
    stacked_terms, split.terms = split.terms, []
    for term in stacked_terms:
        (residual,) = substitute([term.residual], stacked_values)
        split.terms += _unroll_extra_axes(replace(term, residual=residual), unknowns[0].axes)
    if depends_on(block, *(residual_term.variance for residual_term in split.terms)):
        raise NotApplicable("the scale of a normal factor depends on it")
    values: dict[Expr, Expr] = {}
    noise_samplers: dict[Expr, NoiseSampler] = {}
    last_conditional: NormalConditional | None = None
    forms = [_require_affine_form(residual_term, unknowns) for residual_term in split.terms]
    if scan_order := find_scan_order(term.access for form in forms for term in form.weights):
        split.require_uncoupled(graph, split.terms)
        values, noise_samplers = filter_chain(split, forms, scan_order, unknowns)
        method = "by a Kalman filter"
    else:
        method = "elementwise"
        for unknown in unknowns:
            last_conditional = _eliminate_unknown(graph, split, unknown)
            values[unknown] = _build_draw(last_conditional, unknown, noise_samplers)
        for unknown in reversed(unknowns):
            (values[unknown],) = substitute([values[unknown]], values)
    factors = split.to_factors(block)
    for node in split.indicators:
        graph.add_indicator(node, 1 + int(node.dist.get_bounds()[1].literal or 0))
    graph.eliminate_variables(block, *factors)
    sampled_values = substitute([stacked_values[member] for member in block], values)
    step = GaussianStep(tuple(block), f"normal, integrated out {method}", sampled_values, noise_samplers)
    if last_conditional and len(unknowns) == 1 and last_conditional.gain is None:
        step.element_moments = {latent: (last_conditional.mean.expr, last_conditional.variance)}
    return step


def _build_flat_index(axes: Axes) -> Expr:
    flat_index = to_expr(0)
    for axis in axes:
        flat_index = flat_index * axis.size + iota(axis)
    return flat_index


def _unroll_extra_axes(residual_term: ResidualTerm, axes: Axes) -> list[ResidualTerm]:
    extra_axes = drop_axes(residual_term.axes, axes)
    if extra_axes and set(axes) <= set(residual_term.axes) and is_unrollable(extra_axes):
        return residual_term.unroll_axes(extra_axes)
    return [residual_term]


def _find_chain_block(graph: FactorGraph, latent: Expr) -> list[Expr]:
    """Return `latent` and, if it is a chain, the normal chains coupled to it, parents first."""
    block, worklist = {latent}, [latent] if graph.latents[latent].chain_axis else []
    while worklist:
        for factor in graph.get_adjacent_factors(worklist.pop()):
            for neighbour in factor.variables:
                node = graph.latents[neighbour]
                is_candidate = neighbour not in block and node.marginalise and not node.is_observed
                if is_candidate and neighbour.axes == latent.axes and node.chain_axis and is_normal(node):
                    block.add(neighbour)
                    worklist.append(neighbour)
    return [member for member in graph.latents if member in block]


def _require_affine_form(residual_term: ResidualTerm, unknowns: Sequence[Expr]) -> AffineForm:
    form = find_affine_form(residual_term.residual, unknowns)
    if form is None:
        raise NotApplicable("it does not enter its children linearly, one element at a time")
    if any(term.reduced_axes for term in form.weights):
        raise NotApplicable("its elements are coupled by a sum")
    return form


def _eliminate_unknown(graph: FactorGraph, split: GaussianSplit, unknown: Expr) -> NormalConditional:
    residuals = extract_local_residuals(graph, split, unknown)
    conditional = conditioning.condition_term(AffineTerm.from_unknown(unknown), residuals)
    split.other_factors.append(Factor(conditional.log_jacobian, unknown.axes))
    split.terms[:0] = map(AffineResidual.to_residual_term, conditional.marginals)
    return conditional


def extract_local_residuals(graph: FactorGraph, split: GaussianSplit, unknown: Expr) -> list[AffineResidual]:
    """Remove the terms that contain `unknown` from `split`, and return them reduced to its axes."""
    identity_term, local_residuals, remaining_terms = AffineTerm.from_unknown(unknown), [], []
    for residual_term in split.terms:
        form = _require_affine_form(residual_term, [unknown])
        terms = list(form.weights)
        if unknown in find_inputs(residual_term.variance):
            raise NotApplicable("the scale of a normal factor depends on it")
        if len(terms) > 1:
            raise NotApplicable("one factor depends on several of its elements")
        if not terms:  # its weights may have cancelled
            remaining_terms.append(replace(residual_term, residual=form.offset))
            continue
        if terms != [identity_term] or set(residual_term.axes) != set(unknown.axes):
            if residual_term.is_censored:
                raise NotApplicable("censored rows share its elements")
            split.require_uncoupled(graph, [residual_term])
            residual_term = split.strip_normaliser(residual_term)
            residual_term, remainder = conditioning.reduce_by_group(residual_term, terms[0])
            remaining_terms.append(remainder)
        residual_term = split.add_normaliser(residual_term)
        form = _require_affine_form(residual_term, [unknown])
        local_residuals.append(AffineResidual(form, residual_term.variance, residual_term))
    split.terms = remaining_terms
    return local_residuals


def _build_draw(conditional: NormalConditional, unknown: Expr, samplers: dict[Expr, NoiseSampler]) -> Expr:
    noise = make_input("noise", unknown.axes)
    samplers[noise] = draw_normal
    value = conditional.mean.expr + ops.sqrt(conditional.variance) * noise
    if conditional.gain is None:
        return value
    residual_term = conditional.marginals[-1].to_residual_term()
    sigma, z_score = ops.sqrt(residual_term.variance), make_input("score", unknown.axes)
    z_limit = residual_term.residual / sigma
    censored_mask = residual_term.upper_limit_mask | residual_term.lower_limit_mask
    # A lower limit is negated, so that one upper truncation handles both cases.
    sign = ops.where(residual_term.lower_limit_mask, -1, 1)
    upper_limit = ops.where(censored_mask, sign * z_limit, math.inf)
    samplers[z_score] = Truncated(Normal(0, 1), to_expr(-math.inf), upper_limit).draw_samples
    return value + conditional.gain * ops.where(censored_mask, sign * sigma * z_score, residual_term.residual)
