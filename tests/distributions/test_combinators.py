import math

import numpy as np
import pytest
from distribution_cases import CASES, evaluate_on_arrays
from numpy.testing import assert_allclose
from scipy import special, stats

from pgmcli.distributions import FAMILIES, DrawContext, Mixture, Truncated
from pgmcli.expr.autodiff import build_gradient
from pgmcli.expr.evaluate import evaluate_fixed
from pgmcli.expr.graph import Axis, make_data, to_expr

INF = math.inf
normal, poisson, flat, uniform, student_t, vonmises, betabinomial = (
    FAMILIES[name][0]
    for name in ("normal", "poisson", "flat", "uniform", "student_t", "vonmises", "betabinomial")
)


def truncate_dist(dist, lower=-INF, upper=INF):
    return Truncated(dist, to_expr(lower), to_expr(upper))


def build_mixture(weights, *components):
    return Mixture(tuple(map(to_expr, weights)), components)


def draw_samples(dist, draw_count=2000, axes=()):
    return dist.draw_samples(DrawContext(axes, {}, draw_count, np.random.default_rng(0)))


def find_invalid_arguments(dist):
    return [
        requirement.argument
        for requirement in dist.get_requirements()
        if not evaluate_fixed(requirement.condition).all()
    ]


@pytest.mark.parametrize(
    ("lower", "upper"), [(-1, 2), (0, INF), (-INF, -45), (50, 50.1), (-60, -59), (40, INF)]
)
def test_truncated_normal_matches_scipy(lower, upper, check_draws):
    dist, reference = truncate_dist(normal(0, 1), lower, upper), stats.truncnorm(lower, upper)
    points = reference.ppf([0.01, 0.4, 0.9])
    assert_allclose(evaluate_on_arrays(dist.checked_log_density, points), reference.logpdf(points), atol=1e-9)
    assert_allclose(evaluate_on_arrays(dist.log_cdf, points), reference.logcdf(points), atol=1e-9)
    assert_allclose(evaluate_on_arrays(dist.log_sf, points), reference.logsf(points), atol=1e-9)
    assert np.all(evaluate_on_arrays(dist.log_density, [lower - 1, upper + 1]) == -INF)
    check_draws(dist)


def test_narrow_truncation_interval_is_uniform(check_draws):
    dist = truncate_dist(normal(0, 1e20), 1, 3)
    assert_allclose(evaluate_on_arrays(dist.checked_log_density, [1, 2, 3]), -math.log(2))
    check_draws(dist)


@pytest.mark.parametrize("case", [case for case in CASES if case.tail_points], ids=str)
def test_extreme_tail_draws_match_cdf(case, check_draws):
    x = case.tail_points[-1]
    check_draws(
        truncate_dist(case.distribution, lower=x)
        if x > case.points[-1]
        else truncate_dist(case.distribution, upper=x),
        draw_count=200,
    )


def test_truncated_betabinomial_draws_match_cdf_for_large_n(check_draws):
    check_draws(truncate_dist(betabinomial(make_data(1500), 5000, 5000), upper=650), draw_count=30)
    check_draws(truncate_dist(betabinomial(make_data(1500), 5000, 5000), lower=1200), draw_count=30)


@pytest.mark.parametrize(("lower", "upper"), [(1, INF), (2, 5), (1.5, 5.5), (4, 4), (-3, 0), (60, 70)])
def test_discrete_bounds_are_inclusive(lower, upper, check_draws):
    dist, values = truncate_dist(poisson(3), lower, upper), np.arange(100.0)
    log_pmf = np.where((lower <= values) & (values <= upper), stats.poisson(3).logpmf(values), -INF)
    assert_allclose(
        evaluate_on_arrays(dist.checked_log_density, values), log_pmf - special.logsumexp(log_pmf), atol=1e-10
    )
    assert evaluate_fixed(dist.get_bounds()[0]) == values[np.isfinite(log_pmf)][0]
    check_draws(dist, draw_count=1000)


def test_nested_truncations_intersect_bounds(check_draws):
    dist, points = truncate_dist(truncate_dist(normal(0, 1), -1, 6), lower=5), [4, 5.5, 7]
    assert_allclose(
        evaluate_on_arrays(dist.checked_log_density, points), stats.truncnorm(5, 6).logpdf(points)
    )
    check_draws(dist)


def test_bound_arrays_accept_infinite_elements():
    row_axis, lower_bounds, upper_bounds = Axis("rows", 3), [-INF, 9, -INF], [-8, INF, INF]
    dist = Truncated(normal(0, 1), make_data(lower_bounds, [row_axis]), make_data(upper_bounds, [row_axis]))
    for column, lower, upper in zip(
        draw_samples(dist, axes=(row_axis,)).T, lower_bounds, upper_bounds, strict=True
    ):
        assert stats.kstest(column, stats.truncnorm(lower, upper).cdf).pvalue > 1e-5


@pytest.mark.parametrize(("lower", "upper"), [(0, INF), (-INF, 0), (0, 2), (30, 31), (-INF, INF)])
def test_normaliser_gradient_matches_finite_differences(lower, upper):
    def compute_log_mass(mu):
        return student_t(4, mu, 2).log_mass(make_data(lower), make_data(upper))

    expected = np.diff(evaluate_on_arrays(compute_log_mass, [-1e-5, 1e-5]))[0] / 2e-5
    assert evaluate_on_arrays(lambda mu: build_gradient(compute_log_mass(mu), [mu])[0], 0) == pytest.approx(
        expected, abs=1e-8
    )


@pytest.mark.parametrize(
    ("dist", "invalid_argument"),
    [
        (truncate_dist(normal(0, 1), 2, 1), "lower"),
        (truncate_dist(normal(0, 1), 1, 1), "lower"),
        (truncate_dist(uniform(0, 1), upper=-1), "upper"),
        (truncate_dist(poisson(2), 1.2, 1.8), "lower"),
        (truncate_dist(normal(0, -1), 0), "sigma"),
        (truncate_dist(vonmises(0, 1), 0, 6), "upper"),
        (build_mixture([0.5, 0.6], normal(0, 1), normal(0, 2)), "weights"),
        (build_mixture([-0.5, 1.5], normal(0, 1), normal(0, 2)), "weights"),
    ],
)
def test_invalid_argument_is_reported_with_zero_density_and_nan_draws(dist, invalid_argument):
    assert set(find_invalid_arguments(dist)) == {invalid_argument}
    assert evaluate_on_arrays(dist.checked_log_density, 1) == -INF
    assert np.isnan(draw_samples(dist, 3)).all()


@pytest.mark.parametrize(("lower", "upper"), [(-INF, INF), (2, INF), (-INF, -2), (1, 4)])
def test_truncated_flat_is_bounded_but_unnormalised(lower, upper):
    dist = truncate_dist(flat(), lower, upper)
    draws = draw_samples(dist)
    assert not dist.is_proper
    assert np.all(evaluate_on_arrays(dist.checked_log_density, draws) == 0)
    assert np.all(
        evaluate_on_arrays(dist.log_density, [x for x in (lower - 1, upper + 1) if math.isfinite(x)]) == -INF
    )
    assert np.ptp(draws) > min(0.9 * (upper - lower), 1e5)


def test_mixture_matches_weighted_scipy_components(check_draws):
    dist, points = build_mixture([0.3, 0.7], normal(-2, 1), uniform(0, 4)), np.array([-50, -1, 1, 5])
    components = stats.norm(-2, 1), stats.uniform(0, 4)
    for method, scipy_method in [
        ("checked_log_density", "logpdf"),
        ("log_cdf", "logcdf"),
        ("log_sf", "logsf"),
    ]:
        log_values = [getattr(component, scipy_method)(points) for component in components]
        expected = np.logaddexp(math.log(0.3) + log_values[0], math.log(0.7) + log_values[1])
        assert_allclose(evaluate_on_arrays(getattr(dist, method), points), expected, atol=1e-12)
    assert evaluate_fixed(dist.get_centre()) == -2
    for variant in (
        dist,
        truncate_dist(dist, -1, 1),
        truncate_dist(dist, lower=6),
        build_mixture([0.4, 0.6], poisson(0), poisson(5)),
    ):
        check_draws(variant)


def test_invalid_component_contributes_zero_density():
    dist = build_mixture([0.3, 0.7], normal(0, 1), normal(0, -1))
    assert find_invalid_arguments(dist) == ["2.sigma"]
    assert evaluate_on_arrays(dist.checked_log_density, 1) == pytest.approx(
        math.log(0.3) + stats.norm.logpdf(1)
    )


def test_mixture_gradient_is_finite_outside_component_support():
    def compute_log_density(x):
        return build_mixture([0.5, 0.5], normal(0, 1), FAMILIES["lognormal"][0](0, 1)).log_density(x)

    assert evaluate_on_arrays(lambda x: build_gradient(compute_log_density(x), [x])[0], -2) == pytest.approx(
        2
    )
