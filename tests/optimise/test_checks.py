import pytest

from pgmcli.failures import Failure, optimisation
from pgmcli.failures.formatting import TEMPLATES, format_failures
from pgmcli.optimise.checks import check_tie


@pytest.mark.parametrize("code", optimisation.TEMPLATES)
def test_failure_code_is_unique_and_formats(code):
    assert TEMPLATES[code] == optimisation.TEMPLATES[code]
    (message,) = format_failures([Failure(code, ("a",), 2.0, 1.0, "u")])
    assert "{" not in message


@pytest.mark.parametrize(
    ("value", "difference", "is_tie"), [(-10, 1e-7, True), (-10, 1e-5, False), (-1e6, 1e-5, True)]
)
def test_tie_tolerance_grows_with_rounding_error(value, difference, is_tie):
    assert (check_tie(value, value - difference, ("a",)) is not None) == is_tie
