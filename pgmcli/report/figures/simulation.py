"""Plot prior predictive ECDFs, and calibration rank ECDFs with their simultaneous band."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pgmcli.diagnostics.rank_uniformity import RANK_CDF, CountArray, EcdfBand, count_cumulative_ranks
from pgmcli.expr.graph import Array
from pgmcli.model import Node

LEVELS = np.linspace(0, 1, 201)
MAX_PANELS, MAX_TICKS = 6, 12
MAX_RANK_PANELS, MAX_COLUMNS = 24, 3
MAX_LINEAR_RATIO = 1000  # the range of all curves divided by the magnitude of the observed data


@dataclass(frozen=True)
class PredictiveQuantiles:
    """The quantiles of one node's elements at `LEVELS`, for each data set."""

    node: Node
    observed_data: Array
    simulated_data: Array
    replicates: Sequence[Array]


def compute_quantiles(values: Array) -> Array:
    finite_values = values[np.isfinite(values)]
    if not finite_values.size:
        return LEVELS * np.nan
    return np.quantile(finite_values, LEVELS, method="inverted_cdf")


def draw_prior_predictive(panels: Sequence[PredictiveQuantiles], path: Path) -> None:
    from pgmcli.report.figures.common import mpl

    with mpl.open_figure(path, (6, 0.4 + 2.6 * len(panels)), "constrained") as figure:
        for panel_number, panel in enumerate(panels, 1):
            axes, node = figure.add_subplot(len(panels), 1, panel_number), panel.node
            for index, curve in enumerate(panel.replicates):
                axes.step(curve, LEVELS, color="0.75", lw=0.7, label=None if index else "other prior draws")
            axes.step(panel.simulated_data, LEVELS, color=mpl.get_colour(0), lw=1.6, label="this simulation")
            axes.step(panel.observed_data, LEVELS, color=mpl.FOREGROUND, lw=1.6, label="observed data")
            curves = np.array([panel.observed_data, panel.simulated_data, *panel.replicates])
            curves, magnitude = curves[np.isfinite(curves)], np.abs(panel.observed_data).max()
            if magnitude > 0 and np.ptp(curves) > MAX_LINEAR_RATIO * magnitude:
                if curves.min() > 0:
                    axes.set_xscale("log")
                else:
                    axes.set_xscale("symlog", linthresh=10 ** np.floor(np.log10(magnitude)))
                    axes.locator_params(axis="x", numticks=6)
            if (states := node.state_labels) and len(states) <= MAX_TICKS:
                axes.set_xticks(range(len(states)), [mpl.escape_text(state, 12) for state in states])
            x_label = mpl.format_label(node.label, 60) if node.label else mpl.escape_text(node.name, 60)
            axes.set(xlabel=x_label, ylabel="cumulative fraction of elements")
            if panel_number == 1:
                figure.legend(loc="outside upper center", ncols=3, frameon=False)


def draw_rank_ecdfs(ranks: Mapping[str, CountArray], band: EcdfBand, path: Path) -> None:
    """Plot the ECDF of each of `ranks` minus the uniform CDF, starting with those outside `band`."""
    from pgmcli.report.figures.common import mpl

    names = sorted(ranks, key=lambda name: band.contains_ranks(ranks[name]))[:MAX_RANK_PANELS]
    column_count = min(MAX_COLUMNS, len(names))
    row_count, levels = math.ceil(len(names) / column_count), np.pad(RANK_CDF, 1, constant_values=(0, 1))
    with mpl.open_figure(path, (0.6 + 2.7 * column_count, 0.5 + 1.9 * row_count), "constrained") as figure:
        for panel_number, name in enumerate(names, 1):
            axes = figure.add_subplot(row_count, column_count, panel_number)
            curves = band.low, band.high, count_cumulative_ranks(ranks[name])
            low, high, ecdf = (np.pad(counts / len(ranks[name]) - RANK_CDF, 1) for counts in curves)
            is_uniform = band.contains_ranks(ranks[name])
            axes.fill_between(levels, low, high, color="0.88", lw=0)
            axes.plot(levels, ecdf, color=mpl.get_colour(0) if is_uniform else mpl.WARNING_COLOUR, lw=1.2)
            axes.set_title(mpl.escape_text(name, 24) + ("" if is_uniform else ": not uniform"), fontsize=9)
            axes.set_xticks([0, 0.5, 1])
        figure.supxlabel("fractional rank of the true value among the posterior draws", fontsize=9)
        figure.supylabel("ECDF minus uniform CDF", fontsize=9)
