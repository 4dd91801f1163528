from pathlib import Path
from typing import Any

import click

from pgmcli.cli.options import PATH_TYPE, SpecOptions, print_json, spec_options
from pgmcli.errors import ExitStatus


@click.command()
@spec_options
@click.option("--marginalise", multiple=True, metavar="NODE", help="Integrate this node out first.")
@click.option("--out", type=PATH_TYPE, metavar="DIR", help="Write tables and figures to this directory.")
def fit(options: SpecOptions, marginalise: tuple[str, ...], out: Path | None) -> ExitStatus:
    """Find the mode, with standard deviations from its curvature.

    \b
    Example:
      pgm fit specs/student-t.yaml --out results/fit
    """
    from pgmcli.api.fit import fit_model
    from pgmcli.failures.formatting import format_failures, serialise_failures
    from pgmcli.frontend import load_model
    from pgmcli.report.terminal.lines import print_problems

    output = fit_model(load_model(options.spec, options.overrides), marginalise, out, options.jobs)
    map_estimate = output.map_estimate
    if options.as_json:
        result: dict[str, Any] = {"mode": {}, "sd": {}, "logp": map_estimate.log_density}
        for estimate in map_estimate.estimates:
            names = map_estimate.list_element_names(estimate)
            result["mode"].update(zip(names, estimate.mode.tolist(), strict=True))
            result["sd"].update(zip(names, estimate.sd.tolist(), strict=True))
        print_json(result | serialise_failures(map_estimate.failures) | {"notes": list(map_estimate.notes)})
    else:
        from pgmcli.report.terminal.fit import print_fit

        print_fit(map_estimate, out, output.files)
    print_problems(map_estimate.notes, format_failures(map_estimate.failures))
    return ExitStatus.UNTRUSTED if map_estimate.failures else ExitStatus.TRUSTED
