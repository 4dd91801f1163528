"""Draw the corner plot: a histogram per primary parameter, and 68% and 95% regions per pair.

The `corner` package is not used because it is too slow: it takes 2 s to import if ArviZ is installed, and
builds an Axes for every panel of the grid.
"""

from itertools import combinations
from pathlib import Path

import contourpy
import numpy as np

from pgmcli.expr.graph import Array
from pgmcli.infer.posterior import Posterior
from pgmcli.report.figures.common import mpl, panel_grid
from pgmcli.report.figures.common.panel_grid import LINE_HEIGHT, MARGIN, Panel, PanelGrid, open_panel_grid
from pgmcli.report.figures.common.parameters import PlotParameter, prepare_parameters
from pgmcli.report.figures.common.scale import format_power_of_ten
from pgmcli.report.text.formatting import format_median_and_errors

CREDIBLE_LEVELS = (0.95, 0.68)
GRID_SIZE = 56  # bins per axis of the density estimate
GAP, TITLE_HEIGHT = 0.07, 0.42
LIGHT_BLUE, MEDIUM_BLUE, DARK_BLUE = "#c9dff0", "#6fa8d2", "#0b4f80"
MAX_TOTAL_DRAWS, MAX_DRAWS, MAX_TOTAL_POINTS, MAX_PANEL_POINTS = 8_000_000, 200_000, 60_000, 1_500
IndexPair = tuple[int, int]


def draw_corner(posterior: Posterior, path: Path) -> None:
    parameters, notes = prepare_parameters(posterior)
    count = len(parameters)
    panel_size = 2.6 if count == 1 else float(np.clip(6.4 / max(count, 1), 1.15, 2.0))
    tick_width = panel_grid.measure_tick_labels([parameter.scale for parameter in parameters])
    label_rows = max((_format_axis_label(parameter).count("\n") + 1 for parameter in parameters), default=0)
    bottom = MARGIN + LINE_HEIGHT * label_rows + 0.08 + tick_width
    left = 0.3 if count == 1 else bottom
    stride = panel_size + GAP

    def make_panel(column: int, row: int) -> Panel:
        return Panel(left + column * stride, bottom + (count - 1 - row) * stride, panel_size, panel_size)

    height = bottom + count * stride + TITLE_HEIGHT if count else 0
    with open_panel_grid(path, left + count * stride + 0.25, height, posterior, notes) as grid:
        for index, parameter in enumerate(parameters):
            _draw_histogram(grid, make_panel(index, index), parameter)
            bottom_panel, left_panel = make_panel(index, count - 1), make_panel(0, index)
            label, font_size = _format_axis_label(parameter), _compute_font_size(parameter, panel_size)
            is_rotated = count > 1 or len(parameter.scale.ticks) > 5
            grid.draw_x_tick_labels(bottom_panel, parameter.scale, is_rotated)
            x, y = bottom_panel.left + panel_size / 2, bottom - tick_width - 0.08
            grid.draw_text(x, y, label, size=font_size, ha="center", va="top")
            if index:
                grid.draw_y_tick_labels(left_panel, parameter.scale)
                x, y = left - tick_width - 0.08, left_panel.bottom + panel_size / 2
                grid.draw_text(x, y, label, size=font_size, rotation=90, ha="right", va="center", ma="center")
        if count > 1:
            _draw_pairs(grid, parameters, {pair: make_panel(*pair) for pair in combinations(range(count), 2)})
            _draw_legend(grid, make_panel(count - 1, 0), parameters)


def _format_axis_label(parameter: PlotParameter) -> str:
    unit = parameter.unit and f"[{parameter.unit}]"
    single_line = f"{parameter.label} {unit}".strip()
    lines = [single_line] if mpl.estimate_text_length(single_line) <= 18 else [parameter.label, unit]
    return "\n".join(line for line in (*lines, parameter.scale.note) if line)


def _compute_font_size(parameter: PlotParameter, panel_size: float) -> float:
    max_length = max(map(mpl.estimate_text_length, _format_axis_label(parameter).split("\n")))
    return min(9.5, 125 * panel_size / max(max_length, 1))


def _draw_histogram(grid: PanelGrid, panel: Panel, parameter: PlotParameter) -> None:
    counts = parameter.compute_histogram(parameter.fractions)
    outline = panel.to_inches(*panel_grid.make_step_outline(counts / (1.08 * max(counts.max(), 1))))
    grid.draw_polygons([outline], facecolor=LIGHT_BLUE, edgecolor=DARK_BLUE, linewidth=0.9)
    grid.draw_border(panel, parameter.scale, None)
    centre_x, top = panel.left + panel.width / 2, panel.bottom + panel.height
    title_offset = 0.07
    if parameter.interval is not None and not parameter.scale.value_count:
        lines = [panel.to_inches(x, [0, 1]) for x in parameter.scale.to_fractions(parameter.interval)]
        grid.draw_lines(lines, color=DARK_BLUE, linewidth=0.6, linestyle=["--", "-", "--"], zorder=3)
        _draw_estimate(grid, panel, parameter.interval)
        title_offset = 0.28
    font_size = _compute_font_size(parameter, panel.width)
    grid.draw_text(centre_x, top + title_offset, parameter.label, size=font_size, ha="center")


def _draw_estimate(grid: PanelGrid, panel: Panel, interval: Array) -> None:
    """Draw the median and stacked errors of `interval`, positioned manually since mathtext is slow."""
    (value, plus, minus), exponent = format_median_and_errors(*interval.tolist())
    factor = f" ×{format_power_of_ten(exponent)}" if exponent else ""
    widths_ems = [0.62 * len(value), 0.46 * (max(len(plus), len(minus)) + 1.5), 0.56 * len(factor)]
    font_size = min(9.0, 72 * panel.width / sum(widths_ems))
    em = font_size / 72
    x = panel.left + (panel.width - sum(widths_ems) * em) / 2 + widths_ems[0] * em
    y = panel.bottom + panel.height + 0.09
    grid.draw_text(x, y, value.replace("-", "−"), size=font_size, ha="right")
    grid.draw_text(x + 0.1 * em, y + 0.45 * em, f"+{plus}", size=0.72 * font_size)
    grid.draw_text(x + 0.1 * em, y - 0.3 * em, f"−{minus}", size=0.72 * font_size)
    grid.draw_text(x + widths_ems[1] * em, y, factor, size=font_size)


def _draw_pairs(grid: PanelGrid, parameters: list[PlotParameter], panels: dict[IndexPair, Panel]) -> None:
    rng = np.random.default_rng(0)
    draw_count = parameters[0].fractions.size
    sample_size = min(draw_count, MAX_DRAWS, MAX_TOTAL_DRAWS // len(panels))
    indices = rng.choice(draw_count, sample_size, replace=False)
    draws = [parameter.fractions.ravel()[indices] for parameter in parameters]
    for parameter, fractions in zip(parameters, draws, strict=True):
        if parameter.scale.value_count:  # jitter discrete values, so that density shows their probability
            fractions += rng.uniform(-0.35, 0.35, len(indices)) / parameter.scale.value_count

    max_points = min(MAX_PANEL_POINTS, MAX_TOTAL_POINTS // len(panels))
    layers: tuple[list[mpl.Outline], ...] = ([], [])
    point_arrays = []
    for (column, row), panel in panels.items():
        x_scale, y_scale = parameters[column].scale, parameters[row].scale
        grid.draw_border(panel, x_scale, y_scale)
        x, y = draws[column], draws[row]
        if x_scale.value_count or y_scale.value_count:
            points = np.column_stack([x, y])[(abs(x - 0.5) <= 0.5) & (abs(y - 0.5) <= 0.5)][:MAX_PANEL_POINTS]
        else:
            regions, points = compute_credible_regions(x, y)
            points = points[: max_points // 2]
            for layer, contours in zip(layers, regions, strict=True):
                outlines = [mpl.Outline(panel.to_inches(*contour.T), closed=True) for contour in contours]
                layer.append(mpl.Outline.make_compound_path(*outlines))
        point_arrays.append(panel.to_inches(*points.T))
    style = {"ls": "", "marker": "o", "ms": 1.2, "mew": 0, "color": DARK_BLUE, "alpha": 0.35}
    grid.draw_artist(mpl.Line2D, *np.concatenate(point_arrays).T, zorder=1, rasterized=True, **style)
    for layer, colour in zip(layers, (LIGHT_BLUE, MEDIUM_BLUE), strict=True):
        grid.draw_artist(mpl.PathCollection, layer, facecolor=colour, edgecolor=DARK_BLUE, lw=0.6, zorder=2)


def _draw_legend(grid: PanelGrid, panel: Panel, parameters: list[PlotParameter]) -> None:
    if sum(not parameter.scale.value_count for parameter in parameters) < 2:
        return
    for row, (colour, text) in enumerate([(MEDIUM_BLUE, "68%"), (LIGHT_BLUE, "95%")], start=1):
        swatch = Panel(panel.left + panel.width - 0.6, panel.bottom + panel.height - 0.19 * row, 0.22, 0.12)
        outline = swatch.to_inches([0, 1, 1, 0], [0, 0, 1, 1])
        grid.draw_polygons([outline], facecolor=colour, edgecolor=DARK_BLUE, linewidth=0.6)
        grid.draw_text(swatch.left + 0.29, swatch.bottom + 0.015, text, size=8.5)


def compute_credible_regions(x: Array, y: Array) -> tuple[list[list[Array]], Array]:
    """Return highest-density contours on the unit square per `CREDIBLE_LEVELS`, and the draws outside."""
    in_range_mask = (abs(x - 0.5) <= 0.5) & (abs(y - 0.5) <= 0.5)
    finite_count = np.count_nonzero(np.isfinite(x + y))
    x, y = x[in_range_mask], y[in_range_mask]
    if x.size < 100 or x.std() == 0:
        return [[] for _ in CREDIBLE_LEVELS], np.column_stack([x, y])

    # Smoothing would widen a narrow ridge, so strongly correlated draws are first decorrelated by a shear.
    (x_variance, covariance), (_, y_variance) = np.cov(x, y)
    slope = covariance / x_variance if covariance**2 > 0.6 * x_variance * y_variance else 0.0
    residual = y - slope * x
    low, span = (residual.min(), max(np.ptp(residual), 1e-6)) if slope else (0.0, 1.0)
    fractions = np.stack([x, (residual - low) / span])
    column, row = np.minimum((fractions * GRID_SIZE).astype(np.intp), GRID_SIZE - 1)
    counts = np.bincount(row * GRID_SIZE + column, minlength=GRID_SIZE**2).reshape(GRID_SIZE, GRID_SIZE)
    density = _make_smoothing_matrix(row) @ counts @ _make_smoothing_matrix(column).T

    # Each level is set by the draws that it encloses, so smoothing does not inflate the regions.
    draw_densities = density[row, column]
    tail_probabilities = [max(0.0, 1 - mass * finite_count / x.size) for mass in CREDIBLE_LEVELS]
    levels = np.quantile(draw_densities, tail_probabilities)

    # Extend the outer bins to the boundary, and pad with zeros so that every contour is closed.
    grid = np.concatenate([[-1e-9, 0], (np.arange(GRID_SIZE) + 0.5) / GRID_SIZE, [1, 1 + 1e-9]])
    padded_density = np.pad(np.pad(density, 1, "edge"), 1)
    generator = contourpy.contour_generator(grid, grid, padded_density, line_type="Separate")

    def invert_shear(contour: Array) -> Array:
        return np.column_stack([contour[:, 0], low + span * contour[:, 1] + slope * contour[:, 0]])

    regions = [[invert_shear(np.asarray(contour)) for contour in generator.lines(level)] for level in levels]
    return regions, np.column_stack([x, y])[draw_densities < levels[0]]


def _make_smoothing_matrix(bin_indices: np.ndarray) -> Array:
    """Return a row-normalised Gaussian kernel matrix, with a clipped Scott (1992) bandwidth."""
    q16, q84 = np.quantile(bin_indices[:: len(bin_indices) // 1000 + 1], [0.16, 0.84])
    bandwidth = np.clip((q84 - q16) / 2 * len(bin_indices) ** (-1 / 6), 0.7, 2.5)
    kernel = np.exp(-0.5 * (np.subtract.outer(np.arange(GRID_SIZE), np.arange(GRID_SIZE)) / bandwidth) ** 2)
    return kernel / kernel.sum(axis=1, keepdims=True)
