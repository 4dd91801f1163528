"""Solves large L1 problems: the lasso, sparse transforms, total variation and Laplace noise."""

from functools import cached_property

import numpy as np

from pgmcli.expr.evaluate import evaluate_fixed
from pgmcli.expr.graph import Array, make_input
from pgmcli.failures import Failure
from pgmcli.optimise.checks import MAX_BOUND_GRADIENT, find_node_names
from pgmcli.optimise.l1 import active_set
from pgmcli.optimise.l1.interior_point import InteriorPointSolver
from pgmcli.optimise.l1.loss import CosineMap, SmoothLoss
from pgmcli.optimise.l1.problem import L1Penalty, L1Problem, L1Solution, build_problem
from pgmcli.optimise.l1.proximal import MAX_HESSIAN_SIZE, ProximalSolver, get_max_hessian_size
from pgmcli.optimise.newton import DIFFERENCE_STEP
from pgmcli.optimise.result import Indices, ModeSolver, Optimum
from pgmcli.rewrite import Plan
from pgmcli.rewrite.factor_graph import Factor
from pgmcli.runtime.deadline import Deadline

MAX_PROXIMAL_STEPS = 50_000
INITIAL_PROXIMAL_STEPS = 200
MAX_OUTER_COORDINATE = 25.0  # the limit of the search in a log or logit coordinate
OUTER_TOLERANCE = 1e-4  # in standard deviations


def create_solver(plan: Plan, jobs: int) -> ModeSolver | None:
    """Return None unless the L1 terms are affine and unbounded in all but a few outer coordinates."""
    problem = build_problem(plan)
    if problem is None:
        return None
    is_separable = problem.build_penalty(np.full(plan.dimension_count, 0.5)).is_separable
    method = "proximal gradient steps" if is_separable else "an interior-point method"

    def find_optimum(rng: np.random.Generator, deadline: Deadline) -> Optimum:
        with np.errstate(all="ignore"):
            return _ProfileOptimiser(plan, problem, jobs, rng, deadline).find_optimum()

    description = f"L1 minimisation by {method}, checked against the optimality conditions."
    return ModeSolver(description, find_optimum)


class _ProfileOptimiser:
    """Optimises the outer coordinates, solving the inner L1 problem at each of their values."""

    def __init__(
        self, plan: Plan, problem: L1Problem, jobs: int, rng: np.random.Generator, deadline: Deadline
    ):
        self.plan, self.problem, self.jobs, self.rng, self.deadline = plan, problem, jobs, rng, deadline
        self.smooth_loss = SmoothLoss(problem.smooth_terms, problem.inner, problem.outer, jobs)
        self.solution = L1Solution(np.zeros(self.smooth_loss.size), np.zeros(0), False)
        self.penalty: L1Penalty
        self.failures: list[Failure] = []
        self.notes: list[str] = []

    def find_optimum(self) -> Optimum:
        outer, inner_size = np.zeros(len(self.smooth_loss.outer_values)), self.smooth_loss.size
        outer_variance = np.zeros(self.plan.dimension_count)
        if not np.isfinite(self.smooth_loss(self.solution.point)[0]):
            return Optimum(outer_variance, failures=(Failure("l1_zero_density"),))
        if outer.size:
            outer, outer_variance = self._optimise_outer_values(outer)
        self._solve_inner(outer)
        variance, sd = self._analyse_solution(), None
        if variance is not None and not self.failures:
            if self.problem.transforms:
                self.notes.append("sd is not computed, since the L1 penalty applies to a transform")
            else:
                outer_variance[:inner_size] *= variance > 0
                sd = np.sqrt(outer_variance + np.pad(variance, (0, outer.size)))
        if not self.smooth_loss.is_quadratic:
            self.notes.append("only one initial point was used, so a non-convex loss may have a better mode")
        outer = np.where(abs(outer) == MAX_OUTER_COORDINATE, outer * np.inf, outer)
        point = np.concatenate([self.solution.point, outer])
        for free, op in self.problem.transforms.items():
            span = self.smooth_loss.slices[free]
            point[span] = CosineMap(op, free, self.jobs).apply_adjoint(point[span])
        indices = np.arange(len(point))
        permutation = np.concatenate([indices[self.smooth_loss.slices[f]] for f in self.plan.free_variables])
        sd = None if sd is None else np.where(sd > 0, sd, np.nan)[permutation]
        return Optimum(point[permutation], sd=sd, failures=tuple(self.failures), notes=tuple(self.notes))

    def _solve_inner(self, outer: Array) -> None:
        self.smooth_loss.outer_values, self.penalty = outer, self.problem.build_penalty(outer)
        args, start = (self.smooth_loss, self.penalty, self.rng, self.deadline), self.solution.point
        if not self.penalty.is_separable:
            self.solution = InteriorPointSolver(*args).solve(start)
            return
        is_small = self.smooth_loss.size <= MAX_HESSIAN_SIZE
        max_steps = INITIAL_PROXIMAL_STEPS if is_small else MAX_PROXIMAL_STEPS
        self.solution = ProximalSolver(*args).solve(start, max_steps)
        if is_small and not self.solution.converged:  # Newton's method tolerates ill-conditioning
            start = InteriorPointSolver(*args).solve(self.solution.point).point
            self.solution = ProximalSolver(*args).solve(start, MAX_HESSIAN_SIZE)

    def _analyse_solution(self) -> Array | None:
        """Check that the inner solution is a strict optimum, and return its variances if they are known."""
        x = self.solution.point
        if not self.solution.converged:
            if self.deadline.expired:
                self._add_failure("l1_timeout", np.arange(len(x)), self.deadline.timeout)
            else:
                self._add_failure("l1_not_converged", np.arange(len(x)))
            return None
        if self.penalty.is_separable:
            analysis = active_set.analyse_separable_solution(self.smooth_loss, self.penalty, x)
        else:
            solver = InteriorPointSolver(self.smooth_loss, self.penalty, self.rng, self.deadline)
            analysis = active_set.analyse_general_solution(solver, x)
        if analysis.flat_indices is None:
            cause = f"the nonzero L1 terms exceed the limit of {get_max_hessian_size(self.smooth_loss):,}"
            self.notes.append(f"sd is not computed, nor is the mode checked for uniqueness, since {cause}")
        elif analysis.flat_indices.size:
            self._add_failure("l1_not_unique", analysis.flat_indices)
        elif analysis.variance is None:
            self.notes.append(f"sd is not computed for more than {MAX_HESSIAN_SIZE:,} unknowns")
        return analysis.variance

    @cached_property
    def _lagrangian(self) -> SmoothLoss:
        problem = self.problem
        duals = [make_input("multiplier", term.axes) for term in problem.l1_terms]
        pairs = zip(duals, problem.l1_terms, strict=True)
        terms = [Factor(-dual * term.log_density, term.axes) for dual, term in pairs]
        return SmoothLoss([*problem.smooth_terms, *terms], problem.outer, [*problem.inner, *duals], self.jobs)

    def _evaluate_profile(self, outer: Array) -> tuple[float, Array]:
        """Return the minimum loss given `outer`, and its gradient by the envelope theorem."""
        self._solve_inner(outer.copy())
        x = self.solution.point
        self._lagrangian.outer_values = np.concatenate([x, self.solution.multipliers])
        return self.smooth_loss(x)[0] + float(abs(self.penalty(x)).sum()), self._lagrangian(outer)[1]

    def _optimise_outer_values(self, outer: Array) -> tuple[Array, Array]:
        """Return the optimal `outer` values, and the variance that they contribute to every coordinate."""
        from scipy.optimize import minimize

        is_bounded = np.zeros(self.plan.dimension_count, bool)
        for block in self.plan.sampled_nodes:
            mask = evaluate_fixed(block.transformed_mask, block.free_variable.axes)
            is_bounded[self.smooth_loss.slices[block.free_variable]] = mask.ravel()
        is_bounded = is_bounded[self.smooth_loss.size :]
        limits = np.where(is_bounded, MAX_OUTER_COORDINATE, np.inf)
        # Take short steps, since log-scale gradients vanish near a bound.
        for _ in range(int(MAX_OUTER_COORDINATE)):
            radius = np.where(is_bounded, 1.5, np.inf)
            bounds = np.c_[np.maximum(outer - radius, -limits), np.minimum(outer + radius, limits)]
            options = {"ftol": 1e-13, "gtol": 1e-7, "maxfun": 60 + 20 * len(outer)}
            previous = outer
            outer = minimize(self._evaluate_profile, outer, jac=True, bounds=bounds, options=options).x
            if (abs(outer - previous) < 0.99 * radius).all() or self.deadline.expired:
                break
        gradient = self._evaluate_profile(outer)[1]
        # Near a bound, the gradient and curvature in a log coordinate are similar, and both vanish.
        hessian = self._differentiate_profile(outer, np.arange(len(outer)))[0].diagonal()
        is_near_bound = is_bounded & (gradient * outer < 0) & (abs(gradient) > 0.5 * hessian)
        at_bound = (is_near_bound | (abs(outer) >= limits)) & (abs(gradient) < MAX_BOUND_GRADIENT)
        outer = np.where(at_bound, np.sign(outer) * MAX_OUTER_COORDINATE, outer)
        free_indices = np.flatnonzero(~at_bound)
        hessian, sensitivity = self._differentiate_profile(outer, free_indices)
        scale_factor, null_space = active_set.split_null_space((hessian + hessian.T) / 2)
        scaled_gradient = self._evaluate_profile(outer)[1][free_indices] @ scale_factor
        outer[free_indices] -= scale_factor @ scaled_gradient if (abs(scaled_gradient) < 0.1).all() else 0
        scaled_gradient = self._evaluate_profile(outer)[1][free_indices] @ scale_factor
        is_interior = not (abs(outer) >= limits)[free_indices].any()
        if null_space.size or not is_interior or not (abs(scaled_gradient) < OUTER_TOLERANCE).all():
            self._add_failure("l1_flat_profile", self.smooth_loss.size + free_indices)
        variance = np.zeros(self.plan.dimension_count)
        variance[: self.smooth_loss.size] = np.sum((sensitivity.T @ scale_factor) ** 2, axis=1)
        variance[self.smooth_loss.size + free_indices] = np.sum(scale_factor**2, axis=1)
        return outer, variance

    def _differentiate_profile(self, outer: Array, indices: Indices) -> tuple[Array, Array]:
        """Return central differences of the profile gradient and the inner solution along `indices`."""
        hessian = np.zeros((len(indices), len(indices)))
        sensitivity = np.zeros((len(indices), self.smooth_loss.size))
        for row, index in enumerate(indices):
            for step in (DIFFERENCE_STEP, -DIFFERENCE_STEP):
                gradient = self._evaluate_profile(outer + step * (np.arange(len(outer)) == index))[1]
                hessian[row] += gradient[indices] / (2 * step)
                sensitivity[row] += self.solution.point / (2 * step)
        return hessian, sensitivity

    def _add_failure(self, code: str, indices: Indices, threshold: float = np.nan) -> None:
        mask = np.isin(np.arange(self.plan.dimension_count), indices)
        names = find_node_names(self.plan, mask, [*self.smooth_loss.slices])
        self.failures.append(Failure(code, names, threshold=threshold))
