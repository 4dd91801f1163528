"""Implements bucket elimination (Dechter 1999), upward in log space and downward in probabilities.

Log space cannot underflow, even with conflicting evidence. The downward pass multiplies only conditional
probabilities, so any value that underflows there is negligible.
"""

import bisect
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from pgmcli.discrete.elimination_order import EliminationOrder
from pgmcli.discrete.network import Array, Indices, Network, add_tables, marginalise_table

MAX_STORED_ENTRIES = 2**26  # beyond this, the downward pass recomputes tables
MIN_FLOAT = np.finfo(float).min

Messages = dict[int, Array]  # keyed by the index of the sending bucket
Reduction = Callable[[Array], Array]  # over the first axis; may overwrite the table
Factor = tuple[list[int], Array]  # a scope, as bucket indices, and its log table
Step = tuple[int, Array, float]  # a bucket's index, its table, and its message's log normaliser


class ImpossibleEvidenceError(Exception):
    """Raised if every assignment consistent with the evidence has probability zero."""


@dataclass(slots=True)
class Bucket:
    """The factors of one elimination step. Axes are in elimination order, so `variable` is first."""

    variable: int
    scope: list[int] = field(default_factory=list)  # as bucket indices
    shape: tuple[int, ...] = ()
    tables: list[Array] = field(default_factory=list)
    children: list[int] = field(default_factory=list)
    message_shape: tuple[int, ...] = ()  # aligned with the parent's axes


@np.errstate(over="ignore", under="ignore")
def _sum_out(table: Array) -> Array:
    """Return the log-sum-exp over axis 0, and overwrite `table` with the conditional probabilities."""
    log_max = _maximise_first_axis(table)
    table -= np.maximum(log_max, MIN_FLOAT)
    total = np.exp(table, out=table).sum(axis=0, keepdims=True)
    table /= np.maximum(total, 1, out=total)  # below 1 only if it is 0 and `log_max` is -inf
    log_max += np.log(total, out=total)
    return log_max


def _maximise_first_axis(table: Array) -> Array:
    return table.max(axis=0, keepdims=True)


class BucketTree:
    """The bucket tree of a reduced network. Variables with one state have no bucket."""

    def __init__(self, network: Network, order: EliminationOrder) -> None:
        self._variable_count = len(network.cardinalities)
        variables = [variable for variable in order.variables if network.cardinalities[variable] > 1]
        self._buckets = list(map(Bucket, variables))
        self._indices = range(len(variables))
        self._variables = np.array(variables, np.intp)
        bucket_indices = np.zeros(self._variable_count, np.intp)
        bucket_indices[variables] = self._indices
        self._log_constant = 0.0
        assigned_tables: list[list[Factor]] = [[] for _ in variables]
        for block in network.blocks:
            log_tables = np.broadcast_to(block.log_tables, (len(block.scopes), *block.log_tables.shape[1:]))
            if not block.scopes.shape[1]:
                self._log_constant += float(log_tables.sum())
                continue
            scopes = bucket_indices[block.scopes]
            axis_orders = scopes.argsort().tolist()
            for scope, axes, table in zip(scopes.tolist(), axis_orders, log_tables, strict=True):
                assigned_tables[min(scope)].append((scope, table.transpose(axes)))
        if self._log_constant == -math.inf:
            raise ImpossibleEvidenceError
        self._connect_buckets(assigned_tables, network.cardinalities[variables].tolist())
        self._entry_offsets = [0, *itertools.accumulate(math.prod(bucket.shape) for bucket in self._buckets)]

    def _connect_buckets(self, assigned_tables: list[list[Factor]], sizes: list[int]) -> None:
        for index, (bucket, tables) in enumerate(zip(self._buckets, assigned_tables, strict=True)):
            children = [self._buckets[child] for child in bucket.children]
            scopes = [scope for scope, _ in tables] + [child.scope[1:] for child in children]
            bucket.scope = sorted({index}.union(*scopes))
            bucket.shape = tuple(sizes[i] for i in bucket.scope)
            shapes = [tuple([sizes[i] if i in scope else 1 for i in bucket.scope]) for scope in scopes]
            bucket.tables = [table.reshape(shape) for (_, table), shape in zip(tables, shapes, strict=False)]
            for child, shape in zip(children, shapes[len(tables) :], strict=True):
                child.message_shape = shape
            if len(bucket.scope) > 1:
                self._buckets[bucket.scope[1]].children.append(index)

    def compute_log_z(self) -> float:
        messages: Messages = {}
        shifts = (self._eliminate_bucket(index, messages, _sum_out)[1] for index in self._indices)
        return self._log_constant + math.fsum(shifts)

    def calibrate(self) -> tuple[float, dict[int, Array]]:
        """Return the log partition function and the marginal of every variable."""
        marginals, shifts = {}, []
        separators: Messages = {}
        for index, belief, shift in self._iter_downward(self._indices, {}, _sum_out):
            bucket = self._buckets[index]
            shifts.append(shift)
            if index in separators:
                belief *= separators.pop(index).reshape(bucket.shape[1:])
            marginal = belief.reshape(len(belief), -1).sum(axis=1)
            marginals[bucket.variable] = marginal / marginal.sum()
            for child in bucket.children:
                separators[child] = marginalise_table(belief, self._buckets[child].message_shape)
        return self._log_constant + math.fsum(shifts), marginals

    def find_map_assignment(self) -> Indices:
        states = np.zeros(len(self._buckets), np.intp)
        for index, table, _ in self._iter_downward(self._indices, {}, _maximise_first_axis):
            states[index] = table[:, *states[self._buckets[index].scope[1:]]].argmax()
        return self._reorder_states(states)

    def draw_assignments(self, draw_count: int, rng: np.random.Generator) -> Indices:
        states = np.zeros((len(self._buckets), draw_count), np.intp)
        for index, table, _ in self._iter_downward(self._indices, {}, _sum_out):
            conditional = table[:, *states[self._buckets[index].scope[1:]]]
            cdf = conditional.reshape(len(table), math.prod(conditional.shape[1:])).cumsum(axis=0)
            states[index] = (cdf[:-1] <= rng.random(draw_count) * cdf[-1]).sum(axis=0)
        return self._reorder_states(states).T

    def _reorder_states(self, bucket_states: Indices) -> Indices:
        states = np.zeros((self._variable_count, *bucket_states.shape[1:]), np.intp)
        states[self._variables] = bucket_states
        return states

    def _eliminate_bucket(self, index: int, messages: Messages, reduce: Reduction) -> tuple[Array, float]:
        """Send the message of bucket `index`, and return its table and the message's log normaliser."""
        bucket = self._buckets[index]
        table = add_tables(bucket.tables + [messages.pop(child) for child in bucket.children], bucket.shape)
        message = reduce(table)
        shift = float(message.max())
        if shift == -math.inf:
            raise ImpossibleEvidenceError
        if not math.isfinite(shift):
            raise FloatingPointError(
                f"the log message of a bucket must be finite, but its maximum is {shift}"
            )
        if bucket.message_shape:
            message -= shift
            messages[index] = message.reshape(bucket.message_shape)
        return table, shift

    def _iter_downward(self, indices: range, messages: Messages, reduce: Reduction) -> Iterator[Step]:
        """Yield buckets in reverse, checkpointing for O(log n) memory (Binder, Murphy and Russell 1997)."""
        start_offset, end_offset = self._entry_offsets[indices.start], self._entry_offsets[indices.stop]
        if end_offset - start_offset <= MAX_STORED_ENTRIES or len(indices) == 1:
            stack = [(index, *self._eliminate_bucket(index, messages, reduce)) for index in indices]
            while stack:
                yield stack.pop()
            return
        middle_offset = (start_offset + end_offset) // 2
        middle = bisect.bisect(self._entry_offsets, middle_offset, indices.start + 1, indices.stop - 1)
        first_half, second_half = range(indices.start, middle), range(middle, indices.stop)
        midpoint_messages = dict(messages)
        for index in first_half:
            self._eliminate_bucket(index, midpoint_messages, reduce)
        yield from self._iter_downward(second_half, midpoint_messages, reduce)
        yield from self._iter_downward(first_half, messages, reduce)
