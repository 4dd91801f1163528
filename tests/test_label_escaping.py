"""Checks that labels resembling formulas, markup, mathtext or paths are escaped in every output."""

import csv
import io
import json
import re
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import h5netcdf
import numpy as np
import pytest

from pgmcli.report.curves.covariates import format_axis_label
from pgmcli.report.figures.common.mpl import format_label

LABELS = ["=1+1", "<b>", "$x", r"$\bad$", "../a", 'a"b', "%_&#", "[/red],$y$"]
TITLE = r"""=1+1 <b>bold</b> $\bad$ ../a a"b %_&# [/red] {{7*7}} \input{a}"""
X_HEADER, Y_HEADER = "=x<b>$", r"../$\bad$%_&#"
SPEC = {
    "title": TITLE,
    "data": {"t": {"file": "t.csv", "key": "id", "columns": {"x": X_HEADER, "y": Y_HEADER}}},
    "plates": {"G": {"levels": "g"}},
    "nodes": {
        "slope": {"dist": "normal(0, 3)", "label": TITLE, "unit": "$x"},
        "a": {"plate": "G", "dist": "normal(0, 3)", "label": r"$\bad$", "unit": "<b>%_&#"},
        "state": {"states": LABELS, "table": [0.125] * 8, "label": 'a"b'},
        "bad": {"plate": "t", "dist": "bernoulli(0.05)", "label": "<b>"},
        "y": {"dist": "normal(a[g] + slope * x, where(bad, 20, 1))", "observed": "y", "unit": "=1+1"},
    },
    "sampler": {"ess": 200},
    "report": {"outliers": "bad", "plot": {"x": "x", "by": "g"}},
}
KEYS = [f"{label}{copy_index or ''}" for copy_index in range(4) for label in LABELS]


@pytest.fixture
def spec(write_spec):
    rng, csv_buffer = np.random.default_rng(0), io.StringIO()
    rows = [
        [
            key,
            LABELS[row_index % 8],
            row_index / 10,
            row_index / 10 + rng.normal() + 30 * (row_index % 11 == 0),
        ]
        for row_index, key in enumerate(KEYS)
    ]
    csv.writer(csv_buffer, lineterminator="\n").writerows([["id", "g", X_HEADER, Y_HEADER], *rows])
    return write_spec(json.dumps(SPEC), t=csv_buffer.getvalue())


def read_rows(path):
    with Path(path).open(newline="") as file:
        return list(csv.reader(file))


def assert_no_formulas(output_directory):
    for path in Path(output_directory).glob("*.csv"):
        assert not [cell for row in read_rows(path) for cell in row if cell.startswith(("=", "@"))], path


class HtmlTextExtractor(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.text = ""
        self.feed(text)

    def handle_data(self, data):
        self.text += data


def read_svg_text(path):
    return "".join(ElementTree.parse(path).getroot().itertext())


def test_run_and_predict_outputs_escape_labels(pgm, spec):
    output = pgm("run", spec, "--out", "out")
    assert all(f"a[{label}]" in output for label in LABELS)
    assert re.search(r"(?m)^  slope .* \$x$", output)
    assert_no_formulas("out")
    assert {f"a[{label}]" for label in LABELS} <= {row[0] for row in read_rows("out/summary.csv")}
    assert {row[0].removeprefix("'") for row in read_rows("out/outliers.csv")[1:]} == set(KEYS)
    assert {row[1].removeprefix("'") for row in read_rows("out/marginals.csv")} >= set(LABELS)
    with h5netcdf.File("out/posterior.nc", decode_vlen_strings=True) as file:
        assert list(file["posterior"]["G"][:]) == sorted(LABELS)

    html = Path("out/report.html").read_text()
    assert "<b>bold" not in html
    assert "[<b>]" not in html
    assert all(text in HtmlTextExtractor(html).text for text in (TITLE, *LABELS))
    tex = Path("out/summary.tex").read_text().split("\n", 3)[3]
    assert not re.search(r"\\bad|\\input|(?<!\\)[%#]|<b>", tex)

    pgm("predict", "out", "--data", "t=t.csv", "--out", "new")
    assert_no_formulas("new")
    assert [row[0] for row in read_rows("new/predictions.csv")[1:]] == [f"y[{key}]" for key in KEYS]
    assert {path.name for path in Path().iterdir()} == {"spec.yaml", "t.csv", "out", "new"}


@pytest.mark.parametrize("plot_format", ["svg", "pdf"])
def test_vector_figures_render_with_special_characters(pgm, spec, plot_format):
    pgm("run", spec, "--out", "out", "--plot-format", plot_format)
    for name in ("corner", "trace", "fit"):
        path = Path(f"out/{name}.{plot_format}")
        assert read_svg_text(path) if plot_format == "svg" else path.read_bytes().startswith(b"%PDF")


def test_simulated_labels_round_trip(pgm, spec):
    for path in (spec, Path("t.csv")):  # escaping with an apostrophe would rename the header
        path.write_text(path.read_text().replace(X_HEADER, X_HEADER.removeprefix("=")))
    pgm("simulate", spec, "--out", "made")
    actual, expected = (
        [[cell.removeprefix("'") for cell in row[:2]] for row in read_rows(csv_path)]
        for csv_path in ("made/t.csv", "t.csv")
    )
    assert actual == expected
    pgm("check", spec, "--data-dir", "made")


def test_dollar_signs_in_label_and_unit_are_not_mathtext(build_model):
    model = build_model("nodes: {y: {dist: 'normal(0, 1)', label: cost in $, unit: $/kg}}")
    assert format_label(format_axis_label(model.nodes["y"]), 48) == r"cost in \$ (\$/kg)"


def test_diagrams_escape_labels(pgm, spec):
    for extension in ("svg", "png", "pdf", "dot", "mmd", "tex"):
        pgm("graph", spec, "-o", f"graph.{extension}")
    assert all(text in read_svg_text("graph.svg") for text in ("<b>", r"$\bad$", 'a"b'))
    for extension in ("dot", "mmd", "tex"):
        assert "<b>" not in re.sub(r"(?m)^ *//.*", "", Path(f"graph.{extension}").read_text())
    assert not re.search(r"\\bad|\\input\{a", Path("graph.tex").read_text() + pgm("explain", spec, "--latex"))


def test_notes_contain_no_control_characters(write_spec, pgm):
    spec = """
        data: {d: d.csv}
        nodes: {y: {dist: "normal(g == 'other', 1)", observed: y}}
    """
    output = pgm("check", write_spec(spec, d="g,y\nring\a,1\n"))
    assert "ring" in output
    assert "\a" not in output
