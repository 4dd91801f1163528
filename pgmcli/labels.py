"""Formats, sorts and matches the labels of a plate."""

import itertools
import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from typing import Any, overload

from pgmcli.dates import attach_date_format, is_uniform_iso, pair_timestamps, parse_dates

NUMBER = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?", re.ASCII)
ZERO_PADDED = re.compile(r"[+-]?0\d")
NA_TEXTS = frozenset({"NA", "NaN", "nan", "<NA>"})  # missing values, unless the spec uses them as labels
# Durations as Arrow and NumPy print them, which depends on the storage unit.
DURATION = re.compile(r"(-?\d{1,19}) (?:([mun]?s)|(sec|mil|mic|nan)[a-z]*)", re.ASCII)
NANOSECOND_EXPONENTS = {"s": 9, "sec": 9, "ms": 6, "mil": 6, "us": 3, "mic": 3, "ns": 0, "nan": 0}
AMBIGUOUS_DATE = -2  # from `find_labels`: the match depends on the order of day and month
FORMULA_PREFIXES = frozenset("=+-@\t\r")
SIGN_OR_NUMBER = re.compile(rf"[+-]|{NUMBER.pattern}", re.ASCII)


def escape_formula(text: str) -> str:
    """Prefix `text` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    return f"'{text}" if text[:1] in FORMULA_PREFIXES and not SIGN_OR_NUMBER.fullmatch(text) else text


def unescape_formula(text: str) -> str:
    return text[1:] if text[:1] == "'" and escape_formula(text[1:]) == text else text


class IntegerLabels(Sequence[str]):
    """A sequence of integer labels, each converted to a string only on access."""

    def __init__(self, numbers: Sequence[int] | Any) -> None:
        self.numbers = numbers  # a range or an integer array

    def __len__(self) -> int:
        return len(self.numbers)

    def __iter__(self) -> Iterator[str]:
        return map(str, self.numbers if isinstance(self.numbers, range) else self.numbers.tolist())  # type: ignore[union-attr]

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[str]: ...
    def __getitem__(self, index: int | slice) -> str | Sequence[str]:
        selection = self.numbers[index]
        return IntegerLabels(selection) if isinstance(index, slice) else str(selection)


def parse_number(label: str) -> float | None:
    return float(label) if NUMBER.fullmatch(label) else None


def format_label(number: float) -> str:
    return str(int(number)) if number.is_integer() and abs(number) < 1e16 else repr(float(number))


def sort_labels(labels: Iterable[str]) -> list[str]:
    """Sort `labels` numerically if all are numbers, and lexicographically otherwise."""
    sorted_labels = sorted(labels)
    return sorted(sorted_labels, key=float) if all(map(NUMBER.fullmatch, sorted_labels)) else sorted_labels


def normalise_label(label: str) -> str:
    return unicodedata.normalize("NFC", label)


def make_levels(texts: Iterable[str], date_format: str | None) -> tuple[list[str], dict[str, str]]:
    """Sort the distinct `texts`, and merge those that represent the same date.

    Returns the levels, and the level of each merged text. Dates remain in lexicographic order if their
    chronological order depends on whether the day or the month comes first.
    """
    levels = attach_date_format(sort_labels(texts), date_format)
    if not date_format and is_uniform_iso(levels):
        return levels, {}
    timestamps = list(parse_dates(levels).values())
    if not timestamps:
        return levels, {}
    if len(timestamps) == 1 and len(set(timestamps[0])) == len(levels):
        order = sorted(range(len(levels)), key=timestamps[0].__getitem__)
        return attach_date_format([levels[index] for index in order], date_format), {}
    level_by_date: dict[tuple[int, ...], str] = {}
    aliases = {}
    for level, date in zip(levels, zip(*timestamps, strict=True), strict=True):
        if level_by_date.setdefault(date, level) is not level:
            aliases[level] = level_by_date[date]
    dates = sorted(level_by_date)
    is_ordered = all(a[i] < b[i] for i in range(1, len(timestamps)) for a, b in itertools.pairwise(dates))
    merged_levels = [level_by_date[date] for date in (dates if is_ordered else level_by_date)]
    return attach_date_format(merged_levels, date_format), aliases


def find_labels(queries: Sequence[str], labels: Sequence[str], *, by_value: bool = False) -> list[int]:
    """Return the index in `labels` of each of `queries`: -1 if it is missing, or `AMBIGUOUS_DATE`.

    Without an exact match, a query matches the unique label that is an equal Unicode text, number, date or
    duration. Zero-padded numbers are identifiers, so `7` matches `007` only with `by_value`.
    """
    if isinstance(labels, IntegerLabels) and isinstance(label_range := labels.numbers, range):
        integers = (int(x) if x is not None and x.is_integer() else None for x in map(parse_number, queries))
        return [label_range.index(x) if x is not None and x in label_range else -1 for x in integers]
    if queries is labels:  # a column and its own `levels` plate
        return list(range(len(labels)))
    index_by_text = {label: index for index, label in enumerate(labels)}
    indices = [index_by_text.get(label, -1) for label in queries]
    if -1 not in indices:
        return indices

    by_value = by_value or isinstance(labels, IntegerLabels)

    def make_key(label: str) -> Decimal | str:
        if NUMBER.fullmatch(label) and (by_value or not ZERO_PADDED.match(label)):
            with suppress(InvalidOperation):  # an exponent beyond the range of `Decimal`
                return Decimal(label)
        if duration := DURATION.fullmatch(label):
            return f"{int(duration[1]) * 10 ** NANOSECOND_EXPONENTS[duration[2] or duration[3]]} ns"
        return normalise_label(label)

    index_by_key: dict[Decimal | str, int] = {}
    for label, index in index_by_text.items():
        key = make_key(label)
        index_by_key[key] = -1 if key in index_by_key else index
    pairs = zip(indices, queries, strict=True)
    indices = [index if index >= 0 else index_by_key.get(make_key(label), -1) for index, label in pairs]
    return _find_dates(queries, labels, indices) if -1 in indices else indices


def _find_dates(queries: Sequence[str], labels: Sequence[str], indices: list[int]) -> list[int]:
    """Replace each -1 in `indices` with the index of the label that is the same date as the query."""
    candidates = []
    for query_timestamps, timestamps in pair_timestamps(queries, labels):
        index_by_time = {timestamp: index for index, timestamp in enumerate(timestamps)}
        candidates.append([index_by_time.get(timestamp, -1) for timestamp in query_timestamps])
    return [
        index if index >= 0 or not matches else matches[0] if len(set(matches)) == 1 else AMBIGUOUS_DATE
        for index, *matches in zip(indices, *candidates, strict=True)
    ]


def format_element_names(
    name: str, labels: Sequence[Sequence[str]], flat_indices: Iterable[Any] | None = None
) -> list[str]:
    """Return names such as `slope` or `w[2,g]` for `flat_indices`, or for all elements in C order."""
    if not labels:
        return [name]
    if flat_indices is None:
        subscripts = labels[0] if len(labels) == 1 else map(",".join, itertools.product(*labels))
        return [f"{name}[{subscript}]" for subscript in subscripts]
    strides = [math.prod(map(len, labels[axis + 1 :])) for axis in range(len(labels))]
    plates = list(zip(labels, strides, strict=True))
    positions = map(int, flat_indices)
    return [f"{name}[{','.join(plate[i // step % len(plate)] for plate, step in plates)}]" for i in positions]
