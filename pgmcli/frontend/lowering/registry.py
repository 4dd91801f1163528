"""Defines `Builtin`, argument binding, and the helpers that built-in functions share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from pgmcli.errors import InputError, Location, suggest_name
from pgmcli.expr.ops.arithmetic import where
from pgmcli.labels import normalise_label
from pgmcli.model import values
from pgmcli.model.plates import Plate, Plates, broadcast_plates, find_square_plates, format_plates
from pgmcli.model.scope import Scope
from pgmcli.model.values import Column, Labelled, Numeric, Value, map_indices, to_labelled, to_numeric
from pgmcli.spec.expression.ast import Call, Syntax

# The positional index of the `over` argument, for each distribution that takes a plate.
OVER_ARGUMENT_INDEX = dict.fromkeys(("categorical", "dirichlet", "lkj"), 1)
OVER_ARGUMENT_INDEX |= {"multinomial": 2, "mvnormal": 2, "mvstudent_t": 3}


def bind_arguments(call: Call, required: Sequence[str], optional: Sequence[str] = ()) -> dict[str, Syntax]:
    name, parameter_names = call.function.name, [*required, *optional]
    usage = f"write `{name}({', '.join([*required, *(f'{parameter}=...' for parameter in optional)])})`"
    if len(call.arguments) > len(parameter_names):
        arity_text = f"{len(parameter_names)} argument{'s' * (len(parameter_names) != 1)}"
        location = call.arguments[len(parameter_names)].location
        raise InputError(f"`{name}` takes {arity_text}, not {len(call.arguments)}", location, usage)
    bound_args = dict(zip(parameter_names, call.arguments, strict=False))
    for keyword, value in call.keywords:
        if keyword.name not in parameter_names:
            hint = suggest_name(keyword.name, parameter_names) or usage
            raise InputError(f"`{name}` has no argument `{keyword.name}`", keyword.location, hint)
        if keyword.name in bound_args:
            raise InputError(f"argument `{keyword.name}` is passed twice", keyword.location, usage)
        bound_args[keyword.name] = value
    for parameter in required:
        if parameter not in bound_args:
            raise InputError(f"`{name}` requires the argument `{parameter}`", call.location, usage)
    return bound_args


@dataclass(frozen=True)
class Builtin:
    lower: Callable[[Any, Call], Value]  # takes the `Lowering`, whose module imports this one
    plate_arguments: slice | None = None  # the positional arguments that name plates, not values


def list_over_arguments(call: Call) -> list[Syntax]:
    keyword_values = (value for key, value in call.keywords if key.name == "over")
    return [*call.arguments[OVER_ARGUMENT_INDEX[call.function.name] :], *keyword_values]


def resolve_over_plate(call: Call, scope: Scope) -> Plate:
    if over_args := list_over_arguments(call):
        return scope.resolve_plate(over_args[0])
    hint = f"write `{call.function.name}(..., over=plate)`"
    raise InputError(f"`{call.function.name}` requires the plate argument `over`", call.location, hint)


def resolve_operation_plates(scope: Scope, call: Call, value: Value, plate_args: Sequence[Syntax]) -> Plates:
    name, plates_text = call.function.name, format_plates(value.plates)
    if not plate_args and len(value.plates) != 1:
        hint = f"name the plate, as in `{name}(v, {value.plates[0].name})`" if value.plates else ""
        message = f"`{name}` operates along one plate, but its argument is indexed by {plates_text}"
        raise InputError(message, call.location, hint)
    plates = scope.resolve_plates(plate_args)
    for plate, syntax in zip(plates, plate_args, strict=True):
        if plate not in value.plates:
            expected_text = f"{'twice ' * bool(plate.row_plate)}by `{plate.name}`"
            message = f"the argument of `{name}` is indexed by {plates_text}, not {expected_text}"
            raise InputError(message, syntax.location)
        if plate in find_square_plates(value.plates) and plate.column_plate not in plates:
            cause = f"the matrix is indexed by `{plate.name}` twice"
            hint = "name the plate twice to include all elements, or write `M @ v`"
            message = f"{cause}, so `{name}` could operate along rows or columns"
            raise InputError(message, syntax.location, hint)
    return plates or value.plates


def select_value(condition: Numeric, a: Value, b: Value, a_location: Location, b_location: Location) -> Value:
    """Return `a` where `condition` is true, else `b`: as labels if both are, otherwise as numbers."""
    plates = broadcast_plates(a_location, condition.plates, a.plates, b.plates)
    if not isinstance(a, Numeric) and not isinstance(b, Numeric):
        are_columns = isinstance(a, Column) and isinstance(b, Column)
        if not are_columns or (values.is_text(a) and values.is_text(b)):
            branches = to_labelled(a), to_labelled(b)
            branch_labels = [list(map(normalise_label, branch.labels)) for branch in branches]
            indices = {label: index for index, label in enumerate(dict.fromkeys(chain(*branch_labels)))}
            lookup_tables = ([indices[label] for label in labels] for labels in branch_labels)
            codes = map(map_indices, (branch.expr for branch in branches), lookup_tables, strict=True)
            return Labelled(where(condition.expr, *codes), plates, list(indices))
    a_expr, b_expr = to_numeric(a, a_location).expr, to_numeric(b, b_location).expr
    return Numeric(where(condition.expr, a_expr, b_expr), plates)
