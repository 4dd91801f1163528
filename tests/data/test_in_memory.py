"""Test that each library's dtypes and nulls are read identically from memory and from Parquet."""

import datetime
import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from astropy import units
from astropy.coordinates import SkyCoord
from astropy.table import MaskedColumn, QTable
from astropy.time import Time
from astropy.utils.masked import Masked
from numpy.testing import assert_array_equal

from pgmcli.data import read_table
from pgmcli.data.in_memory import copy_data, read_in_memory_array
from pgmcli.errors import InputError, Location
from pgmcli.spec.records import InMemoryData

MASK = [False, False, True]
IDS = [2**60 + 1, 2**60 + 3]
ID_LABELS = list(map(str, IDS))
TIMESTAMPS = pd.to_datetime(["2024-02-01 00:00", "2024-02-01 10:30", None])
TIMESTAMP_LABELS = ["2024-02-01", "2024-02-01 10:30:00"]
UUIDS = [uuid.UUID(int=1), uuid.UUID(int=2)]
# The last cell of each column is missing.
PANDAS_COLUMNS = [
    (pd.array([*IDS, None], "Int64"), ID_LABELS),
    (pd.array([*IDS, None], "uint64[pyarrow]"), ID_LABELS),
    (pd.Categorical([*IDS, None]), ID_LABELS),
    (pd.array([0.1, 2, None], "Float32"), ["0.1", "2"]),
    (pd.array([0.1, 2, None], "float32[pyarrow]"), ["0.1", "2"]),
    (pd.Categorical(np.float32([0.1, 2, np.nan])), ["0.1", "2"]),
    (pd.array([True, False, None], "boolean"), ["true", "false"]),
    (pd.array([True, False, None], "bool[pyarrow]"), ["true", "false"]),
    (pd.array(["None", "b", None], "str"), ["None", "b"]),
    (pd.array(["a", "b", None], "string[python]"), ["a", "b"]),
    (pd.Categorical(["a", "b", None]), ["a", "b"]),
    (pd.PeriodIndex(["2020", "2021", None], freq="Y"), ["2020", "2021"]),
    (pd.PeriodIndex(["2020-01", "2020-11", None], freq="M"), ["2020-01", "2020-11"]),
    (pd.PeriodIndex(["2020Q1", "2020Q4", None], freq="Q-MAR"), ["2020Q1", "2020Q4"]),
    (pd.arrays.IntervalArray.from_tuples([(0, 1), (1, 2.5), None]), ["(0.0, 1.0]", "(1.0, 2.5]"]),
    (TIMESTAMPS, TIMESTAMP_LABELS),
    (TIMESTAMPS.as_unit("ns"), TIMESTAMP_LABELS),
    (TIMESTAMPS.tz_localize("UTC"), ["2024-02-01 00:00:00+00:00", "2024-02-01 10:30:00+00:00"]),
    (TIMESTAMPS.tz_localize("Asia/Kolkata"), ["2024-02-01 00:00:00+05:30", "2024-02-01 10:30:00+05:30"]),
    ([datetime.date(2024, 2, 1), datetime.date(2024, 2, 2), None], ["2024-02-01", "2024-02-02"]),
    ([Decimal("1.25"), Decimal("2.50"), None], ["1.25", "2.50"]),
    ([*UUIDS, None], list(map(str, UUIDS))),
]
MAPPING_COLUMNS = [
    ([*IDS, np.nan], ID_LABELS),
    ([*IDS, pd.NA], ID_LABELS),
    (["a", "b", np.nan], ["a", "b"]),
    ([np.float32(0.1), np.True_, np.ma.masked], ["0.1", "true"]),
    ([Decimal(1), 2.5, Decimal("NaN")], ["1", "2.5"]),
    (list(TIMESTAMPS), TIMESTAMP_LABELS),
    (np.ma.array(np.float32([0.1, 2, 3]), mask=MASK), ["0.1", "2"]),
    (np.ma.array([*IDS, 0], mask=MASK), ID_LABELS),
    (np.ma.array(np.array([0, 1, 2], "datetime64[D]"), mask=MASK), ["1970-01-01", "1970-01-02"]),
    (np.array([1, 2, "NaT"], "timedelta64[D]"), ["1 days", "2 days"]),
    (pd.arrays.SparseArray([1, 2, np.nan]), ["1", "2"]),
    (pd.cut([1, 3, 9], [0, 2, 4]), ["(0, 2]", "(2, 4]"]),
    (pa.array(pd.Series(pd.cut([1, 3, 9], [0, 2, 4]))), ["(0, 2]", "(2, 4]"]),
    (pa.chunked_array([IDS, [None]], pa.int64()), ID_LABELS),
    (pa.array(["z", "a", "b", None], pa.string_view())[1:], ["a", "b"]),
    (MaskedColumn([b"a", b"b", b"c"], mask=MASK), ["a", "b"]),
    (Masked([1, 2, 3] * units.m, mask=MASK), ["1", "2"]),
    (Time(np.ma.array([60000.5, 60001, 60002], mask=MASK), format="mjd"), ["60000.5", "60001"]),
    (
        Time(np.ma.array(["2024:032", "2024:033", "2024:034"], mask=MASK)),
        ["2024-02-01 00:00:00.000", "2024-02-02 00:00:00.000"],
    ),
]


def make_spec(content):
    return InMemoryData("t", Location("spec.yaml"), content=copy_data("t", content))


def load_table(content):
    return read_table(make_spec(content), [])


def get_labels(table, header):
    codes, labels = table.get_levels(header)
    return [labels[code] if code >= 0 else None for code in codes]


@pytest.mark.parametrize(("column", "expected"), PANDAS_COLUMNS)
def test_pandas_dtypes_match_in_memory_arrow_and_parquet(read_file, column, expected):
    dataframe = pd.DataFrame({"x": column})
    tables = [
        load_table(dataframe),
        load_table(pa.table(dataframe)),
        read_file(dataframe.to_parquet(), file="t.parquet"),
    ]
    for table in tables:
        assert get_labels(table, "x") == [*expected, None]
        assert table.get_missing_mask("x").tolist() == MASK


@pytest.mark.parametrize(("column", "expected"), PANDAS_COLUMNS + MAPPING_COLUMNS)
def test_mapping_columns_preserve_labels_and_nulls(column, expected):
    assert get_labels(load_table({"x": column}), "x") == [*expected, None]


def test_astropy_mixin_columns_are_read_and_vector_columns_rejected():
    angles = Masked([1, 2, 3] * units.deg, mask=MASK)
    times = Time(np.ma.array([1.0, 2, 3], mask=MASK), format="mjd")
    table = load_table(QTable({"y": angles, "t": times, "sky": SkyCoord(angles, angles), "v": np.eye(3)}))
    for header in ("y", "t", "sky.ra"):
        assert_array_equal(table.get_numbers(header), [1, 2, np.nan])
    with pytest.raises(InputError, match="a cell must contain one value"):
        table.get_numbers("v")


@pytest.mark.parametrize("array_class", [np.ma.array, Masked])
def test_masked_structured_array_fields_read_as_nan(array_class):
    records = np.array([(1, 0.1), (2, 0.2)], dtype=[("x", "i8"), ("y", "f4")])
    table = load_table(array_class(records, mask=np.array([(0, 1), (1, 0)], [("x", "?"), ("y", "?")])))
    assert_array_equal(table.get_numbers("x"), [1, np.nan])
    assert_array_equal(table.get_numbers("y"), [np.nan, 0.2])


@pytest.mark.parametrize("column", [[object()] * 3, pa.array([(1, 2, 3)] * 3, pa.month_day_nano_interval())])
def test_unsupported_type_is_rejected_only_if_used(column):
    table = load_table({"x": column, "y": [1, 3, 2]})
    assert_array_equal(table.get_numbers("y"), [1, 3, 2])
    for read_column in (table.get_levels, table.get_numbers):
        with pytest.raises(InputError, match="column `x` has the unsupported type"):
            read_column("x")


def test_timedelta_column_is_rejected_as_numeric():
    with pytest.raises(InputError, match="is not a number"):
        load_table(pd.DataFrame({"x": pd.to_timedelta([1, 2], unit="ns")})).get_numbers("x")


@pytest.mark.parametrize("column", [1.5, "abc", {1: 2}, {1, 2}])
def test_non_sequence_column_is_rejected(column):
    with pytest.raises(InputError, match="column `x` must be a sequence"):
        load_table({"x": column})


def test_hash_depends_on_mask_but_not_masked_values():
    columns = [np.ma.array([1, 2, 3], mask=MASK), np.ma.array([1, 2, 9], mask=MASK), np.array([1, 2, 3])]
    masked_hash, modified_hash, unmasked_hash = (load_table({"x": column}).sha256 for column in columns)
    assert masked_hash == modified_hash != unmasked_hash


@pytest.mark.parametrize(
    "array",
    [
        [1, 0, None],
        [True, Decimal(0), pd.NA],
        [[1, 0, None]],
        [np.ma.array([1, 0, 9], mask=MASK)],
        np.ma.array(np.float32([1, 0, 9]), mask=MASK),
        Masked([1, 0, 9] * units.m, mask=MASK),
        pd.Series([1, 0, None], dtype="Int64"),
        pd.Series([True, False, None], dtype="boolean"),
        pa.array([1, 0, None]),
    ],
)
def test_array_nulls_convert_to_nan(array):
    assert_array_equal(read_in_memory_array(make_spec(array))[0].ravel(), [1, 0, np.nan])


@pytest.mark.parametrize("array", [[[1, 2], [3]], ["1", "2"], TIMESTAMPS, np.zeros(2, [("x", "f8")])])
def test_ragged_or_non_numeric_array_is_rejected(array):
    with pytest.raises(InputError, match="rectangular array of real numbers"):
        read_in_memory_array(make_spec(array))
