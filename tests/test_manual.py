"""Checks that the introductory documentation matches the behaviour of the code."""

import csv
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from pgmcli.failures import prediction
from pgmcli.failures.formatting import TEMPLATES

ROOT = Path(__file__).parent.parent


def read_page(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


def read_rows(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def test_reference_page_matches_generator_output():
    expected = runpy.run_path(str(ROOT / "tools/write_reference.py"))["render_reference"]()
    assert read_page("reference.md") == expected, "run tools/write_reference.py"


def test_tutorial_steps_produce_documented_results(pgm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for info_string, text in re.findall(r"^```([^\n]+)\n(.*?)^```", read_page("tutorial.md"), re.M | re.S):
        if info_string == "sh":
            for line in text.splitlines():
                pgm(*shlex.split(line, comments=True)[1:])
        elif info_string == "csv":
            assert Path("first/outliers.csv").read_text().startswith(text)
        else:
            Path(info_string.removeprefix("yaml file=")).write_text(text)
    assert Path("results/robust/fit.pdf").read_bytes().startswith(b"%PDF")
    slope_row = next(row for row in read_rows("results/robust/summary.csv") if row["name"] == "slope")
    assert (float(slope_row["mean"]), float(slope_row["sd"])) == pytest.approx((0.48, 0.02), abs=0.005)
    outlier_labels = [
        row["label"] for row in read_rows("results/robust/outliers.csv") if float(row["score"]) > 0.9
    ]
    assert outlier_labels == ["4", "12", "20", "27"]


def test_documented_arviz_snippet_runs(pgm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pgm("run", ROOT / "specs/outliers.yaml", "--no-plots")
    exec(re.search(r"```python\n(.*?)```", read_page("results.md"), re.S)[1], {})


def test_links_resolve_to_files_and_anchors():
    def read_anchors(path):
        headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.M)
        return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    broken_links = []
    for source in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", source.read_text(encoding="utf-8")):
            target = source.parent / file if file else source
            if not target.exists() or (anchor and anchor not in read_anchors(target)):
                broken_links.append(f"{source.name}: {file}#{anchor}")
    assert broken_links == []


def test_troubleshooting_lists_every_failure_code_and_quotes_its_message():
    table_rows = re.findall(r"^\| (.*?) \| (`.*?`) \|", read_page("troubleshooting.md"), re.M)
    quotes = {code: quote for quote, codes in table_rows for code in re.findall(r"`(\w+)`", codes)}
    assert quotes.keys() == TEMPLATES.keys()
    for code in quotes.keys() - prediction.TEMPLATES.keys():  # whose rows name a command instead
        assert all(fragment in TEMPLATES[code] for fragment in quotes[code].split(" ... ")), code


def test_documented_emcee_script_matches_spec_log_density(pgm, write_spec, monkeypatch):
    point = {"intercept": 31, "slope": 0.45, "fraction": 0.2, "width": 40}
    spec = re.search(r"```yaml\n(.*?)```", read_page("peers.md"), re.S)[1].replace(
        "../data", str(ROOT / "data")
    )
    spec = spec.replace(
        "normal(intercept + slope * x, where(bad, width, y_err))",
        "mixture([1 - fraction, fraction], [normal(line, y_err), normal(line, width)])",
    ).replace("bad: {plate: points, dist: bernoulli(fraction)}", "line: intercept + slope * x")
    mixture_spec = write_spec(spec.partition("report:")[0])
    expected = pgm("logp", mixture_spec, *(f"{name}={value}" for name, value in point.items()), "--json")[
        "logp"
    ]
    monkeypatch.chdir(ROOT)
    namespace = {}
    exec(re.search(r"```python\n(import emcee.*?)^starts", read_page("peers.md"), re.M | re.S)[1], namespace)
    assert namespace["log_density"](list(point.values())) == pytest.approx(expected)


def test_documented_workflow_and_makefile_succeed(tmp_path):
    blocks = re.findall(r"^```(\w+)\n(.*?)^```", read_page("automation.md"), re.M | re.S)
    expect_section, makefile, workflow, _ = (text for _, text in blocks)
    (tmp_path / "data").mkdir()
    for name in ("line", "outliers"):
        shutil.copy(ROOT / "data/outliers.csv", tmp_path / f"data/{name}.csv")
    spec = (ROOT / "specs/outliers.yaml").read_text().replace("../data", "data")
    (tmp_path / "model.yaml").write_text(spec + expect_section)
    (tmp_path / "Makefile").write_text(makefile)
    steps = [step["run"] for step in yaml.safe_load(workflow)["jobs"]["fit"]["steps"] if "run" in step]
    script = "\n".join([*steps[1:], "make --question"])
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "MAKEFLAGS": "",
    }
    result = subprocess.run(
        ["sh", "-ec", script], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert "\x1b" not in result.stdout + result.stderr
    assert len(list(tmp_path.glob("results/*/done"))) == 2
