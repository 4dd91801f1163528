import math
import subprocess
import sys
from pathlib import Path

import pytest

RAIN_BIF = """
    network wet {}
    variable rain { type discrete [2] { no, yes }; }
    variable grass { type discrete [3] { dry, damp, flooded }; }
    probability (rain) { table 0.8, 0.2; }
    probability (grass | rain) { (no) 0.9, 0.1, 0; (yes) 0.2, 0.8, 0; }
"""
ISING_TEMPLATE = """
    plates: {{row: {0}, col: {0}}}
    nodes:
      J: 0.4
      spin: {{plate: [row, col], states: [-1, 1]}}
    factors:
      bonds:
        plate: [row, col]
        log: J * spin * (shift(spin, row, fill=0) + shift(spin, col, fill=0))
"""


@pytest.fixture
def bif_path(tmp_path):
    (tmp_path / "wet.bif").write_text(RAIN_BIF)
    return tmp_path / "wet.bif"


def test_bif_query_matches_bayes_rule(pgm, bif_path):
    result = pgm("query", bif_path, "--given", "grass=damp", "--json")
    assert result["marginals"] == {"rain": pytest.approx({"no": 1 / 3, "yes": 2 / 3})}
    assert result["log_z"] == result["log_evidence"] == pytest.approx(math.log(0.24))
    assert pgm("query", bif_path, "--given", "grass=damp", "--map", "--json") == {"map": {"rain": "yes"}}
    output = pgm("query", bif_path, "rain", "--given", "grass=damp", "--map")
    assert "yes    0.666667" in output and "rain  yes" in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["rian"], "did you mean `rain`?"),
        (["rain[1]"], "has no plates"),
        (["--given", "rain=maybe"], "the states are `no`, `yes`"),
        (["--given", "grass=flooded"], "evidence is impossible"),
        (["--given", "grass=flooded", "--map"], "evidence is impossible"),
        (["--set", "rain=1"], "--given"),
    ],
)
def test_invalid_query_is_rejected(pgm, bif_path, arguments, message):
    assert message in pgm("query", bif_path, *arguments, status=2)


def test_markov_network_evidence_is_normalised(pgm, write_spec):
    Path("pair.uai").write_text("MARKOV 2 2 2 1 2 0 1 4 1 2 3 4")
    Path("pair.evid").write_text("1 0 1")
    result = pgm("query", "pair.uai", "--evidence", "pair.evid", "--json")
    assert (result["log_z"], result["log_evidence"]) == pytest.approx((math.log(7), math.log(0.7)))
    assert "already given" in pgm("query", "pair.uai", "--evidence", "pair.evid", "--given", "0=0", status=2)


def test_indexed_query_matches_closed_form_and_validates_indices(pgm, write_spec):
    spec, tanh_j = write_spec(ISING_TEMPLATE.format(2)), math.tanh(0.4)
    result = pgm("query", spec, "spin[1, 2]", "--given", "spin[1,1]=1", "--json")
    assert result["marginals"]["spin[1,2]"]["1"] == pytest.approx(
        (1 + (tanh_j + tanh_j**3) / (1 + tanh_j**4)) / 2
    )
    assert result["log_evidence"] == pytest.approx(math.log(0.5))
    assert "such as `spin[1,1]`" in pgm("query", spec, "--given", "spin=1", status=2)
    assert "no label `3`" in pgm("query", spec, "spin[1,3]", status=2)


def test_oversized_network_rejects_marginals_but_solves_map(pgm, write_spec):
    spec = write_spec(ISING_TEMPLATE.format(70)).name
    output = pgm("query", spec, "--set", "J=0.3", status=2)
    assert "2^71" in output and "2^28" in output and "pgm run spec.yaml --set J=0.3" in output
    mode = pgm("query", spec, "--given", "spin[9,9]=1", "--map", "--json")["map"]
    assert list(mode.values()) == ["1"] * (70 * 70 - 1)


def test_network_file_query_skips_compiler_and_scipy_imports(bif_path):
    program = "from pgmcli.cli import main; main()"
    command = [sys.executable, "-X", "importtime", "-c", program, "query", bif_path]
    import_log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert not [name for name in ("pgmcli.spec", "pgmcli.model", "scipy") if name in import_log]


INTEGRAL_SPEC = """
    nodes:
      k: bernoulli(0.5)
      y: {dist: "normal(integrate(F, u, 0, 100), 0.1)", observed: -0.5}
"""


def test_quadrature_is_refined_for_every_state(write_spec, pgm):
    output = pgm("query", write_spec(INTEGRAL_SPEC.replace("F", "cos((k + 1) * u)")))
    likelihood_0, likelihood_1 = (math.exp(-0.5 * ((math.sin(100 * k) / k + 0.5) / 0.1) ** 2) for k in (1, 2))
    assert f"{likelihood_1 / (likelihood_0 + likelihood_1):.6f}" in output


def test_unconverged_quadrature_is_rejected(write_spec, pgm):
    output = pgm("query", write_spec(INTEGRAL_SPEC.replace("F", "sqrt(abs(u - 7 * k))")), status=2)
    assert "changes when the quadrature points are doubled" in output
