"""The leapfrog integrator, and an adaptive HMC transition (Neal 2011), vectorised over chains."""

import math
from collections.abc import Callable

import numpy as np
from numpy.random import Generator

from pgmcli.expr.autodiff import build_gradient
from pgmcli.expr.graph import Array
from pgmcli.native.kernel import Kernel
from pgmcli.native.python_subset.types import Ints
from pgmcli.rewrite import Plan
from pgmcli.rewrite.simplify.sum_factors import build_optimised_sum
from pgmcli.target.protocols import CHAIN_LANES

TARGET_ACCEPTANCE = 0.8
MAX_INTEGRATION_TIME, MAX_LEAPFROG_STEPS = 3.0, 48
MAX_DENSE_METRIC_DIMENSIONS = 64  # above this, the metric is diagonal
CALL_NANOSECONDS = 25_000


def integrate_leapfrog(
    compute_gradient: Callable[[Array], tuple[Array, Array]],
    points: Array,
    momenta: Array,
    scale_factor: Array,
    step_sizes: Array,
    step_count: int,
) -> tuple[Array, Array, Array]:
    """Return each row's end point, its increase in log density and its decrease in kinetic energy.

    `scale_factor` is a square root of the inverse metric: a diagonal, a matrix, or one matrix per row.
    """
    transposed_factor = scale_factor.mT if scale_factor.ndim > 1 else scale_factor
    initial_log_densities, gradients = compute_gradient(points)
    end_momenta = momenta + step_sizes * _multiply_rows(gradients, scale_factor) / 2
    for remaining_steps in reversed(range(step_count)):
        points = points + step_sizes * _multiply_rows(end_momenta, transposed_factor)
        log_densities, gradients = compute_gradient(points)
        end_momenta += step_sizes * _multiply_rows(gradients, scale_factor) * (1 if remaining_steps else 0.5)
    return points, log_densities - initial_log_densities, (momenta**2 - end_momenta**2).sum(axis=1) / 2


class HmcTransition:
    """An adaptive HMC transition on the continuous coordinates at `indices` of each point."""

    checkpointed = ("_scale_factor", "_step_sizes", "_adaptation_steps")

    def __init__(self, plan: Plan, indices: Ints, chain_count: int, jobs: int) -> None:
        inputs = [variable for variable in plan.free_variables if variable not in plan.state_ranges]
        factors = [factor for factor in plan.factors if not set(inputs).isdisjoint(factor.variables)]
        log_density = build_optimised_sum(factors)
        gradients = zip(build_gradient(log_density, inputs), (v.axes for v in inputs), strict=True)
        self._kernel = Kernel(plan.free_variables, [(log_density, ()), *gradients], jobs, CHAIN_LANES)
        self._indices = indices
        self._scale_factor = np.ones(len(indices))  # square root of the covariance; a vector if diagonal
        self._step_sizes = np.full((chain_count, 1), 0.1)
        self._adaptation_steps: int | None = 0  # since the last metric update; None after warm-up

    @property
    def cost(self) -> float:
        """The estimated nanoseconds for one transition."""
        gradient_cost = CALL_NANOSECONDS + len(self._step_sizes) * self._kernel.cost_ns
        return (3 + self._max_leapfrog_steps) / 2 * gradient_cost

    @property
    def _max_leapfrog_steps(self) -> int:
        return math.ceil(min(MAX_INTEGRATION_TIME / self._step_sizes.mean(), MAX_LEAPFROG_STEPS))

    def log_density(self, points: Array) -> Array:
        """Return the sum of the log factors that depend on a continuous value, at each of `points`."""
        return np.fmax(self._kernel(points)[:, 0], -math.inf)

    def update_points(self, points: Array, rng: Generator) -> None:
        """Update `points` in place. The step size and count are jittered to avoid periodic trajectories."""
        step_sizes = self._step_sizes * rng.uniform(0.3, 1.3, self._step_sizes.shape)
        proposals, momenta = points.copy(), rng.standard_normal((len(points), len(self._indices)))
        step_count = int(rng.integers(self._max_leapfrog_steps)) + 1

        def compute_gradient(values: Array) -> tuple[Array, Array]:
            proposals[:, self._indices] = values  # the last call leaves the end points
            results = self._kernel(proposals)
            return results[:, 0], results[:, 1:]

        _, log_density_increase, kinetic_decrease = integrate_leapfrog(
            compute_gradient, points[:, self._indices], momenta, self._scale_factor, step_sizes, step_count
        )
        log_ratio = log_density_increase + kinetic_decrease
        acceptance = np.where(np.isfinite(log_ratio), np.exp(np.minimum(log_ratio, 0)), 0)
        accepted_mask = rng.random(len(points)) < acceptance
        points[accepted_mask] = proposals[accepted_mask]
        if self._adaptation_steps is not None:
            self._adaptation_steps += 1
            update = 2 * (acceptance[:, None] - TARGET_ACCEPTANCE) / math.sqrt(self._adaptation_steps)
            self._step_sizes *= np.exp(update)
            self._step_sizes.clip(1e-12, 1e3, out=self._step_sizes)

    def update_metric(self, draws: Array) -> None:
        """Set the metric to the within-chain covariance of `draws`, `[value, chain, step]`."""
        offsets = (draws - draws.mean(axis=2, keepdims=True)).reshape(len(draws), -1)
        scales = offsets.std(axis=1)
        if not (np.isfinite(scales) & (scales > 0)).all():
            return
        self._scale_factor, self._adaptation_steps = scales, 0
        self._step_sizes[:] = 0.3
        if len(scales) <= MAX_DENSE_METRIC_DIMENSIONS:
            standardised, draw_count = offsets / scales[:, None], offsets.shape[1]
            scatter = standardised @ standardised.T + len(scales) * np.eye(len(scales))
            correlation = scatter / (draw_count + len(scales))
            self._scale_factor = scales[:, None] * np.linalg.cholesky(correlation)

    def end_adaptation(self) -> None:
        self._step_sizes[:], self._adaptation_steps = np.median(self._step_sizes), None


def _multiply_rows(rows: Array, matrix: Array) -> Array:
    if matrix.ndim == 3:
        return (rows[:, None] @ matrix)[:, 0]
    return rows * matrix if matrix.ndim == 1 else rows @ matrix
