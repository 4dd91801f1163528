import gzip
import io

import numpy as np
import pytest
from astropy import units
from astropy.coordinates import SkyCoord
from astropy.io import fits
from astropy.table import MaskedColumn, QTable, Table
from astropy.time import Time
from astropy.utils.masked import Masked
from numpy.testing import assert_array_equal

from pgmcli.data import load
from pgmcli.errors import InputError

ASTROPY_FORMATS = {
    "t.tbl": "ascii.ipac",
    "t.ecsv": "ascii.ecsv",
    "t.fits": "fits",
    "t.vot": "votable",
    "t.mrt": "ascii.mrt",
}
VOTABLE = """<VOTABLE version="1.4"><RESOURCE><TABLE {}>
<FIELD name="x" datatype="double"/><FIELD name="y" datatype="int"/>
<DATA>{}</DATA></TABLE></RESOURCE></VOTABLE>"""


def make_star_table():
    return Table(
        {
            "id": [2**62 + 1, 2**62 + 2],
            "name": ["007", "NA"],
            "X": np.array([0.1, 2.5], "f4"),
            "y": MaskedColumn([3, 4], mask=[False, True]),
        }
    )


def serialise_table(table, file):
    if file == "t.mrt":  # astropy cannot write float32 columns in MRT format
        table["X"] = table["X"].astype(str).astype(float)
    stream = io.StringIO() if ASTROPY_FORMATS[file].startswith("ascii") else io.BytesIO()
    table.write(stream, format=ASTROPY_FORMATS[file])
    content = stream.getvalue()
    return content.encode() if isinstance(content, str) else content


def serialise_fits(*hdus, **options):
    fits.HDUList([fits.PrimaryHDU(), *hdus]).writeto(stream := io.BytesIO(), **options)
    return stream.getvalue()


@pytest.mark.parametrize("file", ASTROPY_FORMATS)
@pytest.mark.parametrize("is_gzipped_txt", [False, True])
def test_format_is_detected_and_round_trips(read_file, file, is_gzipped_txt):
    content = serialise_table(make_star_table(), file)
    table = read_file(
        gzip.compress(content) if is_gzipped_txt else content,
        file="t.txt" if is_gzipped_txt else file,
        key="id",
    )
    assert list(table.get_row_labels()) == [str(2**62 + 1), str(2**62 + 2)]
    assert table.get_levels("name")[1] == ["007", "NA"]
    assert_array_equal(table.get_numbers("x"), [0.1, 2.5])
    assert_array_equal(table.get_numbers("y"), [3, np.nan])


@pytest.mark.parametrize("file", ["t.ecsv", "t.mrt"])
def test_row_location_has_source_line_number(read_file, file):
    content = serialise_table(make_star_table(), file)
    assert read_file(content, file=file).locate_cell(1).line == len(content.splitlines())


@pytest.mark.parametrize("file", ["t.ecsv", "t.fits", "t.vot"])
def test_vector_column_is_rejected_only_if_used(read_file, file):
    table = read_file(serialise_table(Table({"x": [1, 2], "y": np.eye(2)}), file), file=file)
    assert_array_equal(table.get_numbers("x"), [1, 2])
    with pytest.raises(InputError, match="a cell must contain one value"):
        table.get_numbers("y")


def test_misaligned_or_truncated_fixed_width_row_is_rejected(read_file):
    content = serialise_table(Table({"X": [1.25, 2.25], "y": [10.25, 20.25]}), "t.mrt")
    assert read_file(content + b"\n  \n", file="t.mrt").row_count == 2
    with pytest.raises(InputError, match="outside the byte ranges"):
        read_file(content.replace(b"\n2.25", b"\n 2.25"), file="t.mrt")
    with pytest.raises(InputError, match="last row is truncated"):
        read_file(content[:-2], file="t.mrt")


def test_time_column_is_read_as_mjd(read_file):
    table = read_file(
        serialise_table(Table({"x": Time([60000.5, 60001], format="mjd")}), "t.ecsv"), file="t.ecsv"
    )
    assert_array_equal(table.get_numbers("x"), [60000.5, 60001])


def test_fits_extension_is_selected_by_required_columns(read_file):
    matching_hdu, unrelated_hdu = (
        fits.table_to_hdu(make_star_table()),
        fits.table_to_hdu(Table({"start": [1]})),
    )
    assert (
        read_file(
            serialise_fits(unrelated_hdu, fits.ImageHDU(np.eye(2)), matching_hdu), file="t.fits"
        ).row_count
        == 2
    )
    with pytest.raises(InputError, match="more than one extension"):
        read_file(serialise_fits(matching_hdu, matching_hdu.copy()), file="t.fits")
    with pytest.raises(InputError, match="contains no table"):
        read_file(serialise_fits(), file="t.fits")


def test_fits_nulls_in_scaled_and_ascii_columns_read_as_nan(read_file):
    scaled_hdu = fits.BinTableHDU.from_columns([fits.Column("x", "I", null=-1, array=[4, -1])])
    scaled_hdu.header["TSCAL1"] = 0.5
    assert_array_equal(read_file(serialise_fits(scaled_hdu), file="t.fits").get_numbers("x"), [2, np.nan])
    ascii_fits = serialise_fits(
        fits.TableHDU.from_columns([fits.Column("x", "I4", null="-999", array=[2, -999, 7777])])
    )
    assert_array_equal(
        read_file(ascii_fits.replace(b"7777", b"    "), file="t.fits").get_numbers("x"), [2, np.nan, np.nan]
    )


def test_ambiguous_unsigned_tnull_is_rejected(read_file):
    column = fits.Column("x", "I", null=32767, array=[5, -1, 32767])
    table = fits.BinTableHDU.from_columns([column])
    table.header["TZERO1"] = 32768
    with pytest.raises(InputError, match="the TNULL of `x`"):
        read_file(serialise_fits(table), file="t.fits").get_numbers("x")


def test_corrupt_fits_file_is_rejected(read_file):
    content = serialise_fits(fits.table_to_hdu(make_star_table()), checksum=True)
    for corrupt_content in (content[:-2870], content[:-4000], content.replace(b"007", b"008")):
        with pytest.raises(InputError, match="cannot read the file as a FITS file"):
            read_file(corrupt_content, file="t.fits")


def test_fits_header_exceeding_cell_limit_is_rejected(read_file):
    content = serialise_table(make_star_table(), "t.fits").replace(
        b"NAXIS2  = %20d" % 2, b"NAXIS2  = %20d" % 10**9
    )
    with pytest.raises(InputError, match="exceeds the limit of 200,000,000 cells"):
        read_file(gzip.compress(content), file="t.fits.gz")


@pytest.mark.parametrize(
    ("attributes", "data_xml", "message"),
    [
        ("", '<BINARY><STREAM href="file:rows.bin"/></BINARY>', "references external data"),
        ("", "<TABLEDATA><TR><TD>1</TD></TR></TABLEDATA>", r"t\.vot:3: .*1 cells"),
        ("", "<TABLEDATA><TR><TD>one</TD><TD>1</TD></TR></TABLEDATA>", "one"),
        ('nrows="2"', "<TABLEDATA><TR><TD>1</TD><TD>1</TD></TR></TABLEDATA>", "declares 2"),
        ('nrows="1000000000"', "", "exceeds the limit of 200,000,000 cells"),
    ],
)
def test_invalid_votable_is_rejected(read_file, attributes, data_xml, message):
    with pytest.raises(InputError, match=message):
        read_file(VOTABLE.format(attributes, data_xml), file="t.vot").numbers("x")


def test_missing_astropy_error_suggests_install_command(read_file, monkeypatch):
    monkeypatch.setattr(load, "find_spec", lambda _: None)
    with pytest.raises(InputError, match=r"pip install 'pgmcli\[astropy\]'"):
        read_file(serialise_table(make_star_table(), "t.fits"), file="t.fits")


MRT = """Title: Null values
================================================================================
Byte-by-byte Description of file: table.txt
--------------------------------------------------------------------------------
   Bytes Format Units  Label  Explanations
--------------------------------------------------------------------------------
   1-  3 A3     ---    x      *?=-99 Name
   5- 13 {:6} mag    y      {} Magnitude
--------------------------------------------------------------------------------
-99        20
099 {:>9}
abc
"""
IPAC = """\\fixlen = T
\\ A comment
|   x|     y|
|char|double|
|    |   mag|
|null|   -99|
  007    1.5
\\ Another comment
 null -99.00
    a    2.5
"""


@pytest.mark.parametrize(
    ("number_format", "flags", "cell"),
    [
        ("F9.2", "?=-99", "-99.00"),
        ("F9.2", "*?=-99.00", "-99.00"),
        ("F9.2", "*[0/30]?=-99.", "-99.0"),
        ("F9.2", "[0, 30[?=99.99+", "99.990"),
        ("E9.2", "?=-99", "-9.90E+01"),
        ("E9.2", "?=-9.9e1", "-9.90D+01"),
        ("I9", "?=0", "000"),
        ("I9", "*?=-1.0", "-1"),
        ("F9.2", "?=-", "------"),
        ("F9.2", "*?=-", "--"),
        ("F9.2", "*?", ""),
    ],
)
def test_mrt_null_values_are_read_as_missing(read_file, number_format, flags, cell):
    table = read_file(MRT.format(number_format, flags, cell), file="t.mrt")
    assert_array_equal(table.get_numbers("y"), [20, np.nan, np.nan])
    assert table.get_levels("x")[1] == ["099", "abc"]


def test_mrt_null_value_applies_per_column(read_file):
    assert read_file(MRT.format("F9.2", "?", "-99"), file="t.mrt").get_numbers("y")[1] == -99


@pytest.mark.parametrize(
    ("number_format", "message"), [("F9.2", r"t\.mrt:11: .*not a number"), ("3I3", "unsupported type `3I3`")]
)
def test_invalid_mrt_column_is_rejected_only_if_used(read_file, number_format, message):
    table = read_file(MRT.format(number_format, "", "bright"), file="t.mrt")
    assert table.get_levels("x")[1] == ["099", "abc"]
    with pytest.raises(InputError, match=message):
        table.get_numbers("y")


@pytest.mark.parametrize("first_line", [0, 1, 2])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_ipac_nulls_are_missing_and_comments_are_skipped(read_file, first_line, newline):
    table = read_file(newline.join(IPAC.split("\n")[first_line:]), file="t.txt")
    assert_array_equal(table.get_numbers("y"), [1.5, np.nan, 2.5])
    assert table.get_levels("x")[1] == ["007", "a"]
    assert [table.locate_cell(row).line + first_line for row in range(3)] == [7, 9, 10]


def test_misaligned_ipac_row_is_rejected(read_file):
    with pytest.raises(InputError, match=r"t\.tbl:7: .*outside the byte ranges"):
        read_file(IPAC.replace("    1.5", "-1234.5"), file="t.tbl")


@pytest.mark.parametrize(
    "content",
    [
        "|  x|   y|\n   1    2\n   3 null\n",
        "|--x|---y|\n|-i-|--r-|\n   1    2\n   3 null\n",
        "x y\n1 2\n3 NA\n",
        "| x | y |\n|---|---|\n| 1 | 2 |\n| 3 | NA |\n",
    ],
)
def test_tbl_format_is_detected_from_content(read_file, content):
    assert_array_equal(read_file(content, file="t.tbl").get_numbers("y"), [2, np.nan])


@pytest.mark.parametrize(
    ("file", "options"),
    [
        ("t.parquet", {}),
        ("t.ecsv", {}),
        ("t.ecsv", {"serialize_method": "data_mask"}),
        ("t.fits", {}),
        ("t.fits", {"serialize_method": "data_mask"}),
    ],
)
def test_serialised_masks_are_applied(read_file, tmp_path, file, options):
    mask = [False, True]
    columns = {
        "integer": MaskedColumn([1, 9], mask=mask),
        "array": Masked(np.array([1.0, 9.0]), mask=mask),
        "length": Masked([1.0, 9.0] * units.m, mask=mask),
        "name": MaskedColumn(["a", "b"], mask=mask),
        "sky": SkyCoord(Masked([1, 9] * units.deg, mask=mask), [1, 2] * units.deg),
    }
    QTable(columns).write(tmp_path / file, **options)
    table = read_file(None, file=file)
    for header in ("integer", "array", "length", "sky.ra"):
        assert_array_equal(table.get_numbers(header), [1, np.nan])
    assert table.get_levels("name")[0].tolist() == [0, -1]


def test_single_element_votable_array_is_read_as_scalar(read_file):
    rows = "<TABLEDATA><TR><TD>1.5</TD><TD>2</TD></TR><TR><TD/><TD>-1</TD></TR></TABLEDATA>"
    content = VOTABLE.format("", rows).replace("datatype", 'arraysize="1" datatype')
    table = read_file(content.replace('"int"/>', '"int"><VALUES null="-1"/></FIELD>'), file="t.vot")
    assert_array_equal(table.get_numbers("x"), [1.5, np.nan])
    assert_array_equal(table.get_numbers("y"), [2, np.nan])


@pytest.mark.parametrize("datatype", ["short", "float", "double", "char"])
@pytest.mark.parametrize("array_size", ["", 'arraysize="1"'])
def test_votable_null_values_are_read_as_missing(read_file, datatype, array_size):
    rows = "<TABLEDATA><TR><TD>1</TD><TD>2</TD></TR><TR><TD>1</TD><TD>9</TD></TR></TABLEDATA>"
    field = f'"{datatype}" {array_size}><VALUES null="9"/></FIELD>'
    table = read_file(VOTABLE.format("", rows).replace('"int"/>', field), file="t.vot")
    assert_array_equal(table.get_numbers("y"), [2, np.nan])


def test_incomplete_query_result_is_rejected(read_file):
    content = VOTABLE.format("", "<TABLEDATA><TR><TD>1</TD><TD>2</TD></TR></TABLEDATA>")
    content = content.replace("</TABLE>", '</TABLE><INFO name="QUERY_STATUS" value="OK"/>')
    assert read_file(content, file="t.vot").row_count == 1
    for status in ("OVERFLOW", "ERROR"):
        with pytest.raises(InputError, match=rf"t\.vot:3: .*QUERY_STATUS={status}"):
            read_file(content.replace("OK", status), file="t.vot")
