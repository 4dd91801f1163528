"""Traces which input elements, especially missing or unparsable ones, an expression depends on."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import reduce

import numpy as np
from numpy.typing import NDArray

from pgmcli.errors import InputError
from pgmcli.expr.evaluate import evaluate_fixed
from pgmcli.expr.graph import Axis, Expr, drop_axes, get_shape, iota, make_data, to_expr, toposort
from pgmcli.expr.ops.arithmetic import logical_and, logical_or, maximum, where
from pgmcli.expr.ops.elementwise import Operation
from pgmcli.expr.ops.indexing import CumulativeSum, Reduce, Take, reduce_max, take, to_index
from pgmcli.expr.ops.scan import Scan, State, make_carry
from pgmcli.labels import NA_TEXTS
from pgmcli.model.plates import flatten_index
from pgmcli.model.values import Column, DataArray, Source


def make_missing_value_error(source: Source, flat_index: int) -> InputError:
    """Build the error for the missing value at `flat_index` (zero-based, C order) of `source`."""
    if isinstance(source, Column):
        return _make_missing_cell_error(source, flat_index)
    return _make_missing_element_error(source, flat_index)


def _make_missing_element_error(array: DataArray, flat_index: int) -> InputError:
    axes, mask = array.numeric.axes, array.array_file.mask
    axis_indices = dict(zip(axes, np.unravel_index(flat_index, get_shape(axes)), strict=True))
    index = tuple(int(axis_indices[plate.axis]) for plate in array.plates)
    labels = ",".join(plate.labels[i] for plate, i in zip(array.plates, index, strict=True))
    status = f"masked by {mask.file}" if mask and mask.values[index] == 0 else "missing"
    message = f"`{array.name}[{labels}]` is {status}, but the model requires its value"
    hint = "only the elements of an `observed` array can be missing"
    return InputError(message, array.array_file.locate_element(index), hint)


def _make_missing_cell_error(column: Column, row_index: int) -> InputError:
    cell_text = column.table.get_cell(column.name, row_index)
    status = f"missing (`{cell_text}`)" if cell_text else "empty"
    hint = f"supply a value, or exclude the row with `where: not is_missing({column.name})`"
    if cell_text in NA_TEXTS and not column.table.is_numeric(column.name):
        hint += f"; if `{cell_text}` is a label, declare a plate with `levels: {column.name}`"
    message = f"column `{column.name}` is {status} in this row, but the model requires its value"
    return InputError(message, column.table.locate_cell(row_index, column.name), hint)


def iter_missing_masks(source: Source) -> Iterator[tuple[Expr, NDArray[np.bool_]]]:
    """Yield each IR leaf of `source` that has missing values, with its missing-value mask."""
    if source.numeric is not None and (missing_mask := np.isnan(evaluate_fixed(source.numeric))).any():
        yield source.numeric, missing_mask
    codes = source.codes if isinstance(source, Column) else None
    if codes is not None and (missing_mask := evaluate_fixed(codes) < 0).any():
        yield codes, missing_mask


def build_element_numbers(leaf: Expr) -> Expr:
    """Return the one-based, C-order flat index of each element of `leaf`."""
    return flatten_index(map(iota, leaf.axes), get_shape(leaf.axes), to_expr(0)) + 1


def trace_missing_dependency(root: Expr, leaf: Expr, missing_mask: NDArray[np.bool_]) -> Expr:
    """Return, per element of `root`, the one-based index of a missing `leaf` value it uses, or 0."""
    flat_indices = np.arange(1, missing_mask.size + 1).reshape(missing_mask.shape)
    return propagate_max_tag(root, {leaf: make_data(np.where(missing_mask, flat_indices, 0), leaf.axes)})


def propagate_max_tag(root: Expr, leaf_tags: Mapping[Expr, Expr]) -> Expr:
    """Return, per element of `root`, the maximum of the `leaf_tags` that it depends on, or 0."""
    zero, tags = to_expr(0), dict(leaf_tags)
    tagged_nodes = set(leaf_tags)
    nodes = toposort([root])
    for node in nodes:
        if not tagged_nodes.isdisjoint(node.args):
            tagged_nodes.add(node)
    for scan_op in (node.op for node in tagged_nodes if isinstance(node.op, Scan)):
        tags |= {state: make_carry(*state.axes) for state in scan_op.carries}
    for node in nodes:
        arg_tags = [tags.get(arg, zero) for arg in node.args]
        if any(tag is not zero for tag in arg_tags):
            op = node.op
            if isinstance(op, Scan):  # the tags satisfy their own recurrence
                tags[node] = replace(op, carries=tuple(tags[state] for state in op.carries))(*arg_tags)
            else:
                tags[node] = op(*arg_tags) if isinstance(op, State) else _propagate_tags(node, arg_tags)
    return tags.get(root, zero)


def is_cross_element(node: Expr, axis: Axis) -> bool:
    """Return whether the operation of `node` combines or permutes elements along `axis`."""
    op = node.op
    if isinstance(op, Take | Reduce):
        return axis in (op.axes if isinstance(op, Take) else (*op.reduced_axes, *op.target_axes))
    is_elementwise = isinstance(op, Operation) or (isinstance(op, CumulativeSum) and op.axis is not axis)
    return not is_elementwise and any(axis in arg.axes for arg in node.args)


def _propagate_tags(node: Expr, tags: list[Expr]) -> Expr:
    op, args = node.op, node.args
    if op is where and args[0].is_fixed:
        return maximum(tags[0], where(args[0], tags[1], tags[2]))
    if op in (logical_and, logical_or):  # a fixed operand can determine the result by itself
        fixed_operands = ((arg, tag) for arg, tag in zip(args, tags, strict=True) if arg.is_fixed)
        short_circuits = (~tag & (~arg if op is logical_and else arg) for arg, tag in fixed_operands)
        return where(reduce(logical_or, short_circuits, to_expr(0)), 0, maximum(*tags))
    if isinstance(op, Take):
        indices = dict(zip(op.axes, args[1:], strict=True))
        fixed_indices = {axis: index for axis, index in indices.items() if index.is_fixed}
        tags[0] = take(reduce_max(tags[0], drop_axes(indices, fixed_indices)), fixed_indices)
    max_tag = reduce(maximum, tags)
    if isinstance(op, Operation | Take):
        return max_tag
    if isinstance(op, Reduce):
        return _compute_group_max(node, op, max_tag)
    if isinstance(op, CumulativeSum) and not op.reverse and max_tag.is_fixed:
        cumulative_max = np.maximum.accumulate(evaluate_fixed(max_tag, node.axes), node.axes.index(op.axis))
        return make_data(cumulative_max, node.axes)
    return reduce_max(max_tag, max_tag.axes)


def _compute_group_max(node: Expr, op: Reduce, tags: Expr) -> Expr:
    if not op.target_axes or not all(operand.is_fixed for operand in (tags, *node.args[1:])):
        return reduce_max(tags, op.reduced_axes)
    loop_axes, maxima = op.get_loop_axes(node.args), np.zeros(get_shape(node.axes))
    targets = dict(zip(op.target_axes, node.args[1:], strict=True))
    indices = tuple(to_index(evaluate_fixed(targets.get(a, iota(a)), loop_axes), a) for a in node.axes)
    np.maximum.at(maxima, indices, evaluate_fixed(tags, loop_axes))
    return make_data(maxima, node.axes)
