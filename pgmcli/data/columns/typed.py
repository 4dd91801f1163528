"""Represents typed (non-text) columns, and converts pandas arrays without importing pandas."""

import datetime
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from numbers import Number
from pathlib import PurePath
from types import NoneType
from typing import Any, NoReturn
from uuid import UUID

import numpy as np
from numpy.typing import NDArray

from pgmcli.data.raw_table import Cells, TextCells
from pgmcli.errors import InputError, Location
from pgmcli.labels import format_label

MAX_CELL_EXCERPT = 40
NULL_TEXTS = ("None", "nan", "NaN", "NaT", "<NA>")  # `str` of the null objects
# The types whose text identifies their value. pandas' are matched by name, to avoid importing it.
SCALAR_TYPES = (NoneType, str, bytes, Number, np.generic, Enum, UUID, PurePath)
TEMPORAL_TYPES = (datetime.date, datetime.time, datetime.timedelta)
CONTAINER_TYPES = (list, tuple, dict, np.ndarray)
PANDAS_TYPE_NAMES = ("NAType", "Period", "Interval")


class UnsupportedTypeError(Exception):
    """Raised with the name of a column's unsupported data type."""


def convert_array(column: NDArray[Any]) -> Cells:
    """Convert `column` to cells. Masked cells are missing, and a one-element vector is a scalar."""
    if column.ndim > 1 and column.size == len(column):
        column = column.reshape(-1)
    if column.dtype.kind in "iuf" and column.ndim == 1:
        return NumberCells(np.asarray(column), np.ma.getmaskarray(column))
    return TextCells(format_array(column))


def format_array(column: NDArray[Any]) -> list[str]:
    if column.dtype.kind in "mM" and column.ndim == 1:
        times = np.ma.filled(column, np.array("NaT", column.dtype).flat[0])
        texts = times.astype("U48").tolist()  # `astype(str)` truncates the unit of a duration
        return ["" if text == "NaT" else trim_timestamp(text) for text in texts]
    cells = column.tolist()
    if column.dtype.kind == "O":
        for cell_type in set(map(type, cells)):
            is_supported = issubclass(cell_type, SCALAR_TYPES + TEMPORAL_TYPES + CONTAINER_TYPES)
            if not is_supported and cell_type.__name__ not in PANDAS_TYPE_NAMES:
                raise UnsupportedTypeError(cell_type.__name__)
    return list(map(format_cell, cells))


def format_cell(cell: Any) -> str:
    if isinstance(cell, str):
        return cell
    if isinstance(cell, float):
        text = format_label(cell)
    elif cell is None or cell is np.ma.masked:
        return ""
    elif isinstance(cell, bytes):
        return cell.decode(errors="backslashreplace")
    elif isinstance(cell, (bool, np.bool_)):
        return str(cell).lower()
    elif isinstance(cell, np.floating):
        text = format_label(float(str(cell)))
    elif isinstance(cell, (datetime.datetime, np.datetime64)):
        text = str(cell) if str(cell) in NULL_TEXTS else trim_timestamp(str(cell))
    else:
        text = str(cell)
    return "" if text in NULL_TEXTS else text


def truncate_cell(text: str) -> str:
    excerpt = "".join(c if c.isprintable() else repr(c)[1:-1] for c in text[:MAX_CELL_EXCERPT])
    return excerpt if len(text) <= MAX_CELL_EXCERPT else f"{excerpt}..."


def trim_timestamp(text: str) -> str:
    """Drop a zero fraction and a time of midnight, so that a label does not depend on the storage unit."""
    text = text.replace("T", " ")
    seconds, _, fraction = text.partition(".")
    return text if fraction.strip("0") else seconds.removesuffix(" 00:00:00").removesuffix(" 00:00")


def to_masked_array(values: NDArray[Any]) -> NDArray[Any]:
    """Return a masked view of `values`; `np.ma.asarray` would retain the subclass and astropy's units."""
    return np.ma.array(np.asarray(values), mask=np.ma.getmask(values))


@dataclass(frozen=True)
class NumberCells(Cells):
    """A numeric column. Integers retain their dtype, since a float would round a long identifier."""

    numbers: NDArray[Any]
    null_mask: NDArray[np.bool_]

    def get_text(self, row: int) -> str:
        return "" if self.null_mask[row] else format_cell(widen_floats(self.numbers[[row]]).item())

    def factorise_texts(self) -> tuple[NDArray[np.intp], list[str]]:
        numbers, codes = np.unique(self.numbers, return_inverse=True)
        texts = list(map(format_cell, widen_floats(numbers).tolist()))
        return CodedCells(codes, self.null_mask, texts).factorise_texts()

    def to_floats(self) -> NDArray[np.float64]:
        return np.where(self.null_mask, np.nan, widen_floats(self.numbers).astype(float))


def widen_floats(numbers: NDArray[Any]) -> NDArray[Any]:
    """Widen short floats via their decimal text, so that `missing: [-99.9]` and `x <= 0.1` match."""
    if numbers.dtype.kind != "f" or numbers.dtype.itemsize > 4:
        return numbers
    unique_values, codes = np.unique(numbers, return_inverse=True)
    return unique_values.astype("S16").astype(float)[codes]


@dataclass(frozen=True)
class CodedCells(Cells):
    """A dictionary-encoded column: the code of each non-null cell is an index into `texts`."""

    codes: NDArray[Any]
    null_mask: NDArray[np.bool_]
    texts: Sequence[str]
    is_ordered: bool = False  # whether `texts` are the categories of an ordered categorical
    pandas_type: str | None = None  # the Arrow extension type that `texts` were decoded from

    def get_text(self, row: int) -> str:
        return "" if self.null_mask[row] else self.texts[self.codes[row]].strip()

    def factorise_texts(self) -> tuple[NDArray[np.intp], list[str]]:
        codes = np.where(self.null_mask, len(self.texts), self.codes.astype(np.intp))
        used_codes = np.flatnonzero(np.bincount(codes))
        all_texts = [*self.texts, ""]
        merged_codes, texts = TextCells([all_texts[code] for code in used_codes.tolist()]).factorise_texts()
        return merged_codes[np.searchsorted(used_codes, codes)], texts


@dataclass(frozen=True)
class UnsupportedCells(Cells):
    """A column that raises only when used. `get_text` succeeds, as checks of other columns call it."""

    type_name: str
    header: str
    file: str

    def get_text(self, row: int) -> str:
        return f"<{self.type_name}>"

    def factorise_texts(self) -> NoReturn:
        message = f"column `{self.header}` has the unsupported type `{self.type_name}`"
        raise InputError(message, Location(self.file), "convert the column to numbers or strings")


class LazyCells(Cells):
    """A column whose conversion, and any error from it, is deferred until first use."""

    def __init__(self, factory: Callable[..., Cells], *arguments: Any) -> None:
        self._factory, self._arguments = factory, arguments

    @cached_property
    def cells(self) -> Cells:
        return self._factory(*self._arguments)

    def get_text(self, row: int) -> str:
        return self.cells.get_text(row)

    def factorise_texts(self) -> tuple[NDArray[np.intp], list[str]]:
        return self.cells.factorise_texts()

    def to_floats(self) -> NDArray[np.float64] | None:
        return self.cells.to_floats()


def get_coded_cells(cells: Cells) -> CodedCells | None:
    cells = cells.cells if isinstance(cells, LazyCells) else cells
    return cells if isinstance(cells, CodedCells) else None


def convert_pandas_array(array: Any) -> NumberCells | CodedCells:
    """Convert a pandas extension `array`; `np.asarray` would cast nullable integers to floats."""
    dtype = getattr(array.dtype, "numpy_dtype", None)
    if dtype is not None and dtype.kind in "iuf":
        return NumberCells(array.to_numpy(dtype, copy=True, na_value=0), np.array(array.isna()))
    if getattr(array.dtype, "ordered", False) and array.categories.dtype.kind not in "iuf":
        texts = format_array(np.asarray(array.categories))
        return CodedCells(array.codes.copy(), array.codes < 0, texts, is_ordered=True)
    codes, unique_array = array.factorize()
    unique_values = np.asarray(unique_array)
    if unique_values.dtype.kind in "iuf" and len(unique_values):
        return NumberCells(unique_values[codes], codes < 0)
    return CodedCells(codes, codes < 0, format_array(unique_values))
