"""Defines factor tables over elements of discrete variables. Plate-sized arrays are built lazily."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pgmcli.discrete.network import FactorBlock, Indices, Network
from pgmcli.errors import InputError, format_names
from pgmcli.expr.evaluate import evaluate, evaluate_fixed
from pgmcli.expr.graph import Array, Axes, Expr, broadcast_axes, count_elements, get_shape
from pgmcli.expr.ops.indexing import to_index
from pgmcli.model.nodes import Node
from pgmcli.model.plates import flatten_index


@dataclass(frozen=True)
class VariableSpan:
    """Describes the consecutive ids, in C order from `start`, of one variable's elements."""

    start: int
    axes: Axes
    state_count: int


@dataclass(frozen=True)
class ElementRead:
    """Describes the variable element that each element of a table reads."""

    span: VariableSpan
    indices: tuple[Expr, ...]  # one per axis of `span`

    def compute_variable_ids(self, target_axes: Axes) -> Indices:
        axes, zeros = self.span.axes, np.zeros(get_shape(target_axes), np.intp)
        indices = map(to_index, (evaluate_fixed(i, target_axes) for i in self.indices), axes, strict=True)
        return self.span.start + flatten_index(indices, get_shape(axes), zeros).ravel()


@dataclass(frozen=True)
class GroundTable:
    log_values: Expr
    reads: tuple[ElementRead, ...] = ()
    element_axes: Axes = ()
    state_axes: Axes = ()  # one per read
    node_names: tuple[str, ...] = ()

    @property
    def axes(self) -> Axes:
        return (*self.element_axes, *self.state_axes)

    @cached_property
    def scopes(self) -> Indices:
        """Return the variable ids, indexed as `[element, read]`."""
        columns = [read.compute_variable_ids(self.element_axes) for read in self.reads]
        return np.stack(columns, axis=1) if columns else np.empty((1, 0), np.intp)

    def to_block(self, values: Mapping[Expr, Array]) -> FactorBlock:
        is_shared = set(self.element_axes).isdisjoint(self.log_values.axes)
        axes = self.state_axes if is_shared else self.axes
        log_values = broadcast_axes(evaluate([self.log_values], values)[0], self.log_values.axes, axes)
        if self.log_values.is_fixed and not (log_values < math.inf).all():
            hint = "check for log(0), 1/0 or 0 * inf, and guard it as in `where(s > 0, s * log(s), 0)`"
            message = f"a factor or density of {format_names(self.node_names)} is NaN or +inf in some state"
            raise InputError(message, hint=hint)
        log_tables = np.fmax(log_values, -math.inf).reshape(-1, *get_shape(self.state_axes))
        return FactorBlock(self.scopes, log_tables)


@dataclass(frozen=True)
class Grounding:
    spans: Mapping[Expr, VariableSpan]
    tables: Sequence[GroundTable]

    @cached_property
    def sizes(self) -> Indices:
        state_counts = np.array([span.state_count for span in self.spans.values()], np.intp)
        return np.repeat(state_counts, [count_elements(span.axes) for span in self.spans.values()])

    @cached_property
    def variable_ids(self) -> Mapping[Expr, Indices]:
        """Return the network id of each element of each variable."""
        return {
            variable: span.start + np.arange(count_elements(span.axes)).reshape(get_shape(span.axes))
            for variable, span in self.spans.items()
        }

    @property
    def variable_count(self) -> int:
        return sum(count_elements(span.axes) for span in self.spans.values())

    def to_network(self, values: Mapping[Expr, Array] | None = None) -> Network:
        return Network(self.sizes, [table.to_block(values or {}) for table in self.tables])

    def compute_observed_sizes(self, nodes: Iterable[Node], variable_ids: Indices) -> Indices:
        """Return the state counts of `variable_ids`; an observed element, which no table uses, has 1."""
        starts = [span.start for span in self.spans.values()]
        state_counts = np.array([span.state_count for span in self.spans.values()], np.intp)
        sizes = state_counts[np.searchsorted(starts, variable_ids, side="right") - 1]
        for node in nodes:
            if node.observation and node.variable is not None and (span := self.spans.get(node.variable)):
                offsets = variable_ids - span.start
                (node_indices,) = np.nonzero((offsets >= 0) & (offsets < count_elements(span.axes)))
                latent_mask = evaluate_fixed(node.observation.latent_mask, span.axes)
                sizes[node_indices[latent_mask.flat[offsets[node_indices]] == 0]] = 1
        return sizes
