"""Reads the `--with` table, which assigns per-fit values to fixed nodes."""

import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from pgmcli.data import read_table
from pgmcli.errors import Diagnostics, InputError, Location, format_names, suggest_name
from pgmcli.frontend.declarations.nodes import get_formula
from pgmcli.frontend.dependencies import iter_references
from pgmcli.labels import format_label, normalise_label, parse_number
from pgmcli.spec.records import DataSpec, Identifier, Spec


class OverrideTable:
    def __init__(self, path: Path, spec: Spec) -> None:
        location = Location("--with")
        source = DataSpec("with", location, Identifier(str(path), location), path)
        self._table = table = read_table(source, spec.nodes)
        header_location = table.raw_table.header_location
        name_column, *self.node_names = table.raw_table.headers
        if not name_column or not self.node_names:
            message = "the `--with` table requires a header, a fit name column, and one column per node"
            raise InputError(message, header_location)
        diagnostics, fixed = Diagnostics(), _find_fixed_nodes(spec)
        for name, count in Counter(self.node_names).items():
            if name not in fixed:
                hint = suggest_name(name, fixed) or f"the spec fixes {format_names(fixed) or 'none'}"
                diagnostics.add_error(f"the column `{name}` names no fixed node", header_location, hint)
            elif count > 1:
                diagnostics.add_error(f"the column `{name}` is repeated", header_location)
        self._row_by_name: dict[str, int] = {}
        for row in range(table.row_count):
            name = normalise_label(table.raw_table.columns[0].get_text(row))
            if self._row_by_name.setdefault(name, row) != row:
                diagnostics.add_error(f"the fit `{name}` has more than one row", table.locate_cell(row))
        diagnostics.raise_errors()

    def get_overrides(self, names: Sequence[str]) -> dict[str, str]:
        """Return the `--set` expressions from the row of the first of `names` that has a row."""
        for name in map(normalise_label, names):
            if name in self._row_by_name:
                row = self._row_by_name[name]
                return {node: self._read_expression(node, row) for node in self.node_names}
        raise InputError(f"the `--with` table has no row for `{names[0]}`", Location(self._table.file))

    def _read_expression(self, node: str, row: int) -> str:
        table = self._table
        text, number = table.get_cell(node, row), float(table.get_numbers(node, strict=False)[row])
        if table.get_missing_mask(node)[row]:
            raise InputError(f"the value of `{node}` is missing", table.locate_cell(row, node))
        return text if math.isnan(number) or parse_number(text) == number else format_label(number)


def _find_fixed_nodes(spec: Spec) -> list[str]:
    """Return the names of the nodes in `spec` whose value depends on no random node."""
    parents: dict[str, set[str]] = {}
    for name, node in spec.nodes.items():
        if formula := get_formula(node):
            references = {reference.name for reference in iter_references(formula) if not reference.table}
            parents[name] = references & spec.nodes.keys()
    fixed: list[str] = []
    while names := [name for name in parents if name not in fixed and parents[name] <= {name, *fixed}]:
        fixed += names
    return fixed
