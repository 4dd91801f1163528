"""Reads the probability tables of nodes and the weight tables of factors."""

import re
from collections.abc import Callable

from pgmcli.errors import Diagnostics, InputError, format_names
from pgmcli.spec.expression.ast import ListLiteral, Syntax
from pgmcli.spec.parsers import make_value_error, split_identifiers
from pgmcli.spec.reader import SpecReader
from pgmcli.spec.records import Identifier, TableRow
from pgmcli.spec.yaml.tree import Tree, YamlMap, is_blank

COMMA = re.compile(",")
Identifiers = tuple[Identifier, ...]
Entries = tuple[Syntax, ...]
Rows = tuple[TableRow, ...]


def read_node_table(
    tree: Tree, subject: str, parents: Identifiers, states: Identifiers, reader: SpecReader
) -> Rows:
    def read_row(row: Tree) -> Entries:
        syntax = None if isinstance(row, YamlMap) else reader.read_expression(row, "a row")
        if not isinstance(syntax, ListLiteral):
            hint = "rows keyed by parent states require `given`" if syntax is None and not parents else ""
            raise make_value_error(row, "a row", "a list with one probability for each state", hint)
        if len(syntax.items) != len(states):
            counts = f"expected {len(states)}, got {len(syntax.items)}"
            hint = f"the states are {format_names(state.text for state in states)}"
            raise InputError(f"the row requires one probability for each state: {counts}", row.location, hint)
        return syntax.items

    if parents:
        return _read_rows(tree, subject, parents, read_row)
    return (TableRow(tree.location, (), read_row(tree)),)


def read_factor_table(tree: Tree, subject: str, scope: Identifiers, reader: SpecReader) -> Rows:
    def read_row(row: Tree) -> Entries:
        syntax = reader.read_expression(row, "a row")
        if isinstance(syntax, ListLiteral):
            raise make_value_error(row, "a row of a factor", "one number or expression")
        return (syntax,)

    return _read_rows(tree, subject, scope, read_row)


def _read_rows(tree: Tree, subject: str, nodes: Identifiers, read_row: Callable[[Tree], Entries]) -> Rows:
    names = format_names(node.text for node in nodes)
    if not isinstance(tree, YamlMap):
        raise make_value_error(tree, subject, f"a mapping from the states of {names} to rows")
    diagnostics = Diagnostics()
    rows: dict[tuple[str, ...], TableRow] = {}
    for key, row in tree.pairs.values():
        if tree.is_inline and is_blank(row):
            hint = 'inside braces, quote the states of a row, as in `"a0, b0": 30`'
            raise InputError(f"the row `{key.text}` is empty", key.location, hint)
        with diagnostics.catch_errors():
            is_compound = len(nodes) > 1
            states = split_identifiers(key, COMMA) if is_compound else (Identifier(key.text, key.location),)
            labels = tuple(state.text for state in states)
            if len(labels) != len(nodes) or not all(labels):
                message = f"the row `{key.text}` must name one state for each of {names}"
                raise InputError(message, key.location, "separate the states with commas")
            if labels in rows:
                hint = f"it is first defined on line {rows[labels].location.line}"
                raise InputError(f"the row `{key.text}` is repeated", key.location, hint)
            rows[labels] = TableRow(key.location, states, read_row(row))
    if len(rows) < len(tree.pairs):
        raise InputError.from_diagnostics(*diagnostics.entries)
    return tuple(rows.values())
