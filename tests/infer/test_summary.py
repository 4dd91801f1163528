import math

import arviz as az
import numpy as np
import pytest

from pgmcli.infer.summary import COLUMNS, QUANTILES, get_reported_draws, summarise_node, summarise_nodes
from pgmcli.target.draws import NodeDraws

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def build_node_draws(draws, **fields):
    draws = np.asarray(draws, float)
    return NodeDraws("v", ("p",), ([f"e{i}" for i in range(draws.shape[2])],), draws, **fields)


def get_non_nan_columns(summary, element_index=0):
    return [column for column in COLUMNS if not np.isnan(getattr(summary, column)[element_index])]


def draw_normal(*shape):
    return np.random.default_rng(0).normal(size=shape)


def test_summary_matches_numpy_and_arviz():
    draws = draw_normal(4, 501, 40) * np.arange(1, 41) + 3
    summary = summarise_node(build_node_draws(draws))
    assert summary.names[:2] == ["v[e0]", "v[e1]"]
    expected = az.summary(az.from_dict({"posterior": {"v": draws}}), ci_prob=0.9, round_to="none")
    for column in ("mean", "sd", "mcse_mean", "ess_bulk", "ess_tail", "r_hat"):
        np.testing.assert_allclose(getattr(summary, column), expected[column], rtol=1e-4)
    for column, probability in QUANTILES.items():
        np.testing.assert_allclose(getattr(summary, column), np.quantile(draws, probability, axis=(0, 1)))


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_sd_is_accurate_at_extreme_scales(scale):
    draws = draw_normal(4, 50, 1)
    assert summarise_node(build_node_draws(draws * scale)).sd[0] / scale == pytest.approx(draws.std(ddof=1))


def test_explicit_moments_override_sample_moments():
    moments = {"mean": np.array([7.0]), "sd": np.array([2.0])}
    summary = summarise_node(build_node_draws(draw_normal(4, 50, 1), **moments))
    assert (summary.mean[0], summary.sd[0], get_non_nan_columns(summary)) == (7, 2, list(COLUMNS))
    assert get_non_nan_columns(
        summarise_node(build_node_draws(draw_normal(4, 5, 1), moments_only=True, **moments))
    ) == ["mean", "sd"]
    assert get_non_nan_columns(summarise_node(build_node_draws(draw_normal(4, 5, 1), moments_only=True))) == [
        "mean",
        "sd",
    ]


def test_circular_draws_are_unwrapped_across_branch_cut():
    unwrapped_draws = 3.1 + 0.2 * draw_normal(4, 500, 1)
    angle = build_node_draws((unwrapped_draws + math.pi) % math.tau - math.pi, is_circular=True)
    np.testing.assert_allclose(get_reported_draws(angle), unwrapped_draws)
    assert summarise_node(angle).sd[0] == pytest.approx(unwrapped_draws.std(ddof=1))


def test_numeric_states_are_summarised_by_value():
    state_indices = draw_normal(4, 50, 1) > 0
    spin = build_node_draws(
        state_indices, is_discrete=True, states=["1", "-1"], probabilities=np.array([[0.25, 0.75]])
    )
    np.testing.assert_array_equal(get_reported_draws(spin), np.where(state_indices, -1, 1))
    summary = summarise_node(spin)
    assert (summary.mean[0], summary.q025[0], summary.q975[0]) == (-0.5, -1, 1)
    assert summary.sd[0] == pytest.approx(math.sqrt(0.75))


def test_non_numeric_states_have_no_summary():
    grade = build_node_draws(draw_normal(4, 50, 1) > 0, is_discrete=True, states=["1", "B"])
    assert get_non_nan_columns(summarise_node(grade)) == []
    np.testing.assert_array_equal(get_reported_draws(grade), grade.draws)


def test_discrete_quantiles_are_not_interpolated():
    draws = np.random.default_rng(0).poisson(300, (4, 9, 3))
    summary = summarise_node(build_node_draws(draws, is_discrete=True))
    for column, probability in QUANTILES.items():
        expected = np.quantile(draws, probability, axis=(0, 1), method="inverted_cdf")
        np.testing.assert_array_equal(getattr(summary, column), expected)


def test_constant_draws_have_zero_sd_and_no_diagnostics():
    summary = summarise_node(build_node_draws(np.full((4, 33, 1), 0.1)))
    assert (summary.mean[0], summary.sd[0], summary.q16[0]) == (0.1, 0, 0.1)
    assert get_non_nan_columns(summary) == ["mean", "sd", *QUANTILES]


@pytest.mark.parametrize("is_circular", [False, True])
def test_non_finite_draws_do_not_affect_other_elements(is_circular):
    draws = draw_normal(4, 50, 3)
    draws[0, 0, :2] = np.nan, -np.inf
    summary = summarise_node(build_node_draws(draws, is_circular=is_circular))
    assert get_non_nan_columns(summary, 0) == []
    assert "r_hat" not in get_non_nan_columns(summary, 1)
    assert get_non_nan_columns(summary, 2) == list(COLUMNS)


def test_empty_draws_give_nan_summary():
    assert get_non_nan_columns(summarise_node(build_node_draws(np.empty((4, 0, 1))))) == []


def test_batched_summaries_match_individual_summaries():
    draws = draw_normal(4, 100, 400)
    variables = [
        build_node_draws(draws[..., :2]),
        build_node_draws(draws[..., 2:5] > 0, is_discrete=True),
        build_node_draws(draws[..., 5:6] > 0, states=["no", "yes"]),
        build_node_draws(draws[..., 6:7] > 0, states=["-1", "1"]),
        build_node_draws(draws),
        build_node_draws(draws[..., 7:8], is_circular=True, mean=np.ones(1)),
        build_node_draws(draws[:, :50, 8:10]),
        build_node_draws(draws[..., 10:12], moments_only=True),
        build_node_draws(draws[..., 12:13] * np.nan),
    ]
    for actual, expected in zip(summarise_nodes(variables), map(summarise_node, variables), strict=True):
        for column in COLUMNS:
            np.testing.assert_allclose(getattr(actual, column), getattr(expected, column), rtol=1e-6)
