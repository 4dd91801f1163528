import numpy as np
import pytest
from arviz_stats.base import array_stats

from pgmcli.diagnostics.psis import compute_k_threshold, smooth_log_ratios


def test_weights_and_pareto_k_match_arviz():
    normal_draws = np.random.default_rng(0).standard_normal((2000, 5))
    log_ratios = normal_draws**2 * [-0.3, 0.05, 0.2, 0.4, 0.8] + 1000
    log_weights, k = smooth_log_ratios(log_ratios)
    expected_log_weights, expected_k = array_stats.psislw(-log_ratios.T)  # `psislw` negates its input
    np.testing.assert_allclose(k, expected_k, atol=1e-8)
    np.testing.assert_allclose(log_weights, expected_log_weights.T, atol=1e-8)


def test_pareto_k_is_zero_for_constant_ratios_and_infinite_for_nan():
    log_ratios = 1e-12 * np.random.default_rng(0).standard_normal((400, 3))
    log_ratios[:, 1], log_ratios[7, 2] = 3, np.nan
    log_weights, k = smooth_log_ratios(log_ratios)
    assert k.tolist() == [0, 0, np.inf]
    np.testing.assert_allclose(log_weights[:, :2], -np.log(400))


@pytest.mark.parametrize("high_count", [1, 30, 100, 134, 1000])
@pytest.mark.parametrize("rounding_error", [0, 1e-15])
def test_two_valued_ratios_are_reliable_and_not_smoothed(high_count, rounding_error):
    ratios = np.where(np.arange(2000) < high_count, 3.0, 1.0)[:, None]
    log_weights, k = smooth_log_ratios(
        np.log(ratios) + rounding_error * np.random.default_rng(0).normal(size=ratios.shape)
    )
    assert k[0] < 0.2
    np.testing.assert_allclose(np.exp(log_weights), ratios / ratios.sum())


def test_two_valued_ratios_with_concentrated_weight_exceed_k_threshold():
    log_ratios = np.where(np.arange(4000) < 3, 20.0, 0.0)[:, None]
    assert smooth_log_ratios(log_ratios)[1][0] > compute_k_threshold(4000)


def test_k_threshold_depends_on_draw_count():
    assert list(map(compute_k_threshold, (100, 1000, 2200, 10**6))) == pytest.approx([0.5, 2 / 3, 0.7, 0.7])


def test_insufficient_draws_give_infinite_pareto_k():
    assert smooth_log_ratios(np.arange(10.0)[:, None])[1].tolist() == [np.inf]
