"""Answers marginal and MAP queries on a discrete network by exact inference."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from pgmcli.discrete.elimination_order import MAX_SUBGRAPH_TABLE
from pgmcli.discrete.formats import read_evidence
from pgmcli.discrete.lookup import find_elements, find_state
from pgmcli.discrete.network import Indices, NamedNetwork, Network, VariableGroup
from pgmcli.discrete.simplify import reduce_network
from pgmcli.discrete.solver import ExactSolver, ImpossibleEvidenceError, TableTooLargeError
from pgmcli.errors import Diagnostics, InputError
from pgmcli.labels import format_element_names
from pgmcli.limits import MAX_TABLE_ENTRIES

if TYPE_CHECKING:
    from pgmcli.spec.records import Overrides

# Above either threshold, the minimum-cut solver saves more time than its imports cost.
MIN_CUT_VARIABLE_THRESHOLD = 2000
MIN_CUT_COST_THRESHOLD = 20_000_000

Evidence = dict[int, int]
NodeElements = dict[str, Indices]  # element indices, by node name


@dataclass(frozen=True)
class QueryRequest:
    nodes: Sequence[str] = ()  # nodes or elements; empty selects all unobserved nodes
    evidence: Mapping[str, str] = field(default_factory=dict)
    evidence_file: Path | None = None
    find_mode: bool = False


@dataclass(frozen=True)
class QueryPosterior:
    marginals: dict[str, dict[str, float]]
    log_z: float
    log_evidence: float | None  # None if the normaliser of a Markov field exceeds the table size limit


@dataclass(frozen=True)
class QueryResult:
    posterior: QueryPosterior | None
    mode: dict[str, str] | None


def load_spec_network(spec: Path, overrides: Overrides, request: QueryRequest, hint: str) -> NamedNetwork:
    """Load `spec` as a network. `hint` is the error hint if it is too large for `request`."""
    from pgmcli.frontend import load_model
    from pgmcli.model.network import build_network, build_subnetwork_if_large

    model = load_model(spec, overrides)
    subnetwork = build_subnetwork_if_large(model)
    if subnetwork and (table_size := _compute_min_table_size(subnetwork, request)) > MAX_SUBGRAPH_TABLE:
        raise _make_size_error(table_size, "for a subgraph of the network", hint)
    named_network = build_network(model)
    if not named_network.groups:
        raise InputError(f"`{spec}` has no discrete random node to query")
    return named_network


def run_query(named_network: NamedNetwork, request: QueryRequest, size_hint: str) -> QueryResult:
    """Answer `request` exactly. `size_hint` is the error hint if the network is too large."""
    diagnostics = Diagnostics()
    evidence = _collect_evidence(named_network, request, diagnostics)
    requested_elements = _resolve_elements(named_network, request.nodes, diagnostics)
    diagnostics.raise_errors()
    solver = ExactSolver(named_network.network, evidence)
    posterior = mode = None
    try:
        if requested_elements or not request.find_mode:
            elements = requested_elements or _find_unobserved(named_network, evidence)
            posterior = _compute_posterior(named_network, solver, evidence, elements)
        if request.find_mode:
            states = _find_mode(named_network.network, solver, evidence)
            mode = _label_states(named_network, states, _find_unobserved(named_network, evidence))
    except TableTooLargeError as error:
        raise _make_size_error(error.entry_count, "in the best elimination order found", size_hint) from None
    except ImpossibleEvidenceError:
        cause = "the model is impossible: given the observations, every state"
        if evidence:
            cause = "the evidence is impossible: every state consistent with the evidence"
        raise InputError(f"{cause} has probability zero") from None
    return QueryResult(posterior, mode)


def _compute_min_table_size(subnetwork: Network, request: QueryRequest) -> int:
    """Return a lower bound on the table size for `request`, whichever elements it names."""
    solver, table_size = ExactSolver(subnetwork), 1
    if request.find_mode and not _may_allow_min_cut(subnetwork, len(request.evidence)):
        table_size = solver.compute_max_table_size()
    elif request.nodes or not request.find_mode:
        table_size = solver.compute_max_table_size(() if request.nodes else None)
    # Conditioning on an element divides the table size by at most its state count.
    return table_size // int(subnetwork.cardinalities.max(initial=1)) ** len(request.evidence)


def _may_allow_min_cut(subnetwork: Network, evidence_count: int) -> bool:
    from pgmcli.discrete.min_cut import find_map_by_min_cut

    if evidence_count:  # the evidence may fix exactly the variables that prevent a cut
        return bool(np.count_nonzero(subnetwork.cardinalities > 2) <= evidence_count)
    try:
        return find_map_by_min_cut(reduce_network(subnetwork, {})) is not None
    except ImpossibleEvidenceError:
        return True  # the cut of the full network reports the error


def _make_size_error(size: int, context: str, hint: str) -> InputError:
    message = f"exact inference requires a table of {_format_size(size)} entries {context}"
    return InputError(f"{message}; the limit is {_format_size(MAX_TABLE_ENTRIES)}", hint=hint)


def _format_size(size: int) -> str:
    power = f"2^{round(math.log2(size), 1):.10g}"
    return f"{power} ({size:,})" if size < 10**12 else power


def _collect_evidence(network: NamedNetwork, request: QueryRequest, diagnostics: Diagnostics) -> Evidence:
    evidence = read_evidence(request.evidence_file, network) if request.evidence_file else {}
    for element_name, label in request.evidence.items():
        with diagnostics.catch_errors():
            group, index, state = find_state(network.groups, element_name, label)
            variable = int(group.variables[index])
            given = (
                _get_observed_state(group, index) if variable < 0 else evidence.setdefault(variable, state)
            )
            if given != state:
                reason = f"it is already given as `{group.states[given]}`"
                diagnostics.add_error(f"`{element_name}={label}` is impossible: {reason}")
    return evidence


def _get_observed_state(group: VariableGroup, index: int) -> int:
    assert group.observed_states is not None
    return int(group.observed_states[index])


def _resolve_elements(network: NamedNetwork, nodes: Sequence[str], diagnostics: Diagnostics) -> NodeElements:
    indices_by_node: dict[str, list[Indices]] = {}
    for reference in nodes:
        with diagnostics.catch_errors():
            name, indices = find_elements(network.groups, reference)
            indices_by_node.setdefault(name, []).append(indices)
    return {name: np.concatenate(indices) for name, indices in indices_by_node.items()}


def _find_unobserved(named_network: NamedNetwork, evidence: Evidence) -> NodeElements:
    mask = np.ones(len(named_network.network.cardinalities) + 1, bool)
    mask[[-1, *evidence]] = False
    return {name: mask[group.variables].nonzero()[0] for name, group in named_network.groups.items()}


def _format_element_names(name: str, group: VariableGroup, indices: Indices) -> list[str]:
    if not len(indices):
        return []
    is_full_node = bool(group.labels) and np.array_equal(indices, np.arange(len(group.variables)))
    return format_element_names(name, group.labels, None if is_full_node else indices)


def _compute_posterior(
    named_network: NamedNetwork, solver: ExactSolver, evidence: Evidence, elements: NodeElements
) -> QueryPosterior:
    variables = {name: named_network.groups[name].variables[indices] for name, indices in elements.items()}
    variable_ids = np.concatenate(list(variables.values()))
    solver_marginals = iter(solver.compute_marginals(variable_ids[variable_ids >= 0].tolist()))
    marginals = {}
    for name, indices in elements.items():
        group = named_network.groups[name]
        names = _format_element_names(name, group, indices)
        for element, index, variable in zip(names, indices, variables[name], strict=True):
            if variable >= 0:
                probabilities = next(solver_marginals)
            else:
                probabilities = 1.0 * (np.arange(len(group.states)) == _get_observed_state(group, index))
            marginals[element] = dict(zip(group.states, map(float, probabilities.tolist()), strict=True))
    log_z = solver.compute_log_z()
    if named_network.unnormalised_fields is None:
        return QueryPosterior(marginals, log_z, None)
    try:
        log_normalisers = [
            log_z if prior is named_network.network and not evidence else ExactSolver(prior).compute_log_z()
            for prior in named_network.unnormalised_fields
        ]
    except TableTooLargeError:
        return QueryPosterior(marginals, log_z, None)
    return QueryPosterior(marginals, log_z, log_z - sum(log_normalisers))


def _find_mode(network: Network, solver: ExactSolver, evidence: Evidence) -> Indices:
    variable_count = len(network.cardinalities)
    if variable_count > MIN_CUT_VARIABLE_THRESHOLD or solver.total_entries > MIN_CUT_COST_THRESHOLD:
        from pgmcli.discrete.min_cut import find_map_by_min_cut

        states = find_map_by_min_cut(reduce_network(network, evidence))
        if states is not None:
            return states
    return solver.find_map_assignment()


def _label_states(named_network: NamedNetwork, states: Indices, elements: NodeElements) -> dict[str, str]:
    mode: dict[str, str] = {}
    for name, indices in elements.items():
        group = named_network.groups[name]
        labels = map(list(group.states).__getitem__, states[group.variables[indices]].tolist())
        mode.update(zip(_format_element_names(name, group, indices), labels, strict=True))
    return mode
