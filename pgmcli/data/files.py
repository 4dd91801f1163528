"""Reads and decompresses data files, and enforces the size limits."""

import hashlib
import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, cast

from pgmcli import limits
from pgmcli.data.formats import FileFormat, detect_format
from pgmcli.errors import InputError, Location, suggest_name
from pgmcli.spec.records import Identifier

GZIP_MAGIC = b"\x1f\x8b"
BLOCK_BYTES = 1 << 22
MAX_LINE_BYTES = 1 << 26
MAX_CAUSE_LENGTH = 200


def read_bytes(path: Path, file: Identifier) -> tuple[bytes, str]:
    """Return the decompressed content of `path`, and the SHA-256 of its stored bytes."""
    try:
        with path.open("rb") as stream:
            content = _read_within_limit(stream, file)
    except (OSError, ValueError) as error:
        raise make_open_error(path, file, error) from None
    sha256 = hashlib.sha256(content).hexdigest()
    return _decompress_gzip(content, file.text) if content.startswith(GZIP_MAGIC) else content, sha256


def _decompress_gzip(raw_bytes: bytes, file: str) -> bytes:
    """Decompress with zlib-ng, which rejects a decompression bomb ten times as fast as zlib."""
    from zlib_ng import gzip_ng, zlib_ng

    try:
        with gzip_ng.GzipNGFile(fileobj=io.BytesIO(raw_bytes)) as stream:
            _check_stream_size(cast(BinaryIO, stream), file)
            stream.seek(0)
            return stream.read()
    except OSError, EOFError, zlib_ng.error:  # type: ignore[misc]  # its stub declares a value
        message = f"the gzip file `{file}` is corrupt or truncated"
        raise InputError(message, Location(file), "copy it again") from None


def check_cell_count(cell_count: int, file: str, subject: str = "the table") -> None:
    if cell_count > limits.MAX_ELEMENTS:
        message = f"{subject} exceeds the limit of {limits.MAX_ELEMENTS:,} cells"
        raise InputError(message, Location(file), "remove the rows and columns that the model does not use")


def check_decompressed_size(size: int, file_format: FileFormat, file: str) -> None:
    if size > (max_bytes := file_format.bytes_per_cell * limits.MAX_ELEMENTS):
        limit = f"{max_bytes // 10**6:,} MB for {file_format.name}"
        raise _make_size_error("the decompressed file", limit, file)


def _make_size_error(subject: str, limit: str, file: str) -> InputError:
    hint = f"a table has at most {limits.MAX_ELEMENTS:,} cells"
    return InputError(f"{subject} exceeds the size limit of {limit}", Location(file), hint)


@contextmanager
def convert_read_errors(file_format: FileFormat, file: str) -> Iterator[None]:
    """Convert exceptions to `InputError`, since libraries raise arbitrary types for a corrupt file."""
    try:
        yield
    except InputError, MemoryError:
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0][:MAX_CAUSE_LENGTH] or type(error).__name__
        hint = "it may be corrupt or truncated; if it is in another format, change its suffix"
        message = f"cannot read the file as {file_format.name}: {cause}"
        raise InputError(message, Location(file), hint) from None


def _read_within_limit(stream: BinaryIO, file: Identifier) -> bytes:
    """Read `stream`, first scanning it block by block if it could exceed the size limits."""
    if not stream.seekable():
        content = stream.read(2 * limits.MAX_ELEMENTS + 1)  # fewer bytes cannot exceed the cell limit
        if len(content) > 2 * limits.MAX_ELEMENTS:
            message = f"`{file.text}` exceeds the limit of {2 * limits.MAX_ELEMENTS:,} bytes for a pipe"
            raise InputError(message, file.location, "save it as a file")
        return content
    if not 0 < stream.seek(0, io.SEEK_END) <= limits.MAX_ELEMENTS:
        stream.seek(0)
        _check_stream_size(stream, file.text)
    stream.seek(0)
    return stream.read()


def _check_stream_size(stream: BinaryIO, file: str) -> None:
    """Check the size limits against an estimated cell count; the format's reader counts exactly."""
    byte_count = cell_count = line_bytes = 0
    block = stream.read(BLOCK_BYTES)
    file_format = detect_format(file, block)
    while block:
        byte_count += len(block)
        cell_count += file_format.estimate_cells(block)
        check_cell_count(cell_count, file)
        is_line_ended = not file_format.has_lines or b"\n" in block or b"\r" in block
        line_bytes = 0 if is_line_ended else line_bytes + len(block)
        if line_bytes > MAX_LINE_BYTES:
            raise _make_size_error("a line of the file", f"{MAX_LINE_BYTES // 10**6} MB", file)
        check_decompressed_size(byte_count, file_format, file)
        block = stream.read(BLOCK_BYTES)


def make_open_error(path: Path, file: Identifier, error: Exception) -> InputError:
    if isinstance(error, FileNotFoundError):
        try:
            suggestion = suggest_name(path.name, [entry.name for entry in path.parent.iterdir()])
        except OSError:
            suggestion = f"the directory `{path.parent}` does not exist"
        hint = (
            "download the file first"
            if "://" in file.text
            else suggestion or f"the path is `{path.absolute()}`"
        )
        return InputError(f"the file `{file.text}` does not exist", file.location, hint)
    if isinstance(error, IsADirectoryError):
        return InputError(f"`{file.text}` is a directory, not a file", file.location, "specify a file in it")
    cause = getattr(error, "strerror", None) or error
    return InputError(f"cannot read `{file.text}`: {cause}", file.location)
