"""Compute a model's posterior: plan, compile, search, sample, check, recover."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import cast

import numpy as np

from pgmcli.errors import InputError, format_names
from pgmcli.expr.graph import Array
from pgmcli.failures import Failure
from pgmcli.infer import expect, methods
from pgmcli.infer.assembly import PosteriorAssembler
from pgmcli.infer.chains import Chains
from pgmcli.infer.checks import quadrature
from pgmcli.infer.checks.registry import run_checks
from pgmcli.infer.label_switching import break_label_symmetry
from pgmcli.infer.posterior import Posterior, Status
from pgmcli.model import ModelIR
from pgmcli.model.quadrature_error import Approximation
from pgmcli.optimise.multistart import modes
from pgmcli.optimise.multistart.modes import MAX_SEARCH_DIMENSIONS, ZeroDensityError, sample_near_mode
from pgmcli.rewrite import Plan, make_plan
from pgmcli.runtime.budget import Budget, Progress, ignore_progress
from pgmcli.runtime.checkpoints import Store
from pgmcli.runtime.deadline import Deadline
from pgmcli.runtime.threads import open_thread_mapper
from pgmcli.target.compiled import CompiledTarget
from pgmcli.target.discrete import MixedTarget
from pgmcli.target.domain_errors import check_constraints_on_prior, explain_zero_density
from pgmcli.target.draws import NodeDraws
from pgmcli.target.recovery import Recoverer
from pgmcli.target.reported import select_reported_nodes

PILOT_POINTS = 16
EXPECT_TAIL_NOTE = "`expect` was evaluated on the approximation, whose tails may differ from the posterior's"
RECOVERY_STREAM = 0x7265636F  # separates the random stream of recovery from that of the chains


@dataclass(frozen=True)
class InferenceResult:
    posterior: Posterior
    recoverer: Recoverer
    points: Array  # [chain, draw, coordinate]


def build_inference_plan(model: ModelIR, jobs: int) -> Plan:
    model.require_distributions()
    if not model.latent_nodes:
        location = model.declared_nodes[0].location
        raise InputError("every node is fixed or observed, so there is nothing to infer", location)
    plan = make_plan(model)
    check_constraints_on_prior(plan)
    plan = methods.plan_method(plan)
    return plan if plan.method else break_label_symmetry(plan, jobs)


def compile_target(plan: Plan, jobs: int) -> CompiledTarget:
    target_class = MixedTarget if plan.method else CompiledTarget
    return target_class(Recoverer(plan, jobs), select_reported_nodes(plan.model, plan.ranges)[0], jobs)


def explain_method(plan: Plan, jobs: int) -> str:
    """Return a sentence that names the method that would run `plan`, and why it is selected."""
    return methods.select_method(_make_request(plan, jobs))[1]


def _make_request(plan: Plan, jobs: int) -> methods.MethodRequest:
    get_target = cache(partial(compile_target, plan, jobs))
    return methods.MethodRequest(plan.model.spec.sampler.method, get_target, plan)


def infer_posterior(
    plan: Plan,
    jobs: int,
    progress: Progress = ignore_progress,
    ess_targets: Sequence[float] = (),
    store: Store | None = None,
    chains_only: bool = False,
) -> InferenceResult:
    """Run `plan`, with checkpoints in `store`. `ess_targets` overrides the spec's `ess`."""
    settings = plan.model.spec.sampler
    with np.errstate(all="ignore"), open_thread_mapper(jobs) as mapper:
        ess_targets, deadline = ess_targets or [settings.ess], Deadline(settings.max_time)
        budget = Budget(ess_targets, deadline, progress, mapper, store, chains_only=chains_only)
        return _run_inference(plan, jobs, budget)


def _run_inference(plan: Plan, jobs: int, budget: Budget) -> InferenceResult:
    settings, deadline = plan.model.spec.sampler, budget.deadline
    rng = np.random.default_rng([settings.seed, RECOVERY_STREAM])
    compile_seconds = 0.0
    for attempt in itertools.count():  # inaccurate quadrature restarts the run with a refined plan
        # Compile.
        budget.progress("compiling", None)
        start_time, request = deadline.elapsed, _make_request(plan, jobs)
        method, target = methods.prepare_method(request, jobs), cast(CompiledTarget, request.get_target())
        compile_seconds += deadline.elapsed - start_time

        # Search.
        target, rules = _run_pilot(target, method, rng, deadline)
        if rules and (refined_plan := quadrature.refine_plan(plan, rules, jobs)):
            plan = refined_plan
            continue

        # Sample, and check the sampler.
        attempt_budget = replace(budget, checkpoint_prefix=f"attempt {attempt}")
        try:
            chains = methods.run_method(method, target, attempt_budget, np.random.default_rng(settings.seed))
        except ZeroDensityError as error:
            return _build_empty_result(target, explain_zero_density(target.recoverer, error.points, rng))

        # Check the model.
        recoverer = cast(CompiledTarget, chains.target).recoverer  # the sampler may have recentred `target`
        rules = quadrature.find_inaccurate_rules(recoverer, np.concatenate(chains.points), rng)
        if not rules or deadline.expired or not (refined_plan := quadrature.refine_plan(plan, rules, jobs)):
            break
        plan = methods.plan_method(refined_plan) if plan.method else refined_plan
    chains = run_checks(replace(chains, inaccurate_rules=rules), "model", budget, rng)
    warmup_seconds = deadline.elapsed - compile_seconds - chains.sample_seconds
    seconds = {"compile": compile_seconds, "warmup": warmup_seconds, "sample": chains.sample_seconds}

    # Recover.
    budget.progress("recovering", None)
    notes = (*plan.model.scope.notes, *target.domain_errors.format_notes())
    posterior = _recover_posterior(recoverer, chains, method.status, rng, budget.chains_only)
    posterior = replace(posterior, notes=(*notes, *posterior.notes), seconds=seconds)
    if not posterior.failures:
        expectations = expect.evaluate_expectations(recoverer, chains, budget, rng)
        posterior = replace(posterior, expectations=expectations)
        if expectations and posterior.status == "approximate":
            posterior = replace(posterior, notes=(*posterior.notes, EXPECT_TAIL_NOTE))
        if failures := expect.check_undecided(expectations, deadline.timeout):
            posterior = replace(posterior, status="failed", failures=failures)
    return InferenceResult(posterior, recoverer, chains.points)


def _build_empty_result(target: CompiledTarget, failure: Failure) -> InferenceResult:
    plan, dimensions = target.plan, target.plan.dimension_count
    method = plan.model.spec.sampler.method
    posterior = Posterior("failed", (failure,), (), method, plan.marginalised_names, dimensions, (), ())
    return InferenceResult(posterior, target.recoverer, np.empty((0, 0, dimensions)))


def _run_pilot(
    target: CompiledTarget, method: methods.Method, rng: np.random.Generator, deadline: Deadline
) -> tuple[CompiledTarget, list[Approximation]]:
    """Return `target` recentred at its mode, and the quadrature rules that are inaccurate there."""
    adapts_centring = method.adapts_centring and len(target.coordinate_names) > MAX_SEARCH_DIMENSIONS
    needs_centring = target.plan.pseudo_observations and not adapts_centring
    if target.plan.method or not (needs_centring or target.plan.graph.approximations):
        return target, []
    points, _ = sample_near_mode(target, modes.draw_pilot_points(target, rng), PILOT_POINTS, rng, deadline)
    if not len(points) or not len(points := points[np.isfinite(target.log_density(points))]):
        return target, []
    target, points = target.recentre(points) or (target, points)
    return target, quadrature.find_inaccurate_rules(target.recoverer, points, rng)


def _recover_posterior(
    recoverer: Recoverer, chains: Chains, status: Status, rng: np.random.Generator, chains_only: bool
) -> Posterior:
    plan = recoverer.plan
    primary, all_reported = select_reported_nodes(plan.model, plan.ranges)
    assembler = PosteriorAssembler(recoverer, chains, rng)
    secondary, likelihoods = ((), ()) if chains_only else assembler.assemble_secondary(primary, all_reported)
    outliers, failures = assembler.compute_outliers(secondary), chains.failures
    notes = chains.failure_notes if failures and chains.failure_notes is not None else chains.notes
    if outliers and np.isnan(outliers.score).any():
        label = outliers.labels[int(np.isnan(outliers.score).argmax())]
        failures += (Failure("nan_outlier_score", detail=label),)
    posterior = Posterior(
        "failed" if failures else status,
        failures,
        (*_describe_nan_draws(secondary), *notes),
        chains.method,
        plan.marginalised_names,
        plan.dimension_count,
        assembler.assemble_primary(primary),
        secondary,
        chains.walker_count,
        outliers,
        likelihoods,
        pareto_k=chains.pareto_k,
        sample_stats=chains.sample_stats,
    )
    if discrete := chains.discrete_posterior:
        posterior = replace(posterior, log_z=discrete.log_z, log_z_error=discrete.log_z_error)
        return replace(posterior, modes=discrete.map_assignment)
    return posterior


def _describe_nan_draws(variables: Sequence[NodeDraws]) -> Iterator[str]:
    for variable in variables:
        if len(nan_indices := np.flatnonzero(np.isnan(variable.draws).any(axis=(0, 1)))):
            all_names = variable.list_element_names()
            names = format_names((all_names[index] for index in nan_indices), 1)
            cause = "a required data cell is missing" if variable.is_latent else "it is NaN in some draws"
            yield f"there is no summary of {names}: {cause}"
