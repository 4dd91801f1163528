"""Distribution families supported on the integers."""

import functools
import math

import numpy as np

from pgmcli.distributions import scalar
from pgmcli.distributions.base import Requirement
from pgmcli.distributions.scalar import NON_NEGATIVE, POSITIVE, Domain, Parameter, Rng, is_integer
from pgmcli.expr.analysis.intervals import RangeAnalysis
from pgmcli.expr.graph import Array, Axis, Expr, iota, to_expr
from pgmcli.expr.incomplete import log_beta_lower, log_gamma_lower, log_gamma_upper
from pgmcli.expr.ops import arithmetic as ops
from pgmcli.expr.ops.arithmetic import exp, log, log1p, mask_log_prob, mul_no_nan, sigmoid, softplus, where
from pgmcli.expr.ops.indexing import logsumexp
from pgmcli.expr.ops.special import lgamma, log_normal_cdf, log_rising, normal_cdf

MAX_EXACT_INTEGER = 2.0**53  # a double represents every integer up to this value
MAX_TAIL_TERMS = 1000  # in the tail of a beta-binomial whose `n` has no known bound

INTEGER = Domain("must be an integer", lambda x: is_integer(x) & (abs(x) <= MAX_EXACT_INTEGER))
COUNT = Domain(
    "must be a non-negative integer", lambda x: is_integer(x) & (x >= 0) & (x <= MAX_EXACT_INTEGER)
)
PROBABILITY = Domain("must be between 0 and 1", lambda x: (x >= 0) & (x <= 1))
LOGIT = Domain("must be a number", lambda x: abs(x) <= math.inf)
LOG_RATE = Domain("must be a number less than infinity", lambda x: x < math.inf)


def _compute_log_probabilities(p: Expr) -> tuple[Expr, Expr]:
    """Return `log(p)` and `log(1 - p)`, accurately in the tails if `p` is an inverse link function."""
    if p.op is normal_cdf:
        return log_normal_cdf(p.args[0]), log_normal_cdf(-p.args[0])
    return log(p), log1p(-p)


def _log_choose(n: Expr, k: Expr) -> Expr:
    return log_rising(n - k + 1, k) - lgamma(k + 1)


@functools.cache
def _get_count_axis(size: int) -> Axis:
    """Return the cached axis of this `size`, so that equal sums are interned as one node."""
    return Axis("count", size)


def _draw_poisson(rng: Rng, rate: Array) -> Array:
    large_mask = ~(rate < MAX_EXACT_INTEGER)  # NumPy rejects rates near 2 ** 63; use the normal limit
    draws = rng.poisson(np.where(large_mask, 0, rate)).astype(float)
    large_rates = rate[large_mask]
    noise = rng.standard_normal(len(large_rates))
    draws[large_mask] = np.round(large_rates * (1 + noise / np.sqrt(large_rates)))
    return draws


class DiscreteFamily(scalar.ScalarFamily):
    is_discrete = True
    constant_bounds = (0, math.inf)


class BinomialFamily(DiscreteFamily):
    """The success count of independent trials. The last argument is the probability or its logit."""

    @property
    def trial_count(self) -> Expr:
        return self.args[0]

    @property
    def probability(self) -> Expr:
        return sigmoid(self.args[-1]) if self.parameters[-1] == "logit" else self.args[-1]

    def get_bounds(self) -> tuple[Expr, Expr]:
        return to_expr(0), self.trial_count

    def _compute_sequence_log_prob(self, x: Expr) -> Expr:
        """Return the log probability of one particular sequence with `x` successes."""
        log_p, log_q = _compute_log_probabilities(self.probability)
        return mul_no_nan(x, log_p) + mul_no_nan(self.trial_count - x, log_q)

    def _log_density(self, x: Expr) -> Expr:
        return self._compute_sequence_log_prob(x) + _log_choose(self.trial_count, x)

    def _log_cdf(self, x: Expr) -> Expr:
        log_p, log_q = _compute_log_probabilities(self.probability)
        return log_beta_lower(self.trial_count - x, x + 1, log_q - log_p)

    def _log_sf(self, x: Expr) -> Expr:
        log_p, log_q = _compute_log_probabilities(self.probability)
        return log_beta_lower(x + 1, self.trial_count - x, log_p - log_q)

    def _draw_variates(self, rng: Rng, *args: Array) -> Array:
        probability = sigmoid.value(args[-1]) if self.parameters[-1] == "logit" else args[-1]
        if len(args) == 1:
            return (rng.random(len(probability)) < probability).astype(float)
        return np.asarray(rng.binomial(args[0].astype(np.int64), probability), dtype=float)

    def get_centre(self) -> Expr:
        return self.trial_count * self.probability


class BernoulliFamily(BinomialFamily):
    trial_count = to_expr(1)

    def _log_density(self, x: Expr) -> Expr:
        p = self.probability
        if not set(x.axes) <= set(p.axes):  # both logs are then hoisted out of the loop over x
            return self._compute_sequence_log_prob(x)
        if p.op is sigmoid:
            return -softplus((1 - 2 * x) * p.args[0])
        if p.op is normal_cdf:
            return log_normal_cdf((2 * x - 1) * p.args[0])
        return log(where(x, p, 1 - p))

    def _log_cdf(self, x: Expr) -> Expr:
        return _compute_log_probabilities(self.probability)[1]

    def _log_sf(self, x: Expr) -> Expr:
        return _compute_log_probabilities(self.probability)[0]


class Bernoulli(BernoulliFamily):
    name = "bernoulli"
    p = Parameter(PROBABILITY)


class BernoulliLogit(BernoulliFamily):
    name = "bernoulli"
    logit = Parameter(LOGIT)


class Binomial(BinomialFamily):
    name = "binomial"
    n, p = Parameter(COUNT), Parameter(PROBABILITY)


class BinomialLogit(BinomialFamily):
    name = "binomial"
    n, logit = Parameter(COUNT), Parameter(LOGIT)


class BetaBinomial(DiscreteFamily):
    name = "betabinomial"
    n, a, b = Parameter(COUNT), Parameter(POSITIVE), Parameter(POSITIVE)

    def get_bounds(self) -> tuple[Expr, Expr]:
        return to_expr(0), self.n

    def _log_density(self, x: Expr) -> Expr:
        n, a, b = self.args
        return log_rising(a, x) + log_rising(b, n - x) - log_rising(a + b, n) + _log_choose(n, x)

    def count_tail_terms(self) -> int:
        bounds = RangeAnalysis()(self.n)
        return int(max(bounds.high, 0)) + 1 if bounds and bounds.high <= MAX_EXACT_INTEGER else MAX_TAIL_TERMS

    def _compute_log_pmf_sum(self, start: Expr, end: Expr) -> Expr:
        """Sum the PMF from `start` to `end`, which has no closed form; NaN beyond `count_tail_terms()`."""
        axis = _get_count_axis(self.count_tail_terms())
        k = start + iota(axis)
        log_probability = logsumexp(mask_log_prob(k <= end, self._log_density(k)), [axis])
        return where(ops.maximum(end - start, 0) < axis.size, log_probability, math.nan)

    def _log_cdf(self, x: Expr) -> Expr:
        return self._compute_log_pmf_sum(to_expr(0), x)

    def _log_sf(self, x: Expr) -> Expr:
        return self._compute_log_pmf_sum(x + 1, self.n)

    def _draw_variates(self, rng: Rng, n: Array, a: Array, b: Array) -> Array:
        return np.asarray(rng.binomial(n.astype(np.int64), rng.beta(a, b)), dtype=float)

    def get_centre(self) -> Expr:
        return self.n * self.a / (self.a + self.b)


class PoissonFamily(DiscreteFamily):
    """The Poisson distribution. Its argument is the rate or its log, and `get_centre` returns the rate."""

    def get_centre(self) -> Expr:
        return exp(self.args[0]) if self.parameters == ("log",) else self.args[0]

    def _draw_variates(self, rng: Rng, *args: Array) -> Array:
        return _draw_poisson(rng, np.exp(args[0]) if self.parameters == ("log",) else args[0])

    def _log_density(self, x: Expr) -> Expr:
        return mul_no_nan(x, log(self.get_centre())) - self.get_centre() - lgamma(x + 1)

    def _log_cdf(self, x: Expr) -> Expr:
        return log_gamma_upper(x + 1, self.get_centre())

    def _log_sf(self, x: Expr) -> Expr:
        return log_gamma_lower(x + 1, self.get_centre())


class Poisson(PoissonFamily):
    name = "poisson"
    rate = Parameter(NON_NEGATIVE)


class PoissonLog(PoissonFamily):
    name = "poisson"
    log = Parameter(LOG_RATE)


class NegativeBinomial(DiscreteFamily):
    name = "negbinomial"
    mu, phi = Parameter(NON_NEGATIVE), Parameter(POSITIVE)

    def _log_density(self, x: Expr) -> Expr:
        mu, phi = self.args
        log_powers = mul_no_nan(x, log(mu)) - x * log(phi) - (x + phi) * log1p(mu / phi)
        return log_powers + log_rising(phi, x) - lgamma(x + 1)

    def _log_cdf(self, x: Expr) -> Expr:
        return log_beta_lower(self.phi, x + 1, log(self.phi) - log(self.mu))

    def _log_sf(self, x: Expr) -> Expr:
        return log_beta_lower(x + 1, self.phi, log(self.mu) - log(self.phi))

    def _draw_variates(self, rng: Rng, mu: Array, phi: Array) -> Array:
        return _draw_poisson(rng, mu * (rng.gamma(phi) / phi))

    def get_centre(self) -> Expr:
        return self.mu


class DiscreteUniform(DiscreteFamily):
    name = "discrete_uniform"
    low, high = Parameter(INTEGER), Parameter(INTEGER)

    def get_bounds(self) -> tuple[Expr, Expr]:
        return self.low, self.high

    def get_requirements(self) -> list[Requirement]:
        ordering_requirement = Requirement("high", self.high, self.low <= self.high, "must be at least `low`")
        return [*super().get_requirements(), ordering_requirement]

    def _log_density(self, x: Expr) -> Expr:
        return -log(self.high - self.low + 1)

    def _log_cdf(self, x: Expr) -> Expr:
        return log(x - self.low + 1) + self._log_density(x)

    def _log_sf(self, x: Expr) -> Expr:
        return log(self.high - x) + self._log_density(x)

    def _draw_variates(self, rng: Rng, low: Array, high: Array) -> Array:
        return rng.integers(low.astype(np.int64), high.astype(np.int64), endpoint=True).astype(float)

    def get_centre(self) -> Expr:
        return 0.5 * (self.low + self.high)
