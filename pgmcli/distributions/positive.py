"""Distribution families supported on a half-line."""

import math

import numpy as np

from pgmcli.distributions import scalar
from pgmcli.distributions.real import Normal, StudentT
from pgmcli.distributions.scalar import MIN_POSITIVE, POSITIVE, REAL, Parameter, Rng, ScalarFamily
from pgmcli.expr.graph import Array, Expr, to_expr
from pgmcli.expr.incomplete import log_beta_lower, log_gamma_lower, log_gamma_upper
from pgmcli.expr.ops.arithmetic import exp, log, log1p, mul_no_nan, square, where
from pgmcli.expr.ops.special import LOG_2, SQRT_HALF, erf, lgamma, log_complement
from pgmcli.expr.ops.transcendental import atan2


class PositiveFamily(ScalarFamily):
    constant_bounds = (0, math.inf)


class HalfNormal(PositiveFamily):
    name = "halfnormal"
    sigma = Parameter(POSITIVE)

    def _log_density(self, x: Expr) -> Expr:
        return Normal(0, self.sigma).log_density(x) + LOG_2

    def _log_cdf(self, x: Expr) -> Expr:
        return log(erf(SQRT_HALF * x / self.sigma))

    def _log_sf(self, x: Expr) -> Expr:
        return Normal(0, self.sigma).log_sf(x) + LOG_2

    def _draw_variates(self, rng: Rng, sigma: Array) -> Array:
        return np.abs(rng.normal(0, sigma))

    def get_centre(self) -> Expr:
        return math.sqrt(2 / math.pi) * self.sigma


class HalfCauchy(PositiveFamily):
    name = "halfcauchy"
    scale = Parameter(POSITIVE)

    def _log_density(self, x: Expr) -> Expr:
        return -log1p(square(x / self.scale)) - log(self.scale) + math.log(2 / math.pi)

    def _log_cdf(self, x: Expr) -> Expr:
        return log(2 / math.pi * atan2(x, self.scale))

    def _log_sf(self, x: Expr) -> Expr:
        return log(2 / math.pi * atan2(self.scale, x))

    def _draw_variates(self, rng: Rng, scale: Array) -> Array:
        return scale * np.abs(rng.standard_cauchy(len(scale)))

    def get_centre(self) -> Expr:
        return self.scale


class HalfStudentT(PositiveFamily):
    name = "halfstudent_t"
    nu, sigma = Parameter(POSITIVE), Parameter(POSITIVE)

    def _log_density(self, x: Expr) -> Expr:
        return StudentT(self.nu, 0, self.sigma).log_density(x) + LOG_2

    def _log_cdf(self, x: Expr) -> Expr:
        return log_beta_lower(0.5, 0.5 * self.nu, 2 * log(x / self.sigma) - log(self.nu))

    def _log_sf(self, x: Expr) -> Expr:
        return StudentT(self.nu, 0, self.sigma).log_sf(x) + LOG_2

    def _draw_variates(self, rng: Rng, nu: Array, sigma: Array) -> Array:
        return sigma * np.abs(rng.standard_t(nu))

    def get_centre(self) -> Expr:
        """Approximate the median: exact at `nu = 1` and as `nu` tends to infinity, else within 2%."""
        return self.sigma * (0.67449 + 0.32551 / self.nu**1.15)


class LogNormal(PositiveFamily):
    name = "lognormal"
    mu, sigma = Parameter(REAL), Parameter(POSITIVE)

    def is_in_support(self, x: Expr) -> Expr:
        return POSITIVE.contains(x)

    def _log_density(self, x: Expr) -> Expr:
        return Normal(*self.args).log_density(log(x)) - log(x)

    def _log_cdf(self, x: Expr) -> Expr:
        return Normal(*self.args).log_cdf(log(x))

    def _log_sf(self, x: Expr) -> Expr:
        return Normal(*self.args).log_sf(log(x))

    def _draw_variates(self, rng: Rng, mu: Array, sigma: Array) -> Array:
        return np.maximum(rng.lognormal(mu, sigma), MIN_POSITIVE)

    def get_centre(self) -> Expr:
        return exp(self.mu)


class Exponential(PositiveFamily):
    name = "exponential"
    rate = Parameter(POSITIVE)

    def _log_density(self, x: Expr) -> Expr:
        return log(self.rate) - self.rate * x

    def _log_cdf(self, x: Expr) -> Expr:
        return log_complement(self._log_sf(x))

    def _log_sf(self, x: Expr) -> Expr:
        return -(self.rate * x)

    def _draw_variates(self, rng: Rng, rate: Array) -> Array:
        return rng.exponential(1 / rate)

    def get_centre(self) -> Expr:
        return 1 / self.rate


class GammaFamily(PositiveFamily):
    """The base class of the parametrisations of the gamma distribution."""

    @staticmethod
    def _get_shape_rate[Value: (Expr, Array)](*args: Value) -> tuple[Value, Value | float]:
        return args[0], args[1]

    def is_in_support(self, x: Expr) -> Expr:
        return super().is_in_support(x) & scalar.is_regular_power(x, self._get_shape_rate(*self.args)[0] - 1)

    def _log_density(self, x: Expr) -> Expr:
        shape, rate = self._get_shape_rate(*self.args)
        return mul_no_nan(shape - 1, log(x)) - rate * x + shape * log(rate) - lgamma(shape)

    def _log_cdf(self, x: Expr) -> Expr:
        shape, rate = self._get_shape_rate(*self.args)
        return log_gamma_lower(shape, rate * x)

    def _log_sf(self, x: Expr) -> Expr:
        shape, rate = self._get_shape_rate(*self.args)
        return log_gamma_upper(shape, rate * x)

    def _draw_variates(self, rng: Rng, *args: Array) -> Array:
        shape, rate = self._get_shape_rate(*args)
        return np.maximum(rng.gamma(shape) / rate, MIN_POSITIVE)

    def get_centre(self) -> Expr:
        shape, rate = self._get_shape_rate(*self.args)
        return shape / rate


class Gamma(GammaFamily):
    name = "gamma"
    shape, rate = Parameter(POSITIVE), Parameter(POSITIVE)


class ChiSquared(GammaFamily):
    name = "chi2"
    nu = Parameter(POSITIVE)

    @staticmethod
    def _get_shape_rate[Value: (Expr, Array)](*args: Value) -> tuple[Value, float]:
        return 0.5 * args[0], 0.5


class InverseGammaFamily(PositiveFamily):
    """The base class of the parametrisations of the inverse gamma distribution."""

    @staticmethod
    def _get_shape_scale[Value: (Expr, Array)](*args: Value) -> tuple[Value, Value]:
        return args[0], args[1]

    def is_in_support(self, x: Expr) -> Expr:
        return POSITIVE.contains(x)

    def _log_density(self, x: Expr) -> Expr:
        shape, beta = self._get_shape_scale(*self.args)
        return -(shape + 1) * log(x) - beta / x + shape * log(beta) - lgamma(shape)

    def _log_cdf(self, x: Expr) -> Expr:
        shape, beta = self._get_shape_scale(*self.args)
        return log_gamma_upper(shape, beta / x)

    def _log_sf(self, x: Expr) -> Expr:
        shape, beta = self._get_shape_scale(*self.args)
        return log_gamma_lower(shape, beta / x)

    def _draw_variates(self, rng: Rng, *args: Array) -> Array:
        shape, beta = self._get_shape_scale(*args)
        return 1 / np.maximum(rng.gamma(shape) / beta, MIN_POSITIVE)

    def get_centre(self) -> Expr:
        """Return the mean, or `1 / E[1 / x]` where the mean does not exist."""
        shape, beta = self._get_shape_scale(*self.args)
        return beta / where(shape > 1, shape - 1, shape)


class InverseGamma(InverseGammaFamily):
    name = "invgamma"
    shape, scale = Parameter(POSITIVE), Parameter(POSITIVE)


class ScaledInverseChiSquared(InverseGammaFamily):
    name = "scaled_inv_chi2"
    nu, s2 = Parameter(POSITIVE), Parameter(POSITIVE)

    @staticmethod
    def _get_shape_scale[Value: (Expr, Array)](*args: Value) -> tuple[Value, Value]:
        nu, s2 = args
        return 0.5 * nu, 0.5 * nu * s2


class Weibull(PositiveFamily):
    name = "weibull"
    shape, scale = Parameter(POSITIVE), Parameter(POSITIVE)

    def is_in_support(self, x: Expr) -> Expr:
        return super().is_in_support(x) & scalar.is_regular_power(x, self.shape - 1)

    def _compute_log_cumulative_hazard(self, x: Expr) -> Expr:
        return self.shape * (log(x) - log(self.scale))

    def _log_density(self, x: Expr) -> Expr:
        log_hazard = mul_no_nan(self.shape - 1, log(x)) - self.shape * log(self.scale) + log(self.shape)
        return log_hazard + where(x > 0, self._log_sf(x), 0)

    def _log_cdf(self, x: Expr) -> Expr:
        log_cumulative_hazard = self._compute_log_cumulative_hazard(x)
        return where(log_cumulative_hazard < -40, log_cumulative_hazard, log_complement(self._log_sf(x)))

    def _log_sf(self, x: Expr) -> Expr:
        return -exp(self._compute_log_cumulative_hazard(x))

    def _draw_variates(self, rng: Rng, shape: Array, scale: Array) -> Array:
        return np.maximum(scale * rng.weibull(shape), MIN_POSITIVE)

    def get_centre(self) -> Expr:
        return self.scale * exp(lgamma(1 + 1 / self.shape))


class Pareto(ScalarFamily):
    name = "pareto"
    minimum, alpha = Parameter(POSITIVE), Parameter(POSITIVE)

    def get_bounds(self) -> tuple[Expr, Expr]:
        return self.minimum, to_expr(math.inf)

    def _log_density(self, x: Expr) -> Expr:
        return log(self.alpha) + self.alpha * log(self.minimum) - (self.alpha + 1) * log(x)

    def _log_cdf(self, x: Expr) -> Expr:
        return log_complement(self._log_sf(x))

    def _log_sf(self, x: Expr) -> Expr:
        return -self.alpha * log(x / self.minimum)

    def _draw_variates(self, rng: Rng, minimum: Array, alpha: Array) -> Array:
        return minimum * (1 + rng.pareto(alpha))

    def get_centre(self) -> Expr:
        return self.minimum * exp(LOG_2 / self.alpha)
