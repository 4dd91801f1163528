"""Detects a first column of row names that the header omits, as in the output of R's `write.table`."""

import re
from collections.abc import Sequence
from itertools import pairwise

from pgmcli.data.columns.number_parsing import parse_numeral
from pgmcli.data.delimited.lines import QUOTED_CELL, SPACES, find_cell_spans, split_cells
from pgmcli.data.raw_table import MISSING_TEXTS, RequestedColumns

MIN_NUMBERED_ROWS = 3
INTEGER = re.compile(r"[-+]?\d+")


def has_row_names(header: str, rows: Sequence[str], separator: str, requested: RequestedColumns) -> bool:
    """Return whether `rows` have one cell more than `header`, with evidence that it is the first.

    The cell count alone is no evidence: the header may omit the name of any column.
    """
    names, cells = split_cells(header, separator), [split_cells(row, separator) for row in rows]
    if {len(row) for row in cells} != {len(names) + 1}:
        return False
    columns = list(zip(*cells, strict=True))
    if len(set(columns[0])) < len(rows) or not all(columns[0]) or not any(columns[-1]):
        return False
    if _is_quoted(header, separator) and all(row.startswith('"') for row in rows):
        return True
    if separator == SPACES and _is_aligned(header, rows):
        return True
    if not all(map(any, columns)):  # repeated tabs may only align the cells
        return False
    integer_mask = [all(map(INTEGER.fullmatch, column)) for column in columns]
    if separator == "," and any(map(all, pairwise(integer_mask))):  # a decimal comma may split one number
        return False
    if columns[0] == tuple(map(str, range(1, len(rows) + 1))):  # R's default row names
        return len(rows) >= MIN_NUMBERED_ROWS
    # The spec computes with the first name, and only the second column is numeric. `NGC 253` is one label.
    return (
        bool(requested.match_headers(names[:1]).keys() - requested.keys)
        and all(parse_numeral(cell) is None for cell in columns[0])
        and all(cell in MISSING_TEXTS or parse_numeral(cell) is not None for cell in columns[1])
        and not (separator == SPACES and integer_mask[1])
    )


def _is_quoted(line: str, separator: str) -> bool:
    return all(re.fullmatch(QUOTED_CELL, line[start:end]) for start, end in find_cell_spans(line, separator))


def _is_aligned(header: str, rows: Sequence[str]) -> bool:
    """Return whether each name in `header` is right-aligned with a cell after the first, as in pandas."""
    ends = [end for _, end in find_cell_spans(header, SPACES)]
    row_ends = ([end for _, end in find_cell_spans(row, SPACES)[1:]] for row in rows)
    return header.startswith(" ") and all(cell_ends == ends for cell_ends in row_ends)
