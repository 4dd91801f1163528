"""Tests that a row with a missing observation may also have missing covariates and uncertainties."""

import numpy as np
import pytest

import pgmcli
from pgmcli.errors import InputError

COMPLETE_CSV = "x,y,e,u\n1,1.2,0.3,1\n2,0.7,0.2,2\n4,1.9,0.4,4\n5,1.1,0.3,5\n"
INCOMPLETE_CSV = COMPLETE_CSV.replace("4,1.9", "3,,,3\nNA,NA,NA,3.5\n4,1.9")
SPEC_TEMPLATE = """
data: {{t: t.csv}}
nodes:
  m: normal(0, 3)
  s: lognormal(0, 0.3)
  {extra}
  y: {{dist: '{dist}', observed: y}}
"""
LIKELIHOOD_CASES = [
    ("normal(m, s * e)", ""),
    ("normal(m, sqrt(e**2 + s**2))", ""),
    ("normal(m, total)", "total: sqrt(e**2 + s**2)"),
    ("normal(m + s * x, e)", ""),
    ("student_t(4, m * x, s * e)", ""),
    ("lognormal(m, e ** s)", ""),
    ("gamma(s / e, exp(m) / e)", ""),
    ("mixture([0.9, 0.1], [normal(m, s * e), normal(0, 5 + e)])", ""),
    ("mixture([0.9, 0.1], [normal(m, e), normal(0, 5 * s)])", ""),
    ("mvnormal(m * s, diag(e**2), over=t)", ""),
    ("mvnormal(m * x, diag(e**2) + s**2 * rbf(u, 2), over=t)", ""),
    ("mvstudent_t(4, m, diag((s * e)**2), over=t)", ""),
    ("normal(latent, e)", "latent: {dist: 'mvnormal(m, s**2 * rbf(u, 2), over=t)', plate: t}"),
    ("normal(latent, s * e)", "latent: {dist: 'normal(m, 1)', plate: t}"),
]


@pytest.mark.parametrize(("dist", "extra_node"), LIKELIHOOD_CASES)
def test_incomplete_rows_do_not_change_density_or_gradient(write_spec, dist, extra_node):
    results = []
    for table in (COMPLETE_CSV, INCOMPLETE_CSV):
        density = pgmcli.load(
            write_spec(SPEC_TEMPLATE.format(dist=dist, extra=extra_node), t=table)
        ).density()
        results.append(np.hstack(density.logp_and_gradient(np.full(len(density.names), 0.3))))
    assert np.isfinite(results[0]).all()
    assert results[1] == pytest.approx(results[0])


@pytest.mark.parametrize("dist", ["normal(m, s * e)", "mvnormal(m, diag(e**2) + s**2 * rbf(x, 2), over=t)"])
def test_prediction_is_nan_where_uncertainty_is_missing(write_spec, dist):
    spec_path = write_spec(SPEC_TEMPLATE.format(dist=dist, extra=""), t=COMPLETE_CSV + "6,,,6\n7,,0.3,7\n")
    density = pgmcli.load(spec_path).density()
    draws = density.nodes(np.full(len(density.names), 0.3), seed=1)["y"]
    assert np.isnan(draws).tolist() == [False] * 4 + [True, False]


@pytest.mark.parametrize("dist", ["normal(m, s * e)", "mvnormal(m, diag((s * e)**2), over=t)"])
def test_missing_uncertainty_in_observed_row_is_rejected(build_model, dist):
    with pytest.raises(InputError, match=r"t\.csv:3:7: .*`e` is empty"):
        build_model(SPEC_TEMPLATE.format(dist=dist, extra=""), t=INCOMPLETE_CSV.replace("0.7,0.2", "0.7,"))
