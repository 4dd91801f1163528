import io
import math
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from pgmcli.infer.posterior import Outliers, Posterior
from pgmcli.infer.summary import summarise_node
from pgmcli.report.terminal.lines import print_problems
from pgmcli.report.terminal.progress import show_progress_bar
from pgmcli.report.terminal.run import print_results
from pgmcli.report.text.formatting import format_rounded
from pgmcli.results.identity import RunIdentity
from pgmcli.results.record import RunRecord
from pgmcli.target.draws import NodeDraws

NOISE = np.random.default_rng(0).normal(size=(4, 500, 1))
NOISE = (NOISE - NOISE.mean()) / NOISE.std()
SLOPE = NodeDraws("slope", (), (), 2.2 + 0.11 * NOISE, unit="km/s")
POSTERIOR = Posterior("converged", (), (), "emcee", ("bad",), 4, (SLOPE,), ())


class FakeTerminal(io.StringIO):
    def isatty(self):
        return True


def print_run_report(**overrides):
    posterior = replace(POSTERIOR, **overrides)
    run = RunRecord(
        "A line", RunIdentity("", {}, {}, (1000,)), 0, posterior, (), (), {"load": 0.5, "sample": 1.0}
    )
    print_results(
        run, [summarise_node(variable) for variable in posterior.primary], Path("out"), ["chains.csv"]
    )
    print_problems(posterior.notes, posterior.failures)


@pytest.mark.parametrize(
    ("numbers", "uncertainty", "expected"),
    [
        ([2.2041, 0.1123], 0.1123, ["2.20", "0.11"]),
        ([2459000.12341, 0.00012], 0.00012, ["2459000.12341", "0.00012"]),
        ([12345.6, 234.0], 234.0, ["12350", "230"]),
        ([1.0, 0.0996], 0.0996, ["1.00", "0.10"]),
        ([3.14159e-18, 2.5e-20], 2.5e-20, ["3.142e-18", "0.025e-18"]),
        ([-1.2342e30, 1.1e28], 1.1e28, ["-1.234e30", "0.011e30"]),
        ([-0.0001, math.nan, math.inf], 1.0, ["0.0", "", "inf"]),
        ([3.0, 0.0], 0.0, ["3", "0"]),
        ([1.0], 1e-300, ["1.000000000000000"]),
        ([1.5], math.inf, ["1.5"]),
    ],
)
def test_numbers_are_rounded_to_uncertainty(numbers, uncertainty, expected):
    assert format_rounded(numbers, uncertainty) == expected


def test_report_prints_status_summary_table_and_file_list(capsys):
    print_run_report()
    stdout, stderr = capsys.readouterr()
    assert "Converged: emcee in 4 dimensions, with bad integrated out, 1.5 s" in stdout
    row = next(line.split() for line in stdout.splitlines() if "slope" in line)
    assert (row[:3], row[-1]) == (["slope", "2.20", "0.11"], "km/s")
    assert stdout.endswith("Results are in out\n  chains.csv\n")
    assert ("\x1b" not in stdout, stderr) == (True, "")


def test_failure_messages_and_notes_are_printed_to_stderr(capsys):
    print_run_report(status="failed", failures=("`slope` did not mix",), notes=("3 cells are missing",))
    stdout, stderr = capsys.readouterr()
    assert "FAILED" in stdout
    assert stderr == "note: 3 cells are missing\nproblem: `slope` did not mix\n"


def test_labelled_node_lists_most_probable_states(capsys):
    probabilities = np.array([[0.25, 0, 0.75]])
    print_run_report(
        primary=(
            NodeDraws("sky", (), (), 0 * NOISE, states=("sun", "fog", "rain"), probabilities=probabilities),
        )
    )
    assert "sky  rain 0.750     sun 0.250\n" in capsys.readouterr().out


def test_outlier_list_is_truncated_to_highest_scores(capsys):
    scores = np.arange(100) / 100
    print_run_report(outliers=Outliers([f"r{index}" for index in range(100)], scores, 0.5, {"x": 2 * scores}))
    stdout = capsys.readouterr().out
    assert "49 of 100 score above 0.5" in stdout
    assert [line.split()[0] for line in stdout.splitlines() if line.startswith("  r")] == [
        f"r{index}" for index in range(80, 100)
    ]
    assert "and 29 more in outliers.csv" in stdout


@pytest.mark.parametrize("no_colour", ["", "1"])
def test_tty_output_respects_no_color_and_strips_user_escape_codes(no_colour, monkeypatch):
    monkeypatch.setattr(sys, "stdout", terminal := FakeTerminal())
    monkeypatch.setenv("NO_COLOR", no_colour)
    monkeypatch.setenv("TERM", "xterm")
    print_run_report(primary=(replace(SLOPE, name="[red]\x1b[2Ja"),))
    assert "[red] [2Ja" in terminal.getvalue()
    assert ("\x1b" in terminal.getvalue()) == (not no_colour)


def test_ascii_stream_escapes_non_ascii_characters(monkeypatch):
    monkeypatch.setattr(sys, "stdout", stream := io.TextIOWrapper(io.BytesIO(), "ascii"))
    print_run_report(primary=(replace(SLOPE, name="σ"),))
    assert rb"\u03c3  2.20" in stream.buffer.getvalue()


def test_progress_bar_is_disabled_without_tty(capsys):
    with show_progress_bar() as update_progress:
        update_progress("sampling", 0.5)
    assert capsys.readouterr() == ("", "")


def test_progress_bar_prints_stage_name_without_parsing_markup(monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := FakeTerminal())
    monkeypatch.setenv("TERM", "xterm")
    with show_progress_bar() as update_progress:
        update_progress("warming up", None)
        update_progress("sampling [/b]", 0.5)
    assert "sampling [/b]" in terminal.getvalue()
    assert "50%" in terminal.getvalue()
