import warnings

import arviz as az
import numpy as np
import pytest
from scipy import signal, stats

from pgmcli.diagnostics import mcmc
from pgmcli.diagnostics.mcmc import (
    compute_autocorrelation_time,
    compute_diagnostics,
    compute_ensemble_diagnostics,
    compute_ess,
    compute_split_r_hat,
)

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def simulate_ar1(rng, shape, ar_coefficient):
    noise = rng.normal(size=(*shape[:-1], shape[-1] + 500))
    return signal.lfilter([1], [1, -ar_coefficient], noise)[..., 500:]


def generate_test_draws(chain_count, draw_count):
    rng = np.random.default_rng(draw_count)
    shape = (chain_count, draw_count)
    chain_index = np.arange(chain_count)[:, None]
    last_accepted_index = np.maximum.accumulate(np.arange(draw_count) * (rng.random(shape) < 0.3), axis=1)
    return np.array(
        [
            *(simulate_ar1(rng, shape, ar_coefficient) for ar_coefficient in (-0.7, 0, 0.5, 0.9, 0.995)),
            np.take_along_axis(rng.normal(size=shape), last_accepted_index, axis=1),
            rng.normal(size=shape) + chain_index,
            rng.normal(size=shape) * (1 + chain_index),
            rng.standard_cauchy(shape),
            1e9 + rng.normal(size=shape) * 1e-3,
            1e60 * rng.normal(size=shape),
            rng.gamma(0.05, size=shape),
            rng.poisson(7, shape),
            simulate_ar1(rng, shape, 0.8) > 0.5,
            np.full(shape, 0.1),
        ]
    )


def compute_arviz_reference(statistic, draws, method, **options):
    with warnings.catch_warnings(action="ignore"):
        return [
            np.asarray(statistic(element_draws, method=method, **options)).item() for element_draws in draws
        ]


@pytest.mark.parametrize("shape", [(4, 4), (4, 7), (2, 31), (4, 100), (3, 135), (4, 1001), (4, 6000)])
def test_diagnostics_match_arviz(shape):
    draws = generate_test_draws(*shape)
    diagnostics = compute_diagnostics(draws)
    nonconstant_draws = draws[:-1]
    for actual, expected in [
        (diagnostics.r_hat[:-1], compute_arviz_reference(az.rhat, nonconstant_draws, "rank")),
        (diagnostics.ess_bulk, compute_arviz_reference(az.ess, draws, "bulk")),
        (diagnostics.ess_tail, compute_arviz_reference(az.ess, draws, "tail", prob=(0.05, 0.95))),
        (diagnostics.ess_mean, compute_arviz_reference(az.ess, draws, "mean")),
        (diagnostics.mcse_mean[:-1], compute_arviz_reference(az.mcse, nonconstant_draws, "mean")),
        (
            compute_split_r_hat(nonconstant_draws),
            compute_arviz_reference(az.rhat, nonconstant_draws, "split"),
        ),
        (compute_ess(draws), compute_arviz_reference(az.ess, draws, "mean")),
    ]:
        np.testing.assert_allclose(actual, expected, rtol=2e-4)
    assert diagnostics.is_constant.tolist() == [False] * len(nonconstant_draws) + [True]
    assert np.isnan(diagnostics.r_hat[-1])
    assert diagnostics.mcse_mean[-1] == 0


@pytest.mark.parametrize("walker_count", [1, 3])
def test_mixing_diagnostics_use_normal_scores_of_average_ranks(walker_count):
    draws = generate_test_draws(3, 99)
    draws[0].flat[1:40] = 5 - np.arange(39) * np.spacing(5.0)  # values that differ only in the low-order bits
    draws[1, 0, :4] = [0.0, -0.0, 0.0, -0.0]
    ranks = stats.rankdata(draws.reshape(len(draws), -1), axis=1).reshape(draws.shape)
    scores = stats.norm.ppf((ranks - 3 / 8) / 297.25)
    actual_scores = mcmc._compute_normal_scores(*mcmc._sort_draws(draws)).reshape(draws.shape)
    np.testing.assert_allclose(actual_scores, scores, atol=1e-6)
    walker_scores, segment_length = scores.reshape(len(draws), 3 * walker_count, -1), 33 // walker_count
    autocorrelation_times = compute_autocorrelation_time(walker_scores)
    mean_difference = walker_scores[..., :segment_length].mean(axis=(1, 2)) - walker_scores[
        ..., -segment_length:
    ].mean(axis=(1, 2))
    drift = mean_difference / np.sqrt(2 * np.maximum(autocorrelation_times, 1) / 99)
    expected = [
        compute_split_r_hat(scores),
        compute_ess(scores),
        compute_split_r_hat(walker_scores),
        autocorrelation_times,
        drift,
    ]
    actual = compute_ensemble_diagnostics(draws.reshape(len(draws), 3, walker_count, -1))
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


def test_diagnostics_are_invariant_to_block_size_and_scale(monkeypatch):
    draws = generate_test_draws(4, 200)
    expected = compute_diagnostics(draws)
    monkeypatch.setattr(mcmc, "MAX_BLOCK_VALUES", 1)
    actual = compute_diagnostics(draws * 2.0**-600)
    for field_name in ("r_hat", "ess_bulk", "ess_tail", "ess_mean"):
        np.testing.assert_allclose(getattr(actual, field_name), getattr(expected, field_name), rtol=1e-4)


def test_non_finite_or_insufficient_draws_give_nan():
    draws = np.random.default_rng(0).normal(size=(3, 4, 50))
    draws[0, 1, 2], draws[2, 0, 0] = np.nan, np.inf
    for statistic in (
        compute_diagnostics(draws).r_hat,
        compute_ess(draws),
        compute_ensemble_diagnostics(draws[:, :, None])[0],
    ):
        assert np.isnan(statistic).tolist() == [True, False, True]
    assert np.isnan(compute_diagnostics(draws[..., :3]).ess_bulk).all()


def test_distinct_constant_chains_have_high_r_hat_and_low_ess():
    diagnostics = compute_diagnostics(np.broadcast_to(np.arange(4.0)[:, None], (1, 4, 500)))
    assert diagnostics.r_hat[0] > 100
    assert diagnostics.ess_bulk[0] < 10
    assert not diagnostics.is_constant[0]


@pytest.mark.parametrize("ar_coefficient", [0, 0.5, 0.9])
def test_ar1_autocorrelation_time_matches_closed_form(ar_coefficient):
    draws = simulate_ar1(np.random.default_rng(1), (1, 64, 4000), ar_coefficient)
    expected = (1 + ar_coefficient) / (1 - ar_coefficient)
    relative_error = np.sqrt(
        2 * (2 * 5 * expected + 1) / draws.size
    )  # Sokal's estimate, for a window of 5 * expected
    assert compute_autocorrelation_time(draws)[0] == pytest.approx(expected, rel=4 * relative_error)


@pytest.mark.parametrize("draw_count", [40, 101])
def test_binary_fast_path_matches_general_path(draw_count):
    rng = np.random.default_rng(draw_count)
    ranks = (
        simulate_ar1(rng, (4 * draw_count + 1, 4, draw_count), 0.6)
        .reshape(-1, 4 * draw_count)
        .argsort()
        .argsort()
    )
    draws = (
        (ranks < np.arange(len(ranks))[:, None]).reshape(-1, 4, draw_count).astype(float)
    )  # covers every possible count of ones
    actual, expected = compute_diagnostics(draws), compute_diagnostics(2 * draws)
    for field_name in ("r_hat", "ess_bulk", "ess_tail", "ess_mean"):
        np.testing.assert_allclose(
            getattr(actual, field_name), getattr(expected, field_name), rtol=1e-3, err_msg=field_name
        )
    np.testing.assert_allclose(2 * actual.mcse_mean, expected.mcse_mean, rtol=1e-3)
