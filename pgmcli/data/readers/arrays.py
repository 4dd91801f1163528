"""Reads numeric arrays from .npy files, PNG images and text without a header."""

import hashlib
import math
import tokenize
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from pgmcli.data.columns.number_parsing import MissingMarkers
from pgmcli.data.columns.typed import truncate_cell, widen_floats
from pgmcli.data.delimited.reader import BINARY_MAGIC
from pgmcli.data.files import check_cell_count, make_open_error, read_bytes
from pgmcli.data.in_memory import read_in_memory_array
from pgmcli.data.raw_table import MISSING_TEXTS
from pgmcli.errors import InputError, Location
from pgmcli.spec.records import DataSpec, Identifier, InMemoryData
from pgmcli.text import decode_text

Array = NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class ArrayFile:
    file: str
    values: Array  # NaN where missing
    sha256: str
    line_numbers: NDArray[np.intp] | None = None  # of a text file; broadcastable to `values`
    mask: ArrayFile | None = None

    def locate_element(self, index: Sequence[int]) -> Location:
        if self.line_numbers is None:
            return Location(self.file)
        return Location(self.file, int(np.broadcast_to(self.line_numbers, self.values.shape)[tuple(index)]))


def read_array(spec: DataSpec) -> ArrayFile:
    """Read the array of `spec`, with one axis for each plate, and apply its mask and markers."""
    assert spec.file and spec.path
    markers = MissingMarkers(spec.missing)
    if isinstance(spec, InMemoryData):
        array = _conform_to_plates(ArrayFile(spec.file.text, *read_in_memory_array(spec)), spec)
    else:
        array = _conform_to_plates(_read_array_file(spec.path, spec.file, markers, spec), spec)
    array = replace(array, values=_replace_markers(array.values, markers))
    if spec.mask is None or spec.mask_path is None:
        return array
    mask = _conform_to_plates(_read_array_file(spec.mask_path, spec.mask, MissingMarkers(()), spec), spec)
    if mask.values.shape != array.values.shape:
        mask_shape, shape = _format_shape(mask.values.shape), _format_shape(array.values.shape)
        sizes = f"{mask.file} is {mask_shape} but {array.file} is {shape}"
        raise InputError(f"`mask` must have the shape of `{spec.name}`: {sizes}", spec.mask.location)
    if len(missing_indices := np.argwhere(np.isnan(mask.values))):
        subscript = ", ".join(map(str, missing_indices[0] + 1))
        location = mask.locate_element(missing_indices[0].tolist())
        raise InputError(f"mask element [{subscript}] is missing", location, "write 0 or 1")
    array.values[mask.values == 0] = np.nan
    return replace(array, mask=replace(mask, values=mask.values.astype(float, copy=False)))


def _replace_markers(raw_values: NDArray[Any], markers: MissingMarkers) -> Array:
    """Replace `markers` with NaN. As in a table, `-99.9` also matches the nearest short float."""
    values, missing_values = raw_values.astype(float, copy=False), list(markers.values)
    if raw_values.dtype.kind == "f":
        with np.errstate(over="ignore"):
            rounded_markers = np.array(markers.values).astype(raw_values.dtype)
        missing_values += rounded_markers[widen_floats(rounded_markers) == markers.values].tolist()
    if missing_values:
        values[np.isin(values, missing_values)] = np.nan
    return values


def _conform_to_plates(array: ArrayFile, spec: DataSpec) -> ArrayFile:
    shape, plate_count = array.values.shape, len(spec.plate)
    if 0 in shape:
        raise InputError(f"the array `{spec.name}` has no elements: shape {shape}", Location(array.file))
    if plate_count == 1 and len(shape) == 2 and 1 in shape:
        line_numbers = None if array.line_numbers is None else array.line_numbers.ravel()
        return replace(array, values=array.values.ravel(), line_numbers=line_numbers)
    if len(shape) != plate_count:
        plates = f"{plate_count} plate{'s' * (plate_count > 1)}"
        message = f"{array.file} is {_format_shape(shape)}, but `{spec.name}` lists {plates}"
        raise InputError(message, spec.plate[0].location, "list one plate for each axis")
    return array


def _format_shape(shape: Sequence[int]) -> str:
    return " x ".join(f"{length:,}" for length in shape) + " elements" if shape else "a single number"


def _read_array_file(path: Path, file: Identifier, markers: MissingMarkers, spec: DataSpec) -> ArrayFile:
    reader = {".npy": _read_npy, ".png": _read_png}.get(path.suffix.lower())
    if reader is None:
        return _read_text(path, file, markers, spec)
    try:
        with path.open("rb") as stream:
            values = reader(stream, file.text)
            stream.seek(0)
            return ArrayFile(file.text, values, hashlib.file_digest(stream, "sha256").hexdigest())
    except (OSError, ValueError) as error:
        raise make_open_error(path, file, error) from None


def _read_npy(stream: BinaryIO, file: str) -> NDArray[Any]:
    npy = np.lib.format
    try:
        is_version_1 = npy.read_magic(stream) == (1, 0)
        shape, _, dtype = (npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0)(stream)
        check_cell_count(math.prod(shape), file, "the array")
        if dtype.kind not in "biuf":
            hint = "save it with `array.astype(float)`; pickled objects are never loaded"
            message = f"`{file}` contains `{dtype.name}` values, not real numbers"
            raise InputError(message, Location(file), hint)
        stream.seek(0)
        return npy.read_array(stream, allow_pickle=False)
    except ValueError, TypeError, SyntaxError, OverflowError, tokenize.TokenError:
        message = f"`{file}` is not in .npy format, or is corrupt or truncated"
        raise InputError(message, Location(file)) from None


def _read_png(stream: BinaryIO, file: str) -> Array:
    from PIL.PngImagePlugin import PngImageFile  # `Image.open` would apply a lower size limit

    try:
        image = PngImageFile(stream)
        check_cell_count(math.prod(image.size), file, "the image")
        if image.mode == "I;16":
            return np.asarray(image) / 65535
        if image.has_transparency_data and np.asarray(image.convert("RGBA"))[..., 3].min() < 255:
            hint = "save it without transparency, and mark unobserved pixels with `mask`"
            raise InputError(f"`{file}` has transparent pixels, with no grey level", Location(file), hint)
        return np.asarray(image.convert("L")) / 255
    except OSError, ValueError, SyntaxError, EOFError:
        raise InputError(f"`{file}` is not a PNG image, or is corrupt or truncated", Location(file)) from None


def _read_text(path: Path, file: Identifier, markers: MissingMarkers, spec: DataSpec) -> ArrayFile:
    content, sha256 = read_bytes(path, file)
    if content.startswith((*BINARY_MAGIC, b"\xff\xd8\xff", b"II*\0", b"MM\0*", b"GIF8")):
        message = (
            f"`{file.text}` has an unsupported format: an array must be a .npy file, a .png image or text"
        )
        raise InputError(message, Location(file.text))
    numbered_lines = enumerate(decode_text(content, file.text).splitlines(), 1)
    lines = {number: line for number, line in numbered_lines if line.strip()[:1] not in ("", "#")}
    if len(spec.plate) == 2:
        is_square = spec.plate[0].text == spec.plate[1].text
        if square := _parse_flattened_square(lines, file.text, markers, is_square):
            return ArrayFile(file.text, square[0], sha256, square[1])
    first_line = next(iter(lines.values()), "")
    separator = _detect_separator(first_line)
    shape = len(lines), len(first_line.split(separator))
    check_cell_count(math.prod(shape), file.text, "the array")
    values = np.empty(shape)
    for row, (line_number, line) in enumerate(lines.items()):
        cells, location = line.split(separator), Location(file.text, line_number, text=line)
        if len(cells) != shape[1]:
            message = f"the row has {len(cells):,} cells, but the first row has {shape[1]:,}"
            raise InputError(message, location)
        values[row] = _parse_cells(cells, location, markers)
    return ArrayFile(file.text, values, sha256, np.fromiter(lines, np.intp)[:, None])


def _parse_flattened_square(
    lines: Mapping[int, str], file: str, markers: MissingMarkers, is_square: bool
) -> tuple[Array, NDArray[np.intp]] | None:
    """Parse an array written as N, then N * N values, into values and line numbers; else return None.

    `is_square` is whether the spec lists one plate twice, which excludes a single row or column.
    """
    texts = list(lines.values())
    separator = _detect_separator("".join(texts[:2]))
    first_cells = texts[0].split(separator) if texts else []
    size = _parse_size(first_cells[0]) if first_cells else None
    if size is None or (len(first_cells) > 1 and len(texts) > 1):  # N must be alone, unless there is one line
        return None
    cell_counts = np.fromiter((len(text.split(separator)) for text in texts), np.intp)
    value_count, is_rectangular = int(cell_counts.sum()) - 1, (cell_counts == cell_counts[0]).all()
    if value_count != size**2:
        if value_count and len(first_cells) == 1 and (is_square or not is_rectangular):
            declaration = f"the size line declares a {size:,} x {size:,} array of {size**2:,} values"
            location = Location(file, next(iter(lines)), text=texts[0])
            raise InputError(f"{declaration}, but the file has {value_count:,} values", location)
        return None
    check_cell_count(size**2, file, "the array")
    try:
        cells = np.array((separator or " ").join(texts).split(separator), dtype=float)
    except ValueError:
        locations = (Location(file, number, text=text) for number, text in lines.items())
        cells = np.concatenate([_parse_cells(row.text.split(separator), row, markers) for row in locations])
    values = cells[1:].reshape(size, size)
    # On two different plates, a rectangular file is also a valid array as written.
    if is_rectangular and not is_square and not (size > 1 and np.allclose(values, values.T, atol=0)):
        return None
    return values, np.repeat(np.fromiter(lines, np.intp), cell_counts)[1:].reshape(size, size)


def _parse_size(cell: str) -> int | None:
    """Parse `cell` as a positive integer, which `numpy.savetxt` writes as a float; else return None."""
    with suppress(ValueError):
        if (size := float(cell)).is_integer() and size > 0:
            return int(size)
    return None


def _detect_separator(line: str) -> str | None:
    return next((separator for separator in ";," if separator in line), None)


def _parse_cells(cells: Sequence[str], location: Location, markers: MissingMarkers) -> list[float]:
    with suppress(ValueError):
        return list(map(float, cells))
    values = []
    for column, cell in enumerate(map(str.strip, cells), 1):
        try:
            values.append(math.nan if cell in MISSING_TEXTS or markers.is_missing(cell) else float(cell))
        except ValueError:
            message = f"cell {column:,} of the row is `{truncate_cell(cell)}`, not a number"
            hint = "an array has no header; list missing-value markers under `missing`"
            raise InputError(message, location, hint) from None
    return values
