"""Extracts a small subnetwork. If it is intractable, so is the full network, which need not be built."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pgmcli.discrete.network import Network
from pgmcli.expr.graph import Axis, Data, count_elements, iota, make_data, toposort
from pgmcli.expr.ops.indexing import restrict
from pgmcli.model.grounding.tables import ElementRead, Grounding, GroundTable
from pgmcli.model.nodes import Node

LARGE_VARIABLE_COUNT = 1_000_000  # building and rejecting a larger network would take over 1 GB
MAX_SUBTABLE_ELEMENTS = 2**18  # per table


def is_large(latent_nodes: Sequence[Node]) -> bool:
    return sum(node.size for node in latent_nodes) > LARGE_VARIABLE_COUNT


def build_subnetwork(grounding: Grounding, latent_nodes: Sequence[Node]) -> Network:
    blocks = [_truncate_table(table).to_block({}) for table in grounding.tables if table.reads]
    variable_ids = np.unique(np.concatenate([np.empty(0, np.intp), *(b.scopes.ravel() for b in blocks)]))
    blocks = [replace(block, scopes=np.searchsorted(variable_ids, block.scopes)) for block in blocks]
    return Network(grounding.compute_observed_sizes(latent_nodes, variable_ids), blocks)


def _truncate_table(table: GroundTable) -> GroundTable:
    """Truncate each element axis of `table`, giving the unused budget of short axes to longer ones."""
    truncated_axes: dict[Axis, Axis] = {}
    for axis_index, axis in enumerate(sorted(table.element_axes, key=lambda axis: axis.size)):
        budget = MAX_SUBTABLE_ELEMENTS / count_elements(truncated_axes.values())
        side_length = budget ** (1 / (len(table.element_axes) - axis_index))
        truncated_axes[axis] = Axis(axis.name, min(axis.size, math.ceil(side_length)))
    index_maps = {axis: iota(short_axis) for axis, short_axis in truncated_axes.items()}
    if len(truncated_axes) == 1 and _is_data_indexed(table):
        # Edges are unordered; keep those of the lowest variable ids.
        ((axis, short_axis),) = truncated_axes.items()
        rows = np.argpartition(table.scopes.max(axis=1), short_axis.size - 1)[: short_axis.size]
        index_maps = {axis: make_data(np.sort(rows), [short_axis])}
    reads = tuple(ElementRead(r.span, tuple(restrict(i, index_maps) for i in r.indices)) for r in table.reads)
    axes = tuple(truncated_axes[axis] for axis in table.element_axes)
    return replace(table, log_values=restrict(table.log_values, index_maps), reads=reads, element_axes=axes)


def _is_data_indexed(table: GroundTable) -> bool:
    """Return whether in-memory data determine which elements `table` reads."""
    nodes = toposort(index for read in table.reads for index in read.indices)
    return any(isinstance(node.op, Data) and node.axes == table.element_axes for node in nodes)
