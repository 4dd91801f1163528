"""Builds the graph of a model, and derives its factorisation and conditional independences."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations

from pgmcli.distributions.combinators import strip_truncation
from pgmcli.distributions.real import Flat
from pgmcli.errors import InputError, format_names
from pgmcli.model.graph.separation import ChainGraph, find_reachable_nodes
from pgmcli.model.model import ModelIR
from pgmcli.model.records import MarkovField


@dataclass(frozen=True)
class FactorisationTerm:
    """Represents p(`nodes` | `parents`) or, if `nodes` is empty, the extra term called `name`."""

    name: str
    nodes: tuple[str, ...]
    parents: tuple[str, ...]


def build_graph(model: ModelIR) -> ChainGraph:
    """Build the graph of `model`, with each unnormalised term as a conditioned child of its nodes."""
    parents = {node.name: list(node.parents) for node in model.declared_nodes}
    deterministic = {name for name, node in model.nodes.items() if node.kind in ("fixed", "deterministic")}
    undirected_edges = [(edge.tail.text, edge.head.text) for edge in model.spec.edges if not edge.is_directed]
    directed_graph = ChainGraph(parents, deterministic_nodes=deterministic)
    virtual_children = {t.name: list(t.parents) for t in model.extra_terms if t.name in model.spec.factors}
    constant_nodes = directed_graph.find_determined_nodes(())
    for node in model.random_nodes:
        if isinstance(strip_truncation(node.dist), Flat) and not constant_nodes.issuperset(node.parents):
            virtual_children[f"the bounds of {node.name}"] = [node.name]
    inherited_parents: defaultdict[str, list[str]] = defaultdict(list)
    children = directed_graph.children
    for field in (field for field in model.markov_fields if _is_conditional(field, model, constant_nodes)):
        field_nodes = find_reachable_nodes(
            field.members, lambda name: deterministic.intersection(children[name])
        )
        for term in field.terms:
            term_nodes = _bypass_nodes(virtual_children.pop(term.name), parents, field_nodes & deterministic)
            members = [name for name in term_nodes if name in field_nodes]
            undirected_edges += combinations(members, 2)
            for member in members:
                inherited_parents[member] += [name for name in term_nodes if name not in field_nodes]
    for member, extra_parents in inherited_parents.items():
        parents[member] = list(dict.fromkeys([*parents[member], *extra_parents]))
    selections = [node.name for node in model.declared_nodes if node.kind == "selection"]
    always_conditioned = [*selections, *virtual_children]
    return ChainGraph(parents | virtual_children, undirected_edges, deterministic, always_conditioned)


def _is_conditional(field: MarkovField, model: ModelIR, constant_nodes: set[str]) -> bool:
    """Return whether `field` sums to 1 for every value of its parents."""
    members = [model.nodes[name] for name in field.members]
    if all(node.is_field_member for node in members):
        is_normalised = all(model.spec.factors[term.name].normalise for term in field.terms)
        return is_normalised or field.normaliser is not None or not field.parents
    return not field.parents and all(constant_nodes.issuperset(node.parents) for node in members)


def _bypass_nodes(
    names: Iterable[str], parents: Mapping[str, Sequence[str]], skipped: Collection[str]
) -> list[str]:
    """Return `names`, recursively replacing each that is in `skipped` with its parents."""
    visited = find_reachable_nodes(names, lambda name: parents[name] if name in skipped else ())
    return [name for name in visited if name not in skipped]


def check_chain_graph(model: ModelIR) -> None:
    """Raise `InputError` if the graph of `model` has a partially directed cycle."""
    edges = [edge for edge in model.spec.edges if not edge.is_directed]
    if not edges and not model.markov_fields:
        return
    graph = build_graph(model)
    for members in graph.components:
        first_node = model.nodes.get(members[0])
        if first_node and (len(members) > 1 or first_node.is_field_member):
            descendants = graph.find_descendants(first_node.name)
            if first_node.name in descendants:
                head, tail = next((m, p) for m in members for p in graph.parents[m] if p in descendants)
                message = f"`{tail} -> {head}` is part of a partially directed cycle through"
                locations = (edge.tail.location for edge in edges if edge.tail.text in members)
                hint = "no directed path may return to nodes connected by undirected edges or factors"
                location = next(locations, first_node.location)
                raise InputError(f"{message} {format_names(members)}", location, hint)


def build_random_graph(model: ModelIR) -> ChainGraph:
    """Build the graph without deterministic nodes; parents become the nearest random ancestors."""
    graph = build_graph(model)
    bypassed_nodes = graph.deterministic_nodes
    random_names = (name for name in graph.parents if name not in bypassed_nodes)
    parents = {
        name: _bypass_nodes(graph.parents[name], graph.parents, bypassed_nodes) for name in random_names
    }
    return ChainGraph(parents, graph.undirected_edges, always_conditioned=graph.always_conditioned)


def factorise_model(model: ModelIR) -> Iterator[FactorisationTerm]:
    """Yield one term per chain component of `model`, and one per unnormalised extra term."""
    graph = build_random_graph(model)
    term_names = {term.name for term in model.extra_terms}
    for members in graph.components:
        parents = tuple(dict.fromkeys(parent for name in members for parent in graph.parents[name]))
        if members[0] in model.nodes:
            yield FactorisationTerm(", ".join(members), tuple(members), parents)
        elif members[0] in term_names:
            yield FactorisationTerm(members[0], (), parents)


def iter_local_independences(graph: ChainGraph) -> Iterator[tuple[str, list[str], list[str]]]:
    """Yield each node, its non-descendants, and the parents and neighbours that separate them."""
    for name, parents in graph.parents.items():
        boundary = [node for node in (*parents, *graph.neighbours[name]) if node != name]
        excluded_nodes = {name, *boundary, *graph.find_descendants(name)}
        if non_descendants := [candidate for candidate in graph.parents if candidate not in excluded_nodes]:
            yield name, non_descendants, boundary
