import json
import shutil
from pathlib import Path

import pytest

from pgmcli.results.directory import ResultsDirectory
from pgmcli.results.invocation import resolve_output_directory
from pgmcli.spec.records import Overrides

SPEC = """
data: {d: obs.csv}
nodes:
  mu: normal(0, 10)
  y: {dist: "normal(mu, 1)", observed: y}
"""
DEFAULT_DIRECTORY = Path("results/spec")


@pytest.fixture(autouse=True)
def write_project_files(write_spec):
    spec = write_spec(SPEC, obs="y\n1\n2\n")
    for year in ("2023", "2024"):
        Path(year).mkdir()
        Path(year, "obs.csv").write_text(f"y\n{year[-1]}\n1\n")
        shutil.copy(spec, year)


def write_results(spec="spec.yaml", files=(), out=None, **overrides):
    directory, invocation = resolve_output_directory(
        out, DEFAULT_DIRECTORY, "run", Path(spec), Overrides(**overrides), files=list(map(Path, files))
    )
    with ResultsDirectory(directory, [], invocation=invocation) as output:
        output.commit({}, is_done=True)
    return directory.name


@pytest.mark.parametrize(
    ("arguments", "directory"),
    [
        ("run spec.yaml --no-plots --data d={}/obs.csv", "results/spec-obs"),
        ("run spec.yaml --no-plots --data-dir {}", "results/spec"),
        ("run {}/spec.yaml --no-plots", "results/spec"),
        ("simulate spec.yaml --no-plots --set mu={}", "results/spec-simulated"),
        ("simulate spec.yaml --no-plots --seed {}", "results/spec-simulated"),
        ("calibrate {}/spec.yaml --no-plots --replicates 20 --jobs 1", "results/spec-calibration"),
        ("batch spec.yaml {}/obs.csv --no-plots --jobs 1", "results/spec-batch"),
        ("predict fit --data d={}/obs.csv", "fit/predict-obs"),
    ],
)
def test_different_invocation_preserves_existing_results(pgm, caplog, arguments, directory):
    if arguments.startswith("predict"):
        pgm("run", "spec.yaml", "--no-plots", "--out", "fit")
    pgm(*arguments.format(2023).split())
    original_record = Path(directory, "run.json").read_text()
    pgm(*arguments.format(2024).split())
    assert Path(directory, "run.json").read_text() == original_record
    assert "2024" in json.dumps(json.loads(Path(f"{directory}-2/run.json").read_text())["invocation"])
    assert f"writing to {directory}-2" in caplog.text


def test_rerun_after_edit_replaces_results(pgm):
    first_run = pgm("run", "spec.yaml", "--no-plots", "--json")
    Path("obs.csv").write_text("y\n7\n")
    Path("spec.yaml").write_text(SPEC.replace("10", "20"))
    second_run = pgm("run", Path("spec.yaml").absolute(), "--no-plots", "--ess", 500, "--json")
    assert list(Path("results").iterdir()) == [DEFAULT_DIRECTORY]
    assert (
        json.loads((DEFAULT_DIRECTORY / "run.json").read_text())["hashes"]
        == second_run["hashes"]
        != first_run["hashes"]
    )


def test_repeated_invocation_reuses_directory():
    names = [write_results(nodes={"mu": value}) for value in "12321"]
    assert names == ["spec", "spec-2", "spec-3", "spec-2", "spec"]
    shutil.rmtree(DEFAULT_DIRECTORY)
    assert write_results(nodes={"mu": "3"}) == "spec-3"


def test_explicit_out_replaces_results_and_records_invocation():
    write_results()
    assert write_results("2023/spec.yaml", out=DEFAULT_DIRECTORY) == "spec"
    assert write_results() == "spec-2"


def test_batch_reuses_directory_after_adding_or_deleting_files():
    assert write_results(files=["obs.csv"]) == write_results(files=["obs.csv", "2023/obs.csv"]) == "spec"
    assert write_results(files=["2023/obs.csv"]) == "spec-2"
    Path("2023/obs.csv").unlink()
    assert write_results(files=["obs.csv"]) == "spec"


def test_interrupted_run_reserves_directory():
    directory, invocation = resolve_output_directory(
        None, DEFAULT_DIRECTORY, "run", Path("spec.yaml"), Overrides()
    )
    with pytest.raises(KeyboardInterrupt), ResultsDirectory(directory, [], invocation=invocation):
        (directory / "partial").mkdir()
        raise KeyboardInterrupt
    assert write_results("2023/spec.yaml") == "spec-2"
    assert write_results() == "spec"
    assert {path.name for path in DEFAULT_DIRECTORY.iterdir()} == {"done", "partial", "run.json"}


def remove_invocation(directory):
    path = Path(directory, "run.json")
    run_record = json.loads(path.read_text())
    del run_record["invocation"]
    path.write_text(json.dumps(run_record))


@pytest.mark.parametrize(
    ("arguments", "directory"),
    [
        ("run spec.yaml --no-plots --resume --data d={}/obs.csv", "results/spec-obs"),
        ("batch spec.yaml {}/obs.csv --no-plots --jobs 1", "results/spec-batch"),
        ("predict fit --data d={}/obs.csv", "fit/predict-obs"),
    ],
)
def test_results_without_invocation_are_matched_by_content(pgm, arguments, directory):
    if arguments.startswith("predict"):
        pgm("run", "spec.yaml", "--no-plots", "--out", "fit")
    pgm(*arguments.format(2023).split())
    remove_invocation(directory)
    for year, expected_directory in ((2024, f"{directory}-2"), (2023, directory)):
        pgm(*arguments.format(year).split())
        assert str(year) in json.dumps(
            json.loads(Path(expected_directory, "run.json").read_text())["invocation"]
        )


@pytest.mark.parametrize(("file", "text"), [("spec.yaml", SPEC.replace("10", "20")), ("obs.csv", "y\n7\n")])
def test_edit_replaces_results_without_invocation(pgm, file, text):
    pgm("run", "spec.yaml", "--no-plots")
    remove_invocation(DEFAULT_DIRECTORY)
    Path(file).write_text(text)
    pgm("run", "spec.yaml", "--no-plots")
    assert list(Path("results").iterdir()) == [DEFAULT_DIRECTORY]


def test_moved_spec_reuses_directory(pgm):
    pgm("run", "2023/spec.yaml", "--no-plots")
    Path("2023").rename("archive")
    pgm("run", "archive/spec.yaml", "--no-plots")
    assert list(Path("results").iterdir()) == [DEFAULT_DIRECTORY]


def test_moved_project_with_external_data_reuses_symlinked_directory(monkeypatch):
    root = Path.cwd()
    (root / "scratch").mkdir()
    for project_directory in (root / "first", root / "second/nested"):
        project_directory.mkdir(parents=True)
        (project_directory / "results").symlink_to(root / "scratch")
        monkeypatch.chdir(project_directory)
        assert write_results(data={"d": root / "obs.csv"}) == "spec"
