"""Gathers the unobserved elements of a node along one axis, and samples them or a chain ancestrally."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pgmcli.distributions import Distribution, DrawContext, Elliptical
from pgmcli.expr import graph as dag
from pgmcli.expr.evaluate import evaluate, evaluate_fixed
from pgmcli.expr.graph import Array, Axes, Axis, Expr, drop_axes, get_shape
from pgmcli.expr.ops.indexing import restrict, take, unravel_indices
from pgmcli.model import Node
from pgmcli.rewrite.step import JointDraws


@dataclass(frozen=True)
class UnobservedElements:
    """The unobserved elements of `node`. For a latent node these are all its elements, on its axes."""

    node: Node
    axes: Axes
    distribution: Distribution  # of each element, given its parents and any censoring limit
    flat_indices: NDArray[np.intp] | None = None  # indices into the flattened node
    indices: dict[Axis, Expr] | None = None

    def gather_values(self, expr: Expr) -> Expr:
        return restrict(expr, self.indices) if self.indices else expr

    def scatter_values(self, expr: Expr) -> Expr:
        """Scatter `expr` onto the node's axes. Observed elements get arbitrary values."""
        if self.flat_indices is None:
            return expr
        source_indices = np.zeros(self.node.size)
        source_indices[self.flat_indices] = np.arange(len(self.flat_indices))
        return take(expr, {self.axes[0]: dag.make_data(source_indices, self.node.axes)})

    def draw_values(self, draws: JointDraws) -> Array:
        """Draw from the node's own distribution, and return an array on the node's axes."""
        if self.node.chain_axis:
            return draw_chain(self.node, draws)
        dist, observation = self.node.predictable_dist, self.node.observation
        if isinstance(dist, Elliptical) and observation:
            context = draws.make_draw_context(self.node.axes)
            conditional = dist.draw_conditional(context, observation.values, ~observation.missing_mask)
            return np.where(context.evaluate(observation.unpredictable_mask), np.nan, conditional)
        samples = self.distribution.draw_samples(draws.make_draw_context(self.axes))
        if self.node.ordered_axis:
            return np.sort(samples, axis=1 + self.axes.index(self.node.ordered_axis))
        if self.flat_indices is None:
            return samples
        node_values = np.zeros((draws.draw_count, self.node.size))
        node_values[:, self.flat_indices] = samples
        return node_values.reshape(draws.draw_count, *get_shape(self.node.axes))


def gather_unobserved(node: Node) -> UnobservedElements:
    observation, dist = node.observation, node.censored_dist
    if observation is None:
        return UnobservedElements(node, node.axes, dist)
    if not node.axes:
        return UnobservedElements(node, (), dist)
    flat_indices = np.flatnonzero(evaluate_fixed(observation.latent_mask, node.axes))
    axis = Axis(f"unobserved {node.name}", len(flat_indices))
    indices = unravel_indices(flat_indices, node.axes, axis)
    if not dist.event_axes:  # the elements of a vector have no separate distributions
        dist = dist.map_arguments(lambda argument: restrict(argument, indices))
    return UnobservedElements(node, (axis,), dist, flat_indices, indices)


def draw_chain(node: Node, draws: JointDraws) -> Array:
    """Draw `node` sequentially. The call for a cycle's first node also adds the others to `draws`."""
    axis, latent = node.chain_axis, node.variable
    assert axis and latent is not None
    cycle_nodes = {member.variable: member for member in node.cycle if member.variable is not None}
    if latent in draws.values and latent is not next(iter(cycle_nodes)):
        return draws.values[latent]
    step = dag.make_input("step")
    distributions = {}
    for variable, member in cycle_nodes.items():
        distributions[variable] = member.censored_dist.map_arguments(lambda x: restrict(x, {axis: step}))
    arguments = [argument for dist in distributions.values() for argument in dist.get_arguments()]
    step_dependents = dag.find_dependents(arguments, [step, *cycle_nodes])
    exprs = dag.toposort(arguments, lambda expr: expr in step_dependents or bool(expr.carries))
    invariants = [expr for expr in exprs if expr not in step_dependents and not expr.carries]
    values = draws.values | dict(zip(invariants, evaluate(invariants, draws.values), strict=True))
    hidden_counts: dict[Expr, Array] = {}
    for variable, member in cycle_nodes.items():
        values[variable] = np.zeros((draws.draw_count, *get_shape(member.axes)))
        hidden_mask = evaluate_fixed(member.observation.latent_mask, member.axes) if member.observation else 1
        other_dimensions = tuple(i for i, member_axis in enumerate(member.axes) if member_axis is not axis)
        hidden_counts[variable] = np.broadcast_to(hidden_mask, get_shape(member.axes)).sum(other_dimensions)
    for i in range(axis.size):
        values[step] = np.array([float(i)])
        for variable, dist in distributions.items():
            if hidden_counts[variable][i]:
                context = DrawContext(drop_axes(variable.axes, [axis]), values, draws.draw_count, draws.rng)
                values_by_step = np.moveaxis(values[variable], 1 + variable.axes.index(axis), 0)
                values_by_step[i] = dist.draw_samples(context)
    draws.values.update({variable: values[variable] for variable in cycle_nodes if variable is not latent})
    return values[latent]
