"""Measure the process time and peak memory of each command, by CLI and API, at several input sizes.

Usage: python benchmarks/commands.py [FILTER...]

Only the benchmarks whose names contain a FILTER are run; the default is all.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

BENCHMARK_DIRECTORY = Path(__file__).resolve().parent
PGM = Path(sys.executable).with_name("pgm")
INPUT_FILE_PATTERN = re.compile(
    r"\b[a-z]+-\d+\.(?:csv|yaml|json)"
)  # the file names that command_inputs.py accepts
MAX_REPEATS, TIME_BUDGET = 3, 1.0  # repetition stops after `TIME_BUDGET` seconds in total
PHASES = (
    *("imports", "load", "compile", "warmup", "sample", "recovery", "diagnostics", "writing"),
    *("plot imports", "corner plot", "trace plot", "fit plot", "graph and page", "other"),
)


@dataclass(frozen=True)
class BenchmarkInput:
    name: str
    spec: str
    table: str = ""
    file: str = ""

    @property
    def arguments(self) -> str:
        return f"{self.spec} --data={self.table}={self.file}" if self.table else self.spec

    @property
    def load_expression(self) -> str:
        return f"load({self.spec!r}, { ({self.table: self.file} if self.table else {}) })"


@dataclass(frozen=True)
class Benchmark:
    name: str
    command: str
    statement: str = ""  # the equivalent Python API statement
    setup_command: str = ""  # runs first, and is not timed


@dataclass(frozen=True, order=True)
class Measurement:
    seconds: float
    cpu_seconds: float
    megabytes: float
    output: bytes

    def format_cells(self) -> list[str]:
        return [f"{self.seconds:.2f}", f"{self.cpu_seconds:.2f}", f"{self.megabytes:.0f}"]


def make_outlier_input(row_count: int) -> BenchmarkInput:
    return BenchmarkInput(f"{row_count:,} rows", "specs/outliers.yaml", "points", f"rows-{row_count}.csv")


def make_latent_input(row_count: int) -> BenchmarkInput:
    return BenchmarkInput(
        f"{row_count:,} latent x", "specs/errors-in-x-and-y.yaml", "points", f"latent-{row_count}.csv"
    )


def make_group_input(group_count: int) -> BenchmarkInput:
    return BenchmarkInput(
        f"{group_count:,} groups",
        "specs/groups-partial-pooling.yaml",
        "readings",
        f"groups-{group_count}.csv",
    )


def make_node_input(node_count: int) -> BenchmarkInput:
    return BenchmarkInput(f"{node_count:,} nodes", f"nodes-{node_count}.yaml")


def generate_benchmarks() -> Iterator[Benchmark]:
    small_table, large_table, large_graph = (
        make_outlier_input(20),
        make_outlier_input(1_000_000),
        make_node_input(2000),
    )
    for command in ("--help", "schema", "new outliers out"):
        yield Benchmark(command.split()[0], command)
    for case in (small_table, large_table, make_group_input(100_000), large_graph):
        yield Benchmark(f"check, {case.name}", f"check {case.arguments}", case.load_expression)
    for case in (small_table, large_table, large_graph):
        yield Benchmark(f"explain, {case.name}", f"explain {case.arguments}")
    for case in (small_table, large_graph):
        yield Benchmark(f"graph, {case.name}", f"graph {case.arguments}")
    for size in (20, 2000):
        yield Benchmark(f"independent, {size:,} nodes", f"independent nodes-{size}.yaml y0 y1 --given=centre")
        yield Benchmark(f"query, {size:,} nodes", f"query network-{size}.yaml --given=n9=1")
    for size in (20, 1_000_000):
        case, point_file = make_outlier_input(size), f"point-{size}.json"
        statement = f"{case.load_expression}.logp(json.loads(Path({point_file!r}).read_text()))"
        yield Benchmark(f"logp, {case.name}", f"logp {case.arguments} --at={point_file}", statement)
        yield Benchmark(f"fit, {case.name}", f"fit {case.arguments}", f"{case.load_expression}.fit()")
        yield Benchmark(
            f"simulate, {case.name}", f"simulate {small_table.spec} --size=points={size} --out=out"
        )
    yield from generate_run_benchmarks()
    for case in (small_table, make_outlier_input(100_000), large_table):
        command = f"predict fitted --data=points={case.file} --out=out"
        yield Benchmark(
            f"predict, {case.name}", command, setup_command=f"run {small_table.spec} --no-plots --out=fitted"
        )
    for case in (make_outlier_input(100), make_outlier_input(10_000)):
        setup_command = f"run {case.arguments} --no-plots --out=fitted"
        yield Benchmark(f"compare, {case.name}", "compare fitted", setup_command=setup_command)
    for count in (2, 20):
        files = " ".join(make_outlier_input(20 + index).file for index in range(count))
        yield Benchmark(f"batch, {count} files", f"batch {small_table.spec} {files} --no-plots --out=out")
    for count in (10, 100):
        yield Benchmark(
            f"calibrate, {count} replicates", f"calibrate {small_table.spec} --replicates={count} --out=out"
        )
    yield Benchmark(
        "calibrate a field, 10 replicates", "calibrate specs/denoise.yaml --replicates=10 --out=out"
    )


def generate_run_benchmarks() -> Iterator[Benchmark]:
    """Yield the `pgm run` benchmarks, at sizes a factor of 10 apart to show how each phase scales."""
    small_table = make_outlier_input(20)
    for option, plots_argument in (("--no-plots", False), ("--plot-format=pdf", "pdf")):
        statement = f"{small_table.load_expression}.run(out='out', plots={plots_argument!r})"
        yield Benchmark(
            f"run {option}, {small_table.name}", f"run {small_table.arguments} {option} --out=out", statement
        )
    max_sizes = {
        make_outlier_input: 1_000_000,
        make_latent_input: 1_000_000,
        make_group_input: 100_000,
        make_node_input: 2000,
    }
    for case in (
        small_table,
        *(
            make_input(size)
            for make_input, max_size in max_sizes.items()
            for size in (max_size // 10, max_size)
        ),
    ):
        yield Benchmark(
            f"run, {case.name}", f"run {case.arguments} --out=out", f"{case.load_expression}.run(out='out')"
        )


def measure_command(command: Sequence[str | Path]) -> Measurement:
    """Run `command`, and measure the total CPU time and the largest peak memory of its processes."""
    shutil.rmtree("out", ignore_errors=True)
    start_time = time.perf_counter()
    with (
        Path("errors").open("wb") as stderr_file,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr_file) as process,
    ):
        assert process.stdout
        output = process.stdout.read()
        _, wait_status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(wait_status)
    if process.returncode:
        raise SystemExit(f"{command} exited with status {process.returncode}\n{Path('errors').read_text()}")
    megabytes = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    return Measurement(time.perf_counter() - start_time, usage.ru_utime + usage.ru_stime, megabytes, output)


def measure_fastest_run(command: Sequence[str | Path]) -> Measurement:
    measurements = [measure_command(command)]
    while (
        len(measurements) < MAX_REPEATS
        and sum(measurement.seconds for measurement in measurements) < TIME_BUDGET
    ):
        measurements.append(measure_command(command))
    return min(measurements)


def prepare_inputs(benchmark: Benchmark) -> None:
    # Use a subprocess, because a child process inherits its parent's peak memory.
    if missing_files := [
        name
        for name in INPUT_FILE_PATTERN.findall(f"{benchmark.command} {benchmark.setup_command}")
        if not Path(name).exists()
    ]:
        measure_command([sys.executable, BENCHMARK_DIRECTORY / "command_inputs.py", *missing_files])
    if benchmark.setup_command:
        measure_command([PGM, *shlex.split(benchmark.setup_command)])


def print_row(cells: Iterable[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def print_header(*titles: str) -> None:
    print_row(titles)
    print_row(["---", *["---:"] * (len(titles) - 1)])


def main(name_filters: Sequence[str]) -> None:
    phase_timings: dict[str, dict[str, float]] = {}
    print_header("command", "CLI s", "CPU s", "peak MB", "API s", "CPU s", "peak MB")
    for benchmark in generate_benchmarks():
        if name_filters and not any(name_filter in benchmark.name for name_filter in name_filters):
            continue
        prepare_inputs(benchmark)
        cli_result = measure_fastest_run([PGM, *shlex.split(benchmark.command)])
        api_result = (
            measure_fastest_run(
                [sys.executable, BENCHMARK_DIRECTORY / "command_phases.py", benchmark.statement]
            )
            if benchmark.statement
            else None
        )
        print_row(
            [
                benchmark.name,
                *cli_result.format_cells(),
                *(api_result.format_cells() if api_result else [""] * 3),
            ]
        )
        if api_result and benchmark.command.startswith("run"):
            phase_timings[benchmark.name] = json.loads(api_result.output)
    if phase_timings:
        print()
        print_header("seconds, by the API", *PHASES)
    for name, seconds in phase_timings.items():
        print_row([name, *(f"{seconds[phase]:.2f}" if seconds.get(phase) else "" for phase in PHASES)])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        os.chdir(temporary_directory)
        for directory in ("specs", "data"):
            shutil.copytree(BENCHMARK_DIRECTORY.parent / directory, directory)
        main(sys.argv[1:])
