"""Test `pgm run` on discrete Markov random fields against exact enumeration."""

import itertools
import math
from pathlib import Path

import numpy as np
import pytest
from answers import assert_moments, read_keyed_rows

from pgmcli.infer import assembly
from pgmcli.infer.mcmc.gibbs import ais
from pgmcli.infer.pipeline import build_inference_plan, infer_posterior
from pgmcli.target import discrete

NOISY_IMAGE = np.array([[0.9, -0.2, 0.4, 1.1], [-1.3, 0.1, 0.8, -0.5], [-0.7, -0.9, 0.3, 0.6]])
PIXELS_CSV = "row,col,y\n" + "".join(
    f"{row + 1},{column + 1},{y}\n" for (row, column), y in np.ndenumerate(NOISY_IMAGE)
)
SPINS = np.array(list(itertools.product([-1, 1], repeat=12))).reshape(-1, 3, 4)
PAIR_SUMS = (SPINS[:, 1:] * SPINS[:, :-1]).sum(axis=(1, 2)) + (SPINS[..., 1:] * SPINS[..., :-1]).sum(
    axis=(1, 2)
)
DENOISE_SPEC = """
    data: {pixels: pixels.csv}
    plates: {down: 3, across: 4}
    nodes:
      gain: GAIN
      spin: {plate: [down, across], states: [-1, 1]}
      seen: {dist: 'normal(gain * spin[row, col], 1)', observed: y}
      total: sum(spin, down, across)
    factors:
      smooth:
        plate: [down, across]
        log: 0.4 * spin * (shift(spin, down, fill=0) + shift(spin, across, fill=0))
"""
RING_SPEC = """
    plates: {site: 12}
    nodes:
      s: {plate: site, states: [0, 1]}
    factors:
      rule: {plate: site, log: 'RULE'}
"""


@pytest.fixture(autouse=True)
def limit_annealing_steps(monkeypatch):
    monkeypatch.setattr(ais, "MAX_STEPS", 200)


@pytest.fixture
def run_spec(pgm):
    return lambda *args, **kwargs: pgm(
        "run", "spec.yaml", "--no-plots", "--json", "--out=out", *args, **kwargs
    )


def compute_log_joint(gain):
    return 0.4 * PAIR_SUMS - ((NOISY_IMAGE - gain * SPINS) ** 2 + math.log(math.tau)).sum(axis=(1, 2)) / 2


def compute_moments(probabilities, values):
    mean = probabilities @ values
    return mean, math.sqrt(probabilities @ (values - mean) ** 2)


def read_spin_up_probabilities():
    summary = read_keyed_rows("out/summary.csv")
    return (
        np.array([[float(summary[f"spin[{r},{c}]"]["mean"]) for c in (1, 2, 3, 4)] for r in (1, 2, 3)]) / 2
        + 0.5
    )


LOG_Z = np.logaddexp.reduce(compute_log_joint(0.8))
PROBABILITIES = np.exp(compute_log_joint(0.8) - LOG_Z)
P_UP = np.tensordot(PROBABILITIES, SPINS > 0, 1)


def test_small_field_is_solved_exactly(write_spec, run_spec, pgm):
    write_spec(DENOISE_SPEC.replace("GAIN", "0.8"), pixels=PIXELS_CSV)
    output = run_spec()
    assert (output["status"], output["log_z"]) == ("exact", pytest.approx(LOG_Z))
    np.testing.assert_allclose(read_spin_up_probabilities(), P_UP, rtol=1e-5)
    assert_moments("out", total=compute_moments(PROBABILITIES, SPINS.sum(axis=(1, 2))))
    assert "exact solution" in pgm("explain", "spec.yaml")


def test_gibbs_matches_enumeration_for_any_job_count(write_spec, run_spec, pgm, monkeypatch):
    monkeypatch.setattr(discrete, "MAX_EXACT_WORK", 0)
    monkeypatch.setattr(assembly, "LARGE_NODE_SIZE", 5)
    write_spec(DENOISE_SPEC.replace("GAIN", "0.8") + "    report: {parameters: [total]}", pixels=PIXELS_CSV)
    run_spec("--jobs=1")
    single_job_csv, output = Path("out/chains.csv").read_text(), run_spec("--jobs=2")
    assert Path("out/chains.csv").read_text() == single_job_csv
    assert (output["status"], output["method"]) == ("converged", "gibbs")
    assert abs(output["log_z"] - LOG_Z) < 4.5 * output["log_z_error"]
    assert (abs(read_spin_up_probabilities() - P_UP) < 4.5 * np.sqrt(P_UP * (1 - P_UP) / 1000)).all()
    assert_moments("out", total=compute_moments(PROBABILITIES, SPINS.sum(axis=(1, 2))))
    assert "Gibbs sweeps" in pgm("explain", "spec.yaml")


@pytest.mark.parametrize("max_work", [0, math.inf], ids=["cut", "elimination"])
def test_map_state_axes_follow_plate_order(build_model, monkeypatch, max_work):
    monkeypatch.setattr(discrete, "MAX_EXACT_WORK", max_work)
    plan = build_inference_plan(build_model(DENOISE_SPEC.replace("GAIN", "0.8"), pixels=PIXELS_CSV), 1)
    mode = infer_posterior(plan, 1, lambda *_: None).posterior.modes["spin"]
    assert (2 * mode - 1).tolist() == SPINS[PROBABILITIES.argmax()].tolist()


def test_gibbs_with_continuous_parameter_matches_grid_integration(write_spec, run_spec):
    write_spec(DENOISE_SPEC.replace("GAIN", "uniform(0, 2)"), pixels=PIXELS_CSV)
    output, gains = run_spec(), np.linspace(0.005, 1.995, 200)
    assert (output["status"], output["method"], "log_z" in output) == ("converged", "gibbs", False)
    weights = np.exp([compute_log_joint(gain) for gain in gains])
    weights /= weights.sum()
    total_moments = compute_moments(weights.sum(axis=0), SPINS.sum(axis=(1, 2)))
    assert_moments("out", gain=compute_moments(weights.sum(axis=1), gains), total=total_moments)


@pytest.mark.parametrize("method", ["exact", "gibbs"])
def test_observed_elements_contribute_once_to_log_z(write_spec, run_spec, method):
    spec = """
        data: {sites: sites.csv}
        nodes:
          s: {states: [0, 1], observed: v}
        factors:
          alike: {plate: sites, log: 's * shift(s, sites, fill=0)'}
    """
    write_spec(spec, sites="id,v\n1,1\n2,\n3,0\n4,\n")
    output = run_spec("--method", method)
    expected = math.log(2 * (1 + math.e))
    assert abs(output["log_z"] - expected) < 4.5 * output.get("log_z_error", 0) + 1e-9
    probability = math.e / (1 + math.e)
    assert_moments("out", **{"s[2]": (probability, math.sqrt(probability * (1 - probability)))})


def test_irreducible_chain_with_hard_constraints_converges(write_spec, run_spec):
    write_spec(RING_SPEC.replace("RULE", "where(s * roll(s, site) > 0, -inf, 0)"))
    output = run_spec("--method=gibbs")
    assert abs(output["log_z"] - math.log(322)) < 4.5 * output["log_z_error"]  # 322 is the 12th Lucas number


@pytest.mark.parametrize("bias", [0, 3])
def test_reducible_chain_with_hard_constraints_fails(write_spec, run_spec, bias):
    write_spec(RING_SPEC.replace("RULE", f"where(s == roll(s, site), 0, -inf) + {bias} * s"))
    assert "zero-probability configurations" in run_spec("--method=gibbs", status=3)["reasons"][0]


def test_deterministic_and_near_deterministic_elements_converge(write_spec, run_spec):
    write_spec(RING_SPEC.replace("RULE", "where(s * roll(s, site) < (index(site) == 3), -inf, 40 * s)"))
    assert run_spec("--method=gibbs")["status"] == "converged"
    assert float(read_keyed_rows("out/summary.csv")["s[7]"]["mean"]) == 1


@pytest.mark.parametrize("method", ["exact", "gibbs"])
def test_field_with_no_feasible_state_fails(write_spec, run_spec, method):
    write_spec(RING_SPEC.replace("12", "5").replace("RULE", "where(s == roll(s, site), -inf, 0)"))
    assert "density is zero at every point" in run_spec("--method", method, status=3)["reasons"][0]


@pytest.mark.parametrize(
    ("spec", "method", "message"),
    [
        ("nodes: {x: 'normal(0, 1)'}", "exact", "finite set of states, unlike `x`"),
        ("nodes: {x: 'normal(0, 1)'}", "gibbs", "has none"),
        (
            RING_SPEC.replace("12", "900").replace("RULE", "s * (roll(s, site) + roll(s, site, 30))"),
            "exact",
            "2^",
        ),
    ],
)
def test_inapplicable_method_is_rejected(write_spec, pgm, spec, method, message):
    write_spec(spec)
    assert message in pgm("run", "spec.yaml", "--method", method, status=2)
