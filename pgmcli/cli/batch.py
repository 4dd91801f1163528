from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from pgmcli.cli.options import PATH_TYPE, SpecOptions, out_option, path_option, print_json, spec_options
from pgmcli.cli.run import run_options
from pgmcli.cli.startup import configure_process
from pgmcli.errors import ExitStatus

if TYPE_CHECKING:
    from pgmcli.api.batch.run import BatchResult

MAX_PRINTED_FAILURES = 20


@click.command()
@spec_options
@click.argument("files", nargs=-1, type=PATH_TYPE, metavar="[FILE]...")
@click.option("--by", "column", metavar="COLUMN", help="Fit each group of rows of the first table.")
@path_option("--with", "override_table_path", metavar="TABLE", help="Per-fit values of fixed nodes.")
@out_option("results/<spec>-batch")
@click.option("--scheduler", metavar="ADDRESS", help="Fit on this Dask cluster.")
@run_options
def batch(
    options: SpecOptions, files: tuple[Path, ...], column: str | None, out: Path | None, **settings: Any
) -> ExitStatus:
    """Fit each FILE as the spec's first table, or fit each group of that table's rows.

    \b
    Examples:
      pgm batch spec.yaml objects/*.csv
      pgm batch spec.yaml --by galaxy --with distances.csv
    """
    if bool(files) == (column is not None):
        raise click.UsageError("specify either FILEs or --by COLUMN")
    from pgmcli.api.batch.records import BatchRequest
    from pgmcli.api.batch.run import run_batch
    from pgmcli.report.terminal.lines import print_problems
    from pgmcli.report.terminal.progress import show_progress_bar

    directory = out or Path("results", f"{options.spec.stem}-batch")
    request = BatchRequest(
        options.spec, files=files, group_column=column, out=directory, jobs=options.jobs, **settings
    )
    request = replace(request, is_default_out=out is None)
    with show_progress_bar() as progress:
        output = run_batch(request, configure_process, progress, lambda note: print_problems([note]))
    if options.as_json:
        print_json(output.run_json)
    else:
        _print_summary(output)
    print_problems([], _format_failures(output))
    return output.status


def _print_summary(output: BatchResult) -> None:
    from pgmcli.report.terminal.lines import GREEN, RED, StyledLine, format_output_paths, print_sections

    results = output.results.values()
    counts = Counter(result.status for result in results)
    text = f"{len(results):,} fit{'s' * (len(results) > 1)}: "
    text += ", ".join(f"{count:,} {status}" for status, count in counts.items())
    if skipped_count := sum(result.is_skipped for result in results):
        text += f" ({skipped_count:,} already up to date)"
    paths = format_output_paths(output.output_directory, output.run_json["files"])
    print_sections([[StyledLine(text, RED if output.status else GREEN)], paths])


def _format_failures(output: BatchResult) -> list[str]:
    failed_fits = {name: fit for name, fit in output.results.items() if fit.exit_status}
    messages = [f"{name}: {'; '.join(fit.failures)}" for name, fit in failed_fits.items()]
    if (omitted_count := len(messages) - MAX_PRINTED_FAILURES) > 0:
        messages[MAX_PRINTED_FAILURES:] = [f"{omitted_count:,} more fits failed; see batch.csv"]
    return messages
