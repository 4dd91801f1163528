"""Maximises approximately in high dimensions by L-BFGS-B (Byrd et al. 1995) with periodic rescaling."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from pgmcli.expr.graph import Array
from pgmcli.optimise.newton import DIFFERENCE_STEP
from pgmcli.runtime.deadline import Deadline

PROBE_COUNT, MAX_PASSES = 8, 4
MIN_RESCALE_RATIO = 2.0  # smaller changes of scale are dominated by probe noise
STAGE_ITERATIONS = (30, 100, 300, 1000, 3000)  # between rescalings
MIN_STAGE_IMPROVEMENT = 1e-7
Objective = Callable[[Array], tuple[float, Array]]  # returns the value and the gradient


def run_lbfgs(loss: Objective, size: int, deadline: Deadline, bounds: Any = None, **options: float) -> Any:
    """Minimise `loss` from the origin in `size` dimensions, and return SciPy's result."""
    from scipy.optimize import minimize

    def check_deadline(_: Array) -> None:
        if deadline.expired:
            raise StopIteration

    minimise = partial(minimize, jac=True, method="L-BFGS-B", callback=check_deadline)
    return minimise(loss, np.zeros(size), bounds=bounds, options=options)


@dataclass(frozen=True)
class LbfgsOptimiser:
    evaluate: Objective
    lower: Array
    upper: Array
    max_scales: Array
    max_stages: int | None = None

    def estimate_scales(self, point: Array, scales: Array, rng: np.random.Generator) -> Array:
        """Update `scales` so that the Hessian's rows have norms near 1 (Bradley and Murray 2011)."""
        gradient = self.evaluate(point)[1]
        for _ in range(MAX_PASSES):
            mean_squares = np.zeros(len(point))
            for _ in range(PROBE_COUNT):
                shift = DIFFERENCE_STEP * scales * rng.standard_normal(len(point))
                shift[(point + shift < self.lower) | (point + shift > self.upper)] *= -1
                new_gradient = self.evaluate(np.clip(point + shift, self.lower, self.upper))[1]
                mean_squares += np.square((new_gradient - gradient) * scales / DIFFERENCE_STEP) / PROBE_COUNT
            ratio = np.clip(np.nan_to_num(mean_squares, nan=math.inf) ** -0.25, 1e-3, 1e3)
            ratio[(ratio < MIN_RESCALE_RATIO) & (ratio > 1 / MIN_RESCALE_RATIO)] = 1
            old_scales, scales = scales, np.minimum(scales * ratio, self.max_scales)
            if (scales == old_scales).all():
                break
        return scales

    def maximise(
        self, point: Array, scales: Array, rng: np.random.Generator, deadline: Deadline
    ) -> tuple[Array, Array]:
        """Return the final iterate from `point`, and the coordinate scales at it."""
        for iterations in STAGE_ITERATIONS[: self.max_stages]:
            scales = self.estimate_scales(point, scales, rng)
            point, improvement = self._run_stage(point, scales, iterations, deadline)
            if improvement < MIN_STAGE_IMPROVEMENT or deadline.expired:
                break
        return point, scales

    def _run_stage(
        self, start: Array, scales: Array, iterations: int, deadline: Deadline
    ) -> tuple[Array, float]:
        from scipy.optimize import Bounds

        initial = self.evaluate(start)[0]
        incumbent = start, 0.0

        def compute_loss(step: Array) -> tuple[float, Array]:
            nonlocal incumbent
            point = np.clip(start + scales * step, self.lower, self.upper)
            value, gradient = self.evaluate(point)
            if value - initial > incumbent[1]:
                incumbent = point, value - initial
            # The line search terminates at an infinite loss, but backtracks from a large finite one.
            if not value - initial > -1e6 * (1 + abs(initial)):
                return 1e6 * (1 + abs(initial)), np.zeros(len(step))
            return initial - value, -scales * gradient

        has_bounds = np.isfinite(self.lower).any()
        bounds = Bounds((self.lower - start) / scales, (self.upper - start) / scales) if has_bounds else None
        run_lbfgs(compute_loss, len(start), deadline, bounds, maxiter=iterations, ftol=1e-14, gtol=1e-5)
        return incumbent
