import json
import math

import pytest

from pgmcli.errors import COMMAND_LINE_STYLE, PYTHON_STYLE, Diagnostic, Location
from pgmcli.failures import Failure, optimisation, prediction, sampling
from pgmcli.failures.formatting import TEMPLATES, format_failures, serialise_failures
from pgmcli.infer.mcmc.gibbs.sampler import CONSTRAINED_NOTE


@pytest.mark.parametrize("style", [COMMAND_LINE_STYLE, PYTHON_STYLE], ids=["command_line", "python"])
@pytest.mark.parametrize("code", TEMPLATES)
def test_template_formats_in_both_styles(code, style):
    (message,) = format_failures([Failure(code, ("a", "b"), 2.5, 1.0, "x", 3.0)], style)
    assert "{" not in message
    assert not (style.is_python and "--" in message)


@pytest.mark.parametrize("code", TEMPLATES)
def test_template_formats_nan_values_and_braces(code):
    (message,) = format_failures([Failure(code, ("a[{option}]",), detail="{value}")])
    assert ("{value}" in message) == ("{detail}" in TEMPLATES[code])
    assert ("a[{option}]" in message) == ("{parameters}" in TEMPLATES[code])


def test_failures_with_nan_defaults_compare_equal():
    assert Failure("improper", ("a",)) == Failure("improper", ("a",)) != Failure("improper", ("b",))


def test_gibbs_note_names_no_command_line_option():
    assert "--" not in CONSTRAINED_NOTE


def test_diagnostic_json_formats_its_option():
    diagnostic = Diagnostic("requires {option}", hint="add {option}", option="resume")
    assert diagnostic.to_json()["message"] == "requires `--resume` (add `--resume`)"


def test_codes_are_unique():
    assert len(TEMPLATES) == sum(len(module.TEMPLATES) for module in (sampling, optimisation, prediction))


def test_nonfinite_values_serialise_as_null():
    result = serialise_failures([Failure("evidence_error", ("a",), math.inf, 0.2)])
    assert json.loads(json.dumps(result, allow_nan=False))["failures"] == [
        {"code": "evidence_error", "parameters": ["a"], "value": None, "threshold": 0.2}
    ]


@pytest.mark.parametrize(
    ("option", "command_line", "python"),
    [
        ("max_time", "`--max-time`", "`max_time`"),
        ("method=auto", "`--method auto`", '`method="auto"`'),
        ("allow_python=True", "`--allow-python`", "`allow_python=True`"),
    ],
)
def test_diagnostic_formats_only_its_option(option, command_line, python):
    diagnostic = Diagnostic("`{x} --set`", Location.from_option("max_time"), "use {option}", option)
    assert str(diagnostic) == f"--max-time: error: `{{x}} --set`\n      use {command_line}"
    python_diagnostic = diagnostic.format_options(PYTHON_STYLE)
    assert str(python_diagnostic) == f"max_time: error: `{{x}} --set`\n      use {python}"
