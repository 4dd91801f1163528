"""Indexes the lines of a text table, and splits a line into cells."""

import re
from collections.abc import Iterator
from functools import cache

import numpy as np
from numpy.typing import NDArray

from pgmcli.errors import Location

SPACES = " "  # any run of spaces and tabs
NO_SEPARATOR = "\x1f"  # a control character that does not occur in text, so the line is one cell
SEPARATORS = ("\t", ";", ",", "|", SPACES)  # in order of preference
QUOTED_CELL = r'"[^"]*+(?:""[^"]*+)*+"'
BLANK_CHARACTERS = " \t,;|`\xa0\x0c\x1a"
SCAN_BYTES = 1 << 18


def find_end_offsets(character: str, codes: NDArray[np.uint8]) -> Iterator[NDArray[np.intp]]:
    """Yield the offset after each occurrence of `character` in `codes`, in cache-sized blocks."""
    for start in range(0, len(codes), SCAN_BYTES):
        yield np.flatnonzero(codes[start : start + SCAN_BYTES] == ord(character)) + (start + 1)


class LineIndex:
    """UTF-8 text in which every line ends with a line feed. Lines are indexed from 0."""

    def __init__(self, content: bytes, file: str, separator: str | None = None) -> None:
        self.content = content
        self.file = file
        self.separators = (separator,) if separator else SEPARATORS  # the candidate separators
        self.bytes = np.frombuffer(content, dtype=np.uint8)
        self.starts = np.concatenate([[0], *find_end_offsets("\n", self.bytes)])  # line count + 1 offsets
        self.nonempty_mask = self.bytes[self.starts[:-1]] != ord("\n")

    def __len__(self) -> int:
        return len(self.starts) - 1

    def get_text(self, first_line: int, last_line: int | None = None) -> str:
        return self.content[self.starts[first_line] : self.starts[(last_line or first_line) + 1] - 1].decode()

    def is_rule(self, index: int) -> bool:
        """Return whether line `index` is a horizontal rule, such as the dashes under a header."""
        text = self.get_text(index)
        return ("---" in text or "===" in text) and not text.strip("-=+:| \t,;")

    def locate_line(self, index: int) -> Location:
        return Location(self.file, int(index) + 1, text=self.get_text(index))

    def find_row_end(self, first_line: int, separator: str) -> int | None:
        """Return the last line of the row that starts at `first_line`, or None if a quote is unclosed."""
        match = _compile_row_pattern(separator).match(self.content, self.starts[first_line])
        return first_line + self.content.count(b"\n", *match.span()) - 1 if match else None


@cache
def _compile_row_pattern(separator: str) -> re.Pattern[bytes]:
    delimiters = " \t" if separator == SPACES else re.escape(separator)
    cell = rf' *+(?:{QUOTED_CELL} *?(?=[\n{delimiters}])|(?!")[^\n{delimiters}]*+)'
    return re.compile(rf"{cell}(?:[{delimiters}]{cell})*+\n".encode())


@cache
def _compile_cell_pattern(separator: str) -> re.Pattern[str]:
    if separator == SPACES:
        return re.compile(rf"({QUOTED_CELL}(?![^ \t])|[^ \t]+)")
    delimiter = re.escape(separator)
    return re.compile(rf"(?:^|(?<={delimiter})) *+({QUOTED_CELL}(?= *(?:{delimiter}|$))|[^{delimiter}]*)")


def find_cell_spans(line: str, separator: str) -> list[tuple[int, int]]:
    """Return the start and end offsets of each cell of `line`, including its quotes."""
    return [match.span(1) for match in _compile_cell_pattern(separator).finditer(line)]


def split_cells(line: str, separator: str) -> list[str]:
    """Split `line` at `separator` into stripped, unquoted cells."""
    if '"' not in line and separator != SPACES:
        return [cell.strip() for cell in line.split(separator)]
    cells = (line[start:end] for start, end in find_cell_spans(line, separator))
    texts = (cell[1:-1].replace('""', '"') if re.fullmatch(QUOTED_CELL, cell) else cell for cell in cells)
    return list(map(str.strip, texts))


def is_blank(line: str) -> bool:
    """Return whether `line` is empty, or contains only separators or a Markdown fence."""
    return line != '""' and not line.replace('""', "").strip(BLANK_CHARACTERS)


def is_comment(line: str) -> bool:
    return line.lstrip(" ").startswith("#")
