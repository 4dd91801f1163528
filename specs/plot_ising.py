"""Plot runs of ising.yaml beside the exact infinite lattice (Onsager 1944; Yang 1952).

Usage: python plot_ising.py FIGURE DIRECTORY...   where each directory's name ends in -TEMPERATURE.
"""

import csv
import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy.special import ellipk


def compute_exact_solution(temperature: np.ndarray) -> dict[str, np.ndarray]:
    double_beta = 2 / temperature
    modulus = 2 * np.sinh(double_beta) / np.cosh(double_beta) ** 2
    energy = -(1 + 2 / np.pi * (2 * np.tanh(double_beta) ** 2 - 1) * ellipk(modulus**2)) / np.tanh(
        double_beta
    )
    return {"magnetisation": np.maximum(1 - np.sinh(double_beta) ** -4, 0) ** 0.125, "energy": energy}


def main(figure_path: str, *result_directories: str) -> None:
    temperatures = [float(directory.rpartition("-")[2]) for directory in result_directories]
    tables = [
        csv.DictReader(Path(directory, "summary.csv").read_text().splitlines())
        for directory in result_directories
    ]
    runs = [{row["name"]: row for row in table} for table in tables]
    grid = np.linspace(min(temperatures), max(temperatures), 600)
    figure = Figure((9, 3.6), layout="constrained")
    for axes, (name, curve) in zip(figure.subplots(1, 2), compute_exact_solution(grid).items(), strict=True):
        means, sds = ([float(run[name][column]) for run in runs] for column in ("mean", "sd"))
        axes.plot(grid, curve, color="0.3", label="exact, infinite lattice")
        axes.errorbar(temperatures, means, sds, fmt="o", label="pgm: mean and sd")
        axes.set(xlabel="temperature", ylabel=f"{name} per spin")
    figure.axes[0].legend()
    figure.savefig(figure_path, dpi=150)


if __name__ == "__main__":
    main(*sys.argv[1:])
