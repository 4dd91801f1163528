"""Build small charts as axis scales and SVG path data. The template adds the markup and escapes the text."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from pgmcli.expr.graph import Array
from pgmcli.report.figures.common.parameters import MAX_MAGNITUDE
from pgmcli.report.figures.common.scale import AxisScale, make_numeric_scale, make_state_scale, pad_limits
from pgmcli.report.text.formatting import sanitise_text, truncate_text


@dataclass(frozen=True)
class Chart:
    x_scale: AxisScale
    y_scale: AxisScale | None
    layers: Sequence[tuple[str, str]]  # (CSS class, SVG path in a 1000 x 1000 view box)


def make_scale(values: Array, states: Sequence[str] | None = None) -> AxisScale:
    """Return an axis scale for `values` or `states`. Its range may exclude extreme tails."""
    if states:
        return make_state_scale(states, lambda text, length: truncate_text(sanitise_text(text), length))
    finite_values = values[abs(values) < MAX_MAGNITUDE]
    if finite_values.size and finite_values.min() < finite_values.max():
        return make_numeric_scale(finite_values)
    return make_full_range_scale(finite_values)


def make_full_range_scale(values: Array, is_log: bool = False) -> AxisScale:
    """Return an axis scale whose range includes all finite `values`."""
    finite_values = values[(abs(values) < MAX_MAGNITUDE) & ((values > 0) | (not is_log))]
    scaled_values = np.log10(finite_values) if is_log else finite_values
    low, high = (float(scaled_values.min()), float(scaled_values.max())) if scaled_values.size else (0.0, 0.0)
    scale = make_numeric_scale(np.linspace(*pad_limits(low, high), 101))
    if not is_log:
        return scale
    span = scale.high - scale.low
    ticks = [(fraction, f"{10 ** (scale.low + fraction * span):.3g}") for fraction, _ in scale.ticks]
    return AxisScale(scale.low, scale.high, ticks, is_log=True)


def format_line_path(x: ArrayLike, y: ArrayLike) -> str:
    """Return the SVG polyline through the axis fractions `x` and `y`, clipped to [0, 1]."""
    return "M" + " ".join(_format_points(x, y))


def format_scatter_path(x: ArrayLike, y: ArrayLike) -> str:
    return "".join(f"M{point}h0" for point in _format_points(x, y))


def _format_points(x: ArrayLike, y: ArrayLike) -> list[str]:
    points = np.stack(np.broadcast_arrays(x, 1 - np.asarray(y)), axis=1).clip(0, 1)
    return [f"{a:.0f},{b:.0f}" for a, b in (1000 * points[~np.isnan(points).any(axis=1)]).tolist()]
