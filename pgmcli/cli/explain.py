import click

from pgmcli.cli.options import SpecOptions, print_json, spec_options


@click.command()
@spec_options
@click.option("--latex", is_flag=True, help="Print only the joint density, as LaTeX.")
def explain(options: SpecOptions, latex: bool) -> None:
    """Show the factorised joint, what is integrated out, and the sampler.

    \b
    Example:
      pgm explain specs/errors-in-x-and-y.yaml
    """
    from pgmcli.api.explain import explain_spec
    from pgmcli.report.text.explanation import explain_as_json, explain_as_latex, explain_as_text

    result = explain_spec(options.spec, options.overrides, options.jobs)
    model, plan, sampler, solver = result.model, result.plan, result.sampler, result.solver
    if options.as_json:
        latex_entry = {"latex": explain_as_latex(model)} if latex else {}
        print_json(explain_as_json(model, plan, sampler, solver) | latex_entry)
    else:
        click.echo(explain_as_latex(model) if latex else explain_as_text(model, plan, sampler, solver))
