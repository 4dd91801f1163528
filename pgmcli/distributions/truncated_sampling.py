"""Exact draws from a truncated distribution: by rejection while it is efficient, then by inversion."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from pgmcli.distributions.base import DrawContext, Univariate
from pgmcli.expr.evaluate import evaluate
from pgmcli.expr.graph import Array, Expr, get_shape, make_input, toposort
from pgmcli.expr.ops.arithmetic import minimum

MIN_ACCEPTANCE_RATE = 0.01  # below this, rejection sampling stops
MAX_BATCH_TERMS = 100_000  # tail terms evaluated per batch
_MAGNITUDE_MASK = np.int64(2**63 - 1)

IndexArray = NDArray[np.intp]


class _ArgumentColumns:
    """The arguments at `flat_indices`, each as an input whose batch dimension indexes those elements."""

    def __init__(self, context: DrawContext, flat_indices: IndexArray) -> None:
        self._context, self._flat_indices = context, flat_indices
        self._values: dict[Expr, Array] = {}

    def make_placeholder(self, expr: Expr) -> Expr:
        if expr.literal is not None:
            return expr
        column = make_input("column")
        self._values[column] = values = self._context.evaluate(expr).ravel()[self._flat_indices]
        # The minimum changes no value, but bounds the number of terms of a summed tail.
        return minimum(column, float(np.fmax.reduce(values)))

    def make_context(self, rows: IndexArray) -> DrawContext:
        values = {column: values[rows] for column, values in self._values.items()}
        return DrawContext((), values, len(rows), self._context.rng)


def draw_truncated(dist: Univariate, low: Expr, high: Expr, is_valid: Expr, context: DrawContext) -> Array:
    """Draw from `dist` on `[low, high]`; NaN where `is_valid` is false, as it must be at zero mass."""
    draws, flat_indices = np.full(context.shape, math.nan), np.flatnonzero(context.evaluate(is_valid))
    if not flat_indices.size:
        return draws
    columns, pending_rows = _ArgumentColumns(context, flat_indices), np.arange(flat_indices.size)
    dist = dist.map_arguments(columns.make_placeholder)
    low, high = columns.make_placeholder(low), columns.make_placeholder(high)
    while pending_rows.size:
        batch_context = columns.make_context(pending_rows)
        proposals = dist.draw_samples(batch_context)
        lows, highs = batch_context.evaluate_all([low, high])
        accepted_mask = (lows <= proposals) & (proposals <= highs)
        draws.flat[flat_indices[pending_rows[accepted_mask]]] = proposals[accepted_mask]
        pending_rows = pending_rows[~accepted_mask]
        if accepted_mask.mean() < MIN_ACCEPTANCE_RATE:
            break
    term_count = max(math.prod(get_shape(node.axes)) for node in toposort([dist.log_mass(low, high)]))
    for start in range(0, pending_rows.size, batch_size := max(MAX_BATCH_TERMS // term_count, 1)):
        rows = pending_rows[start : start + batch_size]
        draws.flat[flat_indices[rows]] = _draw_by_inversion(dist, low, high, columns.make_context(rows))
    return draws


def _draw_by_inversion(dist: Univariate, low: Expr, high: Expr, context: DrawContext) -> Array:
    x, log_target = make_input("x"), make_input("target")
    is_upper_tail = high.literal == math.inf
    is_reached = dist.log_sf(x) <= log_target if is_upper_tail else dist.log_mass(low, x) >= log_target
    log_uniform = -context.rng.standard_exponential(context.count)
    input_values = {**context.values, log_target: context.evaluate(dist.log_mass(low, high)) + log_uniform}

    def is_past_quantile(points: Array) -> NDArray[np.bool_]:
        return evaluate([is_reached], {**input_values, x: points})[0] != 0

    return _find_first_true(is_past_quantile, context.evaluate(low), context.evaluate(high))


def _find_first_true(predicate: Callable[[Array], NDArray[np.bool_]], low: Array, high: Array) -> Array:
    """Return the least double in `[low, high]` that satisfies `predicate`, by bisecting float ranks."""
    false_rank = _convert_float_bits(low.view(np.int64)) - 1
    true_rank = _convert_float_bits(high.view(np.int64))
    for _ in range(64):
        # The midpoint is rounded up, without overflow.
        middle_rank = (false_rank >> 1) + (true_rank >> 1) + ((false_rank | true_rank) & 1)
        true_mask = predicate(_convert_float_bits(middle_rank).view(float))
        false_rank = np.where(true_mask, false_rank, middle_rank)
        true_rank = np.where(true_mask, middle_rank, true_rank)
    return _convert_float_bits(true_rank).view(float) + 0.0  # no negative zero


def _convert_float_bits(bits: NDArray[np.int64]) -> NDArray[np.int64]:
    """Map the `bits` of doubles to integers of the same order. The map is its own inverse."""
    return np.where(bits < 0, bits ^ _MAGNITUDE_MASK, bits)
