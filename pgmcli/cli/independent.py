import click

from pgmcli.cli.options import SpecOptions, print_json, spec_options


@click.command()
@spec_options
@click.argument("a")
@click.argument("b")
@click.option("--given", multiple=True, metavar="NODE", help="A node to condition on. May be repeated.")
def independent(options: SpecOptions, a: str, b: str, given: tuple[str, ...]) -> None:
    """Test whether the graph implies that two nodes are independent.

    SPEC may also be a .bif, .xmlbif or .uai file.

    \b
    Example:
      pgm independent specs/line.yaml slope intercept --given y
    """
    from pgmcli.api.independent import check_independence
    from pgmcli.report.text.formatting import sanitise_text

    result = check_independence(options.spec, options.overrides, a, b, given)
    if options.as_json:
        print_json({"independent": result.open_path is None, "path": result.open_path, "notes": result.notes})
        return
    condition = f" given {', '.join(result.conditioning_set)}" if result.conditioning_set else ""
    if result.open_path is None:
        lines = [f"{a} and {b} are independent{condition}."]
    else:
        path = " ".join(result.open_path)
        lines = [f"{a} and {b} are not independent{condition}. This path is open:", f"  {path}"]
    click.echo("\n".join(map(sanitise_text, [*lines, *result.notes])))
