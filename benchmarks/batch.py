"""Time `pgm batch` on seeded 100-row outlier data sets, and report each process's peak memory.

Usage: python benchmarks/batch.py [N...] [-- OPTION...]

N, the number of data sets, defaults to 200. Each OPTION is passed to `pgm batch`.
"""

import contextlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

PGM = Path(sys.executable).with_name("pgm")
ROW_COUNT = 100
SPEC = """\
data:
  points: data.csv
nodes:
  intercept: normal(0, 10)
  slope: normal(0, 10)
  frac: beta(2, 8)
  out_width: lognormal(2, 1)
  bad: {plate: points, dist: bernoulli(frac)}
  y:
    dist: normal(intercept + slope * x, where(bad, hypot(y_err, out_width), y_err))
    observed: y
report:
  outliers: bad
"""


def write_table(seed: int) -> str:
    rng = np.random.default_rng(seed)
    x, y_err = rng.uniform(-5, 5, ROW_COUNT), rng.uniform(0.3, 1.0, ROW_COUNT)
    outlier_mask = rng.permutation(ROW_COUNT) < round(0.15 * ROW_COUNT)
    y = rng.normal(1 + 2 * x, np.hypot(y_err, 8 * outlier_mask))
    np.savetxt(f"{seed}.csv", np.c_[x, y, y_err], "%.6g", ",", header="x,y,y_err", comments="")
    return f"{seed}.csv"


def benchmark_batch(fit_count: int, options: list[str]) -> None:
    Path("spec.yaml").write_text(SPEC)
    command = [PGM, "batch", "spec.yaml", *map(write_table, range(fit_count)), "--no-plots", *options]
    start_time, peak_mb_by_pid = time.perf_counter(), {}
    main_process = psutil.Popen(command, stdout=subprocess.DEVNULL)
    while main_process.poll() is None:
        with contextlib.suppress(psutil.Error):
            for process in (main_process, *main_process.children()):
                peak_mb_by_pid[process.pid] = max(
                    peak_mb_by_pid.get(process.pid, 0), process.memory_info().rss / 1e6
                )
        time.sleep(0.1)
    seconds, main_peak_mb = time.perf_counter() - start_time, peak_mb_by_pid.pop(main_process.pid)
    print(
        f"{fit_count:,} fits: {seconds:.1f} s, exit status {main_process.returncode}; "
        f"peak {main_peak_mb:.0f} MB in the main process, "
        f"{max(peak_mb_by_pid.values(), default=0):.0f} MB in a worker"
    )


if __name__ == "__main__":
    arguments = sys.argv[1:]
    separator_index = arguments.index("--") if "--" in arguments else len(arguments)
    for fit_count in map(int, arguments[:separator_index] or [200]):
        with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
            benchmark_batch(fit_count, arguments[separator_index + 1 :])
