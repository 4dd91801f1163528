"""Builds selection terms, which weight each row by its detection probability and renormalise."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from pgmcli import limits
from pgmcli.distributions import Categorical, Distribution, Univariate
from pgmcli.distributions.elliptical import MvNormal
from pgmcli.distributions.real import Normal
from pgmcli.errors import InputError, Location
from pgmcli.expr import graph
from pgmcli.expr.evaluate import evaluate_fixed
from pgmcli.expr.graph import Axis, Expr, count_elements, drop_axes, find_inputs, iota, to_expr
from pgmcli.expr.linalg import decompositions
from pgmcli.expr.ops import arithmetic as ops
from pgmcli.expr.ops.arithmetic import add_all, mask_log_prob
from pgmcli.expr.ops.indexing import reduce_max, restrict, select_item
from pgmcli.expr.ops.special import normal_cdf
from pgmcli.frontend.declarations.nodes import build_distribution, define_node, find_finite_support
from pgmcli.frontend.selection.detection_probability import ExpectationBuilder, build_log_probability
from pgmcli.model.missing import is_cross_element
from pgmcli.model.nodes import EMPTY_MASK, ExtraTerm, Node
from pgmcli.model.plates import Plate
from pgmcli.model.provenance import ErrorLocator
from pgmcli.model.quadrature_error import Approximation, QuadratureState
from pgmcli.model.scope import Scope
from pgmcli.model.values import Labelled, Numeric
from pgmcli.spec.records import Spec

TOLERANCE = 1e-7  # absolute, on the log normaliser of one row
PROBABILITY_TOLERANCE = 1e-12  # rounding error by which a probability may exceed 1
MAX_ROW_ELEMENTS = 8  # per node


def build_selection_terms(
    spec: Spec, nodes: Mapping[str, Node], factors: Sequence[ExtraTerm], scope: Scope
) -> list[ExtraTerm]:
    """Return one extra term for each plate that has selection nodes in `nodes`."""
    selections: dict[Plate, list[Node]] = {}
    for node in nodes.values():
        if node.kind == "selection":
            selections.setdefault(node.plates[0], []).append(node)
    return [_build_plate_term(group, spec, nodes, factors, scope) for group in selections.values()]


def _build_plate_term(
    selections: list[Node], spec: Spec, nodes: Mapping[str, Node], factors: Sequence[ExtraTerm], scope: Scope
) -> ExtraTerm:
    plate, location = selections[0].plates[0], selections[0].location
    order, locator = scope.quadrature.order, ErrorLocator(scope)

    def build_normaliser(order: int) -> tuple[Expr, bool]:
        row_model = _RowModel(plate, location, replace(scope.copy(), quadrature=QuadratureState(order)))
        row_model.redefine_nodes(spec, nodes, factors)
        expectation = ExpectationBuilder(order)
        row_terms = [term for node in selections for term in row_model.build_log_terms(node)]
        log_expectation = expectation.build_log_expectation(row_terms, row_model.dists)
        max_size = max(count_elements(node.axes) for node in graph.toposort([log_expectation]))
        if order == 1 and max_size > limits.MAX_ELEMENTS // 8:
            subject = f"the selection probability on plate `{plate.name}`"
            hint = "select on fewer nodes per row, or on normally distributed nodes"
            detail = f"{max_size:,} elements, which exceeds the limit of {limits.MAX_ELEMENTS // 8:,}"
            raise InputError(f"{subject} requires a quadrature grid of {detail}", location, hint)
        return log_expectation, expectation.is_approximate or bool(row_model.scope.quadrature.approximations)

    log_normaliser, is_approximate = build_normaliser(order)
    if is_approximate:
        description = f"the selection probability of a row of `{plate.name}`"
        estimates = log_normaliser, build_normaliser(2 * order)[0]
        scope.quadrature.approximations.append(Approximation(description, location, *estimates, TOLERANCE))
    log_terms = [term for node in selections for term in _build_log_factors(node.expr)]
    log_weight = add_all(log_terms) + mask_log_prob(log_normaliser > -math.inf, -log_normaliser)
    locator.check_missing_values(log_weight)
    for node in selections:
        _check_rows(node, nodes, locator)
    parents = tuple(dict.fromkeys(parent for node in selections for parent in node.parents))
    name = ", ".join(node.name for node in selections)
    return ExtraTerm(name, log_weight, (plate.axis,), location, parents)


def _is_probability(expr: Expr) -> bool:
    """Return whether `expr` is provably between 0 and 1."""
    if expr.op in (ops.multiply, ops.square) and all(map(_is_probability, expr.args)):
        return True
    if expr.is_fixed and np.all((evaluate_fixed(expr) >= 0) & (evaluate_fixed(expr) <= 1)):
        return True
    return ops.is_condition(expr) or expr.op in (ops.sigmoid, normal_cdf)


def _iter_factors(probability: Expr) -> Iterator[Expr]:
    """Yield probabilities whose product is `probability`."""
    is_factor = _is_probability if probability.op is ops.multiply else ops.is_condition
    if probability.op in (ops.multiply, ops.logical_and) and all(map(is_factor, probability.args)):
        for operand in probability.args:
            yield from _iter_factors(operand)
    else:
        yield probability


def _build_log_factors(probability: Expr) -> list[Expr]:
    """Return terms that sum to log(`probability`), or to NaN where it is outside [0, 1]."""
    return [
        build_log_probability(factor)
        if _is_probability(factor)
        else ops.where(factor <= 1 + PROBABILITY_TOLERANCE, ops.log(factor), math.nan)
        for factor in _iter_factors(probability)
    ]


def _check_rows(node: Node, nodes: Mapping[str, Node], locator: ErrorLocator) -> None:
    """Reject a row whose observed values alone make the selection `node` invalid or zero."""
    latent_masks = {n.variable: n.observation.latent_mask for n in nodes.values() if n.observation}
    for factor in _iter_factors(node.expr):
        variables = find_inputs(factor)
        if not all(x in latent_masks for x in variables):
            continue
        (probability,) = graph.substitute([factor], dict.fromkeys(variables, to_expr(0)))
        observed = ops.and_all(~reduce_max(latent_masks[x], drop_axes(x.axes, node.axes)) for x in variables)
        is_valid = (probability >= 0) & (probability <= 1 + PROBABILITY_TOLERANCE)
        if element := locator.find_first(observed & ~is_valid):
            value = locator.evaluate_at(probability, element)
            message = f"`{node.name}` must be a probability between 0 and 1, but is {value:.7g}"
            raise locator.make_error(message, element, node.location, probability)
        is_zero = ops.equal(add_all(_build_log_factors(probability)), -math.inf)
        if element := locator.find_first(observed & is_zero):
            message = f"an observed row fails the selection `{node.name}`: the selection probability is 0"
            raise locator.make_error(message, element, node.location, probability)


@dataclass
class _RowModel:
    """Redefines the model with a new variable for each random scalar of a row, observed or not."""

    plate: Plate
    location: Location
    scope: Scope
    dists: dict[Expr, Distribution] = field(default_factory=dict)
    unsupported_variables: dict[Expr, str] = field(default_factory=dict)  # values are error messages
    redefined_names: set[str] = field(default_factory=set)

    def redefine_nodes(self, spec: Spec, nodes: Mapping[str, Node], factors: Sequence[ExtraTerm]) -> None:
        if len(nodes) < len(spec.nodes):
            raise InputError()
        visited: set[str] = set()
        for name, node in nodes.items():
            is_row_variable = node.distribution is not None and self.plate in node.plates
            has_redefined_parent = not self.redefined_names.isdisjoint(node.parents)
            if is_row_variable or (node.distribution is None and has_redefined_parent):
                if node.chain_axis or not visited.issuperset(node.parents):
                    raise self._make_coupling_error(node.name, node.location)
                self.redefined_names.add(name)
            visited.add(name)
            if is_row_variable:
                mask = node.unmodelled_mask
                dist = build_distribution(spec.nodes[name], node.plates, self.scope, {}, unmodelled_mask=mask)
                self._add_random_node(node, dist)
            elif name in self.redefined_names:
                self.scope.nodes[name] = define_node(spec.nodes[name], node.parents, self.scope, {}).value
            elif node.distribution and has_redefined_parent:
                self.redefined_names.add(name)  # it depends on all rows, so it couples any row that uses it
                cause = f"it depends on the rows of `{self.plate.name}`, but is not indexed by that plate"
                self._rebind_node(node, self._add_unsupported_variable(node, cause))
        for factor in factors:
            if not self.redefined_names.isdisjoint(factor.parents):
                message = f"factor `{factor.name}` cannot depend on the selected rows of `{self.plate.name}`"
                hint = "write the factor as a node's distribution, or under `selects`"
                raise InputError(message, factor.location, hint)

    def build_log_terms(self, node: Node) -> list[Expr]:
        value = self.scope.nodes[node.name]
        assert isinstance(value, Numeric)
        ancestors = find_inputs(value.expr)
        for x in ancestors:
            if x in self.unsupported_variables:
                raise InputError(self.unsupported_variables[x], node.location)
            if x in self.dists:
                ancestors += [y for y in find_inputs(*self.dists[x].get_arguments()) if y not in ancestors]
        if not any(x in self.dists for x in ancestors):
            message = f"`{node.name}` sets `selects`, but depends on no random node of `{self.plate.name}`"
            raise InputError(message, node.location, "to exclude rows, add `where` to the table")
        self._require_independent_rows(node, [value.expr])
        return _build_log_factors(value.expr)

    def _add_random_node(self, node: Node, dist: Distribution) -> None:
        axis = self.plate.axis
        if axis in dist.event_axes or node.ordered_axis is axis:
            raise self._make_coupling_error(node.name, node.location)
        self._require_independent_rows(node, dist.get_arguments())
        inner_axes = drop_axes(node.axes, [axis])
        if not dist.is_proper:
            value = self._add_unsupported_variable(node, "it is `flat()`")
        elif node.ordered_axis or node.unmodelled_mask is not EMPTY_MASK:
            value = self._add_unsupported_variable(
                node, f"it has `{'ordered' if node.ordered_axis else 'when'}`"
            )
        elif count_elements(inner_axes) > MAX_ROW_ELEMENTS:
            value = self._add_unsupported_variable(
                node, f"it has more than {MAX_ROW_ELEMENTS} elements per row"
            )
        elif isinstance(dist, MvNormal) and inner_axes == dist.event_axes:
            value = self._add_normal_vector(node, dist)
        elif isinstance(dist, Univariate | Categorical):
            value = self._add_elements(node, dist, inner_axes)
        else:
            value = self._add_unsupported_variable(
                node, "`mvnormal` is the only supported multivariate distribution"
            )
        self._rebind_node(node, value)

    def _add_elements(self, node: Node, dist: Distribution, axes: Sequence[Axis]) -> Expr:
        if not axes:
            return self._add_scalar_variable(node, dist)
        slice_dists = (
            dist.map_arguments(lambda x, index=index: restrict(x, {axes[0]: index}))  # type: ignore[misc]
            for index in range(axes[0].size)
        )
        elements = [self._add_elements(node, slice_dist, axes[1:]) for slice_dist in slice_dists]
        return select_item(iota(axes[0]), elements)

    def _add_normal_vector(self, node: Node, dist: MvNormal) -> Expr:
        """Factorise `dist` into the normal conditional of each element given the preceding ones."""
        lower, pivots = decompositions.factorise_ldl(dist.get_covariance(), dist.axis, dist.column_axis)
        values: list[Expr] = []
        innovations: list[Expr] = []
        for index, (weights, pivot) in enumerate(zip(lower, pivots, strict=True)):
            mean = restrict(dist.mu, {dist.axis: index})
            mean += add_all(map(ops.multiply, weights, innovations, strict=False))
            values.append(self._add_scalar_variable(node, Normal(mean, ops.sqrt(pivot))))
            innovations.append(values[-1] - mean)
        return select_item(iota(dist.axis), values)

    def _add_scalar_variable(self, node: Node, dist: Distribution) -> Expr:
        x = graph.make_input(node.name, [self.plate.axis])
        self.dists[x] = dist
        if dist.is_discrete and (support := find_finite_support(dist)):
            self.scope.state_ranges[x] = support
        return x

    def _add_unsupported_variable(self, node: Node, cause: str) -> Expr:
        x = graph.make_input(node.name, node.axes)
        message = f"the selection must be integrated over `{node.name}`, which is unsupported: {cause}"
        self.unsupported_variables[x] = message
        return x

    def _rebind_node(self, node: Node, expr: Expr) -> None:
        assert isinstance(node.value, Numeric | Labelled)
        self.scope.nodes[node.name] = replace(node.value, expr=expr)

    def _require_independent_rows(self, node: Node, exprs: Sequence[Expr]) -> None:
        axis = self.plate.axis
        dependent_exprs = graph.find_dependents(exprs, [*self.dists, *self.unsupported_variables])
        for expr in dependent_exprs.intersection(graph.toposort(exprs)):
            if axis not in expr.axes or (is_cross_element(expr, axis) and expr.args[0] in dependent_exprs):
                raise self._make_coupling_error(node.name, node.location)

    def _make_coupling_error(self, name: str, location: Location) -> InputError:
        message = f"`{name}` couples the rows of `{self.plate.name}`, but a selection needs independent rows"
        return InputError(message, location, f"the selection is at {self.location}")
