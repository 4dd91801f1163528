"""Defines the interface of the format readers: requested columns in, unvalidated columns out."""

import fnmatch
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from pgmcli.errors import InputError, Location, format_names
from pgmcli.labels import unescape_formula
from pgmcli.spec.records import DataSpec

MAX_ROW_DIAGNOSTICS = 5
MISSING_TEXTS = frozenset({"", "NA", "<NA>"})
# Worksheet cells that have no value are represented in the syntax of spreadsheet errors.
UNCALCULATED, MERGED = "#UNCALCULATED!", "#MERGED!"
# Spreadsheets translate their error codes and add new ones, so the pattern matches the syntax.
SPREADSHEET_ERROR = re.compile(
    r"""\#[¡¿]? [^\W\d_a-z] (?:[^\Wa-z]|[/.])* [!?]  # `#DIV/0!`, `#¿NOMBRE?`, `#ЗНАЧ!`
    | \#N/A (?:\ .*)?  # add-ins append a reason
    | \#(?:NV|N/[BD]|I/T|Н/Д|Δ/Υ|YOK|HIÁNYZIK|NEDOSTUPNÉ|NENÍ_K_DISPOZICI|GETTING_DATA) (?!\w)
    | (?:Err|Fehler)\ ?:[57]\d\d (?!\w)  # LibreOffice""",
    re.VERBOSE,
)


class Cells(Protocol):
    def get_text(self, row: int) -> str:
        """Return the stripped text of the cell in `row`."""

    def factorise_texts(self) -> tuple[NDArray[np.intp], list[str]]:
        """Return a code for each row, and the distinct stripped texts."""

    def to_floats(self) -> NDArray[np.float64] | None:
        """Return the values, with NaN if missing, or None if some cell requires parsing as text."""
        return None


@dataclass(frozen=True, eq=False)
class TextCells(Cells):
    texts: Sequence[str]

    def get_text(self, row: int) -> str:
        return self.texts[row].strip()

    def factorise_texts(self) -> tuple[NDArray[np.intp], list[str]]:
        code_by_text: dict[str, int] = {}
        codes = [code_by_text.setdefault(text.strip(), len(code_by_text)) for text in self.texts]
        return np.array(codes, dtype=np.intp), list(code_by_text)


@dataclass(frozen=True)
class RawTable:
    """Columns of equal length, not yet validated."""

    file: str
    sha256: str
    row_count: int
    headers: Sequence[str]  # empty where a column has no name
    columns: Sequence[Cells]
    header_location: Location
    locate_cell: Callable[[int, int | None], Location]  # locates a row, or one of its cells
    has_decimal_comma: bool = False  # whether the file predominantly writes `0,5`
    missing_markers: tuple[str, ...] = ()  # those that the format defines


def build_raw_table(
    file: str, sha256: str, row_count: int, names: Sequence[str], cells: Sequence[Cells]
) -> RawTable:
    """Build a table for a format without lines, using 1-based row numbers as line numbers."""
    if not row_count:
        raise InputError(f"the table in `{file}` has no rows", Location(file))

    def locate_cell(row: int, _: int | None) -> Location:
        return Location(file, row + 1, text=f"(row {row + 1} of the table)")

    return RawTable(file, sha256, row_count, list(map(str.strip, names)), cells, Location(file), locate_cell)


def parse_position(text: str) -> int | None:
    return int(text) if re.fullmatch(r"[0-9]{1,9}", text) else None


def fold_header(header: str) -> str:
    """Normalise the case, whitespace and Unicode composition of `header`."""
    return " ".join(unicodedata.normalize("NFKC", unescape_formula(header)).casefold().split())


class RequestedColumns:
    """The column names and patterns that the spec uses, which identify the header line."""

    def __init__(self, spec: DataSpec, names: Collection[str], patterns: Collection[str]) -> None:
        sources = [source.text for source in spec.columns.values()]
        self.positions = {position for text in sources if (position := parse_position(text)) is not None}
        self.markers = spec.missing
        declared_names = [text for text in sources if parse_position(text) is None]
        if spec.key and spec.key.text not in spec.columns:
            declared_names.append(spec.key.text)
        self.required_names = set(map(fold_header, declared_names))  # these must be in the header
        self.keys = {fold_header(spec.key.text)} if spec.key else set()
        self._names = self.required_names | set(map(fold_header, names))
        # A pattern, even `*`, matches a numeric header only if it starts with a digit, as `19*` does.
        self._patterns = []
        for pattern in map(fold_header, patterns):
            lookahead = r"(?=\w+$)" if pattern[:1].isdigit() else r"(?=[^\W\d])"
            self._patterns.append(re.compile(lookahead + fnmatch.translate(pattern)))

    def match_headers(self, cells: Iterable[str]) -> dict[str, int]:
        """Map each of `cells` that matches a requested name or pattern to its index."""
        return {
            name: index
            for index, name in enumerate(map(fold_header, cells))
            if name in self._names or any(pattern.match(name) for pattern in self._patterns)
        }

    def is_requested(self, index: int, header: str) -> bool:
        return index + 1 in self.positions or bool(self.match_headers([header]))

    def select_table(self, headers: Mapping[str, Iterable[str]], table_kind: str, file: str) -> str:
        """Return the only table in `headers` that has every requested column found in any of them."""
        matches = {name: set(self.match_headers(cells)) for name, cells in headers.items()}
        matches = {
            table: names for table, names in matches.items() if names >= self.required_names
        } or matches
        # A pattern accepts any number of columns, so all of its matches count as one.
        for name, columns in matches.items():
            matches[name] = {column if column in self._names else "*" for column in columns}
        column_sets = matches.values()
        candidates = [name for name in matches if not any(matches[name] < other for other in column_sets)]
        if len(candidates) == 1:
            return candidates[0]
        names = format_names(candidates)
        quantifier = "more than one" if matches[candidates[0]] or self.positions else "no"
        message = f"{quantifier} {table_kind} has columns that the spec uses; candidates: {names}"
        raise InputError(message, Location(file), f"save the intended {table_kind} as a separate file")


TableReader = Callable[[bytes, str, str, RequestedColumns], RawTable]  # takes content, file name and SHA-256
