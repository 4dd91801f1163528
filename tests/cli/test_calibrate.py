from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from pgmcli.diagnostics import rank_uniformity
from pgmcli.failures import Failure
from pgmcli.predictive import calibration

SPEC = """
    data: {points: points.csv}
    nodes:
      rate: gamma(3, 1)
      y: {dist: poisson(rate), observed: y}
"""
POINTS = "y\n1\n2\n0\n4\n"


@pytest.fixture
def run_calibration(write_spec, pgm):
    def run_calibration(replicate_count, *options, status=0, spec=SPEC, points=POINTS):
        path = write_spec(spec, points=points)
        return pgm(
            "calibrate", path, "--replicates", replicate_count, "--out", "out", *options, status=status
        )

    return run_calibration


def patch_posterior(monkeypatch, transform):
    original_solve = calibration.infer_posterior

    def solve_and_transform(*arguments, **options):
        solution = original_solve(*arguments, **options)
        return replace(solution, posterior=transform(solution.posterior))

    monkeypatch.setattr(calibration, "infer_posterior", solve_and_transform)


def test_correct_sampler_passes_calibration(run_calibration):
    result = run_calibration(20, "--jobs", 1, "--json")
    assert result["uniform"] == {"rate": True, "log likelihood": True}
    assert {"ranks.png", "ranks.csv", "done"} <= set(result["files"])


def test_half_sd_bias_fails_calibration(run_calibration, monkeypatch):
    def shift_draws(posterior):
        (rate,) = posterior.primary
        return replace(posterior, primary=(replace(rate, draws=rate.draws + rate.draws.std() / 2),))

    patch_posterior(monkeypatch, shift_draws)
    output = run_calibration(100, "--jobs", 1, "--no-plots", status=3)
    assert "the ranks of `rate` are not uniform: the posterior tends to be too high" in output
    assert not Path("out/done").exists()


def test_failed_fits_fail_calibration(run_calibration, monkeypatch):
    patch_posterior(
        monkeypatch,
        lambda posterior: replace(
            posterior, status="failed", failures=(Failure("r_hat", ("rate",), 2, 1.01),)
        ),
    )
    (failure,) = run_calibration(10, "--jobs", 1, "--json", status=3)["failures"]
    assert (failure["code"], failure["value"], failure["threshold"]) == ("calibration_fits_failed", 10, 1)


def test_ranks_are_independent_of_job_count(run_calibration):
    rank_tables = []
    for job_count in (1, 2):
        run_calibration(10, "--jobs", job_count, "--no-plots")
        rank_tables.append(Path("out/ranks.csv").read_text())
    assert rank_tables[0] == rank_tables[1]


def test_uniformity_band_has_nominal_rejection_rate():
    band, rng, trial_count = rank_uniformity.compute_band(80, 0.1), np.random.default_rng(0), 4000
    rejection_rate = np.mean(
        [
            not band.contains_ranks(rng.integers(rank_uniformity.MAX_RANK + 1, size=80))
            for _ in range(trial_count)
        ]
    )
    assert abs(rejection_rate - 0.1) < 4 * (0.09 / trial_count) ** 0.5


def test_tied_ranks_are_randomised_uniformly():
    ranks = rank_uniformity.compute_ranks(
        np.ones(2000), np.ones((rank_uniformity.MAX_RANK, 2000)), np.random.default_rng(0)
    )
    assert rank_uniformity.compute_band(2000, 1e-4).contains_ranks(ranks)


def test_column_conditions_pass_calibration(run_calibration):
    spec = """
        data: {points: points.csv}
        nodes:
          rate: gamma(3, 1)
          time: {dist: exponential(rate), observed: time, is_lower_limit: event == 0}
          cured: {dist: "bernoulli(exp(-rate))", observed: "cured == 'yes'"}
    """
    points = "time,event,cured\n0.2,0,yes\n1,1,no\n0.5,0,no\n"
    assert run_calibration(20, "--jobs", 1, "--json", spec=spec, points=points)["uniform"]["rate"]
