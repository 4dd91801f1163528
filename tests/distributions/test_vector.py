import math

import numpy as np
import pytest
from distribution_cases import evaluate_on_arrays
from numpy.testing import assert_allclose
from scipy import stats

from pgmcli.distributions import Categorical, Dirichlet, DrawContext
from pgmcli.expr.evaluate import evaluate_fixed
from pgmcli.expr.graph import Axis, make_data, to_expr

STATE_AXIS, ROW_AXIS = Axis("state", 3), Axis("rows", 2)
PROBS = np.array([[0.2, 0.0, 0.8], [0.5, 0.3, 0.2]])


def draw_samples(dist, axes, draw_count=4000):
    return dist.draw_samples(DrawContext(axes, {}, draw_count, np.random.default_rng(0)))


@pytest.mark.parametrize("form", ["p", "logit"])
def test_categorical_density_and_draws_match_probabilities(form):
    with np.errstate(divide="ignore"):
        weights = PROBS if form == "p" else np.log(PROBS) + 900
    dist = Categorical(STATE_AXIS, **{form: make_data(weights, [ROW_AXIS, STATE_AXIS])})
    actual = [
        np.exp(evaluate_fixed(dist.checked_log_density(to_expr(x)), (ROW_AXIS,)))
        for x in (0, 1, 2, 3, -1, 0.5)
    ]
    assert_allclose(actual, [*PROBS.T, *np.zeros((3, 2))])
    counts = (draw_samples(dist, (ROW_AXIS,))[..., None] == np.arange(3)).sum(axis=0)
    assert np.all(np.abs(counts - 4000 * PROBS) <= 4.5 * np.sqrt(4000 * PROBS * (1 - PROBS)))


def test_scalar_arguments_broadcast_over_states():
    for dist in (Categorical(STATE_AXIS, p=to_expr(1 / 3)), Categorical(STATE_AXIS, logit=to_expr(2))):
        assert_allclose(evaluate_on_arrays(dist.checked_log_density, [0, 2]), -math.log(3))
    point = make_data([0.2, 0, 0.8], [STATE_AXIS])
    assert evaluate_fixed(Dirichlet(STATE_AXIS, to_expr(1)).checked_log_density(point)) == pytest.approx(
        math.log(2)
    )


@pytest.mark.parametrize("p", [[0.2, 0.2, 0.2], [-0.1, 0.6, 0.5], [math.nan, 0.5, 0.5]])
def test_invalid_probabilities_yield_zero_density_and_nan_draws(p):
    dist = Categorical(STATE_AXIS, p=make_data(p, [STATE_AXIS]))
    assert evaluate_on_arrays(dist.checked_log_density, 1) == -math.inf
    assert np.isnan(draw_samples(dist, (), 3)).all()


def test_dirichlet_density_and_draws_match_scipy():
    alpha, points = [0.5, 2, 4], [[0.2, 0.1, 0.7], [0.2, 0.1, 0.6]]
    dist = Dirichlet(STATE_AXIS, make_data(alpha, [STATE_AXIS]))
    expected = [stats.dirichlet(alpha).logpdf(points[0]), -math.inf]
    assert_allclose(
        evaluate_fixed(dist.checked_log_density(make_data(points, [ROW_AXIS, STATE_AXIS]))), expected
    )
    draws = draw_samples(dist, (STATE_AXIS, ROW_AXIS))
    assert_allclose(draws.sum(axis=1), 1)
    for index, a in enumerate(alpha):
        assert stats.kstest(draws[:, index].ravel(), stats.beta(a, sum(alpha) - a).cdf).pvalue > 1e-5


def test_dirichlet_draws_are_normalised_for_small_alpha_and_nan_for_zero():
    assert_allclose(draw_samples(Dirichlet(STATE_AXIS, to_expr(1e-6)), (STATE_AXIS,)).sum(axis=1), 1)
    assert np.isnan(
        draw_samples(Dirichlet(STATE_AXIS, make_data([1, 0, 1], [STATE_AXIS])), (STATE_AXIS,), 3)
    ).all()
