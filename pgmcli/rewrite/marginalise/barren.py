"""Removes barren nodes, which integrate to 1 and are sampled afterwards from their own distribution."""

from collections.abc import Sequence
from dataclasses import dataclass

from pgmcli.errors import InputError
from pgmcli.expr.graph import Expr
from pgmcli.expr.ops.arithmetic import and_all, exp, mask_log_prob, split_conjuncts
from pgmcli.model import Node
from pgmcli.rewrite.factor_graph import Factor, FactorGraph
from pgmcli.rewrite.marginalise.enumeration import EnumerationStep, StateSpace
from pgmcli.rewrite.reparameterise.unobserved import UnobservedElements, gather_unobserved
from pgmcli.rewrite.step import EliminationStep, JointDraws

MAX_TABLE_SIZE = 100_000  # the most probabilities that are summed to obtain exact moments


@dataclass
class BarrenStep(EliminationStep):
    unobserved: UnobservedElements
    state_range: tuple[int, int] | None  # the minimum and maximum state of a discrete node

    def get_dependencies(self) -> Sequence[Expr]:
        return self.unobserved.distribution.get_arguments()

    def draw_variables(self, draws: JointDraws) -> None:
        draws.values[self.variables[0]] = self.unobserved.draw_values(draws)

    def compute_moments(self, expr: Expr) -> tuple[Expr, Expr] | None:
        node = self.unobserved.node
        if self.state_range is None or node.is_observed or node.chain_axis:
            return None
        if node.size * (self.state_range[1] - self.state_range[0]) > MAX_TABLE_SIZE:
            return None
        states = StateSpace.from_range(*self.state_range)
        probabilities = [exp(node.dist.log_density(value)) for value in states.values]
        return EnumerationStep(self.variables, self.description, states, probabilities).compute_moments(expr)


def remove_barren_node(graph: FactorGraph, variable: Expr) -> EliminationStep | None:
    node = graph.latents[variable]
    if any(factor.node is not node for factor in graph.get_adjacent_factors(variable)):
        return None
    if not node.dist.is_proper:
        message = f"`{node.name}` has a flat prior and no data depend on it, so it has no posterior"
        raise InputError(message, node.location, "give it a proper prior, or remove it")
    axis = node.ordered_axis
    if not node.marginalise or (axis and any(axis in arg.axes for arg in node.dist.get_arguments())):
        return None
    remainder = _build_remainder_factor(graph, node)
    if variable in remainder.variables or (node.is_observed and node.chain_axis):
        return None
    graph.eliminate_variables([variable], remainder)
    description = "barren, so its unobserved elements are drawn after inference"
    return BarrenStep((variable,), description, gather_unobserved(node), graph.state_ranges.get(variable))


def _build_remainder_factor(graph: FactorGraph, node: Node) -> Factor:
    if node.observation:
        log_term = node.build_log_term(marginalise_latent=True)
        return Factor(log_term, node.term_axes, node, marginalises_hidden=True)
    # Invalid arguments give zero density, so the removed node still constrains its parents.
    is_valid = and_all(map(graph.ranges.fold_condition, split_conjuncts(node.dist.is_valid())))
    return Factor(mask_log_prob(is_valid, 0), is_valid.axes)
