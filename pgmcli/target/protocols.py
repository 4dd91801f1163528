"""Defines the interface between a model and a sampler."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from pgmcli.expr.graph import Array
from pgmcli.native.kernel import Kernel

CHAIN_LANES = 4  # chains evaluated by each call of the gradient kernel


class DifferentiableDensity(Protocol):
    """An unnormalised log density on all of R^d. Points are rows. Calls are thread-safe."""

    @property
    def cost(self) -> float:
        """The approximate nanoseconds per point, from operation counts and never timings."""

    @property
    def lanes(self) -> int:
        """The number of points that can be evaluated for the cost of one."""

    def log_density(self, points: Array) -> Array:
        """Return the log density at each row of `points`, which is never NaN."""

    def compute_gradient(self, points: Array) -> tuple[Array, Array]:
        """Return log densities and gradients. A gradient is undefined if its log density is not finite."""


@dataclass(frozen=True)
class PrimaryParameter:
    name: str
    is_discrete: bool = False
    is_circular: bool = False


class Target(DifferentiableDensity, Protocol):
    @property
    def coordinate_names(self) -> Sequence[str]:
        """The name of the element that each coordinate represents."""

    @property
    def improper_mask(self) -> Sequence[bool]:
        """For each coordinate, whether its prior is improper."""

    @property
    def bounded_mask(self) -> Sequence[bool]:
        """For each coordinate, whether its element is bounded, and so log- or logit-transformed."""

    @property
    def has_foreign_call(self) -> bool:
        """Whether the density calls a user-defined Python function."""

    @property
    def primary_parameters(self) -> Sequence[PrimaryParameter]: ...

    def draw_prior(self, count: int, rng: np.random.Generator) -> Array:
        """Draw `count` points, with a multiscale surrogate for `flat()`. Some rows may be invalid."""

    def get_subsampled_density(self) -> DifferentiableDensity:
        """Return a cheaper estimate of the density from a subsample of rows, or `self` if there is none."""

    def draw_primary_values(self, points: Array, rng: np.random.Generator) -> Array:
        """Return `[point, parameter]` values at `points`, redrawing the marginalised parameters."""

    def get_lane_kernel(self) -> Kernel:
        """Return the `CHAIN_LANES`-wide kernel for the log density, which may be NaN, and the gradient."""

    def iter_kernels(self, for_mode_search: bool, for_nuts: bool) -> Iterator[Kernel]:
        """Start compiling and yield the density kernel, and those for mode search and NUTS if requested."""

    def recentre(self, points: Array) -> tuple[Target, Array] | None:
        """Return a target with its centring fitted at `points`, and `points` in its coordinates."""


class ConditionalDensity:
    """A density over the coordinates `free_indices`, with the others fixed at `point`."""

    def __init__(self, density: DifferentiableDensity, point: Array, free_indices: Sequence[int]) -> None:
        self.density, self.point, self.free_indices = density, point, list(free_indices)
        self.cost, self.lanes = density.cost, density.lanes

    def log_density(self, points: Array) -> Array:
        return self.density.log_density(self._embed_points(points))

    def compute_gradient(self, points: Array) -> tuple[Array, Array]:
        log_densities, gradients = self.density.compute_gradient(self._embed_points(points))
        return log_densities, gradients[:, self.free_indices]

    def _embed_points(self, points: Array) -> Array:
        full_points = np.tile(self.point, (len(points), 1))
        full_points[:, self.free_indices] = points
        return full_points
