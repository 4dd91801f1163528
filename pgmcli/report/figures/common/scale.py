"""Compute the range, bins and ticks of a parameter's axis, as fractions of the axis length."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from decimal import Decimal

import numpy as np

from pgmcli.expr.graph import Array
from pgmcli.report.figures.common.mpl import MaxNLocator, escape_text

MAX_BINS, MAX_STATE_TICKS = 40, 6
SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


@dataclass(frozen=True)
class AxisScale:
    low: float
    high: float
    ticks: Sequence[tuple[float, str]]  # (axis fraction, label)
    note: str = ""  # the multiplier and offset of the tick labels, if any
    value_count: int = 0  # the number of values in the range of a discrete parameter, else 0
    is_log: bool = False

    def to_fractions(self, values: Array) -> Array:
        with np.errstate(all="ignore"):
            scaled_values = np.log10(np.maximum(values, 0)) if self.is_log else values
            return (scaled_values - self.low) / (self.high - self.low)


def format_power_of_ten(exponent: int) -> str:
    return "10" + str(exponent).translate(SUPERSCRIPTS)


def pad_limits(low: float, high: float) -> tuple[float, float]:
    margin = 0.05 * ((high - low) or abs(high) or 1.0)
    return low - margin, high + margin


def make_state_scale(states: Sequence[str], truncate: Callable[[str, int], str] = escape_text) -> AxisScale:
    count = len(states)
    tick_indices = range(0, count, math.ceil(count / MAX_STATE_TICKS))
    ticks = [((index + 0.5) / count, truncate(states[index], 9)) for index in tick_indices]
    return AxisScale(-0.5, count - 0.5, ticks, value_count=count)


def make_count_scale(count: int) -> AxisScale:
    high = max(count, 2)
    ticks = [((tick - 1) / (high - 1), f"{tick:,.0f}") for tick in _locate_ticks(1, high, is_integer=True)]
    return AxisScale(1, high, ticks)


def make_numeric_scale(draws: Array) -> AxisScale:
    """Return a scale for finite, non-constant `draws`, without the tails that would compress the bulk."""
    low, q025, median, q975, high = np.quantile(draws, [0.0002, 0.025, 0.5, 0.975, 0.9998]).tolist()
    if q025 == q975:
        low, high = float(draws.min()), float(draws.max())
    else:
        margin = 0.6 * (q975 - q025)
        low, high = max(low, q025 - margin), min(high, q975 + margin)

    if high - low < 5 * MAX_BINS and abs(high) < 1e15 and (draws == np.round(draws)).all():
        min_value, max_value = math.floor(low), math.ceil(high)
        ticks, note = _format_ticks(min_value - 0.5, max_value + 0.5, is_integer=True)
        return AxisScale(min_value - 0.5, max_value + 0.5, ticks, note, value_count=max_value - min_value + 1)
    if 0 < 30 * q025 < median < q975 / 12 or 0 < 12 * q025 < median < q975 / 30:
        low, high = np.log10(np.quantile(draws[draws > 0], [0.0005, 0.9995])).tolist()
        exponents = _locate_ticks(low, high, is_integer=True)
        ticks = [((power - low) / (high - low), format_power_of_ten(round(power))) for power in exponents]
        return AxisScale(low, high, ticks, is_log=True)
    low = min(low, math.nextafter(high, -math.inf))
    return AxisScale(low, high, *_format_ticks(low, high, is_integer=False))


def _locate_ticks(low: float, high: float, is_integer: bool) -> list[float]:
    # Rescale, since the locator treats values near 1e-15 as 0.
    unit = 1.0 if is_integer else 10.0 ** max(math.floor(math.log10(high - low)), -307)
    locator = MaxNLocator(5, steps=[1, 2, 5, 10] if is_integer else [1, 2, 2.5, 5, 10], integer=is_integer)
    margin = 0.0 if is_integer else 0.03 * (high - low)  # avoids overlap with the ticks of adjacent panels
    ticks = np.asarray(locator.tick_values(low / unit, high / unit)) * unit
    return [tick for tick in ticks.tolist() if low + margin <= tick <= high - margin]


def _format_ticks(low: float, high: float, is_integer: bool) -> tuple[list[tuple[float, str]], str]:
    """Return the ticks from `low` to `high`, and a note with their common offset and multiplier."""
    span = high - low
    offset = 0.0
    if max(abs(low), abs(high)) > 3000 * span:
        offset = round((low + high) / 2, -math.ceil(math.log10(span)))
    tick_values = _locate_ticks(low - offset, high - offset, is_integer)
    max_magnitude = max(map(abs, tick_values), default=0.0) or span
    exponent = 0 if 0.003 <= max_magnitude < 1e5 else math.floor(math.log10(max_magnitude) + 1e-9)
    numbers = [Decimal(f"{value:.8g}").scaleb(-exponent).normalize() for value in tick_values]
    decimals = max((len(f"{number:f}".partition(".")[2][:7].rstrip("0")) for number in numbers), default=0)
    labels = [f"{number:z.{decimals}f}".replace("-", "−") for number in numbers]
    ticks = list(zip([(value - (low - offset)) / span for value in tick_values], labels, strict=True))
    factor = f"×{format_power_of_ten(exponent)}" if exponent else ""
    shift = f"{'+' if offset > 0 else '−'} {abs(offset)!r}".removesuffix(".0") if offset else ""
    return ticks, f"{factor} {shift}".strip()
