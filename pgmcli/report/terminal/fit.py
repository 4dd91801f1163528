"""Print the result of `pgm fit`."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from pgmcli.labels import format_element_names
from pgmcli.optimise.result import FittedModel, NodeEstimate
from pgmcli.report.map_estimate import residuals
from pgmcli.report.terminal.lines import BOLD, StyledLine, format_output_paths, format_table, print_sections
from pgmcli.report.terminal.run import MAX_ROWS, STATUS_STYLES, format_outliers
from pgmcli.report.text.formatting import format_rounded, strip_math_delimiters

MAX_UNTRUNCATED_SIZE, TRUNCATED_ROWS = 30, 10


def print_fit(fit_result: FittedModel, output_directory: Path | None, files: Sequence[str]) -> None:
    status, style = STATUS_STYLES["failed" if fit_result.failures else "converged"]
    seconds = sum(fit_result.seconds.values())
    out_hint = "" if output_directory else ", which --out writes"
    heading = [StyledLine(fit_result.model.title, BOLD), StyledLine(f"{status}, {seconds:.1f} s", style)]
    sections = [
        [*heading, StyledLine(fit_result.solver_description)],
        _format_estimates(fit_result, f"summary.csv{out_hint}"),
        [StyledLine(f"  log density = {fit_result.log_density:.10g}")],
        [] if fit_result.failures else _format_fit_outliers(fit_result, f"outliers.csv{out_hint}"),
        format_output_paths(output_directory, files) if output_directory else [],
    ]
    print_sections(sections)


def _format_estimates(fit_result: FittedModel, file_name: str) -> list[StyledLine]:
    rows: list[list[str]] = []
    sparsity_lines = []
    for estimate in fit_result.estimates:
        size = estimate.mode.size
        row_count = min(size if size <= MAX_UNTRUNCATED_SIZE else TRUNCATED_ROWS, MAX_ROWS - len(rows))
        rows += _format_rows(fit_result, estimate, row_count)
        if size > 1 and row_count and (zero_count := np.count_nonzero(estimate.mode == 0)):
            sparsity_lines.append(StyledLine(f"  {estimate.name}: {zero_count:,} of {size:,} are exactly 0"))
    omitted_count = sum(estimate.mode.size for estimate in fit_result.estimates) - len(rows)
    header = ["", "mode", "sd", "unit", ""]
    return format_table(header, rows, "<>><<", omitted_count, file_name) + sparsity_lines


def _format_rows(fit_result: FittedModel, estimate: NodeEstimate, row_count: int) -> Iterator[list[str]]:
    node = fit_result.model.nodes[estimate.name]
    indices = range(row_count) if estimate.flat_indices is None else estimate.flat_indices[:row_count]
    names = format_element_names(node.name, [plate.labels for plate in node.plates], indices)[:row_count]
    # The sd is also NaN if the fit failed, the node is marginalised, or its covariance is too large.
    has_sd = estimate.mode.size <= MAX_UNTRUNCATED_SIZE or np.isfinite(estimate.sd).any()
    is_nonsmooth = has_sd and not fit_result.failures and not fit_result.recoverer.is_marginalised(node.expr)
    for name, mode, sd in zip(names, estimate.mode.flat, estimate.sd.flat, strict=False):
        if 0 < sd < math.inf:
            mode_text, sd_text = format_rounded([mode, sd], sd)
        else:
            mode_text, sd_text = f"{mode:.6g}", format_rounded([sd], 0)[0]
        note = "at a nonsmooth point or bound" if math.isnan(sd) and is_nonsmooth else ""
        yield [name, "0" if mode == 0 else mode_text, sd_text, strip_math_delimiters(node.unit or ""), note]


def _format_fit_outliers(fit_result: FittedModel, file_name: str) -> list[StyledLine]:
    model = fit_result.model
    nodes = residuals.list_residual_nodes(model)
    primary = next((residuals.compute_residuals(fit_result, node) for node in nodes), None)
    outliers = residuals.score_outliers(fit_result, primary)
    if outliers is None or not (model.outliers or outliers.flags.any()):
        return []
    criterion = "score" if model.outliers else "have a score, |z|,"
    if primary and primary.loss and residuals.has_outlier_scores(model, primary):
        weighted_outliers = residuals.prepend_weight_columns(outliers, primary.z, primary.weight)
        return format_outliers(weighted_outliers, criterion, file_name, derived_columns=("z", "weight"))
    return format_outliers(outliers, criterion, file_name)
