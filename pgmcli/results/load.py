"""Loads the model and draws from a results directory, without the original input files."""

import hashlib
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from pgmcli.errors import Diagnostics, InputError, Location
from pgmcli.expr.evaluate import evaluate_fixed
from pgmcli.expr.graph import Array, Expr, align_axes, get_shape
from pgmcli.frontend.build import build_model
from pgmcli.frontend.sources import load_sources
from pgmcli.frontend.user_functions import compute_code_digest
from pgmcli.model import ModelIR, Node
from pgmcli.model.plates import get_plate_axes, parse_numeric_labels
from pgmcli.results.directory import RUN_JSON, SPEC_YAML, read_run_json, recover_commit
from pgmcli.results.inputs import read_stored_inputs
from pgmcli.results.run_json import FORMAT_VERSION
from pgmcli.spec import load_spec
from pgmcli.spec.records import Overrides, Spec

RERUN_HINT = "regenerate the results with `pgm run`"


@dataclass(frozen=True)
class LoadedRun:
    model: ModelIR
    run_json: dict[str, Any]
    draws: dict[Expr, Array]  # joint `[chain, draw, *axes]` draws of each saved latent variable

    def rebind_draws(self, model: ModelIR) -> LoadedRun:
        """Return the same draws keyed by the variables and axes of `model`, a refined model."""
        draws = {}
        for old_node in self.model.latent_nodes:
            new_node = model.nodes[old_node.name]
            if old_node.variable in self.draws and new_node.variable is not None:
                array = self.draws[old_node.variable]
                pooled_draws = array.reshape(-1, *array.shape[2:])
                plate_ordered = align_axes(pooled_draws, old_node.axes, get_plate_axes(old_node.plates))
                aligned_draws = align_axes(plate_ordered, get_plate_axes(new_node.plates), new_node.axes)
                draws[new_node.variable] = aligned_draws.reshape(*array.shape[:2], *get_shape(new_node.axes))
        return LoadedRun(model, self.run_json, draws)


def _make_rerun_error(message: str, path: Path) -> InputError:
    return InputError(message, Location(str(path)), RERUN_HINT)


def load_run(directory: Path, allow_python: bool) -> LoadedRun:
    run_json = _read_sampling_run_json(directory)
    spec_path, netcdf_path = directory / SPEC_YAML, directory / "posterior.nc"
    for required_path in (spec_path, netcdf_path):
        if not required_path.is_file():
            raise _make_rerun_error(f"`{directory}` has no {required_path.name}", directory)
    if hashlib.sha256(spec_path.read_bytes()).hexdigest() != run_json["hashes"]["spec"]:
        raise _make_rerun_error(f"{SPEC_YAML} has changed since the posterior was sampled", spec_path)
    diagnostics = Diagnostics()
    spec = load_spec(spec_path, Overrides(allow_python=allow_python), diagnostics)
    diagnostics.raise_errors()
    if not h5py.is_hdf5(netcdf_path):
        raise _make_rerun_error("posterior.nc is not a NetCDF-4 file", netcdf_path)
    with netcdf_path.open("rb") as stream, h5py.File(stream, "r") as file:
        legacy_labels = "label_rules" not in run_json
        is_same_spec = file.attrs.get("spec") == spec.text
        inputs = read_stored_inputs(file, spec, str(netcdf_path), legacy_labels) if is_same_spec else None
        if inputs is None or inputs.keys() != spec.data.keys():
            raise _make_rerun_error(f"posterior.nc is not from the same run as {SPEC_YAML}", netcdf_path)
        spec = _locate_functions(spec, json.loads(file.attrs.get("functions", "{}")), directory)
        scope = load_sources(spec, diagnostics, inputs, legacy_labels=legacy_labels)
        model = build_model(spec, scope, diagnostics)
        return LoadedRun(model, run_json, _read_draws(file.get("posterior", {}), model))


def _read_sampling_run_json(directory: Path) -> dict[str, Any]:
    location, hint = Location(str(directory)), "specify a directory that `pgm run` wrote"
    if not directory.is_dir():
        message = f"`{directory}` " + ("is not a directory" if directory.exists() else "does not exist")
        raise InputError(message, location, hint)
    recover_commit(directory)
    if (run_json := read_run_json(directory)) is None:
        message = f"`{directory}` is not a results directory: no {RUN_JSON} written by pgm was found"
        raise InputError(message, location, hint)
    if isinstance(stored := run_json.get("format"), int) and stored > FORMAT_VERSION:
        message = f"{RUN_JSON} has format {stored}, but this version of pgm reads format {FORMAT_VERSION}"
        raise InputError(message, location, "upgrade pgm")
    if run_json.get("method") == "fit":
        message = f"`{directory}` is the output of `pgm fit`, which finds a mode and stores no draws"
        raise InputError(message, location, hint)
    if "headline" not in run_json:
        raise InputError(f"`{directory}` contains no posterior", location, hint)
    return run_json


def _locate_functions(spec: Spec, function_records: Mapping[str, Mapping[str, str]], directory: Path) -> Spec:
    """Find each function's unchanged source file at its recorded path or in `directory`."""
    functions = {}
    for name, function in spec.functions.items():
        origin = Path(function_records[name]["path"])
        paths = (path for path in (origin, directory / origin.name) if path.is_file())
        path = next((p for p in paths if compute_code_digest(p) == function_records[name]["sha256"]), None)
        if path is None:
            cause = "that file or an imported module has changed or is missing"
            message = f"`{name}` was run from {origin}, but {cause}"
            hint = f"copy the original version to {directory}, or {RERUN_HINT}"
            raise InputError(message, function.location, hint)
        functions[name] = replace(function, path=path)
    return replace(spec, functions=functions)


def _read_draws(group: Mapping[str, h5py.Dataset], model: ModelIR) -> dict[Expr, Array]:
    datasets = {dataset.attrs["node"]: dataset for dataset in group.values() if "node" in dataset.attrs}
    draws = {}
    for node in model.latent_nodes:
        assert node.variable is not None
        if node.name in datasets and (values := _read_node(node, datasets[node.name], group)) is not None:
            draws[node.variable] = values
    return draws


def _read_node(node: Node, dataset: h5py.Dataset, group: Mapping[str, h5py.Dataset]) -> Array | None:
    """Return the draws of `node`, with 0 in observed elements, or None if a latent one was not saved."""
    chain_count, draw_count = dataset.shape[:2]
    values = np.asarray(dataset[()], float).reshape(chain_count * draw_count, -1)
    if dataset.attrs.get("coding") == "labels":
        numbers = parse_numeric_labels(node.state_labels or ())
        assert numbers is not None
        order = np.argsort(numbers)
        values = order[np.searchsorted(numbers, values, sorter=order)].astype(float)
    elif node.dist.is_circular:
        values -= math.tau * np.round(values / math.tau)
    axes = get_plate_axes(node.plates)
    if "coordinates" in dataset.attrs:
        indices = group[dataset.attrs["coordinates"]][()]
        latent_mask = evaluate_fixed(node.observation.latent_mask, axes) if node.observation else None
        latent_count = node.size if latent_mask is None else np.count_nonzero(latent_mask)
        if len(indices) < latent_count:
            return None
        values, saved_values = np.zeros((len(values), node.size)), values
        values[:, indices] = saved_values
    aligned_values = align_axes(values.reshape(-1, *get_shape(axes)), axes, node.axes)
    return np.ascontiguousarray(aligned_values).reshape(chain_count, draw_count, *get_shape(node.axes))
