"""Distributions whose arguments are vectors along an axis."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from pgmcli.distributions.base import DataclassDistribution, DrawContext, Requirement, require_unit_sum
from pgmcli.distributions.discrete import COUNT
from pgmcli.distributions.scalar import MIN_POSITIVE, Rng, is_integer, is_regular_power
from pgmcli.expr.graph import Array, Axes, Axis, Expr, to_expr
from pgmcli.expr.ops.arithmetic import equal, exp, is_finite, log, mask_log_prob, mul_no_nan
from pgmcli.expr.ops.indexing import logsumexp, reduce_all, reduce_min, reduce_sum, take
from pgmcli.expr.ops.special import lgamma


def draw_categories(probabilities: Array, rng: Rng) -> Array:
    """Draw indices along the last dimension of `probabilities`, which need not be normalised."""
    if probabilities.shape[-1] == 2:  # NumPy reductions are slow along a dimension of size 2
        first_weight, second_weight = np.moveaxis(probabilities, -1, 0)
        threshold = (1 - rng.random(first_weight.shape)) * (first_weight + second_weight)
        return (first_weight < threshold).astype(float)
    cumulative_weights = np.cumsum(probabilities, axis=-1)
    threshold = (1 - rng.random(cumulative_weights.shape[:-1])) * cumulative_weights[..., -1]
    return (cumulative_weights < threshold[..., None]).sum(axis=-1, dtype=float)


@dataclass(frozen=True, eq=False)
class Categorical(DataclassDistribution):
    """A distribution of zero-based indices along `axis`, parametrised by either `p` or `logit`."""

    axis: Axis
    p: Expr | None = None
    logit: Expr | None = None
    is_discrete = True

    def get_requirements(self) -> list[Requirement]:
        if self.p is None:
            log_normaliser = self._compute_log_weights()[1]
            return [Requirement("logit", log_normaliser, is_finite(log_normaliser), "must be finite")]
        min_probability = reduce_min(self.p, [self.axis])
        sign_requirement = Requirement("p", min_probability, min_probability >= 0, "must be non-negative")
        return [sign_requirement, require_unit_sum("p", reduce_sum(self.p, [self.axis]))]

    def get_bounds(self) -> tuple[Expr, Expr]:
        return to_expr(0), to_expr(self.axis.size - 1)

    def is_in_support(self, x: Expr) -> Expr:
        return (x >= 0) & (x <= self.axis.size - 1) & is_integer(x)

    def log_density(self, x: Expr) -> Expr:
        log_weights, log_normaliser = self._compute_log_weights()
        return mask_log_prob(self.is_in_support(x), take(log_weights, {self.axis: x}) - log_normaliser)

    def draw_samples(self, context: DrawContext) -> Array:
        log_weights, log_normaliser = self._compute_log_weights()
        weight_context = replace(context, axes=(*context.axes, self.axis))
        draws = draw_categories(weight_context.evaluate(exp(log_weights - log_normaliser)), context.rng)
        return self._mask_invalid_draws(context, draws)

    def _compute_log_weights(self) -> tuple[Expr, Expr]:
        """Return the log of each weight and the log of their sum."""
        (weights,) = self.get_arguments()
        return (weights, logsumexp(weights, [self.axis])) if self.p is None else (log(weights), to_expr(0))


class UnweightedCategorical(Categorical):
    """The states of a Markov random field node, which are weighted only by its factors."""

    def log_density(self, x: Expr) -> Expr:
        return mask_log_prob(self.is_in_support(x), 0)


@dataclass(frozen=True, eq=False)
class VectorDistribution(DataclassDistribution):
    """A distribution whose draws are vectors along `axis`."""

    axis: Axis

    @property
    def event_axes(self) -> Axes:
        return (self.axis,)


@dataclass(frozen=True, eq=False)
class Dirichlet(VectorDistribution):
    alpha: Expr
    is_discrete = False

    def get_requirements(self) -> list[Requirement]:
        min_alpha, alpha_sum = reduce_min(self.alpha, [self.axis]), reduce_sum(self.alpha, [self.axis])
        return [
            Requirement("alpha", min_alpha, min_alpha > 0, "must be positive"),
            Requirement("alpha", alpha_sum, is_finite(alpha_sum), "must be finite"),
        ]

    def get_bounds(self) -> tuple[Expr, Expr]:
        return to_expr(0), to_expr(1)

    def is_in_support(self, x: Expr) -> Expr:
        axes = self.event_axes
        is_in_bounds = reduce_all(x >= 0, axes) & reduce_all(is_regular_power(x, self.alpha - 1), axes)
        return is_in_bounds & require_unit_sum("x", reduce_sum(x, axes)).condition

    def log_density(self, x: Expr) -> Expr:
        axes = self.event_axes
        log_normaliser = lgamma(reduce_sum(self.alpha, axes)) - reduce_sum(lgamma(self.alpha), axes)
        log_kernel = reduce_sum(mul_no_nan(self.alpha - 1, log(x)), axes)
        return mask_log_prob(self.is_in_support(x), log_kernel + log_normaliser)

    def draw_samples(self, context: DrawContext) -> Array:
        valid_mask, dimension = context.evaluate(self.is_valid()), 1 + context.axes.index(self.axis)
        alpha = np.where(valid_mask, context.evaluate(self.alpha), 1)
        # Draw gamma variates in log space, so that a small shape cannot underflow (Marsaglia and Tsang 2000).
        log_gammas = np.log(context.rng.gamma(alpha + 1))
        log_gammas -= context.rng.standard_exponential(alpha.shape) / alpha
        weights = np.exp(log_gammas - log_gammas.max(axis=dimension, keepdims=True))
        draws = np.maximum(weights / weights.sum(axis=dimension, keepdims=True), MIN_POSITIVE)
        return np.where(valid_mask, draws, math.nan)

    def get_centre(self) -> Expr:
        return self.alpha / reduce_sum(self.alpha, self.event_axes)


@dataclass(frozen=True, eq=False)
class Multinomial(VectorDistribution):
    name: ClassVar[str] = "multinomial"
    n: Expr
    p: Expr
    is_discrete = True

    def get_requirements(self) -> list[Requirement]:
        return [COUNT.make_requirement("n", self.n), *Categorical(self.axis, self.p).get_requirements()]

    def get_bounds(self) -> tuple[Expr, Expr]:
        return to_expr(0), self.n

    def is_in_support(self, x: Expr) -> Expr:
        return reduce_all(COUNT.contains(x), self.event_axes) & equal(reduce_sum(x, self.event_axes), self.n)

    def log_density(self, x: Expr) -> Expr:
        log_coefficient = lgamma(reduce_sum(x, [self.axis]) + 1) - reduce_sum(lgamma(x + 1), [self.axis])
        log_kernel = reduce_sum(mul_no_nan(x, log(self.p)), [self.axis])
        return mask_log_prob(self.is_in_support(x), log_coefficient + log_kernel)

    def draw_samples(self, context: DrawContext) -> Array:
        valid_mask, dimension = context.evaluate(self.is_valid()), 1 + context.axes.index(self.axis)
        trial_counts = np.where(valid_mask, context.evaluate(self.n), 0).take(0, dimension).astype(np.int64)
        weights = np.moveaxis(np.where(valid_mask, context.evaluate(self.p), 1), dimension, -1)
        counts = context.rng.multinomial(trial_counts, weights / weights.sum(axis=-1, keepdims=True))
        return np.where(valid_mask, np.moveaxis(counts, -1, dimension), math.nan)

    def get_centre(self) -> Expr:
        return self.n * self.p
