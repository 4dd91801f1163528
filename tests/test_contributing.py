"""Tests each recipe in docs/contributing.md by appending its code blocks to files of a package copy."""

import csv
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from pgmcli.rewrite.plan import CONTINUOUS_REWRITES, DISCRETE_REWRITES

ROOT = Path(__file__).parent.parent
GRID = np.linspace(-30, 30, 60_001)


@pytest.fixture
def run_recipe(tmp_path):
    """Return a function that applies and runs the recipe at `heading`, and returns its output path."""

    def run_recipe(heading, *options, status=0):
        page = (ROOT / "docs/contributing.md").read_text(encoding="utf-8")
        section = page.split(f"\n## {heading}\n")[1].split("\n## ")[0]
        code_blocks = re.findall(r"^```python file=(\S+)\n(.*?)^```", section, re.M | re.S)
        (spec,) = re.findall(r"^```yaml\n(.*?)^```", section, re.M | re.S)
        shutil.copytree(ROOT / "pgmcli", tmp_path / "pgmcli")
        assert code_blocks
        for path, code in code_blocks:
            with (tmp_path / path).open("a", encoding="utf-8") as file:
                file.write(f"\n\n{code}")
        (tmp_path / "spec.yaml").write_text(spec)
        command = [sys.executable, "-c", "from pgmcli.cli import main; main()"]
        result = subprocess.run(
            [*command, "run", "spec.yaml", "--out", "out", "--seed", "1", *options],
            cwd=tmp_path,
            env=os.environ | {"PYTHONPATH": str(tmp_path)},
            capture_output=True,
            text=True,
        )
        assert result.returncode == status, result.stdout + result.stderr
        return tmp_path / "out"

    return run_recipe


def assert_mean(output_directory, name, density, values=GRID):
    """Assert that the posterior mean of `name` equals the mean of `values` weighted by `density`."""
    rows = csv.DictReader((output_directory / "summary.csv").read_text().splitlines())
    row = next(row for row in rows if row["name"] == name)
    standard_error = float(row["sd"]) / float(row["ess_bulk"]) ** 0.5
    assert float(row["mean"]) == pytest.approx(np.average(values, weights=density), abs=4 * standard_error)


def test_distribution_recipe_matches_grid_posterior(run_recipe):
    output_directory = run_recipe("A distribution", "--no-plots")
    assert_mean(output_directory, "speed", stats.rayleigh.pdf(GRID, scale=2) * stats.norm.pdf(3, GRID))


def test_operation_recipe_matches_grid_posterior(run_recipe):
    output_directory = run_recipe("An operation", "--no-plots")
    assert_mean(
        output_directory, "flux", stats.norm.pdf(GRID, 0, 5) * stats.norm.pdf(2, np.arcsinh(GRID), 0.3)
    )


def test_rewrite_recipe_marginalises_variance(run_recipe):
    output_directory = run_recipe("A rewrite", "--no-plots")
    assert json.loads((output_directory / "run.json").read_text())["marginalised"] == ["variance"]
    likelihoods = stats.t.pdf(np.c_[[0.5, 1.1, 1.4, 6.0]], 6, GRID, (2 / 3) ** 0.5)
    density = stats.norm.pdf(GRID, 0, 5) * likelihoods.prod(axis=0)
    assert_mean(output_directory, "mu", density)
    assert_mean(output_directory, "variance[4]", density, (2 + 0.5 * (6 - GRID) ** 2) / 2.5)


def test_sampler_recipe_matches_grid_posterior(run_recipe):
    output_directory = run_recipe("A sampler", "--no-plots")
    assert json.loads((output_directory / "run.json").read_text())["method"] == "metropolis"
    assert_mean(output_directory, "mu", stats.norm.pdf(GRID) * stats.norm.pdf(1, GRID))


def test_check_recipe_fails_run_with_its_code(run_recipe):
    output_directory = run_recipe("A check", "--no-plots", status=3)
    (failure,) = json.loads((output_directory / "run.json").read_text())["failures"]
    assert (failure["code"], failure["parameters"]) == ("large_draws", ["mass"])


def test_reporter_recipe_adds_figure_to_report(run_recipe):
    output_directory = run_recipe("A reporter")
    assert (output_directory / "chain-means.png").read_bytes().startswith(b"\x89PNG")
    assert "chain-means.png" in json.loads((output_directory / "run.json").read_text())["files"]
    assert (
        "The running mean"
        in (output_directory / "report.html").read_text("utf-8").partition('id="diagnostics"')[2]
    )


def test_rewrites_are_ordered_from_specific_to_general():
    assert [rewrite.__name__ for rewrite in (*DISCRETE_REWRITES, *CONTINUOUS_REWRITES)] == [
        "sum_out_chain",
        "sum_out_variable",
        "integrate_normal",
        "integrate_dense",
        "marginalise_weight",
        "integrate_conjugate",
    ]
