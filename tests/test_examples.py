"""Runs the examples in specs/, the README and the manual through the CLI."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
# The steps on these pages depend on each other, so test_manual.py and test_contributing.py run them in order.
SEQUENTIAL_PAGES = {ROOT / "docs/tutorial.md", ROOT / "docs/contributing.md"}
PAGES = [ROOT / "README.md", *sorted(set(ROOT.glob("docs/*.md")) - SEQUENTIAL_PAGES)]


def collect_code_blocks(language):
    return [
        pytest.param(text, id=f"{page.name}-{index}")
        for page in PAGES
        for index, text in enumerate(re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S))
    ]


@pytest.fixture
def example_directory(tmp_path, monkeypatch):
    for directory in ("specs", "data"):
        shutil.copytree(ROOT / directory, tmp_path / directory)
    monkeypatch.chdir(tmp_path)


def test_generator_script_reproduces_data_files(tmp_path):
    runpy.run_path(str(ROOT / "data/generate.py"))["write_data_sets"](tmp_path)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {
        path.name: path.read_bytes()
        for path in (ROOT / "data").iterdir()
        if path.is_file() and path.suffix != ".py"
    }


@pytest.mark.parametrize("name", sorted(path.name for path in ROOT.glob("specs/*.yaml")))
def test_example_spec_converges(example_directory, pgm, name):
    assert pgm("run", f"specs/{name}", "--no-plots", "--json")["status"] in ("converged", "exact")


@pytest.mark.parametrize("name", sorted(path.name for path in ROOT.glob("specs/fits/*.yaml")))
def test_example_fit_converges(example_directory, pgm, name):
    options = ["--marginalise", "beta"] if name == "learned-penalty.yaml" else []
    assert pgm("fit", f"specs/fits/{name}", *options, "--json")["reasons"] == []


@pytest.mark.parametrize(
    "text", [block for block in collect_code_blocks("yaml") if "\nnodes:" in "\n" + block.values[0]]
)
def test_documented_spec_passes_check(example_directory, pgm, text):
    Path("specs/shown.yaml").write_text(text)
    assert pgm("check", "specs/shown.yaml", "--json") == {"errors": []}


@pytest.mark.parametrize(
    "text", [block for block in collect_code_blocks("sh") if block.values[0].startswith("pgm ")]
)
def test_documented_commands_succeed(example_directory, pgm, text):
    for line in text.splitlines():
        assert pgm(*shlex.split(line, comments=True)[1:])
