"""Tabulate and plot the benchmark results of pgm and other samplers.

Usage: python benchmarks/race.py DIRECTORY PLOT

DIRECTORY contains the result files that `make race` writes: `long-SCALE.json` for throughput, and
`short-1.json` for process wall time.
"""

import json
import statistics
import sys
from pathlib import Path

import matplotlib.pyplot as plt

SCALE_MARKERS = {"0.1": "v", "1": "o", "10": "^"}
SMALL_DATASETS = ("outliers_small", "schools")
VARIANT_SUFFIXES = ("_latent", "_marginal", "_zerosum")
BASELINE_LABELS = {
    "stan": "Stan",
    "stanli": "stanli",
    "nutpie": "nutpie",
    "numpyro": "NumPyro",
    "emcee": "plain emcee",
}


def read_successful_runs(path: Path) -> dict[str, dict[str, dict]]:
    """Return the successful runs in `path` by workload, tool and cache state (`cold` or `warm`)."""
    results: dict[str, dict[str, dict]] = {}
    for record in json.loads(path.read_text()) if path.exists() else ():
        if runs := {
            cache_state: record[cache_state]
            for cache_state in ("cold", "warm")
            if record.get(cache_state, {}).get("status") == "ok"
        }:
            results.setdefault(record["workload"], {})[record["tool"]] = runs
    return results


def compute_ess_rate(runs: dict) -> float:
    run = runs.get("warm", runs.get("cold"))
    return run["ess"] / run["sample_s"]


def get_wall_seconds(runs: dict) -> float:
    return runs.get("warm", runs.get("cold"))["wall_s"]


def compute_speedups(results: dict[str, dict[str, dict]]) -> dict[str, float]:
    return {
        workload: compute_ess_rate(runs_by_tool["pgm"])
        / max(compute_ess_rate(runs) for tool, runs in runs_by_tool.items() if tool != "pgm")
        for workload, runs_by_tool in results.items()
        if "pgm" in runs_by_tool and len(runs_by_tool) > 1
    }


def compute_mean_speedup(speedups: dict[str, float]) -> float:
    """Return the geometric mean of each data set's minimum speedup, excluding `SMALL_DATASETS`."""
    min_speedups: dict[str, float] = {}
    for workload, ratio in speedups.items():
        dataset = next(
            (workload.removesuffix(suffix) for suffix in VARIANT_SUFFIXES if workload.endswith(suffix)),
            workload,
        )
        min_speedups[dataset] = min(ratio, min_speedups.get(dataset, ratio))
    return statistics.geometric_mean(
        ratio for dataset, ratio in min_speedups.items() if dataset not in SMALL_DATASETS
    )


def format_number(number: float) -> str:
    return f"{float(f'{number:.2g}'):,g}" if number < 1e6 else f"{number:,.0f}"


def print_table(
    long_results: dict[str, dict], short_results: dict, speedups: dict[str, dict[str, float]]
) -> None:
    print("| workload | `pgm` ESS/s | best peer | ratio | at scale 0.1 | at 10 | our process | best peer's |")
    print("|---" * 8 + "|")
    for workload, runs_by_tool in long_results.items():
        best_tool = max(
            (tool for tool in runs_by_tool if tool != "pgm"),
            key=lambda tool: compute_ess_rate(runs_by_tool[tool]),
        )
        process_runs = short_results.get(workload, runs_by_tool)  # slow workloads have no short run
        fastest_tool = min(
            (tool for tool in process_runs if tool != "pgm"),
            key=lambda tool: get_wall_seconds(process_runs[tool]),
        )
        cache_suffix = "" if "warm" in process_runs[fastest_tool] else ", cold"
        fastest_seconds = get_wall_seconds(process_runs[fastest_tool])
        cells = [
            f"`{workload}`",
            format_number(compute_ess_rate(runs_by_tool["pgm"])),
            f"{format_number(compute_ess_rate(runs_by_tool[best_tool]))} ({BASELINE_LABELS[best_tool]})",
            *(
                format_number(speedups[scale][workload]) if workload in speedups[scale] else ""
                for scale in ("1", "0.1", "10")
            ),
            f"{process_runs['pgm']['cold']['wall_s']:.1f} s",
            f"{fastest_seconds:.1f} s ({BASELINE_LABELS[fastest_tool]}{cache_suffix})",
        ]
        print(f"| {' | '.join(cells)} |")
    print(f"\nGeometric mean at scale 1: {compute_mean_speedup(speedups['1']):.1f}")


def plot_speedups(speedups: dict[str, dict[str, float]], path: Path) -> None:
    workloads = sorted(speedups["1"], key=speedups["1"].get)
    figure, axes = plt.subplots(figsize=(7, 4), layout="constrained")
    for scale, marker in SCALE_MARKERS.items():
        row_indices = [index for index, workload in enumerate(workloads) if workload in speedups[scale]]
        axes.plot(
            [speedups[scale][workloads[index]] for index in row_indices],
            row_indices,
            marker,
            label=f"scale {scale}",
            alpha=0.85,
        )
    axes.axvline(1, color="black", lw=0.8)
    axes.axvline(2, color="grey", lw=0.8, ls=":")
    axes.set(xscale="log", xlabel="effective samples per second: pgm over the best peer")
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.set_yticks(range(len(workloads)), workloads)
    axes.grid(axis="y", alpha=0.3)
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    directory, plot_path = map(Path, sys.argv[1:])
    results_by_scale = {
        scale: read_successful_runs(directory / f"long-{scale}.json") for scale in SCALE_MARKERS
    }
    speedups_by_scale = {
        scale: compute_speedups(scale_results) for scale, scale_results in results_by_scale.items()
    }
    print_table(results_by_scale["1"], read_successful_runs(directory / "short-1.json"), speedups_by_scale)
    plot_speedups(speedups_by_scale, plot_path)
