"""Selects the reader for a table."""

from collections.abc import Collection
from importlib.util import find_spec

from pgmcli.data import formats
from pgmcli.data.delimited.reader import read_text_table
from pgmcli.data.files import read_bytes
from pgmcli.data.in_memory import read_in_memory_table, read_inline_table
from pgmcli.data.raw_table import RawTable, RequestedColumns, TableReader
from pgmcli.data.table import DataTable
from pgmcli.errors import InputError
from pgmcli.spec.records import DataSpec, Identifier, InMemoryData

UNSUPPORTED_SUFFIXES = {
    "a NumPy archive": (".npz",),
    "an image": (".jpg", ".jpeg", ".tif", ".tiff"),
    "an HDF5 or netCDF file": (".h5", ".hdf5", ".nc"),
    "an archive other than gzip": (".zip", ".bz2", ".xz", ".zst", ".tar", ".tgz"),
}


def read_table(spec: DataSpec, names: Collection[str], patterns: Collection[str] = ()) -> DataTable:
    """Read a table whose columns may be any of `names`, or match any of the fnmatch `patterns`."""
    if isinstance(spec, InMemoryData):
        return DataTable(spec, read_in_memory_table(spec))
    if spec.values is not None:
        return DataTable(spec, read_inline_table(spec, spec.values))
    return DataTable(spec, _read_file(spec, RequestedColumns(spec, names, patterns)))


def _read_file(spec: DataSpec, requested: RequestedColumns) -> RawTable:
    if spec.file is None or spec.path is None:
        raise InputError(f"the table `{spec.name}` requires `file` or `values`", spec.location)
    suffix = formats.get_suffix(spec.path.name)
    if suffix in (".npy", ".png"):
        hint = f"write `{spec.name}: {{file: ..., plate: [row, col]}}`, with a plate for each axis"
        raise InputError(f"`{spec.file.text}` is an array, so it requires `plate`", spec.file.location, hint)
    for description, suffixes in UNSUPPORTED_SUFFIXES.items():
        if suffix in suffixes:
            message = f"`{spec.file.text}` is {description}, which is not supported"
            raise InputError(message, spec.file.location, "save the table as CSV")
    content, sha256 = read_bytes(spec.path, spec.file)
    reader = _select_reader(formats.detect_format(spec.path.name, content), spec.file)
    return reader(content, spec.file.text, sha256, requested)


def _select_reader(file_format: formats.FileFormat, file: Identifier) -> TableReader:
    """Return the reader for `file_format`, importing its library lazily."""
    if file_format is formats.TEXT:
        return read_text_table
    if file_format is formats.WORKBOOK:
        from pgmcli.data.readers.xlsx import read_workbook

        return read_workbook
    if file_format is formats.PARQUET:
        from pgmcli.data.readers.parquet import read_parquet

        return read_parquet
    if file_format is formats.JSON:
        from pgmcli.data.readers.json import read_json

        return read_json
    if find_spec("astropy") is None:
        message = f"`{file.text}` is {file_format.name}, which requires the astropy extra"
        raise InputError(message, file.location, "run `pip install 'pgmcli[astropy]'`")
    from pgmcli.data.readers.astronomy import READERS

    return READERS[file_format]
