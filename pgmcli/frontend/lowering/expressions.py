"""Lowers the syntax tree of an expression to a `Value`."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from pgmcli import limits
from pgmcli.distributions import FAMILIES
from pgmcli.errors import Diagnostics, InputError, Location, format_names, suggest_name
from pgmcli.expr.evaluate import evaluate_fixed
from pgmcli.expr.graph import Expr, make_data, to_expr
from pgmcli.expr.ops import arithmetic as ops
from pgmcli.expr.ops.indexing import stack
from pgmcli.frontend.lowering.registry import OVER_ARGUMENT_INDEX
from pgmcli.frontend.user_functions import PythonScope
from pgmcli.labels import find_labels
from pgmcli.model import plates as model_plates
from pgmcli.model import values as model_values
from pgmcli.model.label_order import require_order
from pgmcli.model.plates import MAX_STATIC_SIZE, Plate, Plates, broadcast_plates, get_plate_axes
from pgmcli.model.scope import Scope
from pgmcli.model.values import Column, Labelled, Numeric, Value, to_labelled, to_numeric
from pgmcli.spec.expression import ast
from pgmcli.spec.expression.ast import Syntax

# Each nesting level can contain every precedence level, and each of those uses several stack frames.
sys.setrecursionlimit(max(sys.getrecursionlimit(), 40 * limits.MAX_EXPRESSION_DEPTH))

DISTRIBUTION_NAMES = (*FAMILIES, *OVER_ARGUMENT_INDEX, "mixture")
BINARY_OPERATORS: Mapping[str, Callable[[Expr, Expr], Expr]] = {
    "+": ops.add,
    "-": ops.subtract,
    "*": ops.multiply,
    "/": ops.divide,
    "%": ops.remainder,
    "**": ops.power,
    "and": ops.logical_and,
    "or": ops.logical_or,
}
ORDERING_OPERATORS = {"<": Expr.__lt__, "<=": Expr.__le__, ">": Expr.__gt__, ">=": Expr.__ge__}


@dataclass(frozen=True)
class Lowering:
    scope: Scope
    prefer_columns: bool = False  # inside `observed`, a column shadows a node
    guards: tuple[Expr, ...] = ()  # the conditions under which this branch is taken
    local_bindings: Mapping[str, Value] = field(default_factory=dict)
    fill_placeholders: dict[Expr, Location] | None = None  # with `first`: one per omitted `fill`

    def with_guard(self, guard: Expr) -> Lowering:
        return replace(self, guards=(*self.guards, guard))

    def lower_numeric(self, syntax: Syntax) -> Numeric:
        return to_numeric(self.lower_value(syntax), syntax.location)

    def lower_values(self, items: Sequence[Syntax]) -> list[Value]:
        """Lower all `items`, collecting their diagnostics so that one error does not hide another."""
        diagnostics, values = Diagnostics(), []
        for item in items:
            with diagnostics.catch_errors():
                values.append(self.lower_value(item))
        if len(values) < len(items):
            raise diagnostics.to_error()
        return values

    def lower_numerics(self, items: Sequence[Syntax]) -> list[Numeric]:
        values = self.lower_values(items)
        return [to_numeric(value, item.location) for value, item in zip(values, items, strict=True)]

    def lower_value(self, syntax: Syntax) -> Value:
        value = self._lower_syntax(syntax)
        if len(value.plates) > 1:
            model_plates.check_plate_limits(value.plates, "the expression", syntax.location)
        return value

    def lower_array(self, syntax: Syntax, plates: Plates) -> Value:
        """Lower `syntax` like `lower_value`, with each level of nested lists indexed by one of `plates`."""
        if not isinstance(syntax, ast.ListLiteral):
            return self.lower_value(syntax)
        if not plates:
            hint = "declare the node's `plate`"
            message = f"the list has no plate to index its {len(syntax.items):,} items"
            raise InputError(message, syntax.location, hint)
        plate, items = plates[0], syntax.items
        if len(items) != plate.size:
            message = f"the list has {len(items):,} items, but plate `{plate.name}` has {plate.size:,}"
            raise InputError(f"{message} elements", syntax.location)
        if plate.order_origin and plate.order_origin.is_sorted:
            distinct_items = {item.value if isinstance(item, ast.NumberLiteral) else item for item in items}
            if len(distinct_items) > 1:
                require_order(plate, "the list", syntax.location)
        if all(isinstance(item, ast.StringLiteral) for item in items):
            labels = [item.text for item in items if isinstance(item, ast.StringLiteral)]
            return Labelled(make_data(np.arange(plate.size), [plate.axis]), (plate,), labels)
        item_values = [to_numeric(self.lower_array(item, plates[1:]), item.location) for item in items]
        return _stack_values(item_values, plate, syntax.location)

    def _lower_syntax(self, syntax: Syntax) -> Value:
        match syntax:
            case ast.NumberLiteral():
                return Numeric(to_expr(syntax.value))
            case ast.StringLiteral():
                return Labelled(to_expr(0), (), [syntax.text], by_value=self.scope.legacy_labels)
            case ast.Name(table=None) if syntax.name in self.local_bindings:
                return self.local_bindings[syntax.name]
            case ast.Name():
                return self.scope.resolve_name(syntax, self.prefer_columns)
            case ast.Unary():
                operand = self.lower_numeric(syntax.operand)
                return Numeric(-operand.expr if syntax.operator == "-" else ~operand.expr, operand.plates)
            case ast.Infix():
                return self._lower_infix(syntax)
            case ast.Subscript():
                return self.scope.builtins["[]"](self, syntax)
            case ast.Call():
                return self._lower_call(syntax)
        hint = "write `stack([a, b], plate)`"
        raise InputError("a list in an expression requires an explicit plate", syntax.location, hint)

    def _lower_infix(self, syntax: ast.Infix) -> Numeric:
        values = self.lower_values(syntax.operands)
        if "@" in syntax.operators:
            return self._lower_product_chain(syntax, values)
        plates = broadcast_plates(syntax.location, *(value.plates for value in values))

        def get_operand(index: int) -> Expr:
            return to_numeric(values[index], syntax.operands[index].location).expr

        if syntax.operators[0] in ("==", "!=", *ORDERING_OPERATORS):
            comparisons = []
            for index, operator in enumerate(syntax.operators):
                left, right = values[index : index + 2]
                if operator in ORDERING_OPERATORS:
                    date_ranks = model_values.rank_dates(left, right, syntax.location)
                    operands = date_ranks or (get_operand(index), get_operand(index + 1))
                    comparisons.append(ORDERING_OPERATORS[operator](*operands))
                else:
                    self._check_label(left, syntax.operands[index + 1])
                    self._check_label(right, syntax.operands[index])
                    is_equal = model_values.build_equality(left, right, syntax.location)
                    self._record_literal(left, right)
                    self._record_literal(right, left)
                    comparisons.append(is_equal if operator == "==" else ~is_equal)
            return Numeric(ops.and_all(comparisons), plates)
        if syntax.operators[0] == "**":
            result = get_operand(-1)
            for index in reversed(range(len(syntax.operators))):
                result = get_operand(index) ** result
            return Numeric(result, plates)
        result = get_operand(0)
        for index, operator in enumerate(syntax.operators, 1):
            result = BINARY_OPERATORS[operator](result, get_operand(index))
        return Numeric(result, plates)

    def _record_literal(self, value: Value, literal: Value) -> None:
        """Record `literal` on the columns that `value` reads, so that `predict` can check new labels."""
        if isinstance(value, Numeric) or not isinstance(literal, Labelled) or literal.expr.literal is None:
            return
        labelled_value = to_labelled(value)
        for column in self.scope.find_columns(labelled_value.expr):
            if column.codes is not None and to_labelled(column).labels is labelled_value.labels:
                literals = self.scope.compared_literals.setdefault(column, set())
                literals.add(literal.labels[int(literal.expr.literal)])

    def _check_label(self, column: Value, label: Syntax) -> None:
        """Warn if `column` never contains `label`; raise only for a mismatch in letter case."""
        if not isinstance(column, Column) or not isinstance(label, ast.StringLiteral):
            return
        levels = column.table.get_levels(column.name)[1]
        if find_labels([label.text], levels, by_value=self.scope.legacy_labels) == [-1]:
            message = f"column `{column.name}` never equals `{label.text}`"
            if any(level.casefold() == label.text.casefold() for level in levels):
                raise InputError(message, label.location, suggest_name(label.text, levels))
            self.scope.notes.append(f"{label.location}: {message}; its labels are {format_names(levels)}")

    def _lower_call(self, call: ast.Call) -> Value:
        name = call.function.name
        if name in self.scope.builtins:
            return self.scope.builtins[name](self, call)
        if name in DISTRIBUTION_NAMES:
            hint = "declare a node with this distribution, and refer to that node"
            raise InputError(f"`{name}` is a distribution, and has no value", call.function.location, hint)
        user_functions = self.scope.functions if isinstance(self.scope, PythonScope) else {}
        if name in user_functions:
            arguments = self.lower_numerics([*call.arguments, *(value for _, value in call.keywords)])
            if function := user_functions[name]:
                return function.lower_call(call, arguments)
            raise InputError()
        hint = suggest_name(name, [*self.scope.builtins, *DISTRIBUTION_NAMES, *user_functions])
        raise InputError(f"`{name}` is not a function or a distribution", call.function.location, hint)

    def _lower_product_chain(self, syntax: ast.Infix, values: Sequence[Value]) -> Numeric:
        result, *operands = map(to_numeric, values, [x.location for x in syntax.operands], strict=True)
        for operator, operand in zip(syntax.operators, operands, strict=True):
            if operator == "@":
                result = self.scope.builtins["@"](result, operand, syntax.location)
            else:
                plates = broadcast_plates(syntax.location, result.plates, operand.plates)
                result = Numeric(BINARY_OPERATORS[operator](result.expr, operand.expr), plates)
        return result


def _stack_values(items: Sequence[Numeric], plate: Plate, location: Location) -> Numeric:
    item_plates = broadcast_plates(location, *(item.plates for item in items))
    if plate in item_plates:
        message = f"a list item is indexed by plate `{plate.name}`, which already indexes the list"
        raise InputError(message, location)
    exprs = [item.expr for item in items]
    # A short list keeps its columns as IR leaves, so that errors can name their missing or invalid cells.
    keep_leaves = len(items) <= MAX_STATIC_SIZE and any(item_plate.table for item_plate in item_plates)
    if not keep_leaves and all(expr.is_fixed for expr in exprs):
        model_plates.check_plate_limits((plate, *item_plates), "the list", location)
        arrays = [evaluate_fixed(expr, get_plate_axes(item_plates)) for expr in exprs]
        return Numeric(make_data(arrays, get_plate_axes((plate, *item_plates))), (plate, *item_plates))
    return Numeric(stack(exprs, plate.axis), (plate, *item_plates))
