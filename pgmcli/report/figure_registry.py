"""Register the figures of a run, and write them and report.html to the output directory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

from pgmcli.infer.pipeline import InferenceResult
from pgmcli.infer.summary import Summary
from pgmcli.report.curves.bands import FitPlot, SampledCurvePosterior, build_fit_plot, write_fit_table
from pgmcli.report.curves.covariates import has_plot_outlier_scores
from pgmcli.results.record import RunRecord

Section = Literal["estimates", "fit", "diagnostics"]
FigureWriter = Callable[[Path], None]
FigureFactory = Callable[[InferenceResult, FitPlot | None], FigureWriter | None]


@dataclass(frozen=True)
class FigureSpec:
    section: Section  # of report.html
    caption: str
    make_writer: FigureFactory


FIGURES: dict[str, FigureSpec] = {}  # keyed by file stem


def register_figure(stem: str, section: Section, caption: str) -> Callable[[FigureFactory], FigureFactory]:
    """Register a function that returns the writer of figure `stem`, or None if it does not apply."""

    def register_factory(make_writer: FigureFactory) -> FigureFactory:
        assert stem not in FIGURES, f"figure `{stem}` is already registered"
        FIGURES[stem] = FigureSpec(section, caption, make_writer)
        return make_writer

    return register_factory


def list_figure_files(plot_format: str | None) -> list[str]:
    if plot_format is None:
        return []
    return [*(f"{stem}.{plot_format}" for stem in FIGURES), "fit.csv", "graph.svg", "report.html"]


def write_figures(
    solution: InferenceResult,
    run: RunRecord,
    summaries: Sequence[Summary],
    output_directory: Path,
    plot_format: str,
) -> None:
    """Write all figures and report.html. `summaries` are those of the primary parameters."""
    from pgmcli.report.diagram.outline import build_diagram
    from pgmcli.report.diagram.write import write_diagram
    from pgmcli.report.figures.common.mpl import save_copy_to
    from pgmcli.report.html.render import MEDIA_TYPES, ReportImage, write_html_report

    graph_path = output_directory / "graph.svg"
    write_diagram(build_diagram(solution.recoverer.plan.model), graph_path)
    caption = "The graph. Shaded nodes are observed, and nodes inside a plate are repeated."
    images = [ReportImage(graph_path, "model", caption)]
    if fit_plot := _build_posterior_fit_plot(solution):
        write_fit_table(fit_plot, output_directory / "fit.csv")
    with TemporaryDirectory() as temp_directory:
        for stem, figure_spec in FIGURES.items():
            if writer := figure_spec.make_writer(solution, fit_plot):
                path = output_directory / f"{stem}.{plot_format}"
                if path.suffix in MEDIA_TYPES:
                    writer(image_path := path)
                else:  # HTML cannot embed a PDF as an image
                    with save_copy_to(image_path := Path(temp_directory, f"{stem}.png")):
                        writer(path)
                images.append(ReportImage(image_path, figure_spec.section, figure_spec.caption))
        write_html_report(solution, run, summaries, fit_plot, images, output_directory / "report.html")


def _build_posterior_fit_plot(solution: InferenceResult) -> FitPlot | None:
    posterior, model = solution.posterior, solution.recoverer.plan.model
    if not posterior.primary:
        return None
    outlier_mask = posterior.outliers.flags if posterior.outliers and has_plot_outlier_scores(model) else None
    return build_fit_plot(model, SampledCurvePosterior(solution.recoverer, solution.points), outlier_mask)


@register_figure("corner", "estimates", "The posterior of each parameter, and of each pair.")
def _make_corner_writer(solution: InferenceResult, fit_plot: FitPlot | None) -> FigureWriter | None:
    from pgmcli.report.figures.corner import draw_corner

    return partial(draw_corner, solution.posterior) if solution.posterior.primary else None


@register_figure("trace", "diagnostics", "The trace of each chain. Converged chains overlap, with no trend.")
def _make_trace_writer(solution: InferenceResult, fit_plot: FitPlot | None) -> FigureWriter | None:
    from pgmcli.report.figures.trace import draw_trace

    return partial(draw_trace, solution.posterior) if solution.posterior.primary else None


@register_figure("fit", "fit", "The data, with the posterior of the curve.")
def _make_fit_writer(solution: InferenceResult, fit_plot: FitPlot | None) -> FigureWriter | None:
    from pgmcli.report.figures.fit import draw_fit

    return partial(draw_fit, fit_plot, is_failed=solution.posterior.status == "failed") if fit_plot else None


@register_figure("image", "fit", "The data and the posterior, as images.")
def _make_image_writer(solution: InferenceResult, fit_plot: FitPlot | None) -> FigureWriter | None:
    from pgmcli.report.figures.images import build_image_panels, draw_images

    panels = build_image_panels(solution.recoverer.plan.model, solution.posterior)
    return partial(draw_images, panels, is_failed=solution.posterior.status == "failed") if panels else None
