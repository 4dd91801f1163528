"""Print the model comparison table."""

from collections.abc import Mapping, Sequence
from typing import Any

from pgmcli.report.terminal.lines import StyledLine, format_table, print_sections
from pgmcli.report.text.formatting import format_rounded

HEADER = ("model", "elpd_loo", "elpd_diff", "p_loo", "largest k", "log evidence")
LEGEND = "Higher is better. Errors: standard error for elpd, Monte Carlo error for the log evidence."


def print_comparison(models: Sequence[Mapping[str, Any]]) -> None:
    """Print a table of `models`, which are records in the format of the `--json` output."""
    rows = [
        [
            model["name"] + " (not trusted)" * bool(model["reasons"]),
            _format_with_error(model["elpd_loo"], model["elpd_se"]),
            _format_with_error(model["elpd_diff"], model["elpd_diff_se"]),
            "" if model["p_loo"] is None else f"{model['p_loo']:z.1f}",
            f"{max(model['pareto_k'].values()):z.2f}" if model["pareto_k"] else "",
            _format_with_error(model["log_evidence"], model["log_evidence_error"]),
        ]
        for model in models
    ]
    print_sections([format_table(HEADER, rows, "<>>>>>"), [StyledLine(LEGEND)]])


def _format_with_error(value: float | None, error: float | None) -> str:
    if value is None:
        return ""
    return " ± ".join(format_rounded([value, error], error)) if error else f"{value:z.6g}"
