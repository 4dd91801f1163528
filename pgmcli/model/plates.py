"""Defines plates, which are named and labelled axes, and checks their size limits."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from pgmcli import limits
from pgmcli.data import DataTable
from pgmcli.errors import Diagnostic, InputError, Location, format_names
from pgmcli.expr.graph import Array, Axes, Axis, Expr
from pgmcli.labels import IntegerLabels, parse_number

MAX_STATIC_SIZE = 64  # a size declared in the spec is a compile-time constant up to this limit


@dataclass(frozen=True)
class OrderOrigin:
    """Identifies the `levels` plate or table that implicitly determines the order of labels."""

    plate_name: str
    is_sorted: bool  # false for a table's rows, which are in file order
    categories: tuple[str, ...] = ()  # set for an ordered categorical column


@dataclass(frozen=True, eq=False)
class Plate:
    name: str
    axis: Axis
    labels: Sequence[str]
    table: DataTable | None = None  # set if the plate indexes the rows of a table
    row_plate: Plate | None = None
    original_size: int = 0  # the declared size, if the plate is truncated in a reduced scope
    order_origin: OrderOrigin | None = None

    @property
    def size(self) -> int:
        return self.axis.size

    @property
    def declared_size(self) -> int:
        return self.original_size or self.size

    @property
    def is_consecutive(self) -> bool:
        """Return whether the labels are consecutive integers."""
        numbers = self.labels.numbers if isinstance(self.labels, IntegerLabels) else None
        return isinstance(numbers, range) and numbers.step == 1

    @cached_property
    def label_values(self) -> Array | None:
        return parse_numeric_labels(self.labels)

    @cached_property
    def column_plate(self) -> Plate:
        """Return the plate that indexes the columns of a square matrix on this plate."""
        axis = Axis(f"{self.name}'", self.size, self.axis.static)
        return replace(self, axis=axis, table=None, row_plate=self)


Plates = tuple[Plate, ...]


def make_plate(name: str, labels: Sequence[str], *, from_data: bool, table: DataTable | None = None) -> Plate:
    static = not from_data and len(labels) <= MAX_STATIC_SIZE
    return Plate(name, Axis(name, len(labels), static), labels, table)


def parse_numeric_labels(labels: Sequence[str]) -> Array | None:
    if isinstance(labels, IntegerLabels):
        return np.asarray(labels.numbers, dtype=float)
    numbers = [parse_number(label) for label in labels]
    return None if None in numbers else np.array(numbers, dtype=float)


def get_plate_axes(plates: Iterable[Plate]) -> Axes:
    """Return the axes in the order of `plates`, which can differ from the canonical axis order."""
    return tuple(plate.axis for plate in plates)


def merge_plates(*groups: Iterable[Plate]) -> Plates:
    return tuple(dict.fromkeys(plate for group in groups for plate in group))


def find_extra_plate(plates: Plates, allowed_plates: Plates) -> Plate | None:
    return next((plate for plate in plates if plate not in allowed_plates), None)


def flatten_index[T: (Expr, NDArray[np.intp])](indices: Iterable[T], shape: Iterable[int], zero: T) -> T:
    """Return the C-order flat index of `indices` in an array of `shape`."""
    flat_index = zero
    for index, size in zip(indices, shape, strict=True):
        flat_index = flat_index * size + index
    return flat_index


def find_square_plates(plates: Plates) -> Plates:
    """Return the plates that index both the rows and the columns of a value on `plates`."""
    return tuple(plate.row_plate for plate in plates if plate.row_plate)


def assign_column_plates(plates: Sequence[Plate], locations: Sequence[Location]) -> Plates:
    """Return `plates` with the second occurrence of a plate replaced by its column plate."""
    resolved_plates: list[Plate] = []
    for plate, location in zip(plates, locations, strict=True):
        if plate in resolved_plates and plate.column_plate in resolved_plates:
            message = f"plate `{plate.name}` can be listed at most twice, for a square matrix"
            raise InputError(message, location)
        resolved_plates.append(plate.column_plate if plate in resolved_plates else plate)
    return tuple(resolved_plates)


def broadcast_plates(location: Location, *groups: Plates) -> Plates:
    """Return the plates of an element-wise operation whose operands have the plates in `groups`."""
    plates = merge_plates(*groups)
    check_plate_limits(plates, "the expression", location)
    for plate in find_square_plates(plates):
        if any(plate in group and plate.column_plate not in group for group in groups):
            message = f"a matrix on `[{plate.name}, {plate.name}]` cannot be combined element-wise with a "
            message += f"vector on `{plate.name}`, which could be broadcast along rows or columns"
            raise InputError(message, location, "write `diag(v)`, `outer(v, v)` or `M @ v`")
    return plates


def format_plates(plates: Plates) -> str:
    if not plates:
        return "no plate"
    return f"plate{'s' * (len(plates) > 1)} {format_names(plate.name for plate in plates)}"


class SizeDiagnostic(Diagnostic):
    """Reports a value that exceeds a size limit because of its plates, regardless of the data."""


def check_plate_limits(plates: Plates, description: str, location: Location) -> None:
    if len(plates) > limits.MAX_PLATES:
        detail = f"indexed by {len(plates):,} plates; the limit is {limits.MAX_PLATES} plates"
        raise InputError.from_diagnostics(SizeDiagnostic(f"{description} would be {detail}", location))
    for plate in find_square_plates(plates):
        if plate.declared_size > limits.MAX_MATRIX_ROWS:
            matrix = f"a dense matrix with {plate.declared_size:,} rows on plate `{plate.name}`"
            message = f"{description} would be {matrix}; the limit is {limits.MAX_MATRIX_ROWS:,} rows"
            raise InputError.from_diagnostics(SizeDiagnostic(message, location))
    if len(plates) > 1 and not (len(plates) == 2 and find_square_plates(plates)):
        description += f", on {format_plates(plates)},"
        check_element_count(count_declared_elements(plates), description, location, SizeDiagnostic)


def count_declared_elements(plates: Iterable[Plate]) -> int:
    return math.prod(plate.declared_size for plate in plates)


def check_element_count(
    count: int, description: str, location: Location, diagnostic_type: type[Diagnostic] = Diagnostic
) -> None:
    if count > limits.MAX_ELEMENTS:
        detail = f"{count:,} elements; the limit is {limits.MAX_ELEMENTS:,} elements"
        raise InputError.from_diagnostics(diagnostic_type(f"{description} would have {detail}", location))
