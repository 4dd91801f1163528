"""Builds a `Node` from its `NodeSpec`."""

import math
from dataclasses import replace

import numpy as np

from pgmcli import limits
from pgmcli.distributions import Distribution, Elliptical, Univariate
from pgmcli.distributions.combinators import make_switch
from pgmcli.distributions.vector import UnweightedCategorical
from pgmcli.errors import Diagnostics, InputError, Location, format_names
from pgmcli.expr.analysis.intervals import RangeAnalysis
from pgmcli.expr.evaluate import evaluate_fixed
from pgmcli.expr.graph import Axis, Expr, make_input, to_expr
from pgmcli.expr.ops.arithmetic import where
from pgmcli.frontend.declarations import distributions
from pgmcli.frontend.declarations.distributions import DistributionBuilder, is_distribution
from pgmcli.frontend.declarations.observations import build_observation, finalise_observation
from pgmcli.frontend.declarations.probability_tables import build_table_distribution
from pgmcli.frontend.dependencies import is_structure_only
from pgmcli.frontend.lowering.expressions import Lowering
from pgmcli.frontend.lowering.indexing import compute_plate_indices
from pgmcli.frontend.lowering.registry import resolve_over_plate
from pgmcli.model import plates as model_plates
from pgmcli.model.label_order import require_order
from pgmcli.model.missing import propagate_max_tag
from pgmcli.model.nodes import EMPTY_MASK, Node
from pgmcli.model.plates import Plate, Plates, SizeDiagnostic, format_plates, get_plate_axes, make_plate
from pgmcli.model.provenance import ErrorLocator
from pgmcli.model.scope import Scope
from pgmcli.model.values import Column, Labelled, Numeric, Value, infer_column_type, to_numeric
from pgmcli.spec.expression.ast import Call, Name, Syntax
from pgmcli.spec.records import NodeSpec


def define_node(
    spec: NodeSpec, parents: tuple[str, ...], scope: Scope, locations: dict[Expr, Location]
) -> Node:
    """Build the node for `spec`, recording its distribution's arguments in `locations`."""
    if spec.is_invalid:
        raise InputError()
    node = _make_structure_node(spec, parents, scope)
    if spec.selects is not None:
        return _define_selection(spec, node, spec.selects, scope)
    if is_structure_only(spec):
        is_false = isinstance(spec.observed, Name) and spec.observed.name.casefold() == "false"
        value = Numeric(make_input(spec.name, get_plate_axes(node.plates)), node.plates)
        return replace(node, value=value, is_observed=spec.observed is not None and not is_false)
    if (formula := get_formula(spec)) is not None:
        return _define_deterministic_node(spec, node, formula, scope)
    if spec.first is not None:
        hint = f"refer to the previous element, as in `shift({spec.name}, plate)`, or remove `first`"
        message = f"`{spec.name}` has `first`, but does not depend on itself through `shift`"
        raise InputError(message, spec.first.location, hint)
    diagnostics = Diagnostics()
    with diagnostics.catch_errors():
        node = declare_random_node(spec, parents, scope)
    if node.kind == "random":
        return attach_distribution(spec, node, scope, locations)
    try:  # collect the distribution's errors too; all plates are allowed, so size errors are spurious
        build_distribution(spec, tuple(filter(None, scope.plates.values())), scope, {})
    except InputError as error:
        diagnostics.entries += [entry for entry in error.diagnostics if not isinstance(entry, SizeDiagnostic)]
    raise diagnostics.to_error()


def get_formula(spec: NodeSpec) -> Syntax | None:
    return spec.value or (spec.short if spec.short and not is_distribution(spec.short) else None)


def _make_structure_node(spec: NodeSpec, parents: tuple[str, ...], scope: Scope) -> Node:
    plates = scope.resolve_plate_tokens(spec.plate or ())
    model_plates.check_plate_limits(plates, f"`{spec.name}`", spec.location)
    if spec.plate:
        scope.explicitly_plated.add(spec.name)
    node = Node(spec.name, spec.location, "structure", plates, parents)
    return replace(node, marginalise=spec.marginalise, label=spec.label, unit=spec.unit)


def _make_state_plate(spec: NodeSpec) -> Plate:
    return make_plate(spec.name, [token.text for token in spec.states or ()], from_data=False)


def _define_deterministic_node(spec: NodeSpec, node: Node, formula: Syntax, scope: Scope) -> Node:
    if spec.observed is not None:
        message = f"`{spec.name}` is observed, so it requires a distribution, not a value"
        raise InputError(message, formula.location)
    value = Lowering(scope).lower_array(formula, node.plates)
    if spec.states:
        state_plate = _make_state_plate(spec)
        state_indices = compute_plate_indices(value, state_plate, formula)
        if not state_indices.is_fixed or np.any(evaluate_fixed(state_indices) < 0):
            hint = f"its states are {format_names(state_plate.labels)}"
            raise InputError(f"`value` is not a state of `{spec.name}`", formula.location, hint)
        value = Labelled(state_indices, value.plates, state_plate.labels, is_exhaustive=True)
    if spec.plate is not None:
        if plate := model_plates.find_extra_plate(value.plates, node.plates):
            detail = f"`{spec.name}` is declared on {format_plates(node.plates)}"
            raise InputError(f"`value` is indexed by plate `{plate.name}`, but {detail}", formula.location)
        if value.plates != node.plates:
            model_plates.broadcast_plates(formula.location, node.plates, value.plates)
            value = replace(infer_column_type(value, formula.location), plates=node.plates)
    is_fixed = isinstance(value, Column) or value.expr.is_fixed
    return replace(node, kind="fixed" if is_fixed else "deterministic", plates=value.plates, value=value)


def _define_selection(spec: NodeSpec, node: Node, formula: Syntax, scope: Scope) -> Node:
    node = _define_deterministic_node(spec, node, formula, scope)
    assert node.value
    if not node.plates:
        message = f"`{spec.name}` sets `selects`, but depends on no random node indexed by a plate"
        raise InputError(message, formula.location)
    if len(node.plates) > 1:
        message = "`selects` must be a probability per row of one plate, but is indexed by"
        hint = "index the other plate by a label, or reduce it with `min` or `max`"
        raise InputError(f"{message} {format_plates(node.plates)}", formula.location, hint)
    return replace(node, kind="selection", value=to_numeric(node.value, formula.location))


def declare_random_node(spec: NodeSpec, parents: tuple[str, ...], scope: Scope) -> Node:
    """Build a random node without its distribution, which is sufficient to define its children."""
    node, state_plate = _make_structure_node(spec, parents, scope), _resolve_state_plate(spec, scope)
    plates, observation = node.plates, None
    if spec.observed is not None:
        if isinstance(spec.observed, Name) and spec.observed.name == spec.name:
            observed: Value = scope.resolve_column(spec.name, spec.observed.location, spec.observed.table)
        else:
            observed = Lowering(scope, prefer_columns=True).lower_array(spec.observed, plates)
        plates = plates if spec.plate is not None else observed.plates
        builder = DistributionBuilder(Lowering(scope), spec.name, plates)
        observation = build_observation(spec, observed, builder, state_plate)
    expr = make_input(spec.name, get_plate_axes(plates))
    latent_variable: Expr | None = expr
    if observation and observation.latent_mask is EMPTY_MASK:
        latent_variable, expr = None, observation.values
    elif observation:
        expr = where(observation.latent_mask, expr, observation.values)
    if latent_variable is not None and state_plate:
        scope.state_ranges[latent_variable] = 0, state_plate.size - 1
    labels = state_plate.labels if state_plate else None
    value = Numeric(expr, plates) if labels is None else Labelled(expr, plates, labels, is_exhaustive=True)
    node = replace(node, kind="random", plates=plates, value=value, variable=latent_variable)
    return replace(node, observation=observation, is_observed=observation is not None)


def _is_field_member(spec: NodeSpec) -> bool:
    return bool(spec.states) and not (spec.table or spec.short or spec.dist)


def _resolve_state_plate(spec: NodeSpec, scope: Scope) -> Plate | None:
    if spec.table or _is_field_member(spec):
        return _make_state_plate(spec)
    return _resolve_category_plate(spec.dist or spec.short, scope)


def _resolve_category_plate(call: Syntax | None, scope: Scope) -> Plate | None:
    if not isinstance(call, Call) or call.function.name != "categorical":
        return None
    return resolve_over_plate(call, scope)


def attach_distribution(
    spec: NodeSpec, node: Node, scope: Scope, locations: dict[Expr, Location], initial_mask: Expr = EMPTY_MASK
) -> Node:
    """Return `node` with its distribution. `first` applies to the elements in `initial_mask`."""
    dist = build_distribution(spec, node.plates, scope, locations, initial_mask, node.unmodelled_mask)
    if spec.observed and (observation := node.observation):
        locations.setdefault(observation.values, spec.observed.location)
        node = replace(node, observation=finalise_observation(spec, observation, dist, ErrorLocator(scope)))
        if observation.is_censored:
            distributions.require_tail_probabilities(dist, node.plates, "censored", spec.location)
        if dist.event_axes and node.variable is not None and not isinstance(dist, Elliptical):
            message = f"elements of `{spec.name}` cannot be missing under its multivariate distribution"
            raise InputError(message, spec.location)
    if node.variable is not None and dist.is_discrete and dist.event_axes:
        message = f"`{spec.name}` must be observed, since a `multinomial` cannot be sampled"
        raise InputError(message, spec.location)
    if node.variable is not None and dist.is_discrete and (support := find_finite_support(dist)):
        scope.state_ranges[node.variable] = support
    node = replace(node, distribution=dist)
    return _apply_ordering(spec, node, scope) if spec.ordered else node


def build_distribution(
    spec: NodeSpec,
    plates: Plates,
    scope: Scope,
    argument_locations: dict[Expr, Location],
    initial_mask: Expr = EMPTY_MASK,
    unmodelled_mask: Expr = EMPTY_MASK,
) -> Distribution:
    if _is_field_member(spec):
        return UnweightedCategorical(Axis(spec.name, len(spec.states or ()), static=True), logit=to_expr(0))
    fill_placeholders: dict[Expr, Location] = {}
    skipped_mask = initial_mask | unmodelled_mask if spec.first else unmodelled_mask
    lowering = Lowering(scope, fill_placeholders=fill_placeholders if spec.first else None)
    lowering = lowering if skipped_mask is EMPTY_MASK else lowering.with_guard(~skipped_mask)
    builder = DistributionBuilder(lowering, spec.name, plates, argument_locations)
    call = spec.dist or spec.short
    dist = builder.build_distribution(call) if call else build_table_distribution(spec, builder)
    dist = builder.apply_truncation(dist, spec.lower, spec.upper)
    if spec.first is None:
        return dist
    first_builder = replace(builder, lowering=Lowering(scope).with_guard(initial_mask))
    first_dist = first_builder.build_distribution(spec.first)
    first_dist = builder.apply_truncation(first_dist, spec.lower, spec.upper)
    state_plates = _resolve_category_plate(spec.first, scope), _resolve_state_plate(spec, scope)
    labels = [plate and list(plate.labels) for plate in state_plates]
    is_same_type = not dist.event_axes or type(first_dist) is type(dist)
    has_same_event = first_dist.event_axes == dist.event_axes and is_same_type
    if not has_same_event or first_dist.is_discrete != dist.is_discrete or labels[0] != labels[1]:
        message = f"`first` must have the same value type as the distribution of `{spec.name}`"
        raise InputError(message, spec.first.location)
    for placeholder, location in fill_placeholders.items():
        arguments = (where(skipped_mask, 0, argument) for argument in dist.get_arguments())
        if any(evaluate_fixed(propagate_max_tag(x, {placeholder: to_expr(1)})).any() for x in arguments):
            cause = "`first` does not cover every element that has no neighbour"
            raise InputError(f"`shift` requires `fill`, since {cause}", location)
    return make_switch(initial_mask, first_dist, dist)


def find_finite_support(dist: Distribution) -> tuple[int, int] | None:
    lower, upper = map(RangeAnalysis(), dist.get_bounds())
    if lower is None or upper is None or max(abs(lower.low), abs(upper.high)) > limits.MAX_ELEMENTS:
        return None
    return math.ceil(lower.low), math.floor(upper.high)


def _apply_ordering(spec: NodeSpec, node: Node, scope: Scope) -> Node:
    assert spec.ordered
    location = spec.ordered.location
    plate = scope.get_plate(spec.ordered.text, location)
    if plate not in node.plates:
        message = f"`{node.name}` is indexed by {format_plates(node.plates)}, not by `{plate.name}`"
        raise InputError(message, location)
    require_order(plate, "`ordered`", location)
    if spec.first or spec.name in node.parents:
        raise InputError(f"`{node.name}` depends on itself, so it cannot be `ordered`", location)
    if not isinstance(node.dist, Univariate) or node.dist.is_discrete:
        message = f"`ordered` requires `{node.name}` to have a continuous univariate distribution"
        raise InputError(message, location)
    if node.observation and node.variable is not None:
        message = f"`{node.name}` is `ordered`, so it cannot have missing or censored elements"
        raise InputError(message, location)
    if any(plate.axis in argument.axes and not argument.is_fixed for argument in node.dist.get_arguments()):
        message = f"arguments that vary along `{plate.name}` must be fixed for `{node.name}` to be `ordered`"
        raise InputError(message, location)
    return replace(node, ordered_axis=plate.axis)
