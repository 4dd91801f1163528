import numpy as np
import pytest

from pgmcli.optimise.least_squares import design
from pgmcli.optimise.least_squares import solver as linear
from pgmcli.rewrite.plan import plan_fit
from pgmcli.runtime.deadline import Deadline

REGRESSION_SPEC = """
    data:
      X: {{file: X.npy, plate: [row, coef]}}
      Y: {{file: Y.npy, plate: [row]}}
    nodes:
      w: {{plate: coef, dist: "{prior}"}}
      y: {{dist: "{likelihood}", observed: Y}}
"""
SIGNAL_SPEC = """
    data:
      Y: {{file: Y.npy, plate: [t]}}
    nodes:
      level: {{plate: t, dist: "{prior}"}}
      y: {{dist: "normal({mean}, 0.5)", observed: Y}}
    factors:
      smooth:
        plate: t
        log: -{weight} * where(index(t) > 1, level - shift(level, t, fill=0), 0)^2
        normalise: false
"""


@pytest.fixture
def build_solver(build_model):
    def build_solver(spec, **arrays):
        for name, array in arrays.items():
            np.save(f"{name}.npy", array)
        return linear.create_solver(plan_fit(build_model(spec)), 2)

    return build_solver


@pytest.fixture(params=["direct", "iterative", "factorised"])
def solver_method(request, monkeypatch):
    if request.param != "direct":
        monkeypatch.setattr(linear, "MAX_COVARIANCE_SIZE", 0)
        monkeypatch.setattr(design, "MAX_DENSE_ELEMENTS", 1)
    if request.param == "factorised":
        monkeypatch.setattr(linear, "MAX_SPARSE_ITERATIONS", 12)
    return request.param


def run_solver(solver):
    return solver.solve(np.random.default_rng(0), Deadline(60))


def format_regression_spec(prior="flat()", likelihood="normal(sum(X * w, coef), 2)"):
    return REGRESSION_SPEC.format(prior=prior, likelihood=likelihood)


def test_ridge_regression_matches_closed_form(build_solver, solver_method, monkeypatch):
    monkeypatch.setattr(linear, "MAX_SLICE_ELEMENTS", 100)
    rng = np.random.default_rng(1)
    x, y = rng.normal(size=(70, 5)) * [1, 1e6, 1e-3, 1, 1], rng.normal(size=70)
    result = run_solver(build_solver(format_regression_spec("normal(1, 0.5)"), X=x, Y=y))
    covariance = np.linalg.inv(x.T @ x / 4 + 4 * np.eye(5))
    assert not result.failures
    np.testing.assert_allclose(result.point, covariance @ (x.T @ y / 4 + 4), rtol=1e-7)
    if solver_method == "direct":
        np.testing.assert_allclose(result.scale_factor @ result.scale_factor.T, covariance, rtol=1e-7)
    else:
        assert "standard deviations" in result.notes[0]


def test_ill_conditioned_design_is_solved_accurately(build_solver):
    x = np.vander(np.linspace(1, 2, 60), 9)
    assert np.linalg.cond(x) > 1e9
    result = run_solver(build_solver(format_regression_spec(), X=x, Y=x.sum(axis=1)))
    assert not result.failures
    np.testing.assert_allclose(result.point, 1, rtol=1e-4)


def test_collinear_columns_report_non_unique_mode(build_solver, solver_method):
    x = np.random.default_rng(2).normal(size=(30, 4))
    (failure,) = run_solver(
        build_solver(format_regression_spec(), X=np.c_[x, x[:, 0] - x[:, 1]], Y=x[:, 2])
    ).failures
    assert (failure.code, failure.parameters) == ("singular_hessian", ("w",))


@pytest.mark.parametrize("mean", ["level", "cumsum(level, t)", "idct(level, t)"])
def test_smoothness_prior_interpolates_missing_values(build_solver, solver_method, mean):
    from scipy.fft import idct

    y, identity = np.random.default_rng(3).normal(size=40), np.eye(40)
    y[5:30:2] = np.nan
    result = run_solver(build_solver(SIGNAL_SPEC.format(prior="flat()", mean=mean, weight=8), Y=y))
    operator = {"l": identity, "c": np.tri(40), "i": idct(identity, axis=0, norm="ortho")}[mean[0]]
    design_matrix = np.vstack([2 * operator[~np.isnan(y)], 4 * np.diff(identity, axis=0)])
    assert not result.failures
    expected = np.linalg.lstsq(design_matrix, np.r_[2 * y[~np.isnan(y)], np.zeros(39)])[0]
    np.testing.assert_allclose(result.point, expected, atol=1e-8)


def test_unidentified_offset_reports_non_unique_mode(build_solver, solver_method):
    spec = SIGNAL_SPEC.format(prior="flat()", mean="level - shift(level, t, fill=0) * 1", weight=8)
    y = np.r_[np.nan, np.random.default_rng(4).normal(size=39)]
    failure = run_solver(build_solver(spec, Y=y)).failures[0]
    assert (failure.code, failure.parameters) == ("singular_hessian", ("level",))


@pytest.mark.parametrize("parameterisation", ["cov", "precision"])
def test_correlated_prior_matches_closed_form(build_solver, parameterisation):
    rng = np.random.default_rng(5)
    x, y, matrix = rng.normal(size=(20, 8)), rng.normal(size=20), np.cov(rng.normal(size=(8, 30)))
    spec = format_regression_spec(f"mvnormal(1, {parameterisation}=M, over=coef)").replace(
        "    nodes:", "      M: {file: M.npy, plate: [coef, coef]}\n    nodes:"
    )
    precision = np.linalg.inv(matrix) if parameterisation == "cov" else matrix
    expected = np.linalg.solve(x.T @ x / 4 + precision, x.T @ y / 4 + precision.sum(axis=1))
    np.testing.assert_allclose(run_solver(build_solver(spec, X=x, Y=y, M=matrix)).point, expected)


@pytest.mark.parametrize(
    ("prior", "likelihood"),
    [
        ("laplace(0, 1)", "normal(sum(X * w, coef), 2)"),
        ("halfnormal(1)", "normal(sum(X * w, coef), 2)"),
        ("uniform(0, 1)", "normal(sum(X * w, coef), 2)"),
        ("flat()", "normal(sum(X * w * w, coef), 2)"),
        ("flat()", "normal(sum(X * (w + floor(w)), coef), 2)"),
        ("flat()", "normal(sum(X * where(w > 0, w, 0), coef), 2)"),
        ("flat()", "normal(max(X * w, coef), 2)"),
        ("flat()", "normal(0, exp(sum(X * w, coef)))"),
        ("flat()", "cauchy(sum(X * w, coef), 2)"),
    ],
)
def test_solver_is_not_applicable_to_non_quadratic_models(build_solver, prior, likelihood):
    assert build_solver(format_regression_spec(prior, likelihood), X=np.eye(3), Y=np.ones(3)) is None


def test_solver_is_not_applicable_to_negative_quadratic_penalty(build_solver):
    assert build_solver(SIGNAL_SPEC.format(prior="flat()", mean="level", weight="(-8)"), Y=np.ones(9)) is None
