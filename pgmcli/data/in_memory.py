"""Converts in-memory tables and arrays from the Python API, and inline tables from the spec."""

import contextlib
import hashlib
import json
import sys
from collections.abc import Mapping, Set
from dataclasses import dataclass, replace
from decimal import Decimal
from itertools import chain
from numbers import Real
from types import NoneType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pgmcli.data.columns import typed
from pgmcli.data.columns.typed import CodedCells, NumberCells, UnsupportedTypeError, convert_array
from pgmcli.data.raw_table import Cells, RawTable, TextCells
from pgmcli.errors import InputError, Location
from pgmcli.spec.records import DataSpec, Identifier, InMemoryData

MAX_EXACT_INTEGER = 2**53  # in a float
YAML_MISSING = ("null", "Null", "NULL", "~")


@dataclass(frozen=True)
class InMemoryColumn:
    header: str
    row_count: int
    cells: Cells
    digest: bytes  # SHA-256


def format_source_name(name: str) -> str:
    """Return the file name that messages use for in-memory data; its line numbers are 1-based rows."""
    return f"<{name}>"


def copy_data(name: str, content: Any) -> NDArray[Any] | list[InMemoryColumn]:
    """Copy a mapping, data frame or structured array as columns, or else as an array, with masks."""
    file = format_source_name(name)
    try:
        columns = _get_columns(content)
    except TypeError:  # a lazy query has column names, but no values
        message = f"cannot read the columns of `{name}`, which has the type `{type(content).__name__}`"
        raise InputError(message, Location(file), "pass a data frame or a mapping of columns") from None
    if columns is not None:
        return [_copy_column(str(header), values, file) for header, values in columns]
    try:
        cells = _convert_extension_array(content)
    except UnsupportedTypeError as error:
        raise InputError(f"`{name}` has the unsupported type `{error}`", Location(file)) from None
    if isinstance(cells, NumberCells):
        return np.ma.array(cells.numbers, mask=cells.null_mask)
    return copy_array(content)


def convert_to_builtins(value: Any) -> Any:
    """Replace the data frames, arrays and nulls in `value` with dicts, lists and None."""
    if isinstance(value, str):
        return value
    if isinstance(value, list | tuple):
        return list(map(convert_to_builtins, value))
    if isinstance(value, Mapping) or _is_instance(value, "pandas", "DataFrame"):
        return {key: convert_to_builtins(item) for key, item in value.items()}
    try:
        if cells := _convert_extension_array(value):
            return list(map(cells.get_text, range(len(value))))
    except UnsupportedTypeError as error:
        location = Location(format_source_name("spec"))
        raise InputError(f"an array in `spec` has the unsupported type `{error}`", location) from None
    if hasattr(value, "__array__") and value is not np.ma.masked:
        array = copy_array(value)
        if array.dtype.kind in "mM" or array.dtype == np.float32:  # `tolist` would change their text
            flat_cells = convert_array(array.ravel())
            return np.reshape(list(map(flat_cells.get_text, range(array.size))), array.shape).tolist()
        value = array.tolist()
        if array.ndim:
            return convert_to_builtins(value)
    text = typed.format_cell(value)
    return text if isinstance(value, bytes) else value if text else None


def _is_instance(value: Any, module_name: str, *class_names: str) -> bool:
    """Test `isinstance` without importing `module_name`: an unimported class has no instances."""
    module = sys.modules.get(module_name)
    return module is not None and isinstance(value, tuple(getattr(module, name) for name in class_names))


def _get_columns(content: Any) -> list[tuple[Any, Any]] | None:
    if isinstance(content, Mapping) or _is_instance(content, "pandas", "DataFrame"):
        return list(content.items())
    if _is_instance(content, "astropy.table", "Table"):
        from pgmcli.data.columns.astropy import flatten_columns

        return list(flatten_columns(content))
    fields = getattr(getattr(content, "dtype", None), "names", None)
    headers = fields or getattr(content, "column_names", None) or getattr(content, "columns", ())
    return [(header, content[header]) for header in headers] or None


def _copy_column(header: str, values: Any, file: str) -> InMemoryColumn:
    try:
        row_count = len(values)
    except TypeError:
        row_count = None
    if row_count is None or isinstance(values, str | bytes | Mapping | Set):
        message = f"column `{header}` must be a sequence of cells, but has the type `{type(values).__name__}`"
        raise InputError(message, Location(file))
    cells: Cells
    dtype = getattr(values, "dtype", None)
    # Timestamps are slow to format and often unused, so they are hashed as stored.
    if isinstance(dtype, np.dtype) and dtype.kind in "mM":
        times = np.ma.filled(copy_array(values), np.array("NaT", dtype).flat[0])
        cells, payload = typed.LazyCells(convert_array, times), str(dtype).encode() + times.tobytes()
    elif _is_instance(dtype, "pandas", "DatetimeTZDtype"):
        zoned_times = getattr(values, "array", values).copy()
        cells = typed.LazyCells(typed.convert_pandas_array, zoned_times)
        payload = str(dtype).encode() + zoned_times.asi8.tobytes()
    else:
        try:
            cells = _convert_extension_array(values) or convert_array(copy_array(values))
        except UnsupportedTypeError as error:
            cells = typed.UnsupportedCells(str(error), header, file)
        payload = _serialize_cells(cells)
    return InMemoryColumn(header, row_count, cells, hashlib.sha256(payload).digest())


def _convert_extension_array(values: Any) -> NumberCells | CodedCells | None:
    """Convert a pandas, pyarrow or Polars array with nulls or non-NumPy types; else return None."""
    if _is_instance(values, "pandas", "Series", "Index"):
        values = values.array
    if _is_instance(values, "pandas.api.extensions", "ExtensionArray"):
        if isinstance(values.dtype, np.dtype) or _is_instance(values, "pandas.arrays", "NumpyExtensionArray"):
            return None
        if not _is_instance(values.dtype, "pandas", "ArrowDtype"):
            return typed.convert_pandas_array(values)
        values = values.__arrow_array__()
    elif _is_instance(values, "polars", "Series"):
        if str(values.dtype) in ("Object", "Int128", "UInt128"):  # Arrow has no such types
            return None
        values = values.to_arrow()
    elif not _is_instance(values, "pyarrow", "Array", "ChunkedArray"):
        return None
    from pgmcli.data.columns.arrow import convert_arrow_array

    cells = convert_arrow_array(values)
    return replace(cells, numbers=cells.numbers.copy()) if isinstance(cells, NumberCells) else cells


def copy_array(values: Any) -> NDArray[Any]:
    """Copy `values` to an array. Mixed types remain objects, since coercion would change them."""
    if _is_instance(values, "astropy.time", "TimeBase"):
        from pgmcli.data.columns.astropy import convert_times

        values = convert_times(values)
    elif _is_instance(values, "polars", "Series"):
        values = values.to_list()
    if not isinstance(values, list | tuple):
        return typed.to_masked_array(np.asanyarray(values)).copy()
    element_types = set(map(type, values))
    if element_types <= {int, float, NoneType}:
        with contextlib.suppress(OverflowError):
            numbers = np.array(values, dtype=int if element_types == {int} else float)
            is_mixed = int in element_types and len(element_types) > 1
            if not (is_mixed and (abs(numbers) >= MAX_EXACT_INTEGER).any()):
                return numbers
    elif element_types <= {list, tuple}:
        if len(set(map(len, values))) == 1:
            flat_array = copy_array(list(chain.from_iterable(values)))
            return flat_array.reshape(len(values), len(values[0]), *flat_array.shape[1:])
    elif all(issubclass(cls, list | tuple | np.ndarray) for cls in element_types):
        rows = list(map(copy_array, values))
        if len({row.shape for row in rows}) == 1 and rows[0].ndim:
            return np.ma.stack(rows)
    elif len(element_types) == 1 and isinstance(values[0], bool | np.number):
        return np.array(values)
    return np.fromiter(values, dtype=object, count=len(values))


def read_in_memory_array(spec: InMemoryData) -> tuple[NDArray[Any], str]:
    """Return a float copy of `spec.content`, preserving its float width, and its SHA-256."""
    array = spec.content
    if isinstance(array, np.ndarray) and array.dtype.kind == "O":
        array = _convert_objects(array)
    if not isinstance(array, np.ndarray) or array.dtype.kind not in "biuf":
        message = f"`{spec.name}` has `plate`, so the data must be a rectangular array of real numbers"
        raise InputError(message, Location(format_source_name(spec.name)))
    values = np.ma.filled(array.astype(array.dtype if array.dtype.kind == "f" else float), np.nan)
    return values, hashlib.sha256(values.astype(float, copy=False).tobytes()).hexdigest()


def _convert_objects(array: NDArray[Any]) -> NDArray[np.float64] | None:
    """Convert `array` to floats, with NaN for nulls; return None if an element is not a real number."""
    elements = [element if typed.format_cell(element) else np.nan for element in array.ravel().tolist()]
    if not all(isinstance(element, Real | Decimal | np.bool_) for element in elements):
        return None
    return np.array(elements, dtype=float).reshape(array.shape)


def read_in_memory_table(spec: InMemoryData) -> RawTable:
    file, columns = format_source_name(spec.name), spec.content
    if not isinstance(columns, list):
        hint = "pass a data frame or a mapping of columns, or give it a `plate` in the spec"
        message = f"`{spec.name}` is a table, but the object passed for it has no named columns"
        raise InputError(message, Location(file), hint)
    if len({column.row_count for column in columns}) > 1:
        lengths = ", ".join(f"`{column.header}` has {column.row_count:,}" for column in columns)
        raise InputError(f"the columns of `{spec.name}` must have equal lengths: {lengths}", Location(file))
    if not columns or not columns[0].row_count:
        raise InputError(f"the table `{spec.name}` has no rows", Location(file))
    headers, cells = [column.header for column in columns], [column.cells for column in columns]
    digests = b"".join(column.digest for column in columns)
    sha256 = hashlib.sha256(json.dumps(headers).encode() + digests).hexdigest()
    row_count, location = columns[0].row_count, Location(file)
    return RawTable(file, sha256, row_count, headers, cells, location, lambda row, _: Location(file, row + 1))


def _serialize_cells(cells: Cells) -> bytes:
    """Serialise `cells` for hashing, omitting the arbitrary values stored under nulls."""
    if isinstance(cells, NumberCells):
        if not cells.null_mask.any():
            return cells.numbers.tobytes()
        return cells.null_mask.tobytes() + cells.numbers[~cells.null_mask].tobytes()
    if isinstance(cells, CodedCells):
        codes = cells.codes[~cells.null_mask]
        return cells.null_mask.tobytes() + codes.tobytes() + json.dumps(cells.texts).encode()
    return json.dumps(cells.texts).encode() if isinstance(cells, TextCells) else b""


def read_inline_table(spec: DataSpec, values: Mapping[str, tuple[Identifier, ...]]) -> RawTable:
    """Build a table from `values`, whose columns are already validated as non-empty and equally long."""
    columns = list(values.values())

    def locate_cell(row: int, column: int | None) -> Location:
        return columns[column or 0][row].location

    texts = {header: [cell.text for cell in column_cells] for header, column_cells in values.items()}
    sha256 = hashlib.sha256(json.dumps(texts).encode()).hexdigest()
    cells = list(map(TextCells, texts.values()))
    row_count = len(columns[0])
    table = RawTable(spec.location.file, sha256, row_count, list(texts), cells, spec.location, locate_cell)
    return replace(table, missing_markers=YAML_MISSING)
