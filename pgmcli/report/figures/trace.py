"""Draw the trace plot: each primary parameter against the step, with a histogram per chain.

An ensemble's walkers are stored consecutively, so they are reshaped to `[walker, step]`. Each ensemble shows
its median, its central 68% band, and the traces of the walkers with the lowest and highest mean.
"""

import math
from pathlib import Path

import numpy as np

from pgmcli.expr.graph import Array
from pgmcli.infer.posterior import Posterior
from pgmcli.report.figures.common import mpl, panel_grid
from pgmcli.report.figures.common.panel_grid import LINE_HEIGHT, MARGIN, Panel, PanelGrid, open_panel_grid
from pgmcli.report.figures.common.parameters import PlotParameter, prepare_parameters
from pgmcli.report.figures.common.scale import make_count_scale

TRACE_WIDTH, HISTOGRAM_WIDTH, HEIGHT = 5.2, 0.9, 0.95
GAP, TITLE_HEIGHT, AXIS_HEIGHT, LEGEND_HEIGHT = 0.07, 0.26, 0.5, 0.16
MAX_ROWS, MAX_STEPS = 11, 400


def draw_trace(posterior: Posterior, path: Path) -> None:
    parameters, notes = prepare_parameters(posterior)
    if not parameters:
        with open_panel_grid(path, 0, 0, posterior, notes):
            return
    chain_count, draw_count = parameters[0].fractions.shape
    walker_count = posterior.walker_count if draw_count % posterior.walker_count == 0 else 1
    step_count = draw_count // walker_count
    step_scale = make_count_scale(step_count)
    steps = np.unique(np.linspace(0, step_count - 1, MAX_STEPS).round().astype(np.intp))

    column_count = math.ceil(len(parameters) / MAX_ROWS)
    row_count = math.ceil(len(parameters) / column_count)
    left = MARGIN + panel_grid.measure_tick_labels([parameter.scale for parameter in parameters])
    column_width = left + TRACE_WIDTH + GAP + HISTOGRAM_WIDTH + MARGIN
    top = AXIS_HEIGHT + row_count * (HEIGHT + TITLE_HEIGHT)
    height = top + LEGEND_HEIGHT * (1 + (walker_count > 1))
    with open_panel_grid(path, column_count * column_width, height, posterior, notes) as grid:
        _draw_legend(grid, left, top, chain_count, walker_count)
        for index, parameter in enumerate(parameters):
            column, row = divmod(index, row_count)
            x, y = left + column * column_width, top - (row + 1) * (HEIGHT + TITLE_HEIGHT)
            panel = Panel(x, y, TRACE_WIDTH, HEIGHT)
            traces = parameter.fractions.reshape(chain_count, walker_count, step_count)[:, :, steps]
            _draw_traces(grid, panel, step_scale.to_fractions(steps + 1.0), np.clip(traces, 0, 1))
            _draw_histograms(grid, Panel(x + TRACE_WIDTH + GAP, y, HISTOGRAM_WIDTH, HEIGHT), parameter)
            grid.draw_border(panel, step_scale, parameter.scale)
            grid.draw_y_tick_labels(panel, parameter.scale)
            unit, note = parameter.unit, parameter.scale.note
            title = " ".join(filter(None, (parameter.label, unit and f"[{unit}]", note and f" ({note})")))
            grid.draw_text(x, y + HEIGHT + 0.06, title)
            if row == row_count - 1 or index == len(parameters) - 1:
                grid.draw_x_tick_labels(panel, step_scale, is_rotated=False)
                grid.draw_text(x + TRACE_WIDTH / 2, y - 0.34, "step after warm-up", ha="center")


def _list_chain_colours(chain_count: int) -> list[str]:
    return [mpl.get_colour(chain) for chain in range(chain_count)]


def _draw_legend(grid: PanelGrid, x: float, y: float, chain_count: int, walker_count: int) -> None:
    if walker_count > 1:
        text = "Bold: their median. Shaded: their central 68%. Faint: two extremes."
        grid.draw_text(x, y + 0.02, f"{walker_count} walkers each. {text}", size=7.5, color=mpl.GREY)
        y += LINE_HEIGHT
    for chain, colour in enumerate(mpl.PALETTE[:chain_count]):
        grid.draw_text(x + 0.68 * chain, y + 0.02, f"chain {chain}", size=8, color=colour, weight="bold")


def _draw_traces(grid: PanelGrid, panel: Panel, x: Array, traces: Array) -> None:
    """Draw `traces`, `[chain, walker, step]`, at the axis fractions `x`."""
    chain_count, walker_count, _ = traces.shape
    style = {"color": _list_chain_colours(chain_count), "rasterized": True}
    if walker_count == 1:
        grid.draw_lines(list(panel.to_inches(x, traces[:, 0])), linewidth=0.5, alpha=0.7, **style)
        return

    # A stuck walker has an extreme mean, but is not visible in the quantiles.
    means, chains = np.nan_to_num(traces, nan=0.5).mean(axis=2), np.arange(chain_count)
    extremes = np.concatenate([traces[chains, means.argmin(axis=1)], traces[chains, means.argmax(axis=1)]])
    grid.draw_lines(list(panel.to_inches(x, extremes)), linewidth=0.35, alpha=0.4, **style)

    sorted_traces, finite_counts = np.sort(traces, axis=1), np.isfinite(traces).sum(axis=1, keepdims=True)
    ranks = ((level * finite_counts).astype(np.intp) for level in (0.16, 0.5, 0.84))
    low, median, high = (np.take_along_axis(sorted_traces, rank, axis=1)[:, 0] for rank in ranks)
    bands = list(panel.to_inches(np.concatenate([x, x[::-1]]), np.concatenate([low, high[:, ::-1]], axis=1)))
    grid.draw_polygons(bands, facecolor=style["color"], linewidth=0, alpha=0.15, zorder=2, rasterized=True)
    grid.draw_lines(list(panel.to_inches(x, median)), linewidth=0.9, zorder=3, **style)


def _draw_histograms(grid: PanelGrid, panel: Panel, parameter: PlotParameter) -> None:
    counts = np.array([parameter.compute_histogram(chain) for chain in parameter.fractions])
    heights = counts / (1.08 * max(counts.max(), 1))
    outlines = [panel.to_inches(*panel_grid.make_step_outline(row)[::-1]) for row in heights]
    grid.draw_lines(outlines, color=_list_chain_colours(len(counts)), linewidth=0.7, zorder=4)
    grid.draw_border(panel, None, parameter.scale)
