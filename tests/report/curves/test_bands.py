import csv
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import gamma

from pgmcli.frontend import load_model
from pgmcli.infer.pipeline import build_inference_plan, infer_posterior
from pgmcli.report.html.replicates import sample_replicates
from pgmcli.spec.records import Overrides

RNG = np.random.default_rng(0)
X, EXPOSURE = np.linspace(-1, 1, 40), RNG.uniform(0.5, 2, 40)
COUNTS = (RNG.random(40) < 0.6) * RNG.poisson(np.exp(1.5 + X))
Y = np.where(np.arange(40) % 8, 1 + 2 * X + EXPOSURE + RNG.normal(0, 0.2, 40), RNG.normal(0, 6, 40))
TABLE_CSV = "x,exposure,count,y\n" + "".join(
    ",".join(map(str, row)) + "\n" for row in zip(X, EXPOSURE, COUNTS, Y, strict=True)
)
PRIORS = "data: {d: d.csv}\nnodes:\n  a: normal(0, 2)\n  b: normal(0, 2)\n  p: beta(2, 2)\n"
ZERO_INFLATED_NODES = [
    '  count: {dist: "mixture([p, 1 - p], [poisson(0), poisson(RATE)])", observed: count}',
    '  count: {dist: "mixture([1 - p, p], [poisson(RATE), poisson(0)])", observed: count}',
    '  z: {plate: d, dist: bernoulli(p)}\n  count: {dist: "poisson(where(z, 0, RATE))", observed: count}',
]


def read_rows(file_name):
    return list(csv.DictReader(Path("out", file_name).read_text().splitlines()))


def read_column(file_name, column_name, **filters):
    return np.array(
        [float(row[column_name]) for row in read_rows(file_name) if filters.items() <= row.items()]
    )


def read_band_names():
    return list(dict.fromkeys(row["band"] for row in read_rows("fit.csv")))


@pytest.fixture
def fit_mode(write_spec, pgm):
    def fit_mode(nodes):
        pgm("fit", write_spec(PRIORS + nodes, d=TABLE_CSV), "--out", "out")
        return {row["name"]: float(row["mode"]) for row in read_rows("summary.csv")}

    return fit_mode


@pytest.mark.parametrize("measurement", ["5 * background", "background"])
def test_band_matches_row_latent_posterior(write_spec, pgm, measurement):
    spec = f"""
        data: {{d: d.csv}}
        nodes:
          background: {{plate: d, dist: "gamma(1, 1)"}}
          off: {{dist: "poisson({measurement})", observed: off}}
          on: {{dist: "poisson(2 * background)", observed: on}}
        report: {{plot: {{x: x, y: on}}}}
    """
    pgm("run", write_spec(spec, d="x,on,off\n1,0,1\n2,9,30\n3,4,8\n"), "--out", "out")
    rate = 3 + (5 if measurement.startswith("5") else 1)
    probabilities = gamma(1 + np.array([1, 39, 12]), scale=2 / rate).cdf(read_column("fit.csv", "q50"))
    assert read_band_names() == [""]
    np.testing.assert_allclose(probabilities, 0.5, atol=0.08)


def test_row_scatter_adds_labelled_trend_band(fit_mode):
    mode = fit_mode(
        '  truth: {plate: d, dist: "normal(a + b * x, 1)"}\n  y: {dist: "normal(truth, 1)", observed: y}'
    )
    assert read_band_names() == ["", "without row scatter"]
    expected = (mode["a"] + mode["b"] * X + Y) / 2
    np.testing.assert_allclose(read_column("fit.csv", "q50", band=""), expected, atol=1e-4)
    x, median = (read_column("fit.csv", name, band="without row scatter") for name in ("x", "q50"))
    np.testing.assert_allclose(median, mode["a"] + mode["b"] * x)


@pytest.mark.parametrize("nodes", ZERO_INFLATED_NODES)
def test_zero_inflated_fitted_values_equal_mixture_mean(fit_mode, nodes):
    mode = fit_mode(nodes.replace("RATE", "exposure * exp(a + b * x)"))
    expected = (1 - mode["p"]) * EXPOSURE * np.exp(mode["a"] + mode["b"] * X)
    assert read_band_names() == ["mixture mean"]
    np.testing.assert_allclose(read_column("fit.csv", "x"), np.sort(expected))
    np.testing.assert_allclose(read_column("residuals.csv", "fitted"), expected)


@pytest.mark.parametrize("nodes", ZERO_INFLATED_NODES)
def test_zero_inflated_single_covariate_has_component_and_mean_bands(fit_mode, nodes):
    mode = fit_mode(nodes.replace("RATE", "exp(a + b * x)"))
    assert len(read_band_names()) == 3
    x, median = (read_column("fit.csv", name, band="mixture mean") for name in ("x", "q50"))
    np.testing.assert_allclose(median, (1 - mode["p"]) * np.exp(mode["a"] + mode["b"] * x))


def test_report_residuals_are_relative_to_mixture_mean(write_spec):
    nodes = ZERO_INFLATED_NODES[2].replace("RATE", "4 * exposure")
    model = load_model(write_spec(PRIORS.replace("beta(2, 2)", "0.25") + nodes, d=TABLE_CSV), Overrides())
    replicates = sample_replicates(
        infer_posterior(build_inference_plan(model, 1), 1), model.nodes["count"], np.random.default_rng(0)
    )
    np.testing.assert_allclose(replicates.centre, 3 * EXPOSURE)


def test_continuous_mixture_fitted_values_use_main_component(fit_mode):
    mode = fit_mode(
        '  m: normal(0, 3)\n  y: {observed: y, dist: "mixture([p, 1 - p], '
        '[normal(m, 6), normal(a + b * x + exposure, 0.2)])"}'
    )
    assert read_band_names() == ["main component"]
    np.testing.assert_allclose(read_column("residuals.csv", "fitted"), mode["a"] + mode["b"] * X + EXPOSURE)


def test_hurdle_model_band_is_labelled_before_truncation(fit_mode):
    fit_mode(
        "  positive: {dist: bernoulli(p), observed: count > 0}\n"
        '  count: {dist: "poisson(exp(a + b * x))", lower: 1, observed: count, when: count > 0}'
    )
    assert read_band_names() == ["before truncation"]


def test_truncated_mixture_has_one_band_per_component(fit_mode):
    fit_mode(
        '  y: {dist: "mixture([p, 1 - p], [normal(0, 6), normal(a + b * x, 1)])", lower: -20, observed: y}'
    )
    assert read_band_names() == ["component 1, before truncation", "component 2, before truncation"]
