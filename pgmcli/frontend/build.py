"""Builds a model from a spec, collecting all diagnostics. Size limits are checked on a reduced scope."""

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from pgmcli.errors import Diagnostics, InputError, Location, suggest_name
from pgmcli.expr.evaluate import evaluate_fixed
from pgmcli.expr.graph import Expr, count_elements
from pgmcli.expr.ops.arithmetic import is_condition
from pgmcli.frontend.declarations.cycles import define_component
from pgmcli.frontend.declarations.factors import build_factor_term
from pgmcli.frontend.declarations.markov_fields import find_field_builders
from pgmcli.frontend.declarations.validation import check_node
from pgmcli.frontend.dependencies import find_parents, find_strong_components
from pgmcli.frontend.lowering.expressions import Lowering
from pgmcli.frontend.selection.terms import build_selection_terms
from pgmcli.frontend.sources import load_sources, resolve_column_token
from pgmcli.frontend.user_functions import PythonScope
from pgmcli.model.graph.structure import check_chain_graph
from pgmcli.model.model import ModelIR
from pgmcli.model.nodes import ExtraTerm, Node
from pgmcli.model.plates import MAX_STATIC_SIZE, SizeDiagnostic, make_plate
from pgmcli.model.provenance import ErrorLocator
from pgmcli.model.quadrature_error import QuadratureState
from pgmcli.model.records import Assertion
from pgmcli.model.scope import Scope
from pgmcli.model.values import Column, Numeric, to_labelled
from pgmcli.spec import load_spec
from pgmcli.spec.records import ExpectSpec, Overrides, Spec

MAX_UNREDUCED_ELEMENTS = 10_000_000
REDUCED_PLATE_SIZE = 8
MAX_CONDITION_COUNT = 1000  # per entry of `expect`


def load_model(path: Path, overrides: Overrides) -> ModelIR:
    diagnostics = Diagnostics()
    spec = load_spec(path, overrides, diagnostics)
    return build_model(spec, load_sources(spec, diagnostics), diagnostics)


def build_model(spec: Spec, source_scope: Scope, diagnostics: Diagnostics) -> ModelIR:
    def build_at_order(quadrature_order: int) -> ModelIR:
        scope = source_scope.copy()
        scope.notes, scope.quadrature = [*source_scope.notes], QuadratureState(quadrature_order)
        model = _assemble_model(spec, scope, diagnostics, build_at_order)
        diagnostics.raise_errors()
        return model

    if reduced_scope := make_reduced_scope(source_scope):
        reduced_diagnostics = Diagnostics()  # truncated plates can cause spurious non-size errors
        _define_nodes_and_factors(spec, reduced_scope, reduced_diagnostics)
        if size_errors := [d for d in reduced_diagnostics.entries if isinstance(d, SizeDiagnostic)]:
            diagnostics.entries += size_errors
            diagnostics.raise_errors()
    return build_at_order(1)


def _define_nodes_and_factors(
    spec: Spec, scope: Scope, diagnostics: Diagnostics
) -> tuple[dict[str, Node], dict[str, dict[Expr, Location]], list[ExtraTerm]]:
    """Return the nodes of `spec`, the locations of their arguments, and the factor terms."""
    parents = find_parents(spec, scope, diagnostics)
    scope.nodes |= dict.fromkeys(spec.nodes)
    nodes: dict[str, Node] = {}
    argument_locations: dict[str, dict[Expr, Location]] = {name: {} for name in spec.nodes}
    for names in find_strong_components(parents):
        with diagnostics.catch_errors():
            specs = {name: spec.nodes[name] for name in names}
            nodes |= {node.name: node for node in define_component(specs, parents, scope, argument_locations)}
        scope.nodes |= {name: nodes[name].value if name in nodes else None for name in names}
    terms = []
    for factor in spec.factors.values():
        with diagnostics.catch_errors():
            terms.append(build_factor_term(factor, scope))
    return nodes, argument_locations, terms


def _assemble_model(
    spec: Spec, scope: Scope, diagnostics: Diagnostics, rebuild: Callable[[int], ModelIR]
) -> ModelIR:
    nodes, argument_locations, terms = _define_nodes_and_factors(spec, scope, diagnostics)
    if any(isinstance(diagnostic, SizeDiagnostic) for diagnostic in diagnostics.entries):
        diagnostics.raise_errors()  # the checks below would evaluate large values that are within the limits
    fields = []
    with diagnostics.catch_errors():
        has_all_factors = len(terms) == len(spec.factors)
        for build_field in find_field_builders(spec, nodes, terms, scope) if has_all_factors else ():
            with diagnostics.catch_errors():
                fields.append(build_field())
    with diagnostics.catch_errors():
        terms += build_selection_terms(spec, nodes, terms, scope)
    extra_terms = [*terms, *(field.normaliser for field in fields if field.normaliser)]
    model = ModelIR(spec, scope, nodes, argument_locations, rebuild, extra_terms, fields)
    _check_nodes(model, diagnostics)
    if not diagnostics.entries:
        with diagnostics.catch_errors():
            check_chain_graph(model)
    _check_report(model, diagnostics)
    assertions = []
    for expectation in spec.expect:
        with diagnostics.catch_errors():
            assertions.append(_build_assertion(expectation, scope))
    with diagnostics.catch_errors():
        return replace(model, outliers=_lower_outlier_score(model), assertions=assertions)
    return model


def _check_nodes(model: ModelIR, diagnostics: Diagnostics) -> None:
    scope = model.scope
    locator = ErrorLocator(scope)
    for node in model.nodes.values():
        with diagnostics.catch_errors():
            if node.distribution:
                if scope.has_missing_values():
                    locator.check_missing_values(model.build_log_term(node))
                check_node(node, locator, model.argument_locations[node.name])
                if node.observation and evaluate_fixed(node.observation.missing_mask).all():
                    note = f"every element of `{node.name}` is missing, so it adds nothing to the likelihood"
                    scope.notes.append(note)
            elif node.kind == "deterministic" and not node.has_table_plate:
                locator.check_missing_values(node.expr)


def _check_report(model: ModelIR, diagnostics: Diagnostics) -> None:
    report, plot = model.spec.report, model.spec.report.plot
    for token in (*(report.parameters or ()), *report.save, *([plot.y] if plot and plot.y else ())):
        node = model.nodes.get(token.text)
        if token.text not in model.spec.nodes:
            hint = suggest_name(token.text, model.spec.nodes)
            diagnostics.add_error(f"`{token.text}` is not a node", token.location, hint)
        elif node and plot and token == plot.y:
            if not node.is_observed or len(node.plates) != 1:
                message = f"`{token.text}` must be an observed node on one plate to be used as `plot.y`"
                diagnostics.add_error(message, token.location)
        elif node and isinstance(node.value, Column):
            message = f"`{token.text}` is a data column, so it has no posterior"
            diagnostics.add_error(message, token.location)
    with diagnostics.catch_errors():
        if plot and plot.x:
            x = Lowering(model.scope, prefer_columns=True).lower_numeric(plot.x)
            if not x.expr.is_fixed or len(x.plates) != 1:
                message = "`plot.x` must be a column, or an expression of columns, on one plate"
                raise InputError(message, plot.x.location)
    with diagnostics.catch_errors():
        if plot and plot.by:
            to_labelled(resolve_column_token(plot.by, model.scope))


def _lower_outlier_score(model: ModelIR) -> Numeric | None:
    syntax = model.spec.report.outliers
    if syntax is None:
        return None
    score = Lowering(model.scope).lower_numeric(syntax)
    if not score.plates:
        raise InputError("`outliers` must be indexed by a plate, but is a scalar", syntax.location)
    return score


def make_reduced_scope(scope: Scope) -> Scope | None:
    """Return `scope` with its large data-free plates truncated, or None if that is unnecessary."""
    if isinstance(scope, PythonScope):  # a user function may cache its first arguments
        return None
    plates = [plate for plate in scope.plates.values() if plate]
    array_plates = {plate for array in scope.arrays.values() if array for plate in array.plates}
    reduced_plates = {}
    for plate in plates:
        if plate.size > MAX_STATIC_SIZE and not plate.table and plate not in array_plates:
            reduced_plate = make_plate(plate.name, plate.labels[:REDUCED_PLATE_SIZE], from_data=True)
            reduced_plates[plate.name] = replace(reduced_plate, original_size=plate.size)
    if not reduced_plates or math.prod(plate.size for plate in plates) <= MAX_UNREDUCED_ELEMENTS:
        return None
    return replace(scope.copy(), plates=scope.plates | reduced_plates)


def _build_assertion(spec: ExpectSpec, scope: Scope) -> Assertion:
    condition, location = Lowering(scope).lower_numeric(spec.condition), spec.condition.location
    if not is_condition(condition.expr) and condition.expr.literal not in (0, 1):
        hint = "write a comparison, as in `slope > 0`"
        raise InputError("`that` must be a condition, but is a numeric expression", location, hint)
    if (count := count_elements(condition.expr.axes)) > MAX_CONDITION_COUNT:
        hint = "reduce it to one condition, as in `max(residual) < 5` or `mean(residual < 5) > 0.99`"
        message = f"`that` has {count:,} conditions, which exceeds the limit of {MAX_CONDITION_COUNT:,}"
        raise InputError(message, location, hint)
    ErrorLocator(scope).check_missing_values(condition.expr)
    return Assertion(spec, condition.expr, condition.plates)
