"""Records the input data that a model used, and reads them back from posterior.nc."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from pgmcli.data import ArrayFile, DataTable
from pgmcli.data.raw_table import Cells, RawTable, TextCells, fold_header
from pgmcli.dates import attach_date_format
from pgmcli.errors import Location
from pgmcli.expr.graph import Array
from pgmcli.frontend.na_labels import apply_na_rules
from pgmcli.frontend.sources import resolve_column_token
from pgmcli.frontend.user_functions import compute_code_digest
from pgmcli.labels import IntegerLabels, format_label
from pgmcli.model import ModelIR
from pgmcli.model.plates import Plate, make_plate
from pgmcli.model.values import Column
from pgmcli.results.record import TableRecord
from pgmcli.spec.records import DataSpec, Spec

if TYPE_CHECKING:
    import h5py


def list_label_columns(model: ModelIR) -> list[Column]:
    """Return the columns that `model` reads as labels, whose text must be preserved even if numeric."""
    scope, plates = model.scope, model.spec.plates.values()
    level_columns = [resolve_column_token(token, scope) for plate in plates for token in plate.levels or ()]
    return level_columns + [column for column in scope.iter_used_columns() if column.codes is not None]


def read_texts(table: DataTable, column: str) -> NDArray[np.object_]:
    codes, labels = table.get_levels(column)
    return np.array([*labels, ""], dtype=object)[codes]


def build_table_record(model: ModelIR, row_plate: Plate) -> TableRecord:
    table, columns = row_plate.table, model.read_used_columns(row_plate)
    assert table
    names = [column.name for column in list_label_columns(model) if column.plate is row_plate]
    texts = {n: read_texts(table, n).tolist() for n in names if isinstance(columns[n], np.ndarray)}
    return TableRecord(row_plate.name, row_plate.labels, columns, table.sha256, table.headers, texts)


def build_function_records(spec: Spec) -> dict[str, dict[str, str]]:
    paths = {name: function.path for name, function in spec.functions.items()}
    return {name: {"path": str(p.resolve()), "sha256": compute_code_digest(p)} for name, p in paths.items()}


@dataclass(frozen=True)
class _NumericCells:
    numbers: Array
    source_text: Cells | None = None

    def get_text(self, row: int) -> str:
        return self.source_text.get_text(row) if self.source_text else _format_number(self.numbers[row])

    def factorise_texts(self) -> tuple[NDArray[np.intp], list[str]]:
        if self.source_text:
            return self.source_text.factorise_texts()
        numbers, codes = np.unique(self.numbers, return_inverse=True)
        return codes, list(map(_format_number, numbers.tolist()))

    def to_floats(self) -> Array:
        return self.numbers


def _format_number(number: float) -> str:
    return "" if np.isnan(number) else format_label(number)


def read_stored_inputs(
    file: h5py.File, spec: Spec, display_name: str, legacy_labels: bool
) -> dict[str, Plate | ArrayFile]:
    """Read the row plate of each table, and each array, from `file`; messages use `display_name`."""
    datasets = list(file.get("constant_data", {}).values())
    inputs: dict[str, Plate | ArrayFile] = {}
    for dataset in datasets:
        attributes = dataset.attrs
        if "array" in attributes:
            inputs[attributes["array"]] = ArrayFile(display_name, dataset[()], attributes["sha256"])
        elif "table" in attributes and "sha256" in attributes:
            name = attributes["table"]
            members = [member for member in datasets if member.attrs.get("table") == name]
            raw_table = _read_raw_table(dataset, members, display_name)
            inputs[name] = _build_row_plate(spec, spec.data[name], dataset, raw_table, legacy_labels)
    return inputs


def _read_raw_table(rows: h5py.Dataset, datasets: Sequence[h5py.Dataset], name: str) -> RawTable:
    """Read the table whose row dimension is `rows` from `datasets`. Messages call it `name`."""
    texts = {d.attrs["spelling_of"]: _read_cells(d) for d in datasets if "spelling_of" in d.attrs}
    dataset_by_column = {d.attrs["column"]: d for d in datasets if "column" in d.attrs}
    columns = {column: _read_cells(d, texts.get(column)) for column, d in dataset_by_column.items()}
    columns = _key_by_header(columns, json.loads(rows.attrs.get("headers", "[]")), len(rows))
    location, cells = Location(name), list(columns.values())
    return RawTable(name, rows.attrs["sha256"], len(rows), [*columns], cells, location, lambda *_: location)


def _build_row_plate(
    spec: Spec, source: DataSpec, rows: h5py.Dataset, raw: RawTable, legacy_labels: bool
) -> Plate:
    table = DataTable(replace(source, key=None, columns={}, missing=()), raw, legacy_labels=legacy_labels)
    if not legacy_labels:
        table = apply_na_rules(table, spec)
    if not source.key:
        return make_plate(source.name, IntegerLabels(rows[()]), from_data=True, table=table)
    labels = attach_date_format(list(map(str, _read_dataset(rows).tolist())), source.date_format)
    return make_plate(source.name, labels, from_data=True, table=table)


def _key_by_header(columns: dict[str, Cells], headers: Sequence[str], row_count: int) -> dict[str, Cells]:
    """Key `columns` by `headers`. Unused headers get empty cells, since they affect name resolution."""
    empty_column: Cells = _NumericCells(np.broadcast_to(np.nan, row_count))
    columns_by_header: dict[str, Cells] = dict.fromkeys(headers, empty_column)
    header_by_folded_name = {fold_header(header): header for header in headers}
    for name, cells in columns.items():
        header = name if name in columns_by_header else header_by_folded_name.get(fold_header(name), name)
        stored_cells = columns_by_header.get(header, empty_column)
        is_numeric = isinstance(stored_cells, _NumericCells)
        if stored_cells is not empty_column and is_numeric != isinstance(cells, _NumericCells):
            numbers, texts = (stored_cells, cells) if is_numeric else (cells, stored_cells)
            assert isinstance(numbers, _NumericCells)
            cells = replace(numbers, source_text=texts)
        columns_by_header[header] = cells
    return columns_by_header


def _read_cells(dataset: h5py.Dataset, source_text: Cells | None = None) -> Cells:
    content = _read_dataset(dataset)
    return TextCells(content.tolist()) if content.dtype == object else _NumericCells(content, source_text)


def _read_dataset(dataset: h5py.Dataset) -> NDArray[Any]:
    return np.asarray(dataset.asstr()[()] if dataset.dtype == object else dataset[()])
