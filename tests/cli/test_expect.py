import json
from pathlib import Path

import pytest
from scipy import stats

import pgmcli

NORMAL_SPEC = "nodes:\n  a: normal(0, 1)\n  b: {plate: p, dist: 'normal(index(p), 1)'}\nplates:\n  p: 3\n"
PLATE_SPEC = "plates: {p: 40}\nnodes:\n  c: {plate: p, dist: bernoulli(0.5)}\n"
BERNOULLI_SPEC = "nodes:\n  a: bernoulli(0.3)\n  b: bernoulli(0.5)\n"


def add_expectation(spec, condition, probability):
    return f"{spec}expect:\n  - that: {condition}\n    probability: {probability}\n"


def run_spec(pgm, *options, status=0):
    return pgm("run", "spec.yaml", "--out", "out", "--no-plots", "--json", *options, status=status)


@pytest.mark.parametrize(
    ("spec", "method", "condition", "expected"),
    [
        (NORMAL_SPEC, "auto", "a + b[1] > 0.5", stats.norm.sf(-0.5 / 2**0.5)),
        (NORMAL_SPEC, "nuts", "a > -1", stats.norm.sf(-1)),
        (NORMAL_SPEC, "laplace", "a > -1", stats.norm.sf(-1)),
        (PLATE_SPEC, "exact", "sum(c) > 20", stats.binom.sf(20, 40, 0.5)),
        (BERNOULLI_SPEC, "gibbs", "a == 1 or b == 1", 0.65),
    ],
)
@pytest.mark.parametrize(("margin", "status"), [(-0.008, 0), (0.008, 4)])
def test_borderline_expectation_is_sampled_until_significant(
    pgm, write_spec, spec, method, condition, expected, margin, status
):
    write_spec(add_expectation(spec, condition, expected + margin))
    result = run_spec(pgm, "--method", method, status=status)
    (expectation,) = result["expect"]
    assert expectation["holds"] is (status == 0)
    assert expectation["found"] == pytest.approx(expected, abs=4 * expectation["error"])
    assert abs(expectation["found"] - expectation["probability"]) >= 3 * expectation["error"]
    assert result["status"] != "failed"
    assert Path("out/done").exists() is (status == 0)


@pytest.mark.parametrize(
    ("condition", "probability", "expected", "status"),
    [
        ("a == 1 or b == 1", 0.65, 0.65, 0),
        ("a == 0", 0.700001, 0.7, 4),
        ("a < 2", 1, 1, 0),
        ("a > 1", 0.1, 0, 4),
    ],
)
def test_exact_inference_has_zero_expectation_error(
    pgm, write_spec, condition, probability, expected, status
):
    write_spec(add_expectation(BERNOULLI_SPEC, condition, probability))
    (expectation,) = run_spec(pgm, status=status)["expect"]
    assert (expectation["found"], expectation["error"]) == (pytest.approx(expected), 0)


def test_expectation_does_not_change_chains(pgm, write_spec):
    write_spec(NORMAL_SPEC)
    run_spec(pgm)
    expected = Path("out/chains.csv").read_bytes()
    write_spec(add_expectation(NORMAL_SPEC, "a > 0", 0.49))
    run_spec(pgm)
    assert Path("out/chains.csv").read_bytes() == expected


def test_undecided_expectation_at_timeout_fails_run(pgm, write_spec):
    write_spec(add_expectation(NORMAL_SPEC, "a < 100", 1 - 1e-12))
    result = run_spec(pgm, "--max-time", "1.5", status=3)
    assert result["failures"][0]["code"] == "undecided_expectation"
    assert result["expect"][0]["holds"] is None


def test_plate_expectation_reports_least_probable_element(pgm, write_spec):
    write_spec(add_expectation(NORMAL_SPEC, "b > 0", 0.9))
    output = pgm("run", "spec.yaml", "--no-plots", status=4)
    assert "an expectation failed: `b > 0` has probability 0.8" in output
    assert "at [1], and requires 0.9" in output


@pytest.mark.parametrize(("condition", "status"), [("a < 100", 0), ("a < 2.5", 4)])
def test_probability_one_requires_condition_in_every_draw(pgm, write_spec, condition, status):
    write_spec(add_expectation(NORMAL_SPEC, condition, 1))
    assert run_spec(pgm, status=status)["expect"][0]["holds"] is (status == 0)


def test_constant_condition_is_evaluated_without_sampling(pgm, write_spec):
    write_spec(add_expectation(NORMAL_SPEC, "a > 0", 0.999999))
    assert run_spec(pgm, "--set", "a=1")["expect"][0]["error"] == 0
    run_spec(pgm, "--set", "a=-1", status=4)


@pytest.mark.parametrize(("condition", "message"), [("a", "must be a condition"), ("c > 0", "`c` is not")])
def test_check_reports_invalid_expectation(pgm, write_spec, condition, message):
    write_spec(add_expectation(NORMAL_SPEC, condition, 0.5))
    (error,) = pgm("check", "spec.yaml", "--json", status=2)["errors"]
    assert message in error["message"]
    assert error["line"] == 7


def test_api_raises_expectation_error_with_result(write_spec):
    model = pgmcli.load(write_spec(add_expectation(NORMAL_SPEC, "a > 0", 0.9)))
    with pytest.raises(pgmcli.ExpectationError, match="`a > 0` has probability") as exc_info:
        model.run(out="out", plots=False)
    assert (
        exc_info.value.answer.status == json.loads(Path("out/run.json").read_text())["status"] == "converged"
    )
    assert model.run(check=False).expectations[0].holds is False
