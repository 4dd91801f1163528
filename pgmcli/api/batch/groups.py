"""Splits a table into groups of rows for `--by`. Each group can be sent to a worker separately."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from pgmcli.data import DataTable
from pgmcli.data.raw_table import RawTable, TextCells
from pgmcli.errors import InputError, Location, format_names, suggest_name
from pgmcli.frontend.sources import compute_where_mask, read_source
from pgmcli.labels import IntegerLabels
from pgmcli.spec.records import DataSpec, Spec

RowIndices = NDArray[np.intp]


class _GroupCells(TextCells):
    def __init__(self, texts: Sequence[str], numbers: NDArray[np.float64] | None) -> None:
        super().__init__(texts)
        self._numbers = numbers

    def to_floats(self) -> NDArray[np.float64] | None:
        return self._numbers


@dataclass(frozen=True)
class _RowLocator:
    locations: Sequence[Location]

    def __call__(self, row: int, column: int | None) -> Location:
        return self.locations[row]


@dataclass(frozen=True)
class RowGroup:
    grid: RawTable
    row_numbers: RowIndices  # 1-based, in the full table
    table_size: int  # the row count of the full table


class GroupTable(DataTable):
    def __init__(self, source: DataSpec, group: RowGroup) -> None:
        super().__init__(source, group.grid)
        self._group = group
        self._row_numbers = None if source.key else group.row_numbers

    def get_selection(self) -> tuple[RowIndices, int]:
        indices, _ = super().get_selection()
        return self._group.row_numbers[indices] - 1, self._group.table_size

    def get_row_labels(self) -> Sequence[str]:
        labels = super().get_row_labels()
        if self._row_numbers is None:
            return labels
        assert isinstance(labels, IntegerLabels)
        return IntegerLabels(self._row_numbers[np.asarray(labels.numbers) - 1])


class TablePartition:
    """A table split by `column`. It is read once; extracting a group is linear in the group's size."""

    def __init__(self, source: DataSpec, spec: Spec, column: str) -> None:
        self._source = source
        table = read_source(source, spec, column)
        if not table.has_column(column):
            hint = suggest_name(column, table.headers) or f"its columns are {format_names(table.headers)}"
            raise InputError(f"`{table.file}` has no column `{column}`", Location("--by"), hint)
        self._grid = table.raw_table
        self._columns = [(*cells.factorise_texts(), cells.to_floats()) for cells in self._grid.columns]
        codes, labels = table.get_levels(column)
        end_offsets = np.cumsum(np.bincount(codes + 1))
        unlabelled_rows, *group_rows = np.split(np.argsort(codes, kind="stable"), end_offsets[:-1])
        if len(unlabelled_rows) and len(rows := unlabelled_rows[self._evaluate_where(unlabelled_rows, spec)]):
            suffix = f" in {len(rows):,} rows" if len(rows) > 1 else ""
            hint = "assign a group to each row, or exclude the row with `where`"
            location = table.locate_cell(rows[0], column)
            raise InputError(f"the `--by` column `{column}` has a missing value{suffix}", location, hint)
        self._rows_by_name = dict(sorted(zip(labels, group_rows, strict=True), key=lambda pair: pair[1][0]))
        self.names = list(self._rows_by_name)  # in order of first appearance

    def get_group(self, name: str) -> RowGroup:
        return self._extract_group(self._rows_by_name[name])

    def is_excluded(self, name: str, spec: Spec) -> bool:
        """Return whether `where` excludes every row of group `name`."""
        try:
            return not self._evaluate_where(self._rows_by_name[name], spec).any()
        except InputError:  # the group's fit reports the error
            return False

    def _evaluate_where(self, rows: RowIndices, spec: Spec) -> NDArray[np.bool_]:
        return compute_where_mask(GroupTable(self._source, self._extract_group(rows)), self._source, spec)

    def _extract_group(self, rows: RowIndices) -> RowGroup:
        grid = self._grid
        texts = [[levels[code] for code in codes[rows].tolist()] for codes, levels, _ in self._columns]
        numbers = [None if values is None else values[rows] for *_, values in self._columns]
        labels = None if self._source.key else rows.tolist()  # hashed because the results contain them
        content = [list(grid.headers), texts, labels, grid.has_decimal_comma, grid.missing_markers]
        digest = hashlib.sha256(json.dumps(content).encode()).hexdigest()
        columns = list(map(_GroupCells, texts, numbers, strict=False))
        locator = _RowLocator([grid.locate_cell(row, None) for row in rows.tolist()])
        group_grid = replace(grid, sha256=digest, row_count=len(rows), columns=columns, locate_cell=locator)
        return RowGroup(group_grid, rows + 1, grid.row_count)
