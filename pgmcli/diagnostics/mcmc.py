"""R-hat, effective sample sizes and Monte Carlo errors, as ArviZ computes them.

Vehtari, Gelman, Simpson, Carpenter and Bürkner (2021), "Rank-normalization, folding, and localization".

Draws are `[element, chain, draw]`. The result is NaN for an element with a non-finite draw, and for chains
shorter than `MIN_DRAWS`: compare results with `<=` or `>=`, so that NaN fails. A constant element has an
R-hat of NaN, and an ESS equal to its draw count.
"""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pgmcli.expr.graph import Array
from pgmcli.runtime.threads import Mapper

NumericArray = NDArray[Any]

MAX_BLOCK_VALUES = 1 << 16  # so that a block and its temporaries fit in the CPU cache
MIN_DRAWS = 4
SCORE_KNOT_COUNT, MAX_TAIL_COORDINATE = 1 << 10, 7.0  # sufficient for 1e10 draws
TAIL_PROBABILITIES = (0.05, 0.95)
DIRECT_LAGS = (4, 8, 16, 32, 64)  # lag counts computed directly; beyond the last, an FFT is cheaper


@dataclass(frozen=True)
class McmcDiagnostics:
    r_hat: Array
    ess_bulk: Array
    ess_tail: Array
    ess_mean: Array
    mcse_mean: Array
    is_constant: NDArray[np.bool_]


def compute_diagnostics(draws: Array, mapper: Mapper = map) -> McmcDiagnostics:
    diagnose = partial(_compute_statistics, _diagnose_block, statistic_count=5)
    r_hat, ess_bulk, ess_tail, ess_mean, mcse_mean = map_blocks(diagnose, draws, mapper)
    is_constant = (draws == draws[:, :1, :1]).all(axis=(1, 2))
    return McmcDiagnostics(r_hat, ess_bulk, ess_tail, ess_mean, mcse_mean, is_constant)


def compute_ensemble_diagnostics(draws: Array) -> Array:
    """Compute five statistics, one per row, of the normal scores of `[element, chain, walker, step]`.

    They are R-hat, ESS, R-hat over walkers, the autocorrelation time of a walker, and the decrease of the
    mean from the first third of the steps to the last, in standard errors.
    """
    diagnose = partial(_diagnose_ensemble_block, walker_count=draws.shape[2])
    return _compute_statistics(diagnose, draws.reshape(*draws.shape[:2], -1), 5)


def compute_split_r_hat(draws: Array) -> Array:
    """Compute the split R-hat of `draws`, without rank normalisation."""
    return _compute_raw_statistic(_ChainStatistics.compute_r_hat, draws, split=True)


def compute_ess(draws: Array) -> Array:
    """Compute the split-chain effective sample size of `draws`, without rank normalisation."""
    return _compute_raw_statistic(_ChainStatistics.compute_ess, draws, split=True)


def compute_autocorrelation_time(draws: Array) -> Array:
    """Compute the steps per independent draw of `draws`, `[element, row, step]`, averaged over rows.

    Differences between the row means increase it, which reveals a walker that does not mix.
    """
    return _compute_raw_statistic(_ChainStatistics.compute_autocorrelation_time, draws, split=False)


def split_into_blocks(element_count: int, values_per_element: int) -> Iterator[slice]:
    block_size = max(1, MAX_BLOCK_VALUES // max(1, values_per_element))
    return (slice(start, start + block_size) for start in range(0, element_count, block_size))


def map_blocks(statistic: Callable[[Array], Array], draws: Array, mapper: Mapper) -> Array:
    """Apply `statistic` to each block of elements of `draws`, and concatenate the resulting columns."""
    blocks = [draws[block_slice] for block_slice in split_into_blocks(len(draws), math.prod(draws.shape[1:]))]
    return np.hstack(list(mapper(statistic, blocks))) if len(blocks) > 1 else statistic(draws)


def _compute_statistics(statistics: Callable[[Array], Any], draws: Array, statistic_count: int = 1) -> Array:
    """Apply `statistics`, block by block, to the elements whose `draws` are all finite."""
    results = np.full((statistic_count, len(draws)), np.nan)
    if draws.shape[2] < MIN_DRAWS:
        return results
    for block_slice in split_into_blocks(len(draws), math.prod(draws.shape[1:])):
        block = np.ascontiguousarray(draws[block_slice], dtype=np.float64)
        indices = np.flatnonzero(np.isfinite(block).all(axis=(1, 2)))
        if indices.size and block.size:
            finite_block = block if len(indices) == len(block) else block[indices]
            with np.errstate(all="ignore"):  # constant elements divide zero by zero
                results[:, block_slice.start + indices] = statistics(finite_block)
    return results


def _compute_raw_statistic(method: Callable[[_ChainStatistics], Array], draws: Array, split: bool) -> Array:
    def compute_block(block: Array) -> Array:
        return method(_ChainStatistics(_standardise_draws(_split_chains(block) if split else block)))

    return _compute_statistics(compute_block, draws)[0]


def _diagnose_block(draws: Array) -> tuple[Array, ...]:
    if all(((subset == 0) | (subset == 1)).all() for subset in (draws[:, 0, :8], draws)):
        return _diagnose_binary(draws)
    split_draws = _split_chains(draws)
    order, sorted_draws = _sort_draws(split_draws)
    bulk_chains = _ChainStatistics(_compute_normal_scores(order, sorted_draws).reshape(split_draws.shape))
    folded_scores = _compute_normal_scores(*_fold_draws(order, sorted_draws))
    folded_chains = _ChainStatistics(folded_scores.reshape(split_draws.shape))

    if split_draws.size < draws.size:  # quantiles include the middle draw of an odd-length chain
        sorted_draws = np.sort(draws.reshape(len(draws), -1))
    # Use the largest draw at or below each interpolated quantile, so that rounding cannot exclude ties.
    quantiles = (sorted_draws[:, int((sorted_draws.shape[1] - 1) * p)] for p in TAIL_PROBABILITIES)
    tail_ess = [_ChainStatistics(split_draws <= x[:, None, None]).compute_ess() for x in quantiles]

    scaled_draws = _standardise_draws(draws)
    ess_mean = _ChainStatistics(_split_chains(scaled_draws)).compute_ess()
    sd = scaled_draws.std(axis=(1, 2), ddof=1, dtype=np.float64) * (sorted_draws[:, -1] - sorted_draws[:, 0])
    r_hat = np.fmax(bulk_chains.compute_r_hat(), folded_chains.compute_r_hat())
    return r_hat, bulk_chains.compute_ess(), np.minimum(*tail_ess), ess_mean, sd / np.sqrt(ess_mean)


def _diagnose_ensemble_block(draws: Array, walker_count: int) -> tuple[Array, ...]:
    scores = _compute_normal_scores(*_sort_draws(draws)).reshape(draws.shape)
    split_chains = _ChainStatistics(_split_chains(scores))
    walker_scores = scores.reshape(len(draws), -1, draws.shape[2] // walker_count)
    r_hat, ess = split_chains.compute_r_hat(), split_chains.compute_ess()
    if walker_scores.shape[2] < MIN_DRAWS:
        return r_hat, ess, *np.full((3, len(draws)), np.nan)
    walker_chains = _ChainStatistics(_split_chains(walker_scores)) if walker_count > 1 else split_chains
    autocorrelation_times = _ChainStatistics(walker_scores).compute_autocorrelation_time()
    window_length = max(1, walker_scores.shape[2] // 3)
    differences = walker_scores[..., :window_length] - walker_scores[..., -window_length:]
    drift_variance = 2 * np.maximum(autocorrelation_times, 1) / (walker_scores.shape[1] * window_length)
    drift = differences.mean(axis=(1, 2), dtype=np.float64) / np.sqrt(drift_variance)
    return r_hat, ess, walker_chains.compute_r_hat(), autocorrelation_times, drift


def _diagnose_binary(draws: Array) -> tuple[Array, ...]:
    """Diagnose 0/1 `draws`, whose ranks, folded ranks and tails are constant or affine in the draws."""
    draw_count, one_count = draws[0].size, draws.sum(axis=(1, 2))
    chains = _ChainStatistics(_split_chains(draws))
    ess = chains.compute_ess()
    sd = np.sqrt(one_count * (draw_count - one_count) / draw_count / (draw_count - 1))
    # A tail indicator varies only if its quantile is below 1.
    is_variable = (draw_count - one_count >= int(draw_count * p + (1 - p)) for p in TAIL_PROBABILITIES)
    tail_ess = [np.where(mask, ess, chains.chain_count * chains.length) for mask in is_variable]
    return chains.compute_r_hat(), ess, np.minimum(*tail_ess), ess, sd / np.sqrt(ess)


def _split_chains(draws: NumericArray) -> NumericArray:
    element_count, chain_count, length = draws.shape
    half_length = length // 2
    if length % 2:
        draws = np.concatenate([draws[..., :half_length], draws[..., -half_length:]], axis=2)
    return draws.reshape(element_count, 2 * chain_count, half_length)


def _standardise_draws(draws: Array) -> NDArray[np.float32]:
    """Shift `draws` and scale them to a range of 1, so that float32 suffices for any offset and unit."""
    value_range = np.ptp(draws, axis=(1, 2), keepdims=True)
    out = np.empty(draws.shape, np.float32)
    return np.divide(draws - draws[:, :1, :1], np.where(value_range > 0, value_range, 1), out=out)


def _sort_draws(draws: Array) -> tuple[NDArray[np.intp], Array]:
    """Return, for each element, the flat indices of its `draws` in ascending order and the sorted draws.

    Sorting values with their index packed into the low bits is much faster than an argsort.
    """
    rows = draws.reshape(len(draws), -1)
    index_mask = (1 << (rows.size - 1).bit_length()) - 1
    order = (rows - rows[:, :1]).view(np.int64)
    order ^= (order >> 63) & np.iinfo(np.int64).max  # now ordered as integers
    order &= ~index_mask
    order |= np.arange(rows.size).reshape(rows.shape)
    order.sort()
    order &= index_mask
    sorted_draws = rows.take(order)
    for row in np.flatnonzero((sorted_draws[:, 1:] < sorted_draws[:, :-1]).any(axis=1)):
        correction = sorted_draws[row].argsort(kind="stable")  # nearly sorted: only the low bits differ
        order[row], sorted_draws[row] = order[row, correction], sorted_draws[row, correction]
    return order, sorted_draws


def _fold_draws(order: NDArray[np.intp], sorted_draws: Array) -> tuple[NDArray[np.intp], Array]:
    """Return `_sort_draws` of the distances from the median, by merging the two sorted halves."""
    median_index = sorted_draws.shape[1] // 2
    lower_half, upper_half = np.s_[:, median_index - 1 :: -1], np.s_[:, median_index:]
    distance = np.hstack([sorted_draws[lower_half], sorted_draws[upper_half]])
    distance -= (distance[:, :1] + distance[:, median_index : median_index + 1]) / 2
    merge_order = np.abs(distance, out=distance).argsort(kind="stable")
    merge_order += np.arange(0, merge_order.size, merge_order.shape[1])[:, None]
    return np.hstack([order[lower_half], order[upper_half]]).take(merge_order), distance.take(merge_order)


@functools.cache
def _compute_score_knots() -> tuple[Array, Array]:
    """Return knots of the normal quantile up to the median, nearly linear in `_to_tail_coordinate`.

    Interpolation gives single precision; importing SciPy's `ndtri` takes longer than a small run.
    """
    coordinates = -np.geomspace(MAX_TAIL_COORDINATE, -_to_tail_coordinate(np.array(0.5)), SCORE_KNOT_COUNT)
    return coordinates, np.array(list(map(NormalDist().inv_cdf, np.exp(-(coordinates**2) / 2).tolist())))


def _to_tail_coordinate(probabilities: Array) -> Array:
    return -np.sqrt(-2 * np.log(probabilities))


@functools.lru_cache(maxsize=2)
def _build_score_table(draw_count: int) -> NDArray[np.float32]:
    """Return Blom's normal scores of the ranks 1, 1.5, 2, ... `draw_count`."""
    probabilities = (np.arange(draw_count) / 2 + 5 / 8) / (draw_count + 1 / 4)
    lower_scores = np.interp(_to_tail_coordinate(probabilities), *_compute_score_knots()).astype(np.float32)
    return np.concatenate([lower_scores, -lower_scores[-2::-1]])


def _compute_normal_scores(order: NDArray[np.intp], sorted_draws: Array) -> NDArray[np.float32]:
    """Return the normal scores of `sorted_draws`, scattered to their flat indices in `order`."""
    draw_count = sorted_draws.shape[1]
    table = _build_score_table(draw_count)
    is_boundary = np.ones(sorted_draws.size + 1, bool)  # of a run of ties
    is_row_boundary = is_boundary[:-1].reshape(sorted_draws.shape)
    np.not_equal(sorted_draws[:, 1:], sorted_draws[:, :-1], out=is_row_boundary[:, 1:])
    scores = np.empty(sorted_draws.size, np.float32)
    if is_boundary.all():
        scores[order] = table[::2]
    else:
        boundaries = np.flatnonzero(is_boundary)
        twice_rank = boundaries[:-1] + boundaries[1:]
        row_starts = np.arange(len(sorted_draws) + 1) * draw_count
        twice_rank -= (2 * row_starts[:-1] + 1).repeat(np.diff(boundaries.searchsorted(row_starts)))
        scores[order.ravel()] = table.take(twice_rank).repeat(np.diff(boundaries))
    return scores


class _ChainStatistics:
    """The variance statistics of chains whose values are of order 1, each centred on its mean."""

    def __init__(self, values: NumericArray) -> None:
        element_count, self.chain_count, self.length = values.shape
        values = values.astype(np.float32, copy=False)
        means = values.sum(axis=2, keepdims=True) / self.length
        # Zero padding after each chain lets one dot product cover all chains of an element.
        padding = min(self.length, DIRECT_LAGS[-1])
        self.centred_draws = np.zeros((element_count, self.chain_count, self.length + padding), np.float32)
        np.subtract(values, means, out=self.centred_draws[..., : self.length])
        variance = self._compute_lag_products(self.centred_draws, range(1))[:, 0]
        self.within_variance = variance * self.length / (self.length - 1)
        between_variance = means.var(axis=(1, 2), ddof=1, dtype=np.float64) if self.chain_count > 1 else 0
        self.pooled_variance = variance + between_variance

    def compute_r_hat(self) -> Array:
        return np.sqrt(self.pooled_variance / self.within_variance)

    def compute_ess(self) -> Array:
        return self.chain_count * self.length / self.compute_autocorrelation_time()

    def compute_autocorrelation_time(self) -> Array:
        """Estimate each element's time, adding lags only until its autocorrelation has decayed."""
        times = np.ones(len(self.pooled_variance))
        indices = np.flatnonzero(self.pooled_variance > 0)
        max_lag_count = max(2, (self.length - 1) // 2 * 2)
        covariance = np.empty((len(indices), 0))
        for lag_limit in (*DIRECT_LAGS, max_lag_count):
            if not indices.size:
                break
            lag_count = min(lag_limit, max_lag_count)
            draws = self.centred_draws if len(indices) == len(times) else self.centred_draws[indices]
            if lag_count <= DIRECT_LAGS[-1]:
                new_covariance = self._compute_lag_products(draws, range(covariance.shape[1], lag_count))
                covariance = np.hstack([covariance, new_covariance])
            else:
                covariance = self._compute_autocovariance(draws)[:, :lag_count]
            variogram = self.within_variance[indices, None] - covariance
            correlation = 1 - variogram / self.pooled_variance[indices, None]
            correlation[:, 0] = 1
            estimate, is_terminated = _sum_geyer_sequence(correlation)
            times[indices] = np.maximum(estimate, 1 / math.log10(self.chain_count * self.length))
            if lag_count == max_lag_count:
                break
            indices, covariance = indices[~is_terminated], covariance[~is_terminated]
        return times

    def _compute_lag_products(self, centred_draws: NumericArray, lags: range) -> Array:
        rows = centred_draws.reshape(len(centred_draws), -1)
        sums = [np.vecdot(rows[:, lag:], rows[:, : rows.shape[1] - lag]) for lag in lags]
        return np.array(sums, np.float64).T / (self.chain_count * self.length)

    def _compute_autocovariance(self, centred_draws: NumericArray) -> Array:
        fft_size = min(factor << ((2 * self.length - 1) // factor).bit_length() for factor in (1, 3, 5))
        spectrum = np.fft.rfft(centred_draws[..., : self.length], fft_size)
        power = (spectrum.real**2 + spectrum.imag**2).sum(axis=1, dtype=np.float64)
        return np.fft.irfft(power, fft_size) / (self.chain_count * self.length)


def _sum_geyer_sequence(correlation: Array) -> tuple[Array, NDArray[np.bool_]]:
    """Return the time from Geyer's (1992) initial monotone sequence, and whether it terminated."""
    pair_sums = correlation[:, 0::2] + correlation[:, 1::2]
    stop_mask = pair_sums <= 0
    is_terminated = np.asarray(stop_mask.any(axis=1))
    stop_mask[:, -1] = True
    stop_index = stop_mask.argmax(axis=1)
    monotone_sums = np.minimum.accumulate(pair_sums, axis=1)
    total = (monotone_sums * (np.arange(pair_sums.shape[1]) < stop_index[:, None])).sum(axis=1)
    rows = np.arange(len(pair_sums))
    even_correlation = correlation[rows, 2 * stop_index]
    is_included = (even_correlation > 0) | (pair_sums[rows, stop_index] >= 0)
    return 2 * total - 1 + np.where(is_included, even_correlation, 0), is_terminated
