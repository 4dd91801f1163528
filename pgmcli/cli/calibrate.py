from functools import partial
from pathlib import Path

import click

from pgmcli.api.options import override_sampler
from pgmcli.cli.options import SpecOptions, out_option, print_json, spec_options
from pgmcli.cli.startup import configure_process
from pgmcli.errors import ExitStatus

replicates_option = partial(click.option, type=click.IntRange(10, 100_000), default=100)


@click.command()
@spec_options
@replicates_option("--replicates", metavar="N", help="Data sets to draw and fit.  [default: 100]")
@out_option("results/<spec>-calibration")
@click.option("--method", metavar="M", help="auto, emcee, nuts, laplace or vi.")
@click.option("--max-time", metavar="S", help="Timeout of each fit, in seconds.  [default: 600]")
@click.option("--no-plots", is_flag=True, help="Skip the figure.")
def calibrate(
    options: SpecOptions, replicates: int, out: Path | None, no_plots: bool, **settings: str | None
) -> ExitStatus:
    """Check the posterior's coverage of the true values in simulated data.

    \b
    Example:
      pgm calibrate specs/outliers.yaml --replicates 200
    """
    from pgmcli.runtime.libraries import import_emcee_without_stats

    import_emcee_without_stats()
    from pgmcli.api.calibrate import run_calibration
    from pgmcli.report.terminal import lines
    from pgmcli.report.terminal.progress import show_progress_bar

    overrides = override_sampler(options.overrides, **settings)
    with show_progress_bar() as progress:
        directory, run_json = run_calibration(
            options.spec, overrides, out, replicates, options.jobs, progress, not no_plots, configure_process
        )
    if options.as_json:
        print_json(run_json)
    else:
        status = "NOT calibrated" if run_json["reasons"] else "No sign of miscalibration"
        style = lines.RED if run_json["reasons"] else lines.GREEN
        heading = [lines.StyledLine(f"{status}, in {replicates:,} replicates", style)]
        rows = [
            (name, "uniform" if is_uniform else "NOT uniform")
            for name, is_uniform in run_json["uniform"].items()
        ]
        rank_table = lines.format_table(("name", "ranks"), rows, "<<") if rows else []
        paths = lines.format_output_paths(directory, run_json["files"])
        lines.print_sections([heading, rank_table, paths])
    lines.print_problems(run_json["notes"], run_json["reasons"])
    return ExitStatus.UNTRUSTED if run_json["reasons"] else ExitStatus.TRUSTED
