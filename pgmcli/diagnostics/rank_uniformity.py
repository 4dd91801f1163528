"""A rank uniformity test by simultaneous ECDF bands (Säilynoja, Bürkner and Vehtari 2022)."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pgmcli.expr.graph import Array

MAX_RANK = 63  # the number of draws among which the true value is ranked
RANK_CDF = np.arange(1, MAX_RANK + 1) / (MAX_RANK + 1)  # P(rank <= 0), P(rank <= 1), ...
BISECTION_STEPS = 16

CountArray = NDArray[np.intp]


@dataclass(frozen=True)
class EcdfBand:
    """Lower and upper bounds on the cumulative count of each rank."""

    low: CountArray
    high: CountArray

    def contains_ranks(self, ranks: CountArray) -> bool:
        counts = count_cumulative_ranks(ranks)
        return bool(((self.low <= counts) & (counts <= self.high)).all())


def compute_ranks(true_values: Array, draws: Array, rng: np.random.Generator) -> CountArray:
    """Rank each of `true_values` among `draws`, `[draw, element]`, breaking ties at random."""
    tie_mask = np.isclose(draws, true_values, rtol=1e-12, atol=0)
    return ((draws < true_values) & ~tie_mask).sum(axis=0) + rng.integers(tie_mask.sum(axis=0) + 1)


def count_cumulative_ranks(ranks: CountArray) -> CountArray:
    return np.cumsum(np.bincount(ranks, minlength=MAX_RANK + 1))[:-1]


def compute_band(rank_count: int, alpha: float) -> EcdfBand:
    """Return about the narrowest band that `rank_count` uniform ranks exit with probability <= `alpha`."""
    from scipy.special import bdtr  # deferred: `simulate` does not need SciPy

    binomial_cdf = bdtr(np.arange(rank_count + 1), rank_count, RANK_CDF[:, None])

    def make_pointwise_band(level: float) -> EcdfBand:
        return EcdfBand((binomial_cdf < level / 2).sum(axis=1), (binomial_cdf < 1 - level / 2).sum(axis=1))

    low_level, high_level = alpha / MAX_RANK, alpha
    for _ in range(BISECTION_STEPS):
        mid_level = (low_level * high_level) ** 0.5
        if _compute_coverage(make_pointwise_band(mid_level), rank_count) >= 1 - alpha:
            low_level = mid_level
        else:
            high_level = mid_level
    return make_pointwise_band(low_level)


def _compute_coverage(band: EcdfBand, rank_count: int) -> float:
    """Return the coverage of `band`, from independent Poisson counts conditioned on their total."""
    from scipy.special import gammaln  # deferred: `simulate` does not need SciPy

    rate, counts = rank_count / (MAX_RANK + 1), np.arange(rank_count + 1)
    poisson_pmf = np.exp(counts * np.log(rate) - rate - gammaln(counts + 1))
    probabilities = poisson_pmf
    for low, high in zip(band.low, band.high, strict=True):
        convolution = np.convolve(probabilities[low : high + 1], poisson_pmf)
        probabilities = np.concatenate([np.zeros(low), convolution])[: rank_count + 1]
    total_probability = np.exp(rank_count * np.log(rank_count) - rank_count - gammaln(rank_count + 1))
    return float(probabilities[rank_count] / total_probability)
