import click


@click.command()
def schema() -> None:
    """Print the JSON Schema of a spec, for an editor.

    \b
    Example:
      pgm schema > pgm.schema.json
    """
    from pgmcli.api.templates import format_schema

    click.echo(format_schema(), nl=False)
