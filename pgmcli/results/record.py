"""Defines the records that a results directory is written from, and their conversion for storage."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pgmcli.expr.graph import Array
from pgmcli.infer.posterior import Posterior
from pgmcli.infer.summary import get_reported_draws
from pgmcli.labels import IntegerLabels
from pgmcli.results.identity import RunIdentity
from pgmcli.target.draws import NodeDraws


@dataclass(frozen=True)
class TableRecord:
    """The rows and columns of a table that the model used."""

    name: str
    labels: Sequence[str]
    columns: Mapping[str, Array | Sequence[str]]
    sha256: str
    headers: Sequence[str] = ()  # of all columns, including unused ones
    source_texts: Mapping[str, Sequence[str]] = field(default_factory=dict)  # of numeric label columns


@dataclass(frozen=True)
class ArrayRecord:
    name: str
    plates: tuple[str, ...]
    labels: tuple[Sequence[str], ...]
    values: Array  # NaN where missing or masked
    sha256: str


@dataclass(frozen=True)
class ObservationRecord:
    """The values of an observed node, NaN where missing."""

    name: str
    plates: tuple[str, ...]
    labels: tuple[Sequence[str], ...]
    values: Array


@dataclass(frozen=True)
class RunRecord:
    title: str
    identity: RunIdentity
    seed: int
    posterior: Posterior
    tables: tuple[TableRecord, ...]
    observations: tuple[ObservationRecord, ...]
    seconds: Mapping[str, float]  # by phase: load, compile, warmup, sample, and report so far
    arrays: tuple[ArrayRecord, ...] = ()
    functions: Mapping[str, Mapping[str, str]] = field(default_factory=dict)  # each file's path and sha256


def encode_stored_values(variable: NodeDraws) -> NDArray[Any]:
    """Return the draws of `variable`, as integers if it is discrete and the conversion is exact."""
    draws = get_reported_draws(variable)
    if not variable.is_discrete and variable.states is None:
        return draws
    with np.errstate(invalid="ignore"):
        integers = draws.astype(np.int64)
    return integers if (integers == draws).all() else draws


def convert_to_numeric_array(column: NDArray[Any] | Sequence[str]) -> NDArray[Any] | None:
    """Return `column` as an int64 or float64 array, or None if it contains text."""
    data = column.numbers if isinstance(column, IntegerLabels) else column
    if isinstance(data, range):
        return np.arange(data.start, data.stop, data.step)
    if isinstance(data, np.ndarray) and data.dtype.kind in "biuf":
        return data.astype(np.float64 if data.dtype.kind == "f" else np.int64, copy=False)
    return None
