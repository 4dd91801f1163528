import gzip
import hashlib
import subprocess
import sys

import pytest

from pgmcli import limits
from pgmcli.data import files
from pgmcli.errors import InputError


def test_missing_file_error_suggests_similar_name(read_file):
    read_file("x\n1\n", file="points.csv")
    with pytest.raises(InputError, match=r"(?s)spec\.yaml:2:6: .*`pionts\.csv`.*`points\.csv`"):
        read_file(None, file="pionts.csv")


def test_directory_is_rejected(read_file):
    with pytest.raises(InputError, match="is a directory"):
        read_file(None, file=".")


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("t.XLSX", "x\n1\n", "cannot read the file as a workbook"),
        ("t.json.gz", "x\n1\n", "JSON is not valid"),
        ("t.csv", b"%PDF", "`t.csv` is binary"),
        ("t.h5", "x\n1\n", "HDF5 or netCDF file, which is not supported"),
        ("t.csv.gz", gzip.compress(b"x\n1\n", mtime=0)[:-6], "corrupt or truncated"),
    ],
)
def test_unsupported_or_corrupt_content_is_rejected(read_file, file, content, message):
    with pytest.raises(InputError, match=message):
        read_file(content, file=file)


def test_sha256_is_computed_from_compressed_bytes(read_file):
    compressed_bytes = gzip.compress(b"x\n1\n")
    assert read_file(compressed_bytes).sha256 == hashlib.sha256(compressed_bytes).hexdigest()


def test_cp1252_text_is_decoded(read_file):
    assert list(read_file("n,x\nTromsø,1\n".encode("cp1252"), key="n").get_row_labels()) == ["Tromsø"]


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_cell_limit_is_enforced(read_file, monkeypatch, compress):
    monkeypatch.setattr(limits, "MAX_ELEMENTS", 1000)
    assert read_file(compress(b"x,y\n" + b"1,2\n" * 490)).row_count == 490
    with pytest.raises(InputError, match="exceeds the limit of 1,000 cells"):
        read_file(compress(b"x,y\n" + b"1,2\n" * 501))


def test_oversized_line_is_rejected(read_file, monkeypatch):
    monkeypatch.setattr(files, "MAX_LINE_BYTES", 1000)
    with pytest.raises(InputError, match="a line of the file exceeds the size limit"):
        read_file(gzip.compress(b"0" * 2000))


def test_read_table_does_not_import_pandas_or_arrow_compute(tmp_path):
    (tmp_path / "t.csv").write_text("n,x\na,1\nb,\n")
    script = """
import sys, pathlib
from pgmcli.data import read_table
from pgmcli.errors import Location
from pgmcli.spec.records import DataSpec, Identifier
assert "pyarrow" not in sys.modules
location = Location("spec.yaml")
spec = DataSpec("t", location, Identifier("t.csv", location), pathlib.Path(sys.argv[1]))
table = read_table(spec, ["n", "x"])
table.get_numbers("x"), table.get_levels("n")
print(sorted({"pandas", "pyarrow.compute"} & set(sys.modules)))
"""
    process = subprocess.run(
        [sys.executable, "-c", script, tmp_path / "t.csv"], capture_output=True, text=True
    )
    assert process.stdout == "[]\n", process.stderr
