"""Reads ECSV, CDS/MRT, IPAC, FITS and VOTable with astropy, which receives bytes, never a path or URL."""

import io
import math
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any
from xml.parsers import expat

import numpy as np
from astropy.io import ascii
from astropy.io.ascii import FloatType, IntType, StrType
from astropy.table import Table
from astropy.utils.data import conf
from numpy.typing import NDArray

from pgmcli.data.columns.astropy import flatten_columns
from pgmcli.data.columns.number_parsing import MissingMarkers
from pgmcli.data.columns.typed import LazyCells, NumberCells, UnsupportedCells, convert_array
from pgmcli.data.delimited.lines import LineIndex, is_comment
from pgmcli.data.delimited.reader import normalise_text
from pgmcli.data.files import check_cell_count, convert_read_errors
from pgmcli.data.formats import ECSV, FITS, IPAC, MRT, VOTABLE, FileFormat
from pgmcli.data.raw_table import Cells, RawTable, RequestedColumns, TableReader, TextCells, build_raw_table
from pgmcli.errors import InputError, Location

# After these warnings astropy continues with cells dropped or, in a VOTable, masked, clipped or truncated.
DATA_LOSS_WARNINGS = ("have been truncated", "Error validating header", "Datasum verification failed")
DATA_LOSS_PATTERN = rf"(?s).*({'|'.join(DATA_LOSS_WARNINGS)}|\b(W30|W46|W51|E02):)"
MRT_NULL = re.compile(r"\?=(\S+)")
LEADING_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([ed][+-]?\d+)?", re.IGNORECASE)
REPEATED_FORMAT = re.compile(r"([2-9]|[1-9]\d+)[IFE]", re.IGNORECASE)  # `3F6.2`
INCOMPLETE_QUERY_HINTS = {
    "OVERFLOW": "repeat the query with a larger MAXREC; to use only these rows, delete this INFO element",
    "ERROR": "correct the error that this INFO element reports, and repeat the query",
}


def read_ecsv(content: bytes, file: str, sha256: str, requested: RequestedColumns) -> RawTable:
    lines, texts = _split_lines(content, file)
    with _configure_astropy(ECSV, file):
        table = Table.read(texts, format="ascii.ecsv", guess=False)
        raw_table = _convert_table(table, file, sha256)
    data_lines = [index for index, text in enumerate(texts) if text.strip() and not is_comment(text)]
    row_lines = data_lines[-raw_table.row_count :]
    return replace(raw_table, locate_cell=lambda row, _: lines.locate_line(row_lines[row]))


def _read_fixed_width(file_format: FileFormat, content: bytes, file: str, sha256: str, _: object) -> RawTable:
    """Locate columns and rows with astropy, but convert them here, as it compares nulls as text."""
    lines, texts = _split_lines(content, file)
    with _configure_astropy(file_format, file):
        reader = ascii.get_reader(ascii.Cds if file_format is MRT else ascii.Ipac)
        reader.data.fill_values = []  # IPAC readers otherwise share one list
        nonblank_lines = [text for text in texts if text.strip()]
        reader.header.get_cols(nonblank_lines)
        reader.data.get_data_lines(nonblank_lines)
    columns, row_texts = reader.header.cols, reader.data.data_lines
    check_cell_count(len(row_texts) * len(columns), file)
    nulls = list(map(_parse_mrt_null, columns)) if file_format is MRT else _find_ipac_nulls(reader)
    cells = [LazyCells(_convert_field, row_texts, *pair, file) for pair in zip(columns, nulls, strict=True)]
    raw_table = build_raw_table(file, sha256, len(row_texts), [column.name for column in columns], cells)
    row_set = set(row_texts)
    row_lines = [index for index, text in enumerate(texts) if text in row_set][-raw_table.row_count :]
    fields = sorted((column.start, column.end) for column in columns)
    edges = [0, *(edge for field in fields for edge in field), None]
    padding_slices = list(map(slice, edges[::2], edges[1::2], strict=False))
    for index in row_lines:
        if "".join(texts[index][padding] for padding in padding_slices).strip(" |"):
            message = f"line {index + 1} has text outside the byte ranges of the columns"
            raise InputError(message, lines.locate_line(index), "align the row with the columns")
    min_length = min((len(texts[index].rstrip()) for index in row_lines[:-1]), default=0)
    if len(texts[-1]) < min_length and not content.endswith((b"\n", b"\r")) and texts[-1].strip():
        hint = "if it is complete, end it with a line break"
        message = f"the last row is truncated: {len(texts[-1])} characters, expected at least {min_length}"
        raise InputError(message, lines.locate_line(row_lines[-1]), hint)
    return replace(raw_table, locate_cell=lambda index, _: lines.locate_line(row_lines[index]))


def read_fits(content: bytes, file: str, sha256: str, requested: RequestedColumns) -> RawTable:
    from astropy.io import fits

    with _configure_astropy(FITS, file), fits.open(io.BytesIO(content), checksum=True) as hdus:
        named_hdus = ((f"{number} {hdu.name}".strip(), hdu) for number, hdu in enumerate(hdus))
        tables = {name: hdu for name, hdu in named_hdus if isinstance(hdu, fits.BinTableHDU | fits.TableHDU)}
        headers = {name: hdu.columns.names for name, hdu in tables.items()}
        hdu = tables[_select_table(headers, "extension", file, requested)]
        row_size = sum(math.prod(column.dtype.shape) for column in hdu.columns)
        check_cell_count(hdu.header["NAXIS2"] * row_size, file)
        rows, names = hdu.data, hdu.columns.names

    def read_column(index: int) -> Cells:
        with _configure_astropy(FITS, file):
            return convert_array(_read_fits_column(rows, index))

    columns = [LazyCells(read_column, index) for index in range(len(names))]
    return build_raw_table(file, sha256, len(rows), names, columns)


def read_votable(content: bytes, file: str, sha256: str, requested: RequestedColumns) -> RawTable:
    from astropy.io import votable

    with _configure_astropy(VOTABLE, file):
        VOTableValidator(file).parser.Parse(content, True)
        document = votable.parse(io.BytesIO(content), verify="warn", filename=file)
        elements = enumerate(document.iter_tables(), 1)
        tables = {f"{i} {element.name or ''}".strip(): _convert_votable(element) for i, element in elements}
        headers = {name: table.colnames for name, table in tables.items()}
        return _convert_table(tables[_select_table(headers, "table", file, requested)], file, sha256)


READERS: dict[FileFormat, TableReader] = {ECSV: read_ecsv, FITS: read_fits, VOTABLE: read_votable}
READERS |= {file_format: partial(_read_fixed_width, file_format) for file_format in (MRT, IPAC)}


def _convert_votable(element: Any) -> Table:
    """Convert `element` to a table, masking text nulls: astropy applies `null` only to numeric fields."""
    table = element.to_table(use_names_over_ids=True)
    for field, column in zip(element.fields, table.itercols(), strict=True):
        if isinstance(null := field.values.null, str):
            column.mask |= np.asarray(column) == null
    return table


@contextmanager
def _configure_astropy(file_format: FileFormat, file: str) -> Iterator[None]:
    """Disable downloads (time columns fetch leap seconds), and all warnings but those of data loss."""
    no_network = conf.set_temp("allow_internet", False)
    with convert_read_errors(file_format, file), no_network, warnings.catch_warnings(action="ignore"):
        warnings.filterwarnings("error", DATA_LOSS_PATTERN)
        yield


def _split_lines(content: bytes, file: str) -> tuple[LineIndex, list[str]]:
    lines = LineIndex(normalise_text(content, file), file)
    return lines, lines.content.decode().split("\n")[:-1]


def _select_table(headers: dict[str, list[str]], kind: str, file: str, requested: RequestedColumns) -> str:
    if not headers:
        hint = "save an image as .npy, and give it a `plate`"
        raise InputError(f"`{file}` contains no table", Location(file), hint)
    return requested.select_table(headers, kind, file)


def _read_fits_column(rows: Any, index: int) -> NDArray[Any]:
    """Mask TNULL before scaling; `Table.read` compares after scaling, and parses blank text as 0."""
    column = rows.columns[index]
    raw_values, values = rows.view(np.ndarray)[column.name], np.asarray(rows.field(index))
    null_mask: Any
    if raw_values.dtype.kind == "S":
        null_mask = np.isin(np.char.strip(raw_values), [b"", str(column.null or "").strip().encode()])
    elif isinstance(column.null, int):
        # astropy writes the TNULL of unsigned integers after their offset.
        is_raw_null = raw_values == column.null
        is_scaled_null = (values.dtype.kind == "u") & (values == column.null)
        if (is_raw_null & ~is_scaled_null).any() and (is_scaled_null & ~is_raw_null).any():
            raise ValueError(f"the TNULL of `{column.name}` matches both raw and TZERO-offset values")
        null_mask = is_raw_null | is_scaled_null
    else:
        null_mask = (raw_values == 0) & (values.dtype.kind == "b") if column.format.endswith("L") else False
    if f"{column.name}.mask" in rows.names:  # as astropy may save a masked column
        null_mask = null_mask | rows[f"{column.name}.mask"]
    return np.ma.array(values, mask=null_mask if np.shape(null_mask) == values.shape else False)


def _convert_table(table: Table, file: str, sha256: str) -> RawTable:
    check_cell_count(len(table) * len(table.columns), file)
    arrays = dict(flatten_columns(table))
    columns = [LazyCells(convert_array, array) for array in arrays.values()]
    return build_raw_table(file, sha256, len(table), list(arrays), columns)


class VOTableValidator:
    """Rejects a VOTable that is incomplete, links to its rows, or declares an excessive size."""

    def __init__(self, file: str) -> None:
        self.file = file
        self.row_count = self.declared_rows = self.field_count = self.row_size = self.cell_count = 0
        self.parser = expat.ParserCreate()
        self.parser.StartElementHandler = self._handle_start_tag
        self.parser.EndElementHandler = self._handle_end_tag

    def _handle_start_tag(self, tag: str, attributes: dict[str, str]) -> None:
        tag = tag.rpartition(":")[2]
        if tag == "TD":
            self.cell_count += 1
        elif tag == "TR":
            self.row_count, self.cell_count = self.row_count + 1, 0
        elif tag == "TABLE":
            self.row_count = self.field_count = self.row_size = 0
            self.declared_rows = int(attributes.get("nrows", 0))
        elif tag == "FIELD":
            is_text = attributes.get("datatype") in ("char", "unicodeChar")
            extents = [] if is_text else re.findall(r"\d+", attributes.get("arraysize", ""))
            self.field_count += 1
            self.row_size += math.prod(map(int, extents))
            check_cell_count(max(1, self.declared_rows) * self.row_size, self.file)
        elif tag == "INFO" and attributes.get("name") == "QUERY_STATUS":
            if (status := attributes.get("value", "").upper()) in INCOMPLETE_QUERY_HINTS:
                message = f"the VOTable has QUERY_STATUS={status}, so rows of the query's result are missing"
                raise InputError(message, self._get_location(), INCOMPLETE_QUERY_HINTS[status])
        elif tag == "STREAM" and any(key.endswith("href") for key in attributes):
            message = "the VOTable references external data with `<STREAM href>`, which is not supported"
            raise InputError(message, self._get_location(), "save the table with its rows embedded")

    def _handle_end_tag(self, tag: str) -> None:
        tag = tag.rpartition(":")[2]
        if tag == "TR" and self.field_count and self.cell_count != self.field_count:
            message = f"the row has {self.cell_count} cells, but the table has {self.field_count} fields"
            raise InputError(message, self._get_location())
        if tag == "TABLEDATA" and self.declared_rows not in (0, self.row_count):
            message = f"the table has {self.row_count:,} rows, but declares {self.declared_rows:,}"
            raise InputError(message, self._get_location())

    def _get_location(self) -> Location:
        return Location(self.file, self.parser.CurrentLineNumber)


def _parse_mrt_null(column: Any) -> list[str]:
    """Return the null texts of `column`; astropy misparses `?=value` if a flag precedes or follows it."""
    declaration = MRT_NULL.search(column.description)
    null = declaration[1] if declaration else getattr(column, "null", "")
    if set(null) == {"-"}:
        return ["-" * length for length in range(1, column.end - column.start + 1)]
    number = column.type is not StrType and LEADING_NUMBER.match(null)
    return [number[0] if number else null]


def _find_ipac_nulls(reader: Any) -> list[list[str]]:
    """Return the null texts of each column; the default is `null` if the header declares none."""
    null_by_name = {name: null for null, _, name in reader.data.fill_values}
    return [[null_by_name.get(column.name, "null")] for column in reader.header.cols]


def _convert_field(rows: list[str], column: Any, nulls: list[str], file: str) -> Cells:
    """Convert `column` to cells. Blanks are missing, and a numeric null `-99` also matches `-99.00`."""
    if REPEATED_FORMAT.match(getattr(column, "raw_type", "")):
        return UnsupportedCells(column.raw_type, column.name, file)
    texts = np.strings.strip(np.array([row[column.start : column.end] for row in rows]))
    is_null = np.isin(texts, ["", *nulls])
    if column.type is StrType:
        return TextCells(np.where(is_null, "", texts).tolist())
    markers = MissingMarkers(nulls)
    if dtype := {IntType: np.int64, FloatType: np.float64}.get(column.type):
        with suppress(ValueError, OverflowError):  # as text, an invalid cell gets its own error
            numbers: np.ndarray = np.where(is_null, "0", texts).astype(dtype)
            return NumberCells(numbers, is_null | np.isin(numbers, markers.values))
    return TextCells(["" if markers.is_missing(text) else text for text in texts.tolist()])
