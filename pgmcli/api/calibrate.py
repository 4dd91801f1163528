"""Runs simulation-based calibration: fits simulated data sets and tests the ranks for uniformity."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from pgmcli.diagnostics.rank_uniformity import MAX_RANK, CountArray, compute_band
from pgmcli.errors import InputError
from pgmcli.failures import Failure
from pgmcli.failures.formatting import format_failures, serialise_failures
from pgmcli.frontend import load_model
from pgmcli.predictive.calibration import LOG_LIKELIHOOD, CalibrationReplicate, run_replicate
from pgmcli.predictive.generative import GenerativeProcess, build_process
from pgmcli.report.figures.simulation import draw_rank_ecdfs
from pgmcli.results import ResultsDirectory
from pgmcli.results.csv_writer import write_csv
from pgmcli.results.invocation import resolve_output_directory
from pgmcli.results.run_json import FORMAT_VERSION
from pgmcli.runtime.budget import Progress
from pgmcli.runtime.processes import Initialiser, WorkerExitError, WorkerPool
from pgmcli.spec.records import Overrides

RANKS_FILE, FIGURE_FILE = "ranks.csv", "ranks.png"
SIGNIFICANCE_LEVEL = 0.01  # family-wise, over all ranked quantities
MAX_FAILED_FRACTION = 0.1

_process_cache: list[GenerativeProcess] = []  # the single model of a worker process


def run_calibration(
    spec: Path,
    overrides: Overrides,
    out: Path | None,
    replicate_count: int,
    jobs: int,
    progress: Progress,
    plots: bool,
    prepare_worker: Initialiser,
) -> tuple[Path, dict[str, Any]]:
    """Return the output directory and its run.json."""
    process = build_process(load_model(spec, overrides))
    if not process.model.latent_nodes:
        location = process.observed_nodes[0].location
        raise InputError("every node is fixed or observed, so there is no latent node to rank", location)
    default_directory = Path("results", f"{spec.stem}-calibration")
    out, invocation = resolve_output_directory(out, default_directory, "calibrate", spec, overrides)
    file_names = [RANKS_FILE, *[FIGURE_FILE] * plots]
    with ResultsDirectory(out, file_names, "calibrate", invocation=invocation) as directory:
        results_by_index, jobs = {}, min(jobs, replicate_count)
        for index, result in _run_replicates(process, spec, overrides, replicate_count, jobs, prepare_worker):
            results_by_index[index] = result
            progress("calibrating", len(results_by_index) / replicate_count)
        results = [results_by_index[index] for index in range(replicate_count)]
        fits = [result.ranks for result in results if not result.failure_message]
        names = [name for name in (fits[0] if fits else ()) if all(name in fit for fit in fits)]
        ranks = {name: np.array([fit[name] for fit in fits]) for name in names}
        is_uniform = {}
        if ranks:
            ecdf_band = compute_band(len(fits), SIGNIFICANCE_LEVEL / len(ranks))
            is_uniform = {name: ecdf_band.contains_ranks(node_ranks) for name, node_ranks in ranks.items()}
            if plots:
                draw_rank_ecdfs(ranks, ecdf_band, directory.staging_path / FIGURE_FILE)
        _write_ranks(results, names, directory.staging_path / RANKS_FILE)
        summary = _summarise_calibration(results, ranks, is_uniform)
        record = {"format": FORMAT_VERSION, "seed": process.model.spec.sampler.seed, **summary}
        return out, directory.commit(record, is_done=not summary["reasons"])


def _run_replicates(
    process: GenerativeProcess,
    spec: Path,
    overrides: Overrides,
    count: int,
    jobs: int,
    initialiser: Initialiser,
) -> Iterator[tuple[int, CalibrationReplicate]]:
    """Yield the index and result of each replicate, in order of completion."""
    if jobs == 1:
        yield from enumerate(map(partial(run_replicate, process), range(count)))
        return
    with WorkerPool(jobs, initialiser) as workers:
        for index, result in workers.map_unordered(partial(_run_in_worker, spec, overrides), range(count)):
            if isinstance(result, WorkerExitError):
                raise result
            yield index, result


def _run_in_worker(spec: Path, overrides: Overrides, index: int) -> CalibrationReplicate:
    if not _process_cache:
        _process_cache.append(build_process(load_model(spec, overrides)))
    return run_replicate(_process_cache[0], index)


def _write_ranks(results: Sequence[CalibrationReplicate], names: Sequence[str], path: Path) -> None:
    ranks = [np.array([result.ranks.get(name, np.nan) for result in results], float) for name in names]
    messages = [result.failure_message or "" for result in results]
    block: list[Any] = [np.arange(1.0, len(results) + 1), *ranks, messages]
    write_csv(path, ["replicate", *names, "failure"], [block])


def _summarise_calibration(
    results: Sequence[CalibrationReplicate], ranks: Mapping[str, CountArray], is_uniform: Mapping[str, bool]
) -> dict[str, Any]:
    messages = [result.failure_message for result in results if result.failure_message]
    details = {name: _describe_miscalibration(ranks[name]) for name in ranks if not is_uniform[name]}
    failures = [Failure("ranks_not_uniform", (name,), detail=detail) for name, detail in details.items()]
    warnings: list[Failure] = []
    if messages:
        limit = MAX_FAILED_FRACTION * len(results)
        detail = f"{len(results):,} fits failed and have no ranks; first failure: {messages[0]}"
        failure = Failure("calibration_fits_failed", (), len(messages), limit, detail)
        (failures if len(messages) > limit else warnings).append(failure)
    if len(messages) < len(results) and not ranks.keys() - {LOG_LIKELIHOOD}:
        (warnings if ranks else failures).append(Failure("no_ranked_parameter"))
    return {
        "status": "failed" if failures else "calibrated",
        **serialise_failures(failures),
        "notes": list(format_failures(warnings)),
        "replicates": len(results),
        "failed_fits": len(messages),
        "draws": MAX_RANK,
        "uniform": dict(is_uniform),
    }


def _describe_miscalibration(ranks: CountArray) -> str:
    """Describe the larger of the first two Legendre moments of `ranks` (unit variance if uniform)."""
    centred_ranks = 2 * (ranks + 0.5) / (MAX_RANK + 1) - 1
    linear_moment = 3**0.5 * centred_ranks.mean()
    quadratic_moment = 5**0.5 * (1.5 * centred_ranks**2 - 0.5).mean()
    if abs(linear_moment) > abs(quadratic_moment):
        return "low" if linear_moment > 0 else "high"
    return "narrow" if quadratic_moment > 0 else "wide"
