import math
import shutil
import subprocess

import numpy as np
import pytest

from pgmcli.infer.summary import summarise_node
from pgmcli.report.text.estimates import FormattedInterval, format_interval, write_summary_tex
from pgmcli.target.draws import NodeDraws

DRAWS = np.linspace(0, 1, 400).reshape(4, 100, 1)
SPECIAL_CHARACTERS = r"[50%] & #1 a_b \input{x} ~^ é"


@pytest.mark.parametrize(
    ("quantiles", "expected"),
    [
        ((0.4632, 0.48149, 0.5004), FormattedInterval("0.481", "0.019", "0.018")),
        ((26.4, 35.1, 50.2), FormattedInterval("35.1", "15.1", "8.7")),
        ((0.9004, 1.0, 1.2), FormattedInterval("1.00", "0.20", "0.10")),
        ((11_000.0, 12_345.0, 14_000.0), FormattedInterval("12300", "1700", "1300")),
        ((2.9e-9, 3.14e-9, 3.5e-9), FormattedInterval("3.14", "0.36", "0.24", -9)),
        ((-1.5, -0.001, 1.5), FormattedInterval("0.0", "1.5", "1.5")),
        ((2e-30, 2e-30, 2e-30), FormattedInterval("2", exponent=-30)),
        ((math.nan, math.nan, math.nan), None),
    ],
)
def test_smaller_error_has_two_significant_digits(quantiles, expected):
    assert format_interval(*quantiles) == expected


def test_integer_quantiles_are_formatted_without_decimals():
    assert format_interval(3.0, 3.0, 5.0, is_discrete=True) == FormattedInterval("3", "2", "0")


def render_summary_table(directory, status="converged"):
    variables = [
        NodeDraws("m", (), (), 1e-8 * DRAWS, label=r"$M_\odot$", unit=r"km s$^{-1}$"),
        NodeDraws(
            "w", ("group",), ([SPECIAL_CHARACTERS],), DRAWS, label=SPECIAL_CHARACTERS, unit=SPECIAL_CHARACTERS
        ),
        NodeDraws("kind", (), (), 1.0 * (DRAWS > 0.25), is_discrete=True, states=["a", "b&c"]),
    ]
    write_summary_tex([summarise_node(variable) for variable in variables], status, directory)
    return (directory / "summary.tex").read_text()


def test_rows_contain_labels_units_and_escaped_text(tmp_path):
    text = render_summary_table(tmp_path)
    assert r"$(5.0^{+3.4}_{-3.4}) \times 10^{-9}$" in text
    assert r"b\&c (probability 0.750)" in text
    assert r"\odot" in text
    assert r"\input" not in text
    assert "do not trust" not in text
    assert "do not trust" in render_summary_table(tmp_path, "failed")


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_summary_table_compiles_without_latex_packages(tmp_path):
    render_summary_table(tmp_path, "failed")
    (tmp_path / "paper.tex").write_text(
        r"\documentclass{article}\begin{document}\input{summary}\end{document}"
    )
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "-draftmode", "paper.tex"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
