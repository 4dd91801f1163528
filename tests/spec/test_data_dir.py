from pathlib import Path

import pytest

from pgmcli.errors import Diagnostics
from pgmcli.spec import load_spec
from pgmcli.spec.records import Overrides


def collect_errors(write, data, **files):
    diagnostics = Diagnostics()
    spec = write(f"data: {data}\nnodes: {{a: 1}}")
    load_spec(spec, Overrides(files, Path("other")), diagnostics)
    return [diagnostic.message for diagnostic in diagnostics.entries]


@pytest.mark.parametrize(
    "data",
    [
        "{x: 2023/obs.csv, y: 2024/obs.csv}",
        "{x: {file: 2023/obs.csv}, y: '2024\\obs.csv'}",
        "{x: {file: 2023/obs.csv, mask: 2024/obs.csv, plate: p}}",
    ],
)
def test_distinct_files_with_same_basename_are_rejected(write_spec, data):
    expected = "--data-dir resolves both `2023/obs.csv` and `2024/obs.csv` to the same file, `obs.csv`"
    assert collect_errors(write_spec, data) == [expected]
    assert not collect_errors(write_spec, data, x=Path("elsewhere.csv"))


def test_duplicate_reference_to_same_file_is_accepted(write_spec):
    assert not collect_errors(write_spec, "{x: data/obs.csv, y: ./data/obs.csv}")
