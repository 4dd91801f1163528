"""Splits the rows of a text table into columns, with Arrow's CSV reader."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import csv

from pgmcli.data.columns.arrow import copy_to_buffer, get_null_mask, view_numbers
from pgmcli.data.delimited.dialect import Dialect
from pgmcli.data.delimited.rows import RowIndex, make_row_length_error
from pgmcli.data.raw_table import MISSING_TEXTS, Cells, TextCells
from pgmcli.labels import unescape_formula

BLOCK_BYTES = 1 << 20
MAX_PYTHON_ENCODED_ROWS = 100_000  # Python encodes these in less time than `pyarrow.compute` takes to import


class CsvParser:
    """Converts the requested columns in one pass, and any other column on demand."""

    def __init__(self, rows: RowIndex, dialect: Dialect, markers: Collection[str]) -> None:
        self.rows = rows
        self._dialect = dialect
        self._null_values = [*MISSING_TEXTS, *markers]
        self._buffer = copy_to_buffer(rows.extract_content())
        starts = rows.lines.starts
        spans = (starts[last + 1] - starts[first] for first, last in rows.last_lines.items())
        max_row_bytes = int(max([np.diff(starts).max(), *spans]))
        block_size = min(max(BLOCK_BYTES, 2 * max_row_bytes), 2**30)
        names = list(map(str, range(len(dialect.headers))))
        self._read_options = csv.ReadOptions(column_names=names, use_threads=False, block_size=block_size)
        has_newlines = bool(rows.last_lines)
        self._parse_options = csv.ParseOptions(delimiter=dialect.separator, newlines_in_values=has_newlines)
        self._strings: dict[int, Any] = {}
        self._floats: dict[int, NDArray[np.float64] | None] = {}
        # Either pass validates that all rows have the same cell count.
        if not (dialect.numeric_columns and self._try_read_floats(dialect.numeric_columns)):
            self.get_strings(min(dialect.used_columns, default=0))
            self._read_floats(dialect.numeric_columns)

    def get_strings(self, index: int) -> Any:
        if index not in self._strings:
            indices = sorted({index, *self._dialect.used_columns} - self._strings.keys())
            columns = self._read_columns(indices, pa.string())
            if columns is None:
                raise make_row_length_error(self.rows, self._dialect)
            self._strings.update(zip(indices, columns, strict=True))
        return self._strings[index]

    def get_floats(self, index: int) -> NDArray[np.float64] | None:
        if index not in self._floats:
            self._read_floats([index])
        return self._floats[index]

    def _read_floats(self, indices: list[int]) -> None:
        """Read the columns at `indices` as floats, bisecting to isolate those that Arrow cannot convert."""
        if not indices or self._try_read_floats(indices):
            return
        if len(indices) == 1:
            self._floats[indices[0]] = None
        else:
            self._read_floats(indices[::2])
            self._read_floats(indices[1::2])

    def _try_read_floats(self, indices: list[int]) -> bool:
        columns = self._read_columns(indices, pa.float64())
        for index, column in zip(indices, columns or [], strict=False):
            self._floats[index] = np.concatenate([_to_numpy(chunk) for chunk in column.chunks])
        return columns is not None

    def _read_columns(self, indices: list[int], data_type: Any) -> list[Any] | None:
        """Read on one thread, leaving the cores to the sampler; return None if a row or cell is invalid."""
        names = list(map(str, indices))
        options = csv.ConvertOptions(include_columns=names, null_values=self._null_values, check_utf8=False)
        options.column_types = dict.fromkeys(names, data_type)
        options.decimal_point = "," if self._dialect.has_decimal_comma else "."
        try:
            table = csv.read_csv(self._buffer, self._read_options, self._parse_options, options)
        except pa.ArrowInvalid:
            return None
        return table.columns if table.num_rows == len(self.rows.first_lines) else None


def _to_numpy(floats: Any) -> NDArray[np.float64]:
    values = view_numbers(floats)
    return np.where(get_null_mask(floats), np.nan, values) if floats.null_count else values


def _factorise_strings(strings: Any) -> tuple[NDArray[np.intp], list[str]]:
    return TextCells([unescape_formula(text.strip()) for text in strings.to_pylist()]).factorise_texts()


@dataclass(frozen=True)
class ParsedCells(Cells):
    parser: CsvParser
    index: int

    def get_text(self, row: int) -> str:
        return unescape_formula(self.parser.rows.get_cells(row)[self.index])

    def factorise_texts(self) -> tuple[NDArray[np.intp], list[str]]:
        strings = self.parser.get_strings(self.index)
        if len(strings) <= MAX_PYTHON_ENCODED_ROWS:
            return _factorise_strings(strings)
        chunks = strings.dictionary_encode().chunks  # they share one dictionary
        codes, texts = _factorise_strings(chunks[-1].dictionary)
        return codes[np.concatenate([np.from_dlpack(chunk.indices) for chunk in chunks])], texts

    def to_floats(self) -> NDArray[np.float64] | None:
        return self.parser.get_floats(self.index)
