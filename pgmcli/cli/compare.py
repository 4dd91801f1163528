from pathlib import Path

import click

from pgmcli.cli.options import PATH_TYPE, handle_errors, jobs_option, json_option, print_json, python_option
from pgmcli.errors import ExitStatus
from pgmcli.runtime.resources import resolve_job_count


@click.command()
@click.argument("results", type=PATH_TYPE, nargs=-1, required=True)
@jobs_option
@python_option
@json_option
@handle_errors
def compare(results: tuple[Path, ...], jobs: int | None, allow_python: bool, as_json: bool) -> ExitStatus:
    """Compare fitted models by leave-one-out prediction and by evidence.

    \b
    Example:
      pgm compare results/line results/curve
    """

    from pgmcli.api.compare import compare_models
    from pgmcli.report.terminal.lines import print_problems

    models = [scores.to_json() for scores in compare_models(results, allow_python, resolve_job_count(jobs))]
    if as_json:
        print_json({"models": models})
    else:
        from pgmcli.report.terminal.comparison import print_comparison

        print_comparison(models)
    for model in models:
        print_problems(*([f"{model['name']}: {line}" for line in model[key]] for key in ("notes", "reasons")))
    return ExitStatus.UNTRUSTED if any(model["reasons"] for model in models) else ExitStatus.TRUSTED
