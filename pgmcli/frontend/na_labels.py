"""Determines the columns in which `NA` is a label (Namibia, sodium) rather than a missing value."""

from collections.abc import Iterable, Iterator
from itertools import pairwise

from pgmcli.data import DataTable
from pgmcli.frontend.dependencies import iter_column_expressions, iter_model_expressions
from pgmcli.frontend.lowering.registry import list_over_arguments
from pgmcli.labels import NA_TEXTS
from pgmcli.spec.expression.ast import Call, Infix, Name, StringLiteral, Subscript, Syntax, walk_ast
from pgmcli.spec.records import Identifier, NodeSpec, Spec


def apply_na_rules(table: DataTable, spec: Spec) -> DataTable:
    """Return a copy of `table` in which `NA` is missing in the columns that `spec` uses in expressions.

    `NA` remains a label in the key, in columns that `spec` matches with a literal `NA`, and in columns that
    identify groups, unless those are also outcomes or arguments of `is_missing`.
    """

    def find_named_columns(terms: Iterable[Syntax]) -> set[int]:
        names = (term.name for term in terms if isinstance(term, Name) and term.table in (None, table.name))
        return {index for name in names for index in table.find_columns(name)}

    def find_source_columns(*expressions: Syntax | None) -> set[int]:
        return find_named_columns(_find_label_sources(filter(None, expressions), spec))

    def find_token_columns(tokens: Iterable[Identifier | None]) -> set[int]:
        names = (token.text.removeprefix(f"{table.name}.") for token in tokens if token)
        return {index for name in names for index in table.find_columns(name)}

    expressions = [*iter_model_expressions(spec), *iter_column_expressions(spec)]
    terms = [term for expression in expressions for term in walk_ast(expression)]
    explicit_columns, nullable_columns = find_token_columns([spec.data[table.name].key]), set[int]()
    grouping_columns = find_token_columns(t for plate in spec.plates.values() for t in plate.levels or ())
    grouping_columns |= find_token_columns([spec.report.plot.by if spec.report.plot else None])
    for node in spec.nodes.values():
        if _has_na_state(node, spec):
            explicit_columns |= find_source_columns(node.observed, node.value)
        elif node.observed:
            infixes = (term for term in walk_ast(node.observed) if isinstance(term, Infix))
            operands = (operand for infix in infixes for operand in infix.operands)
            nullable_columns |= find_source_columns(node.observed, *operands)
        for index, parent in enumerate(node.given):
            if _contains_na(row.states[index] for row in node.table or () if index < len(row.states)):
                explicit_columns |= find_source_columns(Name(parent.location, parent.text))
    for term in terms:
        if isinstance(term, Subscript):
            grouping_columns |= find_source_columns(*term.indices)
        elif isinstance(term, Call):
            grouping_columns |= find_source_columns(*(v for key, v in term.keywords if key.name == "within"))
            if term.function.name == "is_missing":
                nullable_columns |= find_source_columns(*term.arguments, *(v for _, v in term.keywords))
        elif isinstance(term, Infix):
            for pair in pairwise(term.operands):
                sources = list(_find_label_sources(pair, spec))
                if any(isinstance(source, StringLiteral) and source.text in NA_TEXTS for source in sources):
                    explicit_columns |= find_named_columns(sources)
                elif any(isinstance(source, Call) and source.function.name == "labels" for source in sources):
                    grouping_columns |= find_named_columns(sources)
    label_columns = explicit_columns | (grouping_columns - nullable_columns)
    missing_columns = find_named_columns(terms) - label_columns
    return table.configure_na(label_columns=label_columns, missing_columns=missing_columns)


def _contains_na(tokens: Iterable[Identifier] | None) -> bool:
    return any(token.text in NA_TEXTS for token in tokens or ())


def _has_na_state(node: NodeSpec, spec: Spec) -> bool:
    """Return whether the states of `node` include `NA`, or are table keys, which may include it."""
    call = node.dist or node.short
    if not isinstance(call, Call) or call.function.name != "categorical":
        return _contains_na(node.states)
    names = [arg.name for arg in list_over_arguments(call) if isinstance(arg, Name)]
    plates = (spec.plates[name] for name in names if name in spec.plates)
    return any(name in spec.data for name in names) or any(_contains_na(plate.labels) for plate in plates)


def _find_label_sources(expressions: Iterable[Syntax], spec: Spec) -> Iterator[Syntax]:
    """Yield `expressions`, and each subexpression or node formula whose labels they can evaluate to."""
    stack, visited = list(expressions), set[str]()
    while stack:
        yield (expression := stack.pop())
        match expression:
            case Name() as name:
                if (node := spec.nodes.get(name.name)) and name.name not in visited:
                    visited.add(name.name)
                    stack += filter(None, [node.value or node.short])
            case Subscript(target=target):
                stack.append(target)
            case Call() as call if call.function.name in ("where", "shift", "roll"):
                stack += [*call.arguments, *(value for _, value in call.keywords)]
