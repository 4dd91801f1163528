"""Plans inference: eliminates variables from the factor graph, and transforms the rest for a sampler.

A plan for a fit sums out every discrete latent, but integrates out only the requested continuous ones.
"""

import heapq
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from pgmcli.distributions import MvNormal
from pgmcli.errors import InputError, Location, suggest_name
from pgmcli.expr.analysis.intervals import RangeAnalysis
from pgmcli.expr.graph import Expr, count_elements, substitute
from pgmcli.model import ModelIR
from pgmcli.model.grounding.ground import ground_terms
from pgmcli.model.grounding.tables import Grounding
from pgmcli.rewrite.factor_graph import Factor, FactorGraph
from pgmcli.rewrite.gaussian.coefficients import integrate_coefficients
from pgmcli.rewrite.gaussian.dense import integrate_dense
from pgmcli.rewrite.gaussian.independent import integrate_normal
from pgmcli.rewrite.gaussian.sufficient_statistics import summarise_factor
from pgmcli.rewrite.marginalise.barren import remove_barren_node
from pgmcli.rewrite.marginalise.conjugate import integrate_conjugate
from pgmcli.rewrite.marginalise.enumeration import sum_out_variable
from pgmcli.rewrite.marginalise.forward_algorithm import sum_out_chain
from pgmcli.rewrite.marginalise.linear_weights import marginalise_weight
from pgmcli.rewrite.marginalise.quadrature import integrate_numerically
from pgmcli.rewrite.reparameterise.centring import PseudoObservation, can_recentre
from pgmcli.rewrite.reparameterise.transforms import SampledNode, make_identity_transform, transform_latent
from pgmcli.rewrite.step import EliminationStep, NotApplicable

Rewrite = Callable[[FactorGraph, Expr], EliminationStep | None]

# For each variable, passes run in this order until one returns a step or raises NotApplicable.
DISCRETE_REWRITES: tuple[Rewrite, ...] = (
    sum_out_chain,  # first, because `sum_out_variable` rejects a variable whose elements are coupled
    sum_out_variable,
)
CONTINUOUS_REWRITES: tuple[Rewrite, ...] = (
    integrate_normal,  # this and `integrate_dense` match disjoint priors
    integrate_dense,
    marginalise_weight,  # before `integrate_conjugate`, which rejects a beta weight of a mixture
    integrate_conjugate,
)


@dataclass(frozen=True)
class Plan:
    graph: FactorGraph  # the graph after elimination, in the nodes' own variables
    steps: Sequence[EliminationStep]  # in elimination order; recovery runs them in reverse
    skip_reasons: Mapping[Expr, str]  # why a candidate rewrite did not apply
    summarised_factors: Sequence[Factor]  # factors replaced by sufficient statistics
    pseudo_observations: Mapping[Expr, PseudoObservation]  # for the partially centred nodes
    method: Literal["exact", "gibbs"] | None = None  # a method that handles discrete states directly
    keeps_parameterisation: bool = False  # for mode finding: no Jacobians and no non-centring

    @property
    def model(self) -> ModelIR:
        return self.graph.model

    @property
    def ranges(self) -> RangeAnalysis:
        return self.graph.ranges

    def with_pseudo_observations(self, pseudo_observations: Mapping[Expr, PseudoObservation]) -> Plan:
        return replace(self, pseudo_observations=pseudo_observations)

    @cached_property
    def state_ranges(self) -> Mapping[Expr, tuple[int, int]]:
        """The minimum and maximum state of each integer-valued free variable."""
        finite_ranges = self.graph.state_ranges if self.method else {}
        return {latent: finite_ranges[latent] for latent in self.graph.latents if latent in finite_ranges}

    @cached_property
    def grounding(self) -> Grounding:
        """The factors as tables over `state_ranges`; in a mixed model, only those that read a state."""
        factors = self.factors
        if len(self.state_ranges) != len(self.free_variables):
            factors = [factor for factor in factors if self.state_ranges.keys() & factor.variables]
        terms = [(factor.log_density, factor.axes) for factor in factors]
        return ground_terms(terms, self.state_ranges, self.ranges)

    @cached_property
    def sampled_nodes(self) -> Sequence[SampledNode]:
        values: dict[Expr, Expr] = {}
        sampled_nodes = []
        for latent, node in self.graph.latents.items():
            if latent in self.state_ranges:
                entry = make_identity_transform(node)
            else:
                pseudo_obs = self.pseudo_observations.get(latent)
                entry = transform_latent(self.graph, latent, values, pseudo_obs, self.keeps_parameterisation)
            sampled_nodes.append(entry)
            values[latent] = entry.value
        return sampled_nodes

    @cached_property
    def values(self) -> Mapping[Expr, Expr]:
        """The value of each remaining variable, as an expression of the free variables."""
        return {entry.variable: entry.value for entry in self.sampled_nodes}

    @cached_property
    def factors(self) -> Sequence[Factor]:
        """The factors as functions of the free variables, including the Jacobians."""
        absorbed_priors = {entry.absorbed_prior for entry in self.sampled_nodes}
        retained_factors = [factor for factor in self.graph.factors if factor not in absorbed_priors]
        log_densities = substitute([factor.log_density for factor in retained_factors], self.values)
        pairs = zip(log_densities, retained_factors, strict=True)
        factors = [Factor(log_density, factor.axes) for log_density, factor in pairs]
        jacobians = [] if self.keeps_parameterisation else [entry.jacobian for entry in self.sampled_nodes]
        return factors + jacobians

    @property
    def free_variables(self) -> list[Expr]:
        return [entry.free_variable for entry in self.sampled_nodes]

    @property
    def dimension_count(self) -> int:
        return sum(count_elements(variable.axes) for variable in self.free_variables)

    @cached_property
    def marginalised_names(self) -> tuple[str, ...]:
        eliminated_variables = {variable for step in self.steps for variable in step.variables}
        nodes = (node for node in self.model.declared_nodes if not node.is_observed)
        return tuple(node.name for node in nodes if node.variable in eliminated_variables)


def make_exact_plan(model: ModelIR) -> Plan:
    """Return a plan with no rewrites, for exact inference on `model`."""
    return Plan(FactorGraph(model), [], {}, [], {}, "exact")


def make_plan(model: ModelIR, use_quadrature: bool = True, retained_variables: Collection[Expr] = ()) -> Plan:
    """Plan `model`. Exclude `retained_variables`, and neighbours whose removal could couple them."""
    graph = FactorGraph(model)
    candidates = [variable for variable in graph.latents if variable not in retained_variables]
    steps = [step for variable in reversed(candidates) if (step := remove_barren_node(graph, variable))]
    adjacent_factors = graph.get_adjacent_factors(*retained_variables)
    excluded_variables = set(retained_variables).union(*(factor.variables for factor in adjacent_factors))
    skip_reasons: dict[Expr, str] = {}
    steps += apply_exact_rewrites(graph, skip_reasons, excluded_variables)
    candidates = [variable for variable in graph.latents if variable not in excluded_variables]
    for variable in candidates if use_quadrature else ():
        try:
            steps += filter(None, [integrate_numerically(graph, variable)])
        except NotApplicable as error:
            skip_reasons.setdefault(variable, str(error))
    summarised_factors = summarise_rows(graph)
    pseudo_observations = {}
    for variable, node in graph.latents.items():
        if graph.get_prior_factor(variable) and can_recentre(node):
            pseudo_observations[variable] = PseudoObservation.make_uninformative(node)
    return Plan(graph, steps, skip_reasons, summarised_factors, pseudo_observations)


def summarise_rows(graph: FactorGraph) -> list[Factor]:
    """Replace factors of `graph` by sufficient statistics where possible; return those replaced."""
    likelihoods = (factor for factor in graph.factors if not factor.is_prior)
    summaries = {factor: summary for factor in likelihoods if (summary := summarise_factor(factor))}
    graph.remove_factors(summaries)
    graph.add_factors(*(factor for replacements in summaries.values() for factor in replacements))
    return list(summaries)


def apply_exact_rewrites(
    graph: FactorGraph, skip_reasons: dict[Expr, str], excluded_variables: set[Expr]
) -> list[EliminationStep]:
    steps, visited_variables = [], set(graph.latents)
    candidates = (variable for variable in graph.latents if variable not in excluded_variables)
    queue = [(_compute_priority(graph, variable), variable) for variable in candidates]
    heapq.heapify(queue)
    while queue:
        priority, variable = heapq.heappop(queue)
        if variable not in graph.latents or not graph.latents[variable].marginalise:
            continue
        if (current_priority := _compute_priority(graph, variable)) > priority:
            heapq.heappush(queue, (current_priority, variable))
        elif step := _apply_passes(graph, variable, skip_reasons):
            steps.append(step)
            for indicator in graph.indicators - visited_variables:
                visited_variables.add(indicator)
                heapq.heappush(queue, (_compute_priority(graph, indicator), indicator))
    return steps


def _apply_passes(graph: FactorGraph, latent: Expr, skip_reasons: dict[Expr, str]) -> EliminationStep | None:
    is_discrete = latent in graph.state_ranges
    # Sampling a scalar continuous node is cheaper than the per-row cost of eliminating it.
    if not is_discrete and not latent.axes:
        return None
    for rewrite in DISCRETE_REWRITES if is_discrete else CONTINUOUS_REWRITES:
        try:
            if step := rewrite(graph, latent):
                return step
        except NotApplicable as error:
            skip_reasons[latent] = str(error)
            return None
    return None


def _compute_priority(graph: FactorGraph, variable: Expr) -> tuple[int, ...]:
    """Return the sort key of `variable`: large plates first, then independent elements before coupled ones.

    Continuous nodes precede discrete ones, because summing out would destroy normality and conjugacy.
    """
    node, is_discrete = graph.latents[variable], variable in graph.state_ranges
    is_vector = isinstance(node.dist, MvNormal) and node.dist.axis in variable.axes[:1]
    is_coupled = node.chain_axis is not None or is_vector
    factors = graph.get_adjacent_factors(variable) if is_discrete else []
    neighbours = {neighbour for factor in factors for neighbour in factor.variables}
    discrete_degree = len(graph.state_ranges.keys() & neighbours)
    plate_size, size = variable.axes[0].size if variable.axes else 0, count_elements(variable.axes)
    return -plate_size, is_coupled, is_discrete, discrete_degree, -size, -variable.serial


OPTION_LOCATION = Location.from_option("marginalise")


def plan_fit(model: ModelIR, marginalise: Collection[str] = ()) -> Plan:
    model.require_distributions()
    requested_variables = [_get_latent_variable(model, name) for name in dict.fromkeys(marginalise)]
    graph = FactorGraph(model)
    continuous_variables = {latent for latent, node in graph.latents.items() if not node.dist.is_discrete}
    excluded_variables = continuous_variables.difference(requested_variables)
    candidates = [x for x, node in graph.latents.items() if node.is_observed or node.dist.is_discrete]
    steps = [step for variable in reversed(candidates) if (step := remove_barren_node(graph, variable))]
    skip_reasons: dict[Expr, str] = {}
    steps += apply_exact_rewrites(graph, skip_reasons, excluded_variables)
    for variable in requested_variables:
        if variable in graph.latents and not variable.axes:
            with suppress(NotApplicable):
                steps += filter(None, [integrate_conjugate(graph, variable)])
    if remaining_variables := [variable for variable in requested_variables if variable in graph.latents]:
        try:
            steps.append(integrate_coefficients(graph, remaining_variables))
        except NotApplicable as error:
            node = graph.latents[remaining_variables[0]]
            message = f"`{node.name}` cannot be integrated out exactly, since {error}"
            raise InputError(message, node.location) from error
    for variable, node in graph.latents.items():
        if node.dist.is_discrete:
            skip_reason = skip_reasons.get(variable, "it has `marginalise: false` or unbounded support")
            raise InputError(
                f"`{node.name}` cannot be summed out for a fit, since {skip_reason}",
                node.location,
                "use `pgm run`",
            )
    if not graph.latents and not requested_variables:
        location = model.declared_nodes[0].location
        raise InputError(
            "the model has no continuous latent node, so there is no parameter to fit",
            location,
            "see `pgm query --map`",
        )
    return Plan(graph, steps, skip_reasons, [], {}, keeps_parameterisation=True)


def _get_latent_variable(model: ModelIR, name: str) -> Expr:
    node = model.nodes.get(name)
    if node is None:
        raise InputError(f"`{name}` is not a node", OPTION_LOCATION, suggest_name(name, model.nodes))
    if node.variable is None or node.is_observed:
        raise InputError(f"`{name}` is not latent, so it cannot be integrated out", OPTION_LOCATION)
    return node.variable
