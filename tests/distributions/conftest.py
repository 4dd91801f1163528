import numpy as np
import pytest
from distribution_cases import evaluate_on_arrays
from scipy import stats

from pgmcli.distributions import DrawContext


@pytest.fixture
def check_draws():
    """Return a function that checks that the randomised CDF values of draws are uniform."""

    def assert_draws_match_cdf(dist, draw_count=4000):
        rng = np.random.default_rng(0)
        draws = dist.draw_samples(DrawContext((), {}, draw_count, rng))
        assert np.all(evaluate_on_arrays(dist.is_in_support, draws) == 1)
        cdf_values = np.exp(evaluate_on_arrays(dist.log_cdf, draws))
        if dist.is_discrete:
            cdf_values -= rng.random(draw_count) * np.exp(evaluate_on_arrays(dist.log_density, draws))
        assert stats.kstest(cdf_values, "uniform").pvalue > 1e-5  # family-wise false positive rate: 0.001
        return draws

    return assert_draws_match_cdf
