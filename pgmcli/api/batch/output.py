"""Writes the summary table, figure and run.json of a batch, and updates the directories of its fits."""

import json
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pgmcli.api.batch.records import STATISTICS, FitTask, TaskResult
from pgmcli.api.batch.tasks import load_valid_spec
from pgmcli.errors import InputError
from pgmcli.failures import Failure
from pgmcli.failures.formatting import serialise_failures
from pgmcli.report.figures.batch_estimates import draw_estimates
from pgmcli.results.csv_writer import CsvColumn, write_csv
from pgmcli.results.directory import DONE_FILE, RUN_JSON, ResultsDirectory, read_run_json
from pgmcli.results.resume import CHECKPOINT_DIRECTORY
from pgmcli.results.run_json import FORMAT_VERSION
from pgmcli.spec.records import list_data_files

MISSING_STATISTICS = (np.nan,) * len(STATISTICS)


def write_overview(results: Mapping[str, TaskResult], path: Path) -> None:
    estimates = _stack_estimates(results)
    statistic_names = [f"{name}_{statistic}" for name in estimates for statistic in STATISTICS]
    columns: list[CsvColumn] = [
        list(map(_escape_surrogates, results)),
        [result.status for result in results.values()],
        [_escape_surrogates("; ".join(result.failures)) for result in results.values()],
        *(column for values in estimates.values() for column in values.T),
    ]
    write_csv(path, ["name", "status", "reason", *statistic_names], [columns])


def draw_overview(results: Mapping[str, TaskResult], path: Path) -> None:
    """Plot the quantiles of each fit to `path`, unless no fit has a finite estimate."""
    column_indices = [STATISTICS.index(statistic) for statistic in ("q16", "q50", "q84")]
    quantiles = {name: values[:, column_indices] for name, values in _stack_estimates(results).items()}
    if quantiles := {name: values for name, values in quantiles.items() if np.isfinite(values).any()}:
        draw_estimates(list(results), [result.exit_status for result in results.values()], quantiles, path)


def build_batch_json(results: Mapping[str, TaskResult], directory_names: Mapping[str, str]) -> dict[str, Any]:
    failed_count = sum(bool(result.exit_status) for result in results.values())
    failure = Failure("batch_fits_failed", (), failed_count, 0, f"{failed_count:,} of {len(results):,}")
    statuses = {result.status for result in results.values()}
    status = next(status for status in ("failed", "approximate", "converged", "exact") if status in statuses)
    fits = [
        {
            "name": name,
            "folder": directory_names[name],
            "status": result.status,
            "exit_status": int(result.exit_status),
            "reasons": list(result.failures),
            "skipped": result.is_skipped,
        }
        for name, result in results.items()
    ]
    failures = serialise_failures([failure] if failed_count else [])
    return {"format": FORMAT_VERSION, "status": status, **failures, "fits": fits}


def _stack_estimates(results: Mapping[str, TaskResult]) -> dict[str, NDArray[np.float64]]:
    """Return a `[fit, statistic]` array for each parameter that occurs in any of `results`."""
    fits = [result.estimates for result in results.values()]
    names = dict.fromkeys(name for estimates in fits for name in estimates)
    return {name: np.array([estimates.get(name, MISSING_STATISTICS) for estimates in fits]) for name in names}


def _escape_surrogates(text: str) -> str:
    """Escape the surrogates in `text`, which occur when a file name is not valid Unicode."""
    return text.encode(errors="backslashreplace").decode()


def commit_remote_results(task: FitTask, files: Mapping[str, bytes]) -> None:
    """Commit the `files` that a remote worker produced to the output directory of `task`."""
    input_paths = list_data_files(load_valid_spec(task.spec, task.overrides))
    with ResultsDirectory(task.output_directory, files, "run", input_paths) as directory:
        for name in files.keys() - {RUN_JSON, DONE_FILE}:
            (directory.staging_path / Path(name).name).write_bytes(files[name])
        shutil.rmtree(task.output_directory / CHECKPOINT_DIRECTORY, ignore_errors=True)  # stale
        directory.commit(json.loads(files[RUN_JSON]), is_done=DONE_FILE in files)


def invalidate_results(task: FitTask) -> None:
    """Remove the `done` marker from the previous results of `task`, whose new fit produced none."""
    if (task.output_directory / DONE_FILE).exists() and read_run_json(task.output_directory):
        with suppress(InputError, OSError), ResultsDirectory(task.output_directory, []):  # may be locked
            pass
