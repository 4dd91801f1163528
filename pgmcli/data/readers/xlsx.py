"""Reads workbooks by converting a sheet to tab-separated text, and parsing that as a text table."""

import io
import re
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any
from xml.etree import ElementTree
from xml.parsers import expat
from zipfile import ZipFile

from python_calamine import CalamineWorkbook, CellError, SheetTypeEnum

from pgmcli.data.columns.typed import format_cell
from pgmcli.data.delimited.dialect import HEAD_ROWS
from pgmcli.data.delimited.lines import LineIndex
from pgmcli.data.delimited.reader import parse_lines
from pgmcli.data.files import check_cell_count, check_decompressed_size, convert_read_errors
from pgmcli.data.formats import WORKBOOK
from pgmcli.data.raw_table import MERGED, SPREADSHEET_ERROR, UNCALCULATED, RawTable, RequestedColumns
from pgmcli.errors import InputError, Location

Address = tuple[int, int]  # the 0-based row and column of a cell

WORKBOOK_PATH = "xl/workbook.xml"
CELL_ADDRESS = re.compile(r"\$?([A-Z]+)\$?(\d+)", re.IGNORECASE)
MAX_UNCHECKED_SPAN = 5_000_000  # cells
MAX_SPARSITY = 100  # empty cells per non-empty cell, in a larger span
UNKNOWN_ERROR = "#ERROR!"
NEEDS_QUOTES = re.compile(r'^#[^\s#]|^#+$|"')
XLS_MAGIC = b"\xd0\xcf\x11\xe0"
TAB_OR_NEWLINE = re.compile(r"\r\n|[\t\r\n]")


def read_workbook(content: bytes, file: str, sha256: str, requested: RequestedColumns) -> RawTable:
    with convert_read_errors(WORKBOOK, file):
        uncalculated_cells = _validate_workbook(content, file)
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(content))
        names = [sheet.name for sheet in workbook.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
        sheets = {name: _read_sheet(workbook, name, uncalculated_cells.get(name, [])) for name in names}
    headers = {name: _find_best_header(rows, requested) for name, rows in sheets.items() if rows}
    if not headers:
        hint = "a table requires a header and a row"
        raise InputError(f"the workbook `{file}` is empty", Location(file), hint)
    name = requested.select_table(headers, "sheet", file)
    text = "".join("\t".join(map(_format_field, row)) + "\n" for row in sheets[name])
    lines = LineIndex(text.encode(), file if len(headers) == 1 else f"{file}[{name}]", separator="\t")
    raw_table = parse_lines(lines, sha256, requested)
    return replace(raw_table, file=file, locate_cell=lambda row, _: raw_table.locate_cell(row, None))


def _validate_workbook(content: bytes, file: str) -> dict[str, list[Address]]:
    """Check the size of an .xlsx file and return its uncalculated cells; reject other workbook formats."""
    archive = None if content.startswith(XLS_MAGIC) else ZipFile(io.BytesIO(content))
    if archive is None or WORKBOOK_PATH not in archive.namelist():
        message = f"`{file}` has an unsupported workbook or zip format: expected .xlsx or .xlsm"
        raise InputError(message, Location(file), "save it as .xlsx or CSV")
    check_decompressed_size(sum(member.file_size for member in archive.infolist()), WORKBOOK, file)
    if corrupt_member := archive.testzip():  # also verifies each member's declared size
        raise ValueError(f"`{corrupt_member}` fails its checksum")
    return _find_uncalculated_cells(archive, file)


def _read_sheet(workbook: CalamineWorkbook, name: str, formula_cells: list[Address]) -> list[list[Any]]:
    """Read the sheet `name` from A1, so that row and column numbers match the spreadsheet's."""
    sheet = workbook.get_sheet_by_name(name, load_merged_cells=True)
    rows: list[list[Any]] = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    row_count = max([len(rows), *(row + 1 for row, _ in formula_cells)])
    column_count = max([len(rows[0]) if rows else 0, *(column + 1 for _, column in formula_cells)])
    rows += [[] for _ in range(row_count - len(rows))]
    for cells in rows:
        cells += [""] * (column_count - len(cells))
    for row, column in formula_cells:
        rows[row][column] = UNCALCULATED
    for (top, left), (bottom, right) in sheet.merged_cell_ranges or ():
        if top < row_count and left < column_count and rows[top][left] != "":
            _unmerge_cells(rows[top : bottom + 1], left, min(right + 1, column_count))
    return rows


def _unmerge_cells(rows: list[list[Any]], start: int, stop: int) -> None:
    """Copy a merged label to each of `rows`, but not a number, which may be a single measurement."""
    value = rows[0][start]
    for cells in rows:
        cells[start:stop] = [value if isinstance(value, str) else MERGED] + [MERGED] * (stop - start - 1)
    rows[0][start] = value


def _find_best_header(rows: list[list[Any]], requested: RequestedColumns) -> list[str]:
    candidates = ([format_cell(cell).lstrip("#") for cell in row] for row in rows[:HEAD_ROWS])
    return max(candidates, key=lambda cells: len(requested.match_headers(cells)))


def _format_field(cell: Any) -> str:
    if isinstance(cell, float):
        return format_cell(cell)
    if isinstance(cell, CellError):
        cell = cell.value if SPREADSHEET_ERROR.fullmatch(cell.value) else UNKNOWN_ERROR
    text = TAB_OR_NEWLINE.sub(" ", format_cell(cell)).strip()
    return '"' + text.replace('"', '""') + '"' if NEEDS_QUOTES.search(text) else text


def _find_uncalculated_cells(archive: ZipFile, file: str) -> dict[str, list[Address]]:
    """Return, for each sheet, the address of each formula that has no saved result."""
    workbook = ElementTree.fromstring(archive.read(WORKBOOK_PATH))
    relations = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    targets = {relation.get("Id"): relation.get("Target", "") for relation in relations}
    members = {name.lower(): name for name in archive.namelist()}
    # XlsxWriter stores 0 as the result of every formula, and requests recalculation on load.
    recalculation_flags = {node.get("fullCalcOnLoad") for node in workbook.iterfind("{*}calcPr")}
    has_placeholders = bool(recalculation_flags & {"1", "true"})
    cells_by_sheet = {}
    for sheet in workbook.iterfind("{*}sheets/{*}sheet"):
        name = sheet.get("name", "")
        target = next(targets[value] for key, value in sheet.items() if key.endswith("}id"))
        scanner = SheetScanner(name, file, has_placeholders)
        with archive.open(members[str(PurePosixPath("/xl", target)).lstrip("/").lower()]) as stream:
            scanner.parser.ParseFile(stream)
        scanner.check_sparsity()
        cells_by_sheet[name] = scanner.uncalculated_cells
    return cells_by_sheet


class SheetScanner:
    """Scans a sheet first, as calamine allocates its whole span and reads uncalculated formulas as empty."""

    def __init__(self, sheet: str, file: str, has_placeholders: bool) -> None:
        self.sheet, self.file = sheet, file
        self.placeholders = ("", "0") if has_placeholders else ("",)
        self.uncalculated_cells: list[Address] = []
        self.row = self.column = self.row_count = self.column_count = self.nonempty_count = 0
        self.cell_type = self.result = ""
        self.parser = expat.ParserCreate()
        self.parser.StartElementHandler = self._handle_start_tag

    def check_sparsity(self) -> None:
        if self.row_count * self.column_count > max(MAX_UNCHECKED_SPAN, MAX_SPARSITY * self.nonempty_count):
            extent = f"row {self.row_count:,} and column {self.column_count:,}"
            message = f"sheet `{self.sheet}` is sparse: {self.nonempty_count:,} cells extend to {extent}"
            raise InputError(message, Location(self.file), "delete the isolated cells outside the table")

    def _handle_start_tag(self, tag: str, attributes: dict[str, str]) -> None:
        tag = tag.rpartition(":")[2]
        if tag == "c":
            self.cell_type = attributes.get("t", "n")
            self.column += 1
            if address := CELL_ADDRESS.fullmatch(attributes.get("r", "")):
                self.row, self.column = int(address[2]), _parse_column_letters(address[1])
        elif tag == "row":
            self.row, self.column = int(attributes.get("r", self.row + 1)), 0
        elif tag in ("v", "is", "f"):
            self.nonempty_count += 1
            if self.row > self.row_count or self.column > self.column_count:
                self.row_count = max(self.row_count, self.row)
                self.column_count = max(self.column_count, self.column)
                check_cell_count(self.row_count * self.column_count, self.file)
            if tag == "f" and self.cell_type:
                self.parser.EndElementHandler = self._handle_formula_end_tag

    def _handle_formula_end_tag(self, tag: str) -> None:
        tag = tag.rpartition(":")[2]
        if tag == "f":
            self.result = ""
            self.parser.CharacterDataHandler = self._append_result
        elif tag == "v" and self.cell_type == "str" and not self.result:
            self.result = '""'  # a formula may evaluate to empty text
        elif tag == "c":
            if self.result.strip() in self.placeholders:
                self.uncalculated_cells.append((self.row - 1, self.column - 1))
            self.cell_type = ""  # formulas after the cells are validation and formatting rules
            self.parser.EndElementHandler = self.parser.CharacterDataHandler = None

    def _append_result(self, text: str) -> None:
        self.result += text


def _parse_column_letters(letters: str) -> int:
    number = 0
    for letter in letters.upper():
        number = 26 * number + ord(letter) - ord("A") + 1
    return number
