"""Defines the value types of expressions: numbers, labels, and columns readable as either."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from pgmcli.data import ArrayFile, DataTable
from pgmcli.dates import RESOLUTIONS, pair_timestamps
from pgmcli.errors import InputError, Location, format_names, suggest_name
from pgmcli.expr.graph import Axis, Expr, make_data, to_expr
from pgmcli.expr.ops.arithmetic import equal, where
from pgmcli.expr.ops.indexing import take
from pgmcli.labels import AMBIGUOUS_DATE, find_labels, format_label
from pgmcli.model.label_order import make_ambiguous_date_error
from pgmcli.model.plates import Plate, Plates, parse_numeric_labels


@dataclass(frozen=True)
class Numeric:
    """Holds a numeric value. `expr` may omit the axes of `plates` along which it is constant."""

    expr: Expr
    plates: Plates = ()


@dataclass(frozen=True)
class Labelled:
    """Holds a categorical value. `expr` is an index into `labels`, or -1 for a missing value."""

    expr: Expr
    plates: Plates
    labels: Sequence[str]
    is_exhaustive: bool = False  # comparison with a label outside `labels` is an error
    by_value: bool = False  # labels are matched numerically, so `7` matches `007`


@dataclass(eq=False)
class Column:
    plate: Plate
    name: str
    is_lenient: bool = False  # text is parsed as NaN, for rows that are not yet filtered
    numeric: Expr | None = field(default=None, init=False)  # set on the first numeric use
    codes: Expr | None = field(default=None, init=False)

    @property
    def plates(self) -> Plates:
        return (self.plate,)

    @property
    def table(self) -> DataTable:
        assert self.plate.table
        return self.plate.table


@dataclass(frozen=True, eq=False)
class DataArray:
    """Represents an array declared under `data`, which expressions read as a `Numeric`."""

    name: str
    plates: Plates
    array_file: ArrayFile
    numeric: Expr


Value = Numeric | Labelled | Column
Source = Column | DataArray


def map_indices(indices: Expr, lookup_table: Sequence[float] | np.ndarray) -> Expr:
    """Return the expression `lookup_table[indices]`."""
    if indices.literal is not None:
        return to_expr(lookup_table[int(indices.literal)])
    offset = float(lookup_table[0]) if len(lookup_table) else 0.0
    if np.array_equal(lookup_table, offset + np.arange(len(lookup_table))):
        return indices + offset
    axis = Axis("labels", len(lookup_table))
    return take(make_data(lookup_table, [axis]), {axis: indices})


def to_numeric(value: Value, location: Location) -> Numeric:
    if isinstance(value, Column):
        if value.numeric is None:
            cell_values = value.table.get_numbers(value.name, strict=not value.is_lenient)
            value.numeric = make_data(cell_values, [value.plate.axis])
        return Numeric(value.numeric, value.plates)
    if isinstance(value, Numeric):
        return value
    numbers = parse_numeric_labels(value.labels)
    if numbers is None:
        message = f"expected a number, but the value is a label ({format_names(value.labels)})"
        hint = f"compare it, as in `== '{value.labels[0]}'`, or use it in a look-up"
        raise InputError(message, location, hint)
    return Numeric(map_indices(value.expr, numbers), value.plates)


def to_labelled(value: Labelled | Column) -> Labelled:
    if isinstance(value, Labelled):
        return value
    codes, labels = value.table.get_levels(value.name)
    if value.codes is None:
        value.codes = make_data(codes, [value.plate.axis])
    return Labelled(value.codes, value.plates, labels, by_value=value.table.legacy_labels)


def make_label(text: str) -> Labelled:
    """Return the label `text` of a number literal, which is matched numerically."""
    return Labelled(to_expr(0), (), [text], by_value=True)


def get_label_expr(value: Value) -> Expr:
    """Return the expression that identifies the label of `value`: its number or its label index."""
    return (to_labelled(value) if isinstance(value, Column) else value).expr


def is_text(value: Value) -> bool:
    if isinstance(value, Column):
        return not value.table.is_numeric(value.name)
    return isinstance(value, Labelled) and parse_numeric_labels(value.labels) is None


def infer_column_type(value: Value, location: Location) -> Numeric | Labelled:
    """Convert a column `value` to `Numeric` or `Labelled`, by its contents; return others unchanged."""
    if isinstance(value, Column):
        return to_labelled(value) if is_text(value) else to_numeric(value, location)
    return value


def find_label_indices(value: Labelled, labels: Sequence[str]) -> Expr:
    """Return the index in `labels` of each label of `value`, or -1 where there is no match."""
    indices = find_labels(value.labels, labels, by_value=value.by_value)
    if AMBIGUOUS_DATE in indices:
        date = value.labels[indices.index(AMBIGUOUS_DATE)]
        prefix = f"`{date}` must be matched with other dates"
        raise make_ambiguous_date_error(prefix, [date, *labels[:3]], None)
    if value.expr.is_fixed and value.expr.literal is None:
        return where(value.expr < 0, -1, map_indices(value.expr, indices or [-1]))
    return map_indices(value.expr, indices)


def build_equality(a: Value, b: Value, location: Location) -> Expr:
    """Build `a == b`, comparing labels if both operands can be labels, and numbers otherwise."""
    if isinstance(b, Labelled) and (b.is_exhaustive or isinstance(a, Numeric) or _is_literal(a)):
        a, b = b, a
    if isinstance(a, Labelled) and isinstance(b, Numeric) and a.is_exhaustive and b.expr.literal is not None:
        b = make_label(format_label(b.expr.literal))
    if isinstance(a, Numeric) or isinstance(b, Numeric):
        return equal(to_numeric(a, location).expr, to_numeric(b, location).expr)
    if isinstance(a, Column) and isinstance(b, Column) and not (is_text(a) or is_text(b)):
        return equal(to_numeric(a, location).expr, to_numeric(b, location).expr)
    left, right = to_labelled(a), to_labelled(b)
    indices = find_label_indices(right, left.labels)
    if left.is_exhaustive and indices.literal == -1:
        unknown_label = right.labels[0]
        operand = f"the operand with labels {format_names(left.labels)}"
        hint = suggest_name(unknown_label, left.labels) or "compare it with one of those labels"
        raise InputError(f"{operand} never equals `{unknown_label}`", location, hint)
    if indices.is_fixed:  # avoids `and`, whose false operand would mask a missing value in the other
        return equal(left.expr, where(indices < 0, -2, indices))
    return equal(left.expr, indices) & (indices >= 0)


def rank_dates(a: Value, b: Value, location: Location) -> tuple[Expr, Expr] | None:
    """Return ranks that order like the dates `a` and `b` (NaN if missing), or None for non-dates."""
    if isinstance(a, Numeric) or isinstance(b, Numeric) or not (is_text(a) or is_text(b)):
        return None
    left, right = to_labelled(a), to_labelled(b)
    rank_candidates = []
    for left_times, right_times in pair_timestamps(left.labels, right.labels):
        # Ranks relative to the shorter list, so that ambiguity matters only if it changes a result.
        times = np.array([*left_times, *right_times], dtype=object) // RESOLUTIONS
        split = len(left_times)
        pivots = np.unique(times[:split] if split < len(right_times) else times[split:])
        rank_candidates.append(pivots.searchsorted(times, "left") + pivots.searchsorted(times, "right"))
    if not rank_candidates:
        return None
    ranks = rank_candidates[0]
    if any(not np.array_equal(ranks, candidate) for candidate in rank_candidates):
        dates = [*left.labels[:3], *right.labels[:3]]
        raise make_ambiguous_date_error("the expression compares dates", dates, location)
    left_ranks, right_ranks = np.split(ranks, [len(left.labels)])
    left_expr = where(left.expr < 0, np.nan, map_indices(left.expr, left_ranks))
    return left_expr, where(right.expr < 0, np.nan, map_indices(right.expr, right_ranks))


def _is_literal(value: Value) -> bool:
    return not isinstance(value, Column) and value.expr.literal is not None
