"""Pareto smoothed importance sampling (Vehtari, Simpson, Gelman, Yao and Gabry 2024)."""

import math

import numpy as np

from pgmcli.expr.graph import Array

MAX_RELIABLE_K = 0.7  # smoothed weights are unreliable above this Pareto k
MIN_TAIL_SIZE = 5
CONSTANT_TOLERANCE = 1e-6  # log ratios that differ by less are constant up to rounding
TIE_TOLERANCE = 1e-12  # between log ratios that are equal up to rounding
PRIOR_DRAW_COUNT = 10  # the weight of the prior that shrinks k towards 0.5


def compute_k_threshold(draw_count: int) -> float:
    """Return the largest reliable k, which is below `MAX_RELIABLE_K` if `draw_count` < about 2,200."""
    return min(1 - 1 / math.log10(draw_count), MAX_RELIABLE_K)


def compute_tail_size(draw_count: int) -> int:
    return math.floor(min(draw_count / 5, 3 * math.sqrt(draw_count)))


def smooth_log_ratios(log_ratios: Array) -> tuple[Array, Array]:
    """Return normalised log weights and each column's k, for `[draw, column]` independent `log_ratios`.

    k is 0 where the largest ratios are all equal, and infinite where the fit fails. Where the lowest quarter
    of the tail is tied, as with a discrete latent, there is no Pareto tail, and the weights are not smoothed.
    """
    tail_size = compute_tail_size(len(log_ratios))
    with np.errstate(all="ignore"):
        log_weights = log_ratios - log_ratios.max(axis=0)
        shapes = np.full(log_weights.shape[1], math.inf)
        if tail_size >= MIN_TAIL_SIZE:
            tail_rows = np.argsort(log_weights, axis=0)[-tail_size - 1 :]
            log_tail = np.take_along_axis(log_weights, tail_rows, axis=0)
            cutoff = np.exp(log_tail[0])
            shapes, scales = fit_tail(np.exp(log_tail[1:]) - cutoff)
            is_constant = log_tail[0] > -CONSTANT_TOLERANCE
            is_tied = log_tail[_get_quartile_rank(tail_size)] - log_tail[1] < TIE_TOLERANCE
            is_fitted = np.isfinite(shapes) & (scales > 0) & ~is_constant & ~is_tied
            probabilities = (np.arange(tail_size)[:, None] + 0.5) / tail_size
            quantiles = scales * np.expm1(-shapes * np.log1p(-probabilities)) / shapes
            smoothed_tail = np.where(is_fitted, np.minimum(np.log(cutoff + quantiles), 0), log_tail[1:])
            np.put_along_axis(log_weights, tail_rows[1:], smoothed_tail, axis=0)
            shapes = np.where(is_fitted, shapes, math.inf)
            shapes[is_tied] = _estimate_k_from_ess(log_weights[:, is_tied])
            shapes[is_constant] = 0
        return log_weights - np.log(np.exp(log_weights).sum(axis=0)), shapes


def _get_quartile_rank(size: int) -> int:
    """Return the one-based rank of the first quartile of `size` values."""
    return int(size / 4 + 0.5)


def _estimate_k_from_ess(log_ratios: Array) -> Array:
    """Solve `ESS = draw_count / 10 ** (k / (1 - k))` for k, which is high if few draws dominate."""
    ratios = np.exp(log_ratios)
    exponent = np.log10(np.mean(ratios**2, axis=0) / np.mean(ratios, axis=0) ** 2)
    return np.where(np.isfinite(exponent), exponent / (1 + exponent), math.inf)


def fit_tail(excesses: Array) -> tuple[Array, Array]:
    """Fit a generalised Pareto shape and scale to each sorted column (Zhang and Stephens 2009)."""
    tail_size = len(excesses)
    grid_size = 30 + math.isqrt(tail_size)
    grid_offsets = 1 - np.sqrt(grid_size / (np.arange(grid_size)[:, None] + 0.5))
    rates = 1 / excesses[-1] + grid_offsets / (3 * excesses[_get_quartile_rank(tail_size) - 1])

    def estimate_shape(rate: Array) -> Array:
        return np.log1p(-rate * excesses).mean(axis=0)

    shapes = np.array([estimate_shape(rate) for rate in rates])
    profile_log_likelihood = tail_size * (np.log(-rates / shapes) - shapes - 1)
    weights = np.exp(profile_log_likelihood - profile_log_likelihood.max(axis=0))
    rate = (weights * rates).sum(axis=0) / weights.sum(axis=0)
    shape = estimate_shape(rate)
    return (tail_size * shape + PRIOR_DRAW_COUNT / 2) / (tail_size + PRIOR_DRAW_COUNT), -shape / rate
