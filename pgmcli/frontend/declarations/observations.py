"""Builds the observed values of a node, with the masks of its missing and censored elements."""

import math
from dataclasses import replace
from functools import reduce

import numpy as np

from pgmcli.distributions import Distribution, Elliptical
from pgmcli.errors import InputError, format_names
from pgmcli.expr.evaluate import evaluate_fixed
from pgmcli.expr.graph import Expr, make_data, to_expr
from pgmcli.expr.linalg.structure import identity
from pgmcli.expr.ops.arithmetic import equal, is_finite, maximum, not_equal, where
from pgmcli.expr.ops.indexing import reduce_sum, rename_axis
from pgmcli.frontend.declarations.distributions import DistributionBuilder
from pgmcli.frontend.lowering.expressions import Lowering
from pgmcli.frontend.lowering.indexing import compute_plate_indices, make_unknown_label_error
from pgmcli.model import missing
from pgmcli.model.missing import build_element_numbers, iter_missing_masks, trace_missing_dependency
from pgmcli.model.nodes import EMPTY_MASK, NodeObservation
from pgmcli.model.plates import Plate
from pgmcli.model.provenance import ErrorLocator
from pgmcli.model.values import Column, Numeric, Value, get_label_expr, to_numeric
from pgmcli.spec.expression.ast import Syntax
from pgmcli.spec.records import NodeSpec


def build_observation(
    spec: NodeSpec, value: Value, builder: DistributionBuilder, state_plate: Plate | None
) -> NodeObservation:
    """Build the observation of `value`. With `state_plate`, its values are indices into that plate."""
    assert spec.observed
    locator = ErrorLocator(builder.lowering.scope)
    if state_plate is None:
        values = _require_fixed_expr(to_numeric(value, spec.observed.location), spec.observed, builder)
        missing_mask = _build_missing_mask(values, locator)
        if element := locator.find_first(~missing_mask & ~is_finite(values)):
            invalid_value = locator.evaluate_at(values, element)
            message = f"`{spec.name}` is observed as {invalid_value:g}, not a finite number"
            raise locator.make_error(message, element, spec.observed.location, values)
    else:
        values, missing_mask = _encode_labels(value, spec.observed, builder, state_plate)
    lowering = Lowering(builder.lowering.scope, prefer_columns=True)
    limit_masks = []
    for syntax in (spec.is_upper_limit, spec.is_lower_limit):
        flag = _require_fixed_expr(lowering.lower_numeric(syntax), syntax, builder) if syntax else EMPTY_MASK
        locator.check_missing_values(where(missing_mask, 0, flag))
        if syntax:
            _check_boolean(flag, ~missing_mask, f"the limit flag of `{spec.name}`", syntax, locator)
        limit_masks.append(_evaluate_mask(where(missing_mask, 0, flag)))
    if element := locator.find_first(limit_masks[0] & limit_masks[1]):
        message = f"`{spec.name}` is marked as both an upper and a lower limit"
        raise locator.make_error(message, element, spec.location)
    unmodelled_mask = EMPTY_MASK
    if spec.when:
        condition = _require_fixed_expr(lowering.lower_numeric(spec.when), spec.when, builder)
        locator.check_missing_values(condition)
        _check_boolean(condition, ~EMPTY_MASK, "`when`", spec.when, locator)
        unmodelled_mask = _evaluate_mask(~condition)
        if element := locator.find_first(unmodelled_mask & (limit_masks[0] | limit_masks[1])):
            message = f"`when` is false for a censored element of `{spec.name}`, but must be true"
            raise locator.make_error(message, element, spec.when.location)
    missing_mask = _evaluate_mask(missing_mask & ~unmodelled_mask)
    return NodeObservation(values, missing_mask, limit_masks[0], limit_masks[1], EMPTY_MASK, unmodelled_mask)


def _check_boolean(flag: Expr, mask: Expr, subject: str, syntax: Syntax, locator: ErrorLocator) -> None:
    if element := locator.find_first(mask & not_equal(flag, 0) & not_equal(flag, 1)):
        message = f"{subject} must be true or false, not {locator.evaluate_at(flag, element):g}"
        raise locator.make_error(message, element, syntax.location, flag)


def finalise_observation(
    spec: NodeSpec, observation: NodeObservation, dist: Distribution, locator: ErrorLocator
) -> NodeObservation:
    """Validate `observation` against `dist`, and return it with `unpredictable_mask` set."""
    limit_mask = observation.upper_limit_mask | observation.lower_limit_mask
    if dist.is_circular and (element := locator.find_first(limit_mask & (abs(observation.values) > math.pi))):
        message = f"a censoring limit of the circular node `{spec.name}` must be between -pi and pi"
        raise locator.make_error(message, element, spec.location, observation.values)
    if spec.when and spec.ordered:
        raise InputError(f"`when` cannot be combined with `ordered` on `{spec.name}`", spec.when.location)
    if spec.when and not set(dist.event_axes).isdisjoint(observation.unmodelled_mask.axes):
        message = f"`when` cannot vary along `{dist.event_axes[0].name}`, the event axis of `{spec.name}`"
        raise InputError(message, spec.when.location)
    unpredictable_mask = _build_unpredictable_mask(dist, observation.missing_mask, locator)
    return replace(observation, unpredictable_mask=unpredictable_mask)


def _build_unpredictable_mask(dist: Distribution, missing_mask: Expr, locator: ErrorLocator) -> Expr:
    if missing_mask is EMPTY_MASK:
        return EMPTY_MASK
    sources = locator.scope.find_sources(*dist.get_arguments())
    inputs = _get_prediction_inputs(dist, missing_mask)
    leaves = (leaf_and_mask for source in sources for leaf_and_mask in iter_missing_masks(source))
    missing_indices = (trace_missing_dependency(expr, leaf, mask) for leaf, mask in leaves for expr in inputs)
    return _evaluate_mask(missing_mask & reduce(maximum, missing_indices, to_expr(0)))


def _get_prediction_inputs(dist: Distribution, missing_mask: Expr) -> list[Expr]:
    """Return expressions that depend on all data needed to predict each element of `missing_mask`."""
    if isinstance(dist, Elliptical) and dist.cov is not None:
        observed_mask = rename_axis(~missing_mask, dist.axis, dist.column_axis)
        is_needed = identity(dist.axis, dist.column_axis) | observed_mask
        return [dist.mu, reduce_sum(where(is_needed, dist.cov, 0), [dist.column_axis])]
    return [requirement.condition for requirement in dist.get_requirements()]


def _require_fixed_expr(value: Numeric, syntax: Syntax, builder: DistributionBuilder) -> Expr:
    if not value.expr.is_fixed:
        message = f"the observation of `{builder.node_name}` must depend only on data, but uses a random node"
        raise InputError(message, syntax.location)
    return builder.bind_to_plates(value, syntax)


def _evaluate_mask(condition: Expr) -> Expr:
    mask = evaluate_fixed(condition) != 0
    return make_data(mask, condition.axes) if mask.any() else EMPTY_MASK


def _build_missing_mask(values: Expr, locator: ErrorLocator) -> Expr:
    """Return the missing mask of `values`, rejecting missing inputs from other rows, as in a mean."""
    missing_mask = to_expr(0)
    for source in locator.scope.find_sources(values):
        for leaf, leaf_mask in iter_missing_masks(source):
            index = trace_missing_dependency(values, leaf, leaf_mask)
            if element := locator.find_first((index > 0) & ~equal(index, build_element_numbers(leaf))):
                raise missing.make_missing_value_error(source, int(locator.evaluate_at(index, element)) - 1)
            missing_mask = maximum(missing_mask, index > 0)
    return missing_mask


def _encode_labels(
    value: Value, syntax: Syntax, builder: DistributionBuilder, plate: Plate
) -> tuple[Expr, Expr]:
    """Return the index in `plate` of each label of `value`, and the missing mask."""
    label_expr, locator = get_label_expr(value), ErrorLocator(builder.lowering.scope)
    _require_fixed_expr(Numeric(label_expr, value.plates), syntax, builder)
    indices = compute_plate_indices(value, plate, syntax)
    if isinstance(value, Column):
        missing_mask = (indices < 0) & make_data(value.table.get_missing_mask(value.name), [value.plate.axis])
    else:
        missing_mask = _build_missing_mask(label_expr, locator)
    if element := locator.find_first((indices < 0) & ~missing_mask, label_expr):
        if locator.scope.find_arrays(label_expr):
            message = f"the states of `{plate.name}` are {format_names(plate.labels)}"
            raise locator.make_error(message, element, syntax.location, label_expr)
        code = locator.evaluate_at(label_expr, element)
        raise make_unknown_label_error(value, code, element.indices, plate, syntax)
    has_missing = np.any(evaluate_fixed(missing_mask))
    return where(missing_mask, math.nan, indices) if has_missing else indices, missing_mask
