"""Compute the pointwise log likelihood: each row's observed nodes, with its local latents integrated out.

Latents that several rows share are conditioned on. Leave-one-out importance sampling is valid either way, but
the weights have much lower variance once the local latents are marginalised (Vehtari et al. 2016).
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pgmcli.distributions import MvNormal, Univariate
from pgmcli.errors import format_names
from pgmcli.expr.analysis.dependence import find_access, is_same_access
from pgmcli.expr.graph import Array, Axes, Expr, broadcast_axes, count_elements, drop_axes, find_inputs, iota
from pgmcli.expr.ops.arithmetic import add_all, equal, where
from pgmcli.expr.ops.indexing import reduce_sum
from pgmcli.infer.lattice_rule import integrate_latents
from pgmcli.model import ModelIR, Node
from pgmcli.model.plates import Plates, get_plate_axes
from pgmcli.rewrite.factor_graph import Factor, FactorGraph
from pgmcli.rewrite.marginalise.barren import remove_barren_node
from pgmcli.rewrite.plan import apply_exact_rewrites
from pgmcli.target.draws import NodeDraws
from pgmcli.target.evaluator import BatchEvaluator, find_unfixed_nodes
from pgmcli.target.recovery import split_into_batches


class NoScoreError(Exception):
    """A score cannot be computed for the model; the message gives the cause."""


@dataclass(frozen=True)
class ObservationGroup:
    """The observed nodes that share a table's rows or, if no table indexes them, the same plates."""

    plates: Plates
    nodes: tuple[Node, ...]

    @property
    def axes(self) -> Axes:
        return get_plate_axes(self.plates)

    @property
    def name(self) -> str:
        return "_".join(node.name for node in self.nodes)

    @cached_property
    def names(self) -> frozenset[str]:
        return frozenset(node.name for node in self.nodes)

    def __contains__(self, node: Node | None) -> bool:
        return node is not None and node.name in self.names

    def to_node_draws(self, draws: Array) -> NodeDraws:
        names, labels = tuple(p.name for p in self.plates), tuple(p.labels for p in self.plates)
        return NodeDraws(self.name, names, labels, draws)


@dataclass(frozen=True)
class RowLikelihood:
    group: ObservationGroup
    log_density: Expr  # indexed by `group.axes`; includes the priors of `lattice_latents`
    lattice_latents: tuple[Node, ...]  # local latents with no closed-form integral
    graph: FactorGraph

    @cached_property
    def variables(self) -> list[Expr]:
        return find_inputs(self.log_density)

    def evaluate(self, values: Mapping[Expr, Array], draw_count: int, jobs: int) -> Array:
        """Return the log likelihood, `[draw, row]`, at the `draw_count` joint draws in `values`."""
        log_density, axes, ranges = self.log_density, self.group.axes, self.graph.ranges
        evaluator = BatchEvaluator(ranges, jobs)
        log_likelihood = np.empty((draw_count, count_elements(axes)))
        with np.errstate(all="ignore"):
            if self.lattice_latents:
                log_density = integrate_latents(log_density, axes, self.lattice_latents, values, ranges)
            sizes = (count_elements(expr.axes) for expr in find_unfixed_nodes([log_density]))
            for batch in split_into_batches(draw_count, max(sizes, default=1)):
                (array,) = evaluator([log_density], {v: values[v][batch] for v in self.variables})
                log_likelihood[batch] = broadcast_axes(array, log_density.axes, axes).reshape(len(array), -1)
        return log_likelihood


def group_observations(model: ModelIR) -> list[ObservationGroup]:
    groups: dict[Plates, list[Node]] = {}
    for node in model.declared_nodes:
        if node.is_observed and node.distribution:
            table_plates = [plate for plate in node.plates if plate.table]
            plates = table_plates[:1] or [plate for plate in node.plates if plate.axis in node.term_axes]
            groups.setdefault(tuple(plates), []).append(node)
    return [ObservationGroup(plates, tuple(nodes)) for plates, nodes in groups.items()]


def build_row_likelihood(model: ModelIR, group: ObservationGroup) -> RowLikelihood:
    _check_independent_rows(model, group)
    model = replace(model, nodes={name: replace(n, marginalise=True) for name, n in model.nodes.items()})
    shared_latents: set[Expr] = set()
    while True:
        graph = FactorGraph(model)
        local_latents = _prune_to_rows(graph, group, shared_latents)
        for variable in reversed(list(graph.latents)):
            if variable in local_latents or graph.latents[variable] in group:
                remove_barren_node(graph, variable)
        conditioned = graph.latents.keys() - local_latents
        apply_exact_rewrites(graph, {}, conditioned)
        remaining_latents = {v: node for v, node in graph.latents.items() if v not in conditioned}
        unsupported_latents = {v for v, node in remaining_latents.items() if not _is_continuous(node)}
        if not unsupported_latents:
            break
        shared_latents |= unsupported_latents if unsupported_latents <= local_latents else local_latents
    if coupled := [n.name for v, n in graph.latents.items() if v in conditioned and n in group]:
        names = format_names(coupled)
        raise NoScoreError(f"the missing or censored values of {names} cannot be marginalised per row")
    if flat := [n.name for n in model.latent_nodes if n.variable in local_latents and not n.dist.is_proper]:
        cause = f"{format_names(flat)} has a flat prior in each row"
        raise NoScoreError(f"{cause}, so a new row has no predictive distribution")
    log_density = _sum_by_row(list(graph.factors), group.axes)
    # A state of negligible probability is never drawn, which biases the weights undetectably.
    for node in map(graph.latents.__getitem__, find_inputs(log_density)):
        if node.dist.is_discrete and group.axes and set(group.axes) <= set(node.axes):
            raise NoScoreError(f"the states of `{node.name}` cannot be summed out per row")
    return RowLikelihood(group, log_density, tuple(remaining_latents.values()), graph)


def iter_row_likelihoods(model: ModelIR, max_rows: int) -> Iterator[RowLikelihood]:
    for group in group_observations(model):
        if count_elements(group.axes) <= max_rows:
            with suppress(NoScoreError):
                yield build_row_likelihood(model, group)


def _is_continuous(node: Node) -> bool:
    """Return whether the elements of `node` have a density on the real numbers."""
    return isinstance(node.dist, Univariate | MvNormal) and not node.dist.is_discrete


def _check_independent_rows(model: ModelIR, group: ObservationGroup) -> None:
    for node in group.nodes:
        if node.chain_axis:
            raise NoScoreError(f"each element of `{node.name}` depends on earlier elements")
        if node.is_field_member or not node.dist.is_proper:
            raise NoScoreError(f"the distribution of `{node.name}` is defined by factors")
        if not set(group.axes) <= set(node.term_axes):
            raise NoScoreError(f"the rows of `{node.name}` are jointly distributed")
    for term in model.extra_terms:
        if term.name in model.spec.factors:
            is_per_row = bool(group.axes) and set(group.axes) <= set(term.axes)
            is_prior = any(set(group.axes) <= set(variable.axes) for variable in find_inputs(term.log_weight))
            if (is_per_row and not is_prior) or not group.names.isdisjoint(term.parents):
                message = f"the factor `{term.name}` is an unnormalised term of the per-row likelihood"
                raise NoScoreError(message)


def _prune_to_rows(graph: FactorGraph, group: ObservationGroup, shared_latents: set[Expr]) -> set[Expr]:
    """Remove the factors that belong to no row from `graph`, and return the row-local latents."""
    model, axes = graph.model, set(group.axes)
    normalisers = (field.normaliser.name for field in model.markov_fields if field.normaliser)
    declared_factors = {*model.spec.factors, *normalisers}
    row_terms = (term for term in model.extra_terms if axes and term.axes == group.axes)
    selection_terms = {term.log_weight for term in row_terms if term.name not in declared_factors}
    local_latents = {
        variable
        for variable, node in graph.latents.items()
        if (axes or node.is_observed) and axes <= set(node.term_axes) and variable not in shared_latents
        if node in group or not node.is_observed
        if all(_is_row_local(factor, variable, group.axes) for factor in graph.get_adjacent_factors(variable))
    }

    def is_row_factor(factor: Factor) -> bool:
        if factor.node is None:
            return factor.log_density in selection_terms
        return factor.node in group or factor.node.variable in local_latents

    while shared := {v for v in local_latents if not all(map(is_row_factor, graph.get_adjacent_factors(v)))}:
        local_latents -= shared
    graph.remove_factors([factor for factor in graph.factors if not is_row_factor(factor)])
    return local_latents


def _is_row_local(factor: Factor, variable: Expr, axes: Axes) -> bool:
    access = find_access(factor.log_density, [variable], axes)
    is_identity = access is not None and is_same_access(access, {axis: iota(axis) for axis in axes})
    return is_identity and set(axes) <= set(factor.axes)


def _sum_by_row(factors: Sequence[Factor], axes: Axes) -> Expr:
    """Sum `factors` per row. Those without `axes` must be constraints equal to 0, or the result is NaN."""
    row_factors = [factor for factor in factors if set(axes) <= set(factor.axes)]
    constraints = [factor for factor in factors if not set(axes) <= set(factor.axes)]
    is_satisfied = equal(add_all(reduce_sum(factor.log_density, factor.axes) for factor in constraints), 0)
    row_sums = add_all(reduce_sum(factor.log_density, drop_axes(factor.axes, axes)) for factor in row_factors)
    return where(is_satisfied, row_sums, math.nan)
