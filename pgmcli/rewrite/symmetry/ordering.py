"""Selects one labelling of a symmetric mixture, by an ordering constraint on its components."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from pgmcli.distributions import Univariate
from pgmcli.expr.graph import Array, Axis, Expr, get_shape
from pgmcli.expr.ops.arithmetic import and_all, mask_log_prob
from pgmcli.expr.ops.indexing import take
from pgmcli.labels import format_element_names
from pgmcli.model import ModelIR, Node
from pgmcli.model.nodes import ExtraTerm
from pgmcli.model.plates import get_plate_axes
from pgmcli.rewrite.symmetry.permutations import Swap, Transposition, apply_swap

MAX_KEY_ELEMENTS = 1000  # the maximum size of a node that supplies an ordering key


@dataclass(frozen=True)
class KeyElement:
    """One element x of `node`, or 1 - x if `is_complement`."""

    node: Node
    index: tuple[int, ...]  # along the node's axes
    is_complement: bool = False

    @property
    def expr(self) -> Expr:
        value = take(self.node.expr, dict(zip(self.node.axes, self.index, strict=True)))
        return 1 - value if self.is_complement else value

    @property
    def name(self) -> str:
        node, plate_axes = self.node, get_plate_axes(self.node.plates)
        multi_index = [[self.index[node.axes.index(axis)]] for axis in plate_axes]
        flat_index = np.ravel_multi_index(multi_index, get_shape(plate_axes)) if plate_axes else None
        name = format_element_names(node.name, [plate.labels for plate in node.plates], flat_index)[0]
        return f"1 - {name}" if self.is_complement else name


@dataclass(frozen=True)
class OrderingKey:
    """Quantities that `swaps` can permute arbitrarily, so that every order has equal posterior mass."""

    quantities: tuple[KeyElement, ...]
    swaps: tuple[Swap, ...]  # the swaps that permute `quantities`

    @property
    def axis(self) -> Axis | None:
        """The axis along which `quantities` form one complete node, if that node can be `ordered`."""
        node = self.quantities[0].node
        if len(self.quantities) != node.size or len(node.axes) != 1 or not isinstance(node.dist, Univariate):
            return None
        if any(quantity.node is not node or quantity.is_complement for quantity in self.quantities):
            return None
        return None if any(x.axes and not x.is_fixed for x in node.dist.get_arguments()) else node.axes[0]

    @property
    def note(self) -> str:
        moves = (move for swap in self.swaps for move in swap)
        plate = next((move.plate for move in moves if isinstance(move, Transposition)), None)
        subject = f"the components of `{plate.name}`" if plate else "the components of a mixture"
        if plate and len(self.quantities) < plate.size:
            subject = f"{len(self.quantities)} of {subject}"
        if self.axis:
            ordering = f"in increasing order of `{self.quantities[0].node.name}`"
        else:
            ordering = f"so that `{' < '.join(quantity.name for quantity in self.quantities)}`"
        return f"{subject} can swap labels, so they are relabelled {ordering}"


def find_ordering_keys(swaps: Sequence[Swap], sampled_nodes: Mapping[Expr, Node]) -> Iterator[OrderingKey]:
    """Yield a key for each orbit of `swaps` in which no swap exchanges more than one pair."""
    quantities: dict[float, KeyElement] = {}
    tags: dict[Expr, Array] = {}
    for variable, node in sampled_nodes.items():
        is_eligible = not (node.dist.is_discrete or node.is_observed or node.ordered_axis)
        if is_eligible and node.size <= MAX_KEY_ELEMENTS:
            node_tags = np.arange(node.size, dtype=np.float64) + len(quantities) + 1
            tags[variable] = node_tags.reshape(1, *get_shape(node.axes))
            for tag, index in zip(node_tags.tolist(), np.ndindex(get_shape(node.axes)), strict=True):
                quantities[tag] = KeyElement(node, index)
                quantities[1 - tag] = KeyElement(node, index, is_complement=True)
    permutations: list[dict[float, float]] = []
    for swap in swaps:
        swapped_tags = apply_swap(swap, tags)
        pairs = (pair for key in tags for pair in zip(tags[key].flat, swapped_tags[key].flat, strict=True))
        mapping: dict[float, float] = {source: target for source, target in pairs if source != target}
        permutations.append(mapping | {1 - source: 1 - target for source, target in mapping.items()})
    visited_tags: set[float] = set()
    for tag in quantities:
        if tag > 0 and tag not in visited_tags:
            orbit, frontier = {tag}, {tag}
            while frontier:
                frontier = {mapping[x] for mapping in permutations for x in frontier & mapping.keys()} - orbit
                orbit |= frontier
            visited_tags |= orbit
            moved_counts = [len(orbit & permutation.keys()) for permutation in permutations]
            if max(moved_counts, default=0) == 2:
                orbit_quantities = tuple(quantities[x] for x in sorted(orbit, key=lambda x: (x <= 0, x)))
                yield OrderingKey(orbit_quantities, tuple(itertools.compress(swaps, moved_counts)))


def impose_ordering(model: ModelIR, key: OrderingKey) -> ModelIR:
    """Return `model` constrained so that the quantities of `key` are in ascending order."""

    def rebuild_model(order: int) -> ModelIR:
        rebuilt_model = model.rebuild(order)
        nodes = rebuilt_model.nodes
        quantities = tuple(replace(quantity, node=nodes[quantity.node.name]) for quantity in key.quantities)
        return impose_ordering(rebuilt_model, replace(key, quantities=quantities))

    scope, node = replace(model.scope, notes=[*model.scope.notes, key.note]), key.quantities[0].node
    if axis := key.axis:
        nodes = {**model.nodes, node.name: replace(model.nodes[node.name], ordered_axis=axis)}
        return replace(model, scope=scope, rebuild=rebuild_model, nodes=nodes)
    is_ascending = and_all(low.expr <= high.expr for low, high in itertools.pairwise(key.quantities))
    log_density = mask_log_prob(is_ascending, math.lgamma(len(key.quantities) + 1))
    parents = tuple(dict.fromkeys(quantity.node.name for quantity in key.quantities))
    constraint = ExtraTerm(f"the order of {node.name}", log_density, (), node.location, parents)
    return replace(model, scope=scope, rebuild=rebuild_model, extra_terms=(*model.extra_terms, constraint))
