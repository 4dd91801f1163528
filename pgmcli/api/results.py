"""Defines the result and exception types of the Python API."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pgmcli.errors import PYTHON_STYLE, suggest_name
from pgmcli.expr.graph import Array
from pgmcli.failures.formatting import format_failures
from pgmcli.infer.posterior import Expectation, Outliers, Status
from pgmcli.infer.summary import COLUMNS, parse_numeric_states, summarise_nodes
from pgmcli.results.record import RunRecord, encode_stored_values

Indices = NDArray[np.intp]


class _ResultError(Exception):
    def __init__(self, reasons: Sequence[str], answer: Any = None) -> None:
        super().__init__(tuple(reasons))
        self.reasons = tuple(reasons)
        self.answer = answer  # the return value of the call that raised

    def __str__(self) -> str:
        return "\n".join(self.reasons)


class UntrustedError(_ResultError):
    """Raised when the result is unreliable; corresponds to exit status 3."""


class ExpectationError(_ResultError):
    """Raised when an `expect` assertion fails; corresponds to exit status 4."""


@dataclass(frozen=True)
class Fit:
    """The posterior mode. Each array has one axis for each plate of its node."""

    mode: dict[str, Array]
    sd: dict[str, Array]  # from the Hessian; NaN at a bound or a nonsmooth point
    logp: float
    reasons: tuple[str, ...]  # failure messages; empty if the mode is reliable
    notes: tuple[str, ...]


class Result:
    """A posterior with its convergence status."""

    def __init__(self, record: RunRecord) -> None:
        posterior = record.posterior
        self._record, self._variables = record, (*posterior.primary, *posterior.secondary)
        self.status: Status = posterior.status
        self.reasons: tuple[str, ...] = format_failures(posterior.failures, PYTHON_STYLE)
        self.notes: tuple[str, ...] = posterior.notes
        self.method: str = posterior.method
        self.outliers: Outliers | None = posterior.outliers
        self.expectations: tuple[Expectation, ...] = posterior.expectations

    def __repr__(self) -> str:
        return f"<Result of {self._record.title!r}: {self.status}, by {self.method}>"

    @cached_property
    def summary(self) -> dict[str, dict[str, float]]:
        """The rows of summary.csv, keyed by element name and then by column."""
        rows: dict[str, dict[str, float]] = {}
        for summary in summarise_nodes(self._variables):
            table = np.column_stack([getattr(summary, column) for column in COLUMNS]).tolist()
            for name, row in zip(summary.names, table, strict=True):
                rows.setdefault(name, dict(zip(COLUMNS, row, strict=True)))
        return rows

    def draws(self, name: str) -> NDArray[Any]:
        """Return the `[chain, draw, *plates]` draws of node `name`.

        Named states are strings, and observed elements are NaN or empty.
        """
        matches = [variable for variable in self._variables if variable.name == name]
        if not matches:
            hint = suggest_name(name, (variable.name for variable in self._variables))
            raise KeyError(f"there are no draws of `{name}`; {hint or 'list a node under `report.save`'}")
        variable = max(matches, key=lambda match: match.size)
        shape = tuple(map(len, variable.labels))
        draws = scatter_to_shape(encode_stored_values(variable), variable.flat_indices, shape)
        if variable.states is None or parse_numeric_states(variable) is not None:
            return draws
        return np.array([*variable.states, ""])[np.nan_to_num(draws, nan=-1).astype(np.intp)]

    def to_arviz(self) -> Any:
        """Return posterior.nc as loaded by `arviz.from_netcdf`. ArviZ must be installed."""
        import arviz

        from pgmcli.results.netcdf import write_netcdf

        with TemporaryDirectory() as directory:
            path = Path(directory, "posterior.nc")
            write_netcdf(self._record, path)
            lazy_data = arviz.from_netcdf(path)
            inference_data = lazy_data.load()
            lazy_data.close()
        return inference_data


def scatter_to_shape(values: NDArray[Any], indices: Indices | None, shape: tuple[int, ...]) -> NDArray[Any]:
    """Return a copy of `values` with its last axis, the flat `indices` or all, expanded to `shape`."""
    if indices is None:
        return values.reshape((*values.shape[:-1], *shape)).copy()
    full_values = np.full((*values.shape[:-1], int(np.prod(shape))), np.nan)
    full_values[..., indices] = values
    return full_values.reshape((*values.shape[:-1], *shape))
