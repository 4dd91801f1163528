"""Selects an elimination order: the cheapest of several min-fill and bandwidth-reducing orders."""

import functools
import heapq
import itertools
import math
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from pgmcli.discrete.network import Indices
from pgmcli.limits import MAX_TABLE_ENTRIES

MAX_SUBGRAPH_TABLE = MAX_TABLE_ENTRIES * 2**4  # has a margin, since min-fill may do worse on a subgraph
MAX_TABLE_BITS = 40  # a greedy search aborts at a table of this log2 size, which is always intractable
SUBGRAPH_SIZE = 4000  # variables that a greedy search processes at once
GREEDY_COST = 3000  # the time of a greedy search per variable, in table entries summed
IMPORT_COST = 20_000_000  # the time to import `scipy.sparse.csgraph`, in the same units
MAX_RESTARTS = 24
MAX_RESTART_GAIN = 100  # an upper estimate of the cost ratio that restarts can save
MAX_RESTART_VARIABLES = 12_000  # over all restarts, so that an intractable graph fails fast


@dataclass(frozen=True, eq=False)
class EliminationOrder:
    """An order and its costs, which for a fixed order are bounds, tight if every prefix is connected."""

    variables: Sequence[int]
    max_entries: int  # of the largest table
    total_entries: int  # of all tables


def find_elimination_order(
    sizes: Sequence[int] | Indices, scopes: Iterable[Sequence[int]]
) -> EliminationOrder:
    by_length: dict[int, list[Sequence[int]]] = {}
    for scope in scopes:
        by_length.setdefault(len(scope), []).append(scope)
    stacks = [np.array(group, np.intp) for group in by_length.values()]
    return find_stacked_order(np.asarray(sizes, np.intp), stacks)


def find_stacked_order(sizes: Indices, stacks: Iterable[Indices]) -> EliminationOrder:
    """Return an elimination order for `stacks` of scopes, each indexed `[table, position]`."""
    if not len(sizes):
        return EliminationOrder([], 1, 0)
    pairs = [stack.T[[a, b]] for stack in stacks for a, b in itertools.combinations(range(stack.shape[1]), 2)]
    edges = np.concatenate([np.empty((2, 0), np.intp), *pairs], axis=1)
    edges = edges[:, (edges[0] != edges[1]) & (sizes[edges] > 1).all(axis=0)]
    return _search_cached(sizes.astype(np.intp).tobytes(), edges.astype(np.intp).tobytes())


@functools.lru_cache(maxsize=4)
def _search_cached(sizes: bytes, edges: bytes) -> EliminationOrder:
    """Cache the search, since method selection, the MAP query and calibration order the same graph."""
    return _search_orders(np.frombuffer(sizes, np.intp), np.frombuffer(edges, np.intp).reshape(2, -1))


def _search_orders(sizes: Indices, edges: Indices) -> EliminationOrder:
    n = len(sizes)
    best_order = _evaluate_order(sizes, edges, np.arange(n))
    if n > SUBGRAPH_SIZE:
        if best_order.total_entries > GREEDY_COST * n:
            best_order = _select_cheaper(best_order, _order_by_cuthill_mckee(sizes, edges))
        if best_order.max_entries <= MAX_TABLE_ENTRIES and best_order.total_entries <= GREEDY_COST * n:
            return best_order
        # A subgraph's treewidth is at most the graph's, so min-fill failing on a subgraph is sufficient.
        subgraph_order = _order_by_min_fill(*_extract_subgraph(sizes, edges))
        if subgraph_order is None or subgraph_order.max_entries > MAX_SUBGRAPH_TABLE:
            return best_order
    greedy_order = _order_by_min_fill(sizes, edges)
    best_order = _select_cheaper(best_order, greedy_order)
    if n <= SUBGRAPH_SIZE and best_order.total_entries > IMPORT_COST:
        best_order = _select_cheaper(best_order, _order_by_cuthill_mckee(sizes, edges))
    if greedy_order is None or greedy_order.total_entries > MAX_RESTART_GAIN * best_order.total_entries:
        return best_order
    for seed in range(1, min(MAX_RESTARTS, MAX_RESTART_VARIABLES // n) + 1):
        if best_order.total_entries < seed * GREEDY_COST * n:
            break
        restart_order = _order_by_min_fill(sizes, edges, random.Random(seed), best_order.total_entries)
        best_order = _select_cheaper(best_order, restart_order)
    return best_order


def _select_cheaper(best_order: EliminationOrder, candidate: EliminationOrder | None) -> EliminationOrder:
    orders = (best_order,) if candidate is None else (candidate, best_order)
    return min(orders, key=lambda order: (max(order.max_entries, MAX_TABLE_ENTRIES), order.total_entries))


def _evaluate_order(sizes: Indices, edges: Indices, variables: Indices) -> EliminationOrder:
    """Bound the cost of the order `variables`: each is in the frontier from its first neighbour's step."""
    n = len(sizes)
    rank = np.empty(n, np.intp)
    rank[variables] = np.arange(n)
    entry_rank = rank.copy()
    np.minimum.at(entry_rank, edges[0], rank[edges[1]])
    np.minimum.at(entry_rank, edges[1], rank[edges[0]])
    log_sizes = np.log2(sizes)
    bit_changes = np.bincount(entry_rank, log_sizes, n) - log_sizes[variables]
    frontier_bits = np.cumsum(bit_changes) + log_sizes[variables]
    max_bits = float(frontier_bits.max())
    total_bits = max_bits + math.log2(np.exp2(frontier_bits - max_bits).sum())
    return EliminationOrder(
        variables.tolist(), _compute_integer_exp2(max_bits), _compute_integer_exp2(total_bits)
    )


def _compute_integer_exp2(bits: float) -> int:
    shift = max(0, int(bits) - 30)
    return round(2 ** (bits - shift)) << shift


def _order_by_cuthill_mckee(sizes: Indices, edges: Indices) -> EliminationOrder:
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import reverse_cuthill_mckee

    graph = csr_array((np.ones(edges.shape[1], bool), tuple(edges)), (len(sizes), len(sizes)))
    return _evaluate_order(sizes, edges, reverse_cuthill_mckee(graph)[::-1].astype(np.intp))


def _extract_subgraph(sizes: Indices, edges: Indices) -> tuple[Indices, Indices]:
    """Return a breadth-first subgraph around a high-degree variable. Hubs are added last, for locality."""
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import breadth_first_order

    n = len(sizes)
    is_hub = np.bincount(edges.ravel(), minlength=n) > math.isqrt(SUBGRAPH_SIZE)
    local_edges = edges[:, ~is_hub[edges].any(axis=0)]
    degrees = np.bincount(local_edges.ravel(), minlength=n)
    roots = np.flatnonzero(degrees == degrees.max())
    graph = csr_array((np.ones(local_edges.shape[1]), tuple(local_edges)), (n, n))
    bfs_order = breadth_first_order(graph, roots[len(roots) // 2], directed=False, return_predecessors=False)
    vertices = np.union1d(bfs_order[:SUBGRAPH_SIZE], np.flatnonzero(is_hub)[: SUBGRAPH_SIZE // 8])
    new_indices = np.full(n, -1)
    new_indices[vertices] = np.arange(len(vertices))
    new_edges = new_indices[edges]
    return sizes[vertices], new_edges[:, (new_edges >= 0).all(axis=0)]


def _order_by_min_fill(
    cardinalities: Indices, edges: Indices, rng: random.Random | None = None, max_total: float = math.inf
) -> EliminationOrder | None:
    """Order by weighted min-fill (Koller and Friedman 2009, section 9.4.3.2), jittered by `rng`."""
    sizes: list[int] = cardinalities.tolist()
    get_size = sizes.__getitem__
    adjacency: list[set[int]] = [set() for _ in sizes]
    for a, b in zip(*edges.tolist(), strict=True):
        adjacency[a].add(b)
        adjacency[b].add(a)
    weights = [sum(map(get_size, neighbours)) for neighbours in adjacency]
    jitter = [1 + rng.random() / 2 if rng else 1 for _ in sizes]

    def compute_fill(variable: int) -> float:
        neighbours = adjacency[variable]
        if len(neighbours) > MAX_TABLE_BITS:
            return math.inf
        # Subtract `sizes[a]`, since `a` is not in its own adjacency set.
        fill = sum(sizes[a] * (sum(map(get_size, neighbours - adjacency[a])) - sizes[a]) for a in neighbours)
        return fill // 2

    def add_edge(a: int, b: int) -> set[int]:
        """Add the edge from `a` to `b`, and return the common neighbours, whose fill decreases."""
        common_neighbours = adjacency[a] & adjacency[b]
        common_weight = sum(map(get_size, common_neighbours))
        for neighbour in common_neighbours:
            fills[neighbour] -= sizes[a] * sizes[b]
        for u, v in ((a, b), (b, a)):
            fills[u] += sizes[v] * (weights[u] - common_weight)
            weights[u] += sizes[v]
            adjacency[u].add(v)
        return common_neighbours

    def build_entry(variable: int) -> tuple[float, int, int]:
        return fills[variable] * jitter[variable], len(adjacency[variable]), variable

    fills = [compute_fill(variable) for variable in range(len(sizes))]
    heap_entries = {variable: build_entry(variable) for variable in range(len(sizes))}
    heap = sorted(heap_entries.values())
    variables, max_entries, total_entries = [], 1, 0
    while heap_entries:
        variable = (entry := heapq.heappop(heap))[-1]
        if heap_entries.get(variable) is not entry:
            continue
        del heap_entries[variable]
        neighbours = adjacency[variable]
        entry_count = sizes[variable] * math.prod(map(get_size, neighbours))
        variables.append(variable)
        max_entries, total_entries = max(max_entries, entry_count), total_entries + entry_count
        if entry_count > 2**MAX_TABLE_BITS or total_entries > max_total:
            return None
        stale_variables = set(neighbours)
        for a in neighbours if fills[variable] else ():
            for b in neighbours - adjacency[a] - {a}:
                stale_variables |= add_edge(a, b)
        for a in neighbours:
            adjacency[a].remove(variable)
            weights[a] -= sizes[variable]
            fills[a] -= sizes[variable] * (weights[a] - weights[variable] + sizes[a])
        for a in stale_variables - {variable}:
            if fills[a] == math.inf:
                fills[a] = compute_fill(a)
            heap_entries[a] = build_entry(a)
            heapq.heappush(heap, heap_entries[a])
    return EliminationOrder(variables, max_entries, total_entries)
