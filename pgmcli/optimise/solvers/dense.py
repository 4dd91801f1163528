"""Implements the general solver: multistart Newton's method, and verification of the best maximum."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from pgmcli.expr.graph import Array
from pgmcli.failures import Failure
from pgmcli.optimise import checks
from pgmcli.optimise.multistart.batched_newton import IterateBatch, evaluate_log_density
from pgmcli.optimise.multistart.modes import draw_initial_points, guess_scale_factors, maximise_from
from pgmcli.optimise.newton import is_unit_curvature
from pgmcli.optimise.nonsmooth import NONSMOOTH_OPS, contains_op
from pgmcli.optimise.result import BoolArray, ModeSolver, Optimum
from pgmcli.optimise.solvers.dense_newton import NewtonIterate, SmoothedObjective, refine_maximum
from pgmcli.runtime.deadline import Deadline
from pgmcli.target.compiled import CompiledTarget

FIT_SEARCH_NANOSECONDS = 2e8
MAX_FUNNEL_CHECK_COST = 1e5
MAX_REFINED_MODES = 4
SIMPLEX_SIZES = (1, 1, 0.1, 0.1, 1e-2, 1e-2, 1e-4, 1e-4, 1e-6)
MODE_TOLERANCE = 1e-3  # standard deviations between two estimates of one mode


def create_solver(target: CompiledTarget) -> ModeSolver:
    objective = SmoothedObjective(target)
    suffix = ", with an active set for nonsmooth terms" * objective.has_l1_terms
    return ModeSolver(f"Multistart Newton's method{suffix}.", partial(_find_optimum, objective))


def _find_optimum(objective: SmoothedObjective, rng: np.random.Generator, deadline: Deadline) -> Optimum:
    candidates = _find_candidates(objective.target, rng, deadline)
    maxima = [refine_maximum(objective, point, basis, deadline) for point, basis in candidates]
    optimum, *other_maxima = sorted(maxima, key=lambda iterate: -iterate.value)
    verifier = _ModeVerifier(objective, rng, deadline)
    is_nonsmooth = not optimum.is_stationary and verifier.is_nonsmooth(optimum)
    if is_nonsmooth and not verifier.check_unbounded(optimum):
        optimum = verifier.run_nelder_mead(optimum)
    failure = checks.check_funnel(objective.target.plan, optimum.point)
    failure = failure or verifier.check_unbounded(optimum) or verifier.check_uniqueness(optimum)
    if not (failure or optimum.is_stationary or is_nonsmooth):
        (gradient,) = objective.target.compute_gradient(optimum.point[None])[1]
        gradient = np.abs(gradient) * np.linalg.norm(optimum.basis, axis=1)
        failure = Failure("nonzero_gradient", verifier.get_names(~(gradient < gradient.max() / 2)))
    notes = []
    for secondary in other_maxima if not failure else ():
        if secondary.is_stationary and (names := verifier.find_differing_names(optimum, secondary)):
            failure = checks.check_tie(optimum.value, secondary.value, names)
            if not failure and (difference := optimum.value - secondary.value) < checks.SECONDARY_MODE_MARGIN:
                notes.append(checks.format_secondary_mode(difference, names))
            break
    if deadline.expired:
        failure = Failure("fit_timeout", value=deadline.elapsed, threshold=deadline.timeout)
    point = np.where(objective.is_at_bound(optimum.point), np.copysign(np.inf, optimum.point), optimum.point)
    has_sd = optimum.is_stationary and not failure
    basis = verifier.select_smooth_basis(optimum) if has_sd else optimum.basis[:, :0]
    return Optimum(point, basis, failures=(failure,) if failure else (), notes=tuple(notes))


def _find_candidates(
    target: CompiledTarget, rng: np.random.Generator, deadline: Deadline
) -> list[tuple[Array, Array]]:
    """Return the point and basis of the best distinct solutions of a multistart search."""
    subsampled, n = target.get_subsampled_density(), len(target.coordinate_names)
    run_cost = 30 * (n + 6) * (2 * subsampled.cost + 30 * n + 300)
    start_count = int(np.clip(FIT_SEARCH_NANOSECONDS / run_cost, 4, 256))
    points = draw_initial_points(target, subsampled, start_count, rng, deadline)
    results = maximise_from(target, subsampled, points, deadline)
    if not sum(len(batch.points) for batch in results):
        factors = guess_scale_factors(target, points)
        starts = IterateBatch(points, evaluate_log_density(target, points), factors)
        results = starts, starts
    solutions = np.vstack([batch.points for batch in results])
    bases = np.vstack([batch.scale_factors for batch in results])
    values = np.concatenate([batch.log_densities for batch in results])
    selected: list[int] = []
    for i in np.argsort(-values, kind="stable"):
        offsets = (np.linalg.lstsq(bases[k], solutions[i] - solutions[k])[0] for k in selected)
        is_distinct = all(np.linalg.norm(offset) > 1 for offset in offsets)
        is_competitive = values[i] > values.max() - 4 * checks.SECONDARY_MODE_MARGIN
        if not selected or (is_distinct and is_competitive and len(selected) < MAX_REFINED_MODES):
            selected.append(i)
    if len(results[1].points) and target.cost < MAX_FUNNEL_CHECK_COST:  # a funnel may exceed every mode
        selected.append(len(results[0].points) + int(results[1].log_densities.argmax()))
    return [(solutions[i], bases[i]) for i in dict.fromkeys(selected)]


@dataclass(frozen=True)
class _ModeVerifier:
    objective: SmoothedObjective
    rng: np.random.Generator
    deadline: Deadline

    def get_names(self, mask: BoolArray) -> tuple[str, ...]:
        return tuple(self.objective.target.coordinate_names[i] for i in np.flatnonzero(mask).tolist())

    def is_nonsmooth(self, iterate: NewtonIterate) -> bool:
        """Return whether a nonsmooth operation or support boundary allows a mode with nonzero gradient."""
        neighbours = iterate.point + 1e-3 * np.vstack([iterate.basis.T, -iterate.basis.T])
        has_nonsmooth_op = contains_op(self.objective.target.expr, NONSMOOTH_OPS)
        return has_nonsmooth_op or bool(np.isneginf(self.objective.evaluate(neighbours)).any())

    def check_unbounded(self, iterate: NewtonIterate) -> Failure | None:
        evaluate, bounded_mask = self.objective.evaluate, self.objective.bounded_mask
        mask = checks.find_unbounded_coordinates(evaluate, iterate.point, bounded_mask, iterate.is_stationary)
        return Failure("unbounded_density", self.get_names(mask)) if mask.any() else None

    def check_uniqueness(self, iterate: NewtonIterate) -> Failure | None:
        flat_mask = self.objective.is_at_bound(iterate.point)
        for index in np.flatnonzero(flat_mask).tolist():
            _, values = self.objective.scan_interior(iterate.point, index)
            flat_mask[index] = values.min() > iterate.value - 10 * iterate.tolerance
        if not flat_mask.any() and iterate.basis.size and not self._is_quadratic_maximum(iterate):
            flat_mask = self._find_flat_coordinates(iterate)
        return Failure("flat_or_monotonic", self.get_names(flat_mask)) if flat_mask.any() else None

    def _find_flat_coordinates(self, iterate: NewtonIterate) -> BoolArray:
        """Return a mask of the coordinates in which a perturbed `iterate` attains the same objective."""
        point = iterate.point
        scales: Array = np.where(self.objective.bounded_mask, 1, np.abs(point).clip(1))

        def measure_lengths(axes: Array) -> Array:
            scaled_axes: Array = axes / scales[:, None]
            return np.abs(scaled_axes).max(axis=0)

        def clip_lengths(axes: Array) -> Array:
            return axes / measure_lengths(axes).clip(1)

        basis = clip_lengths(iterate.basis)
        axes = basis / measure_lengths(basis).clip(1e-300)
        shifts = np.vstack([length * axes.T for length in (0.1, -0.1, 0.01, -0.01)])
        is_flat = self.objective.evaluate(point + shifts) > iterate.value - iterate.tolerance
        if is_flat.any():
            return checks.find_support(shifts[is_flat.argmax()] / scales)
        shift = basis @ self.rng.standard_normal(int(basis.shape[1]))
        principal_axis = axes[:, measure_lengths(iterate.basis).argmax()]
        for offset in (0.3 * shift, -0.3 * shift, 0.01 * principal_axis):
            if np.isfinite(self.objective.evaluate((point + offset)[None])[0]):
                start_basis = self._guess_basis(point)
                result = refine_maximum(self.objective, point + offset, start_basis, self.deadline)
                result = result if iterate.is_stationary else self.run_nelder_mead(result)
                change = np.abs(result.point - point)
                has_moved = change > 0.05 * np.abs(offset) + 1e-7 * scales
                if result.value > iterate.value - 1e-7 and (has_moved & (offset != 0)).any():
                    relative_change = change / (np.abs(point) + np.abs(result.point) + 1e-300)
                    return relative_change > 1e-2 * relative_change.max()
        return np.zeros(len(point), bool)

    def find_differing_names(self, optimum: NewtonIterate, candidate: NewtonIterate) -> tuple[str, ...]:
        # The optimum's own basis does not span the coordinates that active L1 terms fix.
        basis = self._guess_basis(optimum.point) if self.objective.has_l1_terms else optimum.basis
        tolerance = 50 * MODE_TOLERANCE * np.linalg.norm(basis, axis=1) + 1e-9 * np.abs(optimum.point)
        return self.get_names(np.abs(optimum.point - candidate.point) > tolerance)

    def run_nelder_mead(self, iterate: NewtonIterate) -> NewtonIterate:
        """Refine a mode at a support boundary or a non-additive breakpoint (Nelder and Mead 1965)."""
        from scipy.optimize import minimize

        def compute_loss(step: Array, start: Array, axes: Array) -> float:
            return -float(self.objective.evaluate((start + axes @ step)[None])[0])

        free_mask = ~self.objective.is_at_bound(iterate.point)
        n, stall_count = int(free_mask.sum()), 0
        origin = np.zeros(n)
        while n and stall_count < len(SIMPLEX_SIZES) and not self.deadline.expired:
            # A simplex degenerates at a boundary, so each restart uses a new, randomly rotated one.
            rotation = np.linalg.qr(self.rng.standard_normal((n, n))).Q
            basis = guess_scale_factors(self.objective.target, iterate.point[None])[0][:, free_mask]
            basis = basis @ rotation * SIMPLEX_SIZES[stall_count]
            options = {"initial_simplex": np.eye(n + 1, n, -1), "xatol": 1e-11, "fatol": 1e-12}
            result = minimize(compute_loss, origin, (iterate.point, basis), "Nelder-Mead", options=options)
            stall_count = stall_count + 1 if -result.fun - iterate.value < 100 * iterate.tolerance else 0
            iterate = replace(iterate, point=iterate.point + basis @ result.x, value=-float(result.fun))
        return iterate

    def select_smooth_basis(self, iterate: NewtonIterate) -> Array:
        """Return the basis without directions whose curvature depends on the step size, as at a cusp."""
        if not iterate.basis.size:
            return iterate.basis
        curvature = self._estimate_curvature(iterate, step=0.01)
        eigenvalues, eigenvectors = np.linalg.eigh(np.nan_to_num(curvature, posinf=0, neginf=0))
        basis = iterate.basis @ eigenvectors[:, is_unit_curvature(eigenvalues)]
        is_degenerate = np.linalg.norm(basis, axis=1) < 0.9 * np.linalg.norm(iterate.basis, axis=1)
        return np.where(is_degenerate[:, None], 0, basis)

    def _is_quadratic_maximum(self, iterate: NewtonIterate) -> bool:
        if not iterate.is_stationary:
            return False
        curvature = self._estimate_curvature(iterate, step=0.05)
        is_well_scaled = np.abs(iterate.basis[self.objective.bounded_mask]).max(initial=0) < 1e3
        return bool(is_well_scaled and np.abs(curvature - np.eye(len(curvature))).max() < 0.3)

    def _estimate_curvature(self, iterate: NewtonIterate, step: float) -> Array:
        signs = iterate.point[:0] if iterate.duals is None else iterate.duals
        return self.objective.build_model(iterate.point, iterate.basis, signs, step).curvature

    def _guess_basis(self, point: Array) -> Array:
        """Return a diagonal basis for the coordinates of `point` that are not at a bound."""
        (basis,) = guess_scale_factors(self.objective.target, point[None])
        return basis[:, ~self.objective.is_at_bound(point)]
