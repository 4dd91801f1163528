from pathlib import Path

import click

from pgmcli.cli.options import SpecOptions, path_option, print_json, spec_options


@click.command()
@spec_options
@path_option(
    "-o", "--out", metavar="FILE", help="A .svg, .png, .pdf, .dot, .mmd or .tex file.  [default: <spec>.svg]"
)
def graph(options: SpecOptions, out: Path | None) -> None:
    """Draw the plate diagram.

    SPEC may also be a .bif, .xmlbif or .uai file.

    \b
    Example:
      pgm graph specs/outliers.yaml -o model.pdf
    """
    from pgmcli.api.graph import draw_graph

    output_path = draw_graph(options.spec, options.overrides, out)
    if options.as_json:
        print_json({"file": str(output_path)})
    else:
        click.echo(f"The diagram is in {output_path}")
