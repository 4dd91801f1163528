"""Reduces a network by evidence and prunes barren variables, without changing query results."""

import itertools
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from pgmcli.discrete.network import FactorBlock, Indices, Network


def reduce_network(network: Network, evidence: Mapping[int, int]) -> Network:
    """Return `network` reduced by `evidence`, with no variable repeated in a scope.

    Variables keep their indices. An observed variable has cardinality 1, and occurs in no scope.
    """
    fixed_states = np.where(network.cardinalities == 1, 0, -1)
    fixed_states[list(evidence)] = list(evidence.values())
    nonempty_blocks = (block for block in network.blocks if len(block.scopes))
    blocks = [reduced for block in nonempty_blocks for reduced in _reduce_block(block, fixed_states)]
    return Network(np.where(fixed_states < 0, network.cardinalities, 1), blocks)


def _reduce_block(block: FactorBlock, fixed_states: Indices) -> Iterator[FactorBlock]:
    scopes = block.scopes
    has_repeats = any((a == b).any() for a, b in itertools.combinations(scopes.T, 2))
    if not has_repeats and fixed_states[scopes].max(initial=-1) < 0:
        yield block
        return
    positions = np.arange(scopes.shape[1], dtype=np.int8)
    # For each scope position, the first position with the same variable, or -1 if its state is fixed.
    sources = np.tile(positions, (len(scopes), 1))
    for position in positions[-2::-1]:
        sources[scopes == scopes[:, position, None]] = position
    sources[fixed_states[scopes] >= 0] = -1
    is_unchanged = (sources == positions).all(axis=1)
    if is_unchanged.any():
        yield _select_tables(block, is_unchanged)
    changed_rows = np.flatnonzero(~is_unchanged)
    changed_rows = changed_rows[np.lexsort(sources[changed_rows].T)]
    group_starts = 1 + np.flatnonzero(np.diff(sources[changed_rows], axis=0).any(axis=1))
    for rows in np.split(changed_rows, group_starts):
        source = sources[rows[0]]
        free_positions = positions[source == positions]
        table_indices = rows if len(block.log_tables) > 1 else np.zeros(len(rows), np.intp)
        state_ranges = (np.arange(block.log_tables.shape[1 + position]) for position in free_positions)
        table_indices, *grids = np.ix_(table_indices, *state_ranges)
        grid_by_position = dict(zip(free_positions, grids, strict=True))
        fixed_grids = fixed_states[scopes[rows].T].reshape(len(source), *table_indices.shape)
        states = [grid_by_position[first] if first >= 0 else fixed_grids[i] for i, first in enumerate(source)]
        is_conditional = block.is_conditional and bool(source[-1] == positions[-1])
        log_tables = block.log_tables[table_indices, *states]
        yield FactorBlock(scopes[rows][:, free_positions], log_tables, is_conditional)


def _select_tables(block: FactorBlock, mask: np.ndarray) -> FactorBlock:
    log_tables = block.log_tables[mask] if len(block.log_tables) > 1 else block.log_tables
    return FactorBlock(block.scopes[mask], log_tables, block.is_conditional)


def prune_barren_variables(network: Network, query_variables: Iterable[int]) -> Network:
    """Remove the barren variables (Shachter 1986) of a reduced `network`, leaving them one state each."""
    if not any(block.is_conditional for block in network.blocks):
        return network
    occurrences = np.concatenate([block.scopes.ravel() for block in network.blocks])
    counts = np.bincount(occurrences, minlength=len(network.cardinalities))
    counts[list(query_variables)] += len(occurrences) + 1
    leaves = np.flatnonzero(counts == 1).tolist()
    if not leaves:
        return network
    use_counts = counts.tolist()
    cpd_blocks = [block for block in network.blocks if block.is_conditional]
    scope_by_child = {scope[-1]: scope for block in cpd_blocks for scope in block.scopes.tolist()}
    is_barren = np.zeros(len(use_counts), bool)
    while leaves:
        if scope := scope_by_child.get(leaves.pop()):
            is_barren[scope[-1]] = True
            for parent in scope[:-1]:
                use_counts[parent] -= 1
                if use_counts[parent] == 1:
                    leaves.append(parent)
    blocks = [
        _select_tables(b, ~is_barren[b.scopes[:, -1]]) if b.is_conditional else b for b in network.blocks
    ]
    cardinalities = np.where(is_barren, 1, network.cardinalities)
    return Network(cardinalities, [block for block in blocks if len(block.scopes)])
