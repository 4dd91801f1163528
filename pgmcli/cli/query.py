from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from pgmcli.api.options import reject_network_overrides
from pgmcli.cli.options import PATH_TYPE, SpecOptions, mapping_option, print_json, spec_options
from pgmcli.errors import InputError

if TYPE_CHECKING:
    from pgmcli.api.query import QueryPosterior

BAR_WIDTH = 20
EVIDENCE_HINT = "specify evidence with `--given NODE=STATE`"


@click.command()
@spec_options
@click.argument("nodes", nargs=-1, metavar="[NODE]...")
@mapping_option("--given", metavar="NODE=STATE", help="Add to the evidence.")
@click.option("--evidence", type=PATH_TYPE, metavar="FILE.evid", help="Read evidence from a UAI file.")
@click.option("--map", "find_map", is_flag=True, help="Find the most probable state of all unobserved nodes.")
def query(
    options: SpecOptions, nodes: tuple[str, ...], given: dict[str, str], evidence: Path | None, find_map: bool
) -> None:
    """Print exact probabilities in a discrete network.

    SPEC may also be a .bif, .xmlbif or .uai file. NODE is a node or one element, such as spin[5,5];
    with none, all unobserved nodes are shown.

    \b
    Examples:
      pgm query specs/student.yaml intelligence --given grade=C
      pgm query asia.bif --given xray=yes --map
    """
    from pgmcli.api.query import QueryRequest, load_spec_network, run_query
    from pgmcli.discrete.formats import is_network_file, read_network
    from pgmcli.report.terminal.lines import print_problems

    query_request = QueryRequest(nodes, given, evidence, find_map)
    if is_network_file(options.spec):
        overrides = options.node_overrides, options.data, options.data_dir
        reject_network_overrides(options.spec, *overrides, hint=EVIDENCE_HINT)
        named_network = read_network(options.spec).named_network
        hint = "query fewer nodes, add evidence, or write the network as a spec and sample it with `pgm run`"
    else:
        if evidence:
            message = "--evidence uses the variable indices of a network file, which a YAML spec lacks"
            raise InputError(message, hint=EVIDENCE_HINT)
        hint = f"sample it with `{options.format_run_command()}`"
        hint += ", with the evidence `observed` in the spec" if given else ""
        named_network = load_spec_network(options.spec, options.overrides, query_request, hint)
    print_problems(named_network.notes)
    result = run_query(named_network, query_request, hint)
    posterior = result.posterior
    if options.as_json:
        print_json((vars(posterior) if posterior else {}) | ({"map": result.mode} if find_map else {}))
    else:
        sections = [_format_posterior(posterior)] if posterior else []
        if result.mode is not None:
            sections.append(_align_columns([("node", "most probable joint state"), *result.mode.items()]))
        click.echo("\n\n".join("\n".join(lines) for lines in sections))
    if posterior and posterior.log_evidence is None:
        reason = "the normaliser is unknown or exceeds the table size limit"
        click.echo(f"no probability of the evidence: {reason}", err=True)


def _format_posterior(posterior: QueryPosterior) -> Iterator[str]:

    rows = [("node", "state", "probability")]
    for name, marginal in posterior.marginals.items():
        for index, (state, probability) in enumerate(marginal.items()):
            text = f"{probability:.3e}" if 0 < probability < 1e-4 else f"{probability:.6f}"
            rows.append(("" if index else name, state, f"{text:<11}  {'#' * round(BAR_WIDTH * probability)}"))
    if posterior.marginals:
        yield from _align_columns(rows)
        yield ""
    totals = {"log Z": posterior.log_z, "log P(evidence)": posterior.log_evidence}
    total_rows = [(name, f"{round(x, 9) + 0.0:.10g}") for name, x in totals.items() if x is not None]
    yield from _align_columns(total_rows)


def _align_columns(rows: list[tuple[str, str]] | list[tuple[str, str, str]]) -> Iterator[str]:
    from pgmcli.report.text.formatting import sanitise_text

    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths, strict=False)).rstrip() for row in rows)
    return (line if line.isprintable() else sanitise_text(line) for line in lines)
