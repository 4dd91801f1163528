"""Detects the format of a table file, and estimates its cell count without parsing it."""

import contextlib
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import PurePath
from typing import Any

import numpy as np

HEAD_BYTES = 1 << 16
FITS_SHAPE = re.compile(rb"NAXIS2  = *(\d{1,20}).{0,800}?TFIELDS = *(\d{1,4})")


@dataclass(frozen=True)
class FileFormat:
    name: str
    suffixes: tuple[str, ...]
    signature: bytes | None  # a pattern for the start of the file
    estimate_cells: Callable[[bytes], int]  # the cell count that a block contains or declares
    has_lines: bool = False
    bytes_per_cell: int = 20  # with `MAX_ELEMENTS`, bounds the size of a file with few, large cells


def _count_byte(character: bytes, block: bytes) -> int:
    return int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord(character)))


def _estimate_text_cells(block: bytes) -> int:
    """Return the line count of `block` times the minimum cell count of its first lines."""
    newline = b"\n" if b"\n" in block else b"\r"
    widths = [_count_line_cells(line) for line in block.split(newline, 20)[1:-1]]
    return _count_byte(newline, block) * min(widths) if widths else _count_line_cells(block)


def _count_line_cells(line: bytes) -> int:
    separator_count = line.count(b"\t") or line.count(b";") or line.count(b",") or line.count(b"|")
    return separator_count + 1 if separator_count else max(1, len(line.split()))


def _count_tag_pairs(block: bytes) -> int:
    return _count_byte(b"<", block) // 2


def _estimate_fits_cells(block: bytes) -> int:
    return sum(int(row_count) * int(column_count) for row_count, column_count in FITS_SHAPE.findall(block))


def list_parquet_chunks(metadata: Any) -> list[Any]:
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    return [group.column(index) for group in groups for index in range(group.num_columns)]


def count_parquet_cells(metadata: Any) -> int:
    value_count = sum(chunk.num_values for chunk in list_parquet_chunks(metadata))
    return max(metadata.num_rows * metadata.num_columns, value_count)


def _estimate_parquet_cells(block: bytes) -> int:
    """Return the cell count that the footer declares, or 0 if `block` does not contain the footer."""
    if block.endswith(b"PAR1"):
        from pyarrow import parquet

        from pgmcli.data.columns.arrow import copy_to_buffer

        with contextlib.suppress(OSError, ValueError):  # the footer starts in an earlier block
            return count_parquet_cells(parquet.read_metadata(copy_to_buffer(block)))
    return 0


TEXT = FileFormat("a text table", (), None, _estimate_text_cells, has_lines=True)
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
WORKBOOK_SIGNATURE = rb"PK\x03\x04|\xd0\xcf\x11\xe0"
WORKBOOK = FileFormat("a workbook", WORKBOOK_SUFFIXES, WORKBOOK_SIGNATURE, lambda _: 0, bytes_per_cell=10)
PARQUET = FileFormat("a Parquet file", (".parquet", ".pq"), rb"PAR1[\x00-\x08\x15]", _estimate_parquet_cells)
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
JSON_SIGNATURE = rb'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:'
JSON = FileFormat("a JSON file", JSON_SUFFIXES, JSON_SIGNATURE, partial(_count_byte, b","), bytes_per_cell=5)
ECSV = FileFormat("an ECSV table", (".ecsv",), rb"# %ECSV", _estimate_text_cells, has_lines=True)
FITS = FileFormat("a FITS file", (".fits", ".fit", ".fts"), rb"SIMPLE  = ", _estimate_fits_cells)
VOTABLE_SUFFIXES = (".vot", ".votable", ".xml")
VOTABLE = FileFormat("a VOTable", VOTABLE_SUFFIXES, rb"(?s)\s*<.*VOTABLE", _count_tag_pairs, bytes_per_cell=5)
MRT_SIGNATURE = rb"(?si)(.*\n)?Byte-by-byte Description"
MRT = FileFormat("a CDS/MRT table", (".mrt", ".cds"), MRT_SIGNATURE, _estimate_text_cells, has_lines=True)
# No suffix, since delimited text is also named `.tbl`. A Markdown table must not match.
IPAC_SIGNATURE = rb"""(?xi) (\xef\xbb\xbf)? \s*+
    ( \\\w+\ *=  # a keyword
    | (\\.*\n\s*+)*+ \|.*\|\ *\r?\n  # comments, then the column names
      ( \|([ -]*(int\w*|long|doub\w*|float|real|char|date?|da|[ildfrc])[ -]*\|)+\ *\r?\n  # the types
        (\|.*\n){0,2}+ (?!\|)  # the units and the null values
      | \ [^|\n]*\w[^|\n]*(\n|\Z) ) )  # or else a row"""
IPAC = FileFormat("an IPAC table", (), IPAC_SIGNATURE, _estimate_text_cells, has_lines=True)
FORMATS = (WORKBOOK, PARQUET, JSON, ECSV, FITS, VOTABLE, MRT, IPAC)


def get_suffix(name: str) -> str:
    return PurePath(name.lower().removesuffix(".gz")).suffix


def detect_format(name: str, content: bytes) -> FileFormat:
    """Detect the format by `content`, then by `name`: MRT is often `.txt`, and pipes have no suffix."""
    head = content[:HEAD_BYTES]
    by_signature = (entry for entry in FORMATS if entry.signature and re.match(entry.signature, head))
    by_suffix = (entry for entry in FORMATS if get_suffix(name) in entry.suffixes)
    return next(by_signature, None) or next(by_suffix, TEXT)
