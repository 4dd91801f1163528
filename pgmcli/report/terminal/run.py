"""Print the results of `pgm run`."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from pgmcli.infer.posterior import Outliers, Posterior
from pgmcli.infer.summary import Summary, parse_numeric_states
from pgmcli.report.terminal.lines import (
    BOLD,
    GREEN,
    RED,
    YELLOW,
    StyledLine,
    format_output_paths,
    format_table,
    print_sections,
)
from pgmcli.report.text import formatting
from pgmcli.report.text.formatting import format_rounded
from pgmcli.results.record import RunRecord
from pgmcli.target.draws import NodeDraws

MAX_ROWS, MAX_OUTLIERS, MAX_COLUMNS, MAX_STATES = 100, 20, 6, 4
STATUS_STYLES = {
    "converged": ("Converged", GREEN),
    "exact": ("Exact", GREEN),
    "approximate": ("Approximate", YELLOW),
    "failed": ("FAILED, do not trust these numbers", RED),
}


def print_results(
    run: RunRecord, summaries: Sequence[Summary], output_directory: Path, files: Sequence[str]
) -> None:
    posterior = run.posterior
    sections = [
        [*([StyledLine(run.title, BOLD)] if run.title else []), _format_status(run)],
        _format_estimates([summary for summary in summaries if not _is_categorical(summary.variable)]),
        _format_states([summary for summary in summaries if _is_categorical(summary.variable)]),
        _format_log_z(posterior),
        format_outliers(posterior.outliers) if posterior.outliers else [],
        _format_expectations(posterior),
        format_output_paths(output_directory, files),
    ]
    print_sections(sections)


def _format_status(run: RunRecord) -> StyledLine:
    posterior = run.posterior
    status, style = STATUS_STYLES[posterior.status]
    text = f"{status}: {'variable elimination' if posterior.method == 'exact' else posterior.method}"
    if posterior.dimensions:
        text += f" in {posterior.dimensions:,} dimension{'s' * (posterior.dimensions > 1)}"
    if names := posterior.marginalised:
        suffix = f" and {len(names) - 5:,} more" if len(names) > 5 else ""
        text += f", with {', '.join(names[:5])}{suffix} integrated out"
    return StyledLine(f"{text}, {sum(run.seconds.values()):.1f} s", style)


def _format_log_z(posterior: Posterior) -> list[StyledLine]:
    if posterior.log_z is None:
        return []
    if not posterior.log_z_error:
        return [StyledLine(f"  log Z = {round(posterior.log_z, 10) + 0:.10g}")]
    value, error = format_rounded([posterior.log_z, posterior.log_z_error], posterior.log_z_error)
    return [StyledLine(f"  log Z = {value} +/- {error}, by annealed importance sampling")]


def _format_expectations(posterior: Posterior) -> list[StyledLine]:
    status_styles = {True: ("holds", ""), False: ("FAILS", RED), None: ("inconclusive", YELLOW)}
    lines = []
    for expectation in posterior.expectations:
        status, style = status_styles[expectation.holds]
        lines.append(StyledLine(f"  {status}: {expectation}", style))
    return [StyledLine("Expectations", BOLD), *lines] if lines else []


def _is_categorical(variable: NodeDraws) -> bool:
    return variable.states is not None and parse_numeric_states(variable) is None


def _format_estimates(summaries: Sequence[Summary]) -> list[StyledLine]:
    def format_row(summary: Summary, index: int) -> list[str]:
        columns = summary.mean, summary.sd, summary.q025, summary.q50, summary.q975
        mean, sd, *quantiles = (float(column[index]) for column in columns)
        uncertainty = formatting.compute_uncertainty(sd, float(summary.q16[index]), float(summary.q84[index]))
        if summary.variable.is_discrete:
            texts = format_rounded([mean, sd], sd) + format_rounded(quantiles, 0)
        elif sd > 100 * uncertainty:  # heavy tails: the moments are less precise than the quantiles
            texts = format_rounded([mean, sd], sd) + format_rounded(quantiles, uncertainty)
        else:
            texts = format_rounded([mean, sd, *quantiles], uncertainty)
        texts[0] = texts[0] or "undefined"
        texts.append(format_number(summary.ess_bulk[index], ",.0f"))
        texts.append(format_number(summary.r_hat[index], ".3f"))
        return [summary.names[index], *texts, formatting.strip_math_delimiters(summary.variable.unit or "")]

    elements = _list_elements(summaries)
    header = ["", "mean", "sd", "2.5%", "median", "97.5%", "ESS", "R-hat", "unit"]
    rows = [format_row(*element) for element in elements[:MAX_ROWS]]
    return format_table(header, rows, "<>>>>>>><", len(elements) - MAX_ROWS, "summary.csv")


def _format_states(summaries: Sequence[Summary]) -> list[StyledLine]:
    def format_row(summary: Summary, index: int) -> list[str]:
        states, probabilities = summary.variable.states or (), summary.variable.state_probabilities[index]
        indices = [i for i in np.argsort(-probabilities, kind="stable")[:MAX_STATES] if probabilities[i] > 0]
        texts = [f"{formatting.truncate_text(states[i], 30)} {probabilities[i]:.3f}" for i in indices]
        return [summary.names[index], *texts, *[""] * (MAX_STATES - len(texts))]

    elements = _list_elements(summaries)
    header = ["", "most probable", *[""] * (MAX_STATES - 1)]
    rows = [format_row(*element) for element in elements[:MAX_ROWS]]
    return format_table(header, rows, "<" * len(header), len(elements) - MAX_ROWS, "marginals.csv")


def format_number(value: float, format_spec: str) -> str:
    return "" if math.isnan(value) else format(value, format_spec)


def _list_elements(summaries: Sequence[Summary]) -> list[tuple[Summary, int]]:
    return [(summary, index) for summary in summaries for index in range(summary.variable.size)]


def format_outliers(
    outliers: Outliers,
    criterion: str = "score",
    file_name: str = "outliers.csv",
    derived_columns: Sequence[str] = (),
) -> list[StyledLine]:
    """Format the highest-scoring `outliers`. Only the score and `derived_columns` are rounded."""

    def format_cell(name: str, value: str | float) -> str:
        format_spec = ".3f" if name in derived_columns else ".10g"
        return value if isinstance(value, str) else format_number(value, format_spec)

    indices = np.flatnonzero(outliers.flags)
    top_indices = indices[np.argsort(-outliers.score[indices], kind="stable")[:MAX_OUTLIERS]]
    names = list(outliers.columns)[:MAX_COLUMNS]
    rows = []
    for index in sorted(top_indices.tolist()):
        cells = [format_cell(name, outliers.columns[name][index]) for name in names]
        rows.append([outliers.labels[index], f"{outliers.score[index]:.3f}", *cells])
    count = len(indices)
    heading = f"Outliers: {count:,} of {len(outliers.score):,} {criterion} above {outliers.threshold:g}"
    if count > MAX_OUTLIERS:
        heading += f"; the {MAX_OUTLIERS} highest"
    alignments = "<>" + ">" * len(names)
    table = format_table(["label", "score", *names], rows, alignments, count - MAX_OUTLIERS, file_name)
    return [StyledLine(heading, BOLD), *table]
