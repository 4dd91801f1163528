"""Derives the dependency graph of the nodes from their syntax, and checks it against `edges`."""

import graphlib
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain

from pgmcli.errors import Diagnostics, InputError, Location, format_names, suggest_name
from pgmcli.frontend.builtins.basic import BUILTINS
from pgmcli.frontend.lowering.registry import OVER_ARGUMENT_INDEX
from pgmcli.model.scope import Scope
from pgmcli.spec.expression.ast import Call, Name, Syntax, get_children
from pgmcli.spec.records import NodeSpec, Spec

Parents = dict[str, dict[str, Location]]  # node -> parent -> location of the first reference


def is_structure_only(node: NodeSpec) -> bool:
    expressions = (node.short, node.dist, node.value, node.table, node.states, node.selects)
    return not node.is_invalid and all(expression is None for expression in expressions)


def find_parents(spec: Spec, scope: Scope, diagnostics: Diagnostics) -> Parents:
    parents: Parents = {name: {} for name in spec.nodes}
    for name, node in spec.nodes.items():
        references = list(iter_references(*iter_parent_expressions(node)))
        data_references = iter_references(*iter_data_expressions(node))
        references += [r for r in data_references if not scope.has_column(r.name) and r.name != name]
        for reference in references:
            if reference.table is None and reference.name in spec.nodes:
                parents[name].setdefault(reference.name, reference.location)
                if spec.nodes[reference.name].selects:
                    message = f"`{reference.name}` sets `selects`, so it cannot be the parent of `{name}`"
                    diagnostics.add_error(message, reference.location)
    _check_edges(spec, parents, diagnostics)
    return parents


def _check_edges(spec: Spec, parents: Parents, diagnostics: Diagnostics) -> None:
    declared_parents: Parents = {}
    for edge in spec.edges:
        unknown_tokens = [token for token in (edge.tail, edge.head) if token.text not in spec.nodes]
        for token in unknown_tokens:
            hint = suggest_name(token.text, spec.nodes)
            diagnostics.add_error(f"`{token.text}` is not a node", token.location, hint)
        if unknown_tokens:
            continue
        if edge.is_directed:
            declared_parents.setdefault(edge.head.text, {}).setdefault(edge.tail.text, edge.tail.location)
            continue
        for endpoint in (edge.tail, edge.head):
            node = spec.nodes[endpoint.text]
            if any(expression is not None for expression in (node.short, node.dist, node.value, node.table)):
                message = f"`{endpoint.text}` is defined by its parents, so it cannot have an undirected edge"
                diagnostics.add_error(message, endpoint.location, "write `->`")
    for name, edge_parents in declared_parents.items():
        node = spec.nodes[name]
        if is_structure_only(node) or (node.states and not node.table and not node.short):
            parents[name] = edge_parents
        elif not (node.is_invalid or node.is_overridden):
            for parent, location in edge_parents.items():
                if parent not in parents[name]:
                    message = f"`edges` has `{parent} -> {name}`, but `{name}` does not use `{parent}`"
                    diagnostics.add_error(message, location)
            if unlisted_parents := [parent for parent in parents[name] if parent not in edge_parents]:
                message = f"`edges` lists some parents of `{name}`, but not {format_names(unlisted_parents)}"
                hint = f"add `{unlisted_parents[0]} -> {name}`"
                diagnostics.add_error(message, next(iter(edge_parents.values())), hint)


def find_strong_components(parents: Mapping[str, Iterable[str]]) -> list[list[str]]:
    """Return the strongly connected components of the graph `parents`, in topological order."""
    members = {name: [name] for name in parents}
    graph = {name: [parent for parent in parents[name] if parent in parents] for name in parents}
    while True:
        graph = {name: [parent for parent in graph[name] if parent != name] for name in graph}
        try:
            return [members[name] for name in graphlib.TopologicalSorter(graph).static_order()]
        except graphlib.CycleError as error:
            representative, *merged_names = error.args[1][1:]
        for name in merged_names:
            members[representative] += members[name]
            graph[representative] += graph.pop(name)
        graph = {name: [representative if p in merged_names else p for p in graph[name]] for name in graph}


def make_cycle_error(parents: Parents, scope: Scope) -> InputError:
    cycle: list[str] = []
    try:
        graphlib.TopologicalSorter(parents).prepare()
    except graphlib.CycleError as error:
        cycle = error.args[1]
    hint = "a node can depend only on its own earlier elements, through `shift`"
    if len(cycle) == 2 and scope.has_column(cycle[0]) and cycle[0] not in scope.arrays:
        qualified_name = f"{next(iter(scope.tables))}.{cycle[0]}"
        hint = f"the node shadows the column: write `{qualified_name}`, or rename the node"
    return InputError(f"these nodes form a cycle: {' -> '.join(cycle)}", parents[cycle[1]][cycle[0]], hint)


def iter_parent_expressions(node: NodeSpec) -> Iterator[Syntax]:
    """Yield the expressions of `node` in which a name refers to a parent node."""
    expressions = (node.short, node.dist, node.value, node.lower, node.upper, node.first, node.selects)
    yield from (expression for expression in expressions if expression is not None)
    yield from (Name(token.location, token.text) for token in node.given)
    yield from (entry for row in node.table or () for entry in row.entries)


def iter_data_expressions(node: NodeSpec) -> Iterator[Syntax]:
    """Return the expressions of `node` in which a column shadows a node of the same name."""
    expressions = (node.observed, node.is_upper_limit, node.is_lower_limit, node.when)
    return (expression for expression in expressions if expression is not None)


def iter_model_expressions(spec: Spec) -> Iterator[Syntax]:
    """Yield the expressions of `spec` that can refer to nodes, except those of `iter_column_expressions`."""
    yield from filter(None, [spec.report.outliers, spec.report.plot.x if spec.report.plot else None])
    yield from (expectation.condition for expectation in spec.expect)
    yield from (factor.log for factor in spec.factors.values() if factor.log)
    yield from chain.from_iterable(map(iter_parent_expressions, spec.nodes.values()))


def iter_column_expressions(spec: Spec) -> Iterator[Syntax]:
    """Yield the expressions of `spec` in which a column shadows a node of the same name."""
    yield from chain.from_iterable(map(iter_data_expressions, spec.nodes.values()))
    yield from (source.where for source in spec.data.values() if source.where)


def iter_references(*expressions: Syntax | None) -> Iterator[Name]:
    """Yield the free names in `expressions` that refer to values, as opposed to plates."""
    stack = list(filter(None, reversed(expressions)))
    while stack:
        node = stack.pop()
        if isinstance(node, Name):
            yield node
        elif isinstance(node, Call) and node.function.name == "integrate":
            bound_args = dict(zip(("f", "u", "low", "high"), node.arguments, strict=False))
            bound_args |= {key.name: value for key, value in node.keywords}
            dummy_name = getattr(bound_args.pop("u", None), "name", None)
            for key, expression in bound_args.items():
                names = iter_references(expression)
                yield from (name for name in names if key != "f" or name.table or name.name != dummy_name)
        elif isinstance(node, Call):
            arguments = list(node.arguments)
            builtin = BUILTINS.get(node.function.name)
            if builtin and builtin.plate_arguments:
                del arguments[builtin.plate_arguments]
            elif node.function.name in OVER_ARGUMENT_INDEX:
                del arguments[OVER_ARGUMENT_INDEX[node.function.name] :]
            arguments += [value for key, value in node.keywords if key.name not in ("over", "plate")]
            stack += reversed(arguments)
        else:
            stack += reversed(get_children(node))
