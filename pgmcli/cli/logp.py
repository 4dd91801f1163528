from pathlib import Path

import click

from pgmcli.cli.options import PATH_TYPE, SpecOptions, parse_assignments, print_json, spec_options
from pgmcli.errors import COMMAND_LINE_STYLE, ExitStatus


@click.command()
@spec_options
@click.argument("values", nargs=-1, callback=parse_assignments, metavar="[NODE=VALUE]...")
@click.option("--at", "point_file", type=PATH_TYPE, metavar="FILE.json", help="Read the values from a file.")
def logp(options: SpecOptions, values: dict[str, str], point_file: Path | None) -> ExitStatus:
    """Print the joint log density at one point, node by node.

    \b
    Example:
      pgm logp specs/line.yaml intercept=1 slope=0.5
    """
    from pgmcli.api.logp import evaluate_log_density
    from pgmcli.failures.formatting import format_failures, serialise_failures
    from pgmcli.frontend import load_model

    model = load_model(options.spec, options.overrides)
    result = evaluate_log_density(model, values, point_file, COMMAND_LINE_STYLE)
    terms, failures = result.terms, result.failures
    total = sum(terms.values())
    if options.as_json:
        print_json({"logp": total, "terms": terms} | (serialise_failures(failures) if failures else {}))
    else:
        width = max(map(len, ["total", *terms]))
        for name, term in [*terms.items(), ("total", total)]:
            click.echo(f"{name:<{width}}  {term:18.10g}")
    for message in format_failures(failures):
        click.echo(f"not to be trusted: {message}", err=True)
    return ExitStatus.UNTRUSTED if failures else ExitStatus.TRUSTED
