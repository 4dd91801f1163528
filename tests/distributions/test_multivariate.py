import numpy as np
import pytest
from scipy import stats

from pgmcli.distributions import DrawContext, Lkj, Multinomial, MvNormal, MvStudentT
from pgmcli.expr.evaluate import evaluate, evaluate_fixed
from pgmcli.expr.graph import Axis, make_data, make_input, to_expr
from pgmcli.rewrite.reparameterise.transforms import _transform_correlation, take_lower_triangle

DRAW_COUNT = 20_000


def make_matrix_axes(size):
    return Axis("p", size, True), Axis("p'", size, True)


def make_draw_context(*axes):
    return DrawContext(axes, {}, DRAW_COUNT, np.random.default_rng(0))


def assert_ks_test_passes(draws, dist):
    assert stats.kstest(draws, dist.cdf).pvalue > 1e-4


def build_elliptical_dist(kind, size):
    rng, axes = np.random.default_rng(1), make_matrix_axes(size)
    a, mu = rng.normal(size=(size, size + 3)), rng.normal(size=size)
    cov, mean_expr = a @ a.T, make_data(mu, axes[:1])
    dist = {
        "cov": MvNormal(*axes, mean_expr, make_data(cov, axes)),
        "precision": MvNormal(*axes, mean_expr, precision=make_data(np.linalg.inv(cov), axes)),
        "t": MvStudentT(*axes, mean_expr, make_data(cov, axes), nu=to_expr(3)),
    }[kind]
    return dist, mu, cov, 3 if kind == "t" else np.inf


@pytest.mark.parametrize("size", [3, 8])
@pytest.mark.parametrize("kind", ["cov", "precision", "t"])
def test_elliptical_densities_and_draws_match_scipy(kind, size):
    dist, mu, cov, nu = build_elliptical_dist(kind, size)
    x, observed_mask = np.arange(size) * 1.5, np.arange(size) != 1
    joint_dist, marginal_dist = (
        stats.multivariate_t(mu, cov, nu),
        stats.multivariate_t(mu[observed_mask], cov[observed_mask][:, observed_mask], nu),
    )
    assert evaluate_fixed(dist.checked_log_density(make_data(x, dist.event_axes))) == pytest.approx(
        joint_dist.logpdf(x)
    )
    observation = (
        make_data(np.where(observed_mask, x, np.nan), dist.event_axes),
        make_data(observed_mask, dist.event_axes),
    )
    assert evaluate_fixed(dist.marginal_log_density(*observation)) == pytest.approx(
        marginal_dist.logpdf(x[observed_mask])
    )
    assert_ks_test_passes(
        dist.draw_samples(make_draw_context(dist.axis)) @ x, stats.t(nu, mu @ x, np.sqrt(x @ cov @ x))
    )

    grid = np.linspace(-200, 200, 40_001)
    unnormalised_cdf = joint_dist.pdf(np.where(observed_mask, x, grid[:, None])).cumsum()
    imputed_draws = dist.draw_conditional(make_draw_context(dist.axis), *observation)[:, 1]
    assert_ks_test_passes(
        np.interp(imputed_draws, grid, unnormalised_cdf / unnormalised_cdf[-1]), stats.uniform
    )


@pytest.mark.parametrize("size", [2, 8])
def test_singular_covariance_supports_sampling_but_has_zero_density(size):
    axes = make_matrix_axes(size)
    dist = MvNormal(*axes, to_expr(0), make_data(np.full((size, size), 4), axes))
    draws = dist.draw_samples(make_draw_context(dist.axis))
    np.testing.assert_allclose(draws[:, 0], draws[:, -1])
    assert_ks_test_passes(draws[:, 0], stats.norm(0, 2))
    assert evaluate_fixed(dist.checked_log_density(to_expr(0))) == -np.inf
    assert not evaluate_fixed(dist.map_arguments(lambda argument: -argument).is_valid())


def test_multinomial_density_and_draws_match_binomial():
    axis, p = Axis("p", 3), [0.2, 0.8, 0]
    dist = Multinomial(axis, to_expr(5), make_data(p, [axis]))
    assert evaluate_fixed(dist.log_density(make_data([2, 3, 0], [axis]))) == pytest.approx(
        stats.binom.logpmf(2, 5, 0.2)
    )
    assert evaluate_fixed(dist.log_density(make_data([2, 2, 0], [axis]))) == -np.inf
    draws = dist.draw_samples(make_draw_context(axis))
    assert (draws.sum(axis=1) == 5).all()
    assert draws[:, 0].mean() == pytest.approx(1, abs=4 * np.sqrt(0.8 / DRAW_COUNT))


@pytest.mark.parametrize("size", [2, 4, 7])
def test_lkj_marginal_correlations_are_beta_distributed(size):
    dist, shape = Lkj(*make_matrix_axes(size), to_expr(1.5)), 0.5 + size / 2
    draws = dist.draw_samples(make_draw_context(*dist.event_axes))
    for row, column in {(0, 1), (size - 1, size - 2), (0, size - 1)}:
        assert_ks_test_passes(draws[:, row, column], stats.beta(shape, shape, -1, 2))


@pytest.mark.parametrize(("size", "volume"), [(1, 1), (2, 2), (3, np.pi**2 / 2), (4, 32 * np.pi**2 / 27)])
def test_lkj_with_unit_concentration_is_uniform(size, volume):
    dist = Lkj(*make_matrix_axes(size), to_expr(1))
    assert evaluate_fixed(dist.log_density(dist.get_centre())) == pytest.approx(-np.log(volume))


@pytest.mark.parametrize("size", [2, 4, 7])
def test_correlation_transform_has_correct_inverse_and_jacobian(size):
    dist = Lkj(*make_matrix_axes(size), to_expr(2))
    matrix = make_input("corr", dist.event_axes)
    free_variable, value, inverse, jacobian = _transform_correlation("corr", matrix, dist)
    point = np.random.default_rng(2).normal(0, 0.5, (1, free_variable.axes[0].size))
    correlations, log_jacobian = evaluate([value, jacobian.log_density], {free_variable: point})
    np.testing.assert_allclose(evaluate([inverse], {matrix: correlations})[0], point)
    steps = 1e-6 * np.eye(point.size)
    f_plus, f_minus = (
        evaluate([take_lower_triangle(value, dist)], {free_variable: point + step})[0]
        for step in (steps, -steps)
    )
    assert log_jacobian.sum() == pytest.approx(np.linalg.slogdet((f_plus - f_minus) / 2e-6)[1], abs=1e-6)
    # The partial correlations are independent and beta-distributed, which determines the normalising
    # constant.
    shapes, z = 1 + (size - np.tril_indices(size, -1)[1]) / 2, np.tanh(point[0])
    expected = (stats.beta(shapes, shapes, -1, 2).logpdf(z) + np.log1p(-(z**2))).sum()
    assert evaluate([dist.log_density(matrix)], {matrix: correlations})[
        0
    ] + log_jacobian.sum() == pytest.approx(expected)
