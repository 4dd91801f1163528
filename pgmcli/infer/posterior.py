"""The result of inference: the draws of every reported node, and the convergence status."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from pgmcli.expr.graph import Array
from pgmcli.failures import Failure
from pgmcli.target.draws import NodeDraws, SampleStats

Status = Literal["converged", "exact", "approximate", "failed"]


@dataclass(frozen=True)
class Outliers:
    labels: Sequence[str]
    score: Array
    threshold: float
    columns: Mapping[str, Array | Sequence[str]]  # the data columns that the model uses, for the same rows

    @property
    def flags(self) -> NDArray[np.bool_]:
        return self.score > self.threshold


@dataclass(frozen=True)
class Expectation:
    that: str
    probability: float  # the required minimum
    found: float
    error: float  # Monte Carlo standard error
    holds: bool | None  # None if undecided
    cell: str = ""  # the worst element, if the assertion has plates

    def __str__(self) -> str:
        estimate = f"{self.found:.12g}"
        if self.error:
            digits = max(3, 1 - math.floor(math.log10(self.error)))
            estimate = f"{self.found:.{digits}f} +/- {self.error:.{digits}f}"
        element_suffix = f" at {self.cell}" if self.cell else ""
        return f"`{self.that}` has probability {estimate}{element_suffix}, and requires {self.probability:g}"


@dataclass(frozen=True)
class Posterior:
    status: Status
    failures: tuple[Failure, ...]
    notes: tuple[str, ...]  # informational; they do not affect `status`
    method: str
    marginalised: tuple[str, ...]
    dimensions: int
    primary: tuple[NodeDraws, ...]  # all draws of the primary parameters
    secondary: tuple[NodeDraws, ...]  # the other reported nodes; their draws may be thinned
    walker_count: int = 1  # each chain concatenates this many walkers of equal length
    outliers: Outliers | None = None
    log_likelihood: tuple[NodeDraws, ...] = ()  # per table row, with local latents integrated out
    seconds: Mapping[str, float] = field(default_factory=dict)
    pareto_k: float | None = None  # only for an approximate method
    modes: Mapping[str, NDArray[np.int64]] = field(default_factory=dict)  # the joint mode's states, by node
    log_z: float | None = None
    log_z_error: float | None = None  # None if `log_z` is exact
    expectations: tuple[Expectation, ...] = ()
    sample_stats: SampleStats = field(default_factory=dict)  # `[chain, draw]`; `secondary` thins these draws

    @property
    def expectation_failures(self) -> tuple[str, ...]:
        failed = (expectation for expectation in self.expectations if expectation.holds is False)
        return tuple(f"an expectation failed: {expectation}" for expectation in failed)
