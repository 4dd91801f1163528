"""Defines the results of a solver and of a fit."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from pgmcli.expr.graph import Array, Expr
from pgmcli.failures import Failure
from pgmcli.labels import format_element_names
from pgmcli.model import ModelIR
from pgmcli.runtime.deadline import Deadline
from pgmcli.target.recovery import Recoverer

BOUND_SENTINEL = 300.0  # a log or logit coordinate of this magnitude represents its bound
BoolArray = NDArray[np.bool_]
Indices = NDArray[np.intp]


@dataclass(frozen=True)
class Optimum:
    """A solution in the plan's free coordinates. A log or logit coordinate is infinite at a bound."""

    point: Array
    scale_factor: Array | None = None  # [coordinate, axis], a covariance square root; zero rows if fixed
    sd: Array | None = None  # per coordinate, if `scale_factor` would be too large; NaN if undefined
    failures: tuple[Failure, ...] = ()  # why `point` is not a unique mode
    notes: tuple[str, ...] = ()

    @property
    def finite_point(self) -> Array:
        return np.nan_to_num(self.point, posinf=BOUND_SENTINEL, neginf=-BOUND_SENTINEL)


@dataclass(frozen=True)
class ModeSolver:
    description: str  # one sentence, for `pgm explain` and the terminal
    solve: Callable[[np.random.Generator, Deadline], Optimum]


@dataclass(frozen=True)
class NodeEstimate:
    """The mode and standard deviation of each element of one node, in the order of its plates."""

    name: str
    mode: Array
    sd: Array  # NaN at a bound or breakpoint, or if not computed
    flat_indices: Indices | None = None  # the unobserved elements of a partly observed node


@dataclass(frozen=True)
class FittedModel:
    model: ModelIR
    solver_description: str
    log_density: float
    estimates: tuple[NodeEstimate, ...]  # the continuous latents, small derived nodes and saved nodes
    values: Mapping[Expr, Array]  # each continuous latent at the mode, as a batch of one
    recoverer: Recoverer
    points: Array  # the mode, followed by any draws from the Laplace approximation
    failures: tuple[Failure, ...] = ()
    notes: tuple[str, ...] = ()
    seconds: Mapping[str, float] = field(default_factory=dict)

    def list_element_names(self, estimate: NodeEstimate) -> list[str]:
        labels = [plate.labels for plate in self.model.nodes[estimate.name].plates]
        return format_element_names(estimate.name, labels, estimate.flat_indices)
