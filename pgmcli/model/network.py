"""Converts a model whose latent variables are all discrete to a network of factor tables."""

from dataclasses import replace

import numpy as np

from pgmcli.discrete.network import FactorBlock, NamedNetwork, Network, VariableGroup
from pgmcli.distributions.base import SUM_TO_ONE, SYMMETRIC
from pgmcli.errors import InputError
from pgmcli.expr.analysis.intervals import RangeAnalysis
from pgmcli.expr.evaluate import evaluate_fixed
from pgmcli.expr.graph import Expr, broadcast_axes, find_inputs
from pgmcli.expr.ops.arithmetic import mask_log_prob
from pgmcli.failures.formatting import format_failures
from pgmcli.labels import IntegerLabels
from pgmcli.model.grounding.ground import FactorTooLargeError, StateRanges, ground_terms
from pgmcli.model.grounding.subnetwork import build_subnetwork, is_large
from pgmcli.model.grounding.tables import Grounding
from pgmcli.model.model import ModelIR
from pgmcli.model.nodes import Node
from pgmcli.model.plates import get_plate_axes


def build_network(model: ModelIR) -> NamedNetwork:
    state_ranges = _collect_state_ranges(model)
    for rule in model.approximations:
        if _fails_in_some_state(rule.compute_error_ratios() <= 1, state_ranges):
            if not model.is_refinable:
                raise InputError(format_failures([rule.failure])[0])
            return build_network(model.refine_quadrature())
    _check_arguments(model, state_ranges)
    grounding = _ground_model(model, state_ranges)
    sizes = grounding.compute_observed_sizes(model.latent_nodes, np.arange(grounding.variable_count))
    network = _flag_conditional_blocks(replace(grounding.to_network(), cardinalities=sizes))
    groups = {
        node.name: _build_group(node, grounding, state_ranges)
        for node in model.declared_nodes
        if node.variable in state_ranges or (node.distribution and node.state_labels)
    }
    return NamedNetwork(network, groups, _find_normaliser_networks(model, network), model.scope.notes)


def build_subnetwork_if_large(model: ModelIR) -> Network | None:
    if not is_large(model.latent_nodes):
        return None
    grounding = _ground_model(model, _collect_state_ranges(model))
    return _flag_conditional_blocks(build_subnetwork(grounding, model.latent_nodes))


def _collect_state_ranges(model: ModelIR) -> StateRanges:
    model.require_distributions()
    state_ranges: dict[Expr, tuple[int, int]] = {}
    for node in model.latent_nodes:
        assert node.variable is not None
        if node.variable in model.scope.state_ranges:
            state_ranges[node.variable] = model.scope.state_ranges[node.variable]
        elif not (node.is_observed and model.is_leaf(node)):
            message = (
                f"`{node.name}` does not have finitely many states, so it cannot be marginalised exactly"
            )
            hint = f"fix it with `--set {node.name}=VALUE`, or sample the model with `pgm run`"
            raise InputError(message, node.location, hint)
    return state_ranges


def _ground_model(model: ModelIR, state_ranges: StateRanges) -> Grounding:
    terms = [(term.log_weight, term.axes) for term in model.extra_terms]
    node_terms = []
    for node in model.random_nodes:
        log_term = node.build_log_term() if node.variable in state_ranges else model.build_log_term(node)
        node_terms.append((log_term, node.term_axes))
    try:
        return ground_terms(terms, state_ranges, RangeAnalysis(), unsplit_terms=node_terms)
    except FactorTooLargeError as error:
        (diagnostic,) = error.diagnostics
        hint = f"{diagnostic.hint}, or sample the model with `pgm run`"
        raise InputError(diagnostic.message, hint=hint) from None


def _find_normaliser_networks(model: ModelIR, network: Network) -> list[Network] | None:
    normalised_fields = [field for field in model.markov_fields if field.prior_field or field.normaliser]
    normalised_terms = {term for field in normalised_fields for term in field.terms}
    if all(term in normalised_terms or term.name not in model.spec.factors for term in model.extra_terms):
        return [field.prior_field.to_network() for field in model.markov_fields if field.prior_field]
    return None if any(node.is_observed for node in model.random_nodes) else [network]


def _check_arguments(model: ModelIR, state_ranges: StateRanges) -> None:
    """Report arguments that are invalid in some state, which would silently get probability 0."""
    for node in model.random_nodes:
        for requirement in node.dist.get_requirements():
            condition = requirement.condition
            if condition.is_variable and _fails_in_some_state(condition | node.exempt_mask, state_ranges):
                message = f"`{requirement.argument}` of `{node.name}` {requirement.message}"
                message += ", but is invalid in some state of its parents"
                if requirement.message in (SUM_TO_ONE, SYMMETRIC):
                    raise InputError(message, node.location)
                model.scope.notes.append(f"{message}; those states get probability 0")


def _fails_in_some_state(condition: Expr, state_ranges: StateRanges) -> bool:
    """Return whether `condition` can be false; False if it uses a variable not in `state_ranges`."""
    if not state_ranges.keys() >= set(find_inputs(condition)):
        return False
    log_indicator = mask_log_prob(condition, 0)
    input_ranges = {variable: state_ranges[variable] for variable in find_inputs(log_indicator)}
    grounding = ground_terms([(log_indicator, log_indicator.axes)], input_ranges, RangeAnalysis())
    return any(np.isneginf(block.log_tables).any() for block in grounding.to_network().blocks)


def _flag_conditional_blocks(network: Network) -> Network:
    return Network(network.cardinalities, list(map(_flag_if_conditional, network.blocks)))


def _flag_if_conditional(block: FactorBlock) -> FactorBlock:
    scopes = block.scopes
    if not scopes.shape[1]:
        return block
    if (scopes[:, :-1] == scopes[:, -1:]).any() or np.bincount(scopes[:, -1]).max(initial=0) > 1:
        return block
    with np.errstate(over="ignore"):
        row_sums = np.exp(block.log_tables).sum(axis=-1)
    return replace(block, is_conditional=bool(np.all(abs(row_sums - 1) < 1e-12)))


def _build_group(node: Node, grounding: Grounding, state_ranges: StateRanges) -> VariableGroup:
    plate_axes, min_state, variable_ids = get_plate_axes(node.plates), 0, np.full(node.size, -1)
    labels = node.state_labels or ()
    if node.variable is not None:
        min_state, max_state = state_ranges[node.variable]
        labels = labels or IntegerLabels(range(min_state, max_state + 1))
        node_ids = grounding.variable_ids[node.variable]
        variable_ids = broadcast_axes(node_ids[None], node.axes, plate_axes).ravel()
    observed_states = None
    if observation := node.observation:
        latent_mask = evaluate_fixed(observation.latent_mask, plate_axes).ravel() != 0
        variable_ids = np.where(latent_mask, variable_ids, -1)
        states = evaluate_fixed(observation.values, plate_axes).ravel() - min_state
        observed_states = np.where(latent_mask, -1, states).astype(np.intp)
    return VariableGroup(tuple(plate.labels for plate in node.plates), labels, variable_ids, observed_states)
