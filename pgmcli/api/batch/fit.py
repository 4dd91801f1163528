"""Runs one fit of a batch in a worker process."""

import csv
import json
import math
import time
from collections.abc import Callable
from pathlib import Path

from pgmcli.api.batch.groups import GroupTable
from pgmcli.api.batch.records import STATISTICS, FitTask, TaskResult, make_failure_result
from pgmcli.api.batch.tasks import load_valid_spec
from pgmcli.api.run import run_model
from pgmcli.errors import Diagnostic, Diagnostics, ExitStatus, InputError, Location
from pgmcli.frontend.build import build_model
from pgmcli.frontend.sources import load_sources, make_table_plate
from pgmcli.infer.pipeline import build_inference_plan
from pgmcli.model import ModelIR
from pgmcli.results.directory import RUN_JSON, read_run_json
from pgmcli.results.identity import is_up_to_date
from pgmcli.spec.records import Spec


def run_task(task: FitTask, relocate_spec: Callable[[Spec], Spec] = lambda spec: spec) -> TaskResult:
    """Run the fit of `task`. `relocate_spec` maps the spec's file paths to those on this machine."""
    try:
        start_time = time.perf_counter()
        model = _build_task_model(task, relocate_spec(_load_task_spec(task)))
        if _is_up_to_date(task, model):
            return _read_result(task.output_directory, is_skipped=True)
        directory = task.output_directory
        output = run_model(model, start_time, directory, task.plot_format, task.jobs, resume=task.resume)
        return _read_result(directory, output.status, output.failures)
    except Exception as error:
        return make_failure_result(error)


def resolve_without_sampling(task: FitTask) -> TaskResult | None:
    """Return the result of `task` if it is up to date or cannot start, and otherwise None."""
    try:
        is_current = _is_up_to_date(task, _build_task_model(task, _load_task_spec(task)))
        return _read_result(task.output_directory, is_skipped=True) if is_current else None
    except Exception as error:
        return make_failure_result(error)


def find_shared_diagnostics(task: FitTask) -> list[Diagnostic] | None:
    """Return the diagnostics not specific to `task`, or None if its specific errors may mask them."""
    diagnostics = Diagnostics()
    try:
        spec = _load_task_spec(task)
    except InputError:
        return None
    with diagnostics.catch_errors():
        build_inference_plan(_build_task_model(task, spec), task.jobs)
    file = spec.data[task.table_name].file

    def is_specific(location: Location | None) -> bool:
        return bool(file and location and (location.file == file.text or location == file.location))

    shared_errors = [entry for entry in diagnostics.to_error().diagnostics if not is_specific(entry.location)]
    return shared_errors or (None if diagnostics.entries else [])


def _load_task_spec(task: FitTask) -> Spec:
    if task.diagnostics:
        raise InputError.from_diagnostics(*task.diagnostics)
    return load_valid_spec(task.spec, task.overrides)


def _build_task_model(task: FitTask, spec: Spec) -> ModelIR:
    diagnostics, source = Diagnostics(), spec.data[task.table_name]
    tables = None
    if task.group:
        tables = {task.table_name: make_table_plate(GroupTable(source, task.group), source, spec)}
    return build_model(spec, load_sources(spec, diagnostics, tables), diagnostics)


def _is_up_to_date(task: FitTask, model: ModelIR) -> bool:
    headline = (read_run_json(task.output_directory) or {}).get("headline")
    figure_name = f"corner.{task.plot_format}" if headline else "report.html"
    return is_up_to_date(task.output_directory, model, [figure_name] if task.plot_format else [])


def _read_result(
    directory: Path,
    exit_status: ExitStatus = ExitStatus.TRUSTED,
    failures: tuple[str, ...] = (),
    is_skipped: bool = False,
) -> TaskResult:
    """Read the result from `directory`, so that a skipped fit reports the same values as when it ran."""
    run_json = json.loads((directory / RUN_JSON).read_bytes())
    estimates: dict[str, tuple[float, ...]] = dict.fromkeys(run_json["headline"], ())
    with (directory / "summary.csv").open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            if row["name"] in estimates:
                estimates[row["name"]] = tuple(float(row[column] or math.nan) for column in STATISTICS)
    status = "failed" if exit_status else run_json["status"]
    estimates = {name: statistics for name, statistics in estimates.items() if statistics}
    return TaskResult(status, exit_status, failures, estimates, is_skipped)
