import csv
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

RNG = np.random.default_rng(1)
X = np.linspace(-1, 1, 20)
Y = 1 + 2 * X + RNG.normal(0, 1, 20)
LINE_SPEC = """
    data: {points: points.csv}
    nodes:
      level: normal(0, 3)
      slope: normal(0, 3)
      t: {dist: 'normal(level + slope * x, 0.8)', plate: points}
      y: {dist: 'normal(t, 0.6)', observed: y}
"""


def format_csv(y_values):
    return "x,y\n" + "".join(f"{x},{y}\n" for x, y in zip(X, y_values, strict=True))


def run_spec(pgm, output_directory, *options, status=0):
    pgm("run", "spec.yaml", "--out", output_directory, "--no-plots", *options, status=status)


def compute_exact_scores(covariance):
    """Return the leave-one-out log densities and the log evidence of `Y` under `covariance`."""
    precision = np.linalg.inv(covariance)
    variances = 1 / np.diag(precision)
    loo_densities = stats.norm.logpdf(precision @ Y * variances, 0, np.sqrt(variances))
    return loo_densities, stats.multivariate_normal(cov=covariance).logpdf(Y)


def test_scores_match_closed_form_and_arviz(write_spec, pgm):
    import arviz as az

    write_spec(LINE_SPEC, points=format_csv(Y))
    run_spec(pgm, "line")
    run_spec(pgm, "level", "--set", "slope=0")
    level_scores, line_scores = pgm("compare", "level", "line", "--json")["models"]
    exact_scores = (
        compute_exact_scores(np.eye(20) + 9),
        compute_exact_scores(np.eye(20) + 9 + 9 * np.outer(X, X)),
    )
    for scores, (loo_densities, log_evidence) in zip((level_scores, line_scores), exact_scores, strict=True):
        assert abs(scores["elpd_loo"] - loo_densities.sum()) < 4 * scores["elpd_mcse"] < 1
        assert abs(scores["log_evidence"] - log_evidence) < 4 * scores["log_evidence_error"] < 0.05
    assert (level_scores["name"], line_scores["elpd_diff"]) == ("level", 0)
    assert level_scores["elpd_diff_se"] == pytest.approx(
        np.sqrt(20 * np.var(exact_scores[0][0] - exact_scores[1][0], ddof=1)), rel=0.05
    )

    inference_data = az.from_netcdf("line/posterior.nc")
    arviz_loo = az.loo(inference_data, reff=1, pointwise=True)
    assert [arviz_loo.elpd, arviz_loo.se, arviz_loo.p] == pytest.approx(
        [line_scores["elpd_loo"], line_scores["elpd_se"], line_scores["p_loo"]], rel=1e-4
    )
    arviz_summary = az.summary(inference_data, var_names=["level", "slope"], round_to="none")
    with Path("line/summary.csv").open(newline="") as file:
        summary_rows = {row["name"]: row for row in csv.DictReader(file)}
    for name in arviz_summary.index:
        for column in ("mean", "sd", "ess_bulk", "r_hat"):
            assert arviz_summary[column][name] == pytest.approx(float(summary_rows[name][column]), rel=1e-3)


def test_improper_prior_high_pareto_k_and_data_mismatch_are_reported(write_spec, pgm):
    write_spec(LINE_SPEC, points=format_csv(Y), far=format_csv([*Y[:-1], 40]))
    run_spec(pgm, "flat", "--set", "level=flat()")
    (scores,) = pgm("compare", "flat", "--json")["models"]
    assert scores["log_evidence"] is None
    assert "`level` is improper" in scores["notes"][0]
    run_spec(pgm, "far", "--data", "points=far.csv")
    assert "above 0.7 for `y[20]`" in pgm("compare", "far", status=3)
    assert "different observations of `y`" in pgm("compare", "flat", "far", status=2)


def test_short_run_pareto_threshold_matches_arviz(write_spec, pgm):
    import arviz as az

    write_spec(LINE_SPEC, points=format_csv(Y))
    run_spec(pgm, "short", "--ess", "100", "--method", "nuts")
    (scores,) = pgm("compare", "short", "--json")["models"]
    expected = az.loo(az.from_netcdf("short/posterior.nc"), reff=1, pointwise=True)
    assert scores["pareto_k_threshold"] == pytest.approx(expected.good_k)
    assert scores["pareto_k_threshold"] < 0.7


def test_shared_binary_latent_loo_matches_enumeration(write_spec, pgm):
    outcomes = np.array([1, 1, 0, 1, 1, 1, 0, 1, 1, 1, 1, 1])
    write_spec(f"""
        data: {{rows: {{values: {{y: {outcomes.tolist()}}}}}}}
        nodes:
          a: bernoulli(0.75)
          y: {{dist: 'bernoulli(where(a, 0.85, 0.5))', observed: y}}
    """)
    run_spec(pgm, "out")
    (scores,) = pgm("compare", "out", "--json")["models"]
    likelihoods = stats.bernoulli.pmf(outcomes[:, None], [0.5, 0.85])
    joint_probabilities = likelihoods.prod(axis=0) * [0.25, 0.75]
    expected = np.log(joint_probabilities.sum() / (joint_probabilities / likelihoods).sum(axis=1)).sum()
    assert abs(scores["elpd_loo"] - expected) < 4 * scores["elpd_mcse"] < 0.5


def test_failed_run_has_no_scores(write_spec, pgm):
    write_spec(LINE_SPEC, points=format_csv(Y))
    run_spec(pgm, "cut", "--ess", "1000000000", "--max-time", "0.2", status=3)
    (scores,) = pgm("compare", "cut", "--json", status=3)["models"]
    assert scores["elpd_loo"] is None
    assert scores["failures"][0]["code"] == "source_run_failed"


STATES = np.arange(100)


@pytest.mark.parametrize(
    ("prior", "probabilities"),
    [("poisson(12)", stats.poisson.pmf(STATES, 12)), ("bernoulli(0.3)", stats.bernoulli.pmf(STATES, 0.3))],
)
def test_discrete_latent_evidence_matches_enumeration(write_spec, pgm, prior, probabilities):
    write_spec(f"nodes:\n  n: {prior}\n  y: {{dist: 'normal(n, 8)', observed: 9}}")
    run_spec(pgm, "fit", "--ess", "400")
    (scores,) = pgm("compare", "fit", "--json")["models"]
    expected = np.log(probabilities @ stats.norm.pdf(9, STATES, 8))
    assert abs(scores["log_evidence"] - expected) < 4 * scores["log_evidence_error"] + 1e-9


def test_latent_support_bound_marks_loo_unreliable(write_spec, pgm):
    spec = (
        "data: {points: points.csv}\nnodes:\n  top: gamma(5, 1)\n  y: {dist: 'uniform(-9, top)', observed: y}"
    )
    write_spec(spec, points=format_csv(Y))
    run_spec(pgm, "fit")
    (scores,) = pgm("compare", "fit", "--json", status=3)["models"]
    assert ("loo_variable_bounds", ["y"]) in [(f["code"], f["parameters"]) for f in scores["failures"]]
