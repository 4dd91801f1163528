"""Compute the rows of summary.csv for each node."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from pgmcli.diagnostics.mcmc import MAX_BLOCK_VALUES, compute_diagnostics, split_into_blocks
from pgmcli.expr.graph import Array
from pgmcli.labels import parse_number
from pgmcli.target.draws import NodeDraws, compute_discrete_moments

QUANTILES = {"q025": 0.025, "q05": 0.05, "q16": 0.16, "q50": 0.5, "q84": 0.84, "q95": 0.95, "q975": 0.975}


@dataclass(frozen=True)
class Summary:
    """The summary statistics of one node. Each column is `[element]`, NaN where it does not apply."""

    variable: NodeDraws
    mean: Array
    sd: Array
    q025: Array
    q05: Array
    q16: Array
    q50: Array
    q84: Array
    q95: Array
    q975: Array
    mcse_mean: Array
    ess_bulk: Array
    ess_tail: Array
    r_hat: Array

    @cached_property
    def names(self) -> list[str]:
        return self.variable.list_element_names()


COLUMNS = tuple(column.name for column in fields(Summary)[1:])


def parse_numeric_states(variable: NodeDraws) -> Array | None:
    """Return the state labels of `variable` as numbers, or None unless all are numeric."""
    numbers = [parse_number(state) for state in variable.states or ()]
    return np.array(numbers, np.float64) if numbers and None not in numbers else None


def get_reported_draws(variable: NodeDraws) -> Array:
    """Return the draws of `variable` as they are reported, `[chain, draw, element]`.

    Numeric states map to their values and other states to their indices. Angles are wrapped to within pi of
    their circular mean.
    """
    draws = variable.draws
    if (numbers := parse_numeric_states(variable)) is not None:
        finite_mask = np.isfinite(draws)
        return np.where(finite_mask, numbers[np.where(finite_mask, draws, 0).astype(np.intp)], np.nan)
    if variable.is_circular:
        with np.errstate(invalid="ignore"):
            circular_mean = np.arctan2(np.sin(draws).sum(axis=(0, 1)), np.cos(draws).sum(axis=(0, 1)))
            return draws - math.tau * np.round((draws - circular_mean) / math.tau)
    return draws


def summarise_node(variable: NodeDraws, with_diagnostics: bool = True) -> Summary:
    return summarise_nodes([variable], with_diagnostics)[0]


def summarise_nodes(variables: Sequence[NodeDraws], with_diagnostics: bool = True) -> list[Summary]:
    """Summarise `variables`, batching small ones of the same shape to amortise the fixed cost."""
    batches: dict[tuple[_BatchKey, int | None], list[int]] = defaultdict(list)
    with np.errstate(all="ignore"):  # a derived node may be NaN or infinite
        columns = [_get_stored_moments(variable) if _is_numeric(variable) else {} for variable in variables]
        for index, variable in enumerate(variables):
            is_complete = variable.moments_only and len(columns[index]) == 2
            if _is_numeric(variable) and variable.draws.size and not is_complete:
                is_discrete = variable.is_discrete or variable.states is not None
                key = _BatchKey(variable.draws.shape[:2], is_discrete, variable.moments_only)
                batches[key, index if variable.draws.size > MAX_BLOCK_VALUES else None].append(index)
        for (key, _), indices in batches.items():
            draws = [get_reported_draws(variables[index]).transpose(2, 0, 1) for index in indices]
            batch = np.concatenate(draws) if draws[1:] else draws[0]
            statistics = _compute_statistics(batch, key, with_diagnostics)
            bounds = pairwise(accumulate(map(len, draws), initial=0))
            for index, (start, end) in zip(indices, bounds, strict=True):
                columns[index] = {name: x[start:end] for name, x in statistics.items()} | columns[index]
    return [
        Summary(variable, **(dict.fromkeys(COLUMNS, np.broadcast_to(np.nan, variable.size)) | node_columns))
        for variable, node_columns in zip(variables, columns, strict=True)
    ]


class _BatchKey(NamedTuple):
    shape: tuple[int, ...]  # (chains, draws)
    is_discrete: bool
    moments_only: bool


def _is_numeric(variable: NodeDraws) -> bool:
    return variable.states is None or parse_numeric_states(variable) is not None


def _compute_statistics(draws: Array, key: _BatchKey, with_diagnostics: bool) -> dict[str, Array]:
    """Return the summary columns of `draws`, `[element, chain, draw]`."""
    columns: dict[str, Array] = defaultdict(lambda: np.empty(len(draws)))
    for element_slice in split_into_blocks(len(draws), draws[0].size):
        block = np.ascontiguousarray(draws[element_slice], dtype=np.float64)
        sorted_draws = np.sort(block.reshape(len(block), -1))
        statistics = _compute_moments(sorted_draws)
        if not key.moments_only:
            statistics |= _compute_quantiles(sorted_draws, key.is_discrete)
        if with_diagnostics and not key.moments_only:
            diagnostics = compute_diagnostics(block)
            for name in ("mcse_mean", "ess_bulk", "ess_tail", "r_hat"):
                statistics[name] = np.where(diagnostics.is_constant, np.nan, getattr(diagnostics, name))
        for name, column in statistics.items():
            columns[name][element_slice] = column
    return columns


def _get_stored_moments(variable: NodeDraws) -> dict[str, Array]:
    """Return the moments stored in `variable`, which are more precise than its sample moments."""
    moments = {}
    if variable.probabilities is not None and (numbers := parse_numeric_states(variable)) is not None:
        moments["mean"], moments["sd"] = compute_discrete_moments(variable.probabilities, numbers)
    if variable.mean is not None:
        moments["mean"] = variable.mean
    if variable.sd is not None:
        moments["sd"] = variable.sd
    return moments


def _compute_moments(sorted_draws: Array) -> dict[str, Array]:
    minimum, maximum = sorted_draws[:, 0], sorted_draws[:, -1]
    constant_mask = minimum == maximum
    mean = np.where(constant_mask, minimum, sorted_draws.mean(axis=1))
    deviation = sorted_draws - mean[:, None]
    scale = np.maximum(maximum - mean, mean - minimum)  # squaring 1e-200 underflows, and 1e200 overflows
    deviation /= scale[:, None]
    sd = scale * np.sqrt(np.vecdot(deviation, deviation) / (sorted_draws.shape[1] - 1))
    return {"mean": mean, "sd": np.where(constant_mask, 0, sd)}


def _compute_quantiles(sorted_draws: Array, is_discrete: bool) -> dict[str, Array]:
    draw_count = sorted_draws.shape[1]
    probabilities = np.array(list(QUANTILES.values()))
    if is_discrete:
        quantiles = sorted_draws[:, np.ceil(probabilities * draw_count).astype(np.intp) - 1]
    else:
        fractional_index = probabilities * (draw_count - 1)
        low = sorted_draws[:, np.floor(fractional_index).astype(np.intp)]
        high = sorted_draws[:, np.ceil(fractional_index).astype(np.intp)]
        quantiles = np.where((low == high) | np.isinf(low), low, low + (high - low) * (fractional_index % 1))
    quantiles[np.isnan(sorted_draws[:, -1])] = np.nan
    return dict(zip(QUANTILES, quantiles.T, strict=True))
