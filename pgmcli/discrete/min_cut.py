"""Finds the MAP assignment of a submodular binary field by min-cut (Greig, Porteous and Seheult 1989)."""

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array
from scipy.sparse.csgraph import breadth_first_order, maximum_flow

from pgmcli.discrete.network import Array, Indices, Network
from pgmcli.discrete.simplify import reduce_network
from pgmcli.discrete.solver import ImpossibleEvidenceError

Mask = NDArray[np.bool_]

MAX_CAPACITY = 2**29  # SciPy's capacities are 32-bit, and an arc's is added to its reverse arc's
ROUNDOFF = 1e-13  # smaller differences of log potentials are ties
MAX_LOG_RATIO = 1e9  # a larger pairwise log ratio would round away the unary terms


def find_map_by_min_cut(network: Network) -> Indices | None:
    """Return a MAP assignment, or None unless `network` is binary, pairwise and submodular."""
    if (network.cardinalities > 2).any():
        return None
    network = reduce_network(network, {})
    graph = _build_flow_graph(network)
    if graph is None:
        return None
    states = _find_min_cut(graph)[:-2].astype(np.intp)
    for block in network.blocks:
        if not np.isfinite(block.log_tables).all():
            log_potentials = block.log_tables[np.arange(len(block.log_tables)), *states[block.scopes].T]
            if np.isinf(log_potentials).any():
                raise ImpossibleEvidenceError
    return states


def _build_flow_graph(network: Network) -> csr_array | None:
    """Build the graph of Kolmogorov and Zabih (2004). Source (state 1) and sink are the last vertices."""
    n = len(network.cardinalities)
    log_odds = np.zeros(n)
    arcs: list[tuple[Indices, Indices, Array]] = []
    for block, log_tables in zip(network.blocks, _clip_log_tables(network), strict=True):
        columns, table_count = block.scopes.T, len(block.scopes)
        if len(columns) > 2:
            return None
        if len(columns) == 1:
            np.add.at(log_odds, columns[0], log_tables[:, 1] - log_tables[:, 0])
        elif len(columns) == 2:
            (f00, f01), (f10, f11) = log_tables.transpose(1, 2, 0)
            lower, upper = f10 - f00, f11 - f01
            if (lower - upper > 10 * ROUNDOFF).any() or (abs(f11 - f00) > MAX_LOG_RATIO).any():
                return None
            # Any value in [lower, upper] is valid; an even split keeps large penalties out of `log_odds`.
            unary = np.clip((f11 - f00) / 2, lower, upper)
            np.add.at(log_odds, columns[0], np.broadcast_to(unary, table_count))
            np.add.at(log_odds, columns[1], np.broadcast_to(f11 - f00 - unary, table_count))
            arcs.append((columns[0], columns[1], np.broadcast_to((unary - lower).clip(0), table_count)))
            arcs.append((columns[1], columns[0], np.broadcast_to(upper - unary, table_count)))
    variables, prefers_one = np.arange(n), log_odds > 0
    arcs.append((np.where(prefers_one, n, variables), np.where(prefers_one, variables, n + 1), abs(log_odds)))
    tails, heads, capacities = zip(*arcs, strict=True)
    ends = np.concatenate(tails, dtype=np.int32), np.concatenate(heads, dtype=np.int32)
    return csr_array((np.concatenate(capacities), ends), (n + 2, n + 2))


def _clip_log_tables(network: Network) -> list[Array]:
    """Replace -inf with a finite penalty that exceeds the sum of all other log potentials."""
    all_tables = [block.log_tables for block in network.blocks]
    if all(np.isfinite(table).all() for table in all_tables):
        return all_tables
    maxima = [abs(table[np.isfinite(table)]).max(initial=0) for table in all_tables]
    scale = sum(len(block.scopes) * maximum for block, maximum in zip(network.blocks, maxima, strict=True))
    return [np.maximum(table, -4 * scale - 1) for table in all_tables]


def _find_min_cut(graph: csr_array, tolerance: float | None = None) -> Mask:
    """Return a mask of the source side of a minimum cut of `graph`, by capacity scaling.

    Capacities are rounded down to integers, which leaves a duality gap. No minimum cut crosses an arc whose
    residual capacity exceeds the gap. That assigns most vertices, and the others are cut again at a finer
    scale until the gap is within `tolerance`.
    """
    n = graph.shape[0]
    source, sink = n - 2, n - 1
    max_capacity = graph.data.max(initial=0)
    if tolerance is None:
        tolerance = ROUNDOFF * min(max_capacity, 1)
    if max_capacity <= tolerance:
        return np.arange(n) == source
    quantum = 2 ** np.ceil(np.log2(max_capacity)) / MAX_CAPACITY  # a power of two, so that scaling is exact
    capacities = (graph.data / quantum).astype(np.int32)
    flow = maximum_flow(csr_array((capacities, graph.indices, graph.indptr), graph.shape), source, sink).flow
    residual = graph - csr_array((flow.data * quantum, flow.indices, flow.indptr), graph.shape)
    source_mask = _find_reachable(residual, residual.data >= quantum, source)
    duality_gap = float(source_mask @ (residual @ ~source_mask))
    if duality_gap <= tolerance:
        return source_mask
    in_source = _find_reachable(residual, residual.data > duality_gap, source)
    transpose = residual.T.tocsr()
    in_sink = _find_reachable(transpose, transpose.data > duality_gap, sink)
    undecided = np.flatnonzero(~(in_source | in_sink))
    new_indices = np.where(in_source, len(undecided), len(undecided) + 1)
    new_indices[undecided] = np.arange(len(undecided))
    outgoing, incoming = residual[undecided].tocoo(), transpose[undecided].tocoo()
    from_source = in_source[incoming.col]
    tails = np.r_[outgoing.row, new_indices[incoming.col[from_source]]]
    heads = np.r_[new_indices[outgoing.col], incoming.row[from_source]]
    residual_capacities = np.r_[outgoing.data, incoming.data[from_source]]
    contracted_graph = csr_array((residual_capacities, (tails, heads)), (len(undecided) + 2,) * 2)
    np.minimum(contracted_graph.data, 2 * duality_gap, out=contracted_graph.data)
    return _find_min_cut(contracted_graph, tolerance)[new_indices]


def _find_reachable(graph: csr_array, arc_mask: Mask, start: int) -> Mask:
    """Search from `start`. Arcs outside `arc_mask` are redirected to it, which is faster than removal."""
    subgraph = csr_array((graph.data, np.where(arc_mask, graph.indices, start), graph.indptr), graph.shape)
    is_reachable = np.zeros(graph.shape[0], bool)
    is_reachable[breadth_first_order(subgraph, start, return_predecessors=False)] = True
    return is_reachable
