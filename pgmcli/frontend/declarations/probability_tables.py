"""Builds conditional probability tables, which have one row per combination of parent states."""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from pgmcli.distributions import Categorical
from pgmcli.distributions.base import SUM_TOLERANCE
from pgmcli.errors import Diagnostics, InputError, Location, format_names, suggest_name
from pgmcli.expr.evaluate import evaluate_fixed
from pgmcli.expr.graph import Axis, Expr, make_data, to_expr
from pgmcli.expr.ops.arithmetic import add_all
from pgmcli.expr.ops.indexing import select_item, stack, take
from pgmcli.frontend.declarations.distributions import DistributionBuilder
from pgmcli.labels import IntegerLabels, find_labels
from pgmcli.model.plates import flatten_index
from pgmcli.model.values import Labelled, Numeric, to_labelled
from pgmcli.spec.expression.ast import Name
from pgmcli.spec.records import Identifier, NodeSpec, TableRow


def build_table_distribution(spec: NodeSpec, builder: DistributionBuilder) -> Categorical:
    assert spec.states and spec.table
    axis = Axis(spec.name, len(spec.states), static=True)
    p = lower_table(spec.table, spec.given, builder, spec.location, axis, _check_probabilities)
    return Categorical(axis, p=p)


def lower_table(
    table: Sequence[TableRow],
    parent_tokens: Sequence[Identifier],
    builder: DistributionBuilder,
    location: Location,
    axis: Axis,
    check_row: Callable[[TableRow, Sequence[Expr], str], None],
) -> Expr:
    """Return the row of `table` that the states of `parent_tokens` select, as a vector on `axis`."""
    parents = [_lower_parent(token, builder) for token in parent_tokens]
    diagnostics = Diagnostics()
    rows: dict[tuple[int, ...], list[Expr]] = {}
    for row in table:
        with diagnostics.catch_errors():
            key = _parse_row_key(row, parent_tokens, parents)
            if key in rows:
                states = ", ".join(state.text for state in row.states)
                message = f"the table of `{builder.node_name}` has a duplicate row for `{states}`"
                raise InputError(message, row.location)
            rows[key] = builder.lower_arguments(row.entries)
            check_row(row, rows[key], builder.node_name)
    diagnostics.raise_errors()
    state_counts = [len(parent.labels) for parent in parents]
    combinations = itertools.product(*map(range, state_counts))
    if len(rows) < math.prod(state_counts):
        missing_key = next(key for key in combinations if key not in rows)
        states = ", ".join(parent.labels[i] for parent, i in zip(parents, missing_key, strict=True))
        raise InputError(f"the table of `{builder.node_name}` has no row for `{states}`", location)
    index = flatten_index((parent.expr for parent in parents), state_counts, to_expr(0))
    return _select_row(index, [rows[key] for key in combinations], axis)


def _select_row(index: Expr, rows: Sequence[Sequence[Expr]], axis: Axis) -> Expr:
    literals = [[entry.literal for entry in row] for row in rows]
    if any(None in row for row in literals):
        return select_item(index, [stack(row, axis) for row in rows])
    row_axis = Axis("row", len(rows))
    return take(make_data(np.array(literals), [row_axis, axis]), {row_axis: index})


def _lower_parent(token: Identifier, builder: DistributionBuilder) -> Labelled:
    name = Name(token.location, token.text)
    value = builder.lowering.lower_value(name)
    if isinstance(value, Numeric):
        state_ranges = builder.lowering.scope.state_ranges
        if value.expr not in state_ranges:
            raise InputError(f"`{token.text}` has no states, so it cannot index a table", token.location)
        min_state, max_state = state_ranges[value.expr]
        value = Labelled(value.expr - min_state, value.plates, IntegerLabels(range(min_state, max_state + 1)))
    labelled_value = to_labelled(value)
    builder.bind_to_plates(Numeric(labelled_value.expr, labelled_value.plates), name)
    return labelled_value


def _parse_row_key(row: TableRow, tokens: Sequence[Identifier], parents: list[Labelled]) -> tuple[int, ...]:
    key = []
    for state, token, parent in zip(row.states, tokens, parents, strict=True):
        (state_index,) = find_labels([state.text], parent.labels, by_value=parent.by_value)
        if state_index < 0:
            hint = suggest_name(state.text, parent.labels) or f"its states are {format_names(parent.labels)}"
            raise InputError(f"`{state.text}` is not a state of `{token.text}`", state.location, hint)
        key.append(state_index)
    return tuple(key)


def _check_probabilities(row: TableRow, entries: Sequence[Expr], node_name: str) -> None:
    for entry, syntax in zip(entries, row.entries, strict=True):
        values = np.ravel(evaluate_fixed(entry) if entry.is_fixed else [])
        if (invalid_values := values[~((values >= 0) & (values <= 1))]).size:
            detail = f"must be between 0 and 1, but is {invalid_values[0]:.7g}"
            raise InputError(f"a probability of `{node_name}` {detail}", syntax.location)
    row_sum = add_all(entries)
    if row_sum.is_fixed:
        sums = np.ravel(evaluate_fixed(row_sum))
        worst_sum = sums[np.argmax(abs(sums - 1))]
        if abs(worst_sum - 1) > SUM_TOLERANCE:
            states = ", ".join(state.text for state in row.states)
            description = f"the row `{states}`" if states else "the table"
            message = f"{description} of `{node_name}` sums to {worst_sum:.7g}, not 1"
            raise InputError(message, row.location, "probabilities are never rescaled")
