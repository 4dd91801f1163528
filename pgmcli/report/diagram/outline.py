"""Describe the nodes, edges and plates of a plate diagram, so that rendering needs no model."""

from dataclasses import dataclass
from typing import Literal

from pgmcli.discrete.formats import ImportedNetwork
from pgmcli.model import ModelIR, Node
from pgmcli.model.graph.structure import build_graph

DiagramNodeKind = Literal["latent", "observed", "fixed", "deterministic", "factor"]
Edges = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class DiagramNode:
    name: str
    kind: DiagramNodeKind
    plates: tuple[str, ...]
    label: str | None = None  # from the spec; may contain mathtext


@dataclass(frozen=True)
class Diagram:
    title: str
    nodes: tuple[DiagramNode, ...]
    directed_edges: Edges
    undirected_edges: Edges
    plates: tuple[tuple[str, int], ...]  # name and size


def build_diagram(model: ModelIR) -> Diagram:
    kinds: dict[str, DiagramNodeKind] = {}
    for node in model.nodes.values():
        kinds[node.name] = _classify_node(node, kinds)
    declared = model.declared_nodes
    nodes = [DiagramNode(n.name, kinds[n.name], tuple(p.name for p in n.plates), n.label) for n in declared]
    undirected = [(edge.tail.text, edge.head.text) for edge in model.spec.edges if not edge.is_directed]
    directed = [(parent, node.name) for node in declared for parent in node.parents]
    graph = build_graph(model)
    conditioning_nodes = {  # these have directed edges to the field's factors
        term.name: {parent for member in field.members for parent in graph.parents[member]}
        for field in model.markov_fields
        for term in field.terms
        if term.name not in graph.always_conditioned
    }
    plates = {name: plate for name, plate in model.scope.plates.items() if plate}
    for term in (term for term in model.extra_terms if term.name in model.spec.factors):
        plate_names = tuple(name for name, plate in plates.items() if plate.axis in term.axes)
        nodes.append(DiagramNode(term.name, "factor", plate_names))
        for parent in term.parents:
            edges = directed if parent in conditioning_nodes.get(term.name, ()) else undirected
            edges.append((parent, term.name))
    sizes = tuple({name: plates[name].size for node in nodes for name in node.plates}.items())
    return Diagram(model.spec.title or "", tuple(nodes), tuple(directed), tuple(undirected), sizes)


def build_network_diagram(network: ImportedNetwork) -> Diagram:
    nodes = tuple(DiagramNode(name, "latent", ()) for name in network.parents)
    directed_edges = tuple((parent, name) for name, parents in network.parents.items() for parent in parents)
    return Diagram("", nodes, directed_edges, tuple(network.undirected_edges), ())


def _classify_node(node: Node, kinds: dict[str, DiagramNodeKind]) -> DiagramNodeKind:
    if node.kind not in ("fixed", "deterministic"):
        return "observed" if node.is_observed or node.kind == "selection" else "latent"
    return "fixed" if all(kinds.get(parent) == "fixed" for parent in node.parents) else "deterministic"
