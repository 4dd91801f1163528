"""Sums out a discrete chain by forward filtering and backward sampling (Rabiner 1989; Chib 1996)."""

import math
from dataclasses import dataclass

from pgmcli import limits
from pgmcli.expr import graph as dag
from pgmcli.expr.analysis.dependence import find_access, scatter_term
from pgmcli.expr.graph import Axis, Expr, count_elements, drop_axes, iota, substitute, to_expr
from pgmcli.expr.ops import arithmetic as ops
from pgmcli.expr.ops.indexing import Take, logsumexp, reduce_sum, rename_axis, take
from pgmcli.expr.ops.scan import scan
from pgmcli.model.plates import MAX_STATIC_SIZE
from pgmcli.rewrite.factor_graph import Factor, FactorGraph
from pgmcli.rewrite.lags import find_scan_order
from pgmcli.rewrite.marginalise.enumeration import EnumerationStep, StateSpace, pin_observed_states
from pgmcli.rewrite.step import NotApplicable, ReparameterisedStep, draw_gumbel, take_argmax


@dataclass
class ForwardBackwardStep(ReparameterisedStep):
    marginals: EnumerationStep

    def compute_moments(self, expr: Expr) -> tuple[Expr, Expr] | None:
        return self.marginals.compute_moments(expr)


def sum_out_chain(graph: FactorGraph, latent: Expr) -> ForwardBackwardStep | None:
    factors = graph.get_adjacent_factors(latent)
    lookups: dict[Expr, dict[Axis, Expr]] = {}
    for node in dag.toposort([factor.log_density for factor in factors], lambda node: node.is_variable):
        if isinstance(node.op, Take) and node.args[0] is latent:
            lookups[node] = dict(zip(node.op.axes, node.args[1:], strict=True))
    scan_order = find_scan_order(lookups.values())
    if scan_order is None:
        return None
    lags = {node: scan_order.compute_lag(access) for node, access in lookups.items()}
    axis, (min_state, max_state) = scan_order.axis, graph.state_ranges[latent]
    if set(lags.values()) - {None} != {1}:
        raise NotApplicable("its chain is not first-order Markov")
    state_count = max_state - min_state + 1
    if count_elements(latent.axes) * state_count**2 > limits.MAX_ELEMENTS:
        table = f"the transition table of its {state_count} states"
        raise NotApplicable(f"{table} exceeds the limit of {limits.MAX_ELEMENTS:,} elements")
    state_axis, previous_axis = (Axis("state", state_count, state_count <= MAX_STATIC_SIZE) for _ in range(2))
    previous_state = dag.make_input("previous", latent.axes)
    state_values = {latent: iota(state_axis) + min_state, previous_state: iota(previous_axis) + min_state}
    pairwise, (unary,) = to_expr(0), substitute([pin_observed_states(graph, latent)], state_values)
    lagged_values = {node: previous_state for node, lag in lags.items() if lag}
    for factor in factors:
        (log_density,) = substitute([factor.log_density], lagged_values)
        access = find_access(log_density, [latent, previous_state], latent.axes)
        if access is None:
            raise NotApplicable(f"{factor.display_name} couples non-adjacent elements")
        term = scatter_term(substitute([log_density], state_values)[0], factor.axes, access)
        pairwise, unary = (pairwise + term, unary) if previous_axis in term.axes else (pairwise, unary + term)

    pairwise, unary = scan_order.order_by_step(pairwise), scan_order.order_by_step(unary)

    def propagate_forward(message: Expr) -> Expr:
        return logsumexp(rename_axis(message, state_axis, previous_axis) + pairwise, [previous_axis]) + unary

    def propagate_backward(message: Expr) -> Expr:
        return rename_axis(logsumexp(pairwise + unary + message, [state_axis]), previous_axis, state_axis)

    (prior_message,) = scan(axis, [-math.log(state_count)], lambda message: [propagate_forward(message)])
    log_alpha = propagate_forward(prior_message)
    log_marginal = logsumexp(take(log_alpha, {axis: dag.make_size([axis]) - 1}), [state_axis])
    graph.eliminate_variables([latent], Factor(log_marginal, drop_axes(latent.axes, [axis])))
    noise = dag.make_input("noise", (*latent.axes, state_axis))

    def select_state(log_transition: Expr) -> Expr:
        return take_argmax(log_alpha + log_transition + noise, iota(state_axis), state_axis, 0)

    def select_transition(log_transition: Expr) -> Expr:
        selected_row = ops.where(ops.equal(iota(state_axis), select_state(log_transition)), pairwise, 0)
        return rename_axis(reduce_sum(selected_row, [state_axis]), previous_axis, state_axis)

    (log_transition,) = scan(axis, [0], lambda message: [select_transition(message)], reverse=True)
    value = scan_order.order_by_row(min_state + select_state(log_transition))
    log_beta = scan(axis, [0], lambda message: [propagate_backward(message)], reverse=True)[0]
    probabilities = scan_order.order_by_row(ops.exp(log_alpha + log_beta - log_marginal))
    states = StateSpace(min_state, state_count, state_axis)
    marginals = EnumerationStep((latent,), "", states, [probabilities])
    description = "a discrete chain, summed out by the forward algorithm"
    return ForwardBackwardStep((latent,), description, [value], {noise: draw_gumbel}, marginals)
