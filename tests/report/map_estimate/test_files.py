import csv
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import norm

from pgmcli.api.fit import fit_model
from pgmcli.frontend import load_model
from pgmcli.report.map_estimate.panels import build_reconstruction_panels
from pgmcli.spec.records import Overrides

X, Y = np.arange(1.0, 8), np.array([1.1, 1.8, 3.2, 14, 5.1, np.nan, 6.8])
POINTS_CSV = "x,y,weight\n" + "".join(f"{x},{y},2\n" for x, y in zip(X, Y, strict=True))
LINE_SPEC_TEMPLATE = """
data: {points: points.csv}
nodes:
  slope: flat()
  y: {dist: "%s", observed: y}
"""


def read_column(file_name, column_name):
    rows = csv.DictReader(Path("out", file_name).read_text().splitlines())
    return np.array([float(row[column_name] or "nan") for row in rows])


def test_robust_fit_writes_residuals_weights_and_figures(write_spec, pgm):
    output = pgm(
        "fit",
        write_spec(LINE_SPEC_TEMPLATE % "cauchy(slope * x, 1 / weight)", points=POINTS_CSV),
        "--out",
        "out",
    )
    (slope,) = read_column("summary.csv", "mode")
    z = 2 * (Y - slope * X)
    assert Path("out/outliers.csv").read_text().startswith("label,score,outlier,z,weight,x,y,weight.1\n")
    np.testing.assert_allclose(read_column("outliers.csv", "z"), z)
    np.testing.assert_allclose(read_column("outliers.csv", "weight"), 1 / (1 + z**2))
    np.testing.assert_array_equal(read_column("outliers.csv", "outlier"), X == 4)
    np.testing.assert_allclose(read_column("residuals.csv", "fitted"), slope * X)
    np.testing.assert_allclose(read_column("fit.csv", "q50"), slope * read_column("fit.csv", "x"))
    metadata = json.loads(Path("out/run.json").read_text())
    assert (metadata["status"], metadata["method"]) == ("converged", "fit")
    assert {"fit.png", "influence.png", "done"} <= set(metadata["files"])
    assert "Outliers: 1 of 7 have a score, |z|, above 3" in output


def test_discrete_node_is_marginalised_at_mode(write_spec, pgm):
    spec = LINE_SPEC_TEMPLATE % "normal(slope * x, where(bad, 8, 0.2))"
    spec += "  bad: {plate: points, dist: bernoulli(0.1)}\nreport: {outliers: bad}\n"
    pgm("fit", write_spec(spec, points=POINTS_CSV), "--out", "out")
    residual = Y - read_column("summary.csv", "mode")[0] * X
    outlier_density, inlier_density = 0.1 * norm.pdf(residual, 0, 8), 0.9 * norm.pdf(residual, 0, 0.2)
    np.testing.assert_allclose(
        read_column("outliers.csv", "score"),
        np.nan_to_num(outlier_density / (outlier_density + inlier_density), nan=0.1),
    )
    assert np.isnan(read_column("outliers.csv", "z")).all()


def test_zero_estimate_is_printed_without_importing_matplotlib(write_spec):
    spec = write_spec(
        (LINE_SPEC_TEMPLATE % "normal(slope * x, 10)").replace("flat()", "laplace(0, 0.01)"),
        points=POINTS_CSV,
    )
    script = (
        "import sys; from pgmcli.cli import pgm\n"
        f"try: pgm(['fit', {str(spec)!r}])\n"
        "finally: print('matplotlib' in sys.modules)"
    )
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "slope 0 at a nonsmooth point or bound" in " ".join(output.split())
    assert output.endswith("False\n")


def test_failed_fit_reports_status_and_omits_done_file(write_spec, pgm):
    spec = write_spec(
        LINE_SPEC_TEMPLATE % "normal((slope + twin) * x, 1)" + "  twin: flat()\n", points=POINTS_CSV
    )
    output = pgm("fit", spec, "--out", "out", status=3)
    assert "FAILED" in output
    assert "nonsmooth point" not in output
    assert json.loads(Path("out/run.json").read_text())["status"] == "failed"
    assert not Path("out/done").exists()


def test_scattered_observations_are_averaged_per_pixel(write_spec):
    spec = """
    data: {samples: samples.csv}
    plates: {row: 8, col: 9}
    nodes:
      image: {plate: [col, row], dist: "normal(0, 1)"}
      y: {dist: "normal(image[j, i], 1)", observed: y}
    """
    path = write_spec(spec, samples="i,j,y\n1,9,4\n3,2,1\n3,2,2\n")
    observed_panel, mode_panel, *_ = build_reconstruction_panels(
        fit_model(load_model(path, Overrides()), (), None, 1).map_estimate
    )
    assert (
        observed_panel.values[8, 0],
        observed_panel.values[1, 2],
        np.isfinite(observed_panel.values).sum(),
    ) == (4, 1.5, 2)
    assert (mode_panel.values[8, 0], mode_panel.values[1, 2]) == pytest.approx((2, 1))
