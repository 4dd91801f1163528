"""Defines the options shared by commands that take a spec, and maps errors to exit statuses."""

import functools
import json
import math
import shlex
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from pgmcli.api.options import override_sampler
from pgmcli.errors import ExitStatus, diagnose_exception
from pgmcli.runtime.resources import resolve_job_count

if TYPE_CHECKING:
    from pgmcli.spec.records import Overrides

MAX_INDENTED_ENTRIES = 10_000  # indentation requires the slow JSON encoder
PATH_TYPE = click.Path(path_type=Path)
Command = Callable[..., ExitStatus | None]


@dataclass(frozen=True)
class SpecOptions:
    spec: Path
    data: dict[str, str]
    data_dir: Path | None
    node_overrides: dict[str, str]
    seed: str | None
    allow_python: bool
    jobs: int
    as_json: bool

    @property
    def overrides(self) -> Overrides:
        from pgmcli.spec.records import Overrides  # lazy: a network file does not need `pgmcli.spec`

        files = {name: Path(file) for name, file in self.data.items()}
        overrides = Overrides(files, self.data_dir, self.node_overrides, {}, self.allow_python)
        return override_sampler(overrides, seed=self.seed)

    def format_run_command(self) -> str:
        args = ["pgm", "run", str(self.spec), *(["--data-dir", str(self.data_dir)] if self.data_dir else [])]
        for option, assignments in (("--data", self.data), ("--set", self.node_overrides)):
            args += [arg for name, value in assignments.items() for arg in (option, f"{name}={value}")]
        return shlex.join(args + ["--allow-python"] * self.allow_python)


def parse_assignments(_: click.Context, parameter: click.Parameter, items: Iterable[str]) -> dict[str, str]:
    assignments: dict[str, str] = {}
    for item in items:
        name, value = (token.strip() for token in item.partition("=")[::2])
        if not name or not value:
            raise click.BadParameter(f"`{item}` is not of the form {(parameter.metavar or '').strip('[.]')}")
        if name in assignments:
            raise click.BadParameter(f"`{name}` is given twice")
        assignments[name] = value
    return assignments


def out_option(default: str) -> Callable[[Command], Command]:
    help_text = f"Output directory.  [default: {default}]"
    return click.option("--out", type=PATH_TYPE, metavar="DIR", help=help_text)


mapping_option = functools.partial(click.option, multiple=True, callback=parse_assignments)
path_option = functools.partial(click.option, type=PATH_TYPE)
jobs_option = click.option(
    "--jobs", type=click.IntRange(min=1), metavar="N", help="Number of cores to use.  [default: all]"
)
python_option = click.option(
    "--allow-python", is_flag=True, help="Let the spec's `functions` run Python code."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object.")
_OPTIONS = (
    mapping_option("--data", metavar="NAME=FILE", help="Read a table from another file."),
    path_option("--data-dir", metavar="DIR", help="Directory of the data files, matched by base name."),
    mapping_option(
        "--set", "node_overrides", metavar="NODE=EXPRESSION", help="Override a node's distribution or value."
    ),
    click.option("--seed", metavar="N", help="Random seed.  [default: the spec's, or 0]"),
    jobs_option,
    python_option,
    json_option,
)


def spec_options(command: Command) -> Command:
    """Pass a `SpecOptions` to `command`, and convert its result or exception to an exit status."""

    @handle_errors
    @functools.wraps(command)
    def wrapper(**kwargs: Any) -> ExitStatus | None:
        kwargs["jobs"] = resolve_job_count(kwargs["jobs"])
        options = SpecOptions(**{field.name: kwargs.pop(field.name) for field in fields(SpecOptions)})
        return command(options, **kwargs)

    command_parameters = wrapper.__dict__.pop("__click_params__", [])
    for option in reversed(_OPTIONS):
        option(wrapper)
    wrapper.__dict__["__click_params__"] += command_parameters
    return click.argument("spec", type=PATH_TYPE)(wrapper)


def handle_errors(command: Command) -> Command:
    """Make `command` exit with the status that it returns, or print its exception as diagnostics."""

    @functools.wraps(command)
    def wrapper(**kwargs: Any) -> None:
        try:
            status = command(**kwargs) or ExitStatus.TRUSTED
        except BrokenPipeError:
            raise  # Click exits without a message
        except (Exception, KeyboardInterrupt) as error:
            diagnostics, status = diagnose_exception(error)
            for diagnostic in diagnostics:
                click.echo(str(diagnostic), err=True)
            if kwargs.get("as_json"):
                print_json({"errors": [diagnostic.to_json() for diagnostic in diagnostics]})
        sys.exit(int(status))

    return wrapper


def print_json(result: dict[str, Any]) -> None:
    is_large = any(isinstance(value, dict) and len(value) > MAX_INDENTED_ENTRIES for value in result.values())
    click.echo(json.dumps(_replace_nonfinite(result), indent=None if is_large else 2))


def _replace_nonfinite(value: Any) -> Any:
    """Replace infinities and NaN in `value` with None, since JSON cannot represent them."""
    if isinstance(value, dict):
        return {
            key: item if type(item) is float and item - item == 0 else _replace_nonfinite(item)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [_replace_nonfinite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
