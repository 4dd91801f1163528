"""Plot the estimates of each primary parameter across the fits of a batch."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from pgmcli.errors import ExitStatus
from pgmcli.expr.graph import Array

MAX_PANELS, MAX_COLUMNS, MAX_LABELLED_FITS = 12, 4, 60


def draw_estimates(
    names: Sequence[str], statuses: Sequence[ExitStatus], quantiles: Mapping[str, Array], path: Path
) -> None:
    """Plot `quantiles`: `[fit, 3]` arrays of the 16%, 50% and 84% quantiles, NaN where missing."""
    from pgmcli.report.figures.common import mpl

    parameters = sorted(quantiles, key=lambda name: np.isnan(quantiles[name]).sum())[:MAX_PANELS]
    column_count, has_labels = min(MAX_COLUMNS, len(parameters)), len(names) <= MAX_LABELLED_FITS
    row_count = math.ceil(len(parameters) / column_count)
    height = 0.8 + 0.16 * len(names) if has_labels else 6
    positions, failed_mask = np.arange(1, len(names) + 1), np.array(statuses) != ExitStatus.TRUSTED
    converged_mask = ~failed_mask | (np.array(statuses) == ExitStatus.EXPECTATION_FAILED)
    marker_size, line_width = (3.5, 1.2) if has_labels else (1.5, 0.4)
    size = max(5, 1.5 + 2.2 * column_count), 0.4 + height * row_count
    with mpl.open_figure(path, size, "constrained") as figure:
        for index, parameter in enumerate(parameters):
            axes = figure.add_subplot(row_count, column_count, index + 1)
            low, median, high = quantiles[parameter].T
            mask = ~failed_mask
            axes.hlines(positions[mask], low[mask], high[mask], color=mpl.get_colour(0), lw=line_width)
            axes.plot(median[mask], positions[mask], "o", color=mpl.get_colour(0), ms=marker_size, mew=0)
            for mask in (failed_mask & converged_mask, ~converged_mask):
                axes.hlines(positions[mask], low[mask], high[mask], color=mpl.WARNING_COLOUR, lw=line_width)
                axes.plot(median[mask], positions[mask], "x", color=mpl.WARNING_COLOUR, ms=4)
                # Freeze the axis limits, since unconverged fits may have arbitrary values.
                if np.isfinite(median[converged_mask]).any():
                    axes.set_xlim(axes.get_xlim())
            axes.set_title(mpl.escape_text(parameter, 24), fontsize=9)
            axes.set_ylim(len(names) + 0.7, 0.3)
            axes.xaxis.set_major_locator(mpl.MaxNLocator(4))
            if index % column_count:
                axes.set_yticks([])
            elif has_labels:
                axes.set_yticks(positions, [mpl.escape_text(name, 24) for name in names], fontsize=8)
                for label, is_failed in zip(axes.get_yticklabels(), failed_mask, strict=True):
                    label.set_color(mpl.WARNING_COLOUR if is_failed else mpl.FOREGROUND)
            else:
                axes.set_ylabel("row of batch.csv")
        notes = ["Medians and 68% intervals."]
        if failed_mask.any():
            notes.append(f"{failed_mask.sum():,} failed, in red.")
        if len(parameters) < len(quantiles):
            notes.append(f"{len(parameters)} of {len(quantiles):,} parameters.")
        figure.supxlabel(" ".join(notes), fontsize=8, color=mpl.GREY)
