"""Formats failures from their message templates.

A template takes the fields of a `Failure`. `{option:max_time}` or `{option:method=emcee}` names an option.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from pgmcli.errors import COMMAND_LINE_STYLE, OptionStyle, join_names
from pgmcli.failures import Failure, optimisation, prediction, sampling

TEMPLATES = sampling.TEMPLATES | optimisation.TEMPLATES | prediction.TEMPLATES


def format_failures(failures: Iterable[Failure], style: OptionStyle = COMMAND_LINE_STYLE) -> tuple[str, ...]:
    return tuple(_format_failure(failure, style) for failure in failures)


def serialise_failures(failures: Sequence[Failure]) -> dict[str, Any]:
    """Return the `reasons` and `failures` keys of a JSON result: the messages, and their records."""
    return {"reasons": list(format_failures(failures)), "failures": list(map(Failure.to_json, failures))}


def _format_failure(failure: Failure, style: OptionStyle) -> str:
    parameters = join_names(failure.parameters) if failure.parameters else ""
    return TEMPLATES[failure.code].format_map(vars(failure) | {"parameters": parameters, "option": style})
