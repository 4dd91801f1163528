"""Lowers deterministic nodes that depend on their own earlier elements to a scan."""

import math
from collections.abc import Mapping

import numpy as np

from pgmcli.errors import InputError, Location
from pgmcli.expr.evaluate import evaluate_fixed
from pgmcli.expr.graph import Expr, find_dependents, make_data, substitute, to_expr, toposort
from pgmcli.expr.ops.indexing import Take, take
from pgmcli.expr.ops.scan import Scan, get_states, make_carry
from pgmcli.frontend.builtins.series import RowGroups
from pgmcli.model.missing import is_cross_element


def lower_recurrence(formulas: Mapping[Expr, Expr], groups: RowGroups, location: Location) -> list[Expr]:
    """Solve the recurrence `formulas`, which maps the placeholder of each node to its formula.

    A formula may use the current element only of the placeholders that precede it.
    """
    axis = groups.axis
    # After this loop, placeholders denote only earlier elements; `current_values` has the current ones.
    current_values: dict[Expr, Expr] = {}
    for placeholder, formula in formulas.items():
        lag_nodes = {node: node for node in toposort([formula]) if _is_lag(node, formulas, groups)}
        (current_values[placeholder],) = substitute([formula], current_values | lag_nodes)
    histories: dict[Expr, list[Expr]] = {x: [] for x in formulas}  # carries at lags 1, 2, ...
    dependent_nodes, rewritten_nodes = find_dependents(current_values.values(), formulas), {}

    def is_in_scan_body(node: Expr) -> bool:
        return node in dependent_nodes and not _is_lag(node, formulas, groups)

    # The scan visits the rows in group order, so that every lag is a constant number of steps.
    to_scan_order = {} if groups.is_contiguous else {axis: make_data(groups.row_order, [axis])}
    from_scan_order = {} if groups.is_contiguous else {axis: make_data(groups.ranks, [axis])}
    for node in toposort(current_values.values(), is_in_scan_body):
        if node not in dependent_nodes:
            rewritten_nodes[node] = take(node, to_scan_order)
        elif is_in_scan_body(node):
            if is_cross_element(node, axis):
                raise _make_irregular_lag_error(location)
            rewritten_nodes[node] = node.op(*(rewritten_nodes[arg] for arg in node.args))
        else:
            assert isinstance(node.op, Take)
            placeholder, indices = node.args[0], dict(zip(node.op.axes, node.args[1:], strict=True))
            lag, history = _infer_lag(indices.pop(axis), groups, location), histories[placeholder]
            if not dependent_nodes.isdisjoint(indices.values()):
                raise _make_irregular_lag_error(location)
            history += [make_carry(*placeholder.axes) for _ in range(lag - len(history))]
            indices = {index_axis: take(index, to_scan_order) for index_axis, index in indices.items()}
            rewritten_nodes[node] = take(history[lag - 1], indices)
    carries = [state for history in histories.values() for state in history]
    outputs, next_states = [rewritten_nodes[value] for value in current_values.values()], []
    for output, history in zip(outputs, histories.values(), strict=True):
        next_states += [output, *history][: len(history)]
    scan = Scan(axis, tuple(carries))(*[to_expr(math.nan)] * len(carries), *next_states)
    solutions = substitute(outputs, dict(zip(carries, get_states(scan), strict=True)))
    return [take(value, from_scan_order) for value in solutions]


def _is_lag(node: Expr, placeholders: Mapping[Expr, Expr], groups: RowGroups) -> bool:
    return isinstance(node.op, Take) and node.args[0] in placeholders and groups.axis in node.op.axes


def _infer_lag(index: Expr, groups: RowGroups, location: Location) -> int:
    if index.is_fixed and index.axes == (groups.axis,):
        rows = evaluate_fixed(index).astype(np.intp)
        lags = np.unique((groups.ranks - groups.ranks[rows.clip(0, len(rows) - 1)])[rows >= 0])
        if not len(lags):  # the lag exceeds every group's length, so only `fill` is used
            return 1
        if len(lags) == 1 and lags[0] > 0:
            return int(lags[0])
    raise _make_irregular_lag_error(location)


def _make_irregular_lag_error(location: Location) -> InputError:
    hint = "apply `shift` to the node itself, with the same `within` each time"
    return InputError("a recurrence can use only earlier elements at a constant lag", location, hint)
