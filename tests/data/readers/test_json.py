import gzip

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from pgmcli import limits
from pgmcli.errors import InputError

DATAFRAME = pd.DataFrame({"x": [1.5, 2], "y": [3, None]}, index=["a", "b"])


@pytest.mark.parametrize(
    "content",
    [
        '[{"x": 1.5, "y": 3, "more": {"x": [1]}}, {"x": 2}]',
        '{"X": [1.5, "2"], "Y": [3, NaN], "N": 2, "notes": ["a"]}',
        '{"x": 1.5, "y": 3}\n\n{"y": null, "x": 2}\n',
        '{"meta": {"n": 2}, "result": {"rows": [{"x": 1.5, "y": 3}, {"x": 2, "y": null}]}}',
        '[["x", "y"], [1.5, 3], [2, null]]',
        gzip.compress(DATAFRAME.to_json().encode("utf-8-sig"), mtime=0),
        *(DATAFRAME.to_json(orient=orient) for orient in ("records", "index", "split", "table")),
    ],
)
def test_json_layouts_parse_to_same_table(read_file, content):
    table = read_file(content, file="t.json")
    assert_array_equal(table.get_numbers("x"), [1.5, 2])
    assert_array_equal(table.get_numbers("y"), [3, np.nan])


@pytest.mark.parametrize("orient", ["columns", "index", "split", "table"])
def test_pandas_index_is_read_as_column(read_file, orient):
    assert list(read_file(DATAFRAME.to_json(orient=orient), file="t.json", key="index").get_row_labels()) == [
        "a",
        "b",
    ]


def test_cells_are_aligned_by_row_label(read_file):
    assert_array_equal(
        read_file('{"x": {"0": 1, "1": 2}, "y": {"1": 4, "0": 3}}', file="t.json").get_numbers("y"), [3, 4]
    )


def test_numeric_keys_are_preserved_verbatim(read_file):
    table = read_file('{"x": [1, 1.10, 4611686018427387905]}', file="t.json", key="x")
    assert list(table.get_row_labels()) == ["1", "1.10", "4611686018427387905"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('[\n{"x": 1, "n": {"a": "}"}},\n\n{"x": "one"}]', r"t\.json:4:1: .*`one` in column `x`"),
        ('[{"x": 1},\n{"x": 1, "x": 2}]', r"t\.json:2:1: .*duplicate key `x`"),
        ('[{"x": 1},\n{"X": 2}]', r"t\.json:2:1: .*has the key `X` where other records have `x`"),
        ('[{"x": [1, 2]}]', "a cell must contain one value"),
        ('{"x": [1, 2], "y": [1]}', "different lengths"),
        ('{"old": [{"x": 1}], "new": [{"x": 2}]}', r"more than one part .*`\.old`, `\.new`"),
        ('[{"x": 1}, {"x": 2', "JSON is truncated"),
        ("[]", "no table"),
        ('{"x": []}', "no rows"),
        pytest.param("[" * 200_000, "nesting depth exceeds", id="deep"),
    ],
)
def test_invalid_json_table_is_rejected(read_file, content, message):
    with pytest.raises(InputError, match=message):
        read_file(content, file="t.json").get_numbers("x")


def test_cell_limit_is_enforced(read_file, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ELEMENTS", 1000)
    with pytest.raises(InputError, match="exceeds the limit of 1,000 cells"):
        read_file(gzip.compress(b'{"x": [' + b"1," * 1001 + b"1]}"), file="t.json.gz")


def test_nan_is_read_as_missing_label(read_file):
    codes, labels = read_file('{"x": ["a", NaN, null]}', file="t.json").get_levels("x")
    assert (codes.tolist(), labels) == ([0, -1, -1], ["a"])
