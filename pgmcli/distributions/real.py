"""Distribution families supported on the real line."""

import math
from abc import abstractmethod

import numpy as np

from pgmcli.distributions.base import DrawContext
from pgmcli.distributions.scalar import POSITIVE, REAL, Parameter, Rng, ScalarFamily
from pgmcli.expr.graph import Array, Expr, to_expr
from pgmcli.expr.incomplete import log_beta_lower, log_gamma_upper
from pgmcli.expr.ops.arithmetic import exp, log, log1p, mask_log_prob, minimum, softplus, sqrt, square, where
from pgmcli.expr.ops.elementwise import import_special
from pgmcli.expr.ops.indexing import stop_gradient
from pgmcli.expr.ops.special import LOG_2, LOG_SQRT_2PI, SQRT_HALF, erf, lgamma, log_normal_cdf, log_rising
from pgmcli.expr.ops.transcendental import atan2
from pgmcli.expr.quadrature import LOG_CUTOFF, integrate_interval

SQRT_2PI = math.sqrt(2 * math.pi)


class SymmetricFamily(ScalarFamily):
    """A location-scale family with an even standard density, location `mu` and scale `scale_parameter`."""

    mu: Parameter

    @property
    def scale_parameter(self) -> Expr:
        return self.args[self.parameters.index("mu") + 1]

    @abstractmethod
    def _log_kernel(self, z: Expr) -> Expr:
        """Return the unnormalised standard log density at `z`; `_log_normaliser` normalises it."""

    @property
    @abstractmethod
    def _log_normaliser(self) -> Expr: ...

    @abstractmethod
    def _standard_log_sf(self, t: Expr) -> Expr:
        """Return `log P(Z > t)` for `t >= 0`."""

    def _standard_log_cdf(self, z: Expr) -> Expr:
        log_tail = self._standard_log_sf(where(z < 0, -z, z))  # `abs` has derivative 0 at 0
        return where(z < 0, log_tail, log1p(-exp(log_tail)))

    def _log_density(self, x: Expr) -> Expr:
        scale = self.scale_parameter
        return self._log_kernel((x - self.mu) / scale) - log(scale) - self._log_normaliser

    def _log_cdf(self, x: Expr) -> Expr:
        return self._standard_log_cdf((x - self.mu) / self.scale_parameter)

    def _log_sf(self, x: Expr) -> Expr:
        return self._standard_log_cdf(-((x - self.mu) / self.scale_parameter))

    def _log_sf_near_zero(self, t: Expr) -> Expr:
        """Return `_standard_log_sf` for `t` so close to 0 that the kernel equals 1."""
        return log(0.5 - t * exp(-self._log_normaliser))

    def get_centre(self) -> Expr:
        return self.mu


class Normal(SymmetricFamily):
    name = "normal"
    _log_normaliser = to_expr(LOG_SQRT_2PI)
    mu, sigma = Parameter(REAL), Parameter(POSITIVE)

    def _log_kernel(self, z: Expr) -> Expr:
        return -0.5 * square(z)

    def _standard_log_sf(self, t: Expr) -> Expr:
        return log_normal_cdf(-t)

    def _standard_log_cdf(self, z: Expr) -> Expr:
        return self._standard_log_sf(-z)

    def _draw_variates(self, rng: Rng, mu: Array, sigma: Array) -> Array:
        return mu + sigma * rng.standard_normal(len(mu))  # twice as fast as `rng.normal`


class StudentT(SymmetricFamily):
    name = "student_t"
    nu, mu, sigma = Parameter(POSITIVE), Parameter(REAL), Parameter(POSITIVE)

    def _log_kernel(self, z: Expr) -> Expr:
        return -0.5 * (self.nu + 1) * log1p(square(z) / self.nu)

    @property
    def _log_normaliser(self) -> Expr:
        return 0.5 * (log(self.nu) + math.log(math.pi)) - log_rising(0.5 * self.nu, 0.5)

    def _standard_log_sf(self, t: Expr) -> Expr:
        log_tail = log_beta_lower(0.5 * self.nu, 0.5, log(self.nu) - 2 * log(t)) - LOG_2
        return where(t < 1e-8, self._log_sf_near_zero(t), log_tail)

    def _draw_variates(self, rng: Rng, nu: Array, mu: Array, sigma: Array) -> Array:
        return mu + sigma * rng.standard_t(nu)


class Cauchy(SymmetricFamily):
    name = "cauchy"
    _log_normaliser = to_expr(math.log(math.pi))
    mu, scale = Parameter(REAL), Parameter(POSITIVE)

    def _log_kernel(self, z: Expr) -> Expr:
        return -log1p(square(z))

    def _standard_log_sf(self, t: Expr) -> Expr:
        return log(atan2(1, t) / math.pi)

    def _draw_variates(self, rng: Rng, mu: Array, scale: Array) -> Array:
        return mu + scale * rng.standard_cauchy(len(mu))


class Laplace(SymmetricFamily):
    name = "laplace"
    _log_normaliser = to_expr(LOG_2)
    mu, scale = Parameter(REAL), Parameter(POSITIVE)

    def _log_kernel(self, z: Expr) -> Expr:
        return -abs(z)

    def _standard_log_sf(self, t: Expr) -> Expr:
        return -t - LOG_2

    def _draw_variates(self, rng: Rng, mu: Array, scale: Array) -> Array:
        return rng.laplace(mu, scale)


class Logistic(SymmetricFamily):
    name = "logistic"
    _log_normaliser = to_expr(0)
    mu, scale = Parameter(REAL), Parameter(POSITIVE)

    def _log_kernel(self, z: Expr) -> Expr:
        return z - 2 * softplus(z)

    def _standard_log_sf(self, t: Expr) -> Expr:
        return -softplus(t)

    def _draw_variates(self, rng: Rng, mu: Array, scale: Array) -> Array:
        return rng.logistic(mu, scale)


class GeneralisedNormal(SymmetricFamily):
    name = "gennorm"
    mu, scale, p = Parameter(REAL), Parameter(POSITIVE), Parameter(POSITIVE)

    def _log_kernel(self, z: Expr) -> Expr:
        return -where(z, exp(self.p * log(abs(z))), 0)

    @property
    def _log_normaliser(self) -> Expr:
        return LOG_2 + lgamma(1 + 1 / self.p)

    def _standard_log_sf(self, t: Expr) -> Expr:
        t_power = -self._log_kernel(t)
        return where(t_power < 1e-16, self._log_sf_near_zero(t), log_gamma_upper(1 / self.p, t_power) - LOG_2)

    def _draw_variates(self, rng: Rng, mu: Array, scale: Array, p: Array) -> Array:
        # a scale mixture of uniforms, which does not underflow for large p
        return mu + scale * rng.uniform(-1, 1, len(p)) * rng.gamma(1 + 1 / p) ** (1 / p)


class Huber(SymmetricFamily):
    name = "huber"
    mu, scale, k = Parameter(REAL), Parameter(POSITIVE), Parameter(POSITIVE)

    def _log_kernel(self, z: Expr) -> Expr:
        return where(abs(z) < self.k, -0.5 * square(z), self.k * (0.5 * self.k - abs(z)))

    def _compute_log_tail(self, t: Expr) -> Expr:
        """Return the log integral of the kernel from `t` to infinity, for `t >= k`."""
        return self.k * (0.5 * self.k - t) - log(self.k)

    @property
    def _log_normaliser(self) -> Expr:
        return log(SQRT_2PI * erf(SQRT_HALF * self.k) + 2 * exp(self._compute_log_tail(self.k)))

    def _standard_log_sf(self, t: Expr) -> Expr:
        log_normal_t, log_normal_k = (LOG_SQRT_2PI + log_normal_cdf(-limit) for limit in (t, self.k))
        excess = exp(self._compute_log_tail(self.k) - log_normal_t) - exp(log_normal_k - log_normal_t)
        log_central = log_normal_t + log1p(excess)
        return where(t < self.k, log_central, self._compute_log_tail(t)) - self._log_normaliser

    def _draw_variates(self, rng: Rng, mu: Array, scale: Array, k: Array) -> Array:
        central_mass, tail_mass = erf.value(SQRT_HALF * k), 2 / SQRT_2PI * np.exp(-0.5 * k**2) / k
        quantile_mass = rng.random(len(k)) * (central_mass + tail_mass)
        central_quantile = import_special("erfinv")(quantile_mass) / SQRT_HALF
        t = np.where(quantile_mass < central_mass, central_quantile, k + rng.exponential(1 / k))
        return mu + scale * t * rng.choice([-1, 1], len(k))


def _compute_log_light_tail(t: Expr, alpha: Expr) -> Expr:
    """Return `log P(Z < -t)` for a standard skew normal Z, with `t >= 0` and `alpha >= 0`."""

    def compute_log_integrand(u: Expr) -> Expr:
        return log_normal_cdf(-alpha * u) - 0.5 * square(u)

    squared_cutoff = 2 * LOG_CUTOFF / (1 + square(alpha))
    length = stop_gradient(squared_cutoff / (t + sqrt(square(t) + squared_cutoff)))
    log_peak = stop_gradient(compute_log_integrand(t))
    integral = integrate_interval(lambda u: exp(minimum(compute_log_integrand(u) - log_peak, 1)), t, length)
    return mask_log_prob(log_peak > -math.inf, LOG_2 - LOG_SQRT_2PI + log_peak + log(integral))


def _compute_skew_normal_log_cdf(z: Expr, alpha: Expr) -> Expr:
    t, skew = where(z < 0, -z, z), where(z < 0, alpha, -alpha)
    log_light_tail = _compute_log_light_tail(t, where(skew < 0, -skew, skew))
    log_two_sided = LOG_2 + log_normal_cdf(-t)
    log_heavy_tail = log_two_sided + log1p(-exp(minimum(log_light_tail - log_two_sided, -0.5)))
    log_tail = where(skew < 0, mask_log_prob(log_two_sided > -math.inf, log_heavy_tail), log_light_tail)
    return where(z < 0, log_tail, log1p(-exp(log_tail)))


class SkewNormal(ScalarFamily):
    name = "skewnormal"
    mu, sigma, alpha = Parameter(REAL), Parameter(POSITIVE), Parameter(REAL)

    def _log_density(self, x: Expr) -> Expr:
        z = (x - self.mu) / self.sigma
        return -0.5 * square(z) + log_normal_cdf(self.alpha * z) - log(self.sigma) + (LOG_2 - LOG_SQRT_2PI)

    def _log_cdf(self, x: Expr) -> Expr:
        return _compute_skew_normal_log_cdf((x - self.mu) / self.sigma, self.alpha)

    def _log_sf(self, x: Expr) -> Expr:
        return _compute_skew_normal_log_cdf((self.mu - x) / self.sigma, -self.alpha)

    def _draw_variates(self, rng: Rng, mu: Array, sigma: Array, alpha: Array) -> Array:
        z_folded, z_independent = rng.standard_normal((2, len(mu)))
        return mu + sigma * (alpha * np.abs(z_folded) + z_independent) / np.hypot(1, alpha)

    def get_centre(self) -> Expr:
        return self.mu + 2 / SQRT_2PI * self.sigma * self.alpha / sqrt(1 + square(self.alpha))


def _split_normal_log_cdf(offset: Expr, left_sigma: Expr, right_sigma: Expr) -> Expr:
    log_left_mass = LOG_2 + log(left_sigma) + log_normal_cdf(offset / left_sigma)
    log_right_mass = log(left_sigma + right_sigma * erf(SQRT_HALF * offset / right_sigma))
    return where(offset < 0, log_left_mass, log_right_mass) - log(left_sigma + right_sigma)


class SplitNormal(ScalarFamily):
    name = "splitnormal"
    mu, sigma_minus, sigma_plus = Parameter(REAL), Parameter(POSITIVE), Parameter(POSITIVE)

    def _log_density(self, x: Expr) -> Expr:
        z = (x - self.mu) / where(x < self.mu, self.sigma_minus, self.sigma_plus)
        return -0.5 * square(z) - log(self.sigma_minus + self.sigma_plus) + (LOG_2 - LOG_SQRT_2PI)

    def _log_cdf(self, x: Expr) -> Expr:
        return _split_normal_log_cdf(x - self.mu, self.sigma_minus, self.sigma_plus)

    def _log_sf(self, x: Expr) -> Expr:
        return _split_normal_log_cdf(self.mu - x, self.sigma_plus, self.sigma_minus)

    def _draw_variates(self, rng: Rng, mu: Array, left_sigma: Array, right_sigma: Array) -> Array:
        is_left = rng.random(len(mu)) * (left_sigma + right_sigma) < left_sigma
        return mu + np.where(is_left, -left_sigma, right_sigma) * np.abs(rng.standard_normal(len(mu)))

    def get_centre(self) -> Expr:
        return self.mu


class Flat(ScalarFamily):
    """The improper uniform distribution. Masses are lengths, and draws are surrogates on many scales."""

    name = "flat"
    is_proper = False

    def _log_density(self, x: Expr) -> Expr:
        return to_expr(0)

    def _log_cdf(self, x: Expr) -> Expr:
        return to_expr(math.inf)

    _log_sf = _log_cdf

    def log_mass(self, low: Expr, high: Expr) -> Expr:
        return mask_log_prob(low < high, log(high - low))

    def _draw_variates(self, rng: Rng, low: Array, high: Array) -> Array:
        count = len(low)
        magnitude, sign = 10 ** rng.uniform(-3, 6, count), rng.choice([-1, 1], count)
        fallback_draws = np.where(np.isfinite(high), high - magnitude, sign * magnitude)
        unbounded_draws = np.where(np.isfinite(low), low + magnitude, fallback_draws)
        return np.where(np.isfinite(high - low), low + (high - low) * rng.random(count), unbounded_draws)

    def draw_samples(self, context: DrawContext) -> Array:
        return self.draw_truncated(*self.get_bounds(), context)

    def draw_truncated(self, low: Expr, high: Expr, context: DrawContext) -> Array:
        with np.errstate(invalid="ignore"):
            bounds = map(np.ravel, context.evaluate_all([low, high]))
            return self._draw_variates(context.rng, *bounds).reshape(context.shape)
