"""Defines the element-wise, reduction and plate built-ins, and the `BUILTINS` registry."""

from collections.abc import Callable

import numpy as np

from pgmcli.errors import InputError
from pgmcli.expr.graph import OPERATIONS, Axes, Expr, iota, make_data, make_size
from pgmcli.expr.ops import arithmetic as ops
from pgmcli.expr.ops import indexing, special, transcendental  # noqa: F401  (registers entries in `OPERATIONS`)
from pgmcli.expr.ops.dct import dct, idct
from pgmcli.expr.ops.elementwise import Operation
from pgmcli.expr.ops.indexing import cumulative_sum, logsumexp, reduce_sum
from pgmcli.frontend.builtins.matrices import MATRIX_BUILTINS, lower_matmul
from pgmcli.frontend.builtins.numerical import NUMERICAL_BUILTINS
from pgmcli.frontend.builtins.series import NEIGHBOUR_BUILTINS, RowGroups, build_row_groups
from pgmcli.frontend.lowering.expressions import Lowering
from pgmcli.frontend.lowering.indexing import lower_lookup
from pgmcli.frontend.lowering.registry import Builtin, bind_arguments, resolve_operation_plates, select_value
from pgmcli.model.label_order import require_order
from pgmcli.model.plates import broadcast_plates, get_plate_axes
from pgmcli.model.values import Labelled, Numeric, Value, to_numeric
from pgmcli.spec.expression.ast import Call, ListLiteral, Name

ORDER_DEPENDENT_FUNCTIONS = ("cumsum", "dct", "idct")
GroupedFunction = Callable[[RowGroups, Expr], Expr]


def _make_elementwise_builtin(function: Callable[..., Expr], *parameters: str) -> Builtin:
    def lower_call(lowering: Lowering, call: Call) -> Value:
        args = bind_arguments(call, parameters)
        values = lowering.lower_numerics([args[name] for name in parameters])
        expr = function(*(value.expr for value in values))
        return Numeric(expr, broadcast_plates(call.location, *(value.plates for value in values)))

    return Builtin(lower_call)


def _lower_where(lowering: Lowering, call: Call) -> Value:
    args = bind_arguments(call, ("condition", "a", "b"))
    condition = lowering.lower_numeric(args["condition"])
    a = lowering.with_guard(condition.expr).lower_value(args["a"])
    b = lowering.with_guard(~condition.expr).lower_value(args["b"])
    return select_value(condition, a, b, args["a"].location, args["b"].location)


def _lower_is_missing(lowering: Lowering, call: Call) -> Value:
    argument = bind_arguments(call, ("column",))["column"]
    if not isinstance(argument, Name):
        raise InputError("`is_missing` takes the name of a column, not an expression", argument.location)
    column = lowering.scope.resolve_column(argument.name, argument.location, argument.table)
    return Numeric(make_data(column.table.get_missing_mask(column.name), [column.plate.axis]), column.plates)


def _make_plate_builtin(
    function: Callable[[Expr, Axes], Expr],
    grouped_function: GroupedFunction | None = None,
    keep_axes: bool = False,
) -> Builtin:
    def lower_call(lowering: Lowering, call: Call) -> Value:
        name, keywords = call.function.name, [key for key, _ in call.keywords]
        has_within = grouped_function and keywords and keywords[0].name == "within"
        unexpected_keywords = keywords[1:] if has_within else keywords
        if unexpected_keywords or not call.arguments:
            location = unexpected_keywords[0].location if unexpected_keywords else call.location
            hint = f"write `{name}(v, plate)`"
            raise InputError(f"`{name}` takes a value followed by plate names", location, hint)
        are_plates = (isinstance(x, Name) and x.name in lowering.scope.plates for x in call.arguments[1:])
        if name in ("min", "max") and not all(are_plates):
            hint = f"for two values write `{'minimum' if name == 'min' else 'maximum'}(a, b)`"
            message = f"`{name}` reduces along a plate, so arguments after the first must be plate names"
            raise InputError(message, call.location, hint)
        value = lowering.lower_numeric(call.arguments[0])
        plates = resolve_operation_plates(lowering.scope, call, value, call.arguments[1:])
        if name == "cumsum" and len(plates) > 1:
            raise InputError(f"`cumsum` takes one plate, not {len(plates)}", call.location)
        groups = None
        if grouped_function and call.keywords:
            if len(plates) > 1:
                raise InputError(f"with `within`, `{name}` takes one plate, not {len(plates)}", call.location)
            groups = build_row_groups(lowering, plates[0], call.keywords[0][1])
        for plate in plates if name in ORDER_DEPENDENT_FUNCTIONS else ():
            require_order(plate, f"`{name}`", call.location, groups.codes if groups else None)
        if grouped_function and groups:
            return Numeric(grouped_function(groups, value.expr), value.plates)
        result_plates = tuple(plate for plate in value.plates if keep_axes or plate not in plates)
        return Numeric(function(value.expr, get_plate_axes(plates)), result_plates)

    return Builtin(lower_call, slice(1, None))


def _compute_mean(x: Expr, axes: Axes) -> Expr:
    return reduce_sum(x, axes) / make_size(axes)


def _compute_sd(x: Expr, axes: Axes) -> Expr:
    return ops.sqrt(reduce_sum((x - _compute_mean(x, axes)) ** 2, axes) / (make_size(axes) - 1))


def _lower_plate_query(lowering: Lowering, call: Call) -> Value:
    plate = lowering.scope.resolve_plate(bind_arguments(call, ("plate",))["plate"])
    match call.function.name:
        case "size":
            return Numeric(make_size([plate.axis]))
        case "index":
            require_order(plate, "`index`", call.location)
            return Numeric(iota(plate.axis) + 1, (plate,))
    return Labelled(iota(plate.axis), (plate,), plate.labels, is_exhaustive=True)


def _lower_columns(lowering: Lowering, call: Call) -> Value:
    argument = bind_arguments(call, ("plate",))["plate"]
    plate = lowering.scope.resolve_plate(argument)
    tables = lowering.scope.valid_tables
    table_names = [name for name, table in tables.items() if all(map(table.has_column, plate.labels))]
    table_name = table_names[0] if len(table_names) == 1 else None
    columns = [lowering.scope.resolve_column(label, argument.location, table_name) for label in plate.labels]
    if len({column.plate for column in columns}) > 1:
        raise InputError(f"the labels of `{plate.name}` name columns of different tables", argument.location)
    column_values = [column.table.get_numbers(column.name) for column in columns]
    table_plate = columns[0].plate
    if np.isnan(np.array(column_values)).any():  # keep the columns as IR leaves, to trace missing values
        column_exprs = [to_numeric(column, argument.location).expr for column in columns]
        return Numeric(indexing.stack(column_exprs, plate.axis), (table_plate, plate))
    return Numeric(make_data(column_values, [plate.axis, table_plate.axis]), (table_plate, plate))


def _lower_stack(lowering: Lowering, call: Call) -> Value:
    if call.keywords or len(call.arguments) < 2 or not isinstance(call.arguments[0], ListLiteral):
        hint = "write `stack([a, b], plate)`"
        raise InputError("`stack` takes a list followed by its plate", call.location, hint)
    return lowering.lower_array(call.arguments[0], lowering.scope.resolve_plates(call.arguments[1:]))


BUILTINS: dict[str, Builtin] = {
    **{
        name: _make_elementwise_builtin(op, *op.parameters)
        for name, op in OPERATIONS.items()
        if isinstance(op, Operation) and op.parameters
    },
    "logit": _make_elementwise_builtin(lambda p: ops.log(p) - ops.log1p(-p), "x"),
    "where": Builtin(_lower_where),
    "is_missing": Builtin(_lower_is_missing, slice(None)),
    "sum": _make_plate_builtin(reduce_sum, RowGroups.compute_sum),
    "mean": _make_plate_builtin(_compute_mean, RowGroups.compute_mean),
    "sd": _make_plate_builtin(_compute_sd),
    "prod": _make_plate_builtin(indexing.reduce_prod),
    "min": _make_plate_builtin(indexing.reduce_min),
    "max": _make_plate_builtin(indexing.reduce_max),
    "logsumexp": _make_plate_builtin(logsumexp),
    "cumsum": _make_plate_builtin(
        lambda x, axes: cumulative_sum(x, *axes), RowGroups.compute_cumulative_sum, keep_axes=True
    ),
    "softmax": _make_plate_builtin(lambda x, axes: ops.exp(x - logsumexp(x, axes)), keep_axes=True),
    "dct": _make_plate_builtin(dct, keep_axes=True),
    "idct": _make_plate_builtin(idct, keep_axes=True),
    **dict.fromkeys(("size", "index", "labels"), Builtin(_lower_plate_query, slice(None))),
    "columns": Builtin(_lower_columns, slice(None)),
    "stack": Builtin(_lower_stack, slice(1, None)),
    **MATRIX_BUILTINS,
    **NEIGHBOUR_BUILTINS,
    **NUMERICAL_BUILTINS,
}
# The value of `Scope.builtins`. `Lowering` reads it from there, since the built-ins import `Lowering`.
LOWERING_RULES: dict[str, Callable[..., Value]] = {"@": lower_matmul, "[]": lower_lookup}
LOWERING_RULES |= {name: builtin.lower for name, builtin in BUILTINS.items()}
