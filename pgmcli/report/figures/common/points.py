"""Draw the data of the fit figure: points or their density, error bars, limits and outliers."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pgmcli.report.curves.bands import FitPlot, Indices, Mask, select_mask_rows
from pgmcli.report.figures.common import mpl

MAX_POINTS = 3_000  # more points are drawn as a density
MAX_ERROR_BARS, SAMPLED_ERROR_BARS, MAX_MARKERS = 500, 40, 400
DENSITY_BINS = (240, 160)
DENSITY_RGB, OUTLIER_RGB = np.array([0.15, 0.15, 0.15]), np.array([0.84, 0.24, 0.0])


@dataclass
class Legend:
    """The legend entries, and the notes displayed above them."""

    entries: list[tuple[Any, str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def subsample_rows(rows: Indices, max_count: int) -> Indices:
    return rows if len(rows) <= max_count else np.random.default_rng(0).choice(rows, max_count, replace=False)


def draw_data(axes: mpl.Axes, fit_plot: FitPlot, rows: Indices, legend: Legend) -> None:
    upper_mask = select_mask_rows(fit_plot.upper_limit_mask, rows)
    lower_mask = select_mask_rows(fit_plot.lower_limit_mask, rows)
    outlier_mask = select_mask_rows(fit_plot.outlier_mask, rows)
    is_measured = ~(upper_mask | lower_mask)
    measured_rows = rows[is_measured]
    _add_group_entries(fit_plot, legend)
    shade_outliers = len(measured_rows) > MAX_POINTS and np.count_nonzero(outlier_mask) > MAX_MARKERS
    if len(measured_rows) > MAX_POINTS:
        _draw_density(axes, fit_plot, measured_rows, outlier_mask[is_measured] & shade_outliers, legend)
        if fit_plot.group_indices is not None:
            _draw_points(axes, fit_plot, subsample_rows(measured_rows, MAX_POINTS), legend)
            legend.notes.append(f"groups are shown for {MAX_POINTS:,} randomly sampled points")
    elif len(measured_rows):
        _draw_points(axes, fit_plot, measured_rows, legend)
        _draw_error_bars(axes, fit_plot, measured_rows, legend)
    _draw_limits(axes, fit_plot, rows[upper_mask], -1, legend)
    _draw_limits(axes, fit_plot, rows[lower_mask], 1, legend)
    if shade_outliers:
        handle = mpl.Patch(color=mpl.WARNING_COLOUR, alpha=0.5, lw=0)
        legend.entries.append((handle, f"{outlier_mask.sum():,} outliers"))
    elif outlier_mask.any():
        size, edge_width = (10, 1.2) if outlier_mask.sum() <= 40 else (5, 0.6)
        style: mpl.Style = {"color": mpl.WARNING_COLOUR, "ms": size, "mew": edge_width, "mfc": "none"}
        x, y = fit_plot.x[rows[outlier_mask]], fit_plot.y[rows[outlier_mask]]
        legend.entries.append((axes.plot(x, y, "o", zorder=3.5, **style)[0], "outlier"))


def _add_group_entries(fit_plot: FitPlot, legend: Legend) -> None:
    if len(fit_plot.groups) > len(mpl.PALETTE):
        legend.notes.append(f"{len(fit_plot.groups):,} groups share {len(mpl.PALETTE)} colours")
        return
    for index, name in enumerate(fit_plot.groups):
        legend.entries.append((mpl.Line2D([], [], marker="o", ms=4, color=mpl.get_colour(index)), name))


def _group_by_colour(fit_plot: FitPlot, rows: Indices) -> list[tuple[str, Indices]]:
    if fit_plot.group_indices is None:
        return [(mpl.FOREGROUND, rows)]
    indices = fit_plot.group_indices[rows] % len(mpl.PALETTE)
    return [(mpl.get_colour(index), rows[indices == index]) for index in np.unique(indices).tolist()]


def _draw_points(axes: mpl.Axes, fit_plot: FitPlot, rows: Indices, legend: Legend) -> None:
    marker_size = float(np.clip(11 / len(rows) ** 0.28, 1.5, 4))
    style: mpl.Style = {"ms": marker_size, "mew": 0, "zorder": 3, "rasterized": len(rows) > MAX_ERROR_BARS}
    for colour, group_rows in _group_by_colour(fit_plot, rows):
        (handle,) = axes.plot(fit_plot.x[group_rows], fit_plot.y[group_rows], "o", color=colour, **style)
    if fit_plot.group_indices is None:
        legend.entries.append((handle, "data"))


def _draw_error_bars(axes: mpl.Axes, fit_plot: FitPlot, rows: Indices, legend: Legend) -> None:
    if len(rows) > MAX_ERROR_BARS and (fit_plot.x_error is not None or fit_plot.y_error is not None):
        rows = subsample_rows(rows, SAMPLED_ERROR_BARS)
        legend.notes.append(f"error bars on {len(rows)} randomly sampled points")
    style: mpl.Style = {"linewidth": 0.7, "alpha": 0.75 if len(rows) < 100 else 0.35, "zorder": 2.5}
    (x_min, _), (y_min, _) = axes.get_xlim(), axes.get_ylim()  # bars must end above 0 on a log scale
    for colour, group_rows in _group_by_colour(fit_plot, rows):
        x, y = fit_plot.x[group_rows], fit_plot.y[group_rows]
        if fit_plot.y_error is not None:
            error = fit_plot.y_error[group_rows]
            axes.vlines(x, np.maximum(y - error, y_min), y + error, colour, **style)
        if fit_plot.x_error is not None:
            error = fit_plot.x_error[group_rows]
            axes.hlines(y, np.maximum(x - error, x_min), x + error, colour, **style)


def _draw_limits(axes: mpl.Axes, fit_plot: FitPlot, rows: Indices, direction: int, legend: Legend) -> None:
    """Draw a bar at each censoring limit in `rows`, with an arrow along `direction` (1 is up)."""
    if len(rows) == 0:
        return
    strokes = [[(-0.25, 0), (0.25, 0)], [(0, 0), (0, 1)], [(-0.22, 0.65), (0, 1), (0.22, 0.65)]]
    arrow = mpl.Outline.make_compound_path(*(mpl.Outline(np.array(s) * (1, direction)) for s in strokes))
    style: mpl.Style = {"marker": arrow, "linestyle": "", "mew": 0.8, "mfc": "none", "zorder": 3}
    sampled_rows = subsample_rows(rows, MAX_MARKERS)
    marker_size = 20 if len(sampled_rows) <= 40 else 12
    for colour, group_rows in _group_by_colour(fit_plot, sampled_rows):
        axes.plot(fit_plot.x[group_rows], fit_plot.y[group_rows], color=colour, ms=marker_size, **style)
    name = "lower limit" if direction > 0 else "upper limit"
    style["marker"] = mpl.Outline(np.asarray(arrow.vertices) - (0, direction / 2), arrow.codes)  # centred
    legend.entries.append((mpl.Line2D([], [], color=mpl.FOREGROUND, markersize=8, **style), name))
    if len(sampled_rows) < len(rows):
        legend.notes.append(f"{len(sampled_rows):,} of {len(rows):,} {name}s drawn")


def _draw_density(axes: mpl.Axes, fit_plot: FitPlot, rows: Indices, outliers: Mask, legend: Legend) -> None:
    """Draw a 2-D histogram of `rows` that shows single points, reddened by the outlier fraction."""
    data_to_axes = axes.transScale + axes.transLimits
    fractions = np.asarray(data_to_axes.transform(np.column_stack([fit_plot.x[rows], fit_plot.y[rows]])))
    column, row = (np.clip(fractions, 0, 1 - 1e-9) * DENSITY_BINS).astype(np.intp).T
    x_bins, y_bins = DENSITY_BINS
    bins = row * x_bins + column
    counts = np.bincount(bins, None, x_bins * y_bins).reshape(y_bins, x_bins, 1).astype(np.float64)
    outlier_counts = np.bincount(bins, outliers, counts.size).reshape(counts.shape)
    rgb = DENSITY_RGB + (OUTLIER_RGB - DENSITY_RGB) * outlier_counts / np.maximum(counts, 1)
    opacity = np.where(counts, 0.2 + 0.6 * np.log(np.maximum(counts, 1)) / math.log(max(counts.max(), 2)), 0)
    style: mpl.Style = {"aspect": "auto", "origin": "lower", "interpolation": "nearest"}
    axes.imshow(1 - opacity * (1 - rgb), extent=(0, 1, 0, 1), transform=axes.transAxes, **style)
    legend.entries.append((mpl.Patch(color="#999999", lw=0), f"{len(rows):,} points"))
    legend.notes.append("shading shows the density of points, on a log scale")
