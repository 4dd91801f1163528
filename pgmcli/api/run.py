"""Samples the posterior of a spec, and writes its results directory."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pgmcli.errors import ExitStatus
from pgmcli.expr.evaluate import evaluate_fixed
from pgmcli.failures import Failure
from pgmcli.failures.formatting import format_failures
from pgmcli.frontend import load_model
from pgmcli.infer.pipeline import build_inference_plan, infer_posterior
from pgmcli.infer.posterior import Posterior
from pgmcli.infer.summary import Summary, summarise_nodes
from pgmcli.model import ModelIR
from pgmcli.model.plates import Plate, get_plate_axes
from pgmcli.report.figure_registry import list_figure_files, write_figures
from pgmcli.report.text.estimates import SUMMARY_TEX, write_summary_tex
from pgmcli.results import FILE_NAMES, build_run_json, write_tables
from pgmcli.results.identity import RunIdentity, get_data_hashes
from pgmcli.results.inputs import build_function_records, build_table_record
from pgmcli.results.invocation import Invocation, resolve_output_directory
from pgmcli.results.record import ArrayRecord, ObservationRecord, RunRecord
from pgmcli.results.resume import RunDirectory
from pgmcli.results.run_json import get_chain_shape
from pgmcli.runtime.budget import Progress, ignore_progress
from pgmcli.spec.records import Overrides, get_stem


@dataclass(frozen=True)
class RunOutput:
    record: RunRecord
    primary_summaries: Sequence[Summary]
    output_directory: Path
    run_json: dict[str, Any]

    @property
    def status(self) -> ExitStatus:
        return get_exit_status(self.record.posterior)

    @property
    def failures(self) -> tuple[str, ...]:
        return (*format_failures(self.record.posterior.failures), *self.record.posterior.expectation_failures)


def get_exit_status(posterior: Posterior) -> ExitStatus:
    if posterior.status == "failed":
        return ExitStatus.UNTRUSTED
    return ExitStatus.EXPECTATION_FAILED if posterior.expectation_failures else ExitStatus.TRUSTED


def run_spec(
    spec: Path,
    overrides: Overrides,
    out: Path | None,
    plot_format: str | None,
    jobs: int,
    progress: Progress,
    resume: bool,
) -> RunOutput:
    """Load and sample `spec`, and write the results. If `plot_format` is None, draw no figures."""
    start_time = time.perf_counter()
    model = load_model(spec, overrides)
    hashes = RunIdentity(model.spec.text, get_data_hashes(model), {}, ()).compute_hashes()
    default_directory = get_default_directory(spec, overrides)
    out, invocation = resolve_output_directory(out, default_directory, "run", spec, overrides, hashes=hashes)
    return run_model(model, start_time, out, plot_format, jobs, progress, resume, invocation)


def run_model(
    model: ModelIR,
    start_time: float,
    out: Path,
    plot_format: str | None,
    jobs: int,
    progress: Progress = ignore_progress,
    resume: bool = False,
    invocation: Invocation | None = None,
) -> RunOutput:
    """Sample `model` and write the results to `out`. `start_time` is `perf_counter()` before loading."""
    load_end_time = time.perf_counter()
    plan = build_inference_plan(model, jobs)
    plan_end_time = time.perf_counter()
    file_names = [*FILE_NAMES, SUMMARY_TEX, *list_figure_files(plot_format)]
    with RunDirectory(out, file_names, model, resume, invocation) as directory:
        solution = infer_posterior(plan, jobs, progress, directory.identity.goals, directory)
        posterior = solution.posterior
        if directory.is_resumed:
            posterior = replace(posterior, notes=("the run resumed from a checkpoint", *posterior.notes))
        seconds = {"load": load_end_time - start_time, "compile": 0.0, "warmup": 0.0, "sample": 0.0}
        seconds |= posterior.seconds
        seconds["compile"] += plan_end_time - load_end_time
        record = build_run_record(model, directory.identity, posterior, seconds)
        if posterior.status == "failed" and get_chain_shape(record)[1] < directory.previous_draw_count:
            failures = (*posterior.failures, Failure("previous_chains_retained"))
            record = replace(record, posterior=replace(posterior, failures=failures))
            return RunOutput(record, [], out, build_run_json(record) | {"files": []})
        progress("writing", None)
        summaries = summarise_nodes([*posterior.primary, *posterior.secondary])
        write_tables(record, summaries, directory.staging_path)
        primary_summaries = summaries[: len(posterior.primary)]
        write_summary_tex(primary_summaries, posterior.status, directory.staging_path)
        if plot_format:
            progress("drawing", None)
            write_figures(solution, record, primary_summaries, directory.staging_path, plot_format)
        report_seconds = time.perf_counter() - start_time - sum(seconds.values())
        record = replace(record, seconds=seconds | {"report": report_seconds})
        is_done = get_exit_status(posterior) is ExitStatus.TRUSTED
        run_json = directory.commit(build_run_json(record), is_done=is_done)
    return RunOutput(record, primary_summaries, out, run_json)


def _describe_plates(plates: Sequence[Plate]) -> tuple[tuple[str, ...], tuple[Sequence[str], ...]]:
    return tuple(plate.name for plate in plates), tuple(plate.labels for plate in plates)


def get_default_directory(spec: Path, overrides: Overrides) -> Path:
    return Path("results", "-".join([spec.stem, *map(get_stem, overrides.data.values())]))


def build_run_record(
    model: ModelIR, identity: RunIdentity, posterior: Posterior, seconds: dict[str, float]
) -> RunRecord:
    tables = tuple(build_table_record(model, plate) for plate in model.scope.tables.values() if plate)
    arrays = []
    for array in filter(None, model.scope.arrays.values()):
        file = array.array_file
        arrays.append(ArrayRecord(array.name, *_describe_plates(array.plates), file.values, file.sha256))
    observations = []
    for node in model.declared_nodes:
        if node.observation:
            values = evaluate_fixed(node.observation.values, get_plate_axes(node.plates))
            observations.append(ObservationRecord(node.name, *_describe_plates(node.plates), values))
    seed, functions = model.spec.sampler.seed, build_function_records(model.spec)
    return RunRecord(
        model.title, identity, seed, posterior, tables, tuple(observations), seconds, tuple(arrays), functions
    )
