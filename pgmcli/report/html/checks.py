"""Compute residuals and posterior predictive checks (Gelman, Meng and Stern 1996)."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from pgmcli.expr.graph import Array
from pgmcli.infer.pipeline import InferenceResult
from pgmcli.report.curves.bands import FitPlot, select_mask_rows
from pgmcli.report.curves.covariates import select_plot_node
from pgmcli.report.figures.common.scale import AxisScale
from pgmcli.report.html import chart
from pgmcli.report.html.chart import Chart, format_line_path, format_scatter_path, make_scale
from pgmcli.report.html.replicates import Replicates, ReplicatesUnavailable, sample_replicates
from pgmcli.report.text.formatting import format_rounded
from pgmcli.report.text.mathtext import TextLine, typeset_label

MAX_NODES, MAX_STATES, MAX_ECDF_STEPS = 4, 8, 200
TAIL_PROBABILITY = 0.025
BAND_LEVELS = (TAIL_PROBABILITY, 1 - TAIL_PROBABILITY)
MIN_MISFIT_REPLICATES = 200  # with fewer, a p-value of 0 or 1 occurs too often by chance


@dataclass(frozen=True)
class CheckStatistic:
    name: str
    observed_value: str
    low: str
    high: str
    p_value: float  # the fraction of replicates that exceed the data; ties count as 0.5

    @property
    def is_extreme(self) -> bool:
        return min(self.p_value, 1 - self.p_value) < TAIL_PROBABILITY


@dataclass(frozen=True)
class PredictiveCheck:
    symbol: TextLine
    note: str
    chart: Chart | None = None
    statistics: list[CheckStatistic] = field(default_factory=list)
    is_misfit: bool = False  # a statistic of the data is outside the range of the replicates


@dataclass(frozen=True)
class ResidualPanel:
    chart: Chart
    x_label: TextLine
    displayed_count: int
    observed_count: int


def run_predictive_checks(
    solution: InferenceResult, fit_plot: FitPlot | None
) -> tuple[list[PredictiveCheck], ResidualPanel | None]:
    model, rng = solution.recoverer.plan.model, np.random.default_rng(0)
    if not solution.points.shape[1]:
        return [], None
    plot_node, checks, residuals = select_plot_node(model), [], None
    observed_nodes = (node for node in model.declared_nodes if node.observation and node.distribution)
    for node in sorted(observed_nodes, key=lambda node: node is not plot_node)[:MAX_NODES]:
        symbol = typeset_label(node.name, node.label)
        try:
            replicates = sample_replicates(solution, node, rng)
        except ReplicatesUnavailable as error:
            checks.append(PredictiveCheck(symbol, f"Not checked: {error}."))
            continue
        checks.append(_check_replicates(symbol, replicates))
        if fit_plot and node is plot_node:
            residuals = _make_residual_panel(fit_plot, replicates)
    return checks, residuals


def _check_replicates(symbol: TextLine, replicates: Replicates) -> PredictiveCheck:
    finite_mask = np.isfinite(replicates.data + replicates.simulated_data).all(axis=1)
    if finite_mask.mean() < 0.9:
        return PredictiveCheck(symbol, "Not checked: more than 10% of the replicates are not finite.")
    data, simulated = replicates.data[finite_mask], replicates.simulated_data[finite_mask]
    value_count, states = data.shape[1], replicates.node.state_labels
    note = f"{len(simulated):,} replicates of {value_count:,} value{'s' * (value_count > 1)}"
    if value_count < replicates.observed_count:
        note += f", evenly spaced among {replicates.observed_count:,}"
    if replicates.node.observation and replicates.node.observation.is_censored:
        note += "; censored values are drawn from their posterior"
    named_values = _compute_statistics(np.stack([data, simulated]), states)
    statistics = [_summarise_statistic(name, *values) for name, values in named_values]
    is_misfit = len(simulated) >= MIN_MISFIT_REPLICATES and any(s.p_value in (0, 1) for s in statistics)
    ecdf_chart = _make_ecdf_chart(data, simulated, states)
    return PredictiveCheck(symbol, f"{note}.", ecdf_chart, statistics, is_misfit)


def _compute_statistics(datasets: Array, states: Sequence[str] | None) -> Iterator[tuple[str, Array]]:
    if states:
        for index, state in enumerate(states[:MAX_STATES]):
            yield f"proportion of {state}", (datasets == index).mean(axis=2)
    elif datasets.shape[2] == 1:
        yield "value", datasets[:, :, 0]
    else:
        yield from {"mean": datasets.mean(axis=2), "sd": datasets.std(axis=2, ddof=1)}.items()
        yield from {"min": datasets.min(axis=2), "max": datasets.max(axis=2)}.items()


def _summarise_statistic(name: str, observed: Array, simulated: Array) -> CheckStatistic:
    low, high = np.quantile(simulated, BAND_LEVELS, method="inverted_cdf").tolist()
    numbers = [float(np.median(observed)), low, high]
    is_integer = all(number.is_integer() for number in numbers)
    texts = format_rounded(numbers, 0 if is_integer else (high - low) / 2)
    p_value = float(np.mean(simulated > observed) + np.mean(simulated == observed) / 2)
    return CheckStatistic(name, texts[0], texts[1], texts[2], p_value)


def _make_ecdf_chart(data: Array, simulated_data: Array, states: Sequence[str] | None) -> Chart:
    """Return a chart of the ECDF of `data`, with the 95% band of the ECDFs of `simulated_data`."""
    value_count = data.shape[1]
    ranks = np.linspace(0, value_count - 1, min(value_count, MAX_ECDF_STEPS)).round().astype(np.intp)
    data_quantiles = np.median(np.sort(data)[:, ranks], axis=0)
    low, high = np.quantile(np.sort(simulated_data)[:, ranks], BAND_LEVELS, axis=0, method="inverted_cdf")
    scale = make_scale(np.concatenate([data_quantiles, low, high]), states)
    y = np.repeat(np.append(0, (ranks + 1) / value_count), 2)[1:-1]
    low_x, data_x, high_x = (np.repeat(scale.to_fractions(x), 2) for x in (low, data_quantiles, high))
    band_path = format_line_path(np.append(low_x, high_x[::-1]), np.append(y, y[::-1]))
    y_scale = AxisScale(0, 1, [(0, "0"), (0.5, "0.5"), (1, "1")])
    return Chart(scale, y_scale, [("band", band_path), ("data", format_line_path(data_x, y))])


def _make_residual_panel(fit_plot: FitPlot, replicates: Replicates) -> ResidualPanel | None:
    if replicates.centre is None:
        return None
    rows = replicates.element_indices
    x, residual = fit_plot.x[rows], fit_plot.y[rows] - replicates.centre
    for limit_mask in (fit_plot.upper_limit_mask, fit_plot.lower_limit_mask):
        residual[select_mask_rows(limit_mask, rows)] = np.nan
    x_scale = chart.make_full_range_scale(x, "x" in fit_plot.log_axes)
    y_scale = chart.make_full_range_scale(np.append(residual, 0))
    x, y = x_scale.to_fractions(x), y_scale.to_fractions(residual)
    outlier_mask = select_mask_rows(fit_plot.outlier_mask, rows)
    layers = [
        ("zero", format_line_path([0, 1], y_scale.to_fractions(np.zeros(2)))),
        ("dots", format_scatter_path(x[~outlier_mask], y[~outlier_mask])),
        ("dots flagged", format_scatter_path(x[outlier_mask], y[outlier_mask])),
    ]
    x_label = typeset_label("", fit_plot.x_label)
    return ResidualPanel(Chart(x_scale, y_scale, layers), x_label, len(rows), replicates.observed_count)
