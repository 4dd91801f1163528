"""The plated factor graph, from which the planner removes variables."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property

from pgmcli.distributions import Dirichlet
from pgmcli.expr.analysis.intervals import RangeAnalysis
from pgmcli.expr.graph import Axes, Expr, find_inputs, to_expr
from pgmcli.expr.ops.arithmetic import add_all, mask_log_prob
from pgmcli.expr.ops.elementwise import MAX_FLOAT, MIN_FLOAT, Range
from pgmcli.expr.ops.indexing import reduce_sum
from pgmcli.model import ModelIR, Node


@dataclass(frozen=True, eq=False)
class Factor:
    """A factor that adds the sum of `log_density` over `axes` to the joint log density."""

    log_density: Expr
    axes: Axes
    node: Node | None = None  # set until a rewrite merges the node's term into another factor
    marginalises_hidden: bool = False  # whether the unobserved elements of `node` are integrated out
    gaussian_form: object = None  # the residual and variance of a normal marginal, for the next rewrite

    @cached_property
    def variables(self) -> list[Expr]:
        # A flat prior's log density omits its variable.
        variable = self.owner.variable if self.is_prior else None
        inputs = find_inputs(self.log_density)
        return list(dict.fromkeys(inputs if variable is None else [variable, *inputs]))

    @property
    def owner(self) -> Node:
        assert self.node
        return self.node

    @property
    def display_name(self) -> str:
        return f"`{self.node.name}`" if self.node else "a shared factor"

    @property
    def is_prior(self) -> bool:
        return self.node is not None and not self.node.is_observed

    @property
    def value(self) -> Expr:
        """The value at which the density of `node` is evaluated."""
        observation = self.owner.observation
        return observation.values if observation and self.marginalises_hidden else self.owner.expr

    @property
    def included_mask(self) -> Expr:
        """The mask of the elements of `node` whose density the factor includes."""
        observation = self.owner.observation
        if observation is None:
            return to_expr(1)
        return ~(observation.unmodelled_mask | (observation.missing_mask if self.marginalises_hidden else 0))

    def build_constraints(self, conditions: Iterable[Expr]) -> list[Factor]:
        """Return indicator factors for `conditions` and for any censoring limits of `node`."""
        observation, constraints = self.owner.observation, list(conditions)
        if observation:
            constraints = [condition | self.owner.exempt_mask for condition in constraints]
        if observation and observation.is_censored and not self.marginalises_hidden:
            low, high = observation.get_bounds()
            constraints.append((low <= self.value) & (self.value <= high))
        return [Factor(mask_log_prob(condition, 0), condition.axes) for condition in constraints]


def depends_on(variables: Collection[Expr], *exprs: Expr) -> bool:
    """Return whether any of `exprs` depends on any of `variables`."""
    return not set(variables).isdisjoint(find_inputs(*exprs))


def sum_factors(factors: Iterable[Factor]) -> Expr:
    """Return the joint log density of `factors`. `build_optimised_sum` is the form for kernels."""
    return add_all(reduce_sum(factor.log_density, factor.axes) for factor in factors)


class FactorGraph:
    def __init__(self, model: ModelIR) -> None:
        self.model = model
        self.latents: dict[Expr, Node] = {}
        self.indicators: set[Expr] = set()  # the implicit component indicators of mixtures
        self.state_ranges = dict(model.scope.state_ranges)
        self.factors: dict[Factor, None] = {}
        self.approximations = list(model.approximations)
        self.ranges = RangeAnalysis()
        self._adjacency: dict[Expr, dict[Factor, None]] = {}
        for node in model.latent_nodes:
            self._register_latent(node)
        for node in model.random_nodes:
            self.add_factors(Factor(node.build_log_term(), node.term_axes, node))
        self.add_factors(*(Factor(term.log_weight, term.axes) for term in model.extra_terms))

    def add_indicator(self, node: Node, state_count: int) -> None:
        variable = self._register_latent(node)
        self.indicators.add(variable)
        self.state_ranges[variable] = 0, state_count - 1

    def _register_latent(self, node: Node) -> Expr:
        assert node.variable is not None
        self.latents[node.variable] = node
        self._adjacency[node.variable] = {}
        self.ranges.assume_range(node.variable, self._compute_support(node), node.dist.is_discrete)
        if isinstance(node.dist, Dirichlet):
            self.ranges.assume_range(reduce_sum(node.variable, node.dist.event_axes), Range(1, 1))
        return node.variable

    def get_prior_factor(self, variable: Expr) -> Factor | None:
        """Return the prior factor of `variable`, or None if a rewrite has merged it into another."""
        node = self.latents[variable]
        return next((factor for factor in self._adjacency[variable] if factor.node is node), None)

    def get_child_factors(self, variable: Expr) -> list[Factor]:
        prior_factor = self.get_prior_factor(variable)
        return [factor for factor in self._adjacency[variable] if factor is not prior_factor]

    def get_adjacent_factors(self, *variables: Expr) -> list[Factor]:
        return list({factor: None for variable in variables for factor in self._adjacency[variable]})

    def add_factors(self, *factors: Factor) -> None:
        for factor in factors:
            self.factors[factor] = None
            for variable in factor.variables:
                self._adjacency[variable][factor] = None

    def remove_factors(self, factors: Iterable[Factor]) -> None:
        for factor in factors:
            del self.factors[factor]
            for variable in factor.variables:
                del self._adjacency[variable][factor]

    def eliminate_variables(self, variables: Iterable[Expr], *replacements: Factor) -> None:
        """Remove `variables`, and substitute `replacements` for all factors that depend on them."""
        eliminated_variables = list(variables)
        self.remove_factors(self.get_adjacent_factors(*eliminated_variables))
        for variable in eliminated_variables:
            del self.latents[variable], self._adjacency[variable]
        self.add_factors(*replacements)

    def _compute_support(self, node: Node) -> Range:
        lower_range, upper_range = map(self.ranges, node.dist.get_bounds())
        low = max(lower_range.low, -MAX_FLOAT) if lower_range else -MAX_FLOAT
        high = min(upper_range.high, MAX_FLOAT) if upper_range else MAX_FLOAT
        if node.dist.is_discrete:
            return Range(low, high)
        return Range(MIN_FLOAT if low == 0 else low, math.nextafter(1, 0) if high == 1 else high)
