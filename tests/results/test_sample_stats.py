"""Test the `sample_stats` group of posterior.nc with end-to-end runs."""

import arviz as az
import numpy as np
import pytest
from matplotlib import pyplot

from pgmcli.infer import assembly
from pgmcli.infer.mcmc import driver
from pgmcli.infer.mcmc.gibbs import marginal_counts
from pgmcli.target.draws import thin_sample_stats

CONTINUOUS_SPEC = """
    plates: {p: 3}
    nodes:
      a: normal(0, 1)
      y: {plate: p, dist: 'student_t(4, a, 1)', observed: [0, 1, 2]}
"""
DISCRETE_SPEC = """
    plates: {p: 6}
    nodes:
      a: normal(0, 1)
      s: {plate: p, dist: 'bernoulli(logit=a)'}
      y: {plate: p, dist: 'normal(s + roll(s, p), 1)', observed: [0, 1, 2, 1, 0, 2]}
"""


def compute_continuous_log_density(posterior):
    a = posterior["a"].values
    return -(a**2) / 2 - 2.5 * np.log1p((a[..., None] - [0, 1, 2]) ** 2 / 4).sum(axis=-1)


def compute_discrete_log_density(posterior):
    a, s = posterior["a"].values, posterior["s"].values
    residuals = s + np.roll(s, 1, axis=-1) - [0, 1, 2, 1, 0, 2]
    return -(a**2) / 2 + a * s.sum(axis=-1) - 6 * np.logaddexp(0, a) - (residuals**2).sum(axis=-1) / 2


@pytest.mark.parametrize("is_thinned", [False, True])
@pytest.mark.parametrize(
    ("method", "spec", "compute_log_density"),
    [
        ("emcee", CONTINUOUS_SPEC, compute_continuous_log_density),
        ("nuts", CONTINUOUS_SPEC, compute_continuous_log_density),
        ("gibbs", DISCRETE_SPEC, compute_discrete_log_density),
    ],
    ids=["emcee", "nuts", "gibbs"],
)
def test_sample_stats_align_with_stored_draws(
    pgm, write_spec, monkeypatch, method, spec, compute_log_density, is_thinned
):
    if is_thinned:
        monkeypatch.setattr(assembly, "MAX_STORED_ELEMENTS", 0)
        monkeypatch.setattr(driver, "MAX_STORED_VALUES", 1)
        monkeypatch.setattr(marginal_counts, "MAX_POINTS", 100)
    pgm("run", write_spec(spec), "--out", "out", "--no-plots", "--method", method)
    pgm("run", "spec.yaml", "--out", "out", "--no-plots", "--method", method, "--resume", "--ess", "1500")
    inference_data = az.from_netcdf("out/posterior.nc")
    np.testing.assert_array_equal(inference_data.sample_stats.draw, inference_data.posterior.draw)
    assert (
        np.ptp(inference_data.sample_stats["lp"].values - compute_log_density(inference_data.posterior))
        < 1e-5
    )
    _, diagnostics = az.diagnose(inference_data, show_diagnostics=False, return_diagnostics=True)
    assert ("bfmi" in diagnostics) == (method == "nuts")
    if method == "nuts":
        assert inference_data.sample_stats["diverging"].dtype == bool
        assert (inference_data.sample_stats["energy"] + inference_data.sample_stats["lp"] >= 0).all()
        pyplot.close(az.plot_energy(inference_data, backend="matplotlib").viz["figure"].item())


def test_thinning_preserves_divergence_flags_of_dropped_draws():
    sample_stats = {"lp": np.arange(7.0), "diverging": np.isin(np.arange(7), [1, 6])}
    thinned_stats = thin_sample_stats(sample_stats, np.array([0, 2, 3, 4]))
    assert thinned_stats["lp"].tolist() == [0, 2, 3, 4]
    assert thinned_stats["diverging"].tolist() == [False, True, False, True]
