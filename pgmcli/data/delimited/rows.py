"""Finds the data rows of a text table, and diagnoses rows that do not match the header."""

import re
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pgmcli.data.delimited.dialect import Dialect
from pgmcli.data.delimited.lines import (
    BLANK_CHARACTERS,
    QUOTED_CELL,
    SPACES,
    LineIndex,
    find_cell_spans,
    is_blank,
    is_comment,
    split_cells,
)
from pgmcli.data.raw_table import MAX_ROW_DIAGNOSTICS, SPREADSHEET_ERROR
from pgmcli.errors import Diagnostic, InputError, Location

BLANK_BYTES = np.isin(np.arange(256), list(BLANK_CHARACTERS.encode() + b'\n"'))
# Matches a quoted cell (group 1), padding at either end of a line, or a separator to shorten (group 2).
QUOTED_OR_SPACES = rf"(?<![^\n \t])({QUOTED_CELL})|(?<![^\n])[ \t]+|[ \t]++(?=\n)|([ \t]{{2,}}|\t)".encode()


@dataclass(frozen=True)
class RowIndex:
    lines: LineIndex
    separator: str
    first_lines: NDArray[np.intp]  # one for each row
    last_lines: dict[int, int]  # keyed by first line, for rows with a line break in a quoted cell

    def get_text(self, row: int) -> str:
        first_line = int(self.first_lines[row])
        return self.lines.get_text(first_line, self.last_lines.get(first_line))

    def get_cells(self, row: int) -> list[str]:
        return split_cells(self.get_text(row), self.separator)

    def locate_cell(self, row: int, column: int | None) -> Location:
        text = self.get_text(row)
        spans = find_cell_spans(text, self.separator)
        if column is None or column >= len(spans):
            return self.lines.locate_line(self.first_lines[row])
        start, end = spans[column]
        line = int(self.first_lines[row]) + text.count("\n", 0, start)
        offset, length = start - text.rfind("\n", 0, start), len(text[start:end].rstrip())
        return Location(self.lines.file, line + 1, offset, length, self.lines.get_text(line))

    def extract_content(self) -> bytes | memoryview:
        """Return the bytes of the data rows, with exactly one separator between cells."""
        lines = self.lines
        line_mask = np.zeros(len(lines), dtype=bool)
        line_mask[self.first_lines] = True
        for first_line, last_line in self.last_lines.items():
            line_mask[first_line : last_line + 1] = line_mask[first_line]
        spans = lines.starts[np.flatnonzero(np.diff(line_mask, prepend=False, append=False))].reshape(-1, 2)
        chunks = [memoryview(lines.content)[start:end] for start, end in spans.tolist()]
        content = chunks[0] if len(chunks) == 1 else b"".join(chunks)
        has_quotes = b'"' in lines.content
        if self.separator == SPACES and has_quotes:
            return re.sub(QUOTED_OR_SPACES, lambda match: match[1] or (b" " if match[2] else b""), content)
        if self.separator == SPACES:
            return _collapse_spaces(content)
        if has_quotes and b' "' in lines.content:  # Arrow parses a quote after a space as text
            padded_cell = rf"(?<![^\n{re.escape(self.separator)}]) *+({QUOTED_CELL})"
            return re.sub(padded_cell.encode(), rb"\1", content)
        return content


def find_rows(lines: LineIndex, dialect: Dialect) -> RowIndex:
    is_row = lines.nonempty_mask.copy()
    is_row[: dialect.first_line] = False
    last_lines = _find_multiline_rows(lines, dialect)
    for first_line, last_line in last_lines.items():
        is_row[first_line + 1 : last_line + 1] = False
    hash_lines = []
    for line in np.flatnonzero(is_row & _find_possible_non_rows(lines)).tolist():
        text = lines.get_text(line)
        if not (is_comment(text) and _may_be_row(text, dialect)):
            is_empty = text == '""' and len(dialect.headers) > 1  # in a single column, it is a missing cell
            is_row[line] = not (is_comment(text) or is_blank(text) or is_empty)
        elif not SPREADSHEET_ERROR.match(text):
            is_row[line] = False
            hash_lines.append(line)
    if hash_lines and is_row.any():
        message = f"line {hash_lines[0] + 1} may be a comment, or a row whose first cell starts with `#`"
        hint = "for a comment, add a space after the `#`; for a row, enclose the cell in double quotes"
        raise InputError(message, lines.locate_line(hash_lines[0]), hint)
    is_row[hash_lines] = True
    first_lines = np.flatnonzero(is_row)
    if len(first_lines) and lines.is_rule(int(first_lines[-1])) and dialect.separator not in ",;\t":
        first_lines = first_lines[:-1]
    return RowIndex(lines, dialect.separator, first_lines, last_lines)


def _find_possible_non_rows(lines: LineIndex) -> NDArray[np.bool_]:
    """Return a mask of every blank line and comment, and few rows, to avoid a Python loop over lines."""
    first_bytes = lines.bytes[lines.starts[:-1]]
    candidate_mask = first_bytes == ord("#")
    padded_lines = np.flatnonzero(BLANK_BYTES[first_bytes] & lines.nonempty_mask)
    starts, ends = lines.starts[padded_lines], lines.starts[padded_lines + 1] - 1
    second_bytes = lines.bytes[np.minimum(starts + 1, ends)]
    last_bytes = lines.bytes[np.maximum(starts, ends - 1)]
    candidate_mask[padded_lines] = BLANK_BYTES[second_bytes] & BLANK_BYTES[last_bytes]
    if len(padded_lines) and b"#" in lines.content:  # a comment may be indented
        hash_lines = np.searchsorted(lines.starts, np.flatnonzero(lines.bytes == ord("#")), side="right") - 1
        candidate_mask[hash_lines[first_bytes[hash_lines] == ord(" ")]] = True
    return candidate_mask


def _may_be_row(comment: str, dialect: Dialect) -> bool:
    """Return whether `comment` may be a row: spreadsheets write labels such as `#12` unquoted."""
    cells = split_cells(comment, dialect.separator)
    if dialect.separator == SPACES or len(cells) != len(dialect.headers):
        return False
    return re.match(r"#[^\s#]", cells[0]) is not None and (len(cells) == 1 or any(cells[1:]))


def _find_multiline_rows(lines: LineIndex, dialect: Dialect) -> dict[int, int]:
    """Map the first line to the last line of each row in which a quoted cell contains a line break."""
    content, separator = lines.content, dialect.separator
    if content.find(b'"', lines.starts[dialect.first_line]) < 0:
        return {}
    quote_counts = np.diff(np.searchsorted(np.flatnonzero(lines.bytes == ord('"')), lines.starts))
    last_lines: dict[int, int] = {}
    last_line = dialect.first_line - 1
    for first_line in np.flatnonzero(quote_counts % 2).tolist():
        if first_line <= last_line or is_comment(lines.get_text(first_line)):
            continue
        end_line = lines.find_row_end(first_line, separator)
        last_line = end_line or first_line
        # Two unpaired quotes, such as ditto marks, would merge the rows between them into one cell.
        widths = (len(split_cells(lines.get_text(line), separator)) for line in (first_line, last_line))
        if end_line is None or (last_line > first_line and set(widths) == {len(dialect.headers)}):
            message = f"a quoted cell starts on line {first_line + 1} and is never closed"
            hint = 'close the quote; inside a quoted cell, write a quote as ""'
            raise InputError(message, lines.locate_line(first_line), hint)
        if last_line > first_line:
            last_lines[first_line] = last_line
    return last_lines


def _collapse_spaces(content: bytes | memoryview) -> memoryview:
    """Replace each run of spaces and tabs in `content` with one space, and strip each line."""
    codes = np.frombuffer(bytes(content).replace(b"\t", b" "), dtype=np.uint8)
    is_whitespace = (codes == ord(" ")) | (codes == ord("\n"))
    codes = codes[(codes != ord(" ")) | ~np.roll(is_whitespace, 1)]
    return codes[(codes != ord(" ")) | (np.roll(codes, -1) != ord("\n"))].data


def make_row_length_error(rows: RowIndex, dialect: Dialect) -> InputError:
    width, named_count = len(dialect.headers), dialect.named_count
    reference = "the other rows have" if dialect.header_line is None else "the header has"
    diagnostics: list[Diagnostic] = []
    for row in range(len(rows.first_lines)):
        cells = rows.get_cells(row)
        if len(cells) == width and not any(cells[named_count:]):
            continue
        location = rows.locate_cell(row, None)
        if len(diagnostics) == MAX_ROW_DIAGNOSTICS:
            message = f"more rows do not have the expected {width} cells, starting at line {location.line}"
            diagnostics.append(Diagnostic(message, Location(location.file, location.line)))
            break
        expected = f"{reference} {named_count}"
        if len(cells) == named_count:
            expected = f"the other rows have {width}"
        actual = f"{len(cells)} cell{'s' * (len(cells) != 1)}"
        hint = _get_row_length_hint(dialect.separator, len(cells) >= width)
        diagnostics.append(Diagnostic(f"the row has {actual}, but {expected}", location, hint))
    quote_error = Diagnostic("a quoted cell is never closed", Location(rows.lines.file))
    return InputError.from_diagnostics(*diagnostics or [quote_error])


def _get_row_length_hint(separator: str, is_too_long: bool) -> str:
    if not is_too_long:
        hint = "write NA for a missing cell" if separator == SPACES else "a missing cell requires a separator"
        return f"{hint}, and a comment starts with `#`"
    if separator == ",":
        return "a decimal comma, a thousands separator or a comma in unquoted text splits a cell in two"
    return f"quote a cell that contains {'a space' if separator == SPACES else 'the separator'}"
