import shlex
from pathlib import Path

import click

from pgmcli.cli.options import PATH_TYPE, handle_errors


def _complete_template(context: click.Context, parameter: click.Parameter, prefix: str) -> list[str]:
    from pgmcli.api.templates import find_templates

    return [name for name in find_templates() if name.startswith(prefix)]


@click.command()
@click.argument("template", required=False, shell_complete=_complete_template)
@click.argument("directory", required=False, type=PATH_TYPE, metavar="[DIR]")
@handle_errors
def new(template: str | None, directory: Path | None) -> None:
    """Copy a commented example spec and its data, as a template.

    With no TEMPLATE, list the templates. DIR defaults to the template's name. No file is overwritten.

    \b
    Examples:
      pgm new
      pgm new outliers my-fit
    """
    from pgmcli.api.templates import copy_template, read_template_titles
    from pgmcli.report.text.formatting import sanitise_text

    if template is None:
        titles = read_template_titles()
        width = max(map(len, titles))
        click.echo("\n".join(f"{name:<{width}}  {title}" for name, title in titles.items()))
    else:
        files = copy_template(template, directory or Path(template))
        lines = [*map(str, files), "", f"Next: pgm run {shlex.quote(str(files[0]))}"]
        click.echo("\n".join(map(sanitise_text, lines)))
