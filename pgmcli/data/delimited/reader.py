"""Reads delimited, space-aligned and fixed-width text tables."""

import re
from dataclasses import replace
from itertools import islice

import numpy as np

from pgmcli.data.columns.number_parsing import parse_numeral
from pgmcli.data.delimited.dialect import HEAD_BYTES, SAMPLE_ROWS, detect_dialect
from pgmcli.data.delimited.lines import LineIndex, find_end_offsets
from pgmcli.data.delimited.rows import find_rows, make_row_length_error
from pgmcli.data.files import check_cell_count
from pgmcli.data.raw_table import RawTable, RequestedColumns
from pgmcli.errors import InputError, Location
from pgmcli.labels import unescape_formula
from pgmcli.text import decode_text

SEGMENTED_RULE = re.compile(rb"\n( *[-=]+(?: +[-=]+)+) *\n")
BINARY_MAGIC = (b"\x89PNG", b"\x89HDF", b"\x93NUMPY", b"%PDF")


def read_text_table(content: bytes, file: str, sha256: str, requested: RequestedColumns) -> RawTable:
    return parse_lines(_split_fixed_width(LineIndex(normalise_text(content, file), file)), sha256, requested)


def parse_lines(lines: LineIndex, sha256: str, requested: RequestedColumns) -> RawTable:
    from pgmcli.data.delimited.columns import CsvParser, ParsedCells  # imports pyarrow

    dialect = detect_dialect(lines, requested)
    location = Location(lines.file) if dialect.header_line is None else lines.locate_line(dialect.header_line)
    rows = find_rows(lines, dialect)
    if not (row_count := len(rows.first_lines)):
        raise InputError(f"`{lines.file}` has a header but no rows", location)
    check_cell_count(row_count * len(dialect.headers), lines.file)
    parser = CsvParser(rows, dialect, requested.markers)
    columns = [ParsedCells(parser, index) for index in range(len(dialect.headers))]
    if any(column.factorise_texts()[1] != [""] for column in columns[dialect.named_count :]):
        raise make_row_length_error(rows, dialect)
    headers = list(map(unescape_formula, dialect.headers[: dialect.named_count]))
    named_columns = columns[: len(headers)]
    table = RawTable(lines.file, sha256, row_count, headers, named_columns, location, rows.locate_cell)
    return replace(table, has_decimal_comma=dialect.has_decimal_comma)


def normalise_text(content: bytes, file: str) -> bytes:
    if content.startswith(BINARY_MAGIC):
        raise InputError(f"`{file}` is binary, not a text table", Location(file), "save the table as CSV")
    if not content.isascii() or b"\0" in content:  # ASCII is valid UTF-8, so skip the slow detection
        content = decode_text(content, file).encode()
    if b"\r" in content:
        codes = np.frombuffer(content, dtype=np.uint8)
        if all((codes.take(ends, mode="clip") == ord("\n")).all() for ends in find_end_offsets("\r", codes)):
            content = content.replace(b"\r", b"")  # several times as fast as a two-byte search
        else:
            content = content.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return content if content.endswith(b"\n") else content + b"\n"


def _split_fixed_width(lines: LineIndex) -> LineIndex:
    """Insert a tab between columns marked by runs of dashes, so that a cell may be blank or have spaces.

    Returns `lines` unchanged unless the header and every row have a space after each run of dashes.
    """
    match = SEGMENTED_RULE.search(lines.content, 0, HEAD_BYTES)
    if match is None or b"\t" in lines.content:
        return lines
    header_line = lines.content.count(b"\n", 0, match.start())
    offsets = np.array([space.start() for space in re.finditer(rb"(?<=[-=]) ", match[1])])
    names = lines.get_text(header_line).split()
    rows = islice(filter(None, map(lines.get_text, range(header_line + 2, len(lines)))), SAMPLE_ROWS)
    # A run of dashes may also span several space-separated columns.
    spans_columns = len(names) > len(offsets) + 1 and all(len(row.split()) == len(names) for row in rows)
    # Under a row of numbers, dashes are missing values.
    if spans_columns or any(parse_numeral(name) is not None for name in names):
        return lines
    # Widths count characters, not bytes.
    encoding, dtype = ("ascii", "u1") if lines.content.isascii() else ("utf-32-le", "<u4")
    codes = np.frombuffer(lines.content.decode().encode(encoding), dtype).copy()
    ends = np.flatnonzero(codes == ord("\n"))
    starts = np.concatenate([[0], ends[:-1] + 1])
    is_skipped = (starts == ends) | (codes[starts] == ord("#"))
    is_aligned = ~is_skipped & (starts + offsets[-1] < ends)
    for offset in offsets:
        is_aligned &= codes.take(starts + offset, mode="clip") == ord(" ")
    if not (is_aligned[header_line] and (is_aligned | is_skipped)[header_line:].all()):
        return lines
    for offset in offsets:
        codes[starts[is_aligned] + offset] = ord("\t")
    return LineIndex(codes.tobytes().decode(encoding).encode(), lines.file, separator="\t")
