"""Plot each coefficient against the penalty, with a panel for each spec.

Usage: python plot_path.py FIGURE DIRECTORY...   where each directory is named SPEC-PENALTY.
"""

import csv
import sys
from pathlib import Path

from matplotlib import colormaps
from matplotlib.figure import Figure


def main(figure_path: str, *result_directories: str) -> None:
    coefficient_paths: dict[str, dict[str, list[tuple[float, float]]]] = {}
    for directory in map(Path, result_directories):
        spec, _, penalty = directory.name.rpartition("-")
        for row in csv.DictReader((directory / "summary.csv").read_text().splitlines()):
            if row["name"].startswith("beta["):
                points = coefficient_paths.setdefault(spec, {}).setdefault(row["name"], [])
                points.append((float(penalty), float(row["mode"])))
    figure = Figure((9, 3.8), layout="constrained")
    panels = figure.subplots(1, len(coefficient_paths), sharey=True, squeeze=False)[0]
    for axes, (spec, coefficients) in zip(panels, coefficient_paths.items(), strict=True):
        for index, (name, points) in enumerate(coefficients.items()):
            axes.plot(
                *zip(*sorted(points), strict=True), ".-", color=colormaps["tab20"](index % 20), label=name
            )
        axes.set(title=spec, xscale="log", xlabel="penalty")
    panels[0].set_ylabel("coefficient")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(figure_path, dpi=150)


if __name__ == "__main__":
    main(*sys.argv[1:])
