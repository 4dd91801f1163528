"""Defines the posterior draws of a node, and per-draw sampler statistics under ArviZ's names."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pgmcli.expr.graph import Array
from pgmcli.labels import format_element_names

type SampleStats = Mapping[str, NDArray[Any]]  # the last axis of each array is the draw


def thin_sample_stats(sample_stats: SampleStats, indices: NDArray[np.intp]) -> SampleStats:
    """Select the draws of `sample_stats` at the ascending `indices`.

    So that thinning hides no divergence, a dropped draw's flags move to the next retained draw, or the last.
    """
    starts = np.concatenate([[0], indices[:-1] + 1])
    flags = {name: values for name, values in sample_stats.items() if values.dtype == bool}
    thinned = {name: values[..., indices] for name, values in sample_stats.items()}
    return thinned | {name: np.logical_or.reduceat(values, starts, axis=-1) for name, values in flags.items()}


@dataclass(frozen=True)
class NodeDraws:
    """The posterior draws of one node. Large nodes have fewer draws than the chains.

    Elements are in C order. If `flat_indices` is set, only those elements are stored (the unobserved elements
    of an observed node).
    """

    name: str
    plates: tuple[str, ...]
    labels: tuple[Sequence[str], ...]  # per plate
    draws: Array  # [chain, draw, element]; indices into `states`, if that is set
    flat_indices: NDArray[np.intp] | None = None
    is_latent: bool = True  # False for a deterministic node
    is_discrete: bool = False
    states: Sequence[str] | None = None
    probabilities: Array | None = None  # [element, state]
    mean: Array | None = None  # [element]; Rao-Blackwellised, so more precise than the sample mean
    sd: Array | None = None
    moments_only: bool = False  # too few draws for quantiles or diagnostics
    is_circular: bool = False
    label: str | None = None
    unit: str | None = None

    @property
    def size(self) -> int:
        return self.draws.shape[2]

    @property
    def full_size(self) -> int:
        return math.prod(map(len, self.labels))

    @cached_property
    def state_probabilities(self) -> Array:
        """The exact or empirical probabilities, indexed `[element, state]`."""
        if self.probabilities is not None:
            return self.probabilities
        states = range(len(self.states or ()))
        return np.stack([(self.draws == state).mean(axis=(0, 1)) for state in states], axis=1)

    def list_element_names(self) -> list[str]:
        return format_element_names(self.name, self.labels, self.flat_indices)


def compute_discrete_moments(probabilities: Array, values: NDArray[Any]) -> tuple[Array, Array]:
    """Return the mean and sd of the state `values` under `probabilities`, `[element, state]`."""
    mean = probabilities @ values
    return mean, np.sqrt(np.vecdot(probabilities, (values - mean[:, None]) ** 2))


def compute_thinning_indices(retained_count: int, draw_count: int) -> NDArray[np.intp]:
    """Return `retained_count` evenly spaced indices into a chain of `draw_count` draws."""
    return np.arange(retained_count) * draw_count // max(retained_count, 1)
