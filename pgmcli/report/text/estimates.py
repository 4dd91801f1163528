"""Format each primary parameter as a median with errors or as its most probable state; write summary.tex."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from pgmcli.infer.posterior import Status
from pgmcli.infer.summary import Summary, parse_numeric_states
from pgmcli.report.text.formatting import format_median_and_errors, sanitise_text
from pgmcli.report.text.latex import format_latex_line
from pgmcli.report.text.mathtext import TextLine, TextSpan, typeset_label
from pgmcli.target.draws import NodeDraws

SUMMARY_TEX = "summary.tex"
WARNINGS = {
    "failed": "This run failed: do not trust these numbers.",
    "approximate": "From an approximation to the posterior.",
}


@dataclass(frozen=True)
class FormattedInterval:
    """A `value` with upper error `plus` and lower error `minus`, all scaled by `10**exponent`."""

    value: str
    plus: str = ""  # `plus` and `minus` are empty if both errors are 0
    minus: str = ""
    exponent: int = 0


@dataclass(frozen=True)
class FormattedEstimate:
    summary: Summary
    element_index: int
    symbol: TextLine
    unit: TextLine
    interval: FormattedInterval | None  # None if the median is not finite
    fallback_text: str  # displayed if `interval` is None


def format_interval(
    q16: float, median: float, q84: float, is_discrete: bool = False
) -> FormattedInterval | None:
    """Format the median and its errors, or return None if a quantile is not finite."""
    quantiles = q16, median, q84
    if not all(map(math.isfinite, quantiles)):
        return None
    if q16 == median == q84:
        mantissa, _, exponent_text = f"{median + 0.0:.12g}".partition("e")
        return FormattedInterval(mantissa, exponent=int(exponent_text or 0))
    if is_discrete and all(float(number).is_integer() and abs(number) < 1e12 for number in quantiles):
        return FormattedInterval(f"{median:z.0f}", f"{q84 - median:.0f}", f"{median - q16:.0f}")
    (value, plus, minus), exponent = format_median_and_errors(*quantiles)
    return FormattedInterval(value, plus, minus, exponent)


def format_estimates(summaries: Sequence[Summary]) -> Iterator[FormattedEstimate]:
    for summary in summaries:
        variable = summary.variable
        unit = typeset_label("", variable.unit) if variable.unit and variable.unit.strip() else []
        for index, name in enumerate(summary.names):
            quantiles = float(summary.q16[index]), float(summary.q50[index]), float(summary.q84[index])
            interval = format_interval(*quantiles, is_discrete=variable.is_discrete)
            fallback_text = "undefined"
            if variable.states is not None and parse_numeric_states(variable) is None:
                probabilities = variable.state_probabilities[index]
                state = sanitise_text(variable.states[int(probabilities.argmax())])
                fallback_text = f"{state} (probability {probabilities.max():.3f})"
            symbol = typeset_element(variable, name)
            yield FormattedEstimate(summary, index, symbol, unit, interval, fallback_text)


def typeset_element(variable: NodeDraws, element_name: str) -> TextLine:
    subscript = sanitise_text(element_name.removeprefix(variable.name))
    return [*typeset_label(variable.name, variable.label), *([TextSpan(subscript)] if subscript else [])]


def write_summary_tex(summaries: Sequence[Summary], status: Status, output_directory: Path) -> None:
    estimates = list(format_estimates(summaries))
    column_count = 3 if any(estimate.unit for estimate in estimates) else 2
    # The braces stop a row's first character from being parsed as an option of the preceding line break.
    rows = [
        [f"{{{format_latex_line(e.symbol)}}}", _format_value(e), format_latex_line(e.unit)] for e in estimates
    ]
    rows.insert(0, ["Parameter", "Value", "Unit"])
    header, *body = (" & ".join(row[:column_count]) + r" \\" for row in rows)
    if status in WARNINGS:
        body.append(rf"\multicolumn{{{column_count}}}{{l}}{{\textbf{{{WARNINGS[status]}}}}} \\")
    lines = ["% Posterior medians, with the distances to the 84th and 16th percentiles."]
    lines += [r"{\renewcommand{\arraystretch}{1.3}%", rf"\begin{{tabular}}{{{'l' * column_count}}}"]
    lines += [r"\hline", header, r"\hline", *body, r"\hline", r"\end{tabular}}"]
    (output_directory / SUMMARY_TEX).write_bytes("".join(f"{line}\n" for line in lines).encode())


def _format_value(estimate: FormattedEstimate) -> str:
    interval = estimate.interval
    if interval is None:
        return format_latex_line([TextSpan(estimate.fallback_text)])
    text = interval.value + (f"^{{+{interval.plus}}}_{{-{interval.minus}}}" if interval.plus else "")
    if interval.exponent:
        text = (f"({text})" if interval.plus else text) + rf" \times 10^{{{interval.exponent}}}"
    return f"${text}$"
