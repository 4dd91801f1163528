"""Writes posterior.nc in ArviZ's NetCDF-4 layout: HDF5 with a dimension scale on every axis.

This is stored format 1, as described in docs/results.md. Fields may be added, but not changed.

A failed write, as on a full disk, must raise its `OSError`, but HDF5 continues to write while it closes the
file. With the native driver that can crash the process. With a Python file object, h5py makes those calls
with the exception still set, which raises `SystemError`. So `create_hdf5_file` defers the error.
"""

import io
import json
import re
from collections.abc import Buffer, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from pgmcli import __version__
from pgmcli.infer.summary import parse_numeric_states
from pgmcli.labels import format_element_names
from pgmcli.results import record as records
from pgmcli.results.record import RunRecord, convert_to_numeric_array, encode_stored_values
from pgmcli.results.run_json import FORMAT_VERSION, get_chain_shape
from pgmcli.target.draws import NodeDraws, SampleStats, compute_thinning_indices, thin_sample_stats

INTEGER_PATTERN = re.compile(r"0|-?[1-9][0-9]{0,17}")  # canonical form only, so that labels round-trip
MAX_NAME_LENGTH = 60  # characters, so that any name fits NetCDF's 256 bytes
RESERVED_NAMES = ("chain", "draw", "sample", "summary", "ci_bound")  # dimensions that ArviZ uses

type Dimensions = list[h5py.Dataset]
type Attributes = Mapping[str, str | None]


def write_netcdf(record: RunRecord, path: Path) -> None:
    posterior = record.posterior
    variables = (*posterior.primary, *posterior.secondary)
    sampled_variables = [variable for variable in variables if not variable.moments_only]
    total_draws = get_chain_shape(record)[1]
    saved_draws = min((v.draws.shape[1] for v in (*sampled_variables, *posterior.log_likelihood)), default=0)
    variables_by_group = {
        "posterior": _merge_by_node(_thin_variable(v, saved_draws, total_draws) for v in sampled_variables),
        "posterior_large": _merge_by_node(variable for variable in variables if variable.moments_only),
        "log_likelihood": [_thin_variable(v, saved_draws, total_draws) for v in posterior.log_likelihood],
    }
    names = _NetcdfNames(node.name for nodes in (variables, record.observations) for node in nodes)

    with create_hdf5_file(path) as file:
        attributes = {"title": record.title, "spec": record.identity.spec, "status": posterior.status}
        _set_attributes(file, attributes)
        file.attrs["pgm_format"] = FORMAT_VERSION
        if record.functions:
            _set_attributes(file, {"functions": json.dumps(record.functions)})
        for name, group_variables in variables_by_group.items():
            if group_variables:
                group = _NetcdfGroup(file, name, names)
                for variable in group_variables:
                    group.add_draws(variable, total_draws)
        if posterior.sample_stats and saved_draws:
            group = _NetcdfGroup(file, "sample_stats", names)
            group.add_sample_stats(posterior.sample_stats, saved_draws, total_draws)
        if record.observations:
            group = _NetcdfGroup(file, "observed_data", names)
            for observation in record.observations:
                group.add_observation(observation)
        if record.tables or record.arrays:
            group = _NetcdfGroup(file, "constant_data", names)
            for table in record.tables:
                group.add_table(table)
            for array in record.arrays:
                group.add_array(array)


def _thin_variable(variable: NodeDraws, saved_draws: int, total_draws: int) -> NodeDraws:
    count = variable.draws.shape[1]
    if count == saved_draws:
        return variable
    if count != total_draws:
        raise ValueError(f"`{variable.name}` has {count} draws per chain, not {saved_draws} or {total_draws}")
    return replace(variable, draws=variable.draws[:, compute_thinning_indices(saved_draws, total_draws)])


def _merge_by_node(variables: Iterable[NodeDraws]) -> list[NodeDraws]:
    """Merge `variables` into one per node, since only some elements of a node may be primary."""
    nodes: dict[str, NodeDraws] = {}
    for variable in variables:
        stored_node = nodes.get(variable.name)
        if stored_node is None or variable.flat_indices is None:
            nodes[variable.name] = variable
        elif stored_node.flat_indices is not None:
            # The later variable takes precedence, since it was drawn jointly with the other nodes.
            all_indices = np.concatenate([variable.flat_indices, stored_node.flat_indices])
            indices, source_indices = np.unique(all_indices, return_index=True)
            draws = np.concatenate([variable.draws, stored_node.draws], axis=2)[..., source_indices]
            flat_indices = indices if len(indices) < variable.full_size else None
            nodes[variable.name] = replace(stored_node, draws=draws, flat_indices=flat_indices)
    return list(nodes.values())


class _NetcdfNames:
    """Allocates a unique, valid NetCDF name to each object in the file. Nodes have priority."""

    def __init__(self, nodes: Iterable[str]) -> None:
        self._name_by_key: dict[Hashable, str] = {}
        self._used_names = set(RESERVED_NAMES)
        for node in sorted(nodes, key=lambda node: node in self._used_names):
            self.get_node_name(node)
        self._used_names.add("label")  # `arviz.summary` accepts it as a variable, but not as a dimension

    def get_node_name(self, node: str) -> str:
        return self.get_name(("node", node), node)

    def get_name(self, key: Hashable, preferred_name: str) -> str:
        if key not in self._name_by_key:
            name = stem = re.sub(r"[^\w.]|^\.", "_", preferred_name)[:MAX_NAME_LENGTH] or "_"
            suffix = 1
            while name in self._used_names:
                suffix += 1
                name = f"{stem}_{suffix}"
            self._name_by_key[key] = name
            self._used_names.add(name)
        return self._name_by_key[key]


class _NetcdfGroup:
    def __init__(self, file: h5py.File, name: str, names: _NetcdfNames) -> None:
        self._group = file.create_group(name, track_order=True)
        _set_attributes(self._group, {"inference_library": "pgm", "inference_library_version": __version__})
        self._names = names
        self._dimensions: dict[str, h5py.Dataset] = {}
        self._first_draw_count: int | None = None

    def add_draws(self, variable: NodeDraws, total_draws: int) -> None:
        chain_count, draw_count, _ = variable.draws.shape
        if self._first_draw_count is None:
            self._first_draw_count = draw_count
        is_first = draw_count == self._first_draw_count
        draw_dimension = "draw" if is_first else self._names.get_name(("draw", draw_count), "draw")
        axes = self._add_draw_axes(chain_count, draw_dimension, draw_count, total_draws)
        attributes = {
            "node": variable.name,
            "plates": json.dumps(variable.plates),
            "kind": "random" if variable.is_latent else "deterministic",
            "label": variable.label,
            "unit": variable.unit,
            "circular": "true" if variable.is_circular else None,
        }
        if variable.states is not None:
            attributes["states"] = json.dumps(list(variable.states))
            attributes["coding"] = "positions" if parse_numeric_states(variable) is None else "labels"
        if variable.flat_indices is None or not variable.plates:
            axes += self._add_plate_axes(variable.plates, variable.labels)
        else:
            axis, attributes["coordinates"] = self._add_element_axis(variable, variable.flat_indices)
            axes.append(axis)
        name = self._names.get_node_name(variable.name)
        self._add_dataset(name, axes, encode_stored_values(variable), attributes)

    def add_sample_stats(self, sample_stats: SampleStats, saved_draws: int, total_draws: int) -> None:
        chain_count, draw_count = sample_stats["lp"].shape
        axes = self._add_draw_axes(chain_count, "draw", saved_draws, total_draws)
        draw_indices = compute_thinning_indices(saved_draws, draw_count)
        for name, values in thin_sample_stats(sample_stats, draw_indices).items():
            if values.dtype == bool:  # NetCDF has no booleans; xarray decodes this attribute
                self._add_dataset(name, axes, values.astype(np.int8), {"dtype": "bool"})
            else:
                self._add_dataset(name, axes, values, {})

    def add_observation(self, observation: records.ObservationRecord) -> None:
        axes = self._add_plate_axes(observation.plates, observation.labels)
        attributes = {"node": observation.name, "plates": json.dumps(observation.plates)}
        self._add_dataset(self._names.get_node_name(observation.name), axes, observation.values, attributes)

    def add_table(self, table: records.TableRecord) -> None:
        (row_dimension,) = self._add_plate_axes([table.name], [table.labels])
        attributes = {"table": table.name, "sha256": table.sha256, "headers": json.dumps(table.headers)}
        _set_attributes(row_dimension, attributes)
        for column, cells in table.columns.items():
            name = self._names.get_name(("column", table.name, column), f"{table.name}.{column}")
            numbers = convert_to_numeric_array(cells)
            content = _encode_strings(cells) if numbers is None else numbers
            self._add_dataset(name, [row_dimension], content, {"table": table.name, "column": column})
        for column, texts in table.source_texts.items():
            name = self._names.get_name(("spelling", table.name, column), f"{table.name}.{column}_text")
            attributes = {"table": table.name, "spelling_of": column}
            self._add_dataset(name, [row_dimension], _encode_strings(texts), attributes)

    def add_array(self, array: records.ArrayRecord) -> None:
        attributes = {"array": array.name, "plates": json.dumps(array.plates), "sha256": array.sha256}
        name = self._names.get_name(("array", array.name), array.name)
        axes = self._add_plate_axes(array.plates, array.labels)
        self._add_dataset(name, axes, array.values, attributes)

    def _add_draw_axes(self, chain_count: int, name: str, saved_draws: int, total_draws: int) -> Dimensions:
        chains = self._require_axis("chain", np.arange(chain_count))
        return [chains, self._require_axis(name, compute_thinning_indices(saved_draws, total_draws))]

    def _add_plate_axes(self, plates: Sequence[str], labels: Sequence[Sequence[str]]) -> Dimensions:
        axes = []
        for index, plate in enumerate(plates):
            name = self._names.get_name(("plate", plate, plates[:index].count(plate)), plate)
            if name not in self._dimensions:
                _set_attributes(self._require_axis(name, _encode_labels(labels[index])), {"plate": plate})
            axes.append(self._dimensions[name])
        return axes

    def _add_element_axis(self, variable: NodeDraws, indices: NDArray[np.intp]) -> tuple[h5py.Dataset, str]:
        """Add a dimension for the flat `indices` of `variable`; return it and the index dataset's name."""
        name = self._names.get_name(("cell", variable.name), f"{variable.name}_cell")
        index_name = self._names.get_name(("position", variable.name), f"{variable.name}_position")
        labels = [element[1:-1] for element in format_element_names("", variable.labels, indices)]
        axis = self._require_axis(name, _encode_labels(labels))
        self._add_dataset(index_name, [axis], indices.astype(np.int64), {})
        return axis, index_name

    def _require_axis(self, name: str, coordinates: NDArray[Any]) -> h5py.Dataset:
        if name not in self._dimensions:
            self._dimensions[name] = self._group.create_dataset(name, data=coordinates)
            self._dimensions[name].make_scale(name)
        return self._dimensions[name]

    def _add_dataset(self, name: str, axes: Dimensions, data: NDArray[Any], attributes: Attributes) -> None:
        dataset = self._group.create_dataset(name, data=np.reshape(data, [len(axis) for axis in axes]))
        for dimension, axis in zip(dataset.dims, axes, strict=True):
            dimension.attach_scale(axis)
        _set_attributes(dataset, attributes)


def _set_attributes(hdf5_object: h5py.HLObject, attributes: Attributes) -> None:
    for key, text in attributes.items():
        if text is not None:
            hdf5_object.attrs[key] = _replace_nul(text)


def _encode_labels(labels: Sequence[str]) -> NDArray[Any]:
    if (numbers := convert_to_numeric_array(labels)) is not None:
        return numbers
    if all(map(INTEGER_PATTERN.fullmatch, labels)):
        return np.fromiter(map(int, labels), np.int64, len(labels))
    return _encode_strings(labels)


def _encode_strings(texts: Iterable[Any]) -> NDArray[Any]:
    strings = list(texts)
    has_nul = "\0" in "".join(strings)
    return np.array(list(map(_replace_nul, strings)) if has_nul else strings, h5py.string_dtype())


def _replace_nul(text: str) -> str:
    return text.replace("\0", "\N{REPLACEMENT CHARACTER}")  # HDF5 strings are NUL-terminated


class _DeferredErrorFile(io.FileIO):
    """A file that stores a write error in `error` instead of raising it."""

    error: OSError | None = None

    def write(self, buffer: Buffer, /) -> int:
        try:
            return super().write(buffer)
        except OSError as error:
            self.error = self.error or error
            byte_count = memoryview(buffer).nbytes
            self.seek(byte_count, io.SEEK_CUR)
            return byte_count

    def truncate(self, size: int | None = None, /) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.error = self.error or error
            return size or 0


class _ZeroPaddedStream(io.BufferedRandom):
    """A stream that zero-fills reads past the end of the file, as HDF5 expects and h5py does not do."""

    def readinto(self, buffer: Buffer, /) -> int:
        view = memoryview(buffer).cast("B")
        byte_count = super().readinto(view)
        view[byte_count:] = bytes(len(view) - byte_count)
        return len(view)


@contextmanager
def create_hdf5_file(path: Path) -> Iterator[h5py.File]:
    """Create `path` through a Python file object, which also avoids a file lock that NFS may reject."""
    raw_file = _DeferredErrorFile(path, "w+")
    try:
        with _ZeroPaddedStream(raw_file) as stream, h5py.File(stream, "w", track_order=True) as file:
            yield file
    finally:
        if raw_file.error:  # also replaces any error from reading back bytes that were not written
            raise raw_file.error
