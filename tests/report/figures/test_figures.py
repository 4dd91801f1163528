import csv
import os
import subprocess
import sys
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pgmcli.infer.posterior import Posterior
from pgmcli.report.curves.bands import CredibleBand, FitPlot, write_fit_table
from pgmcli.report.figures.common import mpl
from pgmcli.report.figures.common.mpl import FAILURE_WARNING, format_label
from pgmcli.report.figures.common.panel_grid import PanelGrid
from pgmcli.report.figures.common.parameters import MAX_PARAMETERS, prepare_parameters
from pgmcli.report.figures.common.scale import SUPERSCRIPTS, make_numeric_scale
from pgmcli.report.figures.corner import CREDIBLE_LEVELS, compute_credible_regions, draw_corner
from pgmcli.report.figures.fit import draw_fit
from pgmcli.report.figures.trace import draw_trace
from pgmcli.target.draws import NodeDraws

pytestmark = pytest.mark.filterwarnings("error")
NOISE = np.random.default_rng(0).normal(size=(8, 4, 400))


def make_scalar(name, draws, **fields):
    return NodeDraws(name, (), (), np.asarray(draws, float)[..., None], **fields)


def make_posterior(*variables, status="converged", walker_count=1):
    return Posterior(status, (), (), "emcee", (), len(variables), variables, (), walker_count)


def make_line_fit(row_count, **overrides):
    rng = np.random.default_rng(1)
    x, grid = rng.uniform(1, 10, row_count), np.linspace(1, 10, 5)
    band = CredibleBand("", grid, 2 * grid + np.arange(-2, 3)[:, None])
    fit = FitPlot(
        "$x$ line", "x", r"$\mu$", x, 2 * x + rng.normal(size=row_count), (band,), y_error=np.ones(row_count)
    )
    return replace(fit, **overrides)


@pytest.fixture
def render_text(tmp_path, monkeypatch):
    """Return a function that draws a figure as SVG and returns the content of its text elements."""
    monkeypatch.setitem(mpl.STYLE, "svg.fonttype", "none")

    def draw_and_extract_text(draw_figure, figure_data, **options):
        draw_figure(figure_data, tmp_path / "figure.svg", **options)
        text_elements = ElementTree.parse(tmp_path / "figure.svg").iter("{http://www.w3.org/2000/svg}text")
        return " ".join(
            "".join(fragment.strip() for fragment in element.itertext()) for element in text_elements
        )

    return draw_and_extract_text


@pytest.mark.parametrize("draw_figure", [draw_corner, draw_trace])
def test_edge_case_parameters_are_drawn_or_reported_as_omitted(draw_figure, render_text):
    edge_case_posterior = make_posterior(
        make_scalar("epoch", 2459000.1234 + 1e-4 * NOISE[0], unit="d"),
        make_scalar("$tiny$", 1e-18 * NOISE[1]),
        make_scalar("huge", 1e30 * NOISE[2], label=r"$\frac{$"),
        make_scalar("holes", np.where(NOISE[3] > 1, np.nan, NOISE[3] / NOISE[4])),
        make_scalar("state", NOISE[5] > 0, states=["low", "高"], is_discrete=True),
        make_scalar("three", np.full((4, 400), 3)),
        make_scalar("never", np.full((4, 400), np.nan)),
        status="failed",
        walker_count=8,
    )
    text = render_text(draw_figure, edge_case_posterior)
    for expected in (
        FAILURE_WARNING,
        "epoch [d]",
        "+ 2459000.123",
        "$tiny$",
        "×10⁻¹⁸",
        r"$\frac{$",
        "low",
        "three = 3",
    ):
        assert expected in text
    assert "No finite draws: never" in text
    assert "Non-finite draws are omitted: holes" in text


@pytest.mark.parametrize("draw_figure", [draw_corner, draw_trace])
@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ((), "nothing to draw"),
        ((make_scalar("a", np.ones((4, 9))),), "nothing to draw"),
        ((make_scalar("alone", NOISE[0]),), "alone"),
        ((make_scalar("few", NOISE[0, :, :1]), make_scalar("b", NOISE[1, :, :1])), "few"),
        ((make_scalar("twin", NOISE[0]), make_scalar("b", 2 * NOISE[0])), "twin"),
        (
            (make_scalar("wild", np.exp(np.clip(300 * NOISE[0], -745, 709))), make_scalar("b", NOISE[1])),
            "wild",
        ),
    ],
)
def test_degenerate_posterior_produces_figure(draw_figure, variables, expected, render_text):
    assert expected in render_text(draw_figure, make_posterior(*variables))


def test_plotted_parameter_count_is_limited():
    large_variable = NodeDraws(
        "b", ("p",), ([str(index) for index in range(200)],), NOISE[:1].reshape(4, 2, 200)
    )
    parameters, notes = prepare_parameters(make_posterior(large_variable))
    assert [parameter.label for parameter in parameters] == [f"b[{index}]" for index in range(MAX_PARAMETERS)]
    assert "168 more" in notes[0]


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.floats(-1e6, 1e6), st.integers(-200, 200), st.floats(1, 10), st.sampled_from([1, 1e-3, 1e-6]))
def test_tick_label_with_factor_and_offset_matches_tick_position(centre, exponent, width, width_factor):
    scale = make_numeric_scale((centre + width * width_factor * NOISE[0].ravel()) * 10.0**exponent)
    from_superscript = {superscript: chr(code_point) for code_point, superscript in SUPERSCRIPTS.items()}
    tokens = (
        scale.note.translate(from_superscript).replace("−", "-").replace("+ ", "+").replace("- ", "-").split()
    )
    factor = next((10.0 ** int(token[3:]) for token in tokens if token.startswith("×")), 1)
    offset = next((float(token) for token in tokens if token[0] in "+-"), 0)
    assert len(scale.ticks) >= 2
    for fraction, text in scale.ticks:
        value = float(text.replace("−", "-")) * factor + offset
        assert scale.to_fractions(np.array(value)) == pytest.approx(fraction, abs=1e-3)


@pytest.mark.parametrize("correlation", [0, 0.8, -0.999])
def test_credible_regions_have_nominal_coverage_of_held_out_draws(correlation):
    draw_count = 20_000
    covariance = 0.015 * np.array([[1, correlation], [correlation, 1]])
    training_draws, test_draws = np.random.default_rng(2).multivariate_normal(
        [0.5, 0.5], covariance, (2, draw_count)
    )
    for mass, contours in zip(CREDIBLE_LEVELS, compute_credible_regions(*training_draws.T)[0], strict=True):
        coverage = np.mean(sum(mpl.Outline(contour).contains_points(test_draws) for contour in contours) % 2)
        assert coverage == pytest.approx(mass, abs=4 * np.sqrt(2 * mass * (1 - mass) / draw_count))


def test_trace_plot_includes_constant_walker(tmp_path, monkeypatch):
    lines = []
    monkeypatch.setattr(PanelGrid, "draw_lines", lambda self, new_lines, **style: lines.extend(new_lines))
    draws = NOISE[0].reshape(4, 10, 40).copy()
    draws[2, 7] = 1.5
    draw_trace(
        make_posterior(make_scalar("a", draws.reshape(4, 400)), walker_count=10), tmp_path / "trace.png"
    )
    assert sum(len(line) == 40 and np.ptp(line[:, 1]) == 0 for line in lines) == 1


@pytest.mark.parametrize(
    ("text", "expected"),
    [(r"$\mu$", r"$\mu$"), ("$x", r"\$x"), (r"$\nope$", r"\$\nope\$"), ("a\nb", "a b"), (r"\$5", r"\$5")],
)
def test_invalid_mathtext_is_escaped(text, expected):
    assert format_label(text, 40) == expected


def test_fit_figure_labels_all_markers(render_text):
    row_indices = np.arange(30)
    fit = make_line_fit(
        30,
        upper_limit_mask=row_indices == 1,
        lower_limit_mask=row_indices == 2,
        outlier_mask=row_indices == 3,
        x_error=np.ones(30),
    )
    fit = replace(
        fit,
        group_indices=row_indices % 2,
        groups=("_g", "$r$"),
        y=np.where(row_indices == 4, -1, fit.y + 9),
        log_axes=("y",),
    )
    text = render_text(draw_fit, fit, is_failed=True)
    for expected in (
        "$x$ line",
        "_g",
        "$r$",
        "upper limit",
        "lower limit",
        "outlier",
        "95% band",
        FAILURE_WARNING,
    ):
        assert expected in text
    assert "Points outside the axis limits: 1" in text


def test_large_dataset_is_drawn_as_density(render_text, tmp_path):
    text = render_text(draw_fit, make_line_fit(200_000, outlier_mask=np.arange(200_000) < 5000))
    assert "200,000 points" in text
    assert "5,000 outliers" in text
    assert (tmp_path / "figure.svg").stat().st_size < 500_000


@pytest.mark.parametrize(
    "fit", [make_line_fit(0, bands=()), make_line_fit(1), make_line_fit(5, y=np.full(5, np.nan))]
)
def test_fit_figure_accepts_at_most_one_finite_point(fit, render_text):
    assert "$x$ line" in render_text(draw_fit, fit)


def test_fit_table_contains_band_quantiles(tmp_path):
    fit = make_line_fit(3, groups=("g",))
    band = replace(fit.bands[0], name="=1+1", group=0, quantiles=fit.bands[0].quantiles / 3)
    write_fit_table(replace(fit, bands=(band,)), tmp_path / "fit.csv")
    header, *rows = csv.reader((tmp_path / "fit.csv").read_text().splitlines())
    assert header == ["band", "group", "x", "q025", "q16", "q50", "q84", "q975"]
    assert rows[0][:2] == ["'=1+1", "g"]
    np.testing.assert_array_equal(np.array([row[2:] for row in rows], float).T, [band.x, *band.quantiles])


def test_figure_in_worker_thread_ignores_user_matplotlib_settings(tmp_path):
    (tmp_path / "matplotlibrc").write_text("text.usetex: True\nfont.family: nope\nsavefig.bbox: tight\n")
    np.save(tmp_path / "draws.npy", NOISE[0])
    script = """
import os, pathlib, sys, numpy
from concurrent.futures import ThreadPoolExecutor
from pgmcli.infer.posterior import Posterior
from pgmcli.target.draws import NodeDraws
import pgmcli.report.curves.bands, pgmcli.report.terminal.run, pgmcli.report.terminal.progress
assert not {"matplotlib", "rich"} & set(sys.modules)
from pgmcli.report.figures.corner import draw_corner
variable = NodeDraws("a", (), (), numpy.load("draws.npy")[..., None])
posterior = Posterior("converged", (), (), "emcee", (), 1, (variable,), ())
ThreadPoolExecutor().submit(draw_corner, posterior, pathlib.Path("actual.pdf")).result()
assert "matplotlib.pyplot" not in sys.modules and os.environ["MPLBACKEND"] == "nope"
"""
    environment = os.environ | {"MPLBACKEND": "nope"}
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True
    )
    assert (result.returncode, result.stderr) == (0, b"")
    draw_corner(make_posterior(make_scalar("a", NOISE[0])), tmp_path / "expected.pdf")
    assert (tmp_path / "actual.pdf").read_bytes() == (tmp_path / "expected.pdf").read_bytes()
