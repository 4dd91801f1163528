"""Checks that commands neither overwrite other commands' results nor use stale user code."""

from pathlib import Path

import pytest

SPEC = """
data: {t: t.csv}
functions: {f: "own.py:f"}
nodes:
  b: normal(0, 5)
  y: {dist: "normal(b * f(x), 1)", observed: y}
"""
ALLOW_PYTHON = "--allow-python"


@pytest.fixture
def fit_model(write_spec, pgm):
    def fit_model(function_body):
        write_spec(SPEC, t="x,y\n1,2\n2,4\n4,9\n", new="x\n10\n12\n")
        Path("beside.py").write_text("K = 1\n")
        Path("own.py").write_text(f"import beside\n\ndef f(x):\n    return {function_body}\n")
        pgm("run", "spec.yaml", ALLOW_PYTHON, "--no-plots", "--out", "out")

    return fit_model


@pytest.mark.parametrize("command", ["simulate", "fit"])
def test_results_of_different_command_are_not_overwritten(fit_model, pgm, command):
    fit_model("x")
    assert "contains the output of `pgm run`" in pgm(
        command, "spec.yaml", ALLOW_PYTHON, "--out", "out", status=2
    )
    assert Path("out/done").exists()


def test_command_input_is_not_overwritten(fit_model, pgm):
    fit_model("x")
    pgm("simulate", "spec.yaml", ALLOW_PYTHON, "--out", "made")
    assert "reads" in pgm(
        "simulate", "spec.yaml", ALLOW_PYTHON, "--data-dir", "made", "--out", "made", status=2
    )


def test_predict_rejects_non_elementwise_function(fit_model, pgm):
    fit_model("x - x.mean()")
    assert "couples the rows" in pgm("predict", "out", ALLOW_PYTHON, "--data", "t=new.csv", status=2)


def test_modified_import_is_reloaded_by_logp_and_rejected_by_predict(fit_model, pgm):
    fit_model("beside.K * x")
    pgm("predict", "out", ALLOW_PYTHON, "--data", "t=new.csv")
    original_logp = pgm("logp", "spec.yaml", ALLOW_PYTHON, "b=2", "--json")["logp"]
    Path("beside.py").write_text("K = 100\n")
    assert pgm("logp", "spec.yaml", ALLOW_PYTHON, "b=2", "--json")["logp"] < original_logp - 1000
    assert "has changed" in pgm("predict", "out", ALLOW_PYTHON, "--data", "t=new.csv", status=2)
