"""Detects the header and the separator of a text table."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import compress, islice

from pgmcli.data.columns.number_parsing import has_decimal_commas, parse_numeral
from pgmcli.data.delimited.lines import NO_SEPARATOR, SPACES, LineIndex, is_blank, is_comment, split_cells
from pgmcli.data.delimited.row_names import has_row_names
from pgmcli.data.raw_table import MISSING_TEXTS, RequestedColumns
from pgmcli.errors import InputError, Location

# Header detection scans only the first rows; the comments above them are counted separately.
HEAD_ROWS = 300
HEAD_BYTES = 100_000
HEAD_COMMENTS = 10_000
SAMPLE_ROWS = 10  # the rows below a header candidate that are compared with its width
NUMERIC_CHARACTERS = re.compile(r"[-+.,\deE]*")
MAX_UNIT_ROWS = 2  # astropy prints a row of units and a row of data types
DASHES = re.compile(r"-+|=+")
STARTS_AS_NUMBER = re.compile(r"[<>~+\u2212-]?[.,]?\d")


@dataclass(frozen=True)
class Dialect:
    separator: str
    headers: list[str]  # one for each cell of a row; empty where a column has no name
    named_count: int  # further cells must be empty: they result from trailing separators
    header_line: int | None
    first_line: int
    has_decimal_comma: bool
    used_columns: list[int]  # the indices of the requested columns
    numeric_columns: list[int]  # the subset whose first cells are ASCII numbers


@dataclass(frozen=True)
class HeaderCandidate:
    """A line that contains requested column names when split at `separator`."""

    line: int
    separator: str  # of the rows below it
    cells: list[str]
    matches: dict[str, int]
    is_comment: bool
    fits_rows: bool
    score: tuple[float, ...]


def detect_dialect(lines: LineIndex, requested: RequestedColumns) -> Dialect:
    head = DialectDetector(lines, requested)
    if not head.rows and not head.comments:
        raise InputError("the file is empty", Location(lines.file), "a table requires a header and a row")
    candidates = head.find_candidates()
    header = max(candidates, key=lambda candidate: candidate.score, default=None)
    if header is None:
        return head.infer_from_shape(None)
    # A line whose width differs from the rows' is a title, unless most of its cells are requested names.
    is_mostly_names = not requested.positions and 2 * len(header.matches) > max(2, len(header.cells))
    if head.rows and not header.fits_rows and not is_mostly_names:
        return head.infer_from_shape(header)
    if not header.fits_rows and (error := head.find_width_error(header)):
        raise error
    for candidate in candidates:
        if _is_conflicting_header(header, candidate):  # the wrong one would swap columns
            subject = f"the comments on lines {header.line + 1} and {candidate.line + 1}"
            message = f"{subject} could each be the header, but their column orders differ"
            raise InputError(message, lines.locate_line(header.line), "remove the `#` from the header")
    return head.build_dialect(header.separator, header.line, header.cells)


def _is_conflicting_header(header: HeaderCandidate, other: HeaderCandidate) -> bool:
    """Return whether `header` and `other` are comments that could each be the header, in different orders."""
    if not (header.is_comment and other.is_comment and other.fits_rows) or other.line == header.line:
        return False
    match_count = len(other.matches)
    is_plausible = match_count == len(header.matches) or (other.line > header.line and match_count > 1)
    return is_plausible and any(header.matches.get(name, i) != i for name, i in other.matches.items())


def _is_value(cell: str) -> bool:
    return bool(cell) and (cell in MISSING_TEXTS or parse_numeral(cell) is not None)


def _get_trimmed_width(cells: list[str]) -> int:
    return next((index + 1 for index in reversed(range(len(cells))) if cells[index]), 0)


def _has_equal_width(header: list[str], row: list[str]) -> bool:
    """Return whether `header` and `row` have equal widths, ignoring trailing separators."""
    return max(_get_trimmed_width(header), _get_trimmed_width(row)) <= min(len(header), len(row))


def _is_narrow_rule(cells: list[str], columns: list[tuple[str, ...]]) -> bool:
    """Return whether `cells` are dashes as wide as their `columns`, so a rule and not missing values."""
    widths = [max(map(len, column)) for column in columns]
    is_dashes = len(cells) == len(columns) and all(map(DASHES.fullmatch, cells))
    return is_dashes and all(len(cell) >= width for cell, width in zip(cells, widths, strict=True))


class DialectDetector:
    """Detects the dialect from the first lines of a file."""

    def __init__(self, lines: LineIndex, requested: RequestedColumns) -> None:
        self.lines = lines
        self.requested = requested
        self.rows: list[int] = []
        self.comments: list[int] = []
        self.rules: list[int] = []
        self.get_cells = cache(self._split_line)
        char_count = 0
        for line in map(int, lines.nonempty_mask.nonzero()[0]):
            text = lines.get_text(line)
            if is_comment(text):
                self.comments.append(line)
            elif lines.is_rule(line):
                self.rules.append(line)
            elif not is_blank(text):
                self.rows.append(line)
                char_count += len(text)
            max_rows = SAMPLE_ROWS + 1 if char_count > HEAD_BYTES else HEAD_ROWS
            if len(self.rows) >= max_rows or len(self.comments) > HEAD_COMMENTS:
                break

    def _split_line(self, line: int, separator: str) -> list[str]:
        text = self.lines.get_text(line)
        return split_cells(text.lstrip(" ").lstrip("#") if is_comment(text) else text, separator)

    def _read_rows(self, start_line: int, separator: str, max_count: int = SAMPLE_ROWS) -> list[list[str]]:
        return [cells for _, _, cells in islice(self._iterate_rows(start_line, separator), max_count)]

    def _iterate_rows(self, start_line: int, separator: str) -> Iterator[tuple[int, int, list[str]]]:
        """Yield the first line, the last line and the cells of each row from `start_line` on."""
        for line in self.rows:
            if line >= start_line:
                last_line, cells = self._read_row(line, separator)
                yield line, last_line, cells
                start_line = last_line + 1

    def _read_row(self, line: int, separator: str) -> tuple[int, list[str]]:
        """Return the last line and the cells of the row at `line`; quoted cells may contain line breaks."""
        has_open_quote = self.lines.get_text(line).count('"') % 2
        if has_open_quote and (last_line := self.lines.find_row_end(line, separator)):
            return last_line, split_cells(self.lines.get_text(line, last_line), separator)
        return line, self.get_cells(line, separator)

    def find_candidates(self) -> list[HeaderCandidate]:
        candidates: list[HeaderCandidate] = []
        for line in sorted(self.rows + self.comments):
            text = self.lines.get_text(line)
            separators = [s for s in self.lines.separators if s in text or (s == SPACES and "\t" in text)]
            if not separators and self.requested.match_headers(self.get_cells(line, NO_SEPARATOR)):
                # A single name may be the header of two columns, of which the first has row names.
                separators = list(self.lines.separators)
            for separator in [*separators, NO_SEPARATOR]:
                candidate = self._evaluate_candidate(line, separator)
                if not candidate or self._is_data_row(candidate, candidates):
                    continue
                if not self._is_between_rows(candidate, candidates):
                    candidates.append(candidate)
        return candidates

    def _evaluate_candidate(self, line: int, separator: str) -> HeaderCandidate | None:
        if not self.requested.match_headers(self.get_cells(line, separator)):
            return None
        cells = self._read_header(line, separator)
        if (len(cells) == 1) != (separator == NO_SEPARATOR):
            return None
        matches = self.requested.match_headers(cells)
        is_commented = is_comment(self.lines.get_text(line))
        fit_fraction = self._compute_fit_fraction(cells, line, separator)
        if is_commented and not fit_fraction and separator != NO_SEPARATOR and self.rows:
            separator = self.best_separator  # `numpy.savetxt` writes the header verbatim
            fit_fraction = self._compute_fit_fraction(cells, line, separator)
        next_row = next(iter(self._read_rows(line + 1, separator, 1)), [])
        next_names = set() if any(map(_is_value, next_row)) else set(self.requested.match_headers(next_row))
        fits_rows = fit_fraction >= 0.5 and not (is_commented and next_names)
        is_last = not next_names >= matches.keys()
        has_multiple_names = _get_trimmed_width(cells) > 1
        score = (fits_rows, len(matches), is_last, has_multiple_names, not is_commented, -line, fit_fraction)
        return HeaderCandidate(line, separator, cells, matches, is_commented, fits_rows, score)

    def _read_header(self, line: int, separator: str) -> list[str]:
        """Return the cells of `line`, preceded by an empty name if the rows start with row names."""
        cells, text = self.get_cells(line, separator), self.lines.get_text(line)
        if is_comment(text) or list(map(len, self._read_rows(line + 1, separator, 1))) != [len(cells) + 1]:
            return cells
        rows = [self.lines.get_text(*row[:2]) for row in self._iterate_rows(line + 1, separator)]
        return ["", *cells] if has_row_names(text, rows, separator, self.requested) else cells

    def find_width_error(self, header: HeaderCandidate) -> InputError | None:
        """Return an error if all rows have the same cell count, and it differs from that of `header`."""
        widths = {len(row) for row in self._read_rows(header.line + 1, header.separator, HEAD_ROWS)}
        name_count = _get_trimmed_width(header.cells)
        if len(widths) != 1 or (cell_count := widths.pop()) == name_count:
            return None
        if cell_count < name_count:
            indices = sorted(index for index in header.matches.values() if index < cell_count)
            positions = ", ".join(f"{header.cells[index]}: {index + 1}" for index in indices)
            hint = "delete the surplus names"
            if positions:
                hint += f"; if they are the last ones, `columns: {{{positions}}}` also selects the columns"
        else:
            hint = "add the missing names; if the first column has row names, add a name at the start"
            if header.separator in (",", SPACES):
                separator_name = "space" if header.separator == SPACES else "comma"
                hint += f"; an unquoted {separator_name} also splits a cell"
        names = f"{name_count} name{'s' * (name_count != 1)}"
        cells = f"{cell_count} cell{'s' * (cell_count != 1)}"
        message = f"the header has {names}, but each row has {cells}, so the column of each name is ambiguous"
        return InputError(message, self.lines.locate_line(header.line), hint)

    def _compute_fit_fraction(self, header: list[str], line: int, separator: str) -> float:
        rows = self._read_rows(line + 1, separator)
        if separator == NO_SEPARATOR:
            return sum(len(header) == 1 and self._is_one_cell(row[0]) for row in rows) / max(1, len(rows))
        return sum(_has_equal_width(header, row) for row in rows) / max(1, len(rows))

    def _is_one_cell(self, line: str) -> bool:
        if len(self.lines.separators) == 1:
            return self.lines.separators[0] not in line
        return _is_value(line) or not re.search(r"[\t;,|]|\d +[-+.]?\d", line)

    def _is_between_rows(self, candidate: HeaderCandidate, predecessors: list[HeaderCandidate]) -> bool:
        """Return whether `candidate` is a comment or a repeated header with data rows above it."""
        headers = [other for other in predecessors if candidate.is_comment or other.cells == candidate.cells]
        header_line = min((header.line for header in headers if header.fits_rows), default=candidate.line)
        if candidate.is_comment and self.requested.positions:
            header_line = -1
        lines_above = (line for line in self.rows if header_line < line < candidate.line)
        rows_above = (self.get_cells(line, candidate.separator) for line in lines_above)
        return any(_has_equal_width(candidate.cells, row) and any(map(_is_value, row)) for row in rows_above)

    def _is_data_row(self, candidate: HeaderCandidate, predecessors: list[HeaderCandidate]) -> bool:
        """Return whether `candidate` is a data row whose labels coincide with names in the spec."""
        cells = candidate.cells
        if not any(map(_is_value, cells)) or self.requested.required_names & candidate.matches.keys():
            return False
        for header in (h.cells for h in predecessors if h.fits_rows and h.separator == candidate.separator):
            is_wide_enough = _get_trimmed_width(header) >= _get_trimmed_width(cells)
            if is_wide_enough and _has_equal_width(header, cells) and not any(map(_is_value, header)):
                return True
        # A position past the last column is a header, such as a year.
        return any(position <= len(cells) for position in self.requested.positions)

    def infer_from_shape(self, candidate: HeaderCandidate | None) -> Dialect:
        """Infer the dialect without known names: the header is the line of text above the numbers.

        `candidate` is the best line that has requested names but not the width of the rows.
        """
        if not self.rows:
            file = self.lines.file
            raise InputError(f"`{file}` contains only comments", Location(file), "add rows")
        separator = self.best_separator
        rows = [self.get_cells(line, separator) for line in self.rows]
        width = Counter(map(len, rows)).most_common(1)[0][0]
        numeric_mask = [[self._resembles_value(cell) for cell in row] for row in rows]
        numeric_indices = [i for i, row in enumerate(rows) if any(numeric_mask[i]) and len(row) == width]
        if not numeric_indices:
            return self._infer_from_labels(separator, rows, width)
        first_numeric = numeric_indices[0]
        for index in reversed(range(first_numeric)):
            header = self._read_header(self.rows[index], separator)
            is_above_number = any(compress(header, numeric_mask[first_numeric]))
            if (
                is_above_number
                and not any(numeric_mask[index])
                and _has_equal_width(header, rows[first_numeric])
            ):
                return self.build_dialect(separator, self.rows[index], header)
        years = {str(position) for position in self.requested.positions if position > width}
        if years and years <= set(rows[first_numeric]):
            return self.build_dialect(separator, self.rows[first_numeric], rows[first_numeric])
        # Only lines that cannot be rows are skipped as titles.
        skipped_line = candidate.line if candidate and not any(map(_is_value, candidate.cells)) else None
        row_lines = [self.rows[i] for i in range(first_numeric) if numeric_mask[i][0] or len(rows[i]) > 1]
        first_line = next((line for line in row_lines if line != skipped_line), self.rows[first_numeric])
        if self.requested.positions:
            return self.build_dialect(separator, first_line, [])
        if comments_above := [line for line in self.comments if line < first_line]:
            header = self.get_cells(comments_above[-1], separator)
            if _has_equal_width(header, rows[first_numeric]):
                return self.build_dialect(separator, comments_above[-1], header)
        if candidate and (error := self.find_width_error(candidate)):
            raise error
        message = f"`{self.lines.file}` has no header that names a column of the spec"
        hint = "add a header line, or name columns by position, as in `columns: {x: 1, y: 2}`"
        raise InputError(message, self.lines.locate_line(first_line), hint)

    def _infer_from_labels(self, separator: str, rows: list[list[str]], width: int) -> Dialect:
        start_index = next(index for index, row in enumerate(rows) if len(row) == width)
        line, first_row = self.rows[start_index], rows[start_index]
        if not self.requested.positions:
            return self.build_dialect(separator, line, first_row)
        if any(a and a == b for row in rows[start_index + 1 :] for a, b in zip(first_row, row, strict=False)):
            return self.build_dialect(separator, self.rows[0], [])
        message = f"cannot determine whether line {line + 1} is a header or a row: the table has no numbers"
        hint = "add a header, and use its names instead of positions"
        raise InputError(message, self.lines.locate_line(line), hint)

    def _resembles_value(self, cell: str) -> bool:
        return _is_value(cell) or cell in self.requested.markers or bool(STARTS_AS_NUMBER.match(cell))

    @cached_property
    def best_separator(self) -> str:
        return max((*self.lines.separators, NO_SEPARATOR), key=self._score_separator)

    def _score_separator(self, separator: str) -> tuple[bool, float]:
        """Return whether `separator` gives rows of equal width, and the fraction of numeric cells."""
        rows = [self.get_cells(line, separator) for line in self.rows[-2 * SAMPLE_ROWS :]]
        width, row_count = Counter(map(len, reversed(rows))).most_common(1)[0]
        cells = [cell for row in rows if len(row) == width for cell in row]
        if width <= 1 or 2 * row_count < len(rows):
            return False, separator == NO_SEPARATOR
        return True, sum(not cell or _is_value(cell) for cell in cells) / len(cells)

    def _skip_unit_rows(self, start_line: int, separator: str, width: int) -> int:
        """Return the line after the header's unit rows and rule, or `start_line` if there is no rule."""
        next_lines = [line for line in sorted(self.rows + self.rules) if line >= start_line]
        for index, line in enumerate(next_lines[: MAX_UNIT_ROWS + 1]):
            rows = [row for row in self._read_rows(line + 1, separator) if len(row) == width]
            columns = list(zip(*rows, strict=True))
            numeric_mask = [any(column) and all(map(_is_value, filter(None, column))) for column in columns]
            cells = self.get_cells(line, separator)
            is_rule = line in self.rules or (any(numeric_mask) and _is_narrow_rule(cells, columns))
            if is_rule and not set(cells) <= set(self.requested.markers):
                unit_rows = (self.get_cells(unit_line, separator) for unit_line in next_lines[:index])
                has_only_units = all(self._is_unit_row(row, numeric_mask) for row in unit_rows)
                return line + 1 if has_only_units else start_line
        return start_line

    def _is_unit_row(self, cells: list[str], numeric_mask: list[bool]) -> bool:
        """Return whether `cells` has no value, or has text in a column where `numeric_mask` is true."""
        value_mask = [_is_value(cell) or cell in self.requested.markers for cell in cells]
        text_mask = [cell and not is_value for cell, is_value in zip(cells, value_mask, strict=True)]
        return not any(value_mask) or any(compress(text_mask, numeric_mask))

    def build_dialect(self, separator: str, line: int, header: list[str]) -> Dialect:
        """Build the dialect with `header` on `line`; if `header` is empty, `line` is the first row."""
        first_line = self._skip_unit_rows(line + 1, separator, len(header)) if header else line
        while first_line < len(self.lines) and self.lines.is_rule(first_line):
            first_line += 1
        rows = self._read_rows(first_line, separator, HEAD_ROWS)
        widths = Counter(len(row) for row in rows if not header or _has_equal_width(header, row))
        width = widths.most_common(1)[0][0] if widths else len(header)
        headers = (header + [""] * width)[:width]
        used_columns = [i for i in range(width) if self.requested.is_requested(i, headers[i])]
        sample_rows = [row for row in rows[:SAMPLE_ROWS] if len(row) == width]
        missing_texts = {*MISSING_TEXTS, *self.requested.markers, "NaN", "nan"}
        texts = {index: {row[index] for row in sample_rows} - missing_texts for index in used_columns}
        has_commas = separator != "," and any("," in cell for row in rows for cell in row)
        return Dialect(
            separator=separator,
            headers=headers,
            named_count=len(header) or width,
            header_line=line if header else None,
            first_line=first_line,
            has_decimal_comma=has_commas and has_decimal_commas(cell for row in rows for cell in row),
            used_columns=used_columns,
            numeric_columns=[i for i in used_columns if all(map(NUMERIC_CHARACTERS.fullmatch, texts[i]))],
        )
