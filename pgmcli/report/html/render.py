"""Render report.html from its Jinja template."""

import math
from base64 import b64encode
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import jinja2
import numpy as np

from pgmcli.infer.pipeline import InferenceResult
from pgmcli.infer.posterior import Outliers
from pgmcli.infer.summary import Summary
from pgmcli.report.curves.bands import FitPlot
from pgmcli.report.html.checks import run_predictive_checks
from pgmcli.report.html.messages import STATUS_MESSAGES, format_diagnostics
from pgmcli.report.html.priors import compare_priors
from pgmcli.report.terminal.run import format_number
from pgmcli.report.text.estimates import FormattedEstimate, format_estimates
from pgmcli.report.text.explanation import explain_as_text
from pgmcli.report.text.formatting import compute_uncertainty, format_rounded, sanitise_text, truncate_text
from pgmcli.results import build_run_json
from pgmcli.results.record import RunRecord

MAX_ESTIMATES, MAX_ROWS, MAX_COLUMNS, MAX_CELL_LENGTH, MAX_TEXT_LENGTH = 200, 500, 12, 80, 100_000
MEDIA_TYPES = {".png": "image/png", ".svg": "image/svg+xml"}


@dataclass(frozen=True)
class TableCell:
    text: str
    number: float | None = None  # the sort key, at full precision


@dataclass(frozen=True)
class ReportImage:
    path: Path
    section: str
    caption: str

    @property
    def data_uri(self) -> str:
        return f"data:{MEDIA_TYPES[self.path.suffix]};base64,{b64encode(self.path.read_bytes()).decode()}"


def write_html_report(
    solution: InferenceResult,
    run: RunRecord,
    summaries: Sequence[Summary],
    fit_plot: FitPlot | None,
    images: Sequence[ReportImage],
    path: Path,
) -> None:
    """Write the HTML report to `path`. `summaries` are those of the primary parameters."""
    model, posterior = solution.recoverer.plan.model, run.posterior
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"printable": sanitise_text, "interval": _format_interval, "number": format_number}
    with np.errstate(all="ignore"):
        checks, residuals = run_predictive_checks(solution, fit_plot)
        html = environment.get_template("report.html").render(
            run=build_run_json(run),
            verdict=STATUS_MESSAGES[posterior.status],
            images=images,
            density=truncate_text(explain_as_text(model, None, None, None), MAX_TEXT_LENGTH),
            estimates=list(islice(format_estimates(summaries), MAX_ESTIMATES)),
            parameters=sum(variable.size for variable in posterior.primary),
            comparisons=compare_priors(model, posterior),
            residuals=residuals,
            checks=checks,
            outliers=posterior.outliers,
            columns=list(posterior.outliers.columns)[:MAX_COLUMNS] if posterior.outliers else [],
            rows=_make_outlier_rows(posterior.outliers) if posterior.outliers else [],
            diagnostics=list(format_diagnostics(run, summaries)),
            functions=run.functions,
            spec=truncate_text(run.identity.spec, MAX_TEXT_LENGTH),
        )
    path.write_bytes(html.encode(errors="replace"))


def _format_interval(estimate: FormattedEstimate) -> str:
    summary, index = estimate.summary, estimate.element_index
    bounds = [float(summary.q025[index]), float(summary.q975[index])]
    sd, q16, q84 = (float(column[index]) for column in (summary.sd, summary.q16, summary.q84))
    uncertainty = 0 if summary.variable.is_discrete else compute_uncertainty(sd, q16, q84)
    return " to ".join(filter(None, format_rounded(bounds, uncertainty)))


def _make_outlier_rows(outliers: Outliers) -> list[tuple[bool, list[TableCell]]]:
    """Return `(is_outlier, cells)` for each row of `outliers`, by decreasing score."""

    def make_cell(value: str | float, format_spec: str = ".10g") -> TableCell:
        if isinstance(value, str):
            return TableCell(truncate_text(sanitise_text(value), MAX_CELL_LENGTH))
        sort_key = None if math.isnan(value) else float(np.nan_to_num(value))
        return TableCell(format_number(value, format_spec), sort_key)

    columns, outlier_mask = list(outliers.columns.values())[:MAX_COLUMNS], outliers.flags
    rows = []
    for index in np.argsort(-outliers.score, kind="stable")[:MAX_ROWS].tolist():
        is_outlier = bool(outlier_mask[index])
        cells = [make_cell(outliers.labels[index]), make_cell(outliers.score[index], ".3f")]
        cells += [make_cell("yes" if is_outlier else "no"), *(make_cell(column[index]) for column in columns)]
        rows.append((is_outlier, cells))
    return rows
