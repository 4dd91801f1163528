"""Minimises a smooth loss plus a separable L1 penalty by proximal methods."""

import math

import numpy as np

from pgmcli.expr.graph import Array
from pgmcli.optimise.l1.loss import CosineMap, SmoothLoss
from pgmcli.optimise.l1.problem import L1Penalty, L1Solution
from pgmcli.optimise.newton import ROUNDOFF
from pgmcli.runtime.deadline import Deadline

GRADIENT_TOLERANCE = 1e-6  # relative to the L1 weight, or the gradient at one standard deviation
MAX_HESSIAN_SIZE = 2000  # coordinates for which the Hessian is formed explicitly
MAX_DCT_HESSIAN_SIZE = 300  # the same limit, if each column costs two large transforms
INITIAL_STEP_COUNT = 12
RELAXATION = 1.8
STEP_SCALE = 1.8


def get_max_hessian_size(loss: SmoothLoss) -> int:
    has_transform = any(isinstance(linear_map, CosineMap) for _, linear_map in loss.linear_maps)
    return MAX_DCT_HESSIAN_SIZE if has_transform and loss.size > 2**14 else MAX_HESSIAN_SIZE


class ProximalSolver:
    def __init__(self, loss: SmoothLoss, penalty: L1Penalty, rng: np.random.Generator, deadline: Deadline):
        self.smooth_loss, self.penalty, self.rng, self.deadline = loss, penalty, rng, deadline
        self.weight, self.centre = penalty.coordinate_terms
        self.metric, self.lipschitz = np.ones(loss.size), 1.0

    def solve(self, x: Array, max_steps: int) -> L1Solution:
        """Alternate FISTA, which identifies the active set, with Newton steps on the free coordinates."""
        if (transform := self.smooth_loss.sole_transform) and self.smooth_loss.is_quadratic:
            x = self._run_douglas_rachford(transform, x, max_steps)
        else:
            self._update_metric(x)
        step_count, (loss, gradient) = INITIAL_STEP_COUNT, self.smooth_loss(x)
        while not (converged := self._is_optimal(x, gradient)):
            if step_count > max_steps or self.deadline.expired:
                break
            if not self.smooth_loss.is_quadratic and step_count > INITIAL_STEP_COUNT:
                self._update_metric(x)
            x, loss, gradient = self._refine_by_newton(*self._run_fista(x, loss, gradient, step_count))
            step_count *= 2
        return L1Solution(x, self.penalty.compute_multipliers(gradient), converged)

    def _update_metric(self, x: Array) -> None:
        diagonal = self.smooth_loss.build_hessian(x).estimate_diagonal(self.rng)
        self.metric = np.where(diagonal > 0, diagonal, np.where(self.weight > 0, self.weight**2, 1))

    def _compute_subgradient(self, x: Array, gradient: Array) -> Array:
        """Return the minimum-norm subgradient of the objective at `x`."""
        clipped = np.clip(-gradient, -self.weight, self.weight)
        return gradient + np.where(x == self.centre, clipped, self.weight * np.sign(x - self.centre))

    def _is_optimal(self, x: Array, gradient: Array) -> bool:
        sqrt_metric = np.sqrt(self.metric)
        scale = np.where(self.weight > 0, np.minimum(self.weight, sqrt_metric), sqrt_metric)
        tolerance = GRADIENT_TOLERANCE * scale + ROUNDOFF * sqrt_metric * np.linalg.norm(sqrt_metric * x)
        return bool((abs(self._compute_subgradient(x, gradient)) <= tolerance).all())

    def _add_penalty(self, x: Array, loss: float) -> float:
        return loss + float(self.weight @ abs(x - self.centre))

    def _run_fista(self, x: Array, loss: float, gradient: Array, steps: int) -> tuple[Array, float, Array]:
        """Run FISTA with backtracking (Beck and Teboulle 2009) and restarts (O'Donoghue and Candes 2015)."""
        y, y_loss, y_gradient, momentum = x, loss, gradient, 1.0
        for iteration in range(steps):
            self.lipschitz *= 0.9
            while True:
                step_size = 1 / (self.lipschitz * self.metric)
                offset, threshold = y - step_size * y_gradient - self.centre, step_size * self.weight
                new_x = offset - np.clip(offset, -threshold, threshold) + self.centre
                new_loss, new_gradient = self.smooth_loss(new_x)
                step = new_x - y
                scaled_step = step / step_size
                upper_bound = y_loss + y_gradient @ step + scaled_step @ step / 2
                # The gradient test remains accurate when the loss difference is below the rounding error.
                is_majorised = new_loss <= upper_bound + ROUNDOFF * abs(upper_bound)
                if is_majorised and (new_gradient - y_gradient - scaled_step) @ step <= 0:
                    break
                self.lipschitz *= 2
                if self.lipschitz > 1e100:
                    self.lipschitz = 1.0
                    return x, loss, gradient
            if self.deadline.expired or (iteration % 8 == 7 and self._is_optimal(new_x, new_gradient)):
                return new_x, new_loss, new_gradient
            momentum = 1.0 if scaled_step @ (new_x - x) < 0 else momentum
            next_momentum = (1 + math.sqrt(1 + 4 * momentum**2)) / 2
            beta, momentum = (momentum - 1) / next_momentum, next_momentum
            y = new_x + beta * (new_x - x)
            if self.smooth_loss.is_quadratic:
                y_gradient = new_gradient + beta * (new_gradient - gradient)
                y_loss = new_loss + float((y - new_x) @ (y_gradient + new_gradient)) / 2
            else:
                y_loss, y_gradient = self.smooth_loss(y)
            if not math.isfinite(y_loss):
                y, y_loss, y_gradient, momentum = new_x, new_loss, new_gradient, 1.0
            x, loss, gradient = new_x, new_loss, new_gradient
        return x, loss, gradient

    def _refine_by_newton(self, x: Array, loss: float, gradient: Array) -> tuple[Array, float, Array]:
        """Take Newton steps in the free coordinates of `x`, fixing any that reaches its breakpoint."""
        support = np.flatnonzero((x != self.centre) | (self.weight == 0))
        if not 0 < len(support) <= get_max_hessian_size(self.smooth_loss):
            return x, loss, gradient
        scale = self.metric[support] ** -0.5
        hessian = self.smooth_loss.build_hessian(x).compute_submatrix(support)
        hessian = hessian * scale * scale[:, None] + 1e-11 * np.eye(len(support))
        for _ in range(8):
            signs = np.sign(x - self.centre) * (self.weight > 0)
            is_free = (signs[support] != 0) | (self.weight[support] == 0)
            step, indices = np.zeros(len(x)), support[is_free]
            rhs = -self._compute_subgradient(x, gradient)[indices] * scale[is_free]
            step[indices] = scale[is_free] * np.linalg.solve(hessian[np.ix_(is_free, is_free)], rhs)
            objective = self._add_penalty(x, loss)
            for step_length in (1, 0.25, 0.05):
                new_x = x + step_length * step
                new_x = np.where(signs * (new_x - self.centre) < 0, self.centre, new_x)
                new_loss, new_gradient = self.smooth_loss(new_x)
                if self._add_penalty(new_x, new_loss) <= objective + ROUNDOFF * abs(objective):
                    break
            else:
                break
            x, loss, gradient = new_x, new_loss, new_gradient
            subgradient = self._compute_subgradient(x, gradient)[indices] * scale[is_free]
            if abs(subgradient).max(initial=0) < 1e-3 * GRADIENT_TOLERANCE:
                break
        return x, loss, gradient

    def _run_douglas_rachford(self, transform: CosineMap, x: Array, max_steps: int) -> Array:
        """Run Douglas-Rachford splitting (Lions and Mercier 1979) if `transform` diagonalises the loss."""
        forward, backward = transform.apply_forward, transform.apply_adjoint
        hessian_op, probe = self.smooth_loss.build_hessian(x), self.rng.normal(size=len(x))
        eigenvalues = forward(hessian_op.matvec(backward(np.ones(len(x)))))
        max_eigenvalue = float(abs(eigenvalues).max())
        error = abs(forward(hessian_op.matvec(backward(probe))) - eigenvalues * probe).max()
        if not max_eigenvalue or error > 1e-10 * max_eigenvalue:
            self._update_metric(x)
            return x
        self.metric = np.full(len(x), max_eigenvalue)
        rhs = -forward(self.smooth_loss(self.centre)[1])
        # The geometric mean of FISTA's step size and the one that shrinks a median coefficient to 0.
        median_size = np.median(abs(backward(rhs))) / max(eigenvalues.mean(), 1e-3 * max_eigenvalue)
        mean_step_size = math.sqrt(median_size / (self.weight.mean() * max_eigenvalue))
        step_size = max(STEP_SCALE * mean_step_size, 1 / max_eigenvalue)
        damping, threshold = 1 / (1 + step_size * eigenvalues), step_size * self.weight
        offset, lower_threshold = step_size * rhs * damping, -threshold
        z = x - self.centre - step_size * np.clip(self.smooth_loss(x)[1], -self.weight, self.weight)
        for iteration in range(max_steps):
            clipped = np.clip(z, lower_threshold, threshold)
            prox = z - clipped
            if iteration % 25 == 0:
                x = prox + self.centre
                if self.deadline.expired or self._is_optimal(x, self.smooth_loss(x)[1]):
                    break
            coefficients = forward(np.subtract(prox, clipped, out=clipped))
            coefficients *= damping
            coefficients += offset
            update = backward(coefficients)
            update -= prox
            update *= RELAXATION
            z += update
        return x
