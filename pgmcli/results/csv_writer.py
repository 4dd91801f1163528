"""Writes CSV quickly at full precision, escaping text that a spreadsheet would run as a formula."""

import csv
import io
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from pgmcli.labels import FORMULA_PREFIXES, escape_formula
from pgmcli.results.record import convert_to_numeric_array

if TYPE_CHECKING:
    import pyarrow

CsvColumn = NDArray[Any] | Sequence[str]

SPECIAL_BYTES = (b",", b'"', b"\n", b"\r")
BATCH_ROWS = 8192


def write_csv(path: Path, header: Sequence[str], blocks: Iterable[Sequence[CsvColumn]]) -> None:
    """Write `header` and `blocks`, each the columns of some rows, to `path`. NaN is an empty cell."""
    import pyarrow.csv

    header_line = io.StringIO()
    csv.writer(header_line).writerow(map(escape_formula, header))  # Arrow would quote every name
    with path.open("wb") as file:
        file.write(header_line.getvalue().removesuffix("\r\n").encode() + b"\n")
        for block in blocks:
            arrays, needs_quotes = zip(*map(_to_arrow_array, block), strict=True)
            options = pyarrow.csv.WriteOptions(include_header=False, batch_size=BATCH_ROWS)
            options.quoting_style = "needed" if any(needs_quotes) else "none"
            pyarrow.csv.write_csv(pyarrow.RecordBatch.from_arrays(list(arrays), list(header)), file, options)


def deduplicate_names(names: Iterable[str], format_suffix: Callable[[int], str]) -> list[str]:
    """Append `format_suffix(n)` to the n-th occurrence of each name, for n > 1."""
    counts: Counter[str] = Counter()
    unique_names = []
    for name in names:
        counts[name] += 1
        unique_names.append(name if counts[name] == 1 else f"{name}{format_suffix(counts[name])}")
    return unique_names


def _to_arrow_array(column: CsvColumn) -> tuple[pyarrow.Array, bool]:
    """Return `column` as an Arrow array, and whether it needs quoting.

    The array is built from buffers, because `pyarrow.array` imports pandas if it is installed.
    """
    import pyarrow

    numbers = convert_to_numeric_array(column)
    if numbers is None:
        return _to_arrow_strings(list(column))
    validity_bitmap = np.packbits(~np.isnan(numbers), bitorder="little")
    if not validity_bitmap.any():
        return pyarrow.nulls(len(numbers), pyarrow.string()), False
    buffers = [pyarrow.py_buffer(validity_bitmap), pyarrow.py_buffer(np.ascontiguousarray(numbers))]
    return pyarrow.Array.from_buffers(pyarrow.from_numpy_dtype(numbers.dtype), len(numbers), buffers), False


def _to_arrow_strings(column: list[str]) -> tuple[pyarrow.Array, bool]:
    import pyarrow

    content, offsets = _encode_strings(column)
    first_bytes = np.frombuffer(content, np.uint8)[offsets[:-1][np.diff(offsets) > 0]]
    if np.isin(first_bytes, list(map(ord, FORMULA_PREFIXES))).any():
        content, offsets = _encode_strings(list(map(escape_formula, column)))
    buffers = [None, pyarrow.py_buffer(offsets), pyarrow.py_buffer(content)]
    array = pyarrow.Array.from_buffers(pyarrow.large_string(), len(column), buffers)
    return array, any(special_byte in content for special_byte in SPECIAL_BYTES)


def _encode_strings(column: list[str]) -> tuple[bytes, NDArray[np.int64]]:
    """Return the concatenated UTF-8 bytes of `column`, and the `len(column) + 1` offsets into them."""
    content = "".join(column).encode()
    lengths = map(len, column) if content.isascii() else map(len, map(str.encode, column))
    offsets = np.zeros(len(column) + 1, np.int64)
    np.cumsum(np.fromiter(lengths, np.int64, len(column)), out=offsets[1:])
    return content, offsets
