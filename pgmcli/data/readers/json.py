"""Reads JSON tables stored as records, as columns, in pandas' orientations, or as JSON Lines."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pgmcli.data.columns.typed import LazyCells, format_cell
from pgmcli.data.raw_table import Cells, RawTable, RequestedColumns, TextCells, build_raw_table
from pgmcli.errors import InputError, Location, format_names, suggest_name
from pgmcli.text import decode_text

INDEX_COLUMN = "index"  # the column of the row labels that pandas writes
NOT_SPACE = re.compile(r"\S")
STRING_OR_BRACE = re.compile(r'"(?:[^"\\]++|\\.)*+"|[{}]')
EXCERPT_LENGTH = 200
LAYOUT_HINT = 'write records, `[{"x": 1}, {"x": 2}]`, or columns, `{"x": [1, 2]}`'


class Numeral(str):
    """The verbatim text of a JSON number, which may be a key."""

    __slots__ = ()


class JsonObject(dict[str, Any]):
    __slots__ = ("end_index",)
    end_index: int  # the number of objects that end before this one


class JsonDocument:
    def __init__(self, text: str, file: str) -> None:
        self.text, self.file = text, file
        self._object_count = 0

    def parse_values(self) -> list[Any]:
        """Return the top-level values: one for JSON, or one per line for JSON Lines."""
        decoder = json.JSONDecoder(
            object_pairs_hook=self._build_object,
            parse_float=Numeral,
            parse_int=Numeral,
            parse_constant=lambda constant: None if constant == "NaN" else Numeral(constant),
        )
        values, end = [], 0
        try:
            while start := NOT_SPACE.search(self.text, end):
                value, end = decoder.raw_decode(self.text, start.start())
                values.append(value)
        except json.JSONDecodeError as error:
            problem = "is truncated" if error.pos >= len(self.text.rstrip()) else f"is not valid: {error.msg}"
            raise InputError(f"the JSON {problem}", self._locate_offset(error.pos)) from None
        except RecursionError:
            message = f"the nesting depth exceeds the JSON parser's recursion limit in `{self.file}`"
            raise InputError(message, Location(self.file), LAYOUT_HINT) from None
        return values

    def locate_record(self, record: JsonObject) -> Location:
        return self._locate_offset(self._object_starts[record.end_index])

    def _build_object(self, pairs: list[tuple[str, Any]]) -> JsonObject:
        record = JsonObject(pairs)
        record.end_index, self._object_count = self._object_count, self._object_count + 1
        if len(record) < len(pairs):
            ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
            raise InputError(
                f"the object has a duplicate key `{key}`", self.locate_record(record), "remove one"
            )
        return record

    @cached_property
    def _object_starts(self) -> list[int]:
        starts, open_braces = [], []
        for token in STRING_OR_BRACE.finditer(self.text):
            if token[0] == "{":
                open_braces.append(token.start())
            elif token[0] == "}" and open_braces:
                starts.append(open_braces.pop())
        return starts

    def _locate_offset(self, offset: int) -> Location:
        start = self.text.rfind("\n", 0, offset) + 1
        line = self.text[start : offset + EXCERPT_LENGTH].partition("\n")[0]
        return Location(self.file, self.text.count("\n", 0, offset) + 1, offset - start + 1, text=line)


@dataclass(frozen=True)
class JsonTable:
    """One interpretation of a JSON value as a table."""

    headers: Sequence[str]
    columns: Sequence[list[Any]] = ()
    records: Sequence[JsonObject] = ()  # an alternative to `columns`

    def add_index(self, labels: list[Any]) -> JsonTable:
        if INDEX_COLUMN in self.headers:
            return self
        return JsonTable([*self.headers, INDEX_COLUMN], [*self.columns, labels])


def read_json(content: bytes, file: str, sha256: str, requested: RequestedColumns) -> RawTable:
    document = JsonDocument(decode_text(content, file), file)
    values = document.parse_values()
    tables = _find_tables(values[0] if len(values) == 1 else values, requested, file)
    if not tables:
        raise InputError(f"`{file}` contains no table with rows", Location(file), LAYOUT_HINT)
    headers = {name: table.headers for name, table in tables.items()}
    table = tables[requested.select_table(headers, "part", file)]
    if not (records := table.records):
        return _build_from_columns(table, file, sha256, requested)
    for header in table.headers:
        if requested.match_headers([header]):
            _reject_misspelt_key(header, records, document)
    columns = [LazyCells(_convert_field, records, header) for header in table.headers]
    raw_table = build_raw_table(file, sha256, len(records), table.headers, columns)
    return replace(raw_table, locate_cell=lambda row, _: document.locate_record(records[row]))


def _find_tables(value: Any, requested: RequestedColumns, file: str, path: str = "") -> dict[str, JsonTable]:
    """Return the tables in `value`, keyed by path. A table may be nested in objects with metadata."""
    name = path or "the top level"
    if _is_list_of(value, JsonObject):
        return {name: JsonTable(_collect_keys(value), records=value)}
    if _is_list_of(value, list) and not path:
        has_header = all(type(cell) is str for cell in value[0]) and not requested.positions
        header, rows = (value[0], value[1:]) if has_header else (None, value)
        return {name: _transpose_rows(header, rows, file)}
    if not isinstance(value, JsonObject) or not value:
        return {}
    if isinstance(value.get("columns"), list) and _is_list_of(value.get("data"), list):
        table = _transpose_rows(value["columns"], value["data"], file)
        index = value.get(INDEX_COLUMN)
        return {name: table.add_index(index) if isinstance(index, list) else table}
    if _is_list_of(list(value.values()), JsonObject) and not any(map(_contains_table, value.values())):
        return _find_nested_tables(value, name, requested)
    lists = {key: child for key, child in value.items() if isinstance(child, list)}
    tables = {name: JsonTable(list(lists), list(lists.values()))} if lists else {}
    if path.count(".") < 2:
        for key, child in value.items():
            tables |= _find_tables(child, requested, file, f"{path}.{key}")
    return tables or ({} if path else {name: JsonTable(list(value), records=[value])})


def _is_list_of(value: Any, item_type: type) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, item_type) for item in value)


def _contains_table(record: JsonObject) -> bool:
    cells = list(record.values())
    return _is_list_of(cells, list) or any(_is_list_of(cell, JsonObject) for cell in cells)


def _collect_keys(objects: Sequence[JsonObject]) -> list[str]:
    return list(dict.fromkeys(key for record in objects for key in record))


def _transpose_rows(header: list[Any] | None, rows: list[list[Any]], file: str) -> JsonTable:
    headers = [""] * len(rows[0]) if header is None else list(map(format_cell, header))
    for row_number, row in enumerate(rows, 1):
        if len(row) != len(headers):
            raise InputError(f"row {row_number} has {len(row)} cells, not {len(headers)}", Location(file))
    return JsonTable(headers, [[row[index] for row in rows] for index in range(len(headers))])


def _find_nested_tables(value: JsonObject, name: str, requested: RequestedColumns) -> dict[str, JsonTable]:
    """Interpret `value` as pandas' `{column: {row: cell}}`, or `{row: {column: cell}}` by index."""
    children = list(value.values())
    inner_keys = _collect_keys(children)
    columns = [[child.get(key) for key in inner_keys] for child in children]
    tables = {f"{name}, by columns": JsonTable([*value], columns).add_index(inner_keys)}
    if requested.match_headers(inner_keys):
        columns = [[child.get(key) for child in children] for key in inner_keys]
        tables[f"{name}, by rows"] = JsonTable(inner_keys, columns).add_index([*value])
    return tables


def _build_from_columns(table: JsonTable, file: str, sha256: str, requested: RequestedColumns) -> RawTable:
    """Build a table from `table.columns`, omitting unused lists that have a different length."""
    pairs = list(zip(table.headers, table.columns, strict=True))
    matches = [pair for pair in pairs if requested.match_headers(pair[:1]) and not requested.positions]
    used_pairs = matches or pairs
    if len({len(column) for _, column in used_pairs}) > 1:
        lengths = format_names(f"{header}: {len(column):,}" for header, column in used_pairs)
        message = f"the columns have different lengths: {lengths}"
        raise InputError(message, Location(file), "write null for a missing value")
    row_count = len(used_pairs[0][1]) if used_pairs else 0
    retained_pairs = [pair for pair in pairs if len(pair[1]) == row_count]
    columns = [LazyCells(_convert_values, column) for _, column in retained_pairs]
    return build_raw_table(file, sha256, row_count, [header for header, _ in retained_pairs], columns)


def _reject_misspelt_key(key: str, records: Sequence[JsonObject], document: JsonDocument) -> None:
    """Reject a record that has a misspelling of `key`; otherwise an omitted key is a missing cell."""
    incomplete_records = [record for record in records if key not in record]
    if not incomplete_records:
        return
    known_keys = _collect_keys([record for record in records if key in record])
    for other_key in sorted({*_collect_keys(incomplete_records)} - {*known_keys}):
        if suggest_name(other_key.strip(), [key]):
            location = document.locate_record(
                next(record for record in incomplete_records if other_key in record)
            )
            message = f"the record has the key `{other_key}` where other records have `{key}`"
            raise InputError(message, location, f'spell the keys identically, or add `"{key}": null`')


def _convert_field(records: Sequence[JsonObject], key: str) -> Cells:
    return _convert_values([record.get(key) for record in records])


def _convert_values(values: list[Any]) -> Cells:
    if all(value is None or type(value) is Numeral for value in values):
        return NumeralCells([str(value or "") for value in values])
    return TextCells([format_cell(value).encode(errors="backslashreplace").decode() for value in values])


class NumeralCells(TextCells):
    def to_floats(self) -> NDArray[np.float64]:
        return np.array([float(text or "nan") for text in self.texts])
