import csv
import math
from pathlib import Path

import numpy as np
import pytest

from pgmcli.predictive import prediction

LINE_SPEC = """
    data: {rows: {file: rows.csv, columns: {y: Flux}}}
    nodes:
      slope: normal(0, 10)
      z: (x - mean(x)) / sd(x)
      y: {dist: "normal(slope * z + size(rows), 0.5)", observed: y}
"""
POINTS = "x,Flux\n1,1\n2,3\n3,5\n"
GROUP_SPEC = """
    data: {rows: rows.csv}
    plates: {sites: {levels: site}}
    nodes:
      a: {plate: sites, dist: "normal(0, 2)"}
      y: {dist: "normal(a[site], 1)", observed: y}
"""
SITES = "site,y\nm,5\nn,-5\n"


@pytest.fixture
def fit_and_predict(write_spec, pgm):
    """Return a function that fits a spec and returns its predictions, or the output on failure."""

    def fit_and_predict(spec, training_csv, new_csv, status=0, options=(), **tables):
        write_spec(spec, rows=training_csv, new=new_csv, **tables)
        pgm("run", "spec.yaml", "--out", "fit", "--no-plots")
        Path("rows.csv").unlink()
        output = pgm("predict", "fit", "--data", "rows=new.csv", "--out", "new", *options, status=status)
        if status:
            assert not Path("new").exists()
            return output
        return {row["name"]: row for row in read_rows("new/predictions.csv")}

    return fit_and_predict


def read_rows(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def assert_moments(row, mean, variance):
    tolerance = 5 * math.sqrt(variance / float(row["ess_bulk"] or 1000))
    assert float(row["mean"]) == pytest.approx(mean, abs=tolerance)
    assert float(row["sd"]) == pytest.approx(math.sqrt(variance), abs=tolerance)


@pytest.mark.parametrize("is_chunked", [False, True])
def test_reductions_use_training_values_in_every_block(fit_and_predict, monkeypatch, is_chunked):
    if is_chunked:
        monkeypatch.setattr(prediction, "MAX_BLOCK_VALUES", 1)
        monkeypatch.setattr(prediction, "MAX_DIAGNOSED_ELEMENTS", 1)
    predictions = fit_and_predict(LINE_SPEC, POINTS, "x\n2\n7\n-1\n")
    assert list(predictions) == ["y[1]", "y[2]", "y[3]"]
    for row, z in zip(predictions.values(), (0, 5, -3), strict=True):
        assert_moments(row, 3 + z * 16 / 8.01, 0.25 + z**2 / 8.01)
        assert float(row["q16"]) < float(row["mean"]) < float(row["q84"])


def test_predictions_are_independent_of_batch_size(fit_and_predict, monkeypatch):
    expected = fit_and_predict(LINE_SPEC, POINTS, "x\n2\n7\n-1\n")
    monkeypatch.setattr(prediction, "MAX_BATCH_VALUES", 21)
    assert fit_and_predict(LINE_SPEC, POINTS, "x\n2\n7\n-1\n") == expected


def test_predictions_are_independent_of_job_count(fit_and_predict, monkeypatch):
    monkeypatch.setattr(prediction, "MAX_BLOCK_VALUES", 1)
    new_csv = "x\n" + "2\n" * 9
    serial_rows, parallel_rows = (
        fit_and_predict(LINE_SPEC, POINTS, new_csv, options=["--jobs", job_count]) for job_count in "13"
    )
    assert serial_rows == parallel_rows
    assert len({row["mean"] for row in serial_rows.values()}) == 9


def test_fitted_label_uses_posterior_and_new_label_uses_population(fit_and_predict):
    predictions = fit_and_predict(GROUP_SPEC, SITES, "site\nn\nb\nm\n")
    for name, moments in {"y[1]": (-4, 1.8), "y[2]": (0, 5), "y[3]": (4, 1.8)}.items():
        assert_moments(predictions[name], *moments)


def test_predict_accepts_replacement_group_table(fit_and_predict):
    spec = GROUP_SPEC.replace("plates: {sites: {levels: site}}", "").replace("normal(0, 2)", "normal(u, 2)")
    spec = spec.replace("rows.csv}", "rows.csv, sites: {file: sites.csv, key: id}}")
    tables = {"sites": "id,u\nm,0\nn,0\n", "new_sites": "id,u\nb,9\nn,0\n"}
    predictions = fit_and_predict(
        spec, SITES, "site\nn\nb\n", options=("--data", "sites=new_sites.csv"), **tables
    )
    assert_moments(predictions["y[1]"], -4, 1.8)
    assert_moments(predictions["y[2]"], 9, 5)


def test_predict_redraws_row_latents_and_uses_observed_parents(fit_and_predict):
    spec = """
        data: {rows: rows.csv}
        nodes:
          x: {dist: "normal(1, 2)", observed: x}
          wobble: {plate: rows, dist: "normal(0, 1)"}
          y: {dist: "normal(x + wobble, 1)", observed: y}
    """
    predictions = fit_and_predict(spec, "x,y\n0,9\n1,9\n", "x,id\n20,a\nNA,b\n")
    for name, moments in {"x[1]": (1, 4), "y[1]": (20, 2), "y[2]": (1, 6)}.items():
        assert_moments(predictions[name], *moments)


def test_predict_writes_state_probabilities(fit_and_predict):
    spec = """
        data: {rows: rows.csv}
        plates: {kinds: [cat, dog]}
        nodes:
          p: {plate: kinds, dist: "dirichlet(1, over=kinds)"}
          kind: {dist: "categorical(p, over=kinds)", observed: kind}
    """
    fit_and_predict(spec, "kind\ncat\ncat\ncat\n", "kind\nNA\n")
    probabilities = {row["state"]: float(row["probability"]) for row in read_rows("new/marginals.csv")}
    np.testing.assert_allclose(
        [probabilities["cat"], probabilities["dog"]], [0.8, 0.2], atol=5 * 0.4 / math.sqrt(1000)
    )


@pytest.mark.parametrize(
    "latent_node",
    [
        '{plate: rows, dist: "normal(shift(f, rows, fill=0), 1)"}',
        '{plate: rows, dist: "mvnormal(0, rbf(x, 1) + diag(0.1, rows), over=rows)"}',
        '{value: "cumsum(step)"}\n  step: {plate: rows, dist: "normal(0, 1)"}',
    ],
)
def test_predict_rejects_dependent_rows(fit_and_predict, latent_node):
    spec = (
        f"data: {{rows: rows.csv}}\nnodes:\n  f: {latent_node}\n  y: {{dist: 'normal(f, 1)', observed: y}}\n"
    )
    assert "empty observed cells" in fit_and_predict(spec, "x,y\n1,1\n2,3\n3,5\n", "x\n4\n", status=2)


def test_missing_covariate_is_reported_with_line_number(fit_and_predict):
    assert "new.csv:3" in fit_and_predict(LINE_SPEC, POINTS, "x,id\n2,a\nNA,b\n", status=2)


def test_predict_does_not_overwrite_posterior(fit_and_predict, pgm):
    fit_and_predict(LINE_SPEC, POINTS, "x\n2\n")
    assert "contains the output of `pgm run`" in pgm(
        "predict", "fit", "--data", "rows=new.csv", "--out", "fit", status=2
    )
    assert Path("fit/done").exists()


INTEGRAL_SPEC = """
    data: {rows: rows.csv}
    nodes:
      k: normal(1, 0.01)
      y: {dist: "normal(INTEGRAL, 0.01)", observed: y}
"""


def test_quadrature_is_refined_for_extrapolated_rows(fit_and_predict):
    spec = INTEGRAL_SPEC.replace("INTEGRAL", "integrate(cos(k * u), u, 0, x)")
    row = fit_and_predict(spec, "x,y\n1,0.8415\n", "x\n100\n")["y[1]"]
    k = np.linspace(0.95, 1.05, 2001)
    weights = np.exp(-0.5 * ((k - 1) ** 2 + (np.sin(k) / k - 0.8415) ** 2) / 0.01**2)
    expected_mean = np.average(np.sin(100 * k) / k, weights=weights)
    assert abs(float(row["mean"]) - expected_mean) < 5 * float(row["sd"]) / math.sqrt(float(row["ess_bulk"]))
    assert float(row["sd"]) < 1


def test_unconverged_quadrature_fails_prediction(write_spec, pgm):
    spec = INTEGRAL_SPEC.replace("INTEGRAL", "integrate(sqrt(abs(u - 5 * k)), u, 0, x)")
    write_spec(spec, rows="x,y\n1,2.12\n", new="x\n9\n")
    pgm("run", "spec.yaml", "--out", "fit", "--no-plots")
    output = pgm("predict", "fit", "--data", "rows=new.csv", "--out", "new", status=3)
    assert "changes when the quadrature points are doubled" in output
    assert not Path("new/done").exists()
