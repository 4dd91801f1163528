import datetime
import decimal
import io
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal
from pyarrow import parquet

from pgmcli import limits
from pgmcli.errors import InputError

TYPED_COLUMNS = {
    "id": [2**62 + 1, 2**62 + 2, 3],
    "x": pa.array([0.1, -99.9, None], pa.float32()),
    "y": [1, None, 3],
    "flag": [True, False, None],
    "price": [decimal.Decimal("1.50"), None, decimal.Decimal("2.25")],
    "group": ["NA", None, "007"],
    "day": pa.array([datetime.datetime(2024, 2, day) for day in (1, 2, 3)], pa.timestamp("ns")),
    "wait": pa.array([1, 2, 3], pa.duration("ns")),
    "vector": [[1.0, 2.0], [], None],
}


def serialise_parquet(columns, **options):
    parquet.write_table(pa.table(columns), stream := io.BytesIO(), **options)
    return stream.getvalue()


@pytest.mark.parametrize("group_size", [1, 3])
def test_column_types_convert_to_numbers_or_labels(read_file, group_size):
    table = read_file(
        serialise_parquet(TYPED_COLUMNS, row_group_size=group_size),
        file="t.parquet",
        key="id",
        missing=["-99.9"],
    )
    assert list(table.get_row_labels()) == [str(key) for key in TYPED_COLUMNS["id"]]
    assert_array_equal(table.get_numbers("x"), [0.1, np.nan, np.nan])
    assert_array_equal(table.get_numbers("y"), [1, np.nan, 3])
    assert_array_equal(table.get_numbers("flag"), [1, 0, np.nan])
    assert_array_equal(table.get_numbers("price"), [1.5, np.nan, 2.25])
    assert (table.get_levels("group")[0].tolist(), table.get_levels("group")[1]) == (
        [1, -1, 0],
        ["007", "NA"],
    )
    assert (table.get_levels("y")[0].tolist(), table.get_cell("day", 0)) == ([0, -1, 1], "2024-02-01")
    for column in ("day", "wait", "vector"):
        with pytest.raises(InputError, match=r"t\.parquet:1: .*is not a number"):
            table.get_numbers(column)


@pytest.mark.parametrize(
    "index", [pd.RangeIndex(2001, 2003, name="year"), pd.Index([2001, 2002], name="year")]
)
def test_named_pandas_index_is_read_as_column(read_file, index):
    table = read_file(pd.DataFrame({"x": [1, 2]}, index).to_parquet(), file="t.parquet", key="year")
    assert list(table.get_row_labels()) == ["2001", "2002"]


def test_unnamed_pandas_index_is_excluded_from_headers(read_file):
    assert read_file(pd.DataFrame({"x": [1, 2, 3]}, [7, 1, 3]).to_parquet(), file="t.parquet").headers == [
        "x"
    ]


def test_corrupt_parquet_file_is_rejected(read_file):
    content = serialise_parquet(
        {"x": [1.5, 2.5]}, write_page_checksum=True, compression="none", write_statistics=False
    )
    for corrupt_content in (content[:-20], content.replace(np.float64(1.5).tobytes(), bytes(8))):
        with pytest.raises(InputError, match="cannot read the file as a Parquet file"):
            read_file(corrupt_content, file="t.parquet").get_numbers("x")


@pytest.mark.parametrize("column", [np.zeros(5001), [[0] * 5001]])
def test_cell_limit_is_enforced(read_file, monkeypatch, column):
    monkeypatch.setattr(limits, "MAX_ELEMENTS", 5000)
    with pytest.raises(InputError, match="exceeds the limit of 5,000 cells"):
        read_file(serialise_parquet({"x": column}), file="t.parquet")


def test_pandas_is_not_imported(tmp_path):
    (tmp_path / "t.parquet").write_bytes(serialise_parquet(TYPED_COLUMNS))
    script = """
import sys, pathlib
from pgmcli.data import read_table
from pgmcli.errors import Location
from pgmcli.spec.records import DataSpec, Identifier
location = Location("spec.yaml")
spec = DataSpec("t", location, Identifier("t.parquet", location), pathlib.Path(sys.argv[1]))
table = read_table(spec, [])
[table.get_levels(name) for name in table.headers]
print("pandas" in sys.modules)
"""
    process = subprocess.run(
        [sys.executable, "-c", script, tmp_path / "t.parquet"], capture_output=True, text=True
    )
    assert process.stdout == "False\n", process.stderr


@pytest.mark.parametrize(
    ("name", "parameters"), [("other.counter", "{}"), ("pandas.period", '{"freq": "no such alias"}')]
)
def test_unsupported_extension_type_is_rejected_only_if_used(read_file, name, parameters):
    metadata = {"ARROW:extension:name": name, "ARROW:extension:metadata": parameters}
    schema = pa.schema([pa.field("x", pa.int64(), metadata=metadata), pa.field("y", pa.int64())])
    table = read_file(serialise_parquet(pa.table({"x": [1, 2, 3], "y": [1, 3, 2]}, schema)), file="t.parquet")
    assert_array_equal(table.get_numbers("y"), [1, 3, 2])
    with pytest.raises(InputError, match=f"column `x` has the unsupported type `{name}"):
        table.get_numbers("x")


def test_mask_column_without_astropy_metadata_is_not_applied(read_file):
    table = read_file(serialise_parquet({"y": [1, 2], "y.mask": [False, True]}), file="t.parquet")
    assert_array_equal(table.get_numbers("y"), [1, 2])


def test_period_column_is_read_without_registered_extension_type(tmp_path):
    pd.DataFrame({"year": pd.period_range("2020", periods=2, freq="Y"), "y": 0}).to_parquet(tmp_path / "t.pq")
    script = """
import sys, pgmcli
nodes = {"y": {"dist": "normal(year - 2020, 1)", "observed": "y"}, "a": "uniform(0, 1)"}
print(pgmcli.load({"nodes": nodes}, {"t": sys.argv[1]}).logp({"a": 0.5}))
"""
    process = subprocess.run(
        [sys.executable, "-c", script, tmp_path / "t.pq"], capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    assert float(process.stdout) == pytest.approx(-np.log(2 * np.pi) - 0.5)
