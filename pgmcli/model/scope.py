"""Defines the symbol table, which resolves the names of plates, columns, arrays and nodes."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pgmcli.data import DataTable
from pgmcli.errors import InputError, Location, format_names, suggest_name
from pgmcli.expr.graph import Expr, to_expr, toposort
from pgmcli.model.missing import iter_missing_masks
from pgmcli.model.plates import Plate, Plates, assign_column_plates
from pgmcli.model.quadrature_error import QuadratureState
from pgmcli.model.values import Column, DataArray, Numeric, Source, Value
from pgmcli.spec.expression.ast import Name, Syntax
from pgmcli.spec.records import Identifier

CONSTANTS = {"pi": math.pi, "inf": math.inf, "true": 1.0, "false": 0.0}
Tables = Mapping[str, Plate | None]


@dataclass
class Scope:
    """Maps names to definitions. None marks a reported error, so uses of that name fail silently."""

    plates: dict[str, Plate | None] = field(default_factory=dict)
    tables: dict[str, Plate | None] = field(default_factory=dict)
    arrays: dict[str, DataArray | None] = field(default_factory=dict)
    nodes: dict[str, Value | None] = field(default_factory=dict)
    explicitly_plated: set[str] = field(default_factory=set)  # nodes and arrays with a `plate` list
    state_ranges: dict[Expr, tuple[int, int]] = field(default_factory=dict)  # inclusive bounds
    notes: list[str] = field(default_factory=list)  # non-fatal warnings
    quadrature: QuadratureState = field(default_factory=QuadratureState)
    is_lenient: bool = False
    legacy_labels: bool = False  # see `Table`
    compared_literals: dict[Column, set[str]] = field(default_factory=dict)  # operands of `==` and `!=`
    builtins: Mapping[str, Callable[..., Any]] = field(default_factory=dict)  # lowering rules by name
    _columns: dict[tuple[str, str], Column] = field(default_factory=dict)

    @property
    def valid_tables(self) -> dict[str, DataTable]:
        return {name: plate.table for name, plate in self.tables.items() if plate and plate.table}

    def copy(self) -> Scope:
        """Return a copy that shares the data, but in which nodes can be redefined independently."""
        scope = replace(self, notes=[], quadrature=QuadratureState(self.quadrature.order))
        return replace(scope, nodes=dict(self.nodes), state_ranges=dict(self.state_ranges))

    def get_plate(self, name: str, location: Location) -> Plate:
        if name not in self.plates:
            hint = suggest_name(name, self.plates) or "declare it under `plates`, or name a table"
            raise InputError(f"`{name}` is not a plate", location, hint)
        return _require_valid(self.plates[name])

    def resolve_plate_tokens(self, tokens: Sequence[Identifier]) -> Plates:
        plates = [self.get_plate(token.text, token.location) for token in tokens]
        return assign_column_plates(plates, [token.location for token in tokens])

    def resolve_plates(self, names: Sequence[Syntax]) -> Plates:
        return assign_column_plates(list(map(self.resolve_plate, names)), [name.location for name in names])

    def resolve_plate(self, syntax: Syntax) -> Plate:
        if not isinstance(syntax, Name) or syntax.table:
            raise InputError("expected a plate name, not an expression", syntax.location)
        return self.get_plate(syntax.name, syntax.location)

    def resolve_name(self, name: Name, prefer_columns: bool = False) -> Value:
        if name.table is None:
            if name.name in self.nodes and not (prefer_columns and self.has_column(name.name)):
                return _require_valid(self.nodes[name.name])
            if name.name in self.arrays:
                return self._resolve_array(name)
            if name.name in CONSTANTS and not _find_tables(name.name, self.tables, exact_match=True):
                return Numeric(to_expr(CONSTANTS[name.name]))
        return self.resolve_column(name.name, name.location, name.table)

    def resolve_column(self, name: str, location: Location, table_name: str | None = None) -> Column:
        if table_name is not None and table_name not in self.tables:
            hint = suggest_name(table_name, self.tables)
            raise InputError(f"`{table_name}` is not a table", location, hint)
        tables = self.tables if table_name is None else {table_name: self.tables[table_name]}
        plates = _find_tables(name, tables, exact_match=True) or _find_tables(name, tables)
        if len(plates) > 1:
            hint = "write " + " or ".join(f"`{plate.name}.{name}`" for plate in plates)
            raise InputError(f"`{name}` is a column of more than one table", location, hint)
        if not plates:
            include_nodes = table_name is None and name not in self.nodes
            raise self._make_name_error(name, location, tables, include_nodes)
        return self._columns.setdefault((plates[0].name, name), Column(plates[0], name, self.is_lenient))

    def enumerate_assignments(self, variables: Iterable[Expr], max_count: int) -> list[dict[Expr, Expr]]:
        """Return each joint state of the discrete `variables`, or `[{}]` if there are over `max_count`."""
        ranges = self.state_ranges
        domains = {v: range(ranges[v][0], ranges[v][1] + 1) for v in variables if v in ranges}
        if math.prod(map(len, domains.values())) > max_count:
            return [{}]
        joint_states = itertools.product(*domains.values())
        return [dict(zip(domains, map(to_expr, state), strict=True)) for state in joint_states]

    def has_column(self, name: str) -> bool:
        """Return whether `name` is a column or an array; a node can shadow either."""
        return name in self.arrays or bool(_find_tables(name, self.tables))

    def has_missing_values(self) -> bool:
        return any(any(iter_missing_masks(source)) for source in self.list_sources())

    def iter_used_columns(self) -> Iterator[Column]:
        return iter(self._columns.values())

    def find_columns(self, *exprs: Expr) -> list[Column]:
        nodes = set(toposort(exprs))
        return [c for c in self.iter_used_columns() if c.numeric in nodes or c.codes in nodes]

    def list_sources(self) -> list[Source]:
        return [*self.iter_used_columns(), *filter(None, self.arrays.values())]

    def find_arrays(self, *exprs: Expr) -> list[DataArray]:
        nodes = set(toposort(exprs if self.arrays else ()))
        return [array for array in self.arrays.values() if array and array.numeric in nodes]

    def find_sources(self, *exprs: Expr) -> list[Source]:
        return [*self.find_columns(*exprs), *self.find_arrays(*exprs)]

    def _resolve_array(self, name: Name) -> Numeric:
        if table_plates := _find_tables(name.name, self.tables, exact_match=True):
            hint = f"rename the array; the column is `{table_plates[0].name}.{name.name}`"
            raise InputError(f"`{name.name}` is both an array and a column", name.location, hint)
        array = _require_valid(self.arrays[name.name])
        return Numeric(array.numeric, array.plates)

    def _make_name_error(
        self, name: str, location: Location, plates: Tables, include_nodes: bool
    ) -> InputError:
        if None in plates.values():
            return InputError()
        tables = [plate.table for plate in plates.values() if plate and plate.table]
        headers = [header for table in tables for header in table.headers]
        kinds = ["a node"] * include_nodes
        kinds += [f"a column of {' or '.join(table.file for table in tables)}"] * bool(tables)
        kinds += ["an array"] * (include_nodes and bool(self.arrays))
        hint = suggest_name(name, [*headers, *((*self.nodes, *self.arrays) if include_nodes else ())])
        if name in self.plates:
            hint = f"`{name}` is a plate: for its elements write `index({name})` or `labels({name})`"
        elif headers and not hint:
            hint = f"the columns are {format_names(headers)}"
        expected = " or ".join(kinds) or "a column, since the spec has no table"
        return InputError(f"`{name}` is not {expected}", location, hint)


def _find_tables(column_name: str, tables: Tables, exact_match: bool = False) -> list[Plate]:
    if exact_match:
        return [p for p in tables.values() if p and p.table and p.table.has_exact_column(column_name)]
    return [p for p in tables.values() if p and p.table and p.table.has_column(column_name)]


def _require_valid[T](definition: T | None) -> T:
    if definition is None:
        raise InputError()
    return definition
