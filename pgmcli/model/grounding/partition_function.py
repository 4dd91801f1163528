"""Builds the log normaliser of a Markov field symbolically, by bucket elimination (Dechter 1999)."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pgmcli.discrete.network import Indices, Network
from pgmcli.expr.analysis.dependence import find_access
from pgmcli.expr.analysis.intervals import RangeAnalysis
from pgmcli.expr.graph import Axes, Axis, Expr, get_shape, iota, make_data
from pgmcli.expr.ops.arithmetic import add_all
from pgmcli.expr.ops.indexing import logsumexp, restrict, take
from pgmcli.model.grounding.ground import PlatedTerm, StateRanges, ground_terms

MAX_VARIABLES = 1000
MAX_ELIMINATION_COST = 4_000_000  # total table entries per log-density evaluation


@dataclass(frozen=True)
class PriorField:
    """Represents a Markov field in which no element is observed."""

    state_ranges: StateRanges
    terms: Sequence[PlatedTerm]

    def to_network(self) -> Network:
        return ground_terms(self.terms, self.state_ranges, RangeAnalysis()).to_network()


@dataclass(frozen=True)
class _Message:
    log_values: Expr
    scope: tuple[int, ...]
    axes: Axes  # one per variable in `scope`, or a single joint-state axis if `is_joint`
    is_joint: bool = False


def build_log_normaliser(field: PriorField) -> PlatedTerm | None:
    """Return the log normaliser per independent replicate of `field`, or None if it is too costly."""
    from pgmcli.discrete.elimination_order import find_elimination_order

    batch_axes = tuple(axis for axis in next(iter(field.state_ranges)).axes if _is_batch_axis(field, axis))
    grounding = ground_terms(field.terms, field.state_ranges, RangeAnalysis(), batch_axes)
    if grounding.variable_count > MAX_VARIABLES:
        return None
    sizes, messages = grounding.sizes, []
    for table in grounding.tables:
        indices = np.ndindex(get_shape(table.element_axes))
        for index, scope in zip(indices, table.scopes.tolist(), strict=True):
            log_values = restrict(table.log_values, dict(zip(table.element_axes, index, strict=True)))
            messages.append(_Message(log_values, tuple(scope), table.state_axes))
    order = find_elimination_order(sizes, [tuple(dict.fromkeys(message.scope)) for message in messages])
    if order.total_entries > MAX_ELIMINATION_COST:
        return None
    for variable_id in map(int, order.variables):
        bucket = [message for message in messages if variable_id in message.scope]
        messages = [message for message in messages if variable_id not in message.scope]
        messages.append(_eliminate_variable(bucket, variable_id, sizes))
    return add_all(message.log_values for message in messages), batch_axes


def _is_batch_axis(field: PriorField, axis: Axis) -> bool:
    if any(axis not in variable.axes for variable in field.state_ranges):
        return False
    accesses = ((find_access(log_term, field.state_ranges, (axis,)), axes) for log_term, axes in field.terms)
    return all(access and access[axis] is iota(axis) and axis in axes for access, axes in accesses)


def _eliminate_variable(bucket: Sequence[_Message], variable_id: int, sizes: Indices) -> _Message:
    """Sum `variable_id` out of `bucket`. The result has one joint-state axis, to limit loop nesting."""
    remaining_ids = tuple({i: None for message in bucket for i in message.scope if i != variable_id})
    all_ids = [*remaining_ids, variable_id]
    state_grids = dict(zip(all_ids, np.indices(sizes[all_ids].tolist()), strict=True))
    joint_axis = Axis("states", int(np.prod(sizes[list(remaining_ids)])))
    state_axis = Axis("state", int(sizes[variable_id]), static=sizes[variable_id] < 8)
    axes = (joint_axis, state_axis) if remaining_ids else (state_axis,)

    def broadcast_message(message: _Message) -> Expr:
        indices = [state_grids[variable] for variable in message.scope]
        indices = [np.ravel_multi_index(indices, sizes[list(message.scope)])] if message.is_joint else indices
        index_exprs = (make_data(index, axes) for index in indices)
        return take(message.log_values, dict(zip(message.axes, index_exprs, strict=True)))

    log_values = logsumexp(add_all(map(broadcast_message, bucket)), [state_axis])
    return _Message(log_values, remaining_ids, (joint_axis,), is_joint=True)
