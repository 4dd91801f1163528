"""Reads Parquet files, decompressing each column on first use."""

import re
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import yaml
from pyarrow import parquet

from pgmcli.data.columns import typed
from pgmcli.data.columns.arrow import convert_arrow_array, copy_to_buffer, view_numbers
from pgmcli.data.columns.typed import CodedCells, LazyCells, convert_array
from pgmcli.data.files import check_cell_count, check_decompressed_size, convert_read_errors
from pgmcli.data.formats import PARQUET, count_parquet_cells, list_parquet_chunks
from pgmcli.data.raw_table import Cells, RawTable, RequestedColumns, build_raw_table

UNNAMED_INDEX = re.compile(r"__index_level_\d+__")  # as pandas saves it


def read_parquet(content: bytes, file: str, sha256: str, requested: RequestedColumns) -> RawTable:
    with convert_read_errors(PARQUET, file):
        buffer = copy_to_buffer(content)
        metadata = parquet.read_metadata(buffer)
        check_cell_count(count_parquet_cells(metadata), file)
        size = sum(chunk.total_uncompressed_size for chunk in list_parquet_chunks(metadata))
        check_decompressed_size(size, PARQUET, file)
        # Dictionary encoding stores a long, repeated text only once.
        options = {"read_dictionary": list(range(metadata.num_columns)), "page_checksum_verification": True}
        source = parquet.ParquetFile(buffer, metadata=metadata, **options)
        names, row_count = source.schema_arrow.names, metadata.num_rows
        ranges = _read_range_indexes(source.schema_arrow, row_count)
        mask_names = _find_mask_columns(source.schema_arrow)
        # `read_dictionary` drops the `ordered` flag, which the stored schema has.
        stored_types = metadata.schema.to_arrow_schema().types

    def read_column(index: int, name: str) -> Cells:
        with convert_read_errors(PARQUET, file):
            table = source.read([name], use_threads=False)
            field_index = table.schema.get_all_field_indices(name)[names[:index].count(name)]
            column = table.column(field_index)
            if len(column) != row_count:
                raise ValueError(f"column `{name}` has {len(column):,} of {row_count:,} rows")
            try:
                cells = convert_arrow_array(column, table.field(field_index).metadata)
            except typed.UnsupportedTypeError as error:
                return typed.UnsupportedCells(str(error), name, file)
            if getattr(stored_types[index], "ordered", False) and isinstance(cells, CodedCells):
                cells = replace(cells, is_ordered=True)
            if name not in mask_names or pa.types.is_nested(column.type):
                return cells
            mask = source.read([mask_names[name]], use_threads=False).column(mask_names[name])
            is_masked = view_numbers(mask.combine_chunks().cast(pa.uint8())).astype(bool)
            return replace(cells, null_mask=cells.null_mask | is_masked)

    headers = ["" if UNNAMED_INDEX.fullmatch(name) else name for name in names]
    columns = [LazyCells(read_column, index, name) for index, name in enumerate(names)]
    return build_raw_table(file, sha256, row_count, [*headers, *ranges], [*columns, *ranges.values()])


def _read_range_indexes(schema: Any, row_count: int) -> dict[str, Cells]:
    """Return the range indexes, such as years, that pandas saves as metadata instead of as columns."""
    return {
        str(index["name"]): LazyCells(lambda rows: convert_array(np.array(rows)), rows)
        for index in (schema.pandas_metadata or {}).get("index_columns", ())
        if isinstance(index, dict) and index["name"] is not None
        if len(rows := range(index["start"], index["stop"], index["step"])) == row_count
    }


def _find_mask_columns(schema: Any) -> dict[str, str]:
    """Map each column that astropy serialized with a mask to the name of its mask column."""
    header = (schema.metadata or {}).get(b"table_meta_yaml", b"")
    if b"__serialized_columns__" not in header:
        return {}
    mask_names, visited = {}, set()
    stack = [yaml.load(header, yaml.BaseLoader)]  # which ignores astropy's tags
    while stack:
        node = stack.pop()
        if isinstance(node, str) or id(node) in visited:  # aliases share nodes
            continue
        visited.add(id(node))
        match node:
            case {"data": {"name": str(data_name)}, "mask": {"name": str(mask_name)}}:
                mask_names[data_name] = mask_name
        stack.extend(node.values() if isinstance(node, dict) else node)
    return mask_names
