"""Draw the fit and residuals of a MAP estimate, and its robust loss and influence function."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from pgmcli.expr.graph import Array
from pgmcli.report.curves.bands import FitPlot, Mask
from pgmcli.report.figures import fit
from pgmcli.report.figures.common import mpl
from pgmcli.report.figures.common.points import MAX_MARKERS, Legend, draw_data, subsample_rows
from pgmcli.report.figures.fit import BOTTOM_MARGIN, PLOT_HEIGHT
from pgmcli.report.map_estimate.residuals import Loss, Residuals

PANEL_HEIGHT, GAP = 1.3, 0.18  # inches
MIN_Z_LIMIT, MAX_Z_LIMIT, GRID_SIZE = 5.0, 20.0, 800  # an even size excludes the nonsmooth point z = 0


def draw_fit_and_residuals(fit_plot: FitPlot, residuals: Residuals, path: Path, is_failed: bool) -> None:
    bands = tuple(replace(band, name=band.name or "mode") for band in fit_plot.bands)
    fit_plot, legend = replace(fit_plot, bands=bands), Legend()
    with mpl.open_figure(path) as figure, np.errstate(all="ignore"):
        fit_axes, residual_axes = figure.add_axes((0, 0, 1, 1)), figure.add_axes((0, 0, 1, 1))
        fit.draw_data_and_bands(fit_axes, fit_plot, legend)
        if not any(np.isfinite(band.quantiles[0]).any() for band in fit_plot.bands):
            legend.entries = [entry for entry in legend.entries if not entry[1].endswith("% band")]
        _draw_residuals(residual_axes, fit_plot, residuals)
        residual_axes.set_xlim(fit_axes.get_xlim())
        fit_axes.set_xlabel("")
        fit_axes.tick_params(which="both", labelbottom=False)

        fit_bottom = BOTTOM_MARGIN + PANEL_HEIGHT + GAP
        plots = [(fit_axes, fit_bottom, PLOT_HEIGHT), (residual_axes, BOTTOM_MARGIN, PANEL_HEIGHT)]
        fit.arrange_figure(figure, plots, fit_plot, legend, is_failed)


def _draw_residuals(axes: mpl.Axes, fit_plot: FitPlot, residuals: Residuals) -> None:
    label, y = ("residual / scale", residuals.z) if residuals.loss else ("residual", residuals.residual)
    y_error, log_axes = None if residuals.loss else fit_plot.y_error, tuple(set(fit_plot.log_axes) - {"y"})
    plot = replace(fit_plot, y_label=label, y=y, y_error=y_error, x_error=None, bands=(), log_axes=log_axes)
    draw_data(axes, plot, fit.configure_axes(axes, plot, Legend()), Legend())
    axes.axhline(0, color=mpl.get_colour(0), linewidth=1)


def draw_influence(loss: Loss, z: Array, flag_mask: Mask | None, path: Path, is_failed: bool) -> None:
    """Plot `loss` and its influence function, at the median over rows of the shape parameters."""
    z_limit = float(np.clip(1.1 * np.nanmax(abs(z)), MIN_Z_LIMIT, MAX_Z_LIMIT))
    grid = np.linspace(-z_limit, z_limit, GRID_SIZE)
    shapes = {name: np.nanmedian(values, keepdims=True) for name, values in loss.shapes.items()}
    median_loss = Loss(loss.family, shapes)
    name = ", ".join([loss.family.name, *(f"{name} = {value[0]:.3g}" for name, value in shapes.items())])
    outlier_mask = np.zeros(len(z), np.bool_) if flag_mask is None else flag_mask
    row_style: mpl.Style = {"label": "rows", "color": mpl.FOREGROUND, "ms": 3.5, "mew": 0}
    outlier_style = row_style | {"label": "outliers", "color": mpl.WARNING_COLOUR, "ms": 6, "mew": 1.2}
    outlier_style["mfc"] = "none"
    panels = [
        (r"loss $\rho(z)$", Loss.compute_rho, grid**2 / 2),
        (r"influence $\psi(z) = \rho'(z)$", Loss.compute_psi, grid),
    ]
    clipped_count = np.count_nonzero(abs(z) > z_limit)
    clipped_note = f" ({clipped_count:,} outside the axis limits)" if clipped_count else ""
    with mpl.open_figure(path, (7.6, 3.5), "constrained") as figure, np.errstate(all="ignore"):
        for panel_number, (label, function, gaussian_curve) in enumerate(panels, 1):
            axes = figure.add_subplot(1, 2, panel_number)
            curve, row_values = function(median_loss, grid), function(loss, z)
            axes.plot(grid, curve, color=mpl.get_colour(0), label=name)
            axes.plot(grid, gaussian_curve, "--", color=mpl.GREY, linewidth=1, label="normal")
            for mask, style in ((~outlier_mask, row_style), (outlier_mask, outlier_style)):
                if len(rows := subsample_rows(np.flatnonzero(mask & (abs(z) <= z_limit)), MAX_MARKERS)):
                    axes.plot(z[rows], row_values[rows], "o", **style)
            y_max = max(1.3 * float(curve[np.isfinite(curve)].max(initial=0)), 2)
            axes.set(xlim=(-z_limit, z_limit), xlabel=f"z = residual / scale{clipped_note}")
            axes.set(ylim=(-y_max if gaussian_curve[0] < 0 else -0.04 * y_max, y_max), ylabel=label)
            axes.tick_params(direction="in", top=True, right=True)
        figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
        if is_failed:
            figure.suptitle(mpl.FAILURE_WARNING, **mpl.WARNING_STYLE)
