"""Marginalises a per-row weight in which the row's density is linear, by substituting its mean."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from pgmcli.distributions import Categorical, Dirichlet, Mixture
from pgmcli.distributions.bounded import Beta, Uniform
from pgmcli.distributions.discrete import Bernoulli
from pgmcli.distributions.vector import draw_categories
from pgmcli.expr.analysis.affine import compute_affine_moments, find_affine_form
from pgmcli.expr.analysis.dependence import find_access
from pgmcli.expr.graph import Axis, Expr, drop_axes, find_inputs, iota, make_input, substitute, to_expr
from pgmcli.expr.ops import arithmetic as ops
from pgmcli.expr.ops.indexing import reduce_sum, rename_axis, stack, take
from pgmcli.rewrite.factor_graph import Factor, FactorGraph
from pgmcli.rewrite.step import EliminationStep, JointDraws


@dataclass
class LinearWeightStep(EliminationStep):
    """The conditional is `prior` with one more count, at a vertex drawn from `probabilities`."""

    prior: Dirichlet
    probabilities: Expr
    weights: Expr  # a simplex variable
    value: Expr  # the latent as a function of `weights`

    def get_dependencies(self) -> Sequence[Expr]:
        return [self.probabilities, self.prior.alpha, self.value]

    def draw_variables(self, draws: JointDraws) -> None:
        (latent,), axis = self.variables, self.prior.axis
        vertex = make_input("corner", drop_axes(self.weights.axes, [axis]))
        local_draws = replace(draws, values=dict(draws.values))
        (probabilities,) = draws.evaluate_exprs([self.probabilities], (*vertex.axes, axis))
        local_draws.values[vertex] = draw_categories(probabilities, draws.rng)
        dist = Dirichlet(axis, self.prior.alpha + ops.equal(vertex, iota(axis)))
        local_draws.values[self.weights] = dist.draw_samples(local_draws.make_draw_context(self.weights.axes))
        draws.values[latent] = np.array(local_draws.evaluate_exprs([self.value], latent.axes)[0])

    def compute_moments(self, expr: Expr) -> tuple[Expr, Expr] | None:
        alpha, concentration = self.prior.alpha, reduce_sum(self.prior.alpha, self.prior.event_axes)
        mean = (alpha + self.probabilities) / (concentration + 1)
        numerator = (alpha + 1) * (alpha + 2 * self.probabilities)
        variance = numerator / ((concentration + 1) * (concentration + 2)) - ops.square(mean)
        (weight_expr,) = substitute([expr], {self.variables[0]: self.value})
        return compute_affine_moments(weight_expr, self.weights, mean, variance)


def marginalise_weight(graph: FactorGraph, latent: Expr) -> EliminationStep | None:
    node, prior_factor = graph.latents[latent], graph.get_prior_factor(latent)
    dist, children = node.dist, graph.get_child_factors(latent)
    if prior_factor is None or node.is_observed or node.ordered_axis or node.chain_axis or len(children) != 1:
        return None
    (child,) = children
    if not isinstance(dist, Beta | Uniform | Dirichlet) or not _is_linear(child, latent, prior_factor):
        return None
    if isinstance(dist, Dirichlet):
        prior, weights = dist, make_input("shares", latent.axes)
        value = weights
    else:
        axis, (low, high) = Axis("end", 2, static=True), dist.get_bounds()
        prior = Dirichlet(axis, stack([dist.b, dist.a], axis) if isinstance(dist, Beta) else to_expr(1))
        weights = make_input("shares", (*latent.axes, axis))
        value = low + (high - low) * take(weights, {axis: 1})
    vertex_axis = Axis("corner", prior.axis.size, prior.axis.static)
    log_density, is_valid = substitute([child.log_density, child.owner.dist.is_valid()], {latent: value})
    mean, conjuncts = prior.get_centre(), ops.split_conjuncts(is_valid)
    constraint = ops.and_all(conjunct for conjunct in conjuncts if weights in find_inputs(conjunct))
    vertices = ops.equal(iota(prior.axis), iota(vertex_axis))
    logp_at_vertex, is_valid_at_vertex = substitute([log_density, constraint], {weights: vertices})
    if graph.ranges.fold_condition(is_valid_at_vertex).literal != 1:
        return None
    (logp_at_mean,) = substitute([log_density], {weights: mean})
    probabilities = mean * rename_axis(ops.exp(logp_at_vertex - logp_at_mean), vertex_axis, prior.axis)
    prior_constraints = prior_factor.build_constraints(ops.split_conjuncts(dist.is_valid()))
    graph.eliminate_variables([latent], Factor(logp_at_mean, child.axes), *prior_constraints)
    description = "enters its child linearly, so it is replaced by its mean"
    return LinearWeightStep((latent,), description, prior, probabilities, weights, value)


def _is_linear(child: Factor, latent: Expr, prior_factor: Factor) -> bool:
    dist = child.node.dist if child.node and not child.node.ordered_axis else None
    if isinstance(dist, Mixture):
        linear_args = list(dist.weights)
        other_args = [argument for component in dist.components for argument in component.get_arguments()]
    elif isinstance(dist, Bernoulli | Categorical) and dist.p is not None:
        linear_args, other_args = [dist.p], []
    else:
        return False
    access = find_access(child.log_density, [latent], prior_factor.axes)
    if set(child.axes) != set(prior_factor.axes) or access != {axis: iota(axis) for axis in child.axes}:
        return False
    return latent not in find_inputs(*other_args) and all(find_affine_form(x, [latent]) for x in linear_args)
