"""Lowers look-ups by label, such as `a[county]`, `a['Hennepin']` and `w[z, :]`."""

import math
from dataclasses import replace

import numpy as np

from pgmcli.errors import InputError, format_names, suggest_name
from pgmcli.expr import graph
from pgmcli.expr.evaluate import evaluate_fixed
from pgmcli.expr.graph import Axis, Expr, iota, make_data, merge_axes, substitute, to_expr
from pgmcli.expr.ops.arithmetic import and_all, equal, floor, minimum, where
from pgmcli.expr.ops.indexing import reduce_max, reduce_sum, restrict, take
from pgmcli.frontend.lowering.expressions import Lowering
from pgmcli.labels import format_label
from pgmcli.model import values
from pgmcli.model.plates import Plate, broadcast_plates, find_square_plates, format_plates, merge_plates
from pgmcli.model.values import Column, Labelled, Numeric, Value, make_label, to_labelled, to_numeric
from pgmcli.spec.expression.ast import Name, NumberLiteral, Subscript, Syntax

LARGE_LABEL_COUNT = 100_000
MAX_CHECKED_CASES = 10_000_000  # elements times discrete states, when checking for unknown labels


def lower_lookup(lowering: Lowering, syntax: Subscript) -> Value:
    target = values.infer_column_type(lowering.lower_value(syntax.target), syntax.target.location)
    plates = target.plates
    if len(syntax.indices) != len(plates):
        hint = "write `:` for each plate that is not indexed" if len(syntax.indices) < len(plates) else ""
        count_text = f"{len(syntax.indices)} {'index' if len(syntax.indices) == 1 else 'indices'}"
        message = f"the subscript has {count_text}, but the value is indexed by {format_plates(plates)}"
        raise InputError(message, syntax.location, hint)
    is_ordered = isinstance(syntax.target, Name) and syntax.target.name in lowering.scope.explicitly_plated
    if len(plates) - len(find_square_plates(plates)) > 1 and not is_ordered:
        hint = "declare the value as a node, and list its plates under `plate`"
        message = f"the order of {format_plates(plates)} is not declared for the indexed value"
        raise InputError(message, syntax.location, hint)
    indices: dict[Axis, Expr] = {}
    result_plates: list[tuple[Plate, ...]] = []
    index_plates = []
    invalid_mask = to_expr(0)
    for plate, index in zip(plates, syntax.indices, strict=True):
        if index is None and plate.row_plate and plate.row_plate.axis in indices:  # a matrix row is a vector
            indices[plate.axis] = iota(plate.row_plate.axis)
            result_plates.append((plate.row_plate,))
            continue
        if index is None:
            result_plates.append((plate,))
            continue
        value = make_label(index.text) if isinstance(index, NumberLiteral) else lowering.lower_value(index)
        value = to_numeric(value, index.location) if _is_numeric_index(value, plate) else value
        indices[plate.axis] = compute_plate_indices(value, plate, index)
        if not _check_labels_exist(lowering, value, indices[plate.axis], plate, index):
            invalid_mask = invalid_mask | (indices[plate.axis] < 0)
        result_plates.append(value.plates)
        index_plates.append(value.plates)
    is_literal_index = all(index.literal is not None for index in indices.values())
    result = (restrict if is_literal_index else take)(target.expr, indices)
    kept_plates = tuple(plate for plate in plates if plate.axis not in indices)
    broadcast_plates(syntax.location, kept_plates, *index_plates)
    return replace(target, expr=where(invalid_mask, math.nan, result), plates=merge_plates(*result_plates))


def _is_numeric_index(value: Value, plate: Plate) -> bool:
    """Return whether `value` is a long column of valid integer labels, needing no text comparison."""
    if not isinstance(value, Column) or not _is_large_lookup(value.table.row_count, plate):
        return False
    offsets = value.table.get_numbers(value.name, strict=False) - int(plate.labels[0])
    return bool(np.all((offsets >= 0) & (offsets < plate.declared_size) & (offsets == np.floor(offsets))))


def _is_large_lookup(lookup_count: int, plate: Plate) -> bool:
    return plate.is_consecutive and min(lookup_count, plate.declared_size) > LARGE_LABEL_COUNT


def compute_plate_indices(value: Value, plate: Plate, index: Syntax) -> Expr:
    """Return the index in `plate` of each label of `value`, or -1 for an unknown label."""
    if plate.original_size and isinstance(value, Column):  # a reduced scope checks only sizes
        return minimum(to_labelled(value).expr, plate.size - 1)
    if not isinstance(value, Numeric):
        return values.find_label_indices(to_labelled(value), plate.labels)
    if value.expr.is_fixed and not _is_large_lookup(graph.count_elements(value.expr.axes), plate):
        numbers, codes = np.unique(evaluate_fixed(value.expr), return_inverse=True)
        indices = make_data(codes, value.expr.axes) if value.expr.literal is None else to_expr(0)
        labels = [format_label(number) for number in numbers]
        return values.find_label_indices(Labelled(indices, value.plates, labels, by_value=True), plate.labels)
    if plate.label_values is None:
        hint = f"index with labels, as in `where(condition, '{plate.labels[0]}', '{plate.labels[-1]}')`"
        message = f"the index is numeric, but the labels of `{plate.name}` are {format_names(plate.labels)}"
        raise InputError(message, index.location, hint)
    if np.array_equal(plate.label_values, plate.label_values[0] + np.arange(plate.size)):
        indices = value.expr - float(plate.label_values[0])
        return where((indices >= 0) & (indices < plate.size) & equal(indices, floor(indices)), indices, -1)
    axis = Axis(plate.name, plate.size)
    is_match = equal(make_data(plate.label_values, [axis]), value.expr)
    return reduce_sum(where(is_match, iota(axis) + 1, 0), [axis]) - 1


def _check_labels_exist(lowering: Lowering, value: Value, indices: Expr, plate: Plate, index: Syntax) -> bool:
    """Reject a label of `value` that is not in `plate`. Return False if it cannot be checked statically."""
    state_exprs = {}
    for variable in graph.find_inputs(indices, *lowering.guards):
        if bounds := lowering.scope.state_ranges.get(variable):
            state_exprs[variable] = iota(Axis("state", bounds[1] - bounds[0] + 1)) + bounds[0]
    indices, label_expr, *guards = substitute(
        [indices, values.get_label_expr(value), *lowering.guards], state_exprs
    )
    guard_mask = and_all(guard for guard in guards if guard.is_fixed)
    guard_axes = graph.drop_axes(guard_mask.axes, merge_axes(indices.axes, label_expr.axes))
    unknown_mask = (indices < 0) & reduce_max(guard_mask, guard_axes)
    axes = merge_axes(unknown_mask.axes, label_expr.axes)
    if not unknown_mask.is_fixed or (state_exprs and graph.count_elements(axes) > MAX_CHECKED_CASES):
        return False
    invalid_indices = np.argwhere(np.atleast_1d(evaluate_fixed(unknown_mask, axes)))
    if len(invalid_indices):
        element_index = tuple(map(int, invalid_indices[0][: len(axes)]))
        label = float(evaluate_fixed(label_expr, axes)[element_index])
        element = dict(zip(axes, element_index, strict=True))
        raise make_unknown_label_error(value, label, element, plate, index)
    return True


def make_unknown_label_error(
    value: Value, code: float, element: dict[Axis, int], plate: Plate, index: Syntax
) -> InputError:
    if isinstance(value, Column) and code < 0:
        location = value.table.locate_cell(element[value.plate.axis], value.name)
        message = f"column `{value.name}` is empty in this row, but a label of plate `{plate.name}`"
        return InputError(f"{message} is required", location)
    label = format_label(code) if isinstance(value, Numeric) else to_labelled(value).labels[int(code)]
    hint = suggest_name(label, plate.labels[:1000]) if plate.label_values is None else ""
    hint = hint or f"its labels are {format_names(plate.labels)}"
    if isinstance(value, Column):
        location = value.table.locate_cell(element[value.plate.axis], value.name)
        message = f"column `{value.name}` has `{label}`, which is not a label of plate `{plate.name}`"
        return InputError(message, location, hint)
    row_locations = [
        p.table.locate_cell(element[p.axis]) for p in value.plates if p.table and p.axis in element
    ]
    row_suffix = f" (for the row at {row_locations[0]})" if row_locations else ""
    return InputError(f"plate `{plate.name}` has no label `{label}`{row_suffix}", index.location, hint)
