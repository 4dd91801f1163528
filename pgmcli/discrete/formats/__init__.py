"""Reads networks in the BIF, XMLBIF and UAI formats, selecting the reader by file suffix."""

import importlib
from pathlib import Path

from pgmcli.discrete.formats.builder import ImportedNetwork
from pgmcli.discrete.formats.uai import parse_evidence
from pgmcli.discrete.network import NamedNetwork
from pgmcli.errors import InputError, Location

__all__ = ["ImportedNetwork", "is_network_file", "read_evidence", "read_network"]


READERS = {".bif": "bif", ".xmlbif": "xmlbif", ".bifxml": "xmlbif", ".xml": "xmlbif", ".uai": "uai"}
MAX_FILE_BYTES = 200_000_000
GZIP_MAGIC = b"\x1f\x8b"


def is_network_file(path: Path) -> bool:
    return _get_suffix(path) in READERS


def read_network(path: Path) -> ImportedNetwork:
    """Read the network at `path`, numbering its variables in file order."""
    reader = importlib.import_module(f"pgmcli.discrete.formats.{READERS[_get_suffix(path)]}")
    return reader.parse_network(_read_content(path), str(path))


def read_evidence(path: Path, named_network: NamedNetwork) -> dict[int, int]:
    """Read the UAI evidence file at `path` as a map from variable index to state index, both from 0."""
    return parse_evidence(_read_content(path), str(path), named_network.network.cardinalities.tolist())


def _get_suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _read_content(path: Path) -> bytes:
    try:
        with path.open("rb") as stream:
            content = stream.read(MAX_FILE_BYTES + 1)
    except FileNotFoundError:
        raise InputError(f"the file `{path}` does not exist") from None
    except OSError as error:
        raise InputError(f"cannot read `{path}`: {error.strerror}") from None
    if content.startswith(GZIP_MAGIC):
        from pgmcli.data.files import read_bytes  # deferred: importing `data` and `spec` slows start-up
        from pgmcli.spec.records import Identifier

        content, _ = read_bytes(path, Identifier(str(path), Location(str(path))))
    if len(content) > MAX_FILE_BYTES:
        message = f"`{path}` exceeds the size limit of {MAX_FILE_BYTES // 10**6} MB"
        raise InputError(message, Location(str(path)))
    return content
