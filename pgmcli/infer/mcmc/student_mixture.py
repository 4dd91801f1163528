"""Sample and evaluate a mixture of Student t distributions, and fit it to weighted points."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import lgamma

import numpy as np
from numpy.random import Generator

from pgmcli.expr.graph import Array
from pgmcli.optimise.multistart.batched_newton import compute_log_volumes
from pgmcli.optimise.multistart.modes import Mode, invert_factors

BLOCK_VALUES = 1 << 15  # temporaries stay in the cache
MIN_LOG_TERM = -60.0  # relative to the largest term; NumPy's `exp` is slow where it underflows


@dataclass(frozen=True)
class StudentMixture:
    weights: Array
    centres: Array  # [component, coordinate]
    scale_factors: Array  # [component, coordinate, axis], square roots of the scale matrices
    dofs: Array

    @classmethod
    def from_modes(cls, modes: Sequence[Mode], dof: float, scale: float = 1.0) -> StudentMixture:
        """Place a component at each of `modes`, with tempered weights since Laplace masses are inexact."""
        log_masses = np.array([mode.log_mass for mode in modes])
        weights = np.exp((log_masses - log_masses.max()) / 2)
        centres = np.array([mode.mean for mode in modes])
        scale_factors = np.array([mode.scale_factor for mode in modes]) * scale
        return cls(weights / weights.sum(), centres, scale_factors, np.full(len(modes), float(dof)))

    @classmethod
    def from_mixtures(cls, *weighted_mixtures: tuple[float, StudentMixture]) -> StudentMixture:
        weights = np.concatenate([weight * mixture.weights for weight, mixture in weighted_mixtures])
        arrays = [(mixture.centres, mixture.scale_factors, mixture.dofs) for _, mixture in weighted_mixtures]
        return cls(weights / weights.sum(), *map(np.concatenate, zip(*arrays, strict=True)))

    def __len__(self) -> int:
        return len(self.weights)

    @property
    def dimensions(self) -> int:
        return self.centres.shape[1]

    @property
    def cost(self) -> float:
        """The estimated nanoseconds to draw and evaluate one point."""
        return 60 + 20 * self.dimensions + len(self) * (12 + self.dimensions * (2 + self.dimensions / 15))

    def select_dominant_component(self) -> StudentMixture:
        index = [self.weights.argmax()]
        return StudentMixture(np.ones(1), self.centres[index], self.scale_factors[index], self.dofs[index])

    def rescale_components(self, scale: float, dof: float) -> StudentMixture:
        dofs = np.full(len(self), float(dof))
        return StudentMixture(self.weights, self.centres, self.scale_factors * scale, dofs)

    def draw_points(self, count: int, rng: Generator) -> Array:
        points = rng.standard_normal((count, self.dimensions))
        start = 0
        for index, size in enumerate(rng.multinomial(count, self.weights)):
            if size:
                block, dof = points[start : start + size], self.dofs[index]
                block *= np.sqrt(dof / rng.chisquare(dof, (size, 1)))
                block[:] = block @ self.scale_factors[index].T + self.centres[index]
                start += size
        return points.take(rng.permutation(count), axis=0)

    def log_density(self, points: Array) -> Array:
        log_densities = np.empty(len(points))
        block_size = max(64, BLOCK_VALUES // self.centres.size)
        for start in range(0, len(points), block_size):
            rows = slice(start, start + block_size)
            log_terms = self._compute_log_terms(_compute_squared_norms(self._whiten_points(points[rows])))
            max_term = log_terms.max(axis=0)
            log_terms -= max_term
            log_terms.clip(MIN_LOG_TERM, out=log_terms)
            log_densities[rows] = max_term + np.log(np.exp(log_terms, out=log_terms).sum(axis=0))
        return log_densities

    def log_density_lower_bound(self, points: Array) -> Array:
        """Return a cheap lower bound on the log density at `points`, from the dominant component."""
        return self.select_dominant_component().log_density(points) + np.log(self.weights.max())

    def compute_log_responsibilities(self, points: Array) -> Array:
        """Return the log probability that each component generated each point, `[component, point]`."""
        log_terms = self._compute_log_terms(_compute_squared_norms(self._whiten_points(points)))
        log_terms -= log_terms.max(axis=0)
        return log_terms - np.log(np.exp(log_terms).sum(axis=0))

    def run_em_step(self, points: Array, weights: Array) -> StudentMixture:
        """Return the mixture after one step of weighted EM (Cappé, Douc, Guillin, Marin and Robert 2008).

        A value of 1 in `weights` counts as one independent draw. A component with few draws is shrunk towards
        its previous scale matrix, and one with none is dropped.
        """
        dimensions = self.dimensions
        whitened_points = self._whiten_points(points)
        squared_distances = _compute_squared_norms(whitened_points)
        responsibilities = self._compute_log_terms(squared_distances)
        responsibilities = np.exp(responsibilities - responsibilities.max(axis=0))
        responsibilities *= weights / responsibilities.sum(axis=0)
        counts, dofs = responsibilities.sum(axis=1), self.dofs[:, None]
        precision_weights = responsibilities * (dofs + dimensions) / (dofs + squared_distances)
        total_weights = precision_weights.sum(axis=1) + 1
        shifts = whitened_points @ precision_weights[..., None] / total_weights[:, None, None]
        whitened_points -= shifts
        scatters = (whitened_points * precision_weights[:, None]) @ whitened_points.swapaxes(1, 2)
        prior_count = dimensions + 2
        scatters = (scatters + prior_count * np.eye(dimensions)) / (counts + prior_count)[:, None, None]
        retained_mask = np.isfinite(scatters).all(axis=(1, 2)) & (counts >= min(0.5, counts.max()))
        if not retained_mask.any():
            return self
        counts, scale_factors = counts[retained_mask], self.scale_factors[retained_mask]
        centres = self.centres[retained_mask] + (scale_factors @ shifts[retained_mask])[..., 0]
        scale_factors = scale_factors @ np.linalg.cholesky(scatters[retained_mask])
        return StudentMixture(counts / counts.sum(), centres, scale_factors, self.dofs[retained_mask])

    def _whiten_points(self, points: Array) -> Array:
        """Return `points` whitened by each component, `[component, axis, point]`."""
        return self._whitening_matrices @ (np.ascontiguousarray(points.T) - self.centres[..., None])

    def _compute_log_terms(self, squared_distances: Array) -> Array:
        """Return the log of each component's weight times its density, `[component, point]`."""
        log_terms = np.log(squared_distances + self.dofs[:, None])
        log_terms *= -(self.dofs[:, None] + self.dimensions) / 2
        log_terms += self._log_constants[:, None]
        return log_terms

    @cached_property
    def _whitening_matrices(self) -> Array:
        return invert_factors(self.scale_factors)

    @cached_property
    def _log_constants(self) -> Array:
        half_dimensions, half_dofs = self.dimensions / 2, self.dofs / 2
        normalisers = [lgamma(h + half_dimensions) - lgamma(h) + h * math.log(2 * h) for h in half_dofs]
        log_constants = np.log(self.weights) + normalisers - half_dimensions * math.log(math.pi)
        return log_constants - compute_log_volumes(self.scale_factors)


def _compute_squared_norms(vectors: Array) -> Array:
    return np.einsum("kap,kap->kp", vectors, vectors)
