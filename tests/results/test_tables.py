import csv
import hashlib
import json
from dataclasses import replace

import arviz as az
import numpy as np
import pytest

from pgmcli.infer.posterior import Outliers, Posterior
from pgmcli.infer.summary import summarise_node
from pgmcli.labels import IntegerLabels
from pgmcli.results.csv_writer import write_csv
from pgmcli.results.identity import RunIdentity
from pgmcli.results.record import RunRecord, TableRecord
from pgmcli.results.run_json import build_run_json
from pgmcli.results.tables import FILE_NAMES, write_tables
from pgmcli.target.draws import NodeDraws

RNG = np.random.default_rng(0)
SLOPE = NodeDraws("slope", (), (), RNG.normal(size=(4, 60, 1)))
W = NodeDraws("w", ("k", "band"), (IntegerLabels(range(1, 3)), ["g", "r"]), RNG.normal(size=(4, 60, 4)))
GRADE = NodeDraws(
    "grade", (), (), np.tile([0.0, 1, 1], (4, 20))[..., None], is_discrete=True, states=["A", "B"]
)


def make_run(primary_variables, other_variables=(), outliers=None):
    posterior = Posterior(
        "converged",
        (),
        ("a note",),
        "emcee",
        ("bad",),
        np.int64(5),
        primary_variables,
        other_variables,
        2,
        outliers,
    )
    tables = (TableRecord("points", ["a"], {}, "abc"),)
    return RunRecord(
        "Line",
        RunIdentity("title: σ\r\n", {table.name: table.sha256 for table in tables}, {}, (1000,)),
        7,
        posterior,
        tables,
        (),
        {"load": np.float32(0.5)},
    )


def write_run_tables(directory, *variables, **fields):
    run = make_run(*variables, **fields)
    write_tables(
        run,
        [summarise_node(variable) for variable in (*run.posterior.primary, *run.posterior.secondary)],
        directory,
    )


def read_csv_rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def test_only_applicable_files_are_written(tmp_path):
    write_run_tables(
        tmp_path, [SLOPE], [replace(GRADE, states=None), replace(GRADE, name="derived", is_latent=False)]
    )
    assert {file.name for file in tmp_path.iterdir()} == {*FILE_NAMES} - {"marginals.csv", "outliers.csv"}
    assert (tmp_path / "spec.yaml").read_bytes() == "title: σ\r\n".encode()


def test_chains_csv_stores_all_primary_draws_losslessly(tmp_path):
    write_run_tables(tmp_path, [SLOPE, W])
    header, *rows = read_csv_rows(tmp_path / "chains.csv")
    assert header == ["chain", "draw", "slope", "w[1,g]", "w[1,r]", "w[2,g]", "w[2,r]"]
    assert rows[61][:2] == ["1", "1"]
    actual = np.array(rows, float)[:, 2:].reshape(4, 60, 5)
    np.testing.assert_array_equal(actual, np.concatenate([SLOPE.draws, W.draws], axis=2))


def test_summary_csv_matches_arviz_summary(tmp_path):
    angle = NodeDraws("angle", (), (), (SLOPE.draws / 9) % (2 * np.pi) - np.pi, is_circular=True)
    write_run_tables(tmp_path, [SLOPE, W, angle, replace(GRADE, states=["10", "5"])])
    header, *rows = read_csv_rows(tmp_path / "summary.csv")
    assert ",".join(header) == "name,mean,sd,q025,q05,q16,q50,q84,q95,q975,mcse_mean,ess_bulk,ess_tail,r_hat"
    expected = az.summary(az.from_netcdf(tmp_path / "posterior.nc"), ci_prob=0.9, round_to="none")
    assert [row[0] for row in rows] == [name.replace(", ", ",") for name in expected.index]
    for name in ("mean", "sd", "mcse_mean", "ess_bulk", "ess_tail", "r_hat"):
        np.testing.assert_allclose(
            [float(row[header.index(name)]) for row in rows], expected[name], rtol=1e-4
        )


def test_labelled_states_have_marginals_and_empty_summary_row(tmp_path):
    exact_variable = replace(GRADE, name="exact", probabilities=np.array([[0.25, 0.75]]))
    write_run_tables(tmp_path, [GRADE], [exact_variable])
    assert read_csv_rows(tmp_path / "marginals.csv") == [
        ["name", "state", "probability"],
        ["grade", "A", repr(1 / 3)],
        ["grade", "B", repr(2 / 3)],
        ["exact", "A", "0.25"],
        ["exact", "B", "0.75"],
    ]
    assert read_csv_rows(tmp_path / "summary.csv")[1] == ["grade", *[""] * 13]


def test_primary_element_is_not_duplicated_in_summary(tmp_path):
    write_run_tables(tmp_path, [replace(W, flat_indices=np.array([2]), draws=W.draws[..., [2]])], [W])
    assert [row[0] for row in read_csv_rows(tmp_path / "summary.csv")[1:]] == [
        "w[2,g]",
        "w[1,g]",
        "w[1,r]",
        "w[2,r]",
    ]


def test_outliers_csv_includes_data_columns(tmp_path):
    columns = {"score": np.array([-1.5, np.nan]), "site": ["north", "=1+1"]}
    write_run_tables(
        tmp_path,
        [SLOPE],
        outliers=Outliers(IntegerLabels(np.array([3, 9])), np.array([0.5, 0.9]), 0.5, columns),
    )
    assert (tmp_path / "outliers.csv").read_text().splitlines() == [
        "label,score,outlier,score.1,site",
        "3,0.5,0,-1.5,north",
        "9,0.9,1,,'=1+1",
    ]


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-2+3", "@SUM(1)", "\t=1", "\r=1", '=F("a",1)'])
def test_spreadsheet_formulas_are_escaped(tmp_path, text):
    write_csv(tmp_path / "t.csv", [text, "x"], [[[text], ["x"]]])
    assert read_csv_rows(tmp_path / "t.csv") == [[f"'{text}", "x"]] * 2


@pytest.mark.parametrize(
    "text", ["-2", "+1e-3", "-", "007", "NA", "", "a=b", "Tromsø", 'a,"b"', "a\nb", " a"]
)
def test_non_formula_text_is_not_escaped(tmp_path, text):
    write_csv(tmp_path / "t.csv", [text, "x"], [[[text], ["x"]]])
    assert read_csv_rows(tmp_path / "t.csv") == [[text, "x"]] * 2


def test_floats_round_trip_through_csv(tmp_path):
    numbers = np.random.default_rng(0).integers(-(2**63), 2**63 - 1, 20_000).view(float)
    numbers = np.append(numbers[np.isfinite(numbers)], [np.inf, -np.inf, 5e-324, 0])
    write_csv(tmp_path / "t.csv", ["x"], [[numbers[:0]], [numbers]])
    np.testing.assert_array_equal(np.array(read_csv_rows(tmp_path / "t.csv")[1:], float).ravel(), numbers)


def test_run_metadata_is_strict_json():
    actual = json.loads(json.dumps(build_run_json(make_run((SLOPE, GRADE))), allow_nan=False))
    assert actual.pop("versions")["numpy"] == np.__version__
    assert actual == {
        "ess": [1000],
        "format": 1,
        "label_rules": 2,
        "title": "Line",
        "status": "converged",
        "reasons": [],
        "failures": [],
        "notes": ["a note"],
        "method": "emcee",
        "seed": 7,
        "marginalised": ["bad"],
        "dimensions": 5,
        "chains": 4,
        "draws": 60,
        "walkers": 2,
        "headline": ["slope", "grade"],
        "seconds": {"load": 0.5},
        "hashes": {
            "spec": hashlib.sha256("title: σ\r\n".encode()).hexdigest(),
            "data": {"points": "abc"},
            "functions": {},
        },
    }
