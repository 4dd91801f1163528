"""Distribution families supported on an interval or on the circle."""

import math
from abc import abstractmethod

import numpy as np

from pgmcli.distributions import scalar
from pgmcli.distributions.base import Requirement
from pgmcli.distributions.scalar import NON_NEGATIVE, POSITIVE, REAL, Domain, Parameter, Rng, is_regular_power
from pgmcli.expr.graph import Array, Axis, Expr, make_data, to_expr
from pgmcli.expr.incomplete import log_beta_lower
from pgmcli.expr.ops import arithmetic as ops
from pgmcli.expr.ops.arithmetic import exp, floor, log, log1p, minimum, mul_no_nan, sqrt, square, where
from pgmcli.expr.ops.indexing import reduce_max, reduce_sum, stop_gradient
from pgmcli.expr.ops.special import LOG_2, LOG_2PI, lgamma, log_scaled_i0
from pgmcli.expr.ops.transcendental import asin, expm1, sin
from pgmcli.expr.quadrature import LOG_CUTOFF, integrate_interval

# Within 2 pi of its mode, the von Mises density has four monotonic segments, each adjacent to a peak.
_SEGMENT_AXIS = Axis("segment", 4)
_SEGMENT_STARTS = make_data(math.pi * np.arange(-2, 2), [_SEGMENT_AXIS])
_SEGMENT_PEAKS = make_data(math.pi * np.array([-2, 0, 0, 2]), [_SEGMENT_AXIS])
_IS_DECREASING = make_data([1, 0, 1, 0], [_SEGMENT_AXIS])


class IntervalFamily(scalar.ScalarFamily):
    """A family whose last two arguments are the bounds of its support."""

    @abstractmethod
    def _compute_log_integral(self, start: Expr, end: Expr) -> Expr:
        """Return the log integral of the unnormalised density from `start` to `end`."""

    def _log_cdf(self, x: Expr) -> Expr:
        low, high = self.get_bounds()
        return self._compute_log_integral(low, x) - self._compute_log_integral(low, high)

    def _log_sf(self, x: Expr) -> Expr:
        low, high = self.get_bounds()
        return self._compute_log_integral(x, high) - self._compute_log_integral(low, high)

    def get_bounds(self) -> tuple[Expr, Expr]:
        return self.args[-2], self.args[-1]

    def get_requirements(self) -> list[Requirement]:
        low, high = self.get_bounds()
        ordering_requirement = Requirement("high", high, low < high, "must be greater than `low`")
        return [*super().get_requirements(), ordering_requirement]


class Uniform(IntervalFamily):
    name = "uniform"
    low, high = Parameter(REAL), Parameter(REAL)

    def _log_density(self, x: Expr) -> Expr:
        return -log(self.high - self.low)

    def _compute_log_integral(self, start: Expr, end: Expr) -> Expr:
        return log(end - start)

    def _draw_variates(self, rng: Rng, low: Array, high: Array) -> Array:
        return low + (high - low) * rng.random(len(low))

    def get_centre(self) -> Expr:
        return 0.5 * (self.low + self.high)


class LogUniform(IntervalFamily):
    name = "loguniform"
    low, high = Parameter(POSITIVE), Parameter(POSITIVE)

    def _compute_log_integral(self, start: Expr, end: Expr) -> Expr:
        return log(log(end) - log(start))

    def _log_density(self, x: Expr) -> Expr:
        return -log(x) - self._compute_log_integral(self.low, self.high)

    def _draw_variates(self, rng: Rng, low: Array, high: Array) -> Array:
        return np.clip(np.exp(rng.uniform(np.log(low), np.log(high))), low, high)

    def get_centre(self) -> Expr:
        return sqrt(self.low) * sqrt(self.high)


class PowerLaw(IntervalFamily):
    name = "powerlaw"
    index, low = Parameter(REAL), Parameter(NON_NEGATIVE)
    high = Parameter(Domain("must be positive", lambda x: x > 0))

    def get_requirements(self) -> list[Requirement]:
        index = self.index
        converges_at_low = (self.low > 0) | (index > -1)
        converges_at_high = (self.high < math.inf) | (index < -1)
        return [
            *super().get_requirements(),
            Requirement("index", index, converges_at_low, "must be greater than -1 where `low` is 0"),
            Requirement("index", index, converges_at_high, "must be less than -1 where `high` is infinite"),
        ]

    def is_in_support(self, x: Expr) -> Expr:
        return super().is_in_support(x) & (x < math.inf) & is_regular_power(x, self.index)

    def _compute_log_integral(self, start: Expr, end: Expr) -> Expr:
        """Return the log integral of `x ** index` from `start` to `end`, by a series near `index = -1`."""
        power, log_start, log_end = self.index + 1, log(start), log(end)
        is_unbounded = abs(log_end - log_start) >= math.inf
        log_ratio = power * where(is_unbounded, 1, log_end - log_start)  # avoids NaN derivatives
        midpoint_term = 0.5 * power * (log_start + log_end) + log(log_end - log_start)
        series = midpoint_term + square(log_ratio) / 24 - log_ratio**4 / 2880
        leading_term = power * where(power > 0, log_end, log_start) - log(abs(power))
        closed_form = leading_term + log(-expm1(-abs(log_ratio)))
        return where(is_unbounded, leading_term, where(abs(log_ratio) < 0.02, series, closed_form))

    def _log_density(self, x: Expr) -> Expr:
        return mul_no_nan(self.index, log(x)) - self._compute_log_integral(self.low, self.high)

    def _draw_variates(self, rng: Rng, index: Array, low: Array, high: Array) -> Array:
        power, log_span, uniforms = index + 1, np.log(high) - np.log(low), rng.random(len(low))
        log_offset = np.log1p(uniforms * np.expm1(-np.abs(power) * log_span)) / power
        draws = np.where(power > 0, high, low) * np.exp(np.where(power, log_offset, uniforms * log_span))
        return np.clip(draws, np.maximum(low, scalar.MIN_POSITIVE), high)

    def get_centre(self) -> Expr:
        power, log_low, log_high = self.index + 1, log(self.low), log(self.high)
        log_median = (ops.logaddexp(power * log_low, power * log_high) - LOG_2) / power
        return exp(where(abs(power) < 1e-8, 0.5 * (log_low + log_high), log_median))


class Beta(scalar.ScalarFamily):
    name = "beta"
    a, b = Parameter(POSITIVE), Parameter(POSITIVE)
    constant_bounds = (0, 1)

    def is_in_support(self, x: Expr) -> Expr:
        a, b = self.args
        return super().is_in_support(x) & is_regular_power(x, a - 1) & is_regular_power(1 - x, b - 1)

    def _log_density(self, x: Expr) -> Expr:
        a, b = self.args
        log_kernel = mul_no_nan(a - 1, log(x)) + mul_no_nan(b - 1, log1p(-x))
        return log_kernel + (lgamma(a + b) - lgamma(a) - lgamma(b))

    def _log_cdf(self, x: Expr) -> Expr:
        return log_beta_lower(self.a, self.b, log(x) - log1p(-x))

    def _log_sf(self, x: Expr) -> Expr:
        return log_beta_lower(self.b, self.a, log1p(-x) - log(x))

    def _draw_variates(self, rng: Rng, a: Array, b: Array) -> Array:
        return np.clip(rng.beta(a, b), scalar.MIN_POSITIVE, math.nextafter(1, 0))

    def get_centre(self) -> Expr:
        return self.a / (self.a + self.b)


class VonMises(scalar.ScalarFamily):
    name = "vonmises"
    mu, kappa = Parameter(REAL), Parameter(NON_NEGATIVE)
    is_circular = True
    constant_bounds = (-math.pi, math.pi)

    def is_in_support(self, x: Expr) -> Expr:
        return ops.is_finite(x)

    def _log_kernel(self, offset: Expr) -> Expr:
        return -2 * self.kappa * square(sin(0.5 * offset))

    def _compute_log_normaliser(self) -> Expr:
        return log_scaled_i0(self.kappa) + LOG_2PI

    def _log_density(self, x: Expr) -> Expr:
        return self._log_kernel(x - self.mu) - self._compute_log_normaliser()

    def _compute_log_arc_mass(self, start: Expr, end: Expr) -> Expr:
        """Return the log probability of the arc from `start` to `end`, by quadrature on each segment."""
        offsets = start - self.get_centre(), end - self.get_centre()
        starts, ends = _SEGMENT_STARTS, _SEGMENT_STARTS + math.pi
        low, high = (where(x < starts, starts, minimum(x, ends)) - _SEGMENT_PEAKS for x in offsets)
        min_distance = where(_IS_DECREASING, low, -high)
        max_distance = where(_IS_DECREASING, high, -low)
        haversine = square(sin(0.5 * min_distance)) + 0.5 * LOG_CUTOFF / self.kappa
        cutoff_distance = stop_gradient(2 * asin(sqrt(haversine)))
        length = where(haversine < 1, minimum(max_distance, cutoff_distance), max_distance) - min_distance
        log_maxima = ops.mask_log_prob(low < high, self._log_kernel(min_distance))
        log_peak = stop_gradient(reduce_max(log_maxima, [_SEGMENT_AXIS]))
        integrals = integrate_interval(
            lambda offset: exp(minimum(self._log_kernel(offset) - log_peak, 1)), min_distance, length
        )
        return log_peak + log(reduce_sum(integrals, [_SEGMENT_AXIS])) - self._compute_log_normaliser()

    def _log_cdf(self, x: Expr) -> Expr:
        return self._compute_log_arc_mass(to_expr(-math.pi), x)

    def _log_sf(self, x: Expr) -> Expr:
        return self._compute_log_arc_mass(x, to_expr(math.pi))

    def _draw_variates(self, rng: Rng, mu: Array, kappa: Array) -> Array:
        return (mu + rng.vonmises(0, kappa) + math.pi) % (2 * math.pi) - math.pi

    def get_centre(self) -> Expr:
        return self.mu - 2 * math.pi * floor(self.mu / (2 * math.pi) + 0.5)
