"""Simulates a data set from a spec, and writes it with the true parameter values."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from pgmcli import limits
from pgmcli.api.logp import is_formula
from pgmcli.errors import InputError, Location, format_names
from pgmcli.expr.evaluate import evaluate_fixed
from pgmcli.expr.graph import Array, Expr, toposort
from pgmcli.expr.ops.arithmetic import where
from pgmcli.frontend import load_model
from pgmcli.frontend.sources import resolve_column_token
from pgmcli.labels import IntegerLabels
from pgmcli.model import ModelIR
from pgmcli.model.nodes import NodeObservation
from pgmcli.model.plates import Plate, check_plate_limits, get_plate_axes, make_plate
from pgmcli.model.values import Source
from pgmcli.predictive.generative import build_process, find_censoring_thresholds
from pgmcli.predictive.observed_inverse import Equation, SourceValues, solve_equations
from pgmcli.predictive.simulation import GIBBS_SWEEPS, Simulation, simulate_process
from pgmcli.report.figures import simulation as figures
from pgmcli.results import ResultsDirectory
from pgmcli.results.data_files import choose_data_file_names, get_base_name, get_mask_file_names, write_data
from pgmcli.results.invocation import resolve_output_directory
from pgmcli.results.run_json import FORMAT_VERSION
from pgmcli.spec.overrides import LEVELS_FILE
from pgmcli.spec.records import Overrides, list_data_files

TRUTH_FILE, FIGURE_FILE = "truth.json", "prior_predictive.png"
SIMULATION_STREAM = 0x73696D75  # makes these draws independent of a fit with the same seed
MAX_REPLICATES, MAX_REPLICATE_ELEMENTS = 20, 4_000_000  # additional data sets in the figure


@dataclass(frozen=True)
class SimulationOutput:
    output_directory: Path
    run_json: dict[str, Any]
    renamed_files: Mapping[str, Path]  # the files that `--data-dir` alone would not find


def simulate_data(
    spec: Path, overrides: Overrides, out: Path | None, sizes: Mapping[str, int], plots: bool = True
) -> SimulationOutput:
    """Simulate a data set from `spec` into `out`. `sizes` maps table names to new row counts."""
    model = load_model(spec, overrides)
    process, file_names = build_process(model), choose_data_file_names(model)
    rng = np.random.default_rng([model.spec.sampler.seed, SIMULATION_STREAM])
    row_indices = {name: _resample_rows(model, name, size, rng) for name, size in sizes.items()}
    default_directory = Path("results", f"{spec.stem}-simulated")
    options = {"size": sizes, "seed": overrides.sampler.get("seed")}  # each seed gives different data
    out, invocation = resolve_output_directory(out, default_directory, "simulate", spec, overrides, options)
    outputs = [*file_names.values(), *get_mask_file_names(model), TRUTH_FILE, LEVELS_FILE]
    outputs += [FIGURE_FILE] * plots
    with ResultsDirectory(out, outputs, "simulate", list_data_files(model.spec), invocation) as directory:
        paths = {name: directory.staging_path / file for name, file in file_names.items()}
        staged_overrides = replace(overrides, data=paths, data_dir=directory.staging_path)
        if levels := _find_outcome_levels(model):
            _write_json(levels, directory.staging_path / LEVELS_FILE)
        if row_indices:
            write_data(model, paths, {}, row_indices)
            process = build_process(load_model(spec, staged_overrides))
        simulation = simulate_process(process, rng)
        write_data(simulation.process.model, paths, _compute_data_changes(simulation), {})
        _check_round_trip(simulation, load_model(spec, staged_overrides))
        _write_json(_collect_true_values(simulation, overrides.nodes), directory.staging_path / TRUTH_FILE)
        if plots and (panels := _build_predictive_panels(simulation, model, rng)):
            figures.draw_prior_predictive(panels, directory.staging_path / FIGURE_FILE)
        nodes = simulation.approximate_nodes
        note = f"{format_names(nodes)}: too large to draw exactly, so drawn by {GIBBS_SWEEPS:,} Gibbs sweeps"
        record = {"format": FORMAT_VERSION, "seed": model.spec.sampler.seed, "notes": [note] if nodes else []}
        run_json = directory.commit(record, is_done=True)
    renamed_files = {
        name: out / file_names[name]
        for name, source in model.spec.data.items()
        if name in overrides.data or not source.file or get_base_name(source.file) != file_names[name]
    }
    return SimulationOutput(out, run_json, renamed_files)


def _write_json(content: Mapping[str, Any], path: Path) -> None:
    path.write_text(json.dumps(content, ensure_ascii=False, allow_nan=False) + "\n", encoding="utf-8")


def _find_outcome_levels(model: ModelIR) -> dict[str, list[str]]:
    """Return the labels of each plate derived from an observed column, since a draw may omit some."""
    scope, levels = model.scope, {}
    values = [node.observation.values for node in model.random_nodes if node.observation]
    columns = scope.find_columns(*values)
    for name, plate in model.spec.plates.items():
        is_simulated = plate.labels and Path(plate.labels[0].location.file).name == LEVELS_FILE
        if is_simulated or any(resolve_column_token(token, scope) in columns for token in plate.levels or ()):
            levels[name] = list(scope.get_plate(name, plate.location).labels)
    return levels


def _resample_rows(model: ModelIR, name: str, size: int, rng: np.random.Generator) -> np.ndarray:
    """Return `size` sorted row indices of table `name`. No row repeats until all have been used."""
    plate, location = model.scope.tables.get(name), Location("--size")
    if not plate or not plate.table:
        hint = f"the tables are {format_names(model.scope.tables)}" if model.scope.tables else ""
        raise InputError(f"`{name}` is not a table; `--size` resamples table rows", location, hint)
    if size * len(plate.table.headers) > limits.MAX_ELEMENTS:
        message = f"{size:,} rows of `{name}` would exceed the limit of {limits.MAX_ELEMENTS:,} elements"
        raise InputError(message, location)
    _check_value_sizes(model, plate, size)
    copy_count, remainder = divmod(size, plate.size)
    return np.repeat(np.arange(plate.size), copy_count + (rng.permutation(plate.size) < remainder))


def _check_value_sizes(model: ModelIR, row_plate: Plate, size: int) -> None:
    """Reject values that are too large with `size` rows, before those rows can exhaust memory."""
    plates = {plate.axis: plate for plate in model.scope.plates.values() if plate}
    resized_plate = make_plate(row_plate.name, IntegerLabels(range(1, size + 1)), from_data=True)
    plates[row_plate.axis] = resized_plate
    for node in model.declared_nodes:
        roots = node.dist.get_arguments() if node.distribution else [node.expr] if is_formula(node) else []
        description, location = f"a value of `{node.name}`", Location("--size")
        for axes in dict.fromkeys([get_plate_axes(node.plates), *(expr.axes for expr in toposort(roots))]):
            if row_plate.column_plate.axis in axes:
                check_plate_limits((resized_plate, resized_plate.column_plate), description, location)
            elif row_plate.axis in axes and plates.keys() >= set(axes):
                check_plate_limits(tuple(plates[axis] for axis in axes), description, location)


def _compute_data_changes(simulation: Simulation) -> dict[Source, SourceValues]:
    """Return the new values of the observed columns and arrays."""
    process, model = simulation.process, simulation.process.model
    nodes = process.nodes.values()
    input_exprs = [argument for node in nodes if node.distribution for argument in node.dist.get_arguments()]
    input_exprs += [node.expr for node in nodes if node.kind == "selection"]
    input_exprs += [term.log_weight for field in process.fields for term in field.terms]
    input_sources = model.scope.find_sources(*input_exprs)
    equations = []
    for node in process.observed_nodes:
        spec, record = model.spec.nodes[node.name], simulation.make_observation(node)
        assert spec.observed
        equations.append(Equation(node.name, spec.observed, record.values, node.plates, node.state_labels))
        flags = (spec.is_upper_limit, record.upper_limit_mask), (spec.is_lower_limit, record.lower_limit_mask)
        for (syntax, values), threshold in zip(flags, find_censoring_thresholds(model, node), strict=True):
            if syntax and threshold is None:  # otherwise the flag follows from the observed value
                equations.append(Equation(node.name, syntax, values.astype(float), node.plates))
    return solve_equations(model, equations, input_sources)


def _check_round_trip(simulation: Simulation, reloaded_model: ModelIR) -> None:
    """Check that `reloaded_model` observes the simulated values after `where`, `missing` and formulas."""
    for node in simulation.process.observed_nodes:
        record, reloaded_node = simulation.make_observation(node), reloaded_model.nodes[node.name]
        assert reloaded_node.observation
        observation = reloaded_node.observation
        comparisons = (
            (record.values, _mask_missing_values(observation)),
            (record.upper_limit_mask, observation.upper_limit_mask),
            (record.lower_limit_mask, observation.lower_limit_mask),
            (evaluate_fixed(node.unmodelled_mask, get_plate_axes(node.plates)), observation.unmodelled_mask),
        )
        for expected, expr in comparisons:
            actual = evaluate_fixed(expr, get_plate_axes(reloaded_node.plates))
            is_same_shape = actual.shape == expected.shape
            if not (is_same_shape and np.allclose(actual, expected, 1e-8, 1e-10, equal_nan=True)):
                message = f"the simulated values of `{node.name}` would change when the files are read back"
                hint = "check the table's `where` and `missing`, and the node's `observed` and `when`"
                raise InputError(message, node.location, hint)


def _mask_missing_values(observation: NodeObservation) -> Expr:
    """Return the values with NaN where missing, since a comparison evaluates to 0 for a missing cell."""
    return where(observation.missing_mask, np.nan, observation.values)


def _collect_true_values(simulation: Simulation, overridden_names: Collection[str]) -> dict[str, Any]:
    """Return the values of the latent nodes and `overridden_names`, in the format of `pgm logp --at`."""
    true_values = {}
    for node in simulation.process.model.declared_nodes:
        if node.variable is not None or (node.name in overridden_names and is_formula(node)):
            values = simulation.evaluate_node(node.name)
            finite_mask = np.isfinite(values)
            if node.state_labels:
                states = np.where(finite_mask, values, 0).astype(np.intp)
                values = np.array(node.state_labels, dtype=object)[states]
            true_values[node.name] = np.where(finite_mask, values, np.array(None)).tolist()
    return true_values


def _build_predictive_panels(
    simulation: Simulation, original_model: ModelIR, rng: np.random.Generator
) -> Sequence[figures.PredictiveQuantiles]:
    process = simulation.process
    nodes = process.observed_nodes[: figures.MAX_PANELS]

    def compute_quantiles(dataset: Simulation) -> list[Array]:
        return [figures.compute_quantiles(dataset.make_observation(node).values) for node in nodes]

    replicates = []
    if nodes and not simulation.approximate_nodes:
        element_count = sum(node.size for node in process.nodes.values() if node.distribution)
        for _ in range(min(MAX_REPLICATES, MAX_REPLICATE_ELEMENTS // element_count)):
            try:
                replicate = simulate_process(process, rng)
            except InputError:  # the prior drew invalid parameters; plot the replicates drawn so far
                break
            replicates.append(compute_quantiles(replicate))
    panels = []
    for node, simulated, *replicated in zip(nodes, compute_quantiles(simulation), *replicates, strict=True):
        observation = original_model.nodes[node.name].observation
        assert observation
        observed = figures.compute_quantiles(evaluate_fixed(_mask_missing_values(observation)))
        panels.append(figures.PredictiveQuantiles(node, observed, simulated, replicated))
    return panels
