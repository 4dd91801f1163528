"""Selects the nodes that a run reports, and the primary parameters among them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from pgmcli.expr.analysis.intervals import RangeAnalysis
from pgmcli.expr.evaluate import evaluate_fixed
from pgmcli.expr.graph import Array, Axis, Expr
from pgmcli.expr.ops.indexing import restrict, unravel_indices
from pgmcli.labels import format_element_names
from pgmcli.model import ModelIR, Node
from pgmcli.model.plates import get_plate_axes
from pgmcli.target.draws import NodeDraws
from pgmcli.target.recovery import OutputSpec

MAX_PRIMARY_SIZE = 32
FALLBACK_ELEMENT_COUNT = 8  # primary elements, if every node exceeds `MAX_PRIMARY_SIZE`


@dataclass(frozen=True, eq=False)
class ReportedNode:
    node: Node
    is_discrete: bool
    flat_indices: NDArray[np.intp] | None = None  # the reported subset, in C order of the plates

    @property
    def size(self) -> int:
        return self.node.size if self.flat_indices is None else len(self.flat_indices)

    @property
    def is_circular(self) -> bool:
        return self.node.distribution is not None and self.node.distribution.is_circular

    @cached_property
    def output(self) -> OutputSpec:
        return self.select_elements(self.node.expr)

    def select_elements(self, expr: Expr) -> OutputSpec:
        """Restrict `expr`, which is indexed by the node's plates, to the reported elements."""
        axes = get_plate_axes(self.node.plates)
        if self.flat_indices is None or not axes:
            return expr, axes
        return restrict(expr, self._indices), self._indices[axes[0]].axes

    @cached_property
    def _indices(self) -> dict[Axis, Expr]:
        assert self.flat_indices is not None
        axis = Axis("reported", len(self.flat_indices))
        return unravel_indices(self.flat_indices, get_plate_axes(self.node.plates), axis)

    def list_element_names(self) -> list[str]:
        return format_element_names(self.node.name, [p.labels for p in self.node.plates], self.flat_indices)

    def to_node_draws(self, draws: Array) -> NodeDraws:
        node = self.node
        return NodeDraws(
            node.name,
            tuple(plate.name for plate in node.plates),
            tuple(plate.labels for plate in node.plates),
            draws,
            self.flat_indices,
            is_latent=node.variable is not None,
            is_discrete=self.is_discrete,
            states=node.state_labels,
            is_circular=self.is_circular,
            label=node.label,
            unit=node.unit,
        )


def select_reported_nodes(
    model: ModelIR, ranges: RangeAnalysis
) -> tuple[list[ReportedNode], list[ReportedNode]]:
    """Return the primary parameters of `model`, and all nodes that the summary includes."""
    report = model.spec.report
    requested_nodes = [model.nodes[token.text] for token in report.parameters or ()]
    saved_names = {token.text for token in report.save}
    nodes = model.declared_nodes
    unknown = (n for n in nodes if n.kind == "deterministic" or not (n.variable is None or n.is_observed))
    small_nodes = [node for node in unknown if node.size <= MAX_PRIMARY_SIZE and not node.has_table_plate]
    primary_nodes = dict.fromkeys(requested_nodes or small_nodes)
    entries = {}
    for node in nodes:
        is_scalar = node.kind == "deterministic" and not node.plates
        if node in primary_nodes or node.variable is not None or node.name in saved_names or is_scalar:
            is_discrete = not ranges.is_continuous(node.expr)
            entries[node] = ReportedNode(node, is_discrete, _find_unobserved_indices(node))
    primary = [entries[node] for node in primary_nodes]
    latents = [entry for entry in entries.values() if entry.node.variable is not None]
    return primary or _select_spaced_elements(latents), list(entries.values())


def _find_unobserved_indices(node: Node) -> NDArray[np.intp] | None:
    if node.observation is None or node.variable is None:
        return None
    return np.flatnonzero(evaluate_fixed(node.observation.latent_mask, get_plate_axes(node.plates)))


def _select_spaced_elements(latents: list[ReportedNode]) -> list[ReportedNode]:
    offsets = np.cumsum([0, *(entry.size for entry in latents)])
    indices = np.unique(np.linspace(0, offsets[-1] - 1, FALLBACK_ELEMENT_COUNT).round().astype(np.intp))
    selection = []
    for entry, start, end in zip(latents, offsets, offsets[1:], strict=False):
        if len(offsets := indices[(start <= indices) & (indices < end)] - start):
            flat_indices = offsets if entry.flat_indices is None else entry.flat_indices[offsets]
            selection.append(ReportedNode(entry.node, entry.is_discrete, flat_indices))
    return selection
