from dataclasses import replace
from pathlib import Path

import click

from pgmcli.cli.options import SpecOptions, out_option, parse_assignments, print_json, spec_options


def _parse_sizes(context: click.Context, option: click.Parameter, items: tuple[str, ...]) -> dict[str, int]:
    sizes = parse_assignments(context, option, items)
    return {name: click.IntRange(min=1)(size, option, context) for name, size in sizes.items()}


@click.command()
@spec_options
@out_option("results/<spec>-simulated")
@click.option(
    "--size", multiple=True, callback=_parse_sizes, metavar="PLATE=N", help="Resample a table to N rows."
)
@click.option("--no-plots", is_flag=True, help="Skip the figure.")
def simulate(options: SpecOptions, out: Path | None, size: dict[str, int], no_plots: bool) -> None:
    """Simulate a data set from the model, and save the true values.

    \b
    Example:
      pgm simulate specs/outliers.yaml --size points=500 --out fake
      pgm run specs/outliers.yaml --data-dir fake
    """
    from pgmcli.api.simulate import simulate_data
    from pgmcli.report.terminal.lines import StyledLine, format_output_paths, print_problems, print_sections

    output = simulate_data(options.spec, options.overrides, out, size, not no_plots)
    if options.as_json:
        print_json(output.run_json)
    else:
        data = {name: str(file) for name, file in output.renamed_files.items()}
        fit_options = replace(options, data=data, data_dir=output.output_directory, node_overrides={})
        command = fit_options.format_run_command()
        hint_lines = [StyledLine("To fit the simulated data:"), StyledLine(f"  {command}")]
        print_sections([format_output_paths(output.output_directory, output.run_json["files"]), hint_lines])
    print_problems(output.run_json["notes"])
