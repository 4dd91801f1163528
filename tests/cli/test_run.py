import json
import math
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from answers import assert_moments, read_keyed_rows
from click.testing import CliRunner
from scipy import stats

from pgmcli.cli import pgm as command

TABLE = "y,n,limit\n1.5,3,0\n0.2,1,0\n,4,0\n0.7,2,0\n"
MEAN_SPEC = """
data: {t: t.csv}
nodes:
  mu: normal(0, 2)
  twice: 2 * mu
  y: {dist: 'normal(mu, 1)', observed: y}
"""
MU_MOMENTS = 2.4 / 3.25, 3.25**-0.5


def test_conjugate_mean_and_missing_value_match_closed_form(write_spec, pgm):
    result = pgm("run", write_spec(MEAN_SPEC, t=TABLE), "--json")
    assert (result["status"], result["dimensions"]) == ("converged", 1)
    assert {"done", "chains.csv", "corner.png", "fit.png", "graph.svg"} <= {
        path.name for path in Path("results/spec").iterdir()
    }
    predictive_moments = MU_MOMENTS[0], math.hypot(MU_MOMENTS[1], 1)
    assert_moments(
        "results/spec",
        **{"mu": MU_MOMENTS, "twice": (2 * MU_MOMENTS[0], 2 * MU_MOMENTS[1]), "y[3]": predictive_moments},
    )


def test_fully_marginalised_outlier_scores_are_exact(write_spec, pgm):
    spec = """
    data: {t: t.csv}
    nodes:
      bad: {plate: t, dist: bernoulli(0.2)}
      y: {dist: 'normal(0, where(bad, 5, 1))', observed: n}
    report: {outliers: bad}
    """
    assert pgm("run", write_spec(spec, t=TABLE), "--no-plots", "--json")["marginalised"] == ["bad"]
    outlier_density, inlier_density = (
        weight * stats.norm.pdf([3, 1, 4, 2], scale=scale) for weight, scale in [(0.2, 5), (0.8, 1)]
    )
    outlier_rows = read_keyed_rows("results/spec/outliers.csv", "label").values()
    np.testing.assert_allclose(
        [float(row["score"]) for row in outlier_rows], outlier_density / (outlier_density + inlier_density)
    )
    assert [row["outlier"] for row in outlier_rows] == ["1", "0", "1", "0"]


def test_censored_value_is_conditioned_on_children(write_spec, pgm):
    spec = """
    nodes:
      x: {dist: 'normal(0, 1)', observed: 0.5, is_upper_limit: 1}
      y: {dist: 'normal(x, 1)', observed: 2}
    """
    pgm("run", write_spec(spec), "--no-plots")
    posterior = stats.truncnorm(-np.inf, -0.5 * 2**0.5, 1, 2**-0.5)
    assert_moments("results/spec", x=(posterior.mean(), posterior.std()))


def test_unbounded_count_matches_closed_form(write_spec, pgm):
    spec = "nodes:\n  n: poisson(6)\n  seen: {dist: 'binomial(n, 0.5)', observed: 4}"
    pgm("run", write_spec(spec), "--no-plots")
    assert_moments("results/spec", n=(7, 3**0.5))


def test_chains_depend_on_seed_but_not_job_count(write_spec, pgm):
    def sample_chains(*options):
        pgm("run", write_spec(MEAN_SPEC, t=TABLE), "--no-plots", "--out", "out", *options)
        return Path("out/chains.csv").read_bytes()

    assert sample_chains("--jobs", 1) == sample_chains("--jobs", 2) != sample_chains("--seed", 1)


def test_overrides_are_applied_and_saved(write_spec, pgm):
    spec = write_spec(MEAN_SPEC, t="y\n100\n", other=TABLE)
    pgm("run", spec, "--no-plots", "--data", "t=other.csv", "--set", "mu=normal(0, 1)")
    assert_moments("results/spec-other", mu=(0.6, 0.5))
    assert "normal(0, 1)" in Path("results/spec-other/spec.yaml").read_text()


@pytest.mark.parametrize(
    ("nodes", "pattern"),
    [
        ("a: flat()\n  b: flat()\n  y: {dist: 'normal(a + b, 1)', observed: 1}", "`[ab]`"),
        ("a: uniform(0, 1)\n  y: {dist: 'uniform(0, a)', observed: 3}", "`y` cannot be 3"),
    ],
)
def test_failed_inference_exits_3_and_removes_done_marker(write_spec, pgm, nodes, pattern):
    pgm("run", write_spec(MEAN_SPEC, t=TABLE), "--no-plots")
    pgm("run", write_spec(f"nodes:\n  {nodes}"), "--max-time", 10, status=3)
    run_record = json.loads(Path("results/spec/run.json").read_text())
    assert run_record["status"] == "failed"
    assert not Path("results/spec/done").exists()
    assert any(re.search(pattern, message) for message in run_record["reasons"])


def test_invalid_spec_writes_no_output(write_spec, pgm):
    assert "spec.yaml:2:13" in pgm("run", write_spec("nodes:\n  a: normal(b, 1)"), status=2)
    assert not Path("results").exists()


def test_out_of_domain_arguments_are_reported(write_spec, pgm):
    spec = "nodes:\n  s: normal(1, 1)\n  y: {dist: 'normal(0, s)', observed: 0.5}"
    assert "`y` was outside its domain" in pgm("run", write_spec(spec), "--no-plots")


@pytest.mark.parametrize("arguments", [["--help"], ["check", "spec.yaml"]])
def test_help_and_check_skip_slow_imports(write_spec, arguments):
    write_spec(MEAN_SPEC, t=TABLE)
    command = [sys.executable, "-X", "importtime", "-c", "from pgmcli.cli import main; main()", *arguments]
    import_log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "pgmcli.cli" in import_log
    assert not re.search(r"\b(emcee|matplotlib|llvmlite)\b", import_log)


def test_compiled_integer_power_is_exact(write_spec, pgm):
    spec = "nodes:\n  k: poisson(3)\n  y: {dist: 'binomial(2**k, 0.5)', observed: 4}"
    pgm("run", write_spec(spec), "--no-plots")
    k = np.arange(2, 9)
    weights = stats.poisson.pmf(k, 3) * stats.binom.pmf(4, 2**k, 0.5)
    posterior = stats.rv_discrete(values=(k, weights / weights.sum()))
    assert_moments("results/spec", k=(posterior.mean(), posterior.std()))


def test_missing_value_constrains_arguments_to_domain(write_spec, pgm):
    spec = "data: {t: t.csv}\nnodes:\n  b: normal(0, 1)\n  y: {dist: bernoulli(0.5 + b * x), observed: y}"
    pgm("run", write_spec(spec, t="x,y\n0,1\n0,0\n1,\n"), "--no-plots")
    assert_moments("results/spec", b=(0, stats.truncnorm(-0.5, 0.5).std()))


@pytest.mark.parametrize(
    ("distribution", "pattern"),
    [
        ("normal(0, where(bad, 9, s * e))", r"t.csv:3.*`e` has `-99`.*must be positive"),
        ("mixture([s, p], [normal(0, 1), normal(0, 5)])", r"`weights` of `y` must sum to 1"),
    ],
)
def test_always_invalid_argument_is_rejected(write_spec, pgm, distribution, pattern):
    spec = f"""
    data: {{t: t.csv}}
    nodes:
      s: beta(2, 2)
      p: beta(2, 2)
      bad: {{plate: t, dist: bernoulli(p)}}
      y: {{dist: '{distribution}', observed: y}}
    """
    assert re.search(pattern, pgm("run", write_spec(spec, t="y,e\n1,1\n2,-99\n"), status=2))


def test_rare_state_contributes_to_posterior_mean(write_spec, pgm):
    pgm("run", write_spec("nodes: {d: bernoulli(1e-7), cost: 1e9 * d}"), "--no-plots")
    assert float(read_keyed_rows("results/spec/summary.csv")["cost"]["mean"]) == pytest.approx(100)


def test_secondary_mode_of_row_latent_is_sampled_or_reported(write_spec, pgm):
    spec = """
    data: {t: t.csv}
    nodes:
      u: {plate: t, dist: 'student_t(9, 0, 1)'}
      y: {dist: 'student_t(9, u, 0.5)', observed: y}
    """
    spec = write_spec(spec, t="y\n300\n" + "0.1\n" * 40)
    result = CliRunner().invoke(command, ["run", str(spec), "--no-plots", "--max-time", "5"])
    if result.exit_code == 0:
        assert float(read_keyed_rows("results/spec/summary.csv")["u[1]"]["mean"]) > 290
    else:
        assert (result.exit_code, "`u[1]`" in result.output) == (3, True)


@pytest.mark.parametrize(("prior", "status"), [("uniform(0.5, 1.5)", 3), ("lognormal(0.3, 0.07)", 0)])
@pytest.mark.parametrize("offset", ["0", "bernoulli(0.5)"])
def test_underflow_fails_only_if_posterior_mass_is_truncated(pgm, write_spec, offset, prior, status):
    spec = f"""
        nodes:
          w: {prior}
          near: exp(-700 / w^2)
          far: exp(-701 / w^2)
          c: {offset}
          y: {{dist: 'normal(c + near / (near + far), 1)', observed: 0.7}}
    """
    assert ("`y` underflows" in pgm("run", write_spec(spec), "--no-plots", status=status)) == bool(status)


@pytest.mark.parametrize("command", ["run", "fit"])
@pytest.mark.parametrize("prior", ["uniform(0, 1)", "loguniform(1e-10, 1)"])
def test_structurally_asymmetric_covariance_is_rejected(pgm, write_spec, command, prior):
    spec = f"""
        data: {{p: {{values: {{y: [2.0, 2.1]}}}}}}
        nodes:
          r: {prior}
          y: {{dist: 'mvnormal(0, stack([[1, r], [0, 1]], p, p), over=p)', observed: y}}
    """
    assert "must be symmetric" in pgm(command, write_spec(spec), status=2)
