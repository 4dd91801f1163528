"""Write the output directory of `pgm fit`."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pgmcli.distributions.real import Normal
from pgmcli.infer.posterior import Outliers
from pgmcli.optimise.result import FittedModel
from pgmcli.report.curves.bands import build_fit_plot, write_fit_table
from pgmcli.report.curves.covariates import select_plot_node
from pgmcli.report.map_estimate import residuals as residual_analysis
from pgmcli.report.map_estimate.residuals import LaplaceCurvePosterior, Residuals, format_element_labels
from pgmcli.results.csv_writer import CsvColumn, write_csv
from pgmcli.results.directory import SPEC_YAML
from pgmcli.results.run_json import build_fit_json
from pgmcli.results.tables import write_outliers

FIGURE_FILES = ("fit.png", "influence.png", "image.png")
FIT_FILES = ("summary.csv", SPEC_YAML, "residuals.csv", "outliers.csv", "fit.csv", *FIGURE_FILES)
RESIDUAL_HEADER = ("node", "label", "observed", "fitted", "residual", "z", "weight")


def write_fit_results(fit_result: FittedModel, output_directory: Path) -> dict[str, Any]:
    """Write the tables and figures to `output_directory`, and return the content of run.json."""
    model = fit_result.model
    write_csv(output_directory / "summary.csv", ["name", "mode", "sd"], _iter_summary_blocks(fit_result))
    (output_directory / SPEC_YAML).write_bytes(model.spec.text.encode())
    if not len(fit_result.points):  # the solver returned no point
        return build_fit_json(fit_result)
    nodes = residual_analysis.list_residual_nodes(model)
    all_residuals = [residual_analysis.compute_residuals(fit_result, node) for node in nodes]
    if all_residuals:
        write_csv(output_directory / "residuals.csv", RESIDUAL_HEADER, _iter_residual_blocks(all_residuals))
    residuals = all_residuals[0] if all_residuals else None
    outliers = residual_analysis.score_outliers(fit_result, residuals)
    scores = residuals if residuals and residual_analysis.has_outlier_scores(model, residuals) else None
    if outliers:
        nan_column = np.full(len(outliers.score), np.nan)
        z, weight = (scores.z, scores.weight) if scores else (nan_column, nan_column)
        weighted_outliers = residual_analysis.prepend_weight_columns(outliers, z, weight)
        write_outliers(weighted_outliers, output_directory / "outliers.csv")
    _write_fit_figures(fit_result, residuals, outliers if scores else None, output_directory)
    return build_fit_json(fit_result)


def _iter_summary_blocks(fit_result: FittedModel) -> Iterator[list[CsvColumn]]:
    for estimate in fit_result.estimates:
        yield [fit_result.list_element_names(estimate), estimate.mode.ravel(), estimate.sd.ravel()]


def _iter_residual_blocks(all_residuals: Sequence[Residuals]) -> Iterator[list[CsvColumn]]:
    for residuals in all_residuals:
        names = [residuals.node.name] * residuals.node.size, format_element_labels(residuals.node.plates)
        values = residuals.observed_values, residuals.centre, residuals.residual
        yield [*names, *values, residuals.z, residuals.weight]


def _write_fit_figures(
    fit_result: FittedModel, residuals: Residuals | None, outliers: Outliers | None, output_directory: Path
) -> None:
    from pgmcli.report.figures.images import draw_images
    from pgmcli.report.map_estimate.figures import draw_fit_and_residuals, draw_influence
    from pgmcli.report.map_estimate.panels import build_reconstruction_panels

    model, is_failed = fit_result.model, bool(fit_result.failures)
    outlier_mask = outliers.flags if outliers else None
    if panels := build_reconstruction_panels(fit_result):
        draw_images(panels, output_directory / "image.png", is_failed)
    if residuals is None:
        return
    if residuals.node is select_plot_node(model) and (
        fit_plot := build_fit_plot(model, LaplaceCurvePosterior(fit_result), outlier_mask)
    ):
        write_fit_table(fit_plot, output_directory / "fit.csv")
        draw_fit_and_residuals(fit_plot, residuals, output_directory / "fit.png", is_failed)
    if residuals.loss and residuals.loss.family is not Normal and np.isfinite(residuals.z).any():
        path = output_directory / "influence.png"
        draw_influence(residuals.loss, residuals.z, outlier_mask, path, is_failed)
