"""Applies and checks the options common to the command line and the Python API. Imports no heavy library."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from pgmcli.errors import InputError

if TYPE_CHECKING:
    from pgmcli.spec.records import Overrides

PLOT_FORMATS = ("png", "pdf", "svg")


def override_sampler(overrides: Overrides, **settings: str | float | None) -> Overrides:
    """Return `overrides` with the sampler `settings` that are not None."""
    explicit_settings = {key: value for key, value in settings.items() if value is not None}
    return replace(overrides, sampler={**overrides.sampler, **explicit_settings})


def reject_network_overrides(path: Path, *overrides: object, hint: str = "") -> None:
    if any(overrides):
        message = f"--set, --data and --data-dir apply only to a YAML spec, but `{path}` is a network file"
        raise InputError(message, hint=hint)
