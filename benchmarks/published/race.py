"""Benchmark pgm, stanli and NumPyro on published models, at the ESS of the faster baseline.

Usage: python benchmarks/published/race.py CASES [NAME...] [--pgm PATH] [--json FILE]

Requires arviz, numpyro, pandas and stanli. CASES contains posteriordb/ and published/.

ESS/s is the minimum bulk ESS of the primary nodes divided by the seconds of warm-up and sampling, excluding
compilation. z is the maximum difference between a baseline's mean and pgm's, in Monte Carlo standard errors.
The exit status is 1 if a run fails or z is at least 4.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import arviz
import numpy as np
import pandas as pd
from peer import BASELINES
from problems import PROBLEMS

MAX_Z_SCORE = 4
TIMEOUT = 150  # seconds per process


def time_command(*command: object) -> float:
    start_time = time.perf_counter()
    subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True, timeout=TIMEOUT)
    return time.perf_counter() - start_time


def summarise_run(element_draws: list[np.ndarray], sampling_seconds: float, wall_seconds: float) -> dict:
    """Summarise a run. Each array in `element_draws` is indexed by `[chain, draw]`."""
    ess = min(float(arviz.ess(draws)) for draws in element_draws)
    return {
        "ess": ess,
        "sampling_s": sampling_seconds,
        "whole_s": wall_seconds,
        "ess_per_s": ess / sampling_seconds,
        "mean": [draws.mean() for draws in element_draws],
        "mcse_mean": [float(arviz.mcse(draws)) for draws in element_draws],
    }


def run_pgm(name: str, ess: float, options: argparse.Namespace, directory: Path) -> dict:
    problem, output_directory = PROBLEMS[name], directory / "pgm"
    spec_path = options.cases / problem.directory / "spec.yaml"
    wall_seconds = time_command(
        options.pgm,
        "run",
        spec_path,
        "--ess",
        round(ess),
        "--seed",
        options.seed,
        "--out",
        output_directory,
        "--no-plots",
    )
    seconds, table = (
        json.loads((output_directory / "run.json").read_text())["seconds"],
        pd.read_csv(output_directory / "chains.csv"),
    )
    columns = [
        column for node in problem.primary_nodes for column in table if column.partition("[")[0] == node
    ]
    element_draws = [table[column].to_numpy().reshape(table["chain"].nunique(), -1) for column in columns]
    return summarise_run(element_draws, seconds["warmup"] + seconds["sample"], wall_seconds)


def run_baseline(baseline: str, name: str, options: argparse.Namespace, directory: Path) -> dict:
    output_path = directory / f"{baseline}.npz"
    wall_seconds = time_command(
        sys.executable,
        Path(__file__).with_name("peer.py"),
        baseline,
        options.cases,
        name,
        options.seed,
        output_path,
    )
    with np.load(output_path) as archive:
        seconds, node_draws = (
            float(archive["seconds"]),
            [archive[node] for node in PROBLEMS[name].primary_nodes],
        )
    element_draws = [node[:, :, *index] for node in node_draws for index in np.ndindex(node.shape[2:])]
    return summarise_run(element_draws, seconds, wall_seconds)


def benchmark_problem(name: str, options: argparse.Namespace) -> dict:
    with tempfile.TemporaryDirectory() as directory:
        baseline_results = {
            baseline: run_baseline(baseline, name, options, Path(directory)) for baseline in options.peers
        }
        best_result = max(baseline_results.values(), key=lambda result: result["ess_per_s"])
        pgm_result = run_pgm(name, best_result["ess"], options, Path(directory))
    z_scores = [
        np.subtract(result["mean"], pgm_result["mean"])
        / np.hypot(result["mcse_mean"], pgm_result["mcse_mean"])
        for result in baseline_results.values()
    ]
    ratio = pgm_result["ess_per_s"] / best_result["ess_per_s"]
    return {"pgm": pgm_result, **baseline_results, "ratio": ratio, "z": np.abs(z_scores).max()}


def print_row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(PROBLEMS))
    parser.add_argument("--pgm", default="pgm")
    parser.add_argument("--peers", nargs="+", choices=BASELINES, default=list(BASELINES))
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--json", type=Path, help="path of the JSON file for the full results")
    options = parser.parse_args()
    if unknown_names := set(options.names) - PROBLEMS.keys():
        parser.error(f"no such case: {', '.join(sorted(unknown_names))}")
    tools, results, is_successful = ["pgm", *options.peers], {}, True
    header = ["case", *(f"{tool}, ESS/s" for tool in tools), "ratio", *(f"{tool}, s" for tool in tools), "z"]
    print_row(*header)
    print_row(*["---"] * len(header))
    for name in options.names or PROBLEMS:
        try:
            result = results[name] = benchmark_problem(name, options)
        except subprocess.SubprocessError as error:
            print(f"{name}: {error}\n{error.stderr or ''}", file=sys.stderr)
            is_successful = False
            continue
        is_consistent = bool(result["z"] < MAX_Z_SCORE)
        is_successful &= is_consistent
        ess_rates = [f"{result[tool]['ess_per_s']:,.0f}" for tool in tools]
        wall_times = [f"{result[tool]['whole_s']:.1f}" for tool in tools]
        print_row(
            name,
            *ess_rates,
            f"{result['ratio']:.1f}",
            *wall_times,
            f"{result['z']:.1f}" + " DIFFER" * (not is_consistent),
        )
        if options.json:
            options.json.write_text(json.dumps(results, indent=1) + "\n")
    if results:
        mean_ratio = statistics.geometric_mean(result["ratio"] for result in results.values())
        print(f"\nGeometric mean of the ESS/s ratios to the faster baseline: {mean_ratio:.1f}")
    return int(not is_successful)


if __name__ == "__main__":
    sys.exit(main())
