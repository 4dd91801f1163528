"""Computes the partial centring of each element of a hierarchical node.

An element is standardised by the normal posterior of its prior and a normal pseudo-observation that
approximates its data. With no data that is the non-centred form, and with much data the centred one
(Papaspiliopoulos et al. 2007). The posterior does not depend on the pseudo-observation.
"""

from dataclasses import dataclass

import numpy as np

from pgmcli.distributions import Distribution, MvNormal, ScalarFamily
from pgmcli.distributions.positive import LogNormal
from pgmcli.expr.analysis.affine import find_affine_form
from pgmcli.expr.graph import Array, Axes, Expr, find_inputs, get_shape, iota, make_data, to_expr
from pgmcli.expr.linalg.decompositions import cholesky, solve_triangular
from pgmcli.expr.linalg.structure import diagonal, identity, matvec, transpose
from pgmcli.expr.ops.arithmetic import add_all, log, sqrt, square, where
from pgmcli.expr.ops.indexing import rename_axis, take
from pgmcli.expr.ops.scan import scan
from pgmcli.model import Node
from pgmcli.rewrite.lags import ScanOrder, find_scan_order


@dataclass(frozen=True)
class PseudoObservation:
    """A normal approximation to the likelihood of each element, or of its log under a lognormal."""

    precision: Array
    estimate: Array
    sensitivities: tuple[tuple[Expr, Array], ...] = ()  # slopes of `estimate` in earlier values

    @classmethod
    def make_uninformative(cls, node: Node) -> PseudoObservation:
        return cls(np.zeros(get_shape(node.axes)), np.zeros(get_shape(node.axes)))

    @property
    def is_informative(self) -> bool:
        return bool(self.precision.any())

    def build_location(self, axes: Axes) -> Expr:
        estimate = make_data(self.estimate, axes)
        return estimate + add_all(value * make_data(slope, axes) for value, slope in self.sensitivities)


def match_location_scale(node: Node) -> tuple[Expr, Expr] | None:
    """Return the location and scale of a plated, non-chain `node` with a variable scale, or None."""
    return None if node.chain_axis else _extract_location_scale(node)


def _get_named_arguments(dist: Distribution) -> dict[str, Expr]:
    return dict(zip(getattr(dist, "parameters", ()), dist.get_arguments(), strict=False))


def find_scale(dist: Distribution) -> Expr | None:
    arguments = _get_named_arguments(dist)
    return arguments.get("sigma", arguments.get("scale"))


def _extract_location_scale(node: Node) -> tuple[Expr, Expr] | None:
    dist = node.dist
    if not isinstance(dist, ScalarFamily) or not node.axes or node.is_observed or node.ordered_axis:
        return None
    location, scale = _get_named_arguments(dist).get("mu"), find_scale(dist)
    if location is None or scale is None or not scale.is_variable:
        return None
    is_unbounded = dist.get_bounds()[0].literal == -np.inf or isinstance(dist, LogNormal)
    return (location, scale) if is_unbounded else None


def is_correlated(node: Node) -> bool:
    """Return whether `node` is a multivariate normal whose covariance depends on parameters."""
    dist = node.dist
    is_static_latent = not (node.is_observed or node.chain_axis)
    return is_static_latent and isinstance(dist, MvNormal) and dist.cov is not None and dist.cov.is_variable


def can_recentre(node: Node) -> bool:
    return bool(is_correlated(node) or match_location_scale(node) or LinearChain.from_node(node))


def compute_standardisation(
    node: Node, location: Expr, scale: Expr, pseudo_obs: PseudoObservation
) -> tuple[Expr, Expr]:
    """Return the centre and width that standardise each element of `node`, given `pseudo_obs`."""
    precision_ratio = make_data(pseudo_obs.precision, node.axes) * square(scale)
    centre = (location + precision_ratio * pseudo_obs.build_location(node.axes)) / (1 + precision_ratio)
    return centre, scale / sqrt(1 + precision_ratio)


class Whitening:
    """Maps between a multivariate normal's value and z = L^-1 (value - mu), which is sampled directly."""

    def __init__(self, node: Node) -> None:
        dist = node.dist
        assert isinstance(dist, MvNormal) and dist.cov is not None
        self._mu, self._cov, self._matrix_axes = dist.mu, dist.cov, (dist.axis, dist.column_axis)
        self._cholesky = cholesky(dist.cov, *self._matrix_axes)

    def whiten_value(self, free_value: Expr) -> Expr:
        return free_value

    def compute_log_jacobian(self) -> Expr:
        """Return terms whose sum is the log Jacobian determinant of `whiten_value`."""
        return to_expr(0)

    def compute_value(self, z: Expr) -> Expr:
        return self._mu + matvec(self._cholesky, z, *self._matrix_axes)

    def compute_free_value(self, value: Expr) -> Expr:
        return self._solve_lower(self._cholesky, value - self._mu)

    def _solve_lower(self, triangle: Expr, vector: Expr) -> Expr:
        return solve_triangular(triangle, vector, *self._matrix_axes)


class InformedWhitening(Whitening):
    """A whitening for pseudo-observations of precision W: with G = W^1/2 L, z has covariance (I + G'G)^-1.

    Andrews (1968) gives a square root of that from R R' = I + G G', with no matrix inverse or product.
    """

    def __init__(self, node: Node, pseudo_obs: PseudoObservation) -> None:
        super().__init__(node)
        self._weight = weight = make_data(np.sqrt(pseudo_obs.precision), node.axes)
        identity_matrix = identity(*self._matrix_axes)
        scaled_covariance = weight * rename_axis(weight, *self._matrix_axes) * self._cov
        self._root = cholesky(identity_matrix + scaled_covariance, *self._matrix_axes)
        self._root_plus_identity = self._root + identity_matrix
        deviation = pseudo_obs.build_location(node.axes) - self._mu
        self._innovation = self._solve_lower(self._root, weight * deviation)

    def whiten_value(self, free_value: Expr) -> Expr:
        correction = self._solve_lower(self._root_plus_identity, self._apply_g(free_value))
        return free_value + self._apply_g_transpose(self._root, self._innovation - correction)

    def compute_log_jacobian(self) -> Expr:
        return -log(diagonal(self._root, *self._matrix_axes))

    def compute_free_value(self, value: Expr) -> Expr:
        offset = super().compute_free_value(value) - self._apply_g_transpose(self._root, self._innovation)
        return offset + self._apply_g_transpose(self._root_plus_identity, self._apply_g(offset))

    def _apply_g(self, vector: Expr) -> Expr:
        """Return G v, where v is `vector`."""
        return self._weight * matvec(self._cholesky, vector, *self._matrix_axes)

    def _apply_g_transpose(self, triangle: Expr, vector: Expr) -> Expr:
        """Return G' T'^-1 v, where T is the lower `triangle` and v is `vector`."""
        axes = self._matrix_axes
        solution = solve_triangular(transpose(triangle, *axes), vector, *axes, is_upper=True)
        return matvec(transpose(self._cholesky, *axes), self._weight * solution, *axes)


@dataclass(frozen=True)
class LinearChain:
    """A chain whose mean is `offset + slope * previous`. The three expressions are in step order."""

    scan_order: ScanOrder
    offset: Expr
    slope: Expr
    scale: Expr

    @classmethod
    def from_node(cls, node: Node) -> LinearChain | None:
        location_scale, latent = _extract_location_scale(node), node.variable
        is_single_chain = node.chain_axis and len(node.cycle) <= 1
        if not is_single_chain or not location_scale or isinstance(node.dist, LogNormal):
            return None
        assert latent is not None
        form = find_affine_form(location_scale[0], [latent])
        if form is None or len(form.weights) != 1 or latent in find_inputs(location_scale[1]):
            return None
        ((term, slope),) = form.weights.items()
        scan_order = find_scan_order([term.access])
        if scan_order is None or term.reduced_axes or scan_order.compute_lag(term.access) != 1:
            return None
        return cls(scan_order, *map(scan_order.order_by_step, (form.offset, slope, location_scale[1])))

    def build_transform(self, free_value: Expr, x: Expr, pseudo_obs: PseudoObservation) -> tuple[Expr, ...]:
        """Return the value at `free_value`, the log of each width, and the free value that gives `x`.

        A backward information filter combines each element's pseudo-observation with all later ones.
        """
        scan_order, axis, variance = self.scan_order, self.scan_order.axis, square(self.scale)
        weight = scan_order.order_by_step(make_data(pseudo_obs.precision, x.axes))
        location = scan_order.order_by_step(pseudo_obs.build_location(x.axes))

        def combine_message(*message: Expr) -> tuple[Expr, Expr, Expr]:
            precision, information = weight + message[0], weight * location + message[1]
            return precision, information, 1 / (1 + variance * precision)

        def propagate_message(*message: Expr) -> list[Expr]:
            precision, information, shrinkage = combine_message(*message)
            next_precision = square(self.slope) * shrinkage * precision
            return [next_precision, self.slope * shrinkage * (information - precision * self.offset)]

        _, information, shrinkage = combine_message(*scan(axis, [0, 0], propagate_message, reverse=True))
        intercept = shrinkage * (self.offset + variance * information)
        coefficient, width = shrinkage * self.slope, self.scale * sqrt(shrinkage)
        increment = intercept + width * scan_order.order_by_step(free_value)
        (previous_value,) = scan(axis, [0], lambda previous_value: [increment + coefficient * previous_value])
        x_by_step, step_index = scan_order.order_by_step(x), iota(axis)
        previous_x = where(step_index > 0, take(x_by_step, {axis: step_index - 1}), 0)
        inverse = (x_by_step - intercept - coefficient * previous_x) / width
        value = increment + coefficient * previous_value
        return tuple(map(scan_order.order_by_row, (value, log(width), inverse)))
