"""Draw many small panels on one figure, with coordinates in inches.

A matplotlib Axes takes over 10 ms to build and draw, and a corner plot of 30 parameters has 465 panels. A
panel is therefore only a rectangle, and all borders and ticks form one line collection.
"""

import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pgmcli.expr.graph import Array
from pgmcli.infer.posterior import Posterior
from pgmcli.report.figures.common import mpl
from pgmcli.report.figures.common.scale import AxisScale

TICK_LENGTH, TICK_GAP, TICK_FONT_SIZE = 0.04, 0.04, 7.5
LINE_HEIGHT, CHARACTER_WIDTH, MARGIN = 0.16, 0.068, 0.12
MIN_NOTE_WIDTH = 4.0


@dataclass(frozen=True)
class Panel:
    left: float
    bottom: float
    width: float
    height: float

    def to_inches(self, x: ArrayLike, y: ArrayLike) -> Array:
        """Convert the axis fractions `x` and `y`, clipped to [0, 1], to points in inches."""
        x, y = np.broadcast_arrays(np.clip(x, 0, 1), np.clip(y, 0, 1))
        return np.stack([self.left + x * self.width, self.bottom + y * self.height], axis=-1)


class PanelGrid:
    def __init__(self, figure: mpl.Figure) -> None:
        self.figure = figure
        self.axis_lines: list[Array] = []

    def draw_text(self, x: float, y: float, text: str, **style: Any) -> None:
        self.figure.text(x, y, text, transform=self.figure.dpi_scale_trans, **style)

    def draw_artist(self, artist_type: type, *data: Any, **style: Any) -> None:
        self.figure.add_artist(artist_type(*data, transform=self.figure.dpi_scale_trans, **style))

    def draw_lines(self, lines: Sequence[Array], **style: Any) -> None:
        self.draw_artist(mpl.LineCollection, lines, **style)

    def draw_polygons(self, polygons: Sequence[Array], **style: Any) -> None:
        self.draw_artist(mpl.PolyCollection, polygons, **style)

    def draw_border(self, panel: Panel, x_scale: AxisScale | None, y_scale: AxisScale | None) -> None:
        self.axis_lines.append(panel.to_inches([0, 1, 1, 0, 0], [0, 0, 1, 1, 0]))
        for fraction, _ in x_scale.ticks if x_scale else ():
            self.axis_lines.append(panel.to_inches(fraction, [0, TICK_LENGTH / panel.height]))
        for fraction, _ in y_scale.ticks if y_scale else ():
            self.axis_lines.append(panel.to_inches([0, TICK_LENGTH / panel.width], fraction))

    def draw_x_tick_labels(self, panel: Panel, scale: AxisScale, is_rotated: bool) -> None:
        style = {"rotation": 45, "rotation_mode": "anchor", "ha": "right"} if is_rotated else {"ha": "center"}
        for fraction, text in scale.ticks:
            x = panel.left + fraction * panel.width
            self.draw_text(x, panel.bottom - TICK_GAP, text, size=TICK_FONT_SIZE, va="top", **style)

    def draw_y_tick_labels(self, panel: Panel, scale: AxisScale) -> None:
        for fraction, text in scale.ticks:
            x, y = panel.left - TICK_GAP, panel.bottom + fraction * panel.height
            self.draw_text(x, y, text, size=TICK_FONT_SIZE, ha="right", va="center_baseline")


def measure_tick_labels(scales: Sequence[AxisScale]) -> float:
    """Return the width in inches of the longest tick label in `scales`."""
    max_length = max((len(text) for scale in scales for _, text in scale.ticks), default=0)
    return TICK_GAP + CHARACTER_WIDTH * max_length


def make_step_outline(heights: Array) -> tuple[Array, Array]:
    """Return the x and y of a histogram outline on [0, 1] that starts and ends at y = 0."""
    return np.repeat(np.linspace(0, 1, len(heights) + 1), 2), np.pad(np.repeat(heights, 2), 1)


@contextmanager
def open_panel_grid(
    path: Path, width: float, height: float, posterior: Posterior, notes: Sequence[str]
) -> Iterator[PanelGrid]:
    """Yield a grid of `width` by `height` inches, below `notes` and a warning if the run failed."""
    messages = [(mpl.FAILURE_WARNING, mpl.WARNING_STYLE)] * (posterior.status == "failed")
    messages += [(note, {"color": mpl.GREY}) for note in notes]
    if messages:
        width = max(width, MIN_NOTE_WIDTH)
    zoom = max(1.0, width / 12)  # a large figure is initially displayed scaled down
    line_length = int((width - 2 * MARGIN) / (CHARACTER_WIDTH * zoom))
    rows = [(row, style) for message, style in messages for row in textwrap.wrap(message, line_length)]
    total_height = height + MARGIN + LINE_HEIGHT * zoom * len(rows)
    with mpl.open_figure(path, (width, total_height)) as figure:
        grid = PanelGrid(figure)
        for line_number, (row, style) in enumerate(rows, start=1):
            y = total_height - LINE_HEIGHT * zoom * line_number
            grid.draw_text(MARGIN, y, mpl.escape_text(row, line_length), size=8 * zoom, **style)
        yield grid
        grid.draw_lines(grid.axis_lines, color=mpl.FOREGROUND, linewidth=0.6, zorder=5, capstyle="projecting")
