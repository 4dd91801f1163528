"""Builds factors, which are extra terms of the log density."""

from collections.abc import Iterator, Sequence

import numpy as np

from pgmcli.errors import InputError
from pgmcli.expr.evaluate import evaluate_fixed
from pgmcli.expr.graph import Axis, Expr, merge_axes
from pgmcli.expr.ops import arithmetic as ops
from pgmcli.expr.ops.arithmetic import equal
from pgmcli.expr.ops.indexing import take
from pgmcli.frontend.declarations.distributions import DistributionBuilder
from pgmcli.frontend.declarations.probability_tables import lower_table
from pgmcli.frontend.dependencies import iter_references
from pgmcli.frontend.lowering.expressions import Lowering
from pgmcli.model import plates as model_plates
from pgmcli.model.nodes import ExtraTerm
from pgmcli.model.plates import Plates, find_extra_plate, format_plates, get_plate_axes, merge_plates
from pgmcli.model.provenance import ErrorLocator
from pgmcli.model.scope import Scope
from pgmcli.spec.expression.ast import Infix, Name, Syntax, Unary
from pgmcli.spec.records import FactorSpec, TableRow


def build_factor_term(spec: FactorSpec, scope: Scope) -> ExtraTerm:
    if spec.name in scope.nodes:
        raise InputError(f"`{spec.name}` names both a node and a factor", spec.location, "rename the factor")
    plates, lowering = scope.resolve_plate_tokens(spec.plate), Lowering(scope)
    if spec.log is None:
        return _build_table_term(spec, plates, lowering)
    model_plates.check_plate_limits(plates, f"`{spec.name}`", spec.location)
    log_weight = lowering.lower_numeric(spec.log)
    if plate := find_extra_plate(log_weight.plates, plates):
        detail = f"`{spec.name}` is summed over {format_plates(plates)}"
        message = f"`log` is indexed by plate `{plate.name}`, but {detail}"
        raise InputError(message, spec.log.location, f"add `{plate.name}` to the factor's `plate`")
    for term in _iter_summands(spec.log):
        if plate := find_extra_plate(plates, Lowering(scope.copy()).lower_numeric(term).plates):
            message = f"a term of `{spec.name}` is not indexed by `{plate.name}`"
            message += ", so it would be counted once per element"
            raise InputError(message, term.location, "move the term to a separate factor")
    locator = ErrorLocator(scope)
    locator.check_missing_values(log_weight.expr)
    if log_weight.expr.is_fixed and (element := locator.find_first(~equal(log_weight.expr, log_weight.expr))):
        raise locator.make_error(f"factor `{spec.name}` is NaN", element, spec.log.location, log_weight.expr)
    names = (name.name for name in iter_references(spec.log) if not name.table and name.name in scope.nodes)
    parents = tuple(dict.fromkeys(names))
    return ExtraTerm(spec.name, log_weight.expr, merge_axes(get_plate_axes(plates)), spec.location, parents)


def _build_table_term(spec: FactorSpec, plates: Plates, lowering: Lowering) -> ExtraTerm:
    assert spec.table
    names = [Name(reference.location, reference.text) for reference in spec.over]
    plates = plates or merge_plates(*(value.plates for value in lowering.lower_values(names)))
    axis, builder = Axis("entry", 1, static=True), DistributionBuilder(lowering, spec.name, plates)
    weight = take(lower_table(spec.table, spec.over, builder, spec.location, axis, _check_weight), {axis: 0})
    references = iter_references(*names, *(entry for row in spec.table for entry in row.entries))
    parents = tuple(dict.fromkeys(name.name for name in references if name.name in lowering.scope.nodes))
    return ExtraTerm(spec.name, ops.log(weight), merge_axes(get_plate_axes(plates)), spec.location, parents)


def _check_weight(row: TableRow, entries: Sequence[Expr], name: str) -> None:
    (weight,) = entries
    values = np.ravel(evaluate_fixed(weight) if weight.is_fixed else [])
    if (invalid_values := values[(values < 0) | ~np.isfinite(values)]).size:
        message = f"an entry of `{name}` must be finite and non-negative, but is {invalid_values[0]:.7g}"
        raise InputError(message, row.entries[0].location)


def _iter_summands(syntax: Syntax) -> Iterator[Syntax]:
    if isinstance(syntax, Infix) and syntax.operators[0] in "+-":
        for operand in syntax.operands:
            yield from _iter_summands(operand)
    elif isinstance(syntax, Unary) and syntax.operator == "-":
        yield from _iter_summands(syntax.operand)
    else:
        yield syntax
