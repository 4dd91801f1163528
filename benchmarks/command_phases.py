"""Execute one Python API statement for commands.py, and print its time per phase as JSON.

Usage: python benchmarks/command_phases.py STATEMENT
"""

import json
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from time import perf_counter
from typing import Any

PHASE_FUNCTIONS = {
    "load": ["pgmcli.api.model.Model.__init__", "pgmcli.api.model.Model._build_model"],
    "recovery": ["pgmcli.infer.pipeline._recover_posterior"],
    "diagnostics": ["pgmcli.api.run.summarise_nodes"],
    "writing": ["pgmcli.api.run.write_tables", "pgmcli.results.resume.RunDirectory.commit"],
    "graph and page": ["pgmcli.api.run.write_figures"],
    "fit plot": ["pgmcli.report.figure_registry._build_posterior_fit_plot"],
}
FIGURE_REGISTRY_NAME = "pgmcli.report.figure_registry.FIGURES"

phase_seconds: Counter[str] = Counter()


def wrap_with_timer(phase: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `function` to add its run time, excluding that of nested phases, to `phase`."""

    def call_with_timer(*args: Any, **kwargs: Any) -> Any:
        start_time, initial_total = perf_counter(), phase_seconds.total()
        try:
            return function(*args, **kwargs)
        finally:
            phase_seconds[phase] += perf_counter() - start_time - (phase_seconds.total() - initial_total)

    return call_with_timer


def instrument_phases() -> None:
    for phase, function_names in PHASE_FUNCTIONS.items():
        for function_name in function_names:
            owner_name, _, attribute = function_name.rpartition(".")
            setattr(resolve_name(owner_name), attribute, wrap_with_timer(phase, resolve_name(function_name)))
    figure_registry = resolve_name(FIGURE_REGISTRY_NAME)
    for stem, entry in figure_registry.items():
        figure_registry[stem] = replace(
            entry, make_writer=partial(make_timed_writer, f"{stem} plot", entry.make_writer)
        )


def make_timed_writer(phase: str, make_writer: Callable[..., Any], *args: Any) -> Any:
    writer = wrap_with_timer(phase, make_writer)(*args)
    return writer and wrap_with_timer(phase, writer)


def main(statement: str) -> None:
    load = wrap_with_timer("imports", resolve_name)("pgmcli:load")
    if ".run(" in statement:
        instrument_phases()
        if "plots=False" not in statement:
            wrap_with_timer("plot imports", resolve_name)("pgmcli.report.html.render")
    wrap_with_timer("other", exec)(statement, {"load": load, "json": json, "Path": Path})
    if (run_json_path := Path("out", "run.json")).exists():
        recorded_seconds = json.loads(run_json_path.read_text()).get("seconds", {})
        for phase in recorded_seconds.keys() & {"compile", "warmup", "sample"}:
            phase_seconds[phase] = recorded_seconds[phase]
            phase_seconds["other"] -= recorded_seconds[phase]
    print(json.dumps(phase_seconds))


if __name__ == "__main__":
    main(sys.argv[1])
