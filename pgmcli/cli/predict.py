from pathlib import Path
from typing import Any

import click

from pgmcli.cli import options
from pgmcli.errors import ExitStatus
from pgmcli.runtime.resources import resolve_job_count


@click.command()
@click.argument("results", type=options.PATH_TYPE)
@options.mapping_option("--data", required=True, metavar="NAME=FILE", help="New rows for a table.")
@options.out_option("RESULTS/predict-FILE")
@click.option("--seed", type=click.IntRange(min=0), metavar="N", help="Random seed.  [default: the fit's]")
@options.jobs_option
@options.python_option
@options.json_option
@options.handle_errors
def predict(
    results: Path, data: dict[str, str], jobs: int | None, as_json: bool, **kwargs: Any
) -> ExitStatus:
    """Predict the observed nodes of new rows, from a results directory.

    \b
    Example:
      pgm predict results/line --data points=new.csv --out results/new
    """

    from pgmcli.api.predict import PREDICTIONS_FILE, predict_rows
    from pgmcli.report.terminal.lines import print_problems

    files = {name: Path(file) for name, file in data.items()}
    directory, run_json = predict_rows(results, files, jobs=resolve_job_count(jobs), **kwargs)
    print_problems(run_json["notes"], run_json["reasons"])
    if as_json:
        options.print_json(run_json)
    else:
        draw_count = run_json["chains"] * run_json["draws"]
        counts = f"{draw_count:,} draws for each of {run_json['cells']:,} elements"
        click.echo(f"Wrote {directory / PREDICTIONS_FILE}: {counts}")
    return ExitStatus.UNTRUSTED if run_json["status"] == "failed" else ExitStatus.TRUSTED
