"""Checks that an interrupted and resumed run reproduces an uninterrupted run."""

import csv
import json
import math
import pickle
import shutil
from pathlib import Path

import h5py
import pytest

from pgmcli.errors import InputError
from pgmcli.infer.mcmc import driver
from pgmcli.results.resume import CHECKPOINT_DIRECTORY, RunDirectory
from pgmcli.runtime import checkpoints
from pgmcli.runtime.deadline import Deadline

SPEC_DIRECTORY = Path(__file__).parents[2] / "specs"
LINE_SPEC = """
    data: {points: points.csv}
    nodes:
      slope: normal(0, 10)
      y: {dist: 'student_t(4, slope * x, 1)', observed: y}
"""
REORDERED_SPEC = LINE_SPEC.replace("      slope: normal(0, 10)\n", "") + "      slope: normal(0, 10)\n"
POINTS = "x,y\n1,2.1\n2,3.9\n3,6.2\n"
BERNOULLI_SPEC = """
    plates: {p: 6}
    nodes:
      tilt: normal(0, 1)
      s: {plate: p, dist: 'bernoulli(logit=tilt)'}
      y: {plate: p, dist: 'normal(s + roll(s, p), 1)', observed: [0, 1, 2, 1, 0, 2]}
"""


@pytest.fixture
def frequent_checkpoints(monkeypatch):
    """Shorten the sampling time slices, and save a checkpoint after each one."""
    for name in ("SAVE_INTERVAL_SECONDS", "MIN_SAVED_SECONDS"):
        monkeypatch.setattr(checkpoints, name, 0)
    for name in ("PERIODIC_BYTE_RATE", "FINAL_BYTE_RATE"):
        monkeypatch.setattr(checkpoints, name, math.inf)
    monkeypatch.setattr(driver, "CHUNK_NANOSECONDS", 3e6)


def run_spec(pgm, spec, output_directory, *options, status=0):
    return pgm("run", spec, "--out", output_directory, "--no-plots", "--json", *options, status=status)


def read_csv_files(output_directory):
    return {file.name: file.read_bytes() for file in Path(output_directory).glob("*.csv")}


def read_sample_stats(output_directory):
    with h5py.File(Path(output_directory, "posterior.nc")) as file:
        return {name: dataset[()].tobytes() for name, dataset in file["sample_stats"].items()}


def interrupt_after_saves(monkeypatch, save_count):
    original_put, saved_keys = RunDirectory.put, []

    def put_and_interrupt(self, key, content):
        original_put(self, key, content)
        saved_keys.append(key)
        if len(saved_keys) == save_count:
            raise KeyboardInterrupt

    monkeypatch.setattr(RunDirectory, "put", put_and_interrupt)
    return saved_keys


@pytest.mark.parametrize(
    ("spec", "options"),
    [
        (SPEC_DIRECTORY / "outliers.yaml", ["--ess", "3000"]),
        (SPEC_DIRECTORY / "outliers.yaml", ["--method", "nuts"]),
        (SPEC_DIRECTORY / "linmix.yaml", []),
        (SPEC_DIRECTORY / "ising.yaml", ["--set", "temperature=3.3", "--ess", "300"]),
        ("spec.yaml", ["--method", "gibbs", "--ess", "300"]),
    ],
    ids=["emcee", "nuts", "recovered", "sweeps", "sweeps and leaps"],
)
def test_resume_from_any_checkpoint_matches_uninterrupted_run(
    pgm, write_spec, frequent_checkpoints, monkeypatch, spec, options
):
    write_spec(BERNOULLI_SPEC)
    with monkeypatch.context() as patch:
        saved_keys = interrupt_after_saves(patch, 0)
        run_spec(pgm, spec, "whole", *options)
    for save_count in sorted({1, len(saved_keys) // 2, len(saved_keys) - 2, len(saved_keys)} - {0}):
        with monkeypatch.context() as patch:
            interrupt_after_saves(patch, save_count)
            run_spec(pgm, spec, f"cut{save_count}", *options, status=130)
        with monkeypatch.context() as patch:
            resumed_keys = interrupt_after_saves(patch, 0)
            notes = run_spec(pgm, spec, f"cut{save_count}", *options, "--resume")["notes"]
        assert "from a checkpoint" in notes[0]
        assert len(resumed_keys) <= len(saved_keys) - save_count + 1
        assert read_csv_files(f"cut{save_count}") == read_csv_files("whole")
        assert read_sample_stats(f"cut{save_count}") == read_sample_stats("whole")


def read_first_draws(output_directory):
    return Path(output_directory, "chains.csv").read_text().splitlines()[1:20]


@pytest.mark.parametrize("method", ["emcee", "nuts"])
def test_higher_ess_extends_chains_with_or_without_checkpoints(pgm, write_spec, frequent_checkpoints, method):
    spec = write_spec(LINE_SPEC, points=POINTS)
    short_run = run_spec(pgm, spec, "out", "--method", method)
    initial_draws = read_first_draws("out")
    shutil.copytree("out", "bare", ignore=shutil.ignore_patterns(CHECKPOINT_DIRECTORY))
    for output_directory in ("out", "bare"):
        long_run = run_spec(pgm, spec, output_directory, "--method", method, "--ess", "9000", "--resume")
        assert long_run["ess"] == [1000, 9000]
        assert long_run["draws"] > 2 * short_run["draws"]
        assert read_first_draws(output_directory) == initial_draws
    assert read_csv_files("out") == read_csv_files("bare")
    run_spec(pgm, spec, "out", "--method", method, "--ess", "500", "--resume")
    assert read_csv_files("out") == read_csv_files("bare")


def test_failed_resume_preserves_existing_chains(pgm, write_spec):
    spec = write_spec(LINE_SPEC, points=POINTS)
    run_spec(pgm, spec, "out")
    expected = read_csv_files("out")
    result = run_spec(pgm, spec, "out", "--resume", "--ess", "5000", "--max-time", "0.001", status=3)
    assert result["failures"][-1]["code"] == "previous_chains_retained"
    assert read_csv_files("out") == expected
    assert not Path("out/done").exists()


def test_resume_rejects_changed_function_output(pgm, write_spec):
    spec = write_spec(
        LINE_SPEC.replace("slope * x", "f(slope * x)") + "    functions: {f: 'own.py:f'}\n", points=POINTS
    )
    Path("own.py").write_text("import numpy as np\ndef f(x):\n    return np.loadtxt('gain.txt') * x\n")
    options = "--allow-python", "--resume", "--max-time", "0.001"
    for gain, status in (("1", 3), ("1.0", 3), ("2", 2)):
        Path("gain.txt").write_text(gain)
        run_spec(pgm, spec, "out", *options, status=status)


def test_unmet_target_ess_persists_unless_lowered(pgm, write_spec):
    spec = write_spec(LINE_SPEC, points=POINTS)
    run_spec(pgm, spec, "out", "--ess", "1e9", "--max-time", "0.2", status=3)
    assert run_spec(pgm, spec, "out", "--max-time", "0.2", "--resume", status=3)["ess"] == [1e9]
    assert run_spec(pgm, spec, "out", "--ess", "800", "--resume")["ess"] == [800]


@pytest.mark.parametrize(
    ("spec", "points", "options", "message"),
    [
        (LINE_SPEC.replace("0, 10", "0, 11"), POINTS, [], "the spec has changed, in `nodes`"),
        (LINE_SPEC, POINTS.replace("6.2", "6.3"), [], "the data of `points` have changed"),
        (REORDERED_SPEC, POINTS, [], "in `nodes`"),
        (LINE_SPEC, POINTS, ["--seed", "1"], "in `seed`"),
        (LINE_SPEC, POINTS, ["--set", "slope=normal(0,1)"], "in `nodes`"),
    ],
)
@pytest.mark.parametrize("is_finished", [True, False])
def test_resume_rejects_changed_input_without_modifying_files(
    pgm, write_spec, frequent_checkpoints, monkeypatch, spec, points, options, message, is_finished
):
    with monkeypatch.context() as patch:
        interrupt_after_saves(patch, 0 if is_finished else 1)
        run_spec(pgm, write_spec(LINE_SPEC, points=POINTS), "out", status=0 if is_finished else 130)
    expected = {file: file.read_bytes() for file in Path("out").rglob("*") if file.is_file()}
    (error,) = run_spec(pgm, write_spec(spec, points=points), "out", "--resume", *options, status=2)["errors"]
    assert message in error["message"]
    assert {file: file.read_bytes() for file in Path("out").rglob("*") if file.is_file()} == expected


def test_resume_ignores_comments_and_file_renames(pgm, write_spec):
    run_spec(pgm, write_spec(LINE_SPEC, points=POINTS), "out")
    expected = read_csv_files("out")
    spec = write_spec(LINE_SPEC + "    # a remark\n    sampler: {seed: 0, max_time: 50}\n", moved=POINTS)
    run_spec(pgm, spec, "out", "--resume", "--data", "points=moved.csv")
    assert read_csv_files("out") == expected


def test_resume_without_state_matches_short_run_and_saves_no_checkpoint(pgm, write_spec, monkeypatch):
    monkeypatch.setattr(checkpoints, "MIN_SAVED_SECONDS", float("inf"))
    spec = write_spec(LINE_SPEC, points=POINTS)
    run_spec(pgm, spec, "plain")
    files = run_spec(pgm, spec, "resumed", "--resume")["files"]
    assert read_csv_files("resumed") == read_csv_files("plain")
    assert sorted(file.name for file in Path("resumed").iterdir()) == files


def test_resume_prefers_interrupted_run_over_older_results(
    pgm, write_spec, frequent_checkpoints, monkeypatch
):
    spec = write_spec(LINE_SPEC, points=POINTS)
    run_spec(pgm, spec, "out")
    with monkeypatch.context() as patch:
        interrupt_after_saves(patch, 1)
        run_spec(pgm, spec, "out", "--seed", "1", status=130)
    assert json.loads(Path("out/run.json").read_text())["seed"] == 0
    assert run_spec(pgm, spec, "out", "--seed", "1", "--resume")["seed"] == 1


def test_quadrature_refinement_invalidates_checkpoints(pgm, write_spec, frequent_checkpoints):
    spec = write_spec("""
        nodes:
          k: {dist: bernoulli(0.5), marginalise: false}
          area: integrate(exp(-((t - 0.37) / 0.012)^2) / 0.0213, t, 0, 1 + 0 * k)
          y: {dist: 'normal(k + area, 0.5)', observed: 1.5}
    """)
    assert not any("checkpoint" in note for note in run_spec(pgm, spec, "out", "--method", "gibbs")["notes"])
    area_row = next(
        row
        for row in csv.DictReader(Path("out/summary.csv").read_text().splitlines())
        if row["name"] == "area"
    )
    assert float(area_row["mean"]) == pytest.approx(0.012 * math.pi**0.5 / 0.0213)


def test_corrupt_checkpoints_are_ignored(pgm, write_spec, frequent_checkpoints):
    spec = write_spec(LINE_SPEC, points=POINTS)
    run_spec(pgm, spec, "out")
    expected = read_csv_files("out")
    for file in Path("out", CHECKPOINT_DIRECTORY).iterdir():
        file.write_bytes(file.read_bytes()[:-9])
    assert run_spec(pgm, spec, "out", "--resume")["notes"] == []
    assert read_csv_files("out") == expected


@pytest.mark.parametrize("payload", [print, Path("x"), InputError, Deadline])
def test_checkpoint_unpickler_rejects_non_data_objects(payload):
    class StubStore:
        def get(self, key):
            return pickle.dumps((payload, None))

    with pytest.raises(pickle.UnpicklingError):
        checkpoints.Stage(StubStore(), Deadline(1), None, [])
