import html
import json
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from pgmcli.infer.pipeline import build_inference_plan, infer_posterior
from pgmcli.infer.posterior import Outliers
from pgmcli.report.html.checks import run_predictive_checks
from pgmcli.report.html.priors import PriorUnavailable, sample_prior
from pgmcli.report.html.render import MAX_ROWS, _make_outlier_rows
from pgmcli.report.html.replicates import sample_replicates
from pgmcli.target.draws import NodeDraws

BROWSER = shutil.which("chromium") or shutil.which("google-chrome")
MARKUP = "</script></pre><b id=bold>{{7*7}}&amp;</b>"
LINE_SPEC = f"""
    title: "{MARKUP}{"W" * 80}"
    data:
      points: {{file: points.csv, key: name}}
    nodes:
      slope: {{dist: "normal(0, 10)", label: "{MARKUP}", unit: "{MARKUP}"}}
      bad: {{plate: points, dist: bernoulli(0.1)}}
      y: {{dist: "normal(slope * x, where(bad, 30, 1))", observed: y}}
    report: {{outliers: bad}}
    sampler: {{ess: 100}}
"""
POINTS_CSV = f"name,x,y\na,10,20.3\n{MARKUP},2,30\nc,-1,-2.5\nd,9,17.6\ne,-3,-6\n"
SECTIONS = ["verdict", "model", "estimates", "priors", "fit", "predictive", "outliers", "diagnostics"]
# An iframe emulates a mobile viewport, which is narrower than the minimum window width.
MOBILE_VIEWPORT_HTML = """\
<iframe src="results/spec/report.html" style="width: 340px; border: 0"></iframe><pre></pre><script>
onload = () => {
  const reportDocument = frames[0].document;
  const sortByColumn = (columnIndex) => {
    reportDocument.querySelectorAll(".sortable button")[columnIndex].click();
    const { rows } = reportDocument.querySelector(".sortable tbody");
    return [...rows].map((row) => row.cells[columnIndex].textContent);
  };
  document.querySelector("pre").textContent = JSON.stringify({
    overflow: reportDocument.documentElement.scrollWidth - reportDocument.documentElement.clientWidth,
    images: [...reportDocument.images].map((image) => image.naturalWidth > 0),
    title: reportDocument.querySelector("h1").textContent,
    bold: reportDocument.querySelectorAll("b").length,
    ascending: sortByColumn(3),
    descending: sortByColumn(3),
    labels: sortByColumn(0),
  });
};
</script>"""


def read_report():
    return Path("results/spec/report.html").read_text()


def read_section_ids():
    return re.findall(r'<section id="(\w+)"', read_report())


def solve_model(model):
    return infer_posterior(build_inference_plan(model, 1), 1, lambda *_: None)


@pytest.mark.skipif(not BROWSER, reason="needs Chromium")
def test_report_renders_and_sorts_in_mobile_viewport(write_spec, pgm, tmp_path):
    pgm("run", write_spec(LINE_SPEC, points=POINTS_CSV))
    assert read_section_ids() == [*SECTIONS, "provenance"]
    assert not re.search(r'(src|href)="(?!data:|#)', read_report())
    (tmp_path / "mobile.html").write_text(MOBILE_VIEWPORT_HTML)
    command = [
        *(BROWSER, "--headless", "--no-sandbox", "--disable-gpu", f"--user-data-dir={tmp_path / 'profile'}"),
        *("--disable-background-networking", "--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND"),
        *("--allow-file-access-from-files", "--enable-logging=stderr", "--dump-dom"),
        (tmp_path / "mobile.html").as_uri(),
    ]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    assert ":CONSOLE" not in result.stderr
    assert json.loads(html.unescape(re.search("<pre>(.*?)</pre>", result.stdout)[1])) == {
        "overflow": 0,
        "images": [True] * 4,
        "title": MARKUP + "W" * 80,
        "bold": 0,
        "ascending": ["-3", "-1", "2", "9", "10"],
        "descending": ["10", "9", "2", "-1", "-3"],
        "labels": [MARKUP, "a", "c", "d", "e"],
    }


def test_exact_run_with_pdf_figures_embeds_png_images(write_spec, pgm):
    pgm("run", write_spec("nodes: {rain: bernoulli(0.3)}"), "--plot-format", "pdf")
    assert read_section_ids() == ["verdict", "model", "estimates", "priors", "diagnostics", "provenance"]
    assert "<h2>Exact</h2>" in read_report()
    assert read_report().count("data:image/png") == 2
    assert not list(Path("results/spec").glob("*.png"))


def test_report_without_draws_starts_with_failure_status(write_spec, pgm):
    spec = "nodes: {a: 'uniform(0, 1)', y: {dist: 'uniform(0, sin(a))', observed: 5}}"
    pgm("run", write_spec(spec), status=3)
    assert read_section_ids() == ["verdict", "model", "diagnostics", "provenance"]
    assert "do not trust" in read_report()
    assert "density is zero at every point" in read_report()


def test_no_plots_writes_latex_table_but_no_html_report(write_spec, pgm):
    pgm("run", write_spec("nodes: {rain: bernoulli(0.3)}"), "--no-plots")
    assert "rain" in Path("results/spec/summary.tex").read_text()
    assert not Path("results/spec/report.html").exists()


def test_ancestral_prior_sampling_requires_proper_ancestors(build_model):
    model = build_model("nodes: {a: 'normal(1, 3)', b: 'normal(a, 4)', c: flat(), d: 'normal(c, 1)'}")
    rng = np.random.default_rng(0)
    draws = sample_prior(model, NodeDraws("b", (), (), np.empty((0, 0, 1))), rng)
    assert stats.kstest(draws[:, 0], stats.norm(1, 5).cdf).pvalue > 1e-4
    with pytest.raises(PriorUnavailable, match="improper"):
        sample_prior(model, NodeDraws("d", (), (), np.empty((0, 0, 1))), rng)


def test_replicates_match_posterior_predictive_and_detect_overdispersion(build_model):
    spec = """
        data: {points: points.csv}
        nodes: {mu: "normal(0, 1000)", y: {dist: "normal(mu + x, 1)", observed: y}}
        sampler: {ess: 400}
    """
    model = build_model(spec, points="x,y\n0,-13\n1,18\n2,\n3,-10\n4,21\n")
    solution = solve_model(model)
    replicates = sample_replicates(solution, model.nodes["y"], np.random.default_rng(0))
    assert replicates.element_indices.tolist() == [0, 1, 3, 4]
    for x, draws in zip(replicates.element_indices, replicates.simulated_data.T, strict=True):
        assert stats.kstest(draws, stats.norm(2 + x, 1.25**0.5).cdf).pvalue > 1e-4
    (predictive_check,), _ = run_predictive_checks(solution, None)
    assert [statistic.name for statistic in predictive_check.statistics if statistic.is_extreme] == [
        "sd",
        "min",
        "max",
    ]
    assert predictive_check.is_misfit


def test_outlier_table_is_truncated_to_highest_scores():
    scores = np.linspace(0, 1, 5000)
    rows = _make_outlier_rows(Outliers([str(index) for index in range(5000)], scores, 0.99, {}))
    assert [cells[1].number for _, cells in rows] == scores[::-1][:MAX_ROWS].tolist()
    assert sum(is_outlier for is_outlier, _ in rows) == 50
