"""Converts Arrow arrays (columns of Parquet files, and of pyarrow and Polars tables) to cells.

`pyarrow.array`, `pyarrow.scalar` and `to_numpy` import pandas if it is installed, which takes longer than a
small fit. Values are therefore exported from Arrow only as buffers and lists.
"""

import json
import re
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pgmcli.data.columns import typed
from pgmcli.data.columns.typed import CodedCells, NumberCells, UnsupportedTypeError

# For any other extension type, the stored values may not be the logical ones.
SUPPORTED_EXTENSIONS = ("arrow.uuid", "arrow.json", "arrow.bool8", "arrow.fixed_shape_tensor")
UTC_OFFSET = re.compile(r"(?:\.0+)?(?:Z|([+-]\d\d)(\d\d))$")


def copy_to_buffer(content: bytes | memoryview) -> Any:
    """Copy `content` into Arrow memory: a thread that frees a Python buffer at shutdown aborts."""
    buffer = pa.allocate_buffer(len(content))
    memoryview(buffer).cast("B")[:] = content
    return buffer


def view_numbers(array: Any) -> NDArray[Any]:
    """Return a NumPy view of `array`, with arbitrary values where it is null."""
    kind = "f" if pa.types.is_floating(array.type) else "i" if pa.types.is_signed_integer(array.type) else "u"
    item_size = array.type.byte_width
    return np.frombuffer(array.buffers()[1], f"{kind}{item_size}", len(array), array.offset * item_size)


def get_null_mask(array: Any) -> NDArray[np.bool_]:
    if not array.null_count:
        return np.zeros(len(array), dtype=bool)
    validity_bits = np.unpackbits(np.frombuffer(array.buffers()[0], np.uint8), bitorder="little")
    return validity_bits[array.offset : array.offset + len(array)] == 0


def convert_arrow_array(array: Any, metadata: dict[bytes, bytes] | None = None) -> NumberCells | CodedCells:
    """Convert `array` to cells. The field's `metadata` may name an unregistered extension type."""
    if isinstance(array, pa.ChunkedArray):
        array = array.combine_chunks()
    if metadata and (name := metadata.get(b"ARROW:extension:name")):
        return _convert_extension(array, name.decode(), metadata.get(b"ARROW:extension:metadata", b""))
    data_type = array.type
    if isinstance(data_type, pa.BaseExtensionType) and data_type.extension_name not in SUPPORTED_EXTENSIONS:
        parameters = data_type.__arrow_ext_serialize__() if isinstance(data_type, pa.ExtensionType) else b""
        return _convert_extension(array.storage, data_type.extension_name, parameters)
    if pa.types.is_integer(data_type) or pa.types.is_floating(data_type):
        return NumberCells(view_numbers(array), get_null_mask(array))
    if pa.types.is_boolean(data_type):
        return CodedCells(view_numbers(array.cast(pa.uint8())), get_null_mask(array), ["false", "true"])
    if pa.types.is_dictionary(data_type):
        texts = _format_dictionary(array.dictionary)
        return CodedCells(view_numbers(array.indices), get_null_mask(array.indices), texts, data_type.ordered)
    return CodedCells(np.arange(len(array)), np.zeros(len(array), dtype=bool), _format_values(array))


def _convert_extension(storage: Any, name: str, parameters: bytes) -> NumberCells | CodedCells:
    if name not in ("pandas.period", "pandas.interval") or find_spec("pandas") is None:
        raise UnsupportedTypeError(name)
    import pandas as pd

    dtype_class = pd.PeriodDtype if name == "pandas.period" else pd.IntervalDtype
    try:
        array = dtype_class(**json.loads(parameters)).__from_arrow__(storage)
    except TypeError, ValueError:  # such as a frequency alias that pandas has removed
        raise UnsupportedTypeError(f"{name} {parameters.decode()}") from None
    cells = typed.convert_pandas_array(array)
    assert isinstance(cells, CodedCells)
    return replace(cells, null_mask=cells.null_mask | get_null_mask(storage), pandas_type=name)


def _format_dictionary(dictionary: Any) -> list[str]:
    if not (pa.types.is_floating(dictionary.type) or isinstance(dictionary.type, pa.BaseExtensionType)):
        return _format_values(dictionary)
    return list(map(convert_arrow_array(dictionary).get_text, range(len(dictionary))))


def _format_values(array: Any) -> list[str]:
    data_type = array.type
    if pa.types.is_interval(data_type):
        raise UnsupportedTypeError(str(data_type))
    if pa.types.is_duration(data_type):  # a bare count would be parsed as a unitless number
        counts = array.view(pa.int64()).to_pylist()
        return ["" if count is None else f"{count} {data_type.unit}" for count in counts]
    if not pa.types.is_temporal(data_type):
        return list(map(typed.format_cell, array.to_pylist()))
    texts = [text or "" for text in array.cast(pa.string()).to_pylist()]
    if getattr(data_type, "tz", None):  # the offset as `datetime` formats it
        return [UTC_OFFSET.sub(lambda match: f"{match[1] or '+00'}:{match[2] or '00'}", t) for t in texts]
    return list(map(typed.trim_timestamp, texts))
