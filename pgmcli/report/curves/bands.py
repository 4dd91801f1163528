"""Compute the data and credible bands of the fit figure, so that plotting needs no model."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from pgmcli.expr.evaluate import evaluate_fixed
from pgmcli.expr.graph import Array, Axis, Expr, find_inputs, iota, make_data, substitute, toposort
from pgmcli.expr.ops.indexing import Take, restrict, take
from pgmcli.frontend.lowering.expressions import Lowering
from pgmcli.frontend.sources import resolve_column_token
from pgmcli.model import ModelIR, Node
from pgmcli.model.nodes import EMPTY_MASK
from pgmcli.model.values import Column, to_labelled
from pgmcli.report.curves import components, covariates
from pgmcli.report.curves.components import CentreComponent, combine_components, has_single_centre
from pgmcli.report.curves.covariates import Covariate, find_error_column, format_axis_label
from pgmcli.report.text.formatting import escape_dollars
from pgmcli.results.csv_writer import CsvColumn, write_csv
from pgmcli.target.recovery import Recoverer, pool_draws

BAND_QUANTILES = (0.025, 0.16, 0.5, 0.84, 0.975)
FIT_CSV_HEADER = ("band", "group", "x", "q025", "q16", "q50", "q84", "q975")
GRID_SIZE, BAND_DRAWS = 300, 1000
MAX_GROUPS = 8
MAX_BAND_ROWS = 2000  # for a band that is evaluated at the rows instead of on a grid

Mask = NDArray[np.bool_]
Indices = NDArray[np.intp]


@dataclass(frozen=True)
class CredibleBand:
    """Posterior quantiles of a curve. `group` is an index into `FitPlot.groups`, or None."""

    name: str  # empty for the unqualified centre of the node's distribution
    x: Array
    quantiles: Array  # [BAND_QUANTILES, x]
    group: int | None = None
    is_connected: bool = True  # False if the curve is evaluated only at the rows and is not smooth in x


@dataclass(frozen=True)
class FitPlot:
    title: str
    x_label: str
    y_label: str
    x: Array
    y: Array  # NaN where missing
    bands: tuple[CredibleBand, ...]
    x_error: Array | None = None
    y_error: Array | None = None
    upper_limit_mask: Mask | None = None
    lower_limit_mask: Mask | None = None
    outlier_mask: Mask | None = None
    group_indices: Indices | None = None
    groups: tuple[str, ...] = ()
    log_axes: tuple[str, ...] = ()  # a subset of ("x", "y")
    excluded_row_count: int = 0  # rows that `when` excludes from the likelihood; their `y` is NaN


def select_mask_rows(mask: Mask | None, rows: Indices) -> Mask:
    return np.zeros(len(rows), np.bool_) if mask is None else mask[rows]


class CurvePosterior(Protocol):
    """The posterior of an expression that is indexed by one axis."""

    def compute_mean(self, curve: Expr, axis: Axis) -> Array: ...

    def compute_quantiles(self, curve: Expr, axis: Axis, row_count: int) -> Array:
        """Return the quantiles of `curve`, `[BAND_QUANTILES, axis]`, for a model of `row_count` rows."""


@dataclass(frozen=True)
class SampledCurvePosterior:
    recoverer: Recoverer
    points: Array  # [chain, draw, coordinate]

    def compute_mean(self, curve: Expr, axis: Axis) -> Array:
        points = pool_draws(self.points, BAND_DRAWS // 10)
        batches = self.recoverer.draw_batches([(curve, (axis,))], points, np.random.default_rng(0))
        return np.sum([batch[0].sum(axis=0) for batch in batches], axis=0) / len(points)

    def compute_quantiles(self, curve: Expr, axis: Axis, row_count: int) -> Array:
        is_expensive = self.recoverer.is_marginalised(curve) and row_count > MAX_BAND_ROWS
        points = pool_draws(self.points, BAND_DRAWS // 5 if is_expensive else BAND_DRAWS)
        (draws,) = self.recoverer.draw_outputs([(curve, (axis,))], points, np.random.default_rng(0))
        with np.errstate(invalid="ignore"):
            return np.quantile(draws, BAND_QUANTILES, axis=0)


def build_fit_plot(model: ModelIR, posterior: CurvePosterior, outlier_mask: Mask | None) -> FitPlot | None:
    """Return the data of the fit figure, or None. `outlier_mask` is indexed by the plotted rows."""
    node = covariates.select_plot_node(model)
    if node is None or node.observation is None:
        return None
    plot_spec, observation, (row_axis,) = model.spec.report.plot, node.observation, node.axes
    measurements = covariates.find_measured_covariates(model, node)
    predictors = _find_predictors(model, node, measurements)
    covariate = _select_covariate(model, node, predictors, measurements)
    group_indices, groups = _find_groups(model, node, predictors)
    log_axes = plot_spec.log if plot_spec else ()
    builder = _BandBuilder(model, node, posterior, row_axis, group_indices, "x" in log_axes)
    if covariate is None:
        fitted_curve = combine_components(_list_curves(model, node), node.dist.is_discrete)
        if fitted_curve.centre is None:
            return None
        x_label = f"fitted {format_axis_label(node)}"
        x = posterior.compute_mean(fitted_curve.centre, row_axis)
        bands = builder.build_bands(fitted_curve, None, x)
    else:
        x_label, x = covariate.label, evaluate_fixed(covariate.values, node.axes)
        bands = builder.build_covariate_bands(covariate, x)
    excluded_mask = evaluate_fixed(observation.unmodelled_mask, node.axes) != 0

    def evaluate_rows(expr: Expr | None) -> Array | None:
        return None if expr is None else evaluate_fixed(expr, node.axes)

    def evaluate_mask(expr: Expr) -> Mask | None:
        return None if expr is EMPTY_MASK else evaluate_fixed(expr, node.axes) != 0

    return FitPlot(
        model.title,
        x_label,
        format_axis_label(node),
        x,
        np.where(excluded_mask, np.nan, evaluate_fixed(observation.values, node.axes)),
        tuple(bands),
        x_error=evaluate_rows(covariate.error if covariate else None),
        y_error=evaluate_rows(find_error_column(model, node)),
        upper_limit_mask=evaluate_mask(observation.upper_limit_mask),
        lower_limit_mask=evaluate_mask(observation.lower_limit_mask),
        outlier_mask=outlier_mask,
        group_indices=group_indices,
        groups=groups,
        log_axes=log_axes,
        excluded_row_count=int(excluded_mask.sum()),
    )


def _list_curves(model: ModelIR, node: Node, given: list[Covariate] | None = None) -> list[CentreComponent]:
    """Return the curves conditional on the row latents or, with `given` covariates, without row scatter."""
    latents, curves = components.get_row_latents(model, node), components.list_components(node.dist)
    if given is not None:
        curves = [covariates.remove_row_scatter(model, curve, latents, given) for curve in curves]
    return list(components.split_by_state(model, curves, latents))


def _find_predictors(model: ModelIR, node: Node, measurements: list[Covariate]) -> list[Column]:
    """Return the data columns in the centres, else in their latents' priors, else in the weights."""
    curves = _list_curves(model, node, measurements)
    centres = [curve.centre for curve in curves if curve.centre is not None]
    latents = [latent for latent in model.latent_nodes if latent.variable in find_inputs(*centres)]
    prior_arguments = [argument for latent in latents for argument in latent.dist.get_arguments()]
    weights = [] if has_single_centre(curves) else [curve.weight for curve in curves]
    for exprs in (centres, prior_arguments, weights):
        if columns := [column for column in model.scope.find_columns(*exprs) if column.plates == node.plates]:
            return columns
    return []


def _format_name(model: ModelIR, node: Node, curve: CentreComponent) -> str:
    """Return the legend label of `curve`; it is empty for the unqualified centre of `node`."""
    has_selection = any(n.kind == "selection" and n.plates == node.plates for n in model.declared_nodes)
    qualifiers = {"without row scatter": curve.is_smoothed, "before truncation": curve.is_truncated}
    qualifiers["before selection"] = has_selection
    return ", ".join([*curve.names, *(text for text, is_applicable in qualifiers.items() if is_applicable)])


def _select_covariate(
    model: ModelIR, node: Node, predictors: list[Column], measurements: list[Covariate]
) -> Covariate | None:
    """Return the covariate for the x axis, or None if the choice is ambiguous."""
    plot_spec = model.spec.report.plot
    if plot_spec and plot_spec.x:
        values = Lowering(model.scope, prefer_columns=True).lower_numeric(plot_spec.x).expr
        columns, location = model.scope.find_columns(values), plot_spec.x.location
        label = escape_dollars(location.text[(location.column or 1) - 1 :][: location.length])
        candidates = [Covariate(label, values, columns[0].numeric if len(columns) == 1 else None)]
    else:
        pairs = ((escape_dollars(column.name), column.numeric) for column in predictors)
        candidates = [Covariate(name, numbers, numbers) for name, numbers in pairs if numbers is not None]
    if not candidates:
        return Covariate(f"row of {escape_dollars(node.plates[0].name)}", iota(node.axes[0]) + 1)
    matches = [m for m in measurements if any(m.values is candidate.values for candidate in candidates)]
    if len(candidates) == 1:
        return (matches or candidates)[0]
    return matches[0] if matches and len(measurements) == 1 else None


def _find_groups(model: ModelIR, node: Node, columns: list[Column]) -> tuple[Indices | None, tuple[str, ...]]:
    plot_spec = model.spec.report.plot
    candidates = [column for column in columns if column.codes is not None]
    if plot_spec and plot_spec.by:
        candidates = [resolve_column_token(plot_spec.by, model.scope)]
    if len(candidates) != 1 or candidates[0] not in covariates.list_row_columns(model, node):
        return None, ()
    grouping = to_labelled(candidates[0])
    if len(grouping.labels) > MAX_GROUPS and not (plot_spec and plot_spec.by):
        return None, ()
    return evaluate_fixed(grouping.expr, node.axes).astype(np.intp), tuple(grouping.labels)


@dataclass
class _BandBuilder:
    model: ModelIR
    node: Node
    posterior: CurvePosterior
    row_axis: Axis
    group_indices: Indices | None
    is_log_x: bool

    def build_covariate_bands(self, covariate: Covariate, x: Array) -> list[CredibleBand]:
        """Return the bands at the rows, and those of the trend if it differs and is smooth in `covariate`."""
        model, node = self.model, self.node

        def build_curve_bands(curves: list[CentreComponent]) -> list[CredibleBand]:
            bands: dict[Expr, list[CredibleBand]] = {}
            summary = combine_components(curves, node.dist.is_discrete)
            for curve in [summary] if has_single_centre(curves) else curves:
                if curve.centre is not None and curve.centre not in bands:
                    bands[curve.centre] = self.build_bands(curve, covariate, x)
            if node.dist.is_discrete and summary.centre is not None and summary.centre not in bands:
                mean_bands = self.build_bands(summary, covariate, x)
                bands[summary.centre] = mean_bands if all(band.is_connected for band in mean_bands) else []
            return [band for curve_bands in bands.values() for band in curve_bands]

        row_curves, trends = _list_curves(model, node), _list_curves(model, node, [covariate])
        centres = [trend.centre for trend in trends if trend.centre is not None]
        if {curve.centre for curve in row_curves} >= set(centres) or not find_inputs(*centres):
            return build_curve_bands(row_curves)
        trend_bands = build_curve_bands(trends)
        if not all(band.is_connected for band in trend_bands):
            return build_curve_bands(row_curves)
        # Omit the row bands if x has measurement error (they apply at the true x) or they hide the data.
        if covariate.true_value is not None or node.size > MAX_BAND_ROWS:
            return trend_bands
        row_bands = [replace(band, is_connected=False) for band in build_curve_bands(row_curves)]
        trend_names = {band.name for band in trend_bands}
        return [band for band in row_bands if band.name not in trend_names] + trend_bands

    def build_bands(
        self, fitted: CentreComponent, covariate: Covariate | None, x: Array
    ) -> list[CredibleBand]:
        """Return a band of the centre of `fitted` per group, or one if the groups share it."""
        curve, name, bands = fitted.centre, _format_name(self.model, self.node, fitted), []
        assert curve is not None
        valid_mask = np.isfinite(x) & ((x > 0) | (not self.is_log_x))
        is_shared = self.group_indices is None or self.row_axis not in curve.axes
        for group in [None] if is_shared else np.setdiff1d(np.asarray(self.group_indices), -1).tolist():
            rows = np.flatnonzero(valid_mask & (group is None or self.group_indices == group))
            if not len(rows):
                continue
            if covariate and (grid := self._evaluate_grid(curve, covariate, rows)):
                bands.append(CredibleBand(name, *grid, group))
                continue
            rows = rows[np.argsort(x[rows], kind="stable")][:: -(-len(rows) // MAX_BAND_ROWS)]
            axis = Axis("shown", len(rows))
            row_curve = restrict(curve, {self.row_axis: make_data(rows, [axis])})
            quantiles = self.posterior.compute_quantiles(row_curve, axis, self.row_axis.size)
            is_connected = covariate is None or _is_smooth(quantiles)
            bands.append(CredibleBand(name, x[rows], quantiles, group, is_connected))
        return bands

    def _evaluate_grid(self, curve: Expr, covariate: Covariate, rows: Indices) -> tuple[Array, Array] | None:
        """Return a regular grid and its quantiles, or None if `rows` differ in more than `covariate`."""
        column, row_index = covariate.source_column, {self.row_axis: make_data(rows[0])}
        # Replace the row index by data, since restricting it to one row would hide the dependence on rows.
        index_data = {iota(self.row_axis): make_data(np.arange(self.row_axis.size), [self.row_axis])}
        (curve,) = substitute([curve], index_data, expand_fixed=True)
        row_curve, x_expr = restrict(curve, row_index), restrict(covariate.values, row_index)
        lookups = (n for n in toposort([row_curve]) if isinstance(n.op, Take) and self.row_axis in n.op.axes)
        arrays = [lookup.args[0] for lookup in lookups]
        if column is None or not all(array is column or self._is_constant(array, rows) for array in arrays):
            return None
        column_values = evaluate_fixed(column)[rows]
        low, high, axis = column_values.min(), column_values.max(), Axis("grid", GRID_SIZE)
        is_log = self.is_log_x and low > 0
        points = np.geomspace(low, high, GRID_SIZE) if is_log else np.linspace(low, high, GRID_SIZE)
        grid = {take(column, row_index): make_data(points, [axis])}
        row_curve, x_expr = substitute([row_curve, x_expr], grid, expand_fixed=True)
        x = evaluate_fixed(x_expr, (axis,))
        return x, self.posterior.compute_quantiles(row_curve, axis, self.row_axis.size)

    def _is_constant(self, expr: Expr, rows: Indices) -> bool:
        index = expr.axes.index(self.row_axis)
        return expr.is_fixed and not np.ptp(np.take(evaluate_fixed(expr), rows, index), axis=index).any()


def _is_smooth(quantiles: Array) -> bool:
    """Return whether the median's row-to-row differences are small relative to its sd."""
    median = quantiles[len(quantiles) // 2]
    return len(median) > 2 and bool(np.std(np.diff(median)) <= 0.6 * np.std(median))


def write_fit_table(fit_plot: FitPlot, path: Path) -> None:
    def make_columns(band: CredibleBand) -> list[CsvColumn]:
        group = "" if band.group is None else fit_plot.groups[band.group]
        return [[band.name] * len(band.x), [group] * len(band.x), band.x, *band.quantiles]

    write_csv(path, FIT_CSV_HEADER, map(make_columns, fit_plot.bands))
