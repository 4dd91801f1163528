import math

import numpy as np
import pytest

from pgmcli.errors import InputError

NAN = math.nan


def format_column(*cells):
    return "n\tx\n" + "".join(f"r\t{cell}\n" for cell in cells)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["+1", "-.5", "2.", "1E-3", "007"], [1, -0.5, 2, 0.001, 7]),
        (["1.5D+02", "\u22122", "１２"], [150, -2, 12]),
        (["TRUE", "false"], [1, 0]),
        (["inf", "-Infinity"], [math.inf, -math.inf]),
        (["", "NA", "NaN", " NA ", "1"], [NAN, NAN, NAN, NAN, 1]),
        (["1.234", "5.678"], [1.234, 5.678]),
        (["1,234", "0,5", "2,5E-1"], [1.234, 0.5, 0.25]),
        (["1,234", "2,345.5", "1,000,000"], [1234, 2345.5, 1e6]),
        (["1.234,5", "0,5"], [1234.5, 0.5]),
        (["1\xa0234,5", "1'000"], [1234.5, 1000]),
    ],
)
def test_number_formats_are_parsed(read_file, read_inline, cells, expected):
    np.testing.assert_array_equal(read_file(format_column(*cells)).get_numbers("x"), expected)
    np.testing.assert_array_equal(read_inline(x=cells).get_numbers("x"), expected)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["12", "1,234"], "decimal comma or a thousands separator"),
        (["0.5", "1,234"], "decimal comma or a thousands separator"),
        (["0,5", "1.234"], "decimal point or a thousands separator"),
        (["0.5", "2,5"], "mixes decimal commas"),
        (["1", "2.O"], "not a number"),
        (["1", "1_000"], "not a number"),
        (["1", "1,23,4"], "no thousands separators"),
        (["1", "<3.2"], "is_upper_limit"),
        (["1", "(3.2)"], "minus sign"),
        (["1", "n/a"], "missing:"),
    ],
)
def test_ambiguous_or_non_numeric_cell_is_rejected(read_file, cells, message):
    table = read_file(format_column(*cells))
    with pytest.raises(InputError, match=message) as exc_info:
        table.get_numbers("x")
    (diagnostic,) = exc_info.value.diagnostics
    assert str(diagnostic.location) == "t.csv:3:3"
    assert f"`{cells[1]}` in column `x`" in diagnostic.message
    assert not table.is_numeric("x")
    assert not table.get_missing_mask("x").any()
    assert np.isnan(table.get_numbers("x", strict=False)).tolist() == [False, True]


def test_decimal_separator_is_inferred_from_other_columns(read_file):
    table = read_file("x;y;z\n1,234;0,5;1.234\n", "x y z")
    assert table.get_numbers("x").tolist() == [1.234]
    assert not table.is_numeric("z")


def test_missing_sentinels_match_by_text_or_numeric_value(read_file):
    table = read_file(format_column("-99", "-99.0", "?", "99"), missing=["-99", "?"])
    assert table.get_missing_mask("x").tolist() == [True, True, True, False]
    assert table.get_levels("x")[0].tolist() == [-1, -1, -1, 0]


def test_diagnostics_are_truncated_with_total_count(read_file):
    with pytest.raises(InputError, match="40 in total") as exc_info:
        read_file(format_column(*["no"] * 40)).get_numbers("x")
    assert [diagnostic.location.line for diagnostic in exc_info.value.diagnostics] == [2, 3, 4, 5, 6, 7]


@pytest.mark.parametrize("separator", ".,")
@pytest.mark.parametrize(
    "edge_case", ["", "NA", "nan", "-nan(ind)", "-99", " 4 ", "1e999", "0x10", "1d2", "1.234"]
)
def test_arrow_parser_matches_scalar_parser(read_file, read_inline, separator, edge_case):
    rng = np.random.default_rng(0)
    values = rng.normal(size=50) * 10.0 ** rng.integers(-30, 30, 50)
    cells = [*(repr(value).replace(".", separator) for value in values.tolist()), edge_case]
    arrow_table, inline_table = (
        read_file(format_column(*cells), missing=["-99"]),
        read_inline(x=cells, missing=["-99"]),
    )
    np.testing.assert_array_equal(arrow_table.get_numbers("x", strict=False)[:-1], values)
    np.testing.assert_array_equal(
        arrow_table.get_numbers("x", strict=False), inline_table.get_numbers("x", strict=False)
    )
    np.testing.assert_array_equal(arrow_table.get_missing_mask("x"), inline_table.get_missing_mask("x"))


def test_multi_block_table_preserves_values_and_line_numbers(read_file):
    row_count = 120_000
    rows = [f"{row},{row if row % 7 else ''},{row % 3}, g{row // 50_000}\n" for row in range(row_count)]
    table = read_file("x,y,z,g\n" + "".join(rows) + "\n0,0,oops,g0\n", "x y z g")
    expected = np.append(np.arange(row_count), 0)
    np.testing.assert_array_equal(table.get_numbers("x"), expected)
    np.testing.assert_array_equal(table.get_numbers("y")[:-1], np.where(expected % 7, expected, NAN)[:-1])
    np.testing.assert_array_equal(table.get_levels("g")[0], expected // 50_000)
    with pytest.raises(InputError, match=f"t.csv:{row_count + 3}:5"):
        table.get_numbers("z")


def test_totals_row_is_rejected_unless_filtered_out(read_file):
    table = read_file("n,x\na,1\nb,2\nTotal,3\n")
    with pytest.raises(InputError, match=r"t\.csv:4: .*total"):
        table.get_numbers("x")
    assert table.select_rows(np.array([True, True, False])).get_numbers("x").tolist() == [1, 2]
    with pytest.raises(InputError, match="total"):
        read_file("x,y,note\n1,1,\n2,2,\n3,3,Total\n").get_numbers("x")
    assert read_file("n,x\nBP,1\nShell,2\nTotal,7\n").get_numbers("x").tolist() == [1, 2, 7]


def test_units_row_is_identified_in_error(read_file):
    with pytest.raises(InputError, match="contains units"):
        read_file("x,y\nm,s\n1,2\n").get_numbers("x")
