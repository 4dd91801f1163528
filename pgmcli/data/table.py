"""Defines the table whose columns are parsed and validated on first access."""

import copy
import re
import unicodedata
from collections.abc import Callable, Collection, Sequence
from typing import Self

import numpy as np
from numpy.typing import NDArray

from pgmcli.data.columns import number_parsing
from pgmcli.data.columns.names import ColumnNames
from pgmcli.data.columns.number_parsing import MissingMarkers, ParsedNumbers, parse_numbers, parse_numeral
from pgmcli.data.columns.typed import get_coded_cells, truncate_cell
from pgmcli.data.raw_table import MAX_ROW_DIAGNOSTICS, SPREADSHEET_ERROR, Cells, RawTable, TextCells
from pgmcli.dates import attach_date_format
from pgmcli.errors import Diagnostic, InputError, Location
from pgmcli.labels import NA_TEXTS, IntegerLabels, make_levels, normalise_label, sort_labels
from pgmcli.spec.records import DataSpec

MAX_INSPECTED_CELLS = 20
TOTAL_LABEL = re.compile(r"((grand )?totals?|sum|summe|gesamt|mean|average):?", re.IGNORECASE)
UNITS_HINT = "if the row contains units, prefix it with `# `"


class DataTable(ColumnNames):
    """A table whose row indices refer to the selected rows. Cached arrays are shared and read-only."""

    def __init__(self, spec: DataSpec, raw_table: RawTable, *, legacy_labels: bool = False) -> None:
        """Wrap `raw_table`. `legacy_labels` skips label normalisation and date parsing, for old results."""
        super().__init__(spec, raw_table)
        self.legacy_labels = legacy_labels
        self.date_format = spec.date_format
        self.name = spec.name
        self.file = raw_table.file
        self.sha256 = raw_table.sha256
        self.row_count = raw_table.row_count
        self._key = spec.key
        if spec.key:
            self.get_column_index(spec.key.text, spec.key.location)
        markers = [*spec.missing, *raw_table.missing_markers]
        markers = [unicodedata.normalize(form, marker) for marker in markers for form in ("NFC", "NFD")]
        self._markers = MissingMarkers(markers)
        self._na_label_columns: Collection[int] = ()
        self._na_missing_columns: Collection[int] = ()
        self._selection: NDArray[np.intp] | None = None  # indices in `raw_table`; None selects all rows
        self._unfiltered_numbers: dict[int, ParsedNumbers] = {}  # shared between selections
        self._numbers: dict[int, ParsedNumbers] = {}
        self._levels: dict[int, tuple[NDArray[np.intp], list[str]]] = {}
        self._labels: Sequence[str] | None = None

    def get_numbers(self, column: str, *, strict: bool = True) -> NDArray[np.float64]:
        """Return `column` as floats, with NaN if missing. Text is an error, or NaN if not `strict`."""
        parsed_column = self._read_numbers(column)
        if strict:
            self._reject_cells(column, parsed_column.invalid_mask, "are not numbers")
            self._reject_total_row(column, parsed_column.values)
        return parsed_column.values

    def is_numeric(self, column: str) -> bool:
        return not self._read_numbers(column).invalid_mask.any()

    def get_missing_mask(self, column: str) -> NDArray[np.bool_]:
        parsed_column = self._read_numbers(column)
        missing_mask = np.isnan(parsed_column.values) & ~parsed_column.invalid_mask
        if self.get_column_index(column) in self._na_label_columns and missing_mask.any():
            missing_mask &= self.get_levels(column)[0] < 0
        return missing_mask

    def get_levels(self, column: str) -> tuple[NDArray[np.intp], list[str]]:
        """Return a code for each row of `column` (-1 if missing), and the sorted distinct texts."""
        index = self.get_column_index(column)
        if index not in self._levels:
            codes, texts = self._factorise_column(column)
            used_texts = [texts[code] for code in np.flatnonzero(np.bincount(codes)).tolist()]
            missing_texts = self._find_missing_texts(used_texts)
            if index in self._na_missing_columns:
                missing_texts |= NA_TEXTS
            used_texts = [text for text in used_texts if text not in missing_texts]
            if self.legacy_labels:
                levels, aliases = sort_labels(used_texts), dict[str, str]()
            else:
                levels, aliases = make_levels(used_texts, self.date_format)
            ranks = {text: rank for rank, text in enumerate(levels)}
            ranks |= {alias: ranks[level] for alias, level in aliases.items()}
            codes = np.array([ranks.get(text, -1) for text in texts], dtype=np.intp)[codes]
            codes.flags.writeable = False
            self._levels[index] = codes, levels
        return self._levels[index]

    def get_categories(self, column: str) -> tuple[str, ...]:
        """Return the ordered categories of `column`, or () if it is not an ordered categorical."""
        cells = get_coded_cells(self.raw_table.columns[self.get_column_index(column)])
        categories = cells.texts if cells and cells.is_ordered else ()
        return tuple(normalise_label(category.strip()) for category in categories)

    def get_row_labels(self) -> Sequence[str]:
        """Return the key column, or else the 1-based row numbers in the unfiltered table."""
        if self._key is None:
            numbers = range(1, self.row_count + 1) if self._selection is None else self._selection + 1
            return IntegerLabels(numbers)
        if self._labels is None:
            self._labels = attach_date_format(self._read_keys(self._key.text), self.date_format)
        return self._labels

    def get_cell(self, column: str, row: int) -> str:
        return self.raw_table.columns[self.get_column_index(column)].get_text(self._get_raw_row(row))

    def locate_cell(self, row: int, column: str | None = None) -> Location:
        """Return the source location of `row`, or of its cell in `column`."""
        index = None if column is None else self.get_column_index(column)
        return self.raw_table.locate_cell(self._get_raw_row(row), index)

    def select_rows(self, row_mask: NDArray[np.bool_]) -> Self:
        """Return the rows where `row_mask` is true. The other rows are never validated."""
        subset = copy.copy(self)
        indices = np.arange(self.row_count) if self._selection is None else self._selection
        subset._selection = indices[row_mask]
        subset.row_count = len(subset._selection)
        subset._numbers, subset._levels, subset._labels = {}, {}, None
        return subset

    def configure_na(self, *, label_columns: Collection[int], missing_columns: Collection[int]) -> Self:
        """Return a copy that treats `NA` as a label in `label_columns`, and missing in `missing_columns`."""
        table = copy.copy(self)
        table._na_label_columns, table._na_missing_columns = label_columns, missing_columns
        table._levels = {}
        return table

    def _find_missing_texts(self, texts: Sequence[str]) -> set[str]:
        return {
            "",
            *(filter(self._markers.is_missing, texts) if self._markers.values else self._markers.texts),
        }

    def _get_cells(self, index: int) -> Cells:
        cells = self.raw_table.columns[index]
        if self.legacy_labels and (coded_cells := get_coded_cells(cells)) and coded_cells.pandas_type:
            column = f"column `{self.raw_table.headers[index]}` has the type `{coded_cells.pandas_type}`"
            message = f"{column}, which the pgm version that wrote these results decoded differently"
            raise InputError(message, Location(self.file), "run the fit again")
        return cells

    def _get_raw_row(self, row: int) -> int:
        return int(row if self._selection is None else self._selection[row])

    def _factorise_column(self, column: str) -> tuple[NDArray[np.intp], list[str]]:
        """Factorise `column` as labels, rejecting spreadsheet errors, which would otherwise be labels."""
        codes, texts = self._get_cells(self.get_column_index(column)).factorise_texts()
        codes = codes if self._selection is None else codes[self._selection]
        errors = set(filter(SPREADSHEET_ERROR.fullmatch, texts)) - self._markers.texts
        if errors:
            self._reject_cells(column, np.array([text in errors for text in texts])[codes], "have no value")
        if self.legacy_labels or unicodedata.is_normalized("NFC", "\n".join(texts)):
            return codes, texts
        merged_codes, texts = TextCells(list(map(normalise_label, texts))).factorise_texts()
        return merged_codes[codes], texts

    def _read_numbers(self, column: str) -> ParsedNumbers:
        index = self.get_column_index(column)
        if index not in self._unfiltered_numbers:
            cells, has_decimal_comma = self._get_cells(index), self.raw_table.has_decimal_comma
            self._unfiltered_numbers[index] = parse_numbers(cells, self._markers, has_decimal_comma)
        if index not in self._numbers:
            numbers, rows = self._unfiltered_numbers[index], self._selection
            if rows is not None:
                numbers = ParsedNumbers(numbers.values[rows], numbers.invalid_mask[rows])
            numbers.values.flags.writeable = False
            self._numbers[index] = numbers
        return self._numbers[index]

    def _read_keys(self, column: str) -> list[str]:
        codes, texts = self._factorise_column(column)
        keys = [texts[code] for code in codes.tolist()]
        missing_texts = self._find_missing_texts(texts)
        is_missing = np.array([text in missing_texts for text in texts])[codes]
        _, first_indices, inverse = np.unique(codes, return_index=True, return_inverse=True)
        first_rows = first_indices[inverse]

        def diagnose_row(row: int) -> Diagnostic:
            location = self.locate_cell(row, column)
            if is_missing[row]:
                hint = UNITS_HINT if self._may_be_unit_row(row) else "every row requires a key"
                return Diagnostic(
                    f"the key `{column}` is missing in row {self._get_raw_row(row) + 1:,}", location, hint
                )
            key, line = truncate_cell(keys[row]), self.locate_cell(first_rows[row], column).line
            message = f"the key `{key}` in column `{column}` is repeated: it first occurs on line {line}"
            return Diagnostic(message, location, "keys must be unique; without `key`, rows are numbered")

        invalid_rows = np.flatnonzero(is_missing | (first_rows != np.arange(self.row_count)))
        self._reject_rows(invalid_rows, diagnose_row, f"keys in `{column}` are missing or repeated")
        return keys

    def _may_be_unit_row(self, row: int) -> bool:
        if self._get_raw_row(row) > 0:
            return False
        cells = [cells.get_text(0) for cells in self.raw_table.columns[:MAX_INSPECTED_CELLS]]
        return len(cells) > 1 and not any(parse_numeral(c) or SPREADSHEET_ERROR.match(c) for c in cells)

    def _reject_total_row(self, column: str, values: NDArray[np.float64]) -> None:
        """Reject a last row that is the sum or mean of the other `values`, as is common in spreadsheets."""
        if self.row_count < 3:
            return
        last_row = self._get_raw_row(self.row_count - 1)
        other_values = values[:-1][np.isfinite(values[:-1])]
        with np.errstate(all="ignore"):
            total = other_values.sum()
            if not np.isclose([total, total / len(other_values)], values[-1], rtol=0.01).any():
                return
        columns = self.raw_table.columns
        texts = (cells.get_text(last_row) for cells in (*columns[:MAX_INSPECTED_CELLS], *columns[-2:]))
        if any(map(TOTAL_LABEL.fullmatch, texts)):
            message = f"the last row contains the total or mean of column `{column}`, not a measurement"
            hint = "delete the row, or exclude it with `where`"
            raise InputError(message, self.locate_cell(self.row_count - 1), hint)

    def _reject_cells(self, column: str, invalid_mask: NDArray[np.bool_], problem: str) -> None:
        def diagnose_row(row: int) -> Diagnostic:
            text = self.get_cell(column, row)
            reason, hint = number_parsing.explain_invalid_number(text)
            hint = UNITS_HINT if self._may_be_unit_row(row) else hint
            message = f"`{truncate_cell(text)}` in column `{column}` {reason}"
            return Diagnostic(message, self.locate_cell(row, column), hint)

        self._reject_rows(np.flatnonzero(invalid_mask), diagnose_row, f"cells of `{column}` {problem}")

    def _reject_rows(
        self, rows: NDArray[np.intp], diagnose: Callable[[int], Diagnostic], summary: str
    ) -> None:
        diagnostics = list(map(diagnose, rows[:MAX_ROW_DIAGNOSTICS].tolist()))
        if len(rows) > MAX_ROW_DIAGNOSTICS:
            location = Location(self.file, self.locate_cell(rows[MAX_ROW_DIAGNOSTICS]).line)
            message = f"further {summary} start at line {location.line}: {len(rows):,} in total"
            diagnostics.append(Diagnostic(message, location))
        if diagnostics:
            raise InputError.from_diagnostics(*diagnostics)

    def get_selection(self) -> tuple[NDArray[np.intp], int]:
        """Return the indices of the selected rows in the unfiltered table, and its row count."""
        indices = np.arange(self.row_count) if self._selection is None else self._selection
        return indices, self.raw_table.row_count
