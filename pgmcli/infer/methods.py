"""The ordered table of inference methods, and their selection, compilation and execution."""

import importlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pkgutil import resolve_name
from typing import NamedTuple

import numpy as np

from pgmcli import limits
from pgmcli.discrete.elimination_order import MAX_SUBGRAPH_TABLE
from pgmcli.discrete.solver import ExactSolver, ImpossibleEvidenceError, TableTooLargeError
from pgmcli.errors import InputError, format_names
from pgmcli.infer.chains import Chains
from pgmcli.infer.checks.registry import run_checks
from pgmcli.infer.mcmc.driver import MAX_EMCEE_DIMENSIONS
from pgmcli.infer.posterior import Status
from pgmcli.model import ModelIR
from pgmcli.model.grounding.subnetwork import build_subnetwork, is_large
from pgmcli.native.kernel import Kernel
from pgmcli.optimise.multistart.modes import MAX_SEARCH_DIMENSIONS
from pgmcli.rewrite import Plan, make_plan
from pgmcli.rewrite.plan import make_exact_plan
from pgmcli.runtime.budget import Budget
from pgmcli.target.discrete import MAX_EXACT_VARIABLES, DiscreteVariables
from pgmcli.target.protocols import Target

MAX_AUTO_EMCEE_DIMENSIONS = 30  # above this, `auto` selects NUTS


class MethodRequest(NamedTuple):
    """The inputs of the selection of a method."""

    name: str  # the spec's `method`
    get_target: Callable[[], Target]  # lazy, since `explain` needs no target for a discrete method
    plan: Plan | None = None
    can_evaluate: bool = True  # False until the kernels are compiled

    @property
    def dimensions(self) -> int:
        return len(self.get_target().coordinate_names)

    @property
    def size_text(self) -> str:
        return f"{self.dimensions:,} value{'s' * (self.dimensions != 1)} to sample"


@dataclass(frozen=True)
class Method:
    name: str
    sampler: str  # "module:function", imported lazily; called with (*arguments, target, budget, rng)
    explain: Callable[[MethodRequest], str | None]  # returns why the method applies, or None if it does not
    status: Status = "converged"  # if every check passes
    build_plan: Callable[[Plan, bool], Plan | None] | None = None  # the flag is True if it was requested
    iter_kernels: Callable[[Target], Iterable[Kernel]] = lambda target: ()  # compiled before sampling
    precompile: str = ""  # "module:function", called while the kernels compile
    adapts_centring: bool = False  # itself, and more cheaply, if there are too many dimensions to search
    arguments: tuple[str, ...] = ()


def plan_method(plan: Plan) -> Plan:
    """Return the plan of the first method that needs its own and is requested or suitable, else `plan`."""
    name = plan.model.spec.sampler.method
    for method in METHODS:
        build_plan = method.build_plan if name in ("auto", method.name) else None
        if build_plan and (method_plan := build_plan(plan, name == method.name)):
            return method_plan
    return plan


def select_method(request: MethodRequest) -> tuple[Method, str]:
    """Return the first method that applies to `request`, and the explanation of that choice."""
    return next((method, explanation) for method in METHODS if (explanation := method.explain(request)))


def prepare_method(request: MethodRequest, jobs: int) -> Method:
    """Select a method and compile its kernels, concurrently with its imports if `jobs` > 1."""
    method, kernels = select_method(request._replace(can_evaluate=False))[0], []
    for kernel in method.iter_kernels(request.get_target()):
        kernels.append(kernel)
        if jobs == 1:
            kernel.wait_until_compiled()
    if kernels:
        importlib.import_module("numpy.ma")  # NumPy imports it lazily at the first median
        resolve_name(method.sampler)
    if method.precompile:
        resolve_name(method.precompile)()
    for kernel in kernels:
        kernel.wait_until_compiled()
    return select_method(request)[0]


def run_method(method: Method, target: Target, budget: Budget, rng: np.random.Generator) -> Chains:
    """Sample and check `target`; on failure, return the fallback sampler's chains if they pass.

    Raise `ZeroDensityError` if no initial point is valid.
    """
    sample = resolve_name(method.sampler)
    chains = run_checks(sample(*method.arguments, target, budget, rng), "sampler", budget, rng)
    if not chains.failures or not chains.run_fallback or budget.deadline.expired:
        return chains
    fallback_chains = run_checks(chains.run_fallback(), "sampler", budget, rng)
    return chains if fallback_chains.failures else fallback_chains


def _plan_exact(plan: Plan, is_requested: bool) -> Plan | None:
    model = plan.model
    if is_requested:
        return _build_exact_plan(plan, _require_exact_plan(model))
    if _find_non_finite_latents(model) or sum(node.size for node in model.latent_nodes) > MAX_EXACT_VARIABLES:
        return None
    try:
        exact_plan = make_exact_plan(model)
        return _build_exact_plan(plan, exact_plan) if DiscreteVariables(exact_plan).is_tractable else None
    except InputError:
        return None  # a term exceeds the table size limit, but a rewrite may have summed it out


def _plan_gibbs(plan: Plan, is_requested: bool) -> Plan | None:
    model, graph = plan.model, plan.graph
    if is_requested:
        variables = [node.variable for node in model.latent_nodes if node.variable is not None]
        if finite_latents := [variable for variable in variables if variable in model.scope.state_ranges]:
            return _build_gibbs_plan(make_plan(model, retained_variables=finite_latents))
        message = "method `gibbs` requires a latent with a finite set of states, and this model has none"
        raise InputError(message, model.latent_nodes[0].location, "use {option}", "method=auto")
    latents = [v for v in graph.latents if v in graph.state_ranges and v not in graph.indicators]
    if not any(variable.axes for variable in latents):
        return None
    return _try_gibbs_plan(plan) or _try_gibbs_plan(make_plan(model, retained_variables=latents))


def _build_exact_plan(plan: Plan, unreduced_plan: Plan) -> Plan:
    """Reuse `plan` if it has no latents, since its rewrites give conditional moments of derived nodes."""
    return unreduced_plan if plan.graph.latents else replace(plan, method="exact")


def _build_gibbs_plan(plan: Plan) -> Plan:
    """Disable partial centring, under which a discrete update would also move continuous children."""
    return replace(plan, method="gibbs", pseudo_observations={})


def _try_gibbs_plan(plan: Plan) -> Plan | None:
    plan = _build_gibbs_plan(plan)
    try:
        return plan if plan.grounding else None
    except InputError:
        return None


def _find_non_finite_latents(model: ModelIR) -> list[str]:
    return [node.name for node in model.latent_nodes if node.variable not in model.scope.state_ranges]


def _require_exact_plan(model: ModelIR) -> Plan:
    if non_finite_names := _find_non_finite_latents(model):
        names, location = format_names(non_finite_names), model.nodes[non_finite_names[0]].location
        message = f"method `exact` requires every latent to have a finite set of states, unlike {names}"
        raise InputError(message, location, "use {option}", "method=auto")
    plan = make_exact_plan(model)
    if is_large(model.latent_nodes):
        subnetwork = build_subnetwork(plan.grounding, model.latent_nodes)
        table_size = ExactSolver(subnetwork).compute_max_table_size()
        if table_size > MAX_SUBGRAPH_TABLE:
            required_size = f"2^{table_size.bit_length() - 1} cells for a subgraph of the network alone"
            raise _make_table_size_error(model, required_size)
    try:
        with suppress(ImpossibleEvidenceError):  # the run reports the cause
            DiscreteVariables(plan).solver.compute_log_z()
    except TableTooLargeError as error:
        raise _make_table_size_error(model, f"about 2^{error.entry_count.bit_length() - 1} cells") from None
    return plan


def _make_table_size_error(model: ModelIR, required_size: str) -> InputError:
    limit = f"2^{limits.MAX_TABLE_ENTRIES.bit_length() - 1}"
    message = f"method `exact` would need a table of {required_size}, and the limit is {limit}"
    location = model.latent_nodes[0].location
    return InputError(message, location, "sample the model with {option}", "method=gibbs")


def _explain_exact(request: MethodRequest) -> str | None:
    description = "An exact solution by variable elimination, with independent draws from it."
    return description if request.plan and request.plan.method == "exact" else None


def _explain_gibbs(request: MethodRequest) -> str | None:
    if not request.plan or request.plan.method != "gibbs":
        return None
    description = "Gibbs sweeps over the discrete values, with cluster moves where they are valid"
    if len(request.plan.state_ranges) < len(request.plan.free_variables):
        return f"{description}, alternating with HMC updates of the continuous values."
    return f"{description}; log Z by annealed importance sampling."


def _explain_direct(request: MethodRequest) -> str | None:
    return None if request.dimensions else "Independent draws, since every latent is marginalised."


def _explain_approximation(name: str, request: MethodRequest) -> str | None:
    return f"A Gaussian approximation ({name}), because it was requested." if request.name == name else None


def _explain_emcee(request: MethodRequest) -> str | None:
    if request.name == "emcee":
        return "emcee, as requested."
    if request.name != "auto" or request.dimensions > MAX_EMCEE_DIMENSIONS:
        return None
    if request.get_target().has_foreign_call:
        return "emcee, since a Python function has no exact gradient."
    if request.can_evaluate and _is_piecewise_constant(request.get_target()):
        return "emcee, since the density has no gradient in some coordinates."
    return None


def _explain_nuts(request: MethodRequest) -> str | None:
    if request.name == "nuts":
        return "NUTS, as requested."
    is_large_model = request.name == "auto" and request.dimensions > MAX_AUTO_EMCEE_DIMENSIONS
    return f"NUTS, since with {request.size_text} it is faster than emcee." if is_large_model else None


def _explain_default(request: MethodRequest) -> str | None:
    reason = f"emcee, which is fastest with only {request.size_text}"
    return f"{reason}; NUTS is the fallback if it mixes poorly." if request.name == "auto" else None


def _iter_emcee_kernels(target: Target) -> Iterable[Kernel]:
    return target.iter_kernels(for_mode_search=True, for_nuts=False)


def _iter_nuts_kernels(target: Target) -> Iterable[Kernel]:
    return target.iter_kernels(len(target.coordinate_names) <= MAX_SEARCH_DIMENSIONS, for_nuts=True)


def _is_piecewise_constant(target: Target) -> bool:
    """Return whether some coordinate, such as a count, has zero gradient at every test point."""
    with np.errstate(all="ignore"):
        points = target.draw_prior(16, np.random.default_rng(0))
    if len(target.coordinate_names) > MAX_AUTO_EMCEE_DIMENSIONS:
        results = target.get_lane_kernel()(points)  # the sampler's kernel, so that only one is compiled
        gradients = results[np.isfinite(results).all(axis=1), 1:]
    else:
        log_densities, gradients = target.compute_gradient(points)
        gradients = gradients[np.isfinite(log_densities)]
    return len(gradients) > 0 and not gradients.any(axis=0).all()


_EMCEE, _NUTS = "pgmcli.infer.mcmc.ensemble.sampler", "pgmcli.infer.mcmc.nuts.sampler"
_APPROXIMATE = "pgmcli.infer.approximate.sampler:sample_approximation"
METHODS = (  # the first that applies is selected
    Method("exact", "pgmcli.infer.exact:solve_exact", _explain_exact, "exact", _plan_exact),
    Method("gibbs", "pgmcli.infer.mcmc.gibbs.sampler:sample_gibbs", _explain_gibbs, build_plan=_plan_gibbs),
    Method("direct", "pgmcli.infer.exact:sample_direct", _explain_direct),
    Method("emcee", f"{_EMCEE}:sample_emcee", _explain_emcee, iter_kernels=_iter_emcee_kernels),
    Method(
        "nuts",
        f"{_NUTS}:sample_nuts",
        _explain_nuts,
        iter_kernels=_iter_nuts_kernels,
        precompile=f"{_NUTS}:compile_trajectory",
        adapts_centring=True,
    ),
    *(
        Method(name, _APPROXIMATE, partial(_explain_approximation, name), "approximate", arguments=(name,))
        for name in ("laplace", "vi", "vi-meanfield", "vi-fullrank")
    ),
    Method("auto", f"{_EMCEE}:sample_with_fallback", _explain_default, iter_kernels=_iter_emcee_kernels),
)
