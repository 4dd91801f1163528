"""Helpers that read an output directory and compare it with expected values."""

import csv
import math
from pathlib import Path


def read_keyed_rows(path, key_column="name"):
    with Path(path).open(newline="") as file:
        return {row[key_column]: row for row in csv.DictReader(file)}


def assert_moments(output_directory, **expected):
    """Assert each `expected` (mean, sd) to 4.5 Monte Carlo errors, assuming a kurtosis of 9."""
    summary = read_keyed_rows(Path(output_directory, "summary.csv"))
    for name, (mean, sd) in expected.items():
        row = summary[name]
        ess = min(float(row["ess_bulk"]), float(row["ess_tail"] or "inf"))
        assert abs(float(row["mean"]) - mean) < 4.5 * sd / math.sqrt(ess), (name, row)
        assert abs(float(row["sd"]) - sd) < 4.5 * sd * math.sqrt(2 / ess), (name, row)
