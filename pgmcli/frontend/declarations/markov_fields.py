"""Builds Markov fields: nodes connected by factors, and normalised jointly given their parents."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from pgmcli.distributions.combinators import strip_truncation
from pgmcli.distributions.real import Flat
from pgmcli.errors import InputError, format_names
from pgmcli.expr.graph import Expr, make_input
from pgmcli.expr.ops.arithmetic import equal, where
from pgmcli.frontend.declarations.factors import build_factor_term
from pgmcli.frontend.declarations.nodes import define_node
from pgmcli.model.graph.separation import find_reachable_nodes
from pgmcli.model.grounding import partition_function
from pgmcli.model.grounding.partition_function import PriorField
from pgmcli.model.nodes import ExtraTerm, Node
from pgmcli.model.records import MarkovField
from pgmcli.model.scope import Scope
from pgmcli.model.values import Labelled
from pgmcli.spec.records import Spec


def find_field_builders(
    spec: Spec, nodes: Mapping[str, Node], terms: Sequence[ExtraTerm], scope: Scope
) -> Iterator[Callable[[], MarkovField]]:
    """Return a builder for each field, so that the errors of one field do not hide those of another."""
    nodes_by_term = {term: _find_random_parents(term.parents, nodes) for term in terms}
    groups = {name: [name] for name, node in nodes.items() if node.is_field_member}
    for term_nodes in nodes_by_term.values():
        names = [node.name for node in term_nodes if _can_join_field(node)]
        adjacent_groups = [groups.setdefault(name, [name]) for name in names]
        largest_group = max(adjacent_groups, key=len, default=[])
        for name in {name: None for group in adjacent_groups if group is not largest_group for name in group}:
            largest_group.append(name)
            groups[name] = largest_group
    terms_by_group: dict[str, list[ExtraTerm]] = {group[0]: [] for group in groups.values()}
    for term, term_nodes in nodes_by_term.items():
        for member in [node.name for node in term_nodes if node.name in groups][:1]:
            terms_by_group[groups[member][0]].append(term)
    fields = []
    for representative, group_terms in terms_by_group.items():
        members = groups[representative]
        names = [node.name for term in group_terms for node in nodes_by_term[term]]
        parents = dict.fromkeys(name for name in names if groups.get(name) is not members)
        fields.append(MarkovField(tuple(members), tuple(parents), tuple(group_terms)))
    return (partial(_normalise_field, field, fields, spec, nodes, scope) for field in fields)


def _can_join_field(node: Node) -> bool:
    is_flat = node.distribution is not None and isinstance(strip_truncation(node.dist), Flat)
    return node.is_field_member or is_flat


def _find_random_parents(parents: Sequence[str], nodes: Mapping[str, Node]) -> list[Node]:
    """Return `parents`, with fixed and deterministic nodes recursively replaced by their parents."""
    names = list(parents)
    for name in names:
        if name not in nodes:
            raise InputError()
        if nodes[name].kind in ("deterministic", "fixed"):
            names += [parent for parent in nodes[name].parents if parent not in names]
    return [nodes[name] for name in names if nodes[name].kind not in ("deterministic", "fixed")]


def _normalise_field(
    field: MarkovField, fields: Sequence[MarkovField], spec: Spec, nodes: Mapping[str, Node], scope: Scope
) -> MarkovField:
    members = [nodes[name] for name in field.members]
    location = field.terms[0].location if field.terms else members[0].location
    description = f"the field of {format_names(field.members)}"
    flat_nodes = [node for node in members if not node.is_field_member]
    bound_parents = _find_random_parents([parent for node in flat_nodes for parent in node.parents], nodes)
    parents = [nodes[name] for name in field.parents] + bound_parents
    latent_names = [node.name for node in parents if node.variable is not None and node not in members]
    if any(node.is_observed for node in flat_nodes):
        latent_names += [node.name for node in flat_nodes if not node.is_observed]
    descendants = _find_descendants(field.members, nodes, fields) if field.parents else set(field.members)
    cyclic_parents = [name for name in field.parents if name in descendants]
    if len(flat_nodes) < len(members) and cyclic_parents:
        message = f"{description} cannot depend on its own descendants: {format_names(cyclic_parents)}"
        raise InputError(message, location)
    relevant_terms = []
    for term in field.terms:
        term_parents = _find_random_parents(term.parents, nodes)
        if not latent_names or flat_nodes or any(node.name in latent_names for node in term_parents):
            relevant_terms.append(term)
    unnormalised_flags = [not spec.factors[term.name].normalise for term in relevant_terms]
    if any(unnormalised_flags) and latent_names and not all(unnormalised_flags):
        factor_names = format_names(term.name for term in relevant_terms)
        message = f"{description} has one normaliser, but only some of its factors set `normalise: false`"
        raise InputError(message, location, f"set `normalise: false` on all of {factor_names}, or on none")
    if any(unnormalised_flags):
        return field
    dependency = f"the normaliser of {description} depends on {format_names(dict.fromkeys(latent_names))}"
    normalise_hint = "include the normaliser in the factor if required, and add `normalise: false`"
    if flat_nodes and latent_names:
        raise InputError(f"{dependency} and cannot be computed", location, normalise_hint)
    if flat_nodes:
        note = f"the constant normaliser of {description} is omitted from the log density"
        scope.notes.append(f"{location}: {note}")
        return field
    if latent_names and not any(nodes[name].is_observed for name in descendants):
        names = format_names(latent_names)
        message = f"{names} is latent, but no member or descendant of {description} is observed"
        hint = f"add `observed` to a node, or fix `{latent_names[0]}` with {{option}}"
        raise InputError(message, location, hint, option="set")
    prior_field = _build_prior_field(field, spec, nodes, scope)
    if not latent_names:
        return replace(field, prior_field=prior_field)
    normaliser_term = partition_function.build_log_normaliser(prior_field)
    if normaliser_term is None:
        hint = f"fix {format_names(latent_names)}; or {normalise_hint}"
        limit = f"{partition_function.MAX_VARIABLES:,} coupled elements"
        limit += f" or {partition_function.MAX_ELIMINATION_COST:,} table entries"
        raise InputError(f"{dependency}, and exceeds the limit of {limit}", location, hint)
    name = f"normaliser of {', '.join(field.members)}"
    log_normaliser, axes = normaliser_term
    log_weight = -where(equal(log_normaliser, -math.inf), 0, log_normaliser)
    return replace(field, normaliser=ExtraTerm(name, log_weight, axes, location, field.parents))


def _find_descendants(
    names: Sequence[str], nodes: Mapping[str, Node], fields: Sequence[MarkovField]
) -> set[str]:
    children: defaultdict[str, list[str]] = defaultdict(list)
    for node in nodes.values():
        for parent in node.parents:
            children[parent].append(node.name)
    for field in fields:
        for parent in field.parents:
            children[parent] += field.members
    return set(find_reachable_nodes(names, children.__getitem__))


def _build_prior_field(field: MarkovField, spec: Spec, nodes: Mapping[str, Node], scope: Scope) -> PriorField:
    members, terms = [nodes[name] for name in field.members], field.terms
    variables: list[Expr] = [node.expr for node in members]
    if any(node.is_observed for node in members):
        scope, variables = scope.copy(), [make_input(node.name, node.axes) for node in members]
        for node, member_variable in zip(members, variables, strict=True):
            assert isinstance(node.value, Labelled)
            scope.nodes[node.name] = replace(node.value, expr=member_variable)
        redefined_names = set(field.members)
        for node in nodes.values():
            if node.kind in ("fixed", "deterministic") and not redefined_names.isdisjoint(node.parents):
                redefined_names.add(node.name)
                scope.nodes[node.name] = define_node(spec.nodes[node.name], node.parents, scope, {}).value
        terms = tuple(build_factor_term(spec.factors[term.name], scope) for term in terms)
    ranges = [(0, len(node.state_labels or ()) - 1) for node in members]
    state_ranges = dict(zip(variables, ranges, strict=True))
    return PriorField(state_ranges, [(term.log_weight, term.axes) for term in terms])


def compute_constant_normalisers(fields: Sequence[MarkovField]) -> tuple[dict[str, float], list[str]]:
    """Return the log-density term of each constant normaliser, and a note for each intractable one."""
    terms, omission_notes = {}, []
    for field in fields:
        if field.prior_field is None:
            continue
        from pgmcli.discrete.solver import ExactSolver, ImpossibleEvidenceError, TableTooLargeError

        names = format_names(field.members)
        try:
            log_z = ExactSolver(field.prior_field.to_network()).compute_log_z()
            terms[f"normaliser of {', '.join(field.members)}"] = -log_z
        except TableTooLargeError:
            omission_notes.append(f"the normaliser of {names} exceeds the limit of 2^28 table entries")
        except ImpossibleEvidenceError as error:
            raise InputError(f"the factors give zero weight to every state of {names}") from error
    return terms, omission_notes
