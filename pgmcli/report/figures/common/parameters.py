"""Prepare each element of the primary parameters for plotting."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from pgmcli.expr.graph import Array
from pgmcli.infer.posterior import Posterior
from pgmcli.infer.summary import get_reported_draws
from pgmcli.report.figures.common.mpl import escape_text, format_label
from pgmcli.report.figures.common.scale import MAX_BINS, AxisScale, make_numeric_scale, make_state_scale
from pgmcli.target.draws import NodeDraws

MAX_PARAMETERS, MAX_NAME_LENGTH = 32, 24
MAX_MAGNITUDE = 1e300  # larger draws are treated as infinite, since their range would overflow


@dataclass(frozen=True)
class PlotParameter:
    label: str  # `label` and `unit` are escaped for matplotlib
    unit: str
    scale: AxisScale
    fractions: Array  # [chain, draw]: axis fractions, NaN for a non-finite draw
    interval: Array | None  # the 16%, 50% and 84% quantiles; None if it has states

    def compute_histogram(self, fractions: Array) -> Array:
        """Return the counts of `fractions` in equal bins across the scale."""
        value_count = self.scale.value_count
        if value_count > MAX_BINS:  # use a fixed number of integer values per bin, to avoid aliasing
            values_per_bin = -(-value_count // MAX_BINS)
            counts = np.histogram(fractions, value_count, (0, 1))[0]
            bin_starts = np.arange(0, value_count, values_per_bin)
            means = np.add.reduceat(counts, bin_starts) / np.diff(bin_starts, append=value_count)
            return np.repeat(means, values_per_bin)[:value_count]
        bin_count = value_count or int(np.clip(1.5 * fractions.size ** (1 / 3), 10, MAX_BINS))
        return np.histogram(fractions, bin_count, (0, 1))[0].astype(np.float64)


def prepare_parameters(posterior: Posterior) -> tuple[list[PlotParameter], list[str]]:
    """Return the primary parameters that can be plotted, and notes on what is omitted."""
    parameters: list[PlotParameter] = []
    constant_names, nonfinite_names, partly_nonfinite_names, clipped_names = [], [], [], []
    remaining_count = sum(variable.size for variable in posterior.primary)
    for variable, name, draws in _iter_elements(posterior):
        if len(parameters) == MAX_PARAMETERS:
            break
        remaining_count -= 1
        is_finite = abs(draws) < MAX_MAGNITUDE
        finite_draws = draws[is_finite]
        if finite_draws.size == 0:
            nonfinite_names.append(name)
            continue
        if finite_draws.size < draws.size:
            partly_nonfinite_names.append(name)
        if finite_draws.min() == finite_draws.max():
            value = variable.states[int(finite_draws[0])] if variable.states else f"{finite_draws[0]:.10g}"
            constant_names.append(f"{name} = {value}")
            continue
        scale = make_state_scale(variable.states) if variable.states else make_numeric_scale(finite_draws)
        fractions = np.where(is_finite, scale.to_fractions(draws), np.nan)
        if (clipped_fraction := np.count_nonzero(abs(fractions - 0.5) > 0.5) / finite_draws.size) > 0.005:
            clipped_names.append(f"{name} {clipped_fraction:.1%}")
        interval = None if variable.states else np.quantile(finite_draws, [0.16, 0.5, 0.84])
        label = escape_text(name, MAX_NAME_LENGTH)
        if variable.label:
            subscript = escape_text(name.removeprefix(variable.name), MAX_NAME_LENGTH // 2)
            label = f"{format_label(variable.label, MAX_NAME_LENGTH)} {subscript}".strip()
        unit = format_label(variable.unit or "", MAX_NAME_LENGTH)
        parameters.append(PlotParameter(label, unit, scale, fractions, interval))

    headings = "Constant", "No finite draws", "Non-finite draws are omitted", "Draws outside the axis limits"
    groups = constant_names, nonfinite_names, partly_nonfinite_names, clipped_names
    notes = [f"{text}: {_join_names(names)}." for text, names in zip(headings, groups, strict=True) if names]
    if remaining_count:
        omission_note = f"{remaining_count:,} more are in summary.csv"
        notes.insert(0, f"The first {len(parameters)} parameters are drawn; {omission_note}.")
    return parameters, notes if parameters else ["No parameter varies, so there is nothing to draw.", *notes]


def _iter_elements(posterior: Posterior) -> Iterator[tuple[NodeDraws, str, Array]]:
    for variable in posterior.primary:
        for index, name in enumerate(variable.list_element_names()):
            draws = variable.draws[:, :, index : index + 1]
            # Keep states as indices, so that they are evenly spaced regardless of their labels.
            draws = draws if variable.states else get_reported_draws(replace(variable, draws=draws))
            yield variable, name, draws[:, :, 0]


def _join_names(names: list[str], max_count: int = 8) -> str:
    suffix = f" and {len(names) - max_count:,} more" if len(names) > max_count else ""
    return ", ".join(names[:max_count]) + suffix
