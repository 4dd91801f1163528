"""Test parsing of text tables written by R, pandas, VizieR and astropy."""

import io
import unicodedata

import pandas as pd
import pytest
from astropy.table import MaskedColumn, Table

from pgmcli.errors import InputError

X, Y = [1.5, 3.25, 5.0], [2.5, 4.5, 6.5]


def assert_columns(table):
    assert table.get_numbers("x").tolist() == X
    assert table.get_numbers("y").tolist() == Y


def format_r_table(row_names, separator, quote, header_prefix=()):
    header = [f"{quote}{name}{quote}" for name in (*header_prefix, "x", "site", "y")]
    rows = [
        [f"{quote}{name}{quote}", str(x), f"{quote}north{quote}", str(y)]
        for name, x, y in zip(row_names, X, Y, strict=True)
    ]
    return "".join(separator.join(row) + "\n" for row in [header, *rows])


@pytest.mark.parametrize("separator", " \t,;|")
@pytest.mark.parametrize(
    ("row_names", "quote"),
    [("123", '"'), ("123", ""), ("729", '"'), ("abc", ""), (["a b", "c, d", "e\nf"], '"')],
)
def test_r_row_names_are_read_as_unnamed_first_column(read_file, row_names, separator, quote):
    table = read_file(format_r_table(row_names, separator, quote))
    assert_columns(table)
    assert table.headers == ["x", "site", "y"]


@pytest.mark.parametrize("quote", ['"', ""])
def test_r_csv_with_empty_first_header_is_parsed(read_file, quote):
    assert_columns(read_file(format_r_table("729", ",", quote, header_prefix=[""])))


def test_row_names_have_column_index_one(read_file):
    content = format_r_table("abc", " ", '"')
    assert list(read_file(content, key="name", columns={"name": 1}).get_row_labels()) == ["a", "b", "c"]
    assert read_file(content, "u", columns={"u": 2}).get_numbers("u").tolist() == X


@pytest.mark.parametrize(
    "content",
    [
        '"x"\n"1" 1.5\n"2" 3.25\n"3" 5\n',
        "x\n1\t1.5\n2\t3.25\n3\t5\n",
        '"x";"y"\n"1";1,5;\n"2";3,25;\n"3";5;1\n',
        '"x" "y"\n"1" 1,5 NA\n"2" 3,25 2,5\n"3" 5 1\n',
        "x\ty\n1.5\t\t1\n3.25\t\t2\n5\t\t3\n",
        pd.DataFrame({"x": X, "y": Y}, index=[7, 2, 9]).to_string(),
    ],
)
def test_row_name_variants_are_detected(read_file, content):
    assert read_file(content).get_numbers("x").tolist() == X


@pytest.mark.parametrize(
    "content",
    [
        "x y\n2001 2.5 0.1\n2002 4.5 0.2\n2003 6.5 0.1\n",
        "x,y\n1,2,5\n2,4,5\n3,6,5\n",
        "# x y\n1 2.5 0.1\n2 4.5 0.2\n3 6.5 0.1\n",
        "name x y\na 1.5 2.5 0.1\nb 3.25 4.5 0.2\nc 5 6.5 0.1\n",
        '"x" "y"\n"a" 1 2\n"a" 3 4\n',
        "x y\nNGC 253 2.5\nIC 10 4.5\n",
        "a b c x y\n0.1 1 2 3 4 5\n0.2 1 2 3 4 5\n",
    ],
)
def test_short_header_without_row_names_is_rejected(read_file, content):
    with pytest.raises(InputError, match=r"t\.csv:1: .*names, but each row has \d cells"):
        read_file(content)


@pytest.mark.parametrize("prefix", ["#", "# ", ""])
def test_extra_header_names_are_rejected_with_column_index_hint(read_file, prefix):
    content = f"{prefix}name x dx y flag bias\n" + "".join(
        f"s {x} 0 {y} 0\n" for x, y in zip(X, Y, strict=True)
    )
    with pytest.raises(InputError, match=r"(?s)t\.csv:1: .*6 names.*5 cells.*columns: \{x: 2, y: 4\}"):
        read_file(content)
    assert_columns(read_file(content, columns={"x": 2, "y": 4}))


@pytest.mark.parametrize("separator", "\t;|")
@pytest.mark.parametrize("units", [" ,d,mag", " , , ", ",,", "h:m:s,,", ",1e-3,mag", "---,---,---"])
@pytest.mark.parametrize("columns", [None, {"x": 2, "y": 3}])
def test_vizier_unit_and_separator_rows_are_skipped(read_file, separator, units, columns):
    rows = "".join(f"V 1,{x:5},{y:4}\n" for x, y in zip(X, Y, strict=True))
    content = f"#Column\tx\t(F5.2)\n#Column\ty\t(F4.1)\n\nStar,x,y\n{units}\n---,-----,----\n{rows}\n"
    table = read_file(content.replace(",", separator), columns=columns)
    assert_columns(table)
    assert table.locate_cell(0).line == 7


@pytest.mark.parametrize("content", ["x;y\nd;s\n-;--\n1;10\n2;20\n", "x  y\n- --\n1 10\n2 20\n"])
def test_separator_row_under_three_dashes_is_skipped(read_file, content):
    assert read_file(content).get_numbers("y").tolist() == [10, 20]


@pytest.mark.parametrize(
    ("content", "missing_values"),
    [
        ("x,y\n-,-\n1,2\n3,4\n", ["-"]),
        ("x,y\n1,2\n---,---\n3,4\n", []),
        ("x y\n1 2\n- -\n3 4\n", ["-"]),
        ("x,y\na,b\n---,---\nc,d\n", ["---"]),
        ("x,y\n-,-\n+,-\n-,+\n", []),
        ("x,y\n-,-\n1.5,2\n3,4\n", []),
    ],
)
def test_data_rows_of_dashes_are_preserved(read_file, content, missing_values):
    assert read_file(content, missing=missing_values).row_count == 3


@pytest.mark.parametrize("labels", [["a", "b", "c"], ["NGC 1", "α Cen A", "c"]])
@pytest.mark.parametrize("header_rows", [["name"], ["name", "unit"], ["name", "unit", "dtype"]])
def test_astropy_fixed_widths_are_inferred_from_separator_row(read_file, labels, header_rows):
    flags = MaskedColumn([1, 2, 3], mask=[False, True, False])
    source = Table({"star name": labels, "flag": flags, "x": X, "y": Y}, units={"y": "mag"})
    stream = io.StringIO()
    source.write(stream, format="ascii.fixed_width_two_line", header_rows=header_rows)
    table = read_file(stream.getvalue(), key="star name")
    assert_columns(table)
    assert list(table.get_row_labels()) == labels
    assert table.get_missing_mask("flag").tolist() == [False, True, False]


def test_separator_spanning_multiple_columns_is_accepted(read_file):
    assert read_file("n x y\n- ---\na 1 2\nb 3 4\n").get_numbers("y").tolist() == [2, 4]


@pytest.mark.parametrize(("file_form", "spec_form"), [("NFC", "NFD"), ("NFD", "NFC")])
def test_exact_header_match_ignores_unicode_normalisation_form(read_file, file_form, spec_form):
    name = unicodedata.normalize(spec_form, "é")
    content = unicodedata.normalize(file_form, "É,é,x\n1,2,3\n")
    assert read_file(content, name).get_numbers(name).tolist() == [2]
    assert read_file(content, name, columns={name: "x"}).get_numbers(name).tolist() == [3]
