import datetime
import io
import zipfile

import openpyxl
import pytest
from numpy.testing import assert_array_equal

from pgmcli import limits
from pgmcli.errors import InputError

NAN = float("nan")
SHEET_PATH = "xl/worksheets/sheet1.xml"
ROWS = [["x", "y"], [1, 2], [3, 4]]


def build_workbook(rows=(), merged_ranges=(), cells=None, **extra_sheets):
    workbook = openpyxl.Workbook()
    for sheet, content in [
        (workbook.active, rows),
        *((workbook.create_sheet(title), sheet_rows) for title, sheet_rows in extra_sheets.items()),
    ]:
        for row in content:
            sheet.append(row)
    for address, value in (cells or {}).items():
        workbook.active[address] = value
    for cell_range in merged_ranges:
        workbook.active.merge_cells(cell_range)
    workbook.save(stream := io.BytesIO())
    return stream.getvalue()


def patch_archive(content, member_name, pattern, replacement):
    source = zipfile.ZipFile(io.BytesIO(content))
    assert pattern in source.read(member_name)
    with zipfile.ZipFile(stream := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name in source.namelist():
            archive.writestr(
                name,
                source.read(name).replace(pattern, replacement) if name == member_name else source.read(name),
            )
    return stream.getvalue()


def test_sheet_is_parsed_like_delimited_text(read_file):
    rows = [["Run 4; x, y"], [], [None, "Name", "X", "Y", "note"], [None, 1, 0.1, True, 'a\n"b"\tc'], []]
    rows += [["# a comment"], [None, "007", 1.234, None], [None, "#12", "3", "NA"]]
    table = read_file(build_workbook(rows, merged_ranges=["A1:D1"]), file="t.xlsx", key="name")
    assert list(table.get_row_labels()) == ["1", "007", "#12"]
    assert_array_equal(table.get_numbers("x"), [0.1, 1.234, 3])
    assert_array_equal(table.get_numbers("y"), [1, NAN, NAN])
    assert [str(table.locate_cell(row, "x")) for row in range(3)] == ["t.xlsx:4", "t.xlsx:7", "t.xlsx:8"]


def test_single_column_is_not_split_on_delimiters(read_file):
    assert read_file(build_workbook([["x"], ["a, b"], ["1 2"]]), file="t.xlsx").get_levels("x")[1] == [
        "1 2",
        "a, b",
    ]


def test_column_indices_start_at_column_a(read_file):
    table = read_file(build_workbook([[None, 1, 2], [None, 3, 4]]), file="t.xlsx", columns={"x": 2})
    assert_array_equal(table.get_numbers("x"), [1, 3])


def test_sheet_is_selected_by_required_columns(read_file):
    table = read_file(build_workbook([["x", "time"]], Data=ROWS, Empty=[]), file="t.xlsx")
    assert_array_equal(table.get_numbers("y"), [2, 4])
    assert str(table.locate_cell(0)) == "t.xlsx[Data]:2"
    with pytest.raises(InputError, match=r"more than one sheet .*`Sheet`, `Old`"):
        read_file(build_workbook(ROWS, Old=ROWS), file="t.xlsx")


@pytest.mark.parametrize(
    ("cell", "message"), [("=1+1", "formula with no saved result"), ("#DIV/0!", "formula error")]
)
def test_uncached_or_failed_formula_is_rejected(read_file, cell, message):
    table = read_file(build_workbook([["y", "x"], [1, 2], [cell, 4]]), file="t.xlsx")
    assert_array_equal(table.get_numbers("x"), [2, 4])
    for read_column in (table.get_numbers, table.get_levels):
        with pytest.raises(InputError, match=rf"t\.xlsx:3: .*{message}"):
            read_column("y")


def test_cached_formula_results_are_read_unless_stale(read_file):
    def build_cached_workbook(result, type_attribute=b""):
        content = build_workbook([*ROWS, [5, "=1+1"]])
        return patch_archive(
            content,
            SHEET_PATH,
            b'"B4"><f>1+1</f><v />',
            b'"B4"%s><f>1+1</f><v>%s</v>' % (type_attribute, result),
        )

    assert read_file(build_cached_workbook(b"2"), file="t.xlsx").get_numbers("y")[2] == 2
    assert read_file(build_cached_workbook(b"", b' t="str"'), file="t.xlsx").get_missing_mask("y")[2]
    recalculated_workbook = patch_archive(
        build_cached_workbook(b"0"), "xl/workbook.xml", b'fullCalcOnLoad="1"', b""
    )
    assert read_file(recalculated_workbook, file="t.xlsx").get_numbers("y")[2] == 0
    with pytest.raises(InputError, match="no saved result"):
        read_file(build_cached_workbook(b"0"), file="t.xlsx").get_numbers("y")


def test_date_is_valid_label_but_not_numeric(read_file):
    table = read_file(build_workbook([["x", "y"], [datetime.date(2024, 2, 1), 1]]), file="t.xlsx", key="x")
    assert list(table.get_row_labels()) == ["2024-02-01"]
    with pytest.raises(InputError, match="a date or a time"):
        table.get_numbers("x")


def test_merged_label_is_repeated_and_merged_number_rejected(read_file):
    table = read_file(
        build_workbook([["x", "y", "z"], ["a", 1, 2], [None, None, 3]], ["A2:A3", "B2:B3"]), file="t.xlsx"
    )
    assert_array_equal(table.get_levels("x")[0], [0, 0])
    with pytest.raises(InputError, match=r"t\.xlsx:3: .*merged cell"):
        table.get_numbers("y")


@pytest.mark.parametrize(
    ("address", "message"), [("XFD1048576", "200,000,000 cells"), ("CA999999", "isolated cells")]
)
def test_cell_outside_table_range_is_rejected(read_file, address, message):
    with pytest.raises(InputError, match=message):
        read_file(build_workbook(ROWS, cells={address: 1}), file="t.xlsx")


def test_oversized_decompressed_workbook_is_rejected(read_file, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ELEMENTS", 10_000)
    with pytest.raises(InputError, match="decompressed file exceeds the size limit"):
        read_file(
            patch_archive(build_workbook(ROWS), SHEET_PATH, b"<sheetData>", b"<sheetData>" + b" " * 10**5),
            file="t.xlsx",
        )


def test_workbook_format_is_detected_from_content(read_file):
    assert read_file(build_workbook(ROWS), file="t.csv").row_count == 2
    with pytest.raises(InputError, match="corrupt or truncated"):
        read_file(build_workbook(ROWS)[:-100], file="t.xlsx")


def test_ods_and_xls_workbooks_are_rejected(read_file):
    ods_stream = io.BytesIO()
    with zipfile.ZipFile(ods_stream, "w") as archive:
        archive.writestr("content.xml", "")
    for content, file in ((ods_stream.getvalue(), "t.ods"), (b"\xd0\xcf\x11\xe0" + bytes(600), "t.xls")):
        with pytest.raises(InputError, match=r"unsupported .* expected \.xlsx or \.xlsm"):
            read_file(content, file=file)


@pytest.mark.parametrize("error_code", ["#FIELD!", "#GETTING_DATA", "#ERROR!", "unlisted"])
def test_error_typed_cell_is_rejected_as_label(read_file, error_code):
    content = patch_archive(
        build_workbook([["x", "y"], ["#N/A", 1], ["a", 2]]), SHEET_PATH, b"#N/A", error_code.encode()
    )
    table = read_file(content, file="t.xlsx")
    assert_array_equal(table.get_numbers("y"), [1, 2])
    with pytest.raises(InputError, match=r"t\.xlsx:2: .*a formula error"):
        table.get_levels("x")


@pytest.mark.parametrize(
    "error_code",
    ["#BUSY!", "#WERT!", "#NV", "#¡DIV/0!", "#¿NOMBRE?", "#ЗНАЧ!", "#Н/Д", "#N/A N/A", "Err:502"],
)
@pytest.mark.parametrize("template", ["x,y\n{},1\na,2\n", "y,x\n1,{}\n2,a\n"])
def test_spreadsheet_error_code_in_csv_is_rejected_as_label(read_file, error_code, template):
    with pytest.raises(InputError, match=r"t\.csv:2:\d: .*a formula error"):
        read_file(template.format(error_code)).get_levels("x")
    assert read_file(template.format(error_code), missing=[error_code]).get_levels("x")[0].tolist() == [-1, 0]


@pytest.mark.parametrize("label", ["#12", "#FF0000", "#NVDA", "#yes!", "#1?", "Err:5"])
def test_label_resembling_error_code_is_accepted(read_file, label):
    assert read_file(f"y,x\n1,{label}\n").get_levels("x")[1] == [label]
