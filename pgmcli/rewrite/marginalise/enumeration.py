"""Sums out a discrete variable elementwise (plated variable elimination, Obermeyer et al. 2019)."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from pgmcli import limits
from pgmcli.distributions.vector import draw_categories
from pgmcli.expr.analysis.dependence import find_access, scatter_term
from pgmcli.expr.evaluate import evaluate_fixed
from pgmcli.expr.graph import Array, Axes, Axis, Expr, count_elements, iota, substitute, to_expr, toposort
from pgmcli.expr.ops.arithmetic import add_all, equal, exp, logaddexp, mask_log_prob, mul_no_nan
from pgmcli.expr.ops.indexing import logsumexp, reduce_sum, take
from pgmcli.rewrite.factor_graph import Factor, FactorGraph
from pgmcli.rewrite.step import EliminationStep, JointDraws, NotApplicable

MAX_UNROLLED_STATES = 6  # each unrolled state gets its own code, which is simplified separately
MAX_FACTOR_NODES = 20_000  # expression nodes in one factor


@dataclass(frozen=True)
class StateSpace:
    """The `count` integers from `min_state`: unrolled, or vectorised along `axis`."""

    min_state: int
    count: int
    axis: Axis | None

    @classmethod
    def from_range(cls, min_state: int, max_state: int) -> StateSpace:
        count = max_state - min_state + 1
        return cls(min_state, count, None if count <= MAX_UNROLLED_STATES else Axis("state", count))

    @property
    def values(self) -> list[Expr]:
        if self.axis:
            return [iota(self.axis) + self.min_state]
        return [to_expr(self.min_state + k) for k in range(self.count)]

    def substitute_states(self, expr: Expr, variable: Expr) -> list[Expr]:
        return [substitute([expr], {variable: value})[0] for value in self.values]

    def sum_terms(self, terms: Sequence[Expr]) -> Expr:
        return reduce_sum(terms[0], [self.axis]) if self.axis else add_all(terms)

    def compute_logsumexp(self, log_weights: Sequence[Expr]) -> Expr:
        return logsumexp(log_weights[0], [self.axis]) if self.axis else reduce(logaddexp, log_weights)

    def draw_states(self, probabilities: Sequence[Expr], axes: Axes, draws: JointDraws) -> Array:
        """Draw a state for each element of `axes` according to `probabilities`."""
        if self.axis:
            (table,) = draws.evaluate_exprs(probabilities, (*axes, self.axis))
        else:
            table = np.moveaxis(np.stack(draws.evaluate_exprs(probabilities, axes)), 0, -1)
        return self.min_state + draw_categories(table, draws.rng)


@dataclass
class EnumerationStep(EliminationStep):
    states: StateSpace
    probabilities: list[Expr]

    def get_dependencies(self) -> Sequence[Expr]:
        return self.probabilities

    def draw_variables(self, draws: JointDraws) -> None:
        (variable,) = self.variables
        draws.values[variable] = self.states.draw_states(self.probabilities, variable.axes, draws)

    def compute_moments(self, expr: Expr) -> tuple[Expr, Expr] | None:
        (variable,) = self.variables
        access = find_access(expr, [variable], variable.axes)
        if access is None:
            return None
        probabilities = [take(probability, access) for probability in self.probabilities]
        if self.states.axis and expr.op is equal and expr.args[0] is variable and expr.args[1].is_fixed:
            state_index, state_count = expr.args[1] - self.states.min_state, self.states.count
            # Indexing avoids a sum over the states.
            if np.isin(evaluate_fixed(state_index), np.arange(state_count)).all():
                probability = take(probabilities[0], {self.states.axis: state_index})
                return probability, probability * (1 - probability)
        values = self.states.substitute_states(expr, variable)

        def compute_expectation(terms: Sequence[Expr]) -> Expr:
            pairs = zip(probabilities, terms, strict=True)
            products = [mul_no_nan(probability, term) for probability, term in pairs if term.literal != 0]
            return self.states.sum_terms(products)

        mean = compute_expectation(values)
        return mean, compute_expectation([(value - mean) ** 2 for value in values])


def sum_out_variable(graph: FactorGraph, variable: Expr) -> EliminationStep | None:
    states = StateSpace.from_range(*graph.state_ranges[variable])
    factors = graph.get_adjacent_factors(variable)
    _check_sum_size(factors, states)
    log_weights = states.substitute_states(pin_observed_states(graph, variable), variable)
    for factor in factors:
        access = find_access(factor.log_density, [variable], variable.axes)
        if access is None:
            raise NotApplicable(f"{factor.display_name} couples several of its elements")
        pairs = zip(log_weights, states.substitute_states(factor.log_density, variable), strict=True)
        log_weights = [log_weight + scatter_term(term, factor.axes, access) for log_weight, term in pairs]
    log_marginal = states.compute_logsumexp(log_weights)
    graph.eliminate_variables([variable], Factor(log_marginal, variable.axes))
    probabilities = [exp(log_weight - log_marginal) for log_weight in log_weights]
    return EnumerationStep((variable,), f"summed over its {states.count} states", states, probabilities)


def pin_observed_states(graph: FactorGraph, variable: Expr) -> Expr:
    """Return a log weight that allows one state per observed element, since those ignore `variable`."""
    observation = graph.latents[variable].observation
    if observation is None:
        return to_expr(0)
    return mask_log_prob(observation.latent_mask | equal(variable, graph.state_ranges[variable][0]), 0)


def _check_sum_size(factors: Sequence[Factor], states: StateSpace) -> None:
    nodes = toposort([factor.log_density for factor in factors], lambda node: not node.is_fixed)
    size = max(count_elements(node.axes) for node in nodes) if states.axis else len(nodes)
    limit, unit = (limits.MAX_ELEMENTS, "elements") if states.axis else (MAX_FACTOR_NODES, "operations")
    if size * states.count > limit:
        raise NotApplicable(f"the sum over its {states.count} states exceeds the limit of {limit:,} {unit}")
