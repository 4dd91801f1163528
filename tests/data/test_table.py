import numpy as np
import pytest

from pgmcli.errors import InputError


def test_exact_header_takes_precedence_over_case_insensitive_match(read_file):
    table = read_file("x,X,Flux,FLUX,Y\n1,2,3,4,5\n")
    assert [table.get_numbers(name)[0] for name in ("x", "X", "y")] == [1, 2, 5]
    assert table.has_column("flux") and not table.has_exact_column("flux") and not table.has_column("z")
    with pytest.raises(InputError, match=r"ambiguous.*column 3 .* or column 4"):
        table.get_numbers("flux")


def test_duplicate_header_is_rejected_only_if_used(read_file):
    table = read_file(",x,y,y\n0,1,2,3\n")
    assert table.headers == ["x", "y"]
    assert table.get_numbers("x").tolist() == [1]
    with pytest.raises(InputError, match="ambiguous"):
        table.get_numbers("y")


def test_columns_option_renames_swaps_and_shadows_headers(read_file):
    table = read_file(
        "x,y,log U,u,1990\n1,2,3,4,5\n", columns={"x": "y", "y": "x", "u": "LOG u", "old": 1990}
    )
    assert table.headers == ["y", "x", "u", "old"]
    assert [table.get_numbers(name)[0] for name in table.headers] == [1, 2, 3, 5]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": {"f": "flx"}}, "(?s)no column `flx`.*did you mean `flux`"),
        ({"columns": {"f": 9}}, "(?s)no column 9.*1 to 3"),
        ({"columns": {"f": 0}}, "no column 0"),
        ({"key": "name"}, "no column `name`"),
    ],
)
def test_missing_column_error_is_located_in_spec(read_file, options, message):
    with pytest.raises(InputError, match=message) as exc_info:
        read_file("x,y,flux\n1,2,3\n", **options)
    assert exc_info.value.diagnostics[0].location.file == "spec.yaml"


def test_levels_are_verbatim_and_sorted(read_file):
    table = read_file("x,y\n10,NA\n007,b\n7, b \n,\t\n9,\n")
    assert [
        component if isinstance(component, list) else component.tolist()
        for component in table.get_levels("x")
    ] == [
        [3, 0, 1, 2],
        ["007", "7", "9", "10"],
    ]
    assert table.get_levels("y")[1] == ["NA", "b"]
    assert table.get_levels("y")[0].tolist() == [0, 1, 1, -1]


def test_keys_are_verbatim_and_must_be_present_and_unique(read_file):
    assert list(read_file("n,x\nNA,1\n007,2\n7,3\n", key="n").get_row_labels()) == ["NA", "007", "7"]
    for key in ("id", "Star ID"):
        assert list(read_file("Star ID,x\na,1\n", key=key, columns={"id": "Star ID"}).get_row_labels()) == [
            "a"
        ]
    with pytest.raises(InputError, match=r"(?s)t\.csv:3:1: .*missing.*t\.csv:4:1: .*`a`.*line 2"):
        read_file("n,x\na,1\n,2\na,3\n", key="n").get_row_labels()


def test_filtered_out_rows_are_not_validated(read_file):
    content = "n,x\na,oops\na,2\n\nb,3\nc,4\n"
    table = read_file(content, key="n")
    assert not table.is_numeric("x")
    subset = table.select_rows(np.array([False, True, True, True])).select_rows(np.array([True, True, False]))
    assert (subset.row_count, table.row_count) == (2, 4)
    assert subset.get_numbers("x").tolist() == [2, 3]
    assert list(subset.get_row_labels()) == subset.get_levels("n")[1] == ["a", "b"]
    assert (subset.get_cell("x", 1), subset.locate_cell(1).line, subset.locate_cell(1).text) == (
        "3",
        5,
        "b,3",
    )
    assert list(read_file(content).select_rows(np.array([False, True, False, True])).get_row_labels()) == [
        "2",
        "4",
    ]


def test_empty_selection_returns_empty_columns(read_file):
    table = read_file("n,x\na,1\n", key="n").select_rows(np.array([False]))
    assert (len(table.get_numbers("x")), table.get_levels("n")[1], list(table.get_row_labels())) == (
        0,
        [],
        [],
    )


def test_inline_table_parses_values_and_locates_errors(read_inline):
    table = read_inline(x=["1", "null", ".inf"], y=["2", "3", "z"])
    np.testing.assert_array_equal(table.get_numbers("x"), [1, np.nan, np.inf])
    assert list(table.get_row_labels()) == ["1", "2", "3"]
    assert table.sha256 != read_inline(x=["1", "null", ".inf"], y=["2", "3", "4"]).sha256
    with pytest.raises(InputError, match=r"spec\.yaml:4:3: .*`z`"):
        table.get_numbers("y")
