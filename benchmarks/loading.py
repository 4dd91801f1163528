"""Compare the time to load a million-row CSV file with pgm and with Arrow, both on one thread.

Usage: python benchmarks/loading.py
"""

import tempfile
import time
import timeit
from pathlib import Path

import numpy as np
from pyarrow import csv

from pgmcli.data import read_table
from pgmcli.errors import Location
from pgmcli.spec.records import DataSpec, Identifier

ROW_COUNT = 1_000_000
COLUMN_NAMES = ["x", "y", "y_err"]
CSV_FORMATS = {"short numbers": ("%.4f", "\n"), "full precision": ("%.17g", "\n"), "CRLF": ("%.4f", "\r\n")}


def load_with_pgm(path: Path) -> None:
    location = Location("spec.yaml")
    table = read_table(DataSpec("points", location, Identifier(path.name, location), path), COLUMN_NAMES)
    for name in COLUMN_NAMES:
        table.get_numbers(name)


def load_with_arrow(path: Path) -> None:
    csv.read_csv(path, csv.ReadOptions(use_threads=False))


def measure_cpu_seconds(reader, path: Path) -> float:
    return min(timeit.repeat(lambda: reader(path), timer=time.process_time, number=1, repeat=5))


def main() -> None:
    values = np.random.default_rng(0).uniform(0, 100, (ROW_COUNT, len(COLUMN_NAMES)))
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "points.csv")
        for name, (number_format, newline) in CSV_FORMATS.items():
            np.savetxt(path, values, number_format, ",", newline, header=",".join(COLUMN_NAMES), comments="")
            pgm_seconds, arrow_seconds = (
                measure_cpu_seconds(load_with_pgm, path),
                measure_cpu_seconds(load_with_arrow, path),
            )
            print(
                f"{name:15} pgm {pgm_seconds:.3f} s   Arrow {arrow_seconds:.3f} s   "
                f"ratio {pgm_seconds / arrow_seconds:.2f}"
            )


if __name__ == "__main__":
    main()
