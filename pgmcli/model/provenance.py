"""Finds the element at which a condition on the data fails, and reports its source row."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from pgmcli.errors import InputError, Location
from pgmcli.expr.evaluate import evaluate
from pgmcli.expr.graph import Array, Axis, Expr, merge_axes
from pgmcli.model.missing import iter_missing_masks, make_missing_value_error, trace_missing_dependency
from pgmcli.model.scope import Scope


@dataclass(frozen=True)
class InvalidElement:
    indices: dict[Axis, int]
    invalid_count: int  # the total number of elements that fail the same check


@dataclass(frozen=True)
class ErrorLocator:
    scope: Scope
    point: Mapping[Expr, Array] = field(default_factory=dict)  # variable values, if required

    def find_first(self, invalid_mask: Expr, *context_exprs: Expr) -> InvalidElement | None:
        """Return the first element of `invalid_mask`, also indexed on the axes of `context_exprs`."""
        mask = evaluate([invalid_mask], self.point)[0][0] != 0
        if not mask.any():
            return None
        first_index = np.unravel_index(np.argmax(mask), mask.shape)
        indices = dict.fromkeys(merge_axes(*(expr.axes for expr in context_exprs)), 0)
        indices.update(zip(invalid_mask.axes, map(int, first_index), strict=True))
        return InvalidElement(indices, int(mask.sum()))

    def evaluate_at(self, expr: Expr, element: InvalidElement) -> float:
        index = (0, *(element.indices.get(axis, 0) for axis in expr.axes))
        return float(evaluate([expr], self.point)[0][index])

    def make_error(
        self, message: str, element: InvalidElement, location: Location, *exprs: Expr
    ) -> InputError:
        """Build an error located at the data row of `element` if it has one, else at `location`."""
        plates = [plate for plate in self.scope.plates.values() if plate and plate.axis in element.indices]
        table_plate = next((plate for plate in plates if plate.table), None)
        other_plates = (plate for plate in plates if plate is not table_plate)
        labels = [f"`{p.labels[element.indices[p.axis]]}` of `{p.name}`" for p in other_plates]
        message += f", for {' and '.join(labels)}" if labels else ""
        other_count = element.invalid_count - 1
        count_suffix = f"; {other_count:,} more elements have this error" if other_count else ""
        hint = f"see {location}{count_suffix}"
        for array in self.scope.find_arrays(*exprs):
            if all(plate.axis in element.indices for plate in array.plates):
                index = [element.indices[plate.axis] for plate in array.plates]
                message = f"`{array.name}` has {array.array_file.values[tuple(index)]:g}: {message}"
                return InputError(message, array.array_file.locate_element(index), hint)
        if table_plate is None or table_plate.table is None:
            return InputError(message + count_suffix, location)
        table, row = table_plate.table, element.indices[table_plate.axis]
        names = [column.name for column in self.scope.find_columns(*exprs) if column.plate is table_plate]
        cells = " and ".join(f"column `{name}` has `{table.get_cell(name, row)}`" for name in names[:4])
        message = f"{cells}: {message}" if cells else message
        return InputError(message, table.locate_cell(row, names[0] if names else None), hint)

    def check_missing_values(self, expr: Expr) -> None:
        """Raise `InputError` if `expr` depends on a missing value."""
        for source in self.scope.list_sources():
            for leaf, missing_mask in iter_missing_masks(source):
                missing_index = trace_missing_dependency(expr, leaf, missing_mask)
                if element := self.find_first(missing_index):
                    raise make_missing_value_error(source, int(self.evaluate_at(missing_index, element)) - 1)
