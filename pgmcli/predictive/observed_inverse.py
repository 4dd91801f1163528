"""Invert an `observed` expression to find the columns and arrays that produce given values."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from pgmcli.errors import InputError
from pgmcli.expr.evaluate import evaluate_fixed
from pgmcli.expr.graph import Array, to_expr
from pgmcli.frontend.declarations.nodes import get_formula
from pgmcli.frontend.dependencies import iter_references
from pgmcli.frontend.lowering.expressions import Lowering
from pgmcli.frontend.lowering.indexing import compute_plate_indices
from pgmcli.labels import format_label, parse_number
from pgmcli.model.model import ModelIR
from pgmcli.model.plates import Plates, get_plate_axes, make_plate, parse_numeric_labels
from pgmcli.model.values import Column, Labelled, Numeric, Source, Value, to_numeric
from pgmcli.spec.expression import ast
from pgmcli.spec.expression.ast import Call, Infix, ListLiteral, Name, Syntax, Unary, walk_ast

SourceValues = NDArray[np.float64] | NDArray[np.object_]
type Reductions = Iterator[tuple[Source, Equation]]

MAX_CANDIDATE_COUNT = 32  # the number of distinct source values to try
INVERSES: dict[str, Callable[[Array], Array]] = {
    "log": np.exp,
    "log10": lambda x: 10**x,
    "log1p": np.expm1,
    "exp": np.log,
    "sqrt": np.square,
    "logit": lambda x: 1 / (1 + np.exp(-x)),
    "-": np.negative,
}
INVERSE_OPERATORS = {"+": np.subtract, "-": np.add, "*": np.divide, "/": np.multiply}


@dataclass(frozen=True)
class Equation:
    """`syntax` must evaluate to `values`, which are indexed by `plates` and are NaN where missing."""

    node_name: str
    syntax: Syntax
    values: Array
    plates: Plates
    states: Sequence[str] | None = None  # if set, `values` are indices into it


def solve_equations(
    model: ModelIR, equations: Sequence[Equation], read_only_sources: Collection[Source]
) -> dict[Source, SourceValues]:
    """Return the new values of each source. The `equations` of one source are solved jointly."""
    by_source: dict[Source, list[Equation]] = {}
    with np.errstate(all="ignore"):
        for equation in equations:
            for source, reduced_equation in _reduce_equation(model, equation):
                group = by_source.setdefault(source, [])
                group.append(reduced_equation)
                is_assigned = any(isinstance(member.syntax, Name) for member in group)
                if source in read_only_sources or (is_assigned and len(group) > 1):
                    message = f"simulating `{equation.node_name}` would change `{source.name}`"
                    hint = "refer to the node instead of its data, or use a separate column for each purpose"
                    raise InputError(f"{message}, which the model also reads", equation.syntax.location, hint)
        return {source: _solve_source(model, source, group) for source, group in by_source.items()}


def _reduce_equation(model: ModelIR, equation: Equation) -> Reductions:
    """Invert `equation` down to a name or a condition, and yield each source with its equation."""
    scope, syntax, values, plates = model.scope, equation.syntax, equation.values, equation.plates
    if formula := _get_formula(model, syntax):
        yield from _reduce_equation(model, replace(equation, syntax=formula))
        return
    match syntax:
        case Call(function=Name(name="columns"), arguments=(plate_argument,)):
            names = [Name(syntax.location, label) for label in scope.resolve_plate(plate_argument).labels]
            yield from _reduce_stack(model, equation, names, plate_argument)
        case Call(function=Name(name="stack"), arguments=(ListLiteral(items=items), plate_argument)):
            yield from _reduce_stack(model, equation, items, plate_argument)
        case Call(function=Name(name=name), arguments=(operand,)) | Unary(operator=name, operand=operand) if (
            name in INVERSES
        ):
            values = INVERSES[name](_convert_to_numbers(equation))
            yield from _reduce_equation(model, Equation(equation.node_name, operand, values, plates))
        case Infix() if INVERSE_OPERATORS.keys() >= set(syntax.operators):
            operand, values = _isolate_operand(model, syntax, _convert_to_numbers(equation))
            yield from _reduce_equation(model, Equation(equation.node_name, operand, values, plates))
        case _:
            sources = {_get_source(model, term) for term in _iter_formula_leaves(model, syntax)}
            (source, *extra_sources) = sources - {None} or [None]
            if source is None or extra_sources or set(source.plates) != set(plates):
                raise _make_inversion_error(syntax)
            values = values.transpose([plates.index(plate) for plate in source.plates])
            yield source, replace(equation, values=values, plates=source.plates)


def _reduce_stack(model: ModelIR, equation: Equation, items: Sequence[Syntax], plate: Syntax) -> Reductions:
    axis = equation.plates.index(model.scope.resolve_plate(plate))
    plates = equation.plates[:axis] + equation.plates[axis + 1 :]
    for item, values in zip(items, np.moveaxis(equation.values, axis, 0), strict=True):
        yield from _reduce_equation(model, replace(equation, syntax=item, values=values, plates=plates))


def _get_formula(model: ModelIR, syntax: Syntax) -> Syntax | None:
    """Return the formula of the deterministic node that `syntax` names, unless a column shadows it."""
    if not isinstance(syntax, Name) or syntax.table or model.scope.has_column(syntax.name):
        return None
    return get_formula(model.spec.nodes[syntax.name]) if syntax.name in model.nodes else None


def _get_source(model: ModelIR, syntax: Syntax) -> Source | None:
    scope = model.scope
    if not isinstance(syntax, Name) or not scope.has_column(syntax.name):
        return None
    return scope.arrays.get(syntax.name) or scope.resolve_column(syntax.name, syntax.location, syntax.table)


def _iter_formula_leaves(model: ModelIR, syntax: Syntax) -> Iterator[Syntax]:
    """Yield the literals and references in `syntax` and, recursively, in the formulas it refers to."""
    yield from (term for term in walk_ast(syntax) if isinstance(term, ast.NumberLiteral | ast.StringLiteral))
    for name in iter_references(syntax):
        formula = _get_formula(model, name)
        yield from _iter_formula_leaves(model, formula) if formula else [name]


def _convert_to_numbers(equation: Equation) -> Array:
    if equation.states is None:
        return equation.values
    return np.array([*map(parse_number, equation.states), None], dtype=float)[_get_state_indices(equation)]


def _solve_source(model: ModelIR, source: Source, equations: Sequence[Equation]) -> SourceValues:
    equation = equations[0]
    if not isinstance(equation.syntax, Name):
        return _search_source_values(model, source, equations)
    if equation.states and isinstance(source, Column):
        return np.array([*equation.states, ""], dtype=object)[_get_state_indices(equation)]
    return _convert_to_numbers(equation)


def _get_state_indices(equation: Equation) -> NDArray[np.intp]:
    return np.nan_to_num(equation.values, nan=-1).astype(np.intp)


@dataclass(frozen=True)
class _CandidateLowering(Lowering):
    """Lower an expression as if every element of `source` were `candidate`."""

    model: ModelIR = field(kw_only=True)
    source: Source = field(kw_only=True)
    candidate: Value = field(kw_only=True)

    def lower_value(self, syntax: Syntax) -> Value:
        if formula := _get_formula(self.model, syntax):
            return self.lower_value(formula)
        is_source = _get_source(self.model, syntax) is self.source
        return self.candidate if is_source else super().lower_value(syntax)


def _search_source_values(model: ModelIR, source: Source, equations: Sequence[Equation]) -> SourceValues:
    """Replace each element of `source` that violates `equations` by the first valid candidate."""
    source_values, candidates = _list_candidates(model, source, equations)
    unsolved_mask = ~_evaluate_equations(Lowering(model.scope, prefer_columns=True), equations)
    for candidate in candidates:
        if not unsolved_mask.any():
            break
        if isinstance(candidate, str):
            value: Value = Labelled(to_expr(0), (), [candidate])
        else:
            value = Numeric(to_expr(candidate))
        lowering = _CandidateLowering(model.scope, model=model, source=source, candidate=value)
        solved_mask = unsolved_mask & _evaluate_equations(lowering, equations)
        source_values[solved_mask] = candidate
        unsolved_mask &= ~solved_mask
    if unsolved_mask.any():
        raise _make_inversion_error(equations[0].syntax)
    return source_values


def _evaluate_equations(lowering: Lowering, equations: Sequence[Equation]) -> NDArray[np.bool_]:
    """Return the mask of the elements that satisfy all `equations`."""
    satisfied_mask = np.ones(equations[0].values.shape, dtype=bool)
    for equation in equations:
        value, syntax = lowering.lower_value(equation.syntax), equation.syntax
        if equation.states:
            state_plate = make_plate(equation.node_name, equation.states, from_data=False)
            expr = compute_plate_indices(value, state_plate, syntax)
        else:
            expr = to_numeric(value, syntax.location).expr
        actual = evaluate_fixed(expr, get_plate_axes(equation.plates))
        satisfied_mask &= np.isnan(equation.values) | (actual == equation.values)
    return satisfied_mask


def _list_candidates(
    model: ModelIR, source: Source, equations: Sequence[Equation]
) -> tuple[SourceValues, list[str] | list[float]]:
    """Return a copy of the values of `source`, and candidates: frequent values, then literals."""
    terms = [term for equation in equations for term in _iter_formula_leaves(model, equation.syntax)]
    literals = [term.value for term in terms if isinstance(term, ast.NumberLiteral)]
    numbers = [0.0, 1.0, *(sign * x + offset for offset in (0, 1, -1) for x in literals for sign in (1, -1))]
    if isinstance(source, Column) and source.codes is not None:
        codes, labels = source.table.get_levels(source.name)
        present_codes = codes[~source.table.get_missing_mask(source.name)]
        frequent_labels = [labels[int(code)] for code in _find_most_frequent(present_codes)]
        texts = [term.text for term in terms if isinstance(term, ast.StringLiteral)]
        if source.numeric is not None or parse_numeric_labels(texts) is not None:
            literal_labels = [*texts, *map(format_label, numbers)]
        else:
            literal_labels = [label for text in texts for label in (text, f"not {text}")]
        return np.array([*labels, ""], dtype=object)[codes], [*frequent_labels, *literal_labels]
    values = source.table.get_numbers(source.name) if isinstance(source, Column) else source.array_file.values
    source_values = np.array(values, float)
    return source_values, [*_find_most_frequent(source_values[np.isfinite(source_values)]), *numbers]


def _find_most_frequent(values: Array | NDArray[np.intp]) -> list[float]:
    unique_values, counts = np.unique(values, return_counts=True)
    return list(unique_values[np.argsort(-counts, kind="stable")[:MAX_CANDIDATE_COUNT]].tolist())


def _isolate_operand(model: ModelIR, syntax: Infix, values: Array) -> tuple[Syntax, Array]:
    """Solve `syntax = values` for its only data-dependent operand; return it and its values."""
    exprs = [Lowering(model.scope, prefer_columns=True).lower_numeric(x).expr for x in syntax.operands]
    data_indices = [index for index, expr in enumerate(exprs) if expr.axes or model.scope.find_sources(expr)]
    if len(data_indices) != 1:
        raise _make_inversion_error(syntax)
    operators = ("+" if syntax.operators[0] in "+-" else "*", *syntax.operators)
    for index, (operator, expr) in enumerate(zip(operators, exprs, strict=True)):
        if index != data_indices[0]:
            values = INVERSE_OPERATORS[operator](values, evaluate_fixed(expr))
    operand, operator = syntax.operands[data_indices[0]], operators[data_indices[0]]
    return operand, -values if operator == "-" else 1 / values if operator == "/" else values


def _make_inversion_error(syntax: Syntax) -> InputError:
    cause = "the `observed` expression cannot be solved for a column or array"
    message = f"simulated values cannot be written to a file: {cause}"
    supported = "`log(y)`, `y / 1000` and conditions on one column are also supported"
    return InputError(message, syntax.location, f"store the expression in a separate column; {supported}")
