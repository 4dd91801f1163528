import pytest

from pgmcli.data import read_table
from pgmcli.errors import Location
from pgmcli.spec.records import DataSpec, Identifier

LOCATION = Location("spec.yaml", 2, 6)


@pytest.fixture
def read_file(tmp_path):
    """Return a function that writes `content` (unless None) to `file` and reads columns `names`."""

    def read_file(content, names="x y", *, file="t.csv", patterns=(), key=None, columns=None, missing=()):
        path = tmp_path / file
        if content is not None:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        spec = DataSpec(
            "t",
            LOCATION,
            file=Identifier(file, LOCATION),
            path=path,
            key=key and Identifier(key, LOCATION),
            columns={name: Identifier(str(source), LOCATION) for name, source in (columns or {}).items()},
            missing=tuple(missing),
        )
        return read_table(spec, names.split(), patterns)

    return read_file


@pytest.fixture
def read_inline():
    """Return a function that reads `columns` as an inline table, one column per line from line 3."""

    def read_inline(missing=(), **columns):
        values = {
            name: tuple(
                Identifier(cell, Location("spec.yaml", line, column_number))
                for column_number, cell in enumerate(cells, 1)
            )
            for line, (name, cells) in enumerate(columns.items(), 3)
        }
        return read_table(DataSpec("t", LOCATION, values=values, missing=tuple(missing)), list(columns))

    return read_inline
