"""Print styled lines and tables, with control characters removed."""

import os
import sys
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from pgmcli.report.text.formatting import sanitise_text, truncate_text

MAX_CELL_LENGTH = 48
BOLD, DIM, RED, GREEN, YELLOW = "1", "2", "1;31", "1;32", "1;33"


@dataclass(frozen=True)
class StyledLine:
    text: str = ""
    style: str = ""


def format_output_paths(output_directory: Path, files: Sequence[str]) -> list[StyledLine]:
    heading = StyledLine(f"Results are in {output_directory}", BOLD)
    return [heading, StyledLine("  " + "  ".join(files))] if files else [heading]


def print_sections(sections: Sequence[Sequence[StyledLine]]) -> None:
    lines = [line for section in sections if section for line in (StyledLine(), *section)]
    _write_lines(sys.stdout, lines[1:])


def print_problems(notes: Sequence[str], problems: Sequence[str] = ()) -> None:
    lines = [StyledLine(f"note: {note}") for note in notes]
    _write_lines(sys.stderr, lines + [StyledLine(f"problem: {problem}", RED) for problem in problems])


def _write_lines(stream: TextIO, lines: Sequence[StyledLine]) -> None:
    use_colour = stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    for line in lines:
        text = _escape_unencodable(sanitise_text(line.text), stream)
        print(f"\x1b[{line.style}m{text}\x1b[0m" if use_colour and line.style else text, file=stream)
    stream.flush()


def _escape_unencodable(text: str, stream: TextIO) -> str:
    encoding = stream.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def format_table(
    header: Sequence[str],
    rows: Sequence[Sequence[str]],
    alignments: str,
    omitted_count: int = 0,
    file_name: str = "",
) -> list[StyledLine]:
    """Align the non-empty columns of `rows` under `header`, and cite `file_name` for any omitted rows."""

    def pad_column(column: Sequence[str], alignment: str) -> Iterator[str]:
        cells = [truncate_text(sanitise_text(cell), MAX_CELL_LENGTH) for cell in column]
        cells = [_escape_unencodable(cell, sys.stdout) for cell in cells]
        width = max(map(_measure_width, cells))
        for cell in cells:
            padding = " " * (width - _measure_width(cell))
            yield cell + padding if alignment == "<" else padding + cell

    columns = zip(zip(header, *rows, strict=True), alignments, strict=True)
    padded_columns = [pad_column(column, alignment) for column, alignment in columns if any(column[1:])]
    texts = [("  " + "  ".join(cells)).rstrip() for cells in zip(*padded_columns, strict=True)]
    footer = [StyledLine(f"  and {omitted_count:,} more in {file_name}")] if omitted_count > 0 else []
    return [StyledLine(text, "" if index else DIM) for index, text in enumerate(texts)] + footer


def _measure_width(text: str) -> int:
    """Return the display width of `text` in terminal columns."""
    return sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in text if not unicodedata.combining(c))
