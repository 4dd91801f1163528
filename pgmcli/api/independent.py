"""Tests whether two nodes are separated in the graph of a spec or a network file."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pgmcli.api.graph import load_structure
from pgmcli.errors import InputError, format_names, suggest_name
from pgmcli.labels import normalise_label
from pgmcli.model import ModelIR
from pgmcli.model.graph.separation import ChainGraph, find_active_path
from pgmcli.model.graph.structure import build_graph
from pgmcli.spec.records import Overrides


@dataclass(frozen=True)
class Separation:
    conditioning_set: Sequence[str]  # includes the selection nodes
    open_path: Sequence[str] | None  # alternating nodes and edges; None if separated
    notes: Sequence[str]


def check_independence(spec: Path, overrides: Overrides, a: str, b: str, given: Sequence[str]) -> Separation:
    source = load_structure(spec, overrides)
    if isinstance(source, ModelIR):
        nodes, graph = source.declared_nodes, build_graph(source)
    else:
        nodes, graph = [], ChainGraph(source.parents, source.undirected_edges)
    names = [node.name for node in nodes] or list(graph.parents)
    a, b, *given = (name if name in names else normalise_label(name) for name in (a, b, *given))
    for name in (a, b, *given):
        if name not in names:
            raise InputError(f"`{name}` is not a node of {spec}", hint=_suggest_node(name, names))
    selections = [node.name for node in nodes if node.kind == "selection"]
    given = list(dict.fromkeys([*given, *selections]))
    if a == b:
        raise InputError(f"`{a}` is named twice as a query node", hint="specify two different nodes")
    if conflicts := [name for name in (a, b) if name in given]:
        hint = "a selection node is always conditioned on" if conflicts[0] in selections else ""
        raise InputError(f"`{conflicts[0]}` cannot be both queried and given", hint=hint)
    path, notes = find_active_path(graph, a, b, given), []
    if observed := [node.name for node in nodes if node.is_observed and node.name not in (a, b, *given)]:
        notes.append(f"An observed node is conditioned on only with --given: {format_names(observed)}.")
    if selections and path is None:
        notes.append("The graph does not show the normaliser of a selection, which can couple parameters.")
    return Separation(given, path, notes)


def _suggest_node(name: str, names: Sequence[str]) -> str:
    reasons = {"[": "a node represents all its elements", "=": "independence does not depend on the state"}
    for separator, reason in reasons.items():
        if (node := name.partition(separator)[0]) in names:
            return f"write `{node}`: {reason}"
    return suggest_name(name, names) or f"the nodes are {format_names(names)}"
