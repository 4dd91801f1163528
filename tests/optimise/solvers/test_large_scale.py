import numpy as np
import pytest
from scipy.optimize import lsq_linear
from scipy.special import expit

from pgmcli.failures.formatting import format_failures
from pgmcli.optimise.solvers import large_scale, projected_newton
from pgmcli.rewrite.plan import plan_fit
from pgmcli.runtime.deadline import Deadline

REGRESSION_SPEC = """
    data:
      X: {{file: X.npy, plate: [row, coef]}}
      Y: {{file: Y.npy, plate: [row]}}
    nodes:
      {scale}
      w: {{plate: coef, dist: "{prior}"}}
      y: {{dist: "{likelihood}", observed: Y}}
"""
LOGISTIC_LIKELIHOOD, NORMAL_LIKELIHOOD = "bernoulli(logit=sum(X * w, coef))", "normal(sum(X * w, coef), 1)"
rng = np.random.default_rng(0)
X = rng.normal(size=(120, 20))
Y = X @ rng.normal(size=20) + rng.normal(size=120)


@pytest.fixture(params=["dense", "matrix-free"])
def fit_regression(request, build_model, monkeypatch):
    if request.param == "matrix-free":
        monkeypatch.setattr(projected_newton, "MAX_COVARIANCE_SIZE", 0)

    def fit_regression(prior, likelihood, x=X, y=Y, scale="", timeout=60):
        np.save("X.npy", x)
        np.save("Y.npy", y)
        plan = plan_fit(build_model(REGRESSION_SPEC.format(prior=prior, likelihood=likelihood, scale=scale)))
        return large_scale.create_solver(plan, 1).solve(np.random.default_rng(0), Deadline(timeout))

    return fit_regression


def test_badly_scaled_logistic_regression_matches_newton(fit_regression):
    x, w = X * np.logspace(-3, 4, 20), np.zeros(20)
    for _ in range(30):
        p = expit(x @ w)
        covariance = np.linalg.inv(x.T * (p * (1 - p)) @ x + np.eye(20))
        w += covariance @ (x.T @ ((Y > 0) - p) - w)
    result, sd = fit_regression("normal(0, 1)", LOGISTIC_LIKELIHOOD, x, Y > 0), np.sqrt(covariance.diagonal())
    assert not result.failures
    np.testing.assert_allclose(result.point / sd, w / sd, atol=1e-6)
    if result.scale_factor is None:
        assert "standard deviations" in result.notes[0]
    else:
        np.testing.assert_allclose(np.linalg.norm(result.scale_factor, axis=1), sd, rtol=1e-5)


def test_box_constrained_mode_matches_bounded_least_squares(fit_regression):
    result = fit_regression("uniform(0, 1)", NORMAL_LIKELIHOOD)
    expected = lsq_linear(X, Y, (0, 1), "bvls")
    assert not result.failures
    np.testing.assert_allclose(expit(result.point), expected.x, atol=1e-7)
    np.testing.assert_array_equal(np.isinf(result.point), expected.active_mask != 0)


def test_unknown_noise_scale_matches_least_squares(fit_regression):
    result = fit_regression("flat()", "normal(sum(X * w, coef), s)", y=1e4 * Y, scale="s: uniform(0, 1e9)")
    w, (residual_sum_of_squares,), *_ = np.linalg.lstsq(X, 1e4 * Y)
    assert not result.failures
    np.testing.assert_allclose(
        1e9 * expit(result.point[0]), np.sqrt(residual_sum_of_squares / len(Y)), rtol=1e-6
    )
    np.testing.assert_allclose(result.point[1:], w, rtol=1e-6)


def test_hierarchical_model_reports_no_joint_mode(fit_regression):
    (failure,) = fit_regression("normal(0, s)", NORMAL_LIKELIHOOD, scale="s: halfnormal(1)").failures
    assert (failure.code, failure.parameters, failure.detail) == ("unbounded_funnel", ("s",), "w")
    (message,) = format_failures([failure])
    assert "`s` tends to 0" in message
    assert "--marginalise w" in message


def test_zero_residual_fit_reports_no_mode(fit_regression):
    (failure,) = fit_regression(
        "flat()", "normal(sum(X * w, coef), s)", X[:20], Y[:20], "s: halfnormal(1)"
    ).failures
    assert failure.code == "newton_not_converged"
    assert "s" in failure.parameters


@pytest.mark.parametrize(
    ("prior", "likelihood", "x", "y"),
    [
        ("flat()", LOGISTIC_LIKELIHOOD, X, X[:, 0] > 0),
        ("flat()", LOGISTIC_LIKELIHOOD, np.c_[X[:, :2], np.eye(120)[0]], Y > 0),
        ("flat()", "student_t(4, sum(X * w, coef), 1)", np.c_[X, X[:, 0]], Y),
        ("normal(0, 1)", "normal(sum(X * w^2, coef), 1)", X, Y),
        ("gamma(0.5, 1)", NORMAL_LIKELIHOOD, X, Y),
    ],
    ids=["separated", "partly separated", "redundant", "symmetric", "infinite at a bound"],
)
def test_nonexistent_or_non_unique_mode_is_reported_as_failure(fit_regression, prior, likelihood, x, y):
    assert fit_regression(prior, likelihood, x, y).failures[0].parameters == ("w",)


def test_flat_ridge_ending_at_bound_reports_non_unique_mode(fit_regression, monkeypatch):
    x = np.c_[X[:, 0], X[:, 0], X[:, 1]]
    initial_point = np.array([0.0, -60, 0])
    monkeypatch.setattr(large_scale, "_choose_initial_points", lambda *_: [initial_point])
    result = fit_regression("uniform(0, 4)", NORMAL_LIKELIHOOD, x, x @ [2, 0, 2])
    failure = result.failures[0]
    assert (failure.code, failure.parameters) == ("singular_hessian", ("w",))


def test_unused_coefficient_converges_to_prior_mode_at_bound(fit_regression):
    result = fit_regression("halfnormal(1)", NORMAL_LIKELIHOOD, np.c_[X, np.zeros(len(X))])
    assert not result.failures
    assert result.point[-1] == -np.inf


def test_timeout_is_reported_as_failure(fit_regression):
    result = fit_regression("normal(0, 1)", LOGISTIC_LIKELIHOOD, y=Y > 0, timeout=0)
    assert result.failures[0].code == "newton_timeout"
