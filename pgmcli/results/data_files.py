"""Writes a model's data, with some values replaced, as files that its spec can read."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path, PureWindowsPath

import numpy as np
from numpy.typing import NDArray

from pgmcli.data import DataTable
from pgmcli.data.raw_table import parse_position
from pgmcli.errors import InputError
from pgmcli.expr.graph import Array
from pgmcli.model import ModelIR
from pgmcli.model.values import Column, DataArray, Source
from pgmcli.predictive.observed_inverse import SourceValues
from pgmcli.results.csv_writer import deduplicate_names, write_csv
from pgmcli.results.inputs import list_label_columns, read_texts
from pgmcli.spec.records import DataSpec, Identifier

TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".dat")

type RowIndices = NDArray[np.intp]


def get_base_name(file: Identifier) -> str:
    return PureWindowsPath(file.text).name  # splits at `/` and `\`


def choose_data_file_names(model: ModelIR) -> dict[str, str]:
    """Return a file name for each table and array: its base name, if writable and not already used."""
    names: dict[str, str] = {}
    for name, source in model.spec.data.items():
        file_name = get_base_name(source.file) if source.file else ""
        suffixes: tuple[str, ...] = TEXT_SUFFIXES  # the first is the default
        if array := model.scope.arrays.get(name):
            suffixes = (".npy", *TEXT_SUFFIXES) if len(array.plates) <= 2 else (".npy",)
        if not file_name.lower().endswith(suffixes) or file_name in names.values():
            file_name = name + suffixes[0]
        while file_name in names.values():
            file_name = f"_{file_name}"
        names[name] = file_name
    return names


def get_mask_file_names(model: ModelIR) -> list[str]:
    return [get_base_name(source.mask) for source in model.spec.data.values() if source.mask]


def write_data(
    model: ModelIR,
    paths: Mapping[str, Path],
    changed_values: Mapping[Source, SourceValues],
    row_indices: Mapping[str, RowIndices],
) -> None:
    """Write the data of `model` to `paths`. `row_indices` selects the rows of the tables it names."""
    for name, source in model.spec.data.items():
        if array := model.scope.arrays.get(name):
            values = changed_values.get(array, array.array_file.values)
            _write_array(array, source, paths[name], np.asarray(values, float))
        elif (plate := model.scope.tables[name]) and plate.table:
            columns = (c for c in changed_values if isinstance(c, Column) and c.plate is plate)
            changed_columns = {plate.table.get_column_index(c.name): changed_values[c] for c in columns}
            _write_table(model, plate.table, paths[name], changed_columns, row_indices.get(name))


def _write_array(array: DataArray, source: DataSpec, path: Path, values: Array) -> None:
    _save_values(path, values)
    if source.mask and source.mask_path and (mask := array.array_file.mask):
        mask_path = path.with_name(get_base_name(source.mask))
        if mask_path.resolve() != source.mask_path.resolve():
            _save_values(mask_path, mask.values)  # `where` may have selected a slice of the file


def _save_values(path: Path, values: Array) -> None:
    if path.suffix.lower() == ".npy":
        with path.open("wb") as file:
            np.save(file, values)
    elif path.suffix.lower() == ".png":  # only a mask keeps this format
        from PIL import Image

        Image.fromarray(np.atleast_2d(values != 0)).save(path)
    else:
        np.savetxt(path, values, "%.17g", ",")


def _write_table(
    model: ModelIR, table: DataTable, path: Path, changes: Mapping[int, SourceValues], rows: RowIndices | None
) -> None:
    """Write `table` to `path`, preserving column indices and headers so that `columns` still resolves."""
    source = model.spec.data[table.name]
    label_indices = _get_column_indices(table, list_label_columns(model))
    key_index = table.get_column_index(source.key.text) if source.key else None
    used_indices = _get_column_indices(table, model.scope.iter_used_columns())
    row_count = table.row_count if rows is None else len(rows)
    columns_by_index: dict[int, tuple[str, SourceValues]] = {}
    for name in table.headers:
        with suppress(InputError):  # a duplicate header, which the spec therefore does not use
            index = table.get_column_index(name)
            header = source.columns[name].text if name in source.columns else name
            as_text = index == key_index or index in label_indices or index not in used_indices
            if index in changes:
                cells = changes[index]
            elif not as_text and table.is_numeric(name):
                cells = table.get_numbers(name, strict=False)
            else:
                cells = read_texts(table, name)
            if rows is not None:
                cells = cells[rows]
                if index == key_index:  # the first occurrence is unchanged, so references to it still resolve
                    cells = np.array(deduplicate_names(cells.tolist(), lambda count: f" ({count})"), object)
            columns_by_index[index] = name if parse_position(header) == index + 1 else header, cells
    indices, empty_cells = range(max(columns_by_index) + 1), np.full(row_count, np.nan)
    columns = [columns_by_index.get(index, (f"unused_{index + 1}", empty_cells)) for index in indices]
    block = [cells.tolist() if cells.dtype == object else cells for _, cells in columns]
    write_csv(path, [header for header, _ in columns], [block])


def _get_column_indices(table: DataTable, columns: Iterable[Column]) -> set[int]:
    return {table.get_column_index(column.name) for column in columns if column.table is table}
