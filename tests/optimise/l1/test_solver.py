import numpy as np
import pytest
from scipy import fft, optimize

from pgmcli.optimise.l1 import active_set, interior_point
from pgmcli.optimise.l1.solver import create_solver
from pgmcli.rewrite.plan import plan_fit
from pgmcli.runtime.deadline import Deadline

REGRESSION_SPEC = """
data: {{rows: rows.csv}}
plates:
  coef: {{columns: x*}}
nodes:
  w: {{plate: coef, dist: '{prior}'}}
  {extra_nodes}
  eta: sum(columns(coef) * w, coef)
  y: {{dist: '{likelihood}', observed: y}}
"""
IMAGE_SPEC = """
data: {{rows: rows.csv}}
plates: {{row: 14, col: 12}}
nodes:
  u: {{plate: [row, col], dist: '{prior}'}}
  image: {{plate: [row, col], value: '{image}'}}
  y: {{dist: 'normal(image[i, j], 0.1)', observed: y}}
{extra_nodes}
"""


def format_csv(**columns):
    rows = np.column_stack(list(columns.values()))
    return "\n".join([",".join(columns), *(",".join(f"{x:.17g}" for x in row) for row in rows)])


def simulate_regression(row_count=120, column_count=30, common_factor_scale=0.0):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(row_count, column_count)) + common_factor_scale * rng.normal(size=(row_count, 1))
    return x, x[:, :3] @ [2, -1, 0.5] + rng.normal(size=row_count)


@pytest.fixture
def solve_spec(build_model):
    def solve_spec(spec, timeout=60, **columns):
        plan = plan_fit(build_model(spec, rows=format_csv(**columns)))
        result = create_solver(plan, 1).solve(np.random.default_rng(0), Deadline(timeout))
        return result, [name for parameter in plan.sampled_nodes for name in parameter.list_element_names()]

    return solve_spec


@pytest.fixture
def fit_regression(solve_spec):
    def fit_regression(x, y, prior="laplace(0, 0.1)", likelihood="normal(eta, 1)", extra_nodes="", **options):
        spec = REGRESSION_SPEC.format(prior=prior, likelihood=likelihood, extra_nodes=extra_nodes)
        result, names = solve_spec(
            spec, y=y, **{f"x{index}": column for index, column in enumerate(x.T)}, **options
        )
        return result, np.char.startswith(names, "w[")

    return fit_regression


def assert_kkt_conditions(w, gradient, l1_weight):
    assert 0 < np.count_nonzero(w) < w.size
    np.testing.assert_allclose(gradient[w != 0], l1_weight * np.sign(w[w != 0]), rtol=1e-5)
    assert (abs(gradient[w == 0]) <= l1_weight * (1 + 1e-5)).all()


@pytest.mark.parametrize(
    ("row_count", "column_count", "common_factor_scale"), [(120, 30, 0), (120, 30, 30), (40, 200, 3)]
)
def test_lasso_satisfies_kkt_conditions(fit_regression, row_count, column_count, common_factor_scale):
    x, y = simulate_regression(row_count, column_count, common_factor_scale)
    x *= np.geomspace(0.1, 100, column_count)
    result, _ = fit_regression(x, y)
    w = result.point
    assert not result.failures
    assert_kkt_conditions(w, x.T @ (y - x @ w), 10)
    active_columns = x[:, w != 0]
    np.testing.assert_allclose(
        result.sd[w != 0] ** 2, np.linalg.inv(active_columns.T @ active_columns).diagonal(), rtol=1e-6
    )
    assert np.isnan(result.sd[w == 0]).all()


def test_poisson_lasso_with_intercept_satisfies_kkt_conditions(fit_regression):
    x, y = simulate_regression()
    y = np.random.default_rng(1).poisson(np.exp(3 + y / 3))
    result, w_mask = fit_regression(x, y, "laplace(0, 0.01)", "poisson(exp(a + eta))", "a: {dist: flat()}")
    residuals = y - np.exp(result.point[~w_mask] + x @ result.point[w_mask])
    assert not result.failures
    assert abs(residuals.sum()) < 1e-4
    assert_kkt_conditions(result.point[w_mask], x.T @ residuals, 100)


def test_unknown_noise_scale_gives_analytic_mode_and_sd(fit_regression):
    x, y = simulate_regression()
    result, w_mask = fit_regression(
        x, 5 * y, "laplace(0, 0.5)", likelihood="normal(eta, s)", extra_nodes="s: {dist: exponential(1)}"
    )
    w, s = result.point[w_mask], np.exp(result.point[~w_mask][0])
    residuals, active_columns = 5 * y - x @ w, x[:, w != 0]
    assert not result.failures
    assert_kkt_conditions(w, x.T @ residuals / s**2, 2)
    assert residuals @ residuals / s**2 == pytest.approx(len(y) + s)
    hessian_ws = 2 * active_columns.T @ residuals / s**2
    hessian_ss = 2 * residuals @ residuals / s**2 + s
    hessian = np.block(
        [[active_columns.T @ active_columns / s**2, hessian_ws[:, None]], [hessian_ws, hessian_ss]]
    )
    sd = [*result.sd[w_mask][w != 0], *result.sd[~w_mask]]
    np.testing.assert_allclose(sd, np.sqrt(np.linalg.inv(hessian).diagonal()), rtol=1e-3)


def test_bounded_intercept_converges_to_lower_bound(fit_regression):
    x, y = simulate_regression()
    result, w_mask = fit_regression(
        x, y - 1, likelihood="normal(a + eta, 1)", extra_nodes="a: {dist: exponential(1)}"
    )
    assert not result.failures
    assert result.point[~w_mask] == -np.inf
    assert_kkt_conditions(result.point[w_mask], x.T @ (y - 1 - x @ result.point[w_mask]), 10)


def test_prior_scale_converging_to_zero_reports_no_mode(fit_regression):
    x, y = simulate_regression()
    result, _ = fit_regression(x, 0 * y, "laplace(0, b)", extra_nodes="b: {dist: exponential(1)}")
    failure = result.failures[0]
    assert (failure.code, failure.parameters) == ("l1_flat_profile", ("b",))


@pytest.mark.parametrize("likelihood", ["normal(eta, 1)", "laplace(eta, 1)"])
def test_duplicate_columns_report_non_unique_mode(fit_regression, likelihood):
    x, y = simulate_regression()
    x[:, 5] = x[:, 0]
    failure = fit_regression(x, y, likelihood=likelihood)[0].failures[0]
    assert (failure.code, failure.parameters) == ("l1_not_unique", ("w",))


def test_divergent_intercept_reports_no_mode(fit_regression):
    x, y = simulate_regression()
    result, _ = fit_regression(
        x, np.ones_like(y), likelihood="bernoulli(sigmoid(a + eta))", extra_nodes="a: {dist: flat()}"
    )
    failure = result.failures[0]
    assert (failure.code, failure.parameters) == ("l1_not_unique", ("a",))


def test_timeout_is_reported_as_failure(fit_regression):
    assert fit_regression(*simulate_regression(), timeout=0)[0].failures[0].code == "l1_timeout"


@pytest.mark.parametrize("is_scale_latent", [False, True])
def test_laplace_likelihood_matches_linear_programme(fit_regression, is_scale_latent):
    x, y = simulate_regression()
    extra_nodes = "s: {dist: exponential(1)}" if is_scale_latent else "s: 1"
    result, w_mask = fit_regression(x, y, likelihood="laplace(eta, s)", extra_nodes=extra_nodes)
    s = np.exp(result.point[~w_mask].sum())
    matrix, response = np.vstack([x / s, 10 * np.eye(30)]), np.pad(y / s, (0, 30))
    expected = -optimize.linprog(-response, A_eq=matrix.T, b_eq=np.zeros(30), bounds=(-1, 1)).eqlin.marginals
    assert not result.failures
    np.testing.assert_allclose(result.point[w_mask], expected, atol=1e-6)
    np.testing.assert_array_equal(result.point[w_mask] == 0, abs(expected) < 1e-12)
    if is_scale_latent:
        assert abs(y - x @ expected).sum() / s == pytest.approx(len(y) + s)


@pytest.mark.parametrize("is_analysis_prior", [False, True])
def test_sparse_dct_coefficients_satisfy_kkt_conditions(solve_spec, is_analysis_prior):
    rng = np.random.default_rng(0)
    i, j = np.unravel_index(rng.choice(168, 70, replace=False), (14, 12))
    y = np.cos(i / 3) + j / 10 + 0.1 * rng.normal(size=70)
    spec = IMAGE_SPEC.format(prior="laplace(0, 0.1)", image="idct(u, row, col)", extra_nodes="")
    if is_analysis_prior:
        extra_nodes = "  sparse: {plate: [row, col], dist: 'laplace(dct(u, row, col), 0.1)', observed: 0}"
        spec = IMAGE_SPEC.format(prior="flat()", image="u", extra_nodes=extra_nodes)
    result, _ = solve_spec(spec, i=i + 1, j=j + 1, y=y)
    w = result.point.reshape(14, 12)
    w = fft.dctn(w, norm="ortho").round(12) if is_analysis_prior else w
    gradient = np.zeros((14, 12))
    gradient[i, j] = 100 * (y - fft.idctn(w, norm="ortho")[i, j])
    assert not result.failures
    assert_kkt_conditions(w, fft.dctn(gradient, norm="ortho"), 10)


@pytest.mark.parametrize("is_large_scale", [False, True])
def test_total_variation_satisfies_kkt_and_detects_non_uniqueness(solve_spec, monkeypatch, is_large_scale):
    if is_large_scale:
        monkeypatch.setattr(interior_point, "MAX_HESSIAN_SIZE", 0)
        monkeypatch.setattr(active_set, "MAX_HESSIAN_SIZE", 0)
    spec = """
    data: {rows: rows.csv}
    plates: {t: 60}
    nodes:
      u: {plate: t, dist: 'laplace(shift(u, t, fill=0), 0.2)'}
      y: {dist: 'normal(u[i], 1)', observed: y}
    """
    i = np.arange(60)
    y = 4.0 * (i >= 30) + np.random.default_rng(0).normal(size=60)
    result, _ = solve_spec(spec, i=i + 1, y=y)
    assert not result.failures
    assert_kkt_conditions(
        np.diff(result.point, prepend=0).round(7), np.cumsum((y - result.point)[::-1])[::-1], 5
    )
    observed_mask = abs(i - 30) > 3  # the jump can be at any unobserved index
    result, _ = solve_spec(spec, i=i[observed_mask] + 1, y=y[observed_mask])
    failure = result.failures[0]
    assert (failure.code, failure.parameters) == ("l1_not_unique", ("u",))
