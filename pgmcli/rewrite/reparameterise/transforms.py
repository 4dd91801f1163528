"""Maps R^d onto the supports of the sampled nodes; correlation matrices use partial correlations."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from pgmcli.distributions import Dirichlet, Lkj
from pgmcli.distributions.positive import LogNormal
from pgmcli.distributions.real import Normal
from pgmcli.expr import graph as dag
from pgmcli.expr.analysis.intervals import RangeAnalysis
from pgmcli.expr.evaluate import evaluate_fixed
from pgmcli.expr.graph import Axis, Expr, iota, make_data, make_input, substitute, to_expr
from pgmcli.expr.linalg import decompositions
from pgmcli.expr.ops import arithmetic as ops
from pgmcli.expr.ops.arithmetic import exp, log
from pgmcli.expr.ops.indexing import cumulative_sum, logsumexp, reduce_max, take
from pgmcli.expr.ops.transcendental import tanh
from pgmcli.labels import format_element_names
from pgmcli.model import Node
from pgmcli.model.plates import get_plate_axes
from pgmcli.rewrite.factor_graph import Factor, FactorGraph
from pgmcli.rewrite.reparameterise import centring
from pgmcli.rewrite.reparameterise.centring import PseudoObservation
from pgmcli.rewrite.reparameterise.unobserved import UnobservedElements, gather_unobserved


@dataclass(frozen=True)
class SampledNode:
    unobserved: UnobservedElements
    free_variable: Expr  # the unconstrained variable that the sampler updates
    value: Expr  # the node's variable as a function of the free variables
    inverse: Expr  # `free_variable` as a function of the nodes' variables
    jacobian: Factor
    transformed_mask: Expr  # constant: the elements of `free_variable` that are logs or logits
    absorbed_prior: Factor | None = None  # the prior factor, if `jacobian` includes it

    @property
    def variable(self) -> Expr:
        assert self.node.variable is not None
        return self.node.variable

    @property
    def node(self) -> Node:
        return self.unobserved.node

    def list_element_names(self) -> list[str]:
        """Return the name of the node element that each element of `free_variable` represents."""
        node, plate_axes = self.node, get_plate_axes(self.node.plates)
        indices = np.arange(node.size).reshape(dag.get_shape(plate_axes))
        indices = indices.transpose([plate_axes.index(axis) for axis in node.axes])
        if isinstance(node.dist, Lkj):
            triangle = take_lower_triangle(make_data(indices, node.axes), node.dist)
            indices = evaluate_fixed(triangle, self.free_variable.axes).astype(np.intp)
        elif node.dist.event_axes and self.unobserved.flat_indices is None:
            axis_names = [axis.name for axis in node.axes]
            indices = indices.transpose([axis_names.index(axis.name) for axis in self.free_variable.axes])
            indices = indices[tuple(slice(axis.size) for axis in self.free_variable.axes)]
        flat_indices = indices.ravel()
        if self.unobserved.flat_indices is not None:
            flat_indices = flat_indices[self.unobserved.flat_indices]
        return format_element_names(node.name, [plate.labels for plate in node.plates], flat_indices)


def transform_latent(
    graph: FactorGraph,
    latent: Expr,
    ancestor_values: Mapping[Expr, Expr],
    pseudo_obs: PseudoObservation | None,
    keeps_parameterisation: bool,
) -> SampledNode:
    """Unconstrain `latent`. `ancestor_values` maps its sampled ancestors' variables to their values."""
    node, ranges = graph.latents[latent], graph.ranges
    unobserved = gather_unobserved(node)
    if isinstance(node.dist, Lkj):
        return SampledNode(unobserved, *_transform_correlation(node.name, latent, node.dist), to_expr(0))
    if isinstance(node.dist, Dirichlet):
        return _transform_simplex(unobserved, latent, node.dist.axis)
    axes, free_variable = unobserved.axes, make_input(node.name, unobserved.axes)
    prior = None if keeps_parameterisation else graph.get_prior_factor(latent)
    if prior and (transform := _recentre_latent(node, free_variable, pseudo_obs)):
        value, log_jacobian, inverse = transform
        value, log_jacobian = substitute([value, log_jacobian], ancestor_values)
        jacobian, absorbed_prior = Factor(log_jacobian, axes), prior if centring.is_correlated(node) else None
        return SampledNode(unobserved, free_variable, value, inverse, jacobian, to_expr(0), absorbed_prior)
    x = unobserved.gather_values(latent)
    low, high = _compute_transform_bounds(unobserved, ancestor_values, ranges)
    if node.dist.is_discrete:  # an integer k is sampled as a real, uniform on [k, k + 1)
        high, x = high + 1, x + 0.5
    u, log_jacobian = free_variable, to_expr(0)
    is_bounded = ranges.fold_condition(ops.is_finite(low)) | ranges.fold_condition(ops.is_finite(high))
    log_mask = is_bounded if is_bounded.is_fixed else to_expr(1)
    if ordered_axis := node.ordered_axis:
        is_first = iota(ordered_axis) < 1
        log_mask |= ~is_first
        u = cumulative_sum(ops.where(is_first, free_variable, exp(free_variable)), ordered_axis)
        log_jacobian = ops.where(is_first, 0, free_variable)
    value, log_derivative, inverse = map_to_support(u, x, low, high, ranges)
    if ordered_axis:
        increment = inverse - take(inverse, {ordered_axis: iota(ordered_axis) - 1})
        inverse = ops.where(is_first, inverse, log(increment))
    value = ops.floor(value) if node.dist.is_discrete else value
    value, log_jacobian = substitute([value, log_jacobian + log_derivative], ancestor_values)
    jacobian = Factor(log_jacobian, axes)
    node_value = unobserved.scatter_values(value)
    return SampledNode(unobserved, free_variable, node_value, inverse, jacobian, log_mask)


def make_identity_transform(node: Node) -> SampledNode:
    """Wrap `node` for a method that samples its states directly. Observed elements are ignored."""
    assert node.variable is not None
    latent, unobserved = node.variable, UnobservedElements(node, node.axes, node.dist)
    return SampledNode(unobserved, latent, latent, latent, Factor(to_expr(0), ()), to_expr(0))


def map_to_support(u: Expr, x: Expr, low: Expr, high: Expr, ranges: RangeAnalysis) -> tuple[Expr, Expr, Expr]:
    """Return the constrained value at `u`, its log derivative, and the `u` that gives `x`."""
    has_low, has_high = ranges.fold_condition(ops.is_finite(low)), ranges.fold_condition(ops.is_finite(high))

    def select_by_bounds(unbounded: Expr, lower_bounded: Expr, upper_bounded: Expr, interval: Expr) -> Expr:
        with_low = ops.where(has_high, interval, lower_bounded)
        return ops.where(has_low, with_low, ops.where(has_high, upper_bounded, unbounded))

    value = select_by_bounds(u, low + exp(u), high - exp(-u), low + (high - low) * ops.sigmoid(u))
    log_derivative = select_by_bounds(to_expr(0), u, -u, log(high - low) - ops.softplus(u) - ops.softplus(-u))
    inverse = select_by_bounds(x, log(x - low), -log(high - x), log(x - low) - log(high - x))
    return value, log_derivative, inverse


def _recentre_latent(node: Node, u: Expr, pseudo_obs: PseudoObservation | None) -> tuple[Expr, ...] | None:
    """Return the value of `node` at `u`, the log Jacobian and the inverse, or None if it stays centred.

    The log Jacobian of a correlated node includes its prior.
    """
    if pseudo_obs and (location_scale := centring.match_location_scale(node)):
        centre, width = centring.compute_standardisation(node, *location_scale, pseudo_obs)
        value, log_jacobian, x = centre + width * u, log(width), node.expr
        if isinstance(node.dist, LogNormal):
            value, log_jacobian, x = exp(value), log_jacobian + value, log(x)
        return value, log_jacobian, (x - centre) / width
    pseudo_obs = pseudo_obs if pseudo_obs and pseudo_obs.is_informative else None
    if centring.is_correlated(node):
        whitening = centring.InformedWhitening(node, pseudo_obs) if pseudo_obs else centring.Whitening(node)
        z, is_valid = whitening.whiten_value(u), node.dist.is_valid()
        log_jacobian = Normal(0, 1).log_density(z) + whitening.compute_log_jacobian()
        return (
            whitening.compute_value(z),
            ops.mask_log_prob(is_valid, log_jacobian),
            whitening.compute_free_value(node.expr),
        )
    # Without a pseudo-observation a chain stays centred, since its summed steps could start in the tails.
    chain = centring.LinearChain.from_node(node) if pseudo_obs else None
    return chain.build_transform(u, node.expr, pseudo_obs) if chain and pseudo_obs else None


def _compute_transform_bounds(
    unobserved: UnobservedElements, ancestor_values: Mapping[Expr, Expr], ranges: RangeAnalysis
) -> tuple[Expr, Expr]:
    """Return bounds that enclose the support. Wider ones are safe: the density is zero outside it."""
    bounds = []
    for sign, bound in zip((-1, 1), unobserved.distribution.get_bounds(), strict=True):
        if not all(parent in ancestor_values for parent in dag.find_inputs(bound)):
            endpoint = (ranges(bound) or (-math.inf, math.inf))[sign > 0]
            bound = to_expr(endpoint if abs(endpoint) < 1e100 else sign * math.inf)
        if unobserved.node.ordered_axis:
            bound = sign * reduce_max(sign * bound, [unobserved.node.ordered_axis])
        bounds.append(bound)
    return bounds[0], bounds[1]


def _transform_simplex(unobserved: UnobservedElements, x: Expr, axis: Axis) -> SampledNode:
    """Apply the additive log-ratio transform along `axis` (Aitchison 1982)."""
    reduced_axis = Axis(axis.name, axis.size - 1, axis.static)
    u = make_input(unobserved.node.name, [*dag.drop_axes(x.axes, [axis]), reduced_axis])
    log_ratios = to_expr(0)
    if reduced_axis.size:
        log_ratios = ops.where(iota(axis) < reduced_axis.size, take(u, {reduced_axis: iota(axis)}), 0)
    log_values = log_ratios - logsumexp(log_ratios, [axis])
    inverse = log(take(x, {axis: iota(reduced_axis)})) - log(take(x, {axis: reduced_axis.size}))
    return SampledNode(unobserved, u, exp(log_values), inverse, Factor(log_values, x.axes), to_expr(1))


def take_lower_triangle(matrix: Expr, dist: Lkj) -> Expr:
    """Return the elements of `matrix` below the diagonal, along one axis."""
    pair_axis = _get_pair_axis(dist.axis)
    rows, columns = (make_data(indices, [pair_axis]) for indices in np.tril_indices(dist.axis.size, -1))
    return take(matrix, {dist.axis: rows, dist.column_axis: columns})


def _transform_correlation(name: str, matrix: Expr, dist: Lkj) -> tuple[Expr, Expr, Expr, Factor]:
    """Return the free variable, `matrix` as a function of it, the inverse map, and the log Jacobian."""
    size, pair_axis = dist.axis.size, _get_pair_axis(dist.axis)
    free_variable = make_input(name, [*dag.drop_axes(matrix.axes, dist.event_axes), pair_axis])
    pair_indices = np.zeros((size, size))
    pair_indices[np.tril_indices(size, -1)] = np.arange(pair_axis.size)

    def unpack_triangle(elements: Expr) -> Expr:
        indices = {pair_axis: make_data(pair_indices, dist.event_axes)}
        return take(elements, indices) if pair_axis.size else to_expr(0)

    log_unexplained = 2 * (math.log(2) - free_variable - ops.softplus(-2 * free_variable))  # log(1 - tanh²)
    value = dist.build_matrix(unpack_triangle(tanh(free_variable)), unpack_triangle(log_unexplained))
    exponents = 0.5 * (size - take_lower_triangle(iota(dist.column_axis), dist))
    jacobian = Factor(exponents * log_unexplained, free_variable.axes)

    cholesky_factor = decompositions.cholesky(matrix, *dist.event_axes)
    squares = ops.square(cholesky_factor)
    explained_variance = cumulative_sum(squares, dist.column_axis) - squares
    partials = take_lower_triangle(cholesky_factor / ops.sqrt(1 - explained_variance), dist)
    return free_variable, value, 0.5 * (ops.log1p(partials) - ops.log1p(-partials)), jacobian


@functools.lru_cache(maxsize=256)
def _get_pair_axis(axis: Axis) -> Axis:
    return Axis(f"pair of {axis.name}", math.comb(axis.size, 2), axis.static)
