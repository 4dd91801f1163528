"""Selects and runs a solver for a plan, and collects the estimates at the mode."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from pgmcli.errors import InputError
from pgmcli.expr.evaluate import evaluate
from pgmcli.expr.graph import Array, Expr
from pgmcli.failures import Failure
from pgmcli.frontend.declarations.markov_fields import compute_constant_normalisers
from pgmcli.optimise.estimates import compute_estimates, compute_latent_values
from pgmcli.optimise.multistart.modes import ZeroDensityError
from pgmcli.optimise.nonsmooth import split_l1_terms
from pgmcli.optimise.result import FittedModel, ModeSolver, Optimum
from pgmcli.optimise.solvers import dense
from pgmcli.rewrite import Plan
from pgmcli.rewrite.factor_graph import sum_factors
from pgmcli.rewrite.gaussian.independent import GaussianStep
from pgmcli.rewrite.plan import summarise_rows
from pgmcli.runtime.deadline import Deadline
from pgmcli.target.compiled import CompiledTarget
from pgmcli.target.domain_errors import explain_zero_density
from pgmcli.target.evaluator import unpack_values
from pgmcli.target.recovery import Recoverer

MAX_MULTISTART_DIMENSIONS = 150
MAX_DENSE_DIMENSIONS = 2000
MAX_VARIANCE_INFLATION = 1e9
EXPECT_SKIPPED_NOTE = "`expect` was not evaluated, since a mode has no probabilities; `pgm run` evaluates it"
BAND_DRAWS, MAX_BAND_ELEMENTS = 1000, 2_000_000


def select_solver(plan: Plan, jobs: int) -> tuple[Plan, ModeSolver]:
    """Return `plan`, with sufficient statistics if the solver uses them, and the solver for it."""
    from pgmcli.optimise.l1.solver import create_solver as l1_solver
    from pgmcli.optimise.least_squares import solver as linear
    from pgmcli.optimise.solvers import large_scale

    if not plan.dimension_count:
        return plan, ModeSolver("None, since every node is marginalised.", lambda *_: Optimum(np.empty(0)))
    if solver := linear.create_solver(plan, jobs):
        return plan, solver
    if plan.dimension_count > MAX_MULTISTART_DIMENSIONS:
        solver = l1_solver(plan, jobs) if split_l1_terms(plan)[1] else large_scale.create_solver(plan, jobs)
    if solver:
        return plan, solver
    if plan.dimension_count > MAX_DENSE_DIMENSIONS:
        limit = f"a fit with general nonsmooth terms is limited to {MAX_DENSE_DIMENSIONS:,} unknowns"
        message = f"{limit}, but the model has {plan.dimension_count:,}"
        hint = "apply the nonsmooth terms to unbounded nodes, or to one linear map of them"
        raise InputError(message, hint=hint)
    plan = replace(plan, summarised_factors=summarise_rows(plan.graph))
    return plan, dense.create_solver(CompiledTarget(Recoverer(plan, jobs), [], jobs))


def fit_plan(plan: Plan, jobs: int) -> FittedModel:
    model, settings = plan.model, plan.model.spec.sampler
    rng, deadline = np.random.default_rng(settings.seed), Deadline(settings.max_time)
    plan, solver = select_solver(plan, jobs)
    recoverer, compile_time = Recoverer(plan, jobs), deadline.elapsed
    try:
        with np.errstate(all="ignore"):
            optimum = solver.solve(rng, deadline)
    except ZeroDensityError as error:
        failure = explain_zero_density(recoverer, error.points, rng)
        points = np.empty((0, plan.dimension_count))
        return FittedModel(model, solver.description, -math.inf, (), {}, recoverer, points, (failure,))
    seconds = {"compile": compile_time, "solve": deadline.elapsed - compile_time}
    point = optimum.finite_point
    (log_density,) = evaluate([sum_factors(plan.factors)], unpack_values(point[None], plan.free_variables))
    values = compute_latent_values(plan, optimum.point)
    estimates = compute_estimates(recoverer, optimum, values)
    failures = (*_check_collinearity(plan, values),) or optimum.failures or (*_check_estimates(plan, values),)
    if not failures and not np.isfinite(log_density[0]):
        failures = (explain_zero_density(recoverer, point[None], rng),)
    constants, field_notes = compute_constant_normalisers(model.markov_fields)
    expect_notes = [EXPECT_SKIPPED_NOTE] if model.assertions else []
    notes = (*model.scope.notes, *optimum.notes, *field_notes, *expect_notes)
    total = float(log_density[0]) + sum(constants.values())
    points = _sample_laplace(point, optimum, rng)
    return FittedModel(
        model, solver.description, total, estimates, values, recoverer, points, failures, notes, seconds
    )


def _check_collinearity(plan: Plan, values: dict[Expr, Array]) -> Iterator[Failure]:
    """Yield a failure per ill-conditioned design, since marginalising squares its condition number."""
    for step in plan.steps:
        if not isinstance(step, GaussianStep) or step.max_variance_inflation is None:
            continue
        inflation = float(evaluate([step.max_variance_inflation], values)[0][0])
        if not inflation < MAX_VARIANCE_INFLATION:
            names = tuple(node.name for node in plan.model.latent_nodes if node.variable in step.variables)
            yield Failure("collinear_design", names, inflation, MAX_VARIANCE_INFLATION)


def _check_estimates(plan: Plan, values: dict[Expr, Array]) -> Iterator[Failure]:
    for node in plan.model.latent_nodes:
        if node.variable in values and not node.is_observed and not np.isfinite(values[node.variable]).all():
            yield Failure("infinite_estimate", (node.name,))


def _sample_laplace(point: Array, optimum: Optimum, rng: np.random.Generator) -> Array:
    scale_factor = optimum.scale_factor
    if scale_factor is None or not scale_factor.size or len(point) * BAND_DRAWS > MAX_BAND_ELEMENTS:
        return point[None]
    normals = rng.standard_normal((BAND_DRAWS, scale_factor.shape[1]))
    return np.vstack([point, point + normals @ scale_factor.T])
