"""Draw the fit figure: the data, the credible bands of the curve, and the outliers."""

import math
import textwrap
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from pgmcli.expr.graph import Array
from pgmcli.report.curves.bands import CredibleBand, FitPlot, Indices
from pgmcli.report.figures.common import mpl
from pgmcli.report.figures.common.mpl import FAILURE_WARNING, escape_text, format_label
from pgmcli.report.figures.common.points import MAX_ERROR_BARS, MAX_POINTS, Legend, draw_data, subsample_rows
from pgmcli.report.figures.common.scale import pad_limits

WIDTH, PLOT_HEIGHT, ROW_HEIGHT = 6.6, 3.7, 0.2  # all lengths are in inches
LEFT_MARGIN, RIGHT_MARGIN, BOTTOM_MARGIN = 0.9, 0.25, 0.58
PLOT_WIDTH = WIDTH - LEFT_MARGIN - RIGHT_MARGIN
MAX_SHADED_BANDS = 16
LINE_STYLES = ("-", "--", ":", "-.")

AxesPlacement = tuple[mpl.Axes, float, float]  # (axes, bottom, height), in inches


def draw_fit(fit_plot: FitPlot, path: Path, is_failed: bool = False) -> None:
    with mpl.open_figure(path) as figure, np.errstate(all="ignore"):
        axes, legend = figure.add_axes((0, 0, 1, 1)), Legend()
        draw_data_and_bands(axes, fit_plot, legend)
        arrange_figure(figure, [(axes, BOTTOM_MARGIN, PLOT_HEIGHT)], fit_plot, legend, is_failed)


def draw_data_and_bands(axes: mpl.Axes, fit_plot: FitPlot, legend: Legend) -> None:
    rows = configure_axes(axes, fit_plot, legend)
    if fit_plot.excluded_row_count:
        legend.notes.append(f"rows excluded by `when`, and not shown: {fit_plot.excluded_row_count:,}")
    draw_data(axes, fit_plot, rows, legend)
    _draw_bands(axes, fit_plot, legend, is_above_data=len(rows) > MAX_ERROR_BARS)


def arrange_figure(
    figure: mpl.Figure, plots: Sequence[AxesPlacement], fit_plot: FitPlot, legend: Legend, is_failed: bool
) -> None:
    """Position `plots` and stack the legend and headings above them, so that no data are covered."""
    height = max(bottom + size for _, bottom, size in plots) + 0.17  # clears the y axis's offset text
    height += _draw_legend(figure, legend, height)
    note_lines = textwrap.wrap("; ".join(legend.notes).capitalize(), 100)
    style: mpl.Style = {"size": 7.5, "color": mpl.GREY}
    headings = [(line, style) for line in note_lines[::-1]]
    if fit_plot.title:
        headings.append((escape_text(fit_plot.title, 68), {"size": 10.5}))
    if is_failed:
        headings.append((FAILURE_WARNING, mpl.WARNING_STYLE))
    for text, style in headings:  # from bottom to top
        figure.text(LEFT_MARGIN, height + 0.02, text, transform=figure.dpi_scale_trans, **style)
        height += ROW_HEIGHT
    height += 0.06
    figure.set_size_inches(WIDTH, height)
    for axes, bottom, plot_height in plots:
        axes.set_position((LEFT_MARGIN / WIDTH, bottom / height, PLOT_WIDTH / WIDTH, plot_height / height))


def configure_axes(axes: mpl.Axes, fit_plot: FitPlot, legend: Legend) -> Indices:
    """Set the scales, limits and labels of `axes`, and return the rows within the limits."""
    is_log_x, is_log_y = "x" in fit_plot.log_axes, "y" in fit_plot.log_axes
    finite_mask = np.isfinite(fit_plot.x) & np.isfinite(fit_plot.y)
    x, y = fit_plot.x[finite_mask], fit_plot.y[finite_mask]

    def compute_bar_ends(centres: Array, error: Array | None) -> list[Array]:
        if error is None or len(centres) > MAX_ERROR_BARS:
            return []
        return [centres - error[finite_mask], centres + error[finite_mask]]

    band_x, band_y = [band.x for band in fit_plot.bands], [band.quantiles.ravel() for band in fit_plot.bands]
    x_min, x_max = _compute_limits([x, *band_x], compute_bar_ends(x, fit_plot.x_error), is_log_x)
    y_min, y_max = _compute_limits([y], [*compute_bar_ends(y, fit_plot.y_error), *band_y], is_log_y)
    axes.set(xscale="log" if is_log_x else "linear", yscale="log" if is_log_y else "linear")
    axes.set(xlim=(x_min, x_max), ylim=(y_min, y_max))
    if not is_log_x and np.array_equal(x, np.round(x)) and x_max - x_min > 2:
        axes.locator_params(axis="x", integer=True)
    axes.tick_params(which="both", direction="in", top=True, right=True, labelsize=8.5)
    axes.set_xlabel(format_label(fit_plot.x_label, 70), size=10)
    axes.set_ylabel(format_label(fit_plot.y_label, 48), size=10)

    in_range_mask = (x >= x_min) & (x <= x_max) & (y >= y_min) & (y <= y_max)
    if clipped_count := np.count_nonzero(~in_range_mask):
        legend.notes.append(f"points outside the axis limits: {clipped_count:,}")
    return np.flatnonzero(finite_mask)[in_range_mask]


def _compute_limits(required: list[Array], optional: list[Array], is_log: bool) -> tuple[float, float]:
    """Return limits covering the `required` values, except extreme tails, and nearby `optional` ones."""

    def transform_values(arrays: list[Array]) -> Array:
        values = np.log10(np.concatenate(arrays)) if is_log else np.concatenate(arrays)
        return values[np.isfinite(values)]

    values = transform_values(required)
    if values.size == 0 or values.min() == values.max():
        values = transform_values(required + optional)
    low, high = (float(values.min()), float(values.max())) if values.size else (0.0, 1.0)
    if values.size and len(required[0]) > MAX_POINTS:
        q01, q99 = np.quantile(values, [0.01, 0.99]).tolist()
        if q99 > q01:
            low, high = max(low, q01 - (q99 - q01)), min(high, q99 + (q99 - q01))
    max_extension = 0.4 * (high - low)
    clipped = transform_values([np.empty(0), *optional]).clip(low - max_extension, high + max_extension)
    low, high = pad_limits(float(clipped.min(initial=low)), float(clipped.max(initial=high)))
    return (10**low, 10**high) if is_log else (low, high)


def _draw_bands(axes: mpl.Axes, fit_plot: FitPlot, legend: Legend, is_above_data: bool) -> None:
    """Draw each band in its group's colour with a distinct line style, or else in a distinct colour."""
    is_shaded = len(fit_plot.bands) <= MAX_SHADED_BANDS
    styles: dict[tuple[str, bool], mpl.Style] = {}  # keyed by name and whether the band has a group
    for band in fit_plot.bands:
        if band.group is None:
            colour = mpl.get_colour(len(fit_plot.groups) + len(styles))
            style = styles.setdefault((band.name, False), {"color": colour})
        else:
            style = {"color": mpl.GREY, "linestyle": LINE_STYLES[len(styles) % len(LINE_STYLES)]}
            style = styles.setdefault((band.name, True), style) | {"color": mpl.get_colour(band.group)}
        _draw_band(axes, band, style, is_shaded, is_above_data)
    for (name, _), style in list(styles.items())[: len(mpl.PALETTE)]:
        legend.entries.append((mpl.Line2D([], [], **style), name or "posterior median"))
    if fit_plot.bands and is_shaded:
        colour = next(iter(styles.values()))["color"] if len(styles) == 1 else mpl.GREY
        for alpha, name in ((0.4, "68% band"), (0.18, "95% band")):
            legend.entries.append((mpl.Patch(color=colour, alpha=alpha, linewidth=0), name))


def _draw_band(axes: mpl.Axes, band: CredibleBand, style: mpl.Style, is_shaded: bool, is_dense: bool) -> None:
    order = np.argsort(band.x, kind="stable")
    if not band.is_connected:
        order = subsample_rows(order, MAX_POINTS)
    elif len(order) > MAX_POINTS:
        order = order[np.linspace(0, len(order) - 1, MAX_POINTS).astype(np.intp)]
    x, (q025, q16, median, q84, q975) = band.x[order], band.quantiles[:, order]
    layer_style: mpl.Style = {"zorder": 4 if is_dense else 2, "rasterized": len(x) > MAX_ERROR_BARS}
    line_width = float(np.clip(250 / max(len(x), 1), 0.5, 5))
    for low, high, alpha in ((q025, q975, 0.18), (q16, q84, 0.27)) if is_shaded else ():
        if band.is_connected:
            axes.fill_between(x, low, high, color=style["color"], alpha=alpha, linewidth=0, **layer_style)
        else:
            axes.vlines(x, low, high, color=style["color"], alpha=alpha, linewidth=line_width, **layer_style)
    if not band.is_connected:
        axes.plot(x, median, "_", color=style["color"], markersize=line_width + 1, **layer_style)
        return
    if is_dense and is_shaded:  # a white outline keeps the line visible over dense data
        axes.plot(x, median, color="white", linewidth=2.4, **layer_style)
    axes.plot(x, median, linewidth=1.4 if is_shaded else 0.6, **style, **layer_style)


def _draw_legend(figure: mpl.Figure, legend: Legend, bottom: float) -> float:
    """Draw `legend` at `bottom`, and return its height in inches."""
    if not legend.entries:
        return 0.0
    # The space keeps matplotlib from skipping a label that starts with an underscore.
    labels = [f" {escape_text(name, 60)}" for _, name in legend.entries]
    widths = [0.36 + 0.062 * len(label) for label in labels]
    column_count = len(labels) if sum(widths) < PLOT_WIDTH else int(PLOT_WIDTH / max(widths))
    style: mpl.Style = {"loc": "lower left", "frameon": False, "fontsize": 8, "handlelength": 1.5}
    style |= {"borderpad": 0, "borderaxespad": 0, "handletextpad": 0.2, "columnspacing": 1.4}
    style |= {"bbox_to_anchor": (LEFT_MARGIN, bottom), "bbox_transform": figure.dpi_scale_trans}
    figure.legend([handle for handle, _ in legend.entries], labels, ncols=column_count, **style)
    return 0.17 * math.ceil(len(labels) / column_count) + 0.06
