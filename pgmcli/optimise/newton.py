"""Defines Newton's method for one point: the loop, line search and stopping rule that the solvers share."""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pgmcli.expr.graph import Array
from pgmcli.runtime.deadline import Deadline

ROUNDOFF = 1e-13  # the relative error of a log density
DIFFERENCE_STEP = 1e-4  # of a finite difference of gradients, relative to the scale of a coordinate
HESSIAN_ACCURACY = 1e-9  # of that difference
MAX_STALLS = 8  # iterations at the maximum, while the curvature converges


class NewtonStep(NamedTuple):
    direction: Array
    decrement: float  # the length of the undamped step, in standard deviations
    is_stable: bool = True  # whether the estimate of the curvature has converged


class NewtonSolver(ABC):
    """Maximises an objective from `point`, where it equals `value`. A subclass solves for each step."""

    point: Array
    value: float
    max_iterations: int
    step_lengths: Array = 0.5 ** np.arange(30)[:, None]  # each row is evaluated as one batch
    tolerance = 1e-7  # on the decrement
    stalled_tolerance = 1e-4  # applies if rounding error prevents further progress

    @abstractmethod
    def evaluate(self, points: Array) -> Array:
        """Return the objective at each row of `points`, or -inf where it is undefined."""

    @abstractmethod
    def solve_step(self) -> NewtonStep | None:
        """Return the Newton step at `point`, or None if there is none."""

    def accept_step(self, point: Array, value: float) -> None:
        self.point, self.value = point, value

    def activate_bound(self) -> bool:
        """Return whether a coordinate of `point` was moved to its bound, so that the iteration continues."""
        return False

    def maximise(self, deadline: Deadline) -> bool:
        """Update `point` and `value`, and return whether the iteration stopped at a stationary point."""
        last_decrement, stall_count = math.inf, 0
        for _ in range(self.max_iterations):
            if (step := self.solve_step()) is None:
                break
            is_stationary = step.decrement < self.stalled_tolerance
            is_accepted = self._search_line(step.direction)
            is_stalled = not is_accepted or (is_stationary and step.decrement > last_decrement / 2)
            stall_count = stall_count + 1 if step.decrement < self.tolerance or is_stalled else 0
            should_stop = stall_count > (0 if step.is_stable else MAX_STALLS)
            last_decrement = step.decrement
            # Near a bound, the curvature in a log coordinate vanishes, so its estimate never converges.
            if (should_stop or (not step.is_stable and step.decrement < 1)) and self.activate_bound():
                last_decrement = math.inf
            elif should_stop or deadline.expired:
                return is_stationary
        return False

    def _search_line(self, direction: Array) -> bool:
        """Accept the best step in the first batch that does not decrease `value`; return False if none."""
        roundoff = estimate_roundoff(self.value)
        for lengths in self.step_lengths:
            candidates = self.point + lengths[:, None] * direction
            values = self.evaluate(candidates)
            index = 0 if values[0] >= values.max() - roundoff else int(values.argmax())
            if values[index] >= self.value - roundoff:
                self.accept_step(candidates[index], float(values[index]))
                return True
        return False


def estimate_roundoff(log_density: float) -> float:
    return 1e-11 + ROUNDOFF * abs(log_density)


class Spectrum(NamedTuple):
    eigenvalues: Array
    eigenvectors: Array
    inverse_sqrt: Array


def decompose_curvature(curvature: Array, min_eigenvalue: float = HESSIAN_ACCURACY) -> Spectrum:
    """Diagonalise `curvature`. `inverse_sqrt` uses absolute eigenvalues of at least `min_eigenvalue`."""
    eigenvalues, eigenvectors = np.linalg.eigh(curvature)
    inverse_sqrt = eigenvectors / np.sqrt(np.maximum(abs(eigenvalues), min_eigenvalue))
    return Spectrum(eigenvalues, eigenvectors, inverse_sqrt)


def is_unit_curvature(eigenvalues: Array) -> NDArray[np.bool_]:
    """Return a mask of the whitened `eigenvalues` that remain near 1 with a different difference step."""
    return (eigenvalues > 0.5) & (eigenvalues < 2)


def compute_diagonal_scales(diagonal: Array) -> Array:
    """Return the divisors that scale a matrix with this `diagonal` to a unit diagonal (Jacobi scaling)."""
    return np.sqrt(np.where(diagonal > 0, diagonal, 1))
