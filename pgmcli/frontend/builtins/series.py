"""Implements `shift`, `roll`, and the grouped operations that `within=` selects."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from pgmcli.errors import InputError
from pgmcli.expr.evaluate import evaluate_fixed
from pgmcli.expr.graph import Axis, Expr, iota, make_data, make_size, to_expr
from pgmcli.expr.ops.arithmetic import where
from pgmcli.expr.ops.indexing import restrict, scatter_add, take
from pgmcli.frontend.lowering.expressions import Lowering
from pgmcli.frontend.lowering.registry import Builtin, bind_arguments, resolve_operation_plates, select_value
from pgmcli.labels import find_labels
from pgmcli.model.label_order import require_order
from pgmcli.model.plates import Plate, format_plates
from pgmcli.model.provenance import ErrorLocator
from pgmcli.model.values import Labelled, Numeric, Value, get_label_expr, infer_column_type
from pgmcli.spec.expression.ast import Call, NumberLiteral, Syntax


@dataclass(frozen=True, eq=False)
class RowGroups:
    axis: Axis
    codes: NDArray[np.intp]  # the zero-based group index of each row

    @cached_property
    def row_order(self) -> NDArray[np.intp]:
        """Return the row indices, stably sorted by group."""
        return np.argsort(self.first_rows, kind="stable")

    @cached_property
    def first_rows(self) -> NDArray[np.intp]:
        """Return, for each row, the index of the first row of its group."""
        return np.unique(self.codes, return_index=True)[1][self.codes]

    @cached_property
    def ranks(self) -> NDArray[np.intp]:
        """Return the index of each row in `row_order`."""
        return np.argsort(self.row_order)

    @cached_property
    def is_contiguous(self) -> bool:
        return bool(np.array_equal(self.row_order, np.arange(self.axis.size)))

    def find_lagged_rows(self, lag: int) -> tuple[Expr, Expr]:
        """Return whether each row has a predecessor at `lag` within its group, and that row's index."""
        index = iota(self.axis) - lag
        if not self.codes.any():
            return (index >= 0) if lag > 0 else (index < make_size([self.axis])), index
        ranks = self.ranks - lag
        rows = self.row_order[np.clip(ranks, 0, self.axis.size - 1)]
        has_neighbour = (ranks >= 0) & (ranks < self.axis.size) & (self.codes[rows] == self.codes)
        index = index if self.is_contiguous else make_data(np.where(has_neighbour, rows, -1), [self.axis])
        return make_data(has_neighbour, [self.axis]), index

    def compute_sum(self, x: Expr) -> Expr:
        group_index = {Axis("group", int(self.codes.max()) + 1): make_data(self.codes, [self.axis])}
        return take(scatter_add(x, group_index, [self.axis]), group_index)

    def compute_mean(self, x: Expr) -> Expr:
        return self.compute_sum(x) / make_data(np.bincount(self.codes)[self.codes], [self.axis])

    def compute_cumulative_sum(self, x: Expr) -> Expr:
        """Scan by doubling (Hillis and Steele 1986), so that rounding errors stay within each group."""
        for log2_lag in range(int(np.bincount(self.codes).max() - 1).bit_length()):
            has_neighbour, lagged_index = self.find_lagged_rows(2**log2_lag)
            x = x + where(has_neighbour, take(x, {self.axis: lagged_index}), 0)
        return x


def build_row_groups(lowering: Lowering, plate: Plate, within: Syntax | None) -> RowGroups:
    """Group the rows of `plate` by `within`, or into a single group if it is None."""
    if within is None:
        return RowGroups(plate.axis, np.zeros(plate.size, np.intp))
    value = lowering.lower_value(within)
    keys = get_label_expr(value)
    if not keys.is_fixed:
        raise InputError("`within` must be a column, but depends on a random node", within.location)
    if value.plates != (plate,):
        detail = f"is indexed by {format_plates(value.plates)}"
        raise InputError(f"`within` must be a column of `{plate.name}`, but {detail}", within.location)
    ErrorLocator(lowering.scope).check_missing_values(keys)
    return RowGroups(plate.axis, np.unique(evaluate_fixed(keys, (plate.axis,)), return_inverse=True)[1])


def bind_shift_arguments(call: Call) -> dict[str, Syntax]:
    return bind_arguments(call, ("v",), ("plate", "by", "fill", "within"))


def _lower_shift_operands(
    lowering: Lowering, call: Call, args: dict[str, Syntax]
) -> tuple[Numeric | Labelled, Plate, int]:
    # The guards of an element do not apply to its neighbour.
    value = infer_column_type(replace(lowering, guards=()).lower_value(args["v"]), args["v"].location)
    plate_args = [args["plate"]] if "plate" in args else []
    (plate,) = resolve_operation_plates(lowering.scope, call, value, plate_args)
    if "by" not in args:
        return value, plate, 1
    lag = lowering.lower_numeric(args["by"])
    if lag.plates or not lag.expr.is_fixed or not float(evaluate_fixed(lag.expr)).is_integer():
        message = f"`by` must be a fixed scalar integer in `{call.function.name}`"
        raise InputError(message, args["by"].location)
    return value, plate, int(evaluate_fixed(lag.expr))


def _lower_shift(lowering: Lowering, call: Call) -> Value:
    args = bind_shift_arguments(call)
    value, plate, lag = _lower_shift_operands(lowering, call, args)
    groups = build_row_groups(lowering, plate, args.get("within"))
    require_order(plate, "`shift`", call.location, groups.codes)
    has_neighbour, index = groups.find_lagged_rows(max(-plate.size, min(lag, plate.size)))
    shifted_value = replace(value, expr=restrict(value.expr, {plate.axis: index}))
    if "fill" in args:
        fill = _lower_fill(lowering, args["fill"], value, plate)
        condition = Numeric(has_neighbour, value.plates)
        return select_value(condition, shifted_value, fill, args["v"].location, args["fill"].location)
    if lowering.fill_placeholders is None:
        hint = "specify the value for elements that have no neighbour, as in `fill=0`"
        raise InputError("`shift` requires `fill`, unless the node sets `first`", call.location, hint)
    placeholder = make_data(0)
    lowering.fill_placeholders[placeholder] = call.location
    return replace(shifted_value, expr=where(has_neighbour, shifted_value.expr, placeholder))


def _lower_fill(lowering: Lowering, syntax: Syntax, value: Numeric | Labelled, plate: Plate) -> Value:
    if isinstance(value, Labelled) and isinstance(syntax, NumberLiteral):
        (index,) = find_labels([syntax.text], value.labels, by_value=True)
        if index >= 0:
            return replace(value, expr=to_expr(index), plates=())
    fill = lowering.lower_value(syntax)
    if plate in fill.plates:
        message = f"`fill` cannot be indexed by `{plate.name}`, along which the value is shifted"
        raise InputError(message, syntax.location)
    return fill


def _lower_roll(lowering: Lowering, call: Call) -> Value:
    value, plate, lag = _lower_shift_operands(lowering, call, bind_arguments(call, ("v",), ("plate", "by")))
    require_order(plate, "`roll`", call.location)
    index = iota(plate.axis) - lag % plate.size
    wrapped_index = where(index < 0, index + make_size([plate.axis]), index)
    return replace(value, expr=restrict(value.expr, {plate.axis: wrapped_index}))


NEIGHBOUR_BUILTINS = {"shift": Builtin(_lower_shift, slice(1, 2)), "roll": Builtin(_lower_roll, slice(1, 2))}
