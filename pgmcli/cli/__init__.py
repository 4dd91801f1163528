"""Defines the `pgm` command. Each subcommand imports its implementation lazily, so `--help` is fast."""

import click

from pgmcli import __version__
from pgmcli.cli.batch import batch
from pgmcli.cli.calibrate import calibrate
from pgmcli.cli.check import check
from pgmcli.cli.compare import compare
from pgmcli.cli.explain import explain
from pgmcli.cli.fit import fit
from pgmcli.cli.graph import graph
from pgmcli.cli.independent import independent
from pgmcli.cli.logp import logp
from pgmcli.cli.new import new
from pgmcli.cli.predict import predict
from pgmcli.cli.query import query
from pgmcli.cli.run import run
from pgmcli.cli.schema import schema
from pgmcli.cli.simulate import simulate
from pgmcli.cli.startup import configure_process, exit_process

COMMANDS = [new, run, batch, simulate, calibrate, fit, predict, compare]
COMMANDS += [graph, check, explain, independent, logp, query, schema]


@click.group(commands=COMMANDS, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="pgm")
def pgm() -> None:
    """Compile a graphical model written in YAML, and sample it until it converges.

    \b
    Exit status:
      0  success, and the result is reliable
      1  a bug in pgm, or a system error
      2  the spec, the data or the command line is invalid
      3  the result is unreliable, and is marked as failed
      4  an `expect` failed
    """


def main() -> None:
    configure_process()
    try:
        pgm(prog_name="pgm")
    except SystemExit as system_exit:
        exit_process(system_exit.code if isinstance(system_exit.code, int) else 1)
