"""Integrates out a smooth per-row or per-group latent numerically.

A few coarse grids locate each element's conditional, and the trapezium rule on a sinh-transformed grid around
it then converges exponentially (Trefethen and Weideman 2014). The plan records the rule for an error check.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from pgmcli.distributions import Univariate
from pgmcli.expr import graph as dag
from pgmcli.expr.analysis.dependence import find_access, scatter_term
from pgmcli.expr.graph import Axis, Expr, count_elements, substitute, to_expr
from pgmcli.expr.ops import arithmetic as ops
from pgmcli.expr.ops.indexing import Take, logsumexp, reduce_sum, stop_gradient
from pgmcli.expr.ops.transcendental import cosh, sinh
from pgmcli.model.quadrature_error import Approximation
from pgmcli.rewrite.factor_graph import Factor, FactorGraph
from pgmcli.rewrite.gaussian.residuals import ResidualTerm
from pgmcli.rewrite.reparameterise.centring import find_scale, match_location_scale
from pgmcli.rewrite.reparameterise.transforms import map_to_support
from pgmcli.rewrite.simplify.strength_reduction import reduce_strength
from pgmcli.rewrite.step import NotApplicable, ReparameterisedStep, draw_gumbel, draw_uniform, take_argmax

MIN_ELEMENTS = 200  # below this size a gradient-based sampler is as fast
MAX_REMAINING_DIMENSIONS = 20  # above this a gradient-based sampler is needed anyway
MAX_ROWS_PER_ELEMENT = 4  # more rows constrain an element so well that sampling is cheaper
GRID_RADIUS = 6  # before the sinh transform, which extends it to 20 widths
TOLERANCE = 0.05  # in the log density
ARITHMETIC_OPS = (ops.add, ops.subtract, ops.multiply, ops.divide, ops.negative)
MONOTONE_OPS = (*ARITHMETIC_OPS, ops.where, ops.exp, ops.log, ops.sqrt, ops.sigmoid, ops.softplus)
COUNT_FAMILIES = ("bernoulli", "binomial", "poisson", "negbinomial")
POSITIVE_FAMILIES = ("halfnormal", "lognormal", "exponential", "gamma", "weibull", "beta")
LIGHT_TAILED_FAMILIES = ("normal", "logistic", *POSITIVE_FAMILIES, *COUNT_FAMILIES)
PRIOR_GRID_DENSITY = 16  # for a grid over the prior, which detects mass outside the adapted grid


@dataclass
class QuadratureStep(ReparameterisedStep):
    grid: Axis
    nodes: Expr  # the latent's value at each grid node
    probabilities: Expr

    def compute_moments(self, expr: Expr) -> tuple[Expr, Expr] | None:
        if expr is not self.variables[0]:
            return None
        return _compute_grid_moments(self.probabilities, self.nodes, self.grid)


def _compute_grid_moments(probabilities: Expr, values: Expr, grid: Axis) -> tuple[Expr, Expr]:
    mean = reduce_sum(ops.mul_no_nan(probabilities, values), [grid])
    return mean, reduce_sum(ops.mul_no_nan(probabilities, ops.square(values - mean)), [grid])


def integrate_numerically(graph: FactorGraph, latent: Expr) -> QuadratureStep | None:
    node = graph.latents[latent]
    dist, factors = node.dist, graph.get_adjacent_factors(latent)
    if not isinstance(dist, Univariate) or dist.is_discrete or not dist.is_proper or not node.marginalise:
        return None
    if node.is_observed or node.ordered_axis or node.size < MIN_ELEMENTS:
        return None
    remaining_size = sum(count_elements(x.axes) for x in graph.latents if x is not latent)
    if remaining_size > MAX_REMAINING_DIMENSIONS:
        return None
    accesses = [find_access(factor.log_density, [latent], latent.axes) for factor in factors]
    max_row_count = MAX_ROWS_PER_ELEMENT * node.size
    if None in accesses or any(count_elements(factor.axes) > max_row_count for factor in factors):
        return None
    if graph.get_prior_factor(latent) is None or not all(is_unimodal(factor, latent) for factor in factors):
        raise NotApplicable("its density may be non-smooth or multimodal, which makes quadrature unreliable")
    log_densities = reduce_strength([factor.log_density for factor in factors], graph.ranges)
    if any(ops.is_condition(expr) for expr in dag.find_dependents(log_densities, [latent])):
        raise NotApplicable("its density is discontinuous, which makes quadrature inaccurate")
    if not set(dag.find_inputs(*dist.get_arguments())) <= graph.latents.keys():
        return None
    free_variable = dag.make_input("free", latent.axes)
    value, log_jacobian, inverse = map_to_support(free_variable, latent, *dist.get_bounds(), graph.ranges)
    pairs = zip(substitute(log_densities, {latent: value}), factors, accesses, strict=True)
    terms = (scatter_term(term, factor.axes, access or {}) for term, factor, access in pairs)
    log_density = log_jacobian + ops.add_all(terms)
    location_scale = match_location_scale(node)
    centre, width = location_scale or (to_expr(0), to_expr(2))
    if not location_scale and (prior_centre := dist.get_centre()) is not None:
        (centre,) = substitute([inverse], {latent: prior_centre})
        if value is free_variable and (scale := find_scale(dist)) is not None:
            width = scale
    rule = _TrapeziumRule(log_density, free_variable, centre, width)
    order = graph.model.quadrature_order
    coarse_rule, fine_rule = rule.adapt_grid(2 * order), rule.adapt_grid(4 * order)
    grid, abscissae, log_weights = coarse_rule.build_grid(2 * order)
    log_marginal = logsumexp(log_weights, [grid])
    fine_grid, _, fine_log_weights = fine_rule.build_grid(4 * order)
    graph.eliminate_variables([latent], Factor(log_marginal, latent.axes))
    prior_grid, prior_abscissae, prior_log_weights = rule.build_grid(PRIOR_GRID_DENSITY)
    tail_mask = abs(prior_abscissae - fine_rule.centre) > 2 * GRID_RADIUS * fine_rule.width
    log_tail_mass = logsumexp(ops.mask_log_prob(tail_mask, prior_log_weights), [prior_grid])
    estimate = reduce_sum(log_marginal, latent.axes)
    fine_log_marginal = ops.logaddexp(logsumexp(fine_log_weights, [fine_grid]), log_tail_mass)
    reference = reduce_sum(fine_log_marginal, latent.axes)
    subject = f"the integral over `{node.name}`"
    graph.approximations.append(Approximation(subject, node.location, estimate, reference, TOLERANCE))

    # On a randomly shifted grid, a node sampled in proportion to its weight is an exact draw.
    shift = dag.make_input("shift", latent.axes)
    shifted_grid, shifted_abscissae, scores = coarse_rule.build_grid(2 * order, shift - 0.5)
    noise = dag.make_input("noise", (*latent.axes, shifted_grid))
    sampled_abscissa = take_argmax(scores + noise, shifted_abscissae, shifted_grid, -math.inf)
    sampled_values = substitute([value], {free_variable: sampled_abscissa})
    (nodes,) = substitute([value], {free_variable: abscissae})
    description = f"integrated out by quadrature on {grid.size} nodes"
    samplers, probabilities = {shift: draw_uniform, noise: draw_gumbel}, ops.exp(log_weights - log_marginal)
    return QuadratureStep((latent,), description, sampled_values, samplers, grid, nodes, probabilities)


def is_unimodal(factor: Factor, latent: Expr) -> bool:
    """Return whether `factor` is light-tailed and its arguments are monotone in `latent`."""
    if isinstance(factor.gaussian_form, ResidualTerm):
        arguments: Sequence[Expr] = [factor.gaussian_form.residual, factor.gaussian_form.variance]
    elif factor.node and getattr(factor.node.dist, "name", None) in LIGHT_TAILED_FAMILIES:
        arguments = factor.node.dist.get_arguments()
    else:
        return False
    dependent_nodes = dag.find_dependents(arguments, [latent])
    nodes = dependent_nodes - {latent}
    is_monotone = all(node.op in MONOTONE_OPS or isinstance(node.op, Take) for node in nodes)
    return is_monotone and all(sum(arg in dependent_nodes for arg in node.args) == 1 for node in nodes)


@dataclass(frozen=True)
class _TrapeziumRule:
    log_integrand: Expr
    variable: Expr  # of integration
    centre: Expr
    width: Expr

    def build_grid(self, density: int, shift: Expr | None = None) -> tuple[Axis, Expr, Expr]:
        """Return the axis, abscissae and log weights of a grid with `density` nodes per central width."""
        grid = Axis("node", 2 * GRID_RADIUS * density + 1)
        steps = dag.make_data(np.linspace(-GRID_RADIUS, GRID_RADIUS, grid.size), [grid])
        steps = steps if shift is None else steps + shift / density
        abscissae = self.centre + self.width * (2 * sinh(0.5 * steps))
        (log_values,) = substitute([self.log_integrand], {self.variable: abscissae})
        log_values = ops.mask_log_prob(log_values < math.inf, log_values)
        return grid, abscissae, log_values + ops.log(self.width) + ops.log(cosh(0.5 * steps) / density)

    def adapt_grid(self, iteration_count: int) -> _TrapeziumRule:
        """Fit the grid to the integrand. The integral is invariant to the grid, so it gets no gradient."""
        rule = replace(self, centre=stop_gradient(self.centre), width=stop_gradient(self.width))
        for _ in range(iteration_count):
            grid, abscissae, log_weights = rule.build_grid(1)
            probabilities = ops.exp(log_weights - logsumexp(log_weights, [grid]))
            mean, variance = _compute_grid_moments(probabilities, abscissae, grid)
            squared_spacing = ops.square(rule.width) + 0.25 * ops.square(mean - rule.centre)
            width = ops.sqrt(ops.maximum(variance, squared_spacing / 12))
            rule = replace(self, centre=stop_gradient(mean), width=stop_gradient(width))
        return rule
