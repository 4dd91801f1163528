import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from pgmcli.cli import pgm as command

SPEC_PATHS = sorted((Path(__file__).parents[2] / "specs").rglob("*.yaml"))


@pytest.fixture(autouse=True)
def change_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_files(directory):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir()}


def test_new_lists_all_examples_with_titles(pgm):
    titles = dict(line.split(maxsplit=1) for line in pgm("new").splitlines())
    assert list(titles) == sorted(path.stem for path in SPEC_PATHS)
    assert titles["lasso"] == "The lasso"


@pytest.mark.parametrize("name", [path.stem for path in SPEC_PATHS])
def test_copied_example_passes_check(pgm, name):
    pgm("new", name)
    spec = Path(name, f"{name}.yaml")
    assert pgm("check", spec, "--json") == {"errors": []}
    assert "specs/" not in spec.read_text()


def test_copied_example_references_local_schema(pgm):
    assert "pgm run 'a b/c/line.yaml'" in pgm("new", "line", "a b/c")
    files = read_files("a b/c")
    assert set(files) == {"line.yaml", "line.csv", "pgm.schema.json"}
    assert files["line.yaml"].startswith(b"# yaml-language-server: $schema=pgm.schema.json\n")
    assert json.loads(files["pgm.schema.json"]) == json.loads(pgm("schema"))


@pytest.mark.parametrize("file", ["line.yaml", "line.csv"])
def test_existing_file_is_not_overwritten(pgm, file):
    Path(file).write_text("mine")
    assert f"would overwrite `{file}`" in pgm("new", "line", ".", status=2)
    assert read_files(".") == {file: b"mine"}


def test_existing_schema_is_preserved(pgm):
    Path("pgm.schema.json").write_text("{}")
    pgm("new", "line", ".")
    assert read_files(".")["pgm.schema.json"] == b"{}"


def test_examples_in_one_directory_share_data_file(pgm):
    pgm("new", "outliers", ".")
    pgm("new", "student-t", ".")
    assert set(read_files(".")) == {"outliers.yaml", "student-t.yaml", "outliers.csv", "pgm.schema.json"}


def test_unknown_example_and_invalid_directory_are_rejected(pgm):
    assert "did you mean `outliers`?" in pgm("new", "outlier", status=2)
    Path("taken").touch()
    for directory in ("taken", "taken/below"):
        assert "cannot write the example `line`" in pgm("new", "line", directory, status=2)


@pytest.mark.parametrize(
    ("command_line", "expected"),
    [("pgm ne", "plain,new"), ("pgm new las", "plain,lasso"), ("pgm run a.yaml --no-p", "plain,--no-plots")],
)
def test_shell_completion_returns_expected_candidate(command_line, expected):
    completion_env = {
        "_PGM_COMPLETE": "bash_complete",
        "COMP_WORDS": command_line,
        "COMP_CWORD": str(command_line.count(" ")),
    }
    launcher = [sys.executable, "-c", "from pgmcli.cli import main; main()"]
    assert subprocess.check_output(launcher, env=os.environ | completion_env, text=True).split() == [expected]


@pytest.mark.parametrize("name", sorted(command.commands))
def test_help_examples_use_existing_options(pgm, name):
    examples = [line for line in pgm(name, "--help").splitlines() if line.strip().startswith(f"pgm {name}")]
    assert examples
    options = {option for parameter in command.commands[name].params for option in parameter.opts}
    for example in examples:
        assert {token for token in shlex.split(example) if token.startswith("--")} <= options
