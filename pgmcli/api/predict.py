"""Predicts the observed nodes of new rows from a results directory."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from pgmcli.api.quadrature import refine_until_accurate
from pgmcli.api.run import get_default_directory
from pgmcli.data import DataTable
from pgmcli.errors import InputError, Location, format_names, suggest_name
from pgmcli.expr.evaluate import evaluate
from pgmcli.expr.graph import find_inputs, get_shape, toposort
from pgmcli.expr.ops.external import ExternalCall
from pgmcli.failures import Failure
from pgmcli.failures.formatting import serialise_failures
from pgmcli.frontend.sources import read_new_rows
from pgmcli.infer.summary import COLUMNS, Summary
from pgmcli.model import ModelIR
from pgmcli.model.quadrature_error import Approximation
from pgmcli.predictive.prediction import Predictor
from pgmcli.results import ResultsDirectory
from pgmcli.results.csv_writer import CsvColumn, write_csv
from pgmcli.results.invocation import resolve_output_directory
from pgmcli.results.load import LoadedRun, load_run
from pgmcli.results.run_json import FORMAT_VERSION, get_versions
from pgmcli.results.tables import iter_marginal_blocks
from pgmcli.spec.records import Identifier, Overrides
from pgmcli.target.draws import NodeDraws

PREDICTIONS_FILE, MARGINALS_FILE = "predictions.csv", "marginals.csv"


def predict_rows(
    results: Path, data: Mapping[str, Path], out: Path | None, seed: int | None, allow_python: bool, jobs: int
) -> tuple[Path, dict[str, Any]]:
    """Write predictions for the tables in `data`. Return the output directory and its run.json."""
    run = load_run(results, allow_python)
    spec, notes = run.model.spec, list[str]()
    tables = {name: _read_new_table(run.model, name, path, notes) for name, path in data.items()}
    _reject_row_coupling_functions(run, tables)
    predictor = Predictor(run.model, run.draws, tables)
    default_directory = results / get_default_directory(Path("predict"), Overrides(data)).name
    out, invocation = resolve_output_directory(out, default_directory, "predict", None, Overrides(data))
    seed = spec.sampler.seed if seed is None else seed
    file_names = [PREDICTIONS_FILE, MARGINALS_FILE]
    with ResultsDirectory(out, file_names, "predict", data.values(), invocation) as directory:

        def run_prediction(model: ModelIR) -> tuple[list[str], list[Approximation]]:
            nonlocal predictor
            if model is not run.model:
                predictor = Predictor(model, run.rebind_draws(model).draws, tables)
            return _write_predictions(predictor, seed, directory.staging_path, jobs), predictor.failed_rules

        prediction_notes, failed_rules = refine_until_accurate(run.model, run_prediction)
        status = "failed" if failed_rules else run.run_json["status"]
        failures = [Failure("source_fit_failed", detail=message) for message in run.run_json["reasons"]]
        failures += sorted({rule.failure.detail: rule.failure for rule in failed_rules}.values(), key=str)
        new_hashes = {name: table.sha256 for name, table in tables.items()}
        run_json = {
            "format": FORMAT_VERSION,
            "title": run.run_json["title"],
            "status": status,
            **serialise_failures(failures),
            "notes": [*predictor.notes, *notes, *prediction_notes],
            "method": "predict",
            "seed": seed,
            "cells": predictor.element_count,
            "chains": predictor.shape[0],
            "draws": predictor.shape[1],
            "hashes": {**run.run_json["hashes"], "new": new_hashes},
            "versions": get_versions(),
        }
        return out, directory.commit(run_json, is_done=status != "failed")


def _write_predictions(predictor: Predictor, seed: int, directory: Path, jobs: int) -> list[str]:
    """Write the prediction and marginal CSV files to `directory`, and return notes about them."""
    categoricals, notes = list[NodeDraws](), list[str]()
    summaries = predictor.iter_summaries(np.random.default_rng(seed), jobs)
    write_csv(directory / PREDICTIONS_FILE, ["name", *COLUMNS], _iter_blocks(summaries, categoricals, notes))
    if categoricals:
        blocks = (block for variable in categoricals for block in iter_marginal_blocks([variable]))
        write_csv(directory / MARGINALS_FILE, ["name", "state", "probability"], blocks)
    return notes


def _read_new_table(model: ModelIR, name: str, path: Path, notes: list[str]) -> DataTable:
    spec = model.spec
    table_names = [entry.name for entry in spec.data.values() if not entry.plate]
    if name not in table_names:
        kind = "not a table of this fit"
        if name in spec.data:
            kind = "an array, and only a table can have new rows"
        hint = suggest_name(name, table_names) or f"the tables are {format_names(table_names) or 'none'}"
        raise InputError(f"`{name}` is {kind}", Location("--data"), hint)
    source = replace(spec.data[name], file=Identifier(str(path), Location("--data")), path=path, values=None)
    return read_new_rows(source, spec, notes, legacy_labels=model.scope.legacy_labels)


def _iter_blocks(
    summaries: Iterable[Summary], categoricals: list[NodeDraws], notes: list[str]
) -> Iterator[list[CsvColumn]]:
    """Yield CSV blocks, appending to `categoricals`, and to `notes` for undefined elements."""
    undefined_count, first_undefined = 0, ""
    for summary in summaries:
        variable = summary.variable
        nan_mask = np.asarray(np.isnan(variable.draws).any(axis=(0, 1)))
        if variable.states is not None:
            probabilities = np.where(nan_mask[:, None], np.nan, variable.state_probabilities)
            no_draws = np.empty((0, 0, variable.size))
            categoricals.append(replace(variable, draws=no_draws, probabilities=probabilities))
        if nan_mask.any():
            undefined_count += int(nan_mask.sum())
            first_undefined = first_undefined or summary.names[int(nan_mask.argmax())]
        yield [summary.names, *(getattr(summary, column) for column in COLUMNS)]
    if undefined_count:
        elements = f"{undefined_count:,} of the elements, first `{first_undefined}`"
        notes.append(f"the model defines no distribution for {elements}: their predictions are empty")


def _reject_row_coupling_functions(run: LoadedRun, tables: Collection[str]) -> None:
    """Reject a user function that reduces over rows, since its fitted reduction cannot be held fixed."""
    model = run.model
    arguments = [argument for node in model.random_nodes for argument in node.dist.get_arguments()]
    point = {variable: np.ones((1, *get_shape(variable.axes))) for variable in find_inputs(*arguments)}
    point |= {variable: run.draws[variable][0, :1] for variable in point if variable in run.draws}
    plates = list(filter(None, map(model.scope.plates.get, tables)))
    for node, plate in product(toposort(arguments), plates):
        op = node.op if isinstance(node.op, ExternalCall) and plate.axis in node.op.core_axes else None
        if op and op.is_coupled_along(node, evaluate(node.args, point), plate.axis):
            names = [n.name for n in model.random_nodes if node in set(toposort(n.dist.get_arguments()))]
            cause = f"a Python function in the distribution of {format_names(names)} couples the rows"
            message = f"{cause} of `{plate.name}`, so new rows cannot be predicted separately"
            raise InputError(message, hint="compute the mean or sum in the spec, as in `f(x - mean(x))`")
