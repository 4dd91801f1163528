"""Fit a Gaussian to a density, by Laplace's method or by maximising the evidence lower bound (ELBO)."""

import math
from dataclasses import dataclass

import numpy as np

from pgmcli.expr.graph import Array
from pgmcli.optimise.multistart.batched_newton import estimate_curvature, evaluate_log_density
from pgmcli.optimise.multistart.modes import Mode, invert_factors
from pgmcli.optimise.newton import NewtonSolver, NewtonStep, decompose_curvature, is_unit_curvature
from pgmcli.optimise.solvers.lbfgs import run_lbfgs
from pgmcli.runtime.deadline import Deadline
from pgmcli.target.protocols import DifferentiableDensity

LAPLACE_DIFFERENCE_STEP = 1e-3  # in standard deviations
MAX_ROUNDS = 60
LBFGS_OPTIONS = {"maxiter": 60, "ftol": 1e-7, "gtol": 1e-4}  # for one round
ELBO_TOLERANCE = 1e-3  # on the increase in one round
ELBO_NANOSECONDS = 2e7  # cost budget for one ELBO evaluation
MIN_PAIRS, MAX_PAIRS, MAX_SAMPLE_VALUES = 16, 1000, 1 << 18


@dataclass(frozen=True)
class Gaussian:
    mean: Array
    scale_factor: Array  # a square root of the covariance, or the standard deviations if it is diagonal

    @property
    def is_diagonal(self) -> bool:
        return self.scale_factor.ndim == 1

    def transform_normals(self, normals: Array) -> Array:
        offsets = normals * self.scale_factor if self.is_diagonal else normals @ self.scale_factor.T
        return self.mean + offsets

    def compute_mahalanobis_distance(self, point: Array) -> float:
        offset, factor = point - self.mean, self.scale_factor
        return float(np.linalg.norm(offset / factor if self.is_diagonal else invert_factors(factor) @ offset))

    def to_mean_field(self) -> Gaussian:
        """Return the diagonal Gaussian that maximises the ELBO for this Gaussian."""
        return Gaussian(self.mean, 1 / np.linalg.norm(invert_factors(self.scale_factor), axis=0))


def fit_laplace(density: DifferentiableDensity, mode: Mode) -> Gaussian | None:
    """Return the Laplace approximation at `mode`, or None unless it is a smooth local maximum."""
    solver = _LaplaceNewton(density, mode)
    if not (solver.maximise(Deadline(math.inf)) and solver.is_stable):
        return None
    # The line search also converges to a breakpoint, where the curvature depends on the difference step.
    _, curvature = solver.differentiate(LAPLACE_DIFFERENCE_STEP / 10)
    is_smooth = np.isfinite(curvature).all() and is_unit_curvature(np.linalg.eigvalsh(curvature)).all()
    return Gaussian(solver.point, solver.scale_factor) if is_smooth else None


class _LaplaceNewton(NewtonSolver):
    """Solves for each step with a Hessian that must be negative definite, and whitens `scale_factor`."""

    max_iterations = 20
    tolerance = stalled_tolerance = 1e-3

    def __init__(self, density: DifferentiableDensity, mode: Mode) -> None:
        self.density, self.point, self.scale_factor = density, mode.point, mode.scale_factor
        self.value, self.is_stable = mode.log_density, False

    def evaluate(self, points: Array) -> Array:
        return evaluate_log_density(self.density, points)

    def differentiate(self, step: float) -> tuple[Array, Array]:
        """Return the gradient, and the curvature in the basis `scale_factor` by central differences."""
        points, factors = self.point[None], self.scale_factor[None]
        gradient = self.density.compute_gradient(points)[1]
        steps = np.outer([1, -1], np.full(len(self.point), step))
        curvature = estimate_curvature(self.density, points, factors, gradient, steps).mean(axis=0)
        return gradient[0], (curvature + curvature.T) / 2

    def solve_step(self) -> NewtonStep | None:
        gradient, curvature = self.differentiate(LAPLACE_DIFFERENCE_STEP)
        if not np.isfinite(curvature).all():
            return None
        eigenvalues, _, transform = decompose_curvature(curvature)
        if eigenvalues[0] <= 0:
            return None
        self.scale_factor = self.scale_factor @ transform
        self.is_stable = bool(np.abs(np.log(eigenvalues)).max() < 0.1)
        scaled_gradient = gradient @ self.scale_factor
        decrement = float(np.linalg.norm(scaled_gradient))
        return NewtonStep(self.scale_factor @ scaled_gradient / max(1, decrement), decrement, self.is_stable)


def fit_variational(
    density: DifferentiableDensity, initial_gaussian: Gaussian, rng: np.random.Generator, deadline: Deadline
) -> tuple[Gaussian, bool]:
    """Maximise the ELBO in the family of `initial_gaussian`; return the fit and whether it converged.

    A fixed sample makes the ELBO deterministic, so L-BFGS applies (Giordano, Ingram and Broderick 2024). Each
    round is whitened by the current fit, so the result does not depend on the parameters' scales.
    """
    normals, gaussian = _draw_normal_pairs(density, initial_gaussian, rng), initial_gaussian
    for _ in range(MAX_ROUNDS):
        elbo = _Elbo(density, gaussian, normals)
        if not math.isfinite(elbo.baseline):  # some draws have zero density
            gaussian = Gaussian(gaussian.mean, gaussian.scale_factor / 2)
            continue
        result = run_lbfgs(elbo.compute_loss, elbo.size, deadline, **LBFGS_OPTIONS)
        gaussian = elbo.build_gaussian(result.x)
        if deadline.expired:
            break
        if result.fun > -ELBO_TOLERANCE:
            return gaussian, True
    return gaussian, False


class _Elbo:
    """The ELBO relative to `gaussian`, as a function of a shift, log scales and off-diagonal terms."""

    def __init__(self, density: DifferentiableDensity, gaussian: Gaussian, normals: Array) -> None:
        self.density, self.gaussian, self.normals = density, gaussian, normals
        self.dimensions = len(gaussian.mean)
        self.lower_indices = np.tril_indices(0 if gaussian.is_diagonal else self.dimensions, -1)
        self.size = 2 * self.dimensions + len(self.lower_indices[0])
        self.baseline = float(density.log_density(gaussian.transform_normals(normals)).mean())

    def build_gaussian(self, parameters: Array) -> Gaussian:
        shift, log_scales, off_diagonal = np.split(parameters, [self.dimensions, 2 * self.dimensions])
        mean = self.gaussian.transform_normals(shift)
        if self.gaussian.is_diagonal:
            return Gaussian(mean, self.gaussian.scale_factor * np.exp(log_scales))
        lower_factor = np.diag(np.exp(log_scales))
        lower_factor[self.lower_indices] = off_diagonal
        return Gaussian(mean, self.gaussian.scale_factor @ lower_factor)

    def compute_loss(self, parameters: Array) -> tuple[float, Array]:
        """Return the decrease in the ELBO at `parameters`, and its gradient."""
        log_scales = parameters[self.dimensions : 2 * self.dimensions]
        points = self.build_gaussian(parameters).transform_normals(self.normals)
        log_densities, gradients = self.density.compute_gradient(points)
        if self.gaussian.is_diagonal:
            gradients = gradients * self.gaussian.scale_factor
            diagonal = np.einsum("nd,nd->d", gradients, self.normals) / len(gradients)
            off_diagonal = np.empty(0)
        else:
            gradients = gradients @ self.gaussian.scale_factor
            moments = gradients.T @ self.normals / len(gradients)
            diagonal, off_diagonal = moments.diagonal(), moments[self.lower_indices]
        increase = float(log_densities.mean() - self.baseline + log_scales.sum())
        gradient = np.concatenate([gradients.mean(axis=0), diagonal * np.exp(log_scales) + 1, off_diagonal])
        if not (math.isfinite(increase) and np.isfinite(gradient).all()):
            return 1.0, np.zeros(self.size)  # above the baseline loss; the line search needs a finite value
        return -increase, -gradient


def _draw_normal_pairs(density: DifferentiableDensity, gaussian: Gaussian, rng: np.random.Generator) -> Array:
    """Draw antithetic normals with exact moments, so that a Gaussian `density` is fitted exactly."""
    dimensions = len(gaussian.mean)
    max_pairs = min(ELBO_NANOSECONDS / (2 * density.cost + 1), MAX_PAIRS, MAX_SAMPLE_VALUES / dimensions)
    pair_count = int(max(max_pairs, MIN_PAIRS, 0 if gaussian.is_diagonal else 3 * dimensions))
    normals = rng.standard_normal((pair_count, dimensions))
    normals = normals / np.linalg.norm(normals, axis=0) if gaussian.is_diagonal else np.linalg.qr(normals).Q
    return np.vstack([normals, -normals]) * math.sqrt(pair_count)
