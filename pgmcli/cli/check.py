import click

from pgmcli.cli.options import SpecOptions, print_json, spec_options


@click.command()
@spec_options
def check(options: SpecOptions) -> None:
    """Find every error in a spec and its data, without sampling.

    \b
    Example:
      pgm check specs/line.yaml
    """
    from pgmcli.frontend import load_model
    from pgmcli.report.terminal.lines import print_problems

    model = load_model(options.spec, options.overrides)
    print_problems(model.scope.notes)
    if options.as_json:
        print_json({"errors": []})
    else:
        click.echo(f"{options.spec}: no errors in {len(model.nodes):,} node{'s' * (len(model.nodes) > 1)}")
