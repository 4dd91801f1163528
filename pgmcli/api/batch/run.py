"""Runs a batch of fits, and writes its results directory."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pgmcli.api.batch.records import FIT_MODULE, BatchRequest, FitTask, TaskResult, make_failure_result
from pgmcli.errors import Diagnostic, ExitStatus, InputError, Location
from pgmcli.runtime.processes import Initialiser, LazyFunction, WorkerExitError, WorkerPool

Progress = Callable[[str, float | None], None]


@dataclass(frozen=True)
class BatchResult:
    results: Mapping[str, TaskResult]  # by fit name, in input order
    status: ExitStatus
    run_json: dict[str, Any]
    output_directory: Path


def run_batch(
    request: BatchRequest, prepare_worker: Initialiser, progress: Progress, log: Callable[[str], None]
) -> BatchResult:
    with ExitStack() as stack:
        max_workers = 1 if request.scheduler else request.jobs
        worker_count = min(max_workers, len(request.files) or 1)
        workers = stack.enter_context(WorkerPool(worker_count, prepare_worker, FIT_MODULE))
        progress("loading", None)

        from pgmcli.api.batch.tasks import FIGURE_STEM, OVERVIEW_FILE, BatchTasks
        from pgmcli.results.invocation import resolve_output_directory

        explicit_out = None if request.is_default_out else request.out
        options = {"by": request.group_column, "with": request.override_table_path}
        out, invocation = resolve_output_directory(
            explicit_out, request.out, "batch", request.spec, request.overrides, options, request.files
        )
        tasks = BatchTasks(replace(request, out=out))
        workers.ensure_workers(min(max_workers, len(tasks.names)))

        from pgmcli.api.batch import output
        from pgmcli.results import ResultsDirectory

        _check_shared_diagnostics(tasks, workers)
        completions = _run_local_tasks(workers, tasks)
        if request.scheduler:
            from pgmcli.api.batch.cluster import DaskCluster

            cluster = stack.enter_context(DaskCluster(request.scheduler, workers, prepare_worker, log))
            completions = cluster.run_tasks(tasks)

        figure_names = [f"{FIGURE_STEM}.{request.plot_format}"] if request.plot_format else []
        file_names = [OVERVIEW_FILE, *figure_names]
        directory = ResultsDirectory(out, file_names, "batch", tasks.input_paths, invocation)
        stack.enter_context(directory)
        results: dict[str, TaskResult] = {}
        for task, result in completions:
            if not result.has_results:
                output.invalidate_results(task)
            results[task.name] = result
            progress(f"{len(results):,} of {len(tasks.names):,} fits", len(results) / len(tasks.names))
        results = {name: results[name] for name in tasks.names}
        status = min(filter(None, (fit.exit_status for fit in results.values())), default=ExitStatus.TRUSTED)
        output.write_overview(results, directory.staging_path / OVERVIEW_FILE)
        for figure_name in figure_names:
            output.draw_overview(results, directory.staging_path / figure_name)
        record = output.build_batch_json(results, tasks.directory_names)
        return BatchResult(results, status, directory.commit(record, is_done=not status), out)


def _run_local_tasks(workers: WorkerPool, tasks: Iterable[FitTask]) -> Iterator[tuple[FitTask, TaskResult]]:
    for task, result in workers.map_unordered(LazyFunction(FIT_MODULE, "run_task"), tasks):
        yield task, make_failure_result(result) if isinstance(result, WorkerExitError) else result


def _check_shared_diagnostics(tasks: Iterable[FitTask], workers: WorkerPool) -> None:
    """Raise the diagnostics common to all `tasks`: these are spec errors that need data to detect."""
    common_diagnostics: dict[Location | None, Diagnostic] | None = None
    for task in tasks:
        diagnostics = workers.run_task(LazyFunction(FIT_MODULE, "find_shared_diagnostics"), task)
        if diagnostics is None:
            continue
        if isinstance(diagnostics, WorkerExitError):
            return
        by_location = {diagnostic.location: diagnostic for diagnostic in diagnostics}
        previous = common_diagnostics or by_location
        common_diagnostics = {key: diagnostic for key, diagnostic in previous.items() if key in by_location}
        if not common_diagnostics:
            return
    if common_diagnostics:
        raise InputError.from_diagnostics(*common_diagnostics.values())
