import functools
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from pgmcli.api.options import PLOT_FORMATS, override_sampler
from pgmcli.cli.options import Command, SpecOptions, out_option, print_json, spec_options
from pgmcli.errors import ExitStatus

if TYPE_CHECKING:
    from pgmcli.spec.records import Overrides


def run_options(command: Command) -> Command:
    """Add the sampling options, and pass `command` the overrides, the plot format or None, and `resume`."""

    @click.option("--method", metavar="M", help="auto, emcee, nuts, gibbs, exact, laplace or vi.")
    @click.option("--ess", metavar="N", help="Target effective sample size.  [default: 1000]")
    @click.option("--max-time", metavar="S", help="Timeout in seconds.  [default: 600]")
    @click.option("--no-plots", is_flag=True, help="Skip the figures.")
    @click.option("--plot-format", type=click.Choice(PLOT_FORMATS), default="png", show_default=True)
    @click.option("--resume", is_flag=True, help="Resume an interrupted run, or extend it to a higher --ess.")
    @functools.wraps(command)
    def wrapper(options: SpecOptions, no_plots: bool, plot_format: str, **kwargs: Any) -> ExitStatus | None:
        settings = {name: kwargs.pop(name) for name in ("method", "ess", "max_time")}
        overrides = override_sampler(options.overrides, **settings)
        return command(options, overrides=overrides, plot_format=None if no_plots else plot_format, **kwargs)

    return wrapper


@click.command()
@spec_options
@out_option("results/<spec>")
@run_options
def run(
    options: SpecOptions, out: Path | None, overrides: Overrides, plot_format: str | None, resume: bool
) -> ExitStatus:
    """Sample the posterior, and write a results directory.

    \b
    Example:
      pgm run specs/outliers.yaml --ess 4000
    """
    from pgmcli.runtime.libraries import import_emcee_without_stats

    import_emcee_without_stats()
    from pgmcli.api.run import run_spec
    from pgmcli.report.terminal.lines import print_problems
    from pgmcli.report.terminal.progress import show_progress_bar
    from pgmcli.report.terminal.run import print_results

    with show_progress_bar() as progress:
        output = run_spec(options.spec, overrides, out, plot_format, options.jobs, progress, resume)
    if options.as_json:
        print_json(output.run_json)
    else:
        files = output.run_json["files"]
        print_results(output.record, output.primary_summaries, output.output_directory, files)
    print_problems(output.record.posterior.notes, output.failures)
    return output.status
