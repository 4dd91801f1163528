import csv
import gzip
import io

import pytest
from hypothesis import HealthCheck, assume, example, given, settings
from hypothesis import strategies as st

from pgmcli.errors import InputError

# Each value is (content, line number of the last row); every table has x = 1.5, 3 and y = 2, 4.
DIALECTS = {
    "plain": ("x,y\n1.5,2\n3,4\n", 3),
    "windows": ("\ufeffx,y\r\n1.5,2\r\n3,4", 3),
    "old mac": ("x,y\r1.5,2\r3,4\r", 3),
    "utf-16": ("x\ty\r\n1.5\t2\r\n3\t4\r\n".encode("utf-16"), 3),
    "gzip": (gzip.compress(b"x,y\n1.5,2\n3,4\n"), 3),
    "semicolons": ("sep=;\nx;y\n1,5;2\n3;4\n", 4),
    "tabs with an empty cell": ("n\tx\ty\n\t1.5\t2\nb c\t3\t4\n", 3),
    "aligned": ("   x    y \n 1.5    2\n   # note\n   3\t\t4  \n", 4),
    "aligned by tabs": ("x\t\ty\n1.5\t2\n3\t\t\t4\n", 3),
    "aligned and quoted": ('"n"  "x" "y"\n "a  b"  1.5 2 \n"c" 3   4\n', 3),
    "aligned with decimal commas": ("x y\n1,5 2,0\n3,0 4,0\n", 3),
    "markdown": ("```\n| x | y |\n|---|---|\n| 1.5 | 2 |\n| 3 | 4 |\n```\n", 5),
    "padded and quoted": (' X , n, "Y"\n 1.5 , "a, b", 2\n3, c, "4"\n', 3),
    "blank rows": ('\nx,y\n\n1.5,2\n,\n  \n"",""\n3,4\n\n', 8),
    "separator after rows": ("x,y\n1.5,2,\n3,4,\n", 3),
    "separator after header": ("x,y,\n1.5,2\n3,4\n", 3),
    "line break in a cell": ('n,x,y\n"a\n\n# b ""c""\nd",1.5,2\n5" pipe,3,4\n', 6),
    "quote in a comment": ('x,y\n1.5,2\n# the "best\n3,4\n', 4),
    "padded titles": ("x,,\nrun,4,\n,,\nx,y,e\n1.5,2,0\n3,4,0\n", 6),
    "title as wide as the rows": ("y against x\nx y e\n1.5 2 0\n3 4 0\n", 4),
    "formula in a comment": ("# y = a + b * x\nx,y\n1.5,2\n3,4\n", 4),
    "comment richer in names": ("# a b x\nx y e\n1.5 2 0\n3 4 0\n", 4),
    "comment among the rows": ("x y e\n1.5 2 0\n# a b x\n3 4 0\n", 4),
    "old header commented out": ("# y,x\nx,y\n1.5,2\n3,4\n", 4),
    "commented header above units": ("# survey\n#x y\n# m s\n1.5 2\n3 4\n", 5),
    "commented header repeated": ("# x y\n1.5 2\n# x y\n3 4\n", 4),
    "commented header split otherwise": ("# x,y\n1.5 2\n3 4\n", 3),
    "long preamble": ("# x is the depth in metres\n" * 500 + "x,y\n1.5,2\n3,4\n", 503),
    "labels that are names": ("p,q,r,x,y\na,b,c,1.5,2\nb,c,a,3,4\n", 3),
    "hashes as labels": ("n,x,y\n#1,1.5,2\n#2,3,4\n", 3),
    "spreadsheet error in front": ("n,x,y\n#N/A,1.5,2\nb,3,4\n", 3),
}


@pytest.mark.parametrize("dialect", DIALECTS)
def test_dialects_parse_to_same_table(read_file, dialect):
    content, last_line = DIALECTS[dialect]
    table = read_file(content, "x y a b c")
    assert table.get_numbers("x").tolist() == [1.5, 3]
    assert table.get_numbers("y").tolist() == [2, 4]
    assert table.locate_cell(1).line == last_line


@pytest.mark.parametrize(
    "content",
    [
        "1.5,2\n3,4\n",
        "1,5;2\n3,0;4\n",
        "1,5 2,0\n3,0 4,0\n",
        "# x\n1.5 2\n3 4\n",
        "1.5 2\n# x y\n3 4\n",
        "Survey\n1.5,2\n3,4\n",
        "depth (m),flux\n1.5,2\n3,4\n",
        "Survey of x\ndepth,flux\nm,Jy\n1.5,2\n3,4\n",
        "1.5,2,x\n3,4,y\n",
    ],
)
def test_column_indices_select_exactly_data_rows(read_file, content):
    table = read_file(content, columns={"x": 1, "y": 2})
    assert table.get_numbers("x").tolist() == [1.5, 3]
    assert table.get_numbers("y").tolist() == [2, 4]


def test_first_row_of_missing_sentinels_is_not_header(read_file):
    assert read_file("?\n1\n", columns={"x": 1}, missing=["?"]).get_missing_mask("x").tolist() == [
        True,
        False,
    ]


def test_single_column_is_not_split_on_delimiters(read_file):
    assert read_file("Readings\nx\n1,5\n\n2,25\n").get_numbers("x").tolist() == [1.5, 2.25]
    assert read_file('x\n1\n""\n2\n').get_missing_mask("x").tolist() == [False, True, False]
    assert read_file("x\nNew York\nOslo\n").get_levels("x")[1] == ["New York", "Oslo"]
    assert read_file("log U\n1\n2\n", columns={"u": "log U"}).get_numbers("u").tolist() == [1, 2]


def test_header_is_detected_by_glob_pattern(read_file):
    assert read_file("Title\nx1;x2\n1;2\n", "", patterns=["x*"]).headers == ["x1", "x2"]
    assert read_file("n,1990,1991\na,19.5,2\n", "", patterns=["19*"]).headers == ["n", "1990", "1991"]


@pytest.mark.parametrize("content", ["p,q\n1,2\n", "# x is depth\np;q\n1;2\n", "# p q\n1 2\n", "p,q\nu,v\n"])
def test_header_is_detected_without_matching_names(read_file, content):
    table = read_file(content)
    assert (table.headers, table.row_count) == (["p", "q"], 1)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "t.csv: .*empty"),
        ("\n ,\n", "empty"),
        ("# notes\n", "only comments"),
        ("x,y\n\n", "t.csv:1: .*no rows"),
        ("1,2\n3,4\n", "t.csv:1: .*no header"),
        ("x,y\n1,2\n3,4,5\n6,7\n", "(?s)t.csv:3: .*3 cells.*header has 2.*decimal comma"),
        ("x,y\n1,2,3\n4,5,6\n", "t.csv:1: .*2 names.*3 cells"),
        ("x,y\n1,2,\n3,4,5\n", "t.csv:3: .*3 cells"),
        ("x,y\n1,2\n\n3", "t.csv:4: .*1 cell,"),
        ("n x y\nNGC 1 2 3\nM1 2 3\n", "(?s)t.csv:2: .*contains a space"),
        ("x,y\n" + "1,2\n" * 20 + "1\n" * 9, "t.csv:27: .*more rows"),
        ('n,x,y\n"a,1,2\nb,3,4\n', "t.csv:2: .*quote"),
        ('n,x,y\na,0,0\n",1,2\n",3,4\n', "t.csv:3: .*quote"),
        ("n,x,y\na,1,2\n#2,3,4\n", "t.csv:3: .*comment, or a row"),
        ("# y against x\n# x y e\n1 2 3\n", "t.csv:1: .*lines 1 and 2 could each be the header"),
    ],
)
def test_malformed_table_is_rejected(read_file, content, message):
    with pytest.raises(InputError, match=message):
        read_file(content)


def test_repeated_header_is_rejected_as_non_numeric_row(read_file):
    with pytest.raises(InputError, match=r"t\.csv:3:1: .*`x`"):
        read_file("# x y\n1 2\nx y\n3 4\n").get_numbers("x")


HYPOTHESIS_SETTINGS = settings(
    derandomize=True,
    deadline=None,
    max_examples=150,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)


@HYPOTHESIS_SETTINGS
@given(st.lists(st.text('pq é,;"\n#', max_size=6), min_size=1, max_size=6), st.sampled_from(",;\t|"))
@example(["", " ;\n", " ;\n"], "\t")
def test_csv_writer_output_round_trips(read_file, labels, separator):
    # Skip labels whose first and last lines both parse as complete rows: they are rejected as ditto marks.
    multiline_labels = [label.split("\n") for label in labels if "\n" in label]
    assume(not any(separator in lines[0] and separator in lines[-1] for lines in multiline_labels))
    stream = io.StringIO()
    rows = [("x", "n", "y"), *((i, label, -i) for i, label in enumerate(labels))]
    csv.writer(stream, delimiter=separator, lineterminator="\n").writerows(rows)
    table = read_file(stream.getvalue(), "x y n")
    codes, levels = table.get_levels("n")
    assert table.get_numbers("y").tolist() == [-i for i in range(len(labels))]
    assert [levels[code] if code >= 0 else "" for code in codes] == [label.strip() for label in labels]
    assert [table.get_cell("n", row) for row in range(table.row_count)] == [label.strip() for label in labels]


@HYPOTHESIS_SETTINGS
@given(st.text('xy1.,; \t"#\n\n\n-|', max_size=30), st.booleans())
def test_fuzzed_text_parses_or_raises_input_error(read_file, text, use_column_index):
    try:
        table = read_file("x,y\n" * (len(text) % 2) + text, columns={"x": 1} if use_column_index else None)
    except InputError as error:
        assert error.diagnostics
        return
    for header in filter(table.has_column, "xy"):
        try:
            assert len(table.get_numbers(header)) == len(table.get_levels(header)[0]) == table.row_count
        except InputError as error:
            assert error.diagnostics[0].location.file == "t.csv"


def test_ditto_marks_are_rejected_as_unclosed_quotes(read_file):
    with pytest.raises(InputError, match=r"quoted cell starts on line \d+ and is never closed"):
        read_file('x,n,y\n1,a,1\n2,",2\n3,b,3\n4,",4\n5,c,5\n', "x y n")
