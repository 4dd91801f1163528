"""Tests separation in directed, undirected and chain graphs."""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, KeysView, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

EdgeSymbol = Literal["->", "<-", "--"]
# The state of a route's current undirected section: "free" if no arrow enters it, "entered" if one does, and
# "collider" if it also contains a conditioned node.
Section = Literal["free", "entered", "collider"]
SearchState = tuple[str, Section]
Transition = tuple[EdgeSymbol, SearchState]


@dataclass(frozen=True)
class ChainGraph:
    parents: Mapping[str, Sequence[str]]  # has a key for every node
    undirected_edges: Sequence[tuple[str, str]] = ()
    deterministic_nodes: Collection[str] = ()
    always_conditioned: Collection[str] = ()

    @cached_property
    def children(self) -> dict[str, list[str]]:
        return self._build_adjacency((parent, name) for name in self.parents for parent in self.parents[name])

    @cached_property
    def neighbours(self) -> dict[str, list[str]]:
        edges = self.undirected_edges
        return self._build_adjacency(pair for a, b in edges if a != b for pair in ((a, b), (b, a)))

    @cached_property
    def components(self) -> list[list[str]]:
        """Return the connected components under the undirected edges, in node order."""
        representatives: dict[str, str] = {}
        members: dict[str, list[str]] = {}
        for name in self.parents:
            if name not in representatives:
                representatives |= dict.fromkeys(
                    find_reachable_nodes([name], self.neighbours.__getitem__), name
                )
            members.setdefault(representatives[name], []).append(name)
        return list(members.values())

    def find_descendants(self, name: str) -> set[str]:
        """Return the nodes reachable from `name` by a partially directed path with at least one arrow."""
        members = find_reachable_nodes([name], self.neighbours.__getitem__)
        children = (child for member in members for child in self.children[member])
        return set(
            find_reachable_nodes(children, lambda node: [*self.children[node], *self.neighbours[node]])
        )

    def find_determined_nodes(self, conditioning_set: Collection[str]) -> set[str]:
        """Return `conditioning_set` and the nodes that it determines (Geiger, Verma and Pearl 1990)."""
        candidates = set(self.deterministic_nodes).difference(conditioning_set)
        random_nodes = self.parents.keys() - candidates - set(conditioning_set)
        undetermined = find_reachable_nodes(
            random_nodes, lambda node: candidates.intersection(self.children[node])
        )
        return self.parents.keys() - undetermined

    def _build_adjacency(self, pairs: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
        adjacency: dict[str, list[str]] = {name: [] for name in self.parents}
        for source, target in dict.fromkeys(pairs):
            adjacency[source].append(target)
        return adjacency


def find_reachable_nodes(
    sources: Iterable[str], get_successors: Callable[[str], Iterable[str]]
) -> KeysView[str]:
    """Return the nodes reachable from `sources`, in depth-first preorder."""
    visited: dict[str, None] = {}
    stack = list(sources)[::-1]
    while stack:
        if (name := stack.pop()) not in visited:
            visited[name] = None
            stack += list(get_successors(name))[::-1]
    return visited.keys()


def find_active_path(
    graph: ChainGraph, start: str, end: str, conditioning_set: Collection[str]
) -> list[str] | None:
    """Return an active path from `start` to `end`, such as `a -> b <- c`, or None if they are separated.

    This searches for an active route (Studený 1998, "Bayesian networks from the point of view of chain
    graphs"). One exists if and only if the endpoints are connected in the moral graph of the ancestral set.
    """
    determined_nodes = graph.find_determined_nodes({*conditioning_set, *graph.always_conditioned})
    if start in determined_nodes or end in determined_nodes:
        return None
    predecessors: dict[SearchState, tuple[SearchState, EdgeSymbol] | None] = {(start, "free"): None}
    queue = deque(predecessors)
    while queue:
        state = queue.popleft()
        if state[0] == end and state[1] != "collider":
            path = [end]
            while predecessor := predecessors[state]:
                state, edge = predecessor
                path += [edge, state[0]]
            return _route_to_path(path[::-1])
        for edge, next_state in _iter_transitions(graph, state, determined_nodes):
            if next_state not in predecessors:
                predecessors[next_state] = state, edge
                queue.append(next_state)
    return None


def _iter_transitions(graph: ChainGraph, state: SearchState, determined: set[str]) -> Iterator[Transition]:
    name, section = state
    if section != "entered":
        yield from (("<-", (parent, "free")) for parent in graph.parents[name] if parent not in determined)
    if section != "collider":
        for child in graph.children[name]:
            yield "->", (child, "collider" if child in determined else "entered")
    for neighbour in graph.neighbours[name]:
        if neighbour not in determined:
            yield "--", (neighbour, section)
        elif section != "free":
            yield "--", (neighbour, "collider")


def _route_to_path(route: list[str]) -> list[str]:
    """Remove each subroute of `route` from a collider to a conditioned descendant and back."""
    path = route[:1]
    node_indices = {route[0]: 0}
    for edge, name in zip(route[1::2], route[2::2], strict=True):
        index = node_indices.get(name, len(path))
        if edge == "<-" and path[index : index + 2] == [name, "->"]:
            del path[index + 1 :]
        else:
            path += [edge, name]
            node_indices[name] = len(path) - 1
    return path
