"""Evaluate expressions at a MAP estimate, and compute its residuals, weights and outliers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pgmcli.distributions.real import SymmetricFamily
from pgmcli.expr.autodiff import build_gradient
from pgmcli.expr.evaluate import evaluate, evaluate_fixed
from pgmcli.expr.graph import Array, Axes, Axis, Expr, broadcast_axes, find_inputs, get_shape, make_input
from pgmcli.infer.posterior import Outliers
from pgmcli.labels import format_element_names
from pgmcli.model import ModelIR, Node
from pgmcli.model.plates import Plates, get_plate_axes
from pgmcli.optimise.result import FittedModel
from pgmcli.report.curves.bands import BAND_DRAWS, BAND_QUANTILES, SampledCurvePosterior
from pgmcli.report.curves.components import compute_fitted_value
from pgmcli.report.curves.covariates import select_plot_node

DEFAULT_Z_THRESHOLD = 3.0  # flags a row by |z| if the spec has no `report.outliers`
RESIDUAL_TOLERANCE = 1e-12  # relative to the observation; for rows that an L1 fit interpolates
NEAR_ZERO = 1e-6  # psi(z) / z at this z approximates its limit at 0


@dataclass(frozen=True)
class Loss:
    """The loss rho(z) = log p(0) - log p(z), divided by its curvature at 0 if finite and positive.

    This interprets a location-scale density as the loss of an M-estimator (Huber 1964; Hampel 1974).
    """

    family: type[SymmetricFamily]
    shapes: dict[str, Array]  # the arguments other than location and scale; scalar or per element

    @staticmethod
    def list_shape_names(family: type[SymmetricFamily]) -> list[str]:
        mu_index = family.parameters.index("mu")
        return [*family.parameters[:mu_index], *family.parameters[mu_index + 2 :]]

    def compute_rho(self, z: Array) -> Array:
        unscaled_loss = self._evaluate_unscaled(z) - self._evaluate_unscaled(np.zeros(1))
        return unscaled_loss / self._compute_limits_at_zero()[0]

    def compute_psi(self, z: Array) -> Array:
        return self._evaluate_unscaled(z, derivative=True) / self._compute_limits_at_zero()[0]

    def compute_weight(self, z: Array) -> Array:
        weight_at_zero = self._compute_limits_at_zero()[1]
        with np.errstate(all="ignore"):
            is_near_zero = abs(z) <= NEAR_ZERO * (weight_at_zero == 1)
            weight = np.where(is_near_zero, weight_at_zero, self.compute_psi(z) / z)
        return np.where(np.isnan(z), np.nan, weight)

    def _compute_limits_at_zero(self) -> tuple[Array, Array]:
        """Return the normalising divisor, and the weight at z = 0."""
        points = np.array([[NEAR_ZERO], [10 * NEAR_ZERO]])
        inner_ratio, outer_ratio = (self._evaluate_unscaled(z, derivative=True) / z for z in points)
        is_quadratic = np.isclose(inner_ratio, outer_ratio, rtol=1e-5, atol=0) & (inner_ratio > 0)
        weight = np.where(is_quadratic, 1.0, np.where(inner_ratio > outer_ratio, np.inf, 0.0))
        return np.where(is_quadratic, inner_ratio, 1.0), weight

    def _evaluate_unscaled(self, z: Array, derivative: bool = False) -> Array:
        """Return the negative standard log density at `z`, or its derivative if `derivative` is set."""
        arrays = np.broadcast_arrays(z, *self.shapes.values())
        axis = Axis("cell", arrays[0].size)
        inputs = {name: make_input(name, [axis]) for name in ("z", *self.shapes)}
        dist = self.family(*(inputs.get(name, float(name != "mu")) for name in self.family.parameters))
        expr = -dist.log_density(inputs["z"])
        if derivative:
            (expr,) = build_gradient(expr, [inputs["z"]])
        values = dict(zip(inputs.values(), (array.reshape(1, -1) for array in arrays), strict=True))
        return evaluate([expr], values)[0].reshape(arrays[0].shape)


@dataclass(frozen=True)
class Residuals:
    """Elementwise residuals of one node; NaN for missing, censored or excluded elements."""

    node: Node
    observed_values: Array
    centre: Array
    residual: Array
    z: Array  # all NaN if `loss` is None
    loss: Loss | None

    @cached_property
    def weight(self) -> Array:
        return self.loss.compute_weight(self.z) if self.loss else self.z


def list_residual_nodes(model: ModelIR) -> list[Node]:
    """Return the observed nodes that have a fitted value, starting with the plotted node."""
    observed_nodes = (node for node in model.declared_nodes if node.observation and node.state_labels is None)
    nodes = [node for node in observed_nodes if compute_fitted_value(model, node) is not None]
    plot_node = select_plot_node(model)
    return sorted(nodes, key=lambda node: node is not plot_node)


def compute_residuals(fit_result: FittedModel, node: Node) -> Residuals:
    dist, observation, axes = node.dist, node.observation, get_plate_axes(node.plates)
    centre_expr = compute_fitted_value(fit_result.model, node)
    assert observation and centre_expr is not None
    observed = evaluate_fixed(observation.values, axes).ravel()
    centre = evaluate_at_mode(fit_result, centre_expr, axes).ravel()
    excluded_mask = evaluate_fixed(observation.latent_mask | observation.unmodelled_mask, axes).ravel() != 0
    with np.errstate(all="ignore"):
        residual = observed - centre
        residual[abs(residual) < RESIDUAL_TOLERANCE * abs(observed)] = 0
        residual[excluded_mask] = np.nan
        if not isinstance(dist, SymmetricFamily) or not is_determined_by_mode(fit_result, *dist.args):
            return Residuals(node, observed, centre, residual, np.full(len(residual), np.nan), None)
        z = residual / evaluate_at_mode(fit_result, dist.scale_parameter, axes).ravel()
    shapes = {}
    for name in Loss.list_shape_names(type(dist)):
        argument = getattr(dist, name)
        shapes[name] = evaluate_at_mode(fit_result, argument, axes if argument.axes else ()).ravel()
    return Residuals(node, observed, centre, residual, z, Loss(type(dist), shapes))


def score_outliers(fit_result: FittedModel, residuals: Residuals | None) -> Outliers | None:
    """Score each element by `report.outliers`, or else by the |z| of `residuals`."""
    model = fit_result.model
    if model.outliers:
        plates, threshold = model.outliers.plates, model.spec.report.threshold
        score = evaluate_at_mode(fit_result, model.outliers.expr, get_plate_axes(plates)).ravel()
    elif residuals and residuals.loss and residuals.node.plates:
        plates, threshold, score = residuals.node.plates, DEFAULT_Z_THRESHOLD, abs(residuals.z)
    else:
        return None
    columns = model.read_used_columns(plates[0]) if len(plates) == 1 else {}
    return Outliers(format_element_labels(plates), score, threshold, columns)


def has_outlier_scores(model: ModelIR, residuals: Residuals) -> bool:
    """Return whether the outlier scores are indexed like the elements of `residuals.node`."""
    return model.outliers is None or model.outliers.plates == residuals.node.plates


def format_element_labels(plates: Plates) -> Sequence[str]:
    if len(plates) == 1:
        return plates[0].labels
    return [name[1:-1] for name in format_element_names("", [plate.labels for plate in plates])]


def prepend_weight_columns(outliers: Outliers, z: Array, weight: Array) -> Outliers:
    """Prepend `z` and `weight` columns. A data column of either name becomes `z.1` or `weight.1`."""
    derived = {"z": z, "weight": weight}
    columns = {f"{name}.1" if name in derived else name: column for name, column in outliers.columns.items()}
    return replace(outliers, columns={**derived, **columns})


def is_determined_by_mode(fit_result: FittedModel, *exprs: Expr) -> bool:
    """Return whether the mode determines `exprs`, that is, they depend on no marginalised node."""
    return all(variable in fit_result.values for variable in find_inputs(*exprs))


def evaluate_at_mode(fit_result: FittedModel, expr: Expr, axes: Axes) -> Array:
    """Evaluate `expr` at the mode, averaging over the conditional posterior of marginalised nodes."""
    recoverer = fit_result.recoverer
    if not is_determined_by_mode(fit_result, expr) and (moments := recoverer.get_conditional_moments(expr)):
        expr = moments[0]
    if is_determined_by_mode(fit_result, expr):
        return broadcast_axes(evaluate([expr], fit_result.values)[0], expr.axes, axes)[0]
    batches = recoverer.draw_batches([(expr, axes)], _repeat_mode(fit_result), np.random.default_rng(0))
    return np.reshape(sum(batch[0].sum(axis=0) for batch in batches), get_shape(axes)) / BAND_DRAWS


def _repeat_mode(fit_result: FittedModel) -> Array:
    return np.broadcast_to(fit_result.points[:1], (BAND_DRAWS, fit_result.points.shape[1]))


@dataclass(frozen=True)
class LaplaceCurvePosterior:
    """A curve's Laplace quantiles (NaN if unavailable), with the median replaced by the mode."""

    fitted: FittedModel

    def compute_mean(self, curve: Expr, axis: Axis) -> Array:
        return evaluate_at_mode(self.fitted, curve, (axis,))

    def compute_quantiles(self, curve: Expr, axis: Axis, row_count: int) -> Array:
        points = self.fitted.points[1:] if self.fitted.points.size else _repeat_mode(self.fitted)
        quantiles = np.full((len(BAND_QUANTILES), axis.size), np.nan)
        if len(points):
            posterior = SampledCurvePosterior(self.fitted.recoverer, points[None])
            quantiles = posterior.compute_quantiles(curve, axis, row_count)
        quantiles[BAND_QUANTILES.index(0.5)] = self.compute_mean(curve, axis)
        return quantiles
