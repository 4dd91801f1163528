import numpy as np
import pytest
from infer.toy_targets import sample_target

from pgmcli.errors import InputError
from pgmcli.rewrite import make_plan
from pgmcli.target.compiled import CompiledTarget
from pgmcli.target.recovery import Recoverer

CORRELATED_SPEC = """
nodes:
  a: {dist: 'normal(2000000, 0.001)', marginalise: false}
  b: {dist: 'normal(500000 * (a - 2000000), 1000)', marginalise: false}
"""
SKEWED_SPEC = "nodes: {a: {dist: 'gamma(30, 2)', marginalise: false}}"
HIGH_DIMENSIONAL_SPEC = """
plates: {cells: 3000}
nodes:
  x: {plate: cells, dist: 'normal(index(cells), 1 / index(cells))', marginalise: false}
"""


@pytest.fixture
def fit_spec(build_model):
    def fit_spec(spec, method):
        model = build_model(spec)
        target = CompiledTarget(Recoverer(make_plan(model), 1), [], 1)
        return sample_target(target, method)

    return fit_spec


def assert_normal_moments(result, mean, sd, max_z_score=4.5):
    assert not result.failures
    z_scores = (np.concatenate(result.points) - mean) / sd
    assert np.abs(z_scores.mean(axis=0)).max() < max_z_score / np.sqrt(len(z_scores))
    assert np.abs(z_scores.std(axis=0) - 1).max() < max_z_score / np.sqrt(2 * len(z_scores))


@pytest.mark.parametrize("method", ["laplace", "vi"])
def test_ill_scaled_gaussian_is_fitted_exactly(fit_spec, method):
    result = fit_spec(CORRELATED_SPEC, method)
    assert_normal_moments(result, [2e6, 0], [1e-3, np.hypot(500, 1000)])
    assert result.pareto_k < 0.5
    assert "Pareto k" in result.notes[0]


def test_mean_field_variances_equal_conditional_variances(fit_spec):
    assert_normal_moments(fit_spec(CORRELATED_SPEC, "vi-meanfield"), [2e6, 0], [1e-3 / np.sqrt(1.25), 1000])


def test_laplace_centres_on_mode_and_vi_maximises_elbo(fit_spec):
    spec = SKEWED_SPEC.replace("30", "4")
    laplace_draws, vi_draws = (fit_spec(spec, method).points for method in ("laplace", "vi"))
    tolerance = 4.5 * 0.5 / np.sqrt(vi_draws.size)
    assert laplace_draws.mean() == pytest.approx(np.log(2), abs=tolerance)
    assert vi_draws.mean() == pytest.approx(np.log(2) - 1 / 8, abs=tolerance)


def test_high_dimensional_model_uses_mean_field_and_rejects_laplace(fit_spec):
    result, indices = fit_spec(HIGH_DIMENSIONAL_SPEC, "vi"), np.arange(1, 3001)
    assert result.method == "vi-meanfield"
    assert_normal_moments(result, indices, 1 / indices, max_z_score=5.5)
    with pytest.raises(InputError, match="exceeds the `laplace` limit of 1,000"):
        fit_spec(HIGH_DIMENSIONAL_SPEC, "laplace")


RIDGE_NODES = "  a: flat()\n  b: flat()\n  y: {dist: 'student_t(30, a + b, 1)', observed: 1}"
BIMODAL_SPEC = "nodes: {m: 'normal(-2, 5)', y: {dist: 'normal(m^2, 0.5)', observed: 25}}"
FAILURE_CASES = [
    (f"nodes:\n{RIDGE_NODES}", "laplace", "improper"),
    (f"nodes:\n{RIDGE_NODES}", "vi", "improper"),
    (HIGH_DIMENSIONAL_SPEC.replace("3000", "300") + RIDGE_NODES, "vi", "improper"),
    (BIMODAL_SPEC, "laplace", "uncovered_modes"),
    (BIMODAL_SPEC, "vi", "uncovered_modes"),
    ("nodes: {a: {dist: 'cauchy(0, 1)', marginalise: false}}", "laplace", "high_pareto_k"),
    (
        "nodes: {a: 'normal(0, 5)', y: {dist: 'exponential(1)', lower: a, observed: 1}}",
        "laplace",
        "no_smooth_mode",
    ),
]


@pytest.mark.parametrize(("spec", "method", "expected_code"), FAILURE_CASES)
def test_non_gaussian_posterior_fails_approximation(fit_spec, spec, method, expected_code):
    assert fit_spec(spec, method).failures[0].code == expected_code


def test_run_reports_approximate_or_failed_status(write_spec, pgm):
    output = pgm("run", write_spec(SKEWED_SPEC), "--method", "vi", "--no-plots", "--json")
    assert (output["status"], output["method"]) == ("approximate", "vi-fullrank")
    assert output["pareto_k"] <= 0.7
    failure_output = pgm(
        "run", write_spec(BIMODAL_SPEC), "--method", "laplace", "--no-plots", "--json", status=3
    )
    assert failure_output["status"] == "failed"
