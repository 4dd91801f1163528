"""Reads the tables and arrays of a spec, and builds its plates."""

import fnmatch
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from pgmcli.data import ArrayFile, DataTable, read_array, read_table
from pgmcli.dates import get_date_format
from pgmcli.errors import Diagnostics, InputError, Location, format_names
from pgmcli.expr.evaluate import evaluate_fixed
from pgmcli.expr.graph import make_data
from pgmcli.frontend import dependencies
from pgmcli.frontend.builtins.basic import BUILTINS, LOWERING_RULES
from pgmcli.frontend.dependencies import iter_data_expressions, iter_references
from pgmcli.frontend.lowering.expressions import DISTRIBUTION_NAMES, Lowering
from pgmcli.frontend.na_labels import apply_na_rules
from pgmcli.frontend.user_functions import PythonScope, import_functions
from pgmcli.labels import IntegerLabels, make_levels, normalise_label, sort_labels
from pgmcli.model.label_order import require_order
from pgmcli.model.missing import trace_missing_dependency
from pgmcli.model.plates import OrderOrigin, Plate, get_plate_axes, make_plate
from pgmcli.model.scope import CONSTANTS, Scope
from pgmcli.model.values import Column, DataArray
from pgmcli.spec.expression.ast import Name, NumberLiteral, StringLiteral, Unary, walk_ast
from pgmcli.spec.records import DataSpec, Identifier, PlateSpec, Spec

Preloaded = Mapping[str, Plate | ArrayFile]


def load_sources(
    spec: Spec,
    diagnostics: Diagnostics,
    preloaded_sources: Preloaded | None = None,
    *,
    legacy_labels: bool = False,
) -> Scope:
    """Build the scope of `spec`. The tables and arrays in `preloaded_sources` are not read again."""
    functions = import_functions(spec.functions, (*BUILTINS, *DISTRIBUTION_NAMES), diagnostics)
    scope = PythonScope(functions=functions) if functions else Scope()
    scope.builtins, scope.legacy_labels = LOWERING_RULES, legacy_labels
    preloaded_sources = preloaded_sources or {}
    tables = {name: source for name, source in spec.data.items() if not source.plate}
    for name, source in tables.items():
        scope.tables[name] = scope.plates[name] = None
        with diagnostics.catch_errors():
            if isinstance(table_plate := preloaded_sources.get(name), Plate):
                scope.tables[name] = scope.plates[name] = table_plate
            elif not source.is_invalid:
                table = read_source(source, spec)
                scope.tables[name] = scope.plates[name] = make_table_plate(table, source, spec)
    array_files = _read_arrays(spec, scope, diagnostics, preloaded_sources)
    for plate in spec.plates.values():
        if plate.name in tables:
            message = f"plate `{plate.name}` is already defined by the table of the same name"
            diagnostics.add_error(message, plate.location)
    plate_specs = [plate for plate in spec.plates.values() if plate.name not in tables]
    scope.plates |= dict.fromkeys(plate.name for plate in plate_specs)
    for plate in plate_specs:
        with diagnostics.catch_errors():
            scope.plates[plate.name] = _build_plate(plate, spec, scope)
    for name, array in array_files.items():
        with diagnostics.catch_errors():
            scope.arrays[name] = _bind_array_to_plates(array, spec.data[name], scope)
            for token in spec.data[name].plate:
                axis_plate = scope.get_plate(token.text, token.location)
                if axis_plate.order_origin and axis_plate.order_origin.is_sorted:
                    require_order(axis_plate, f"the array `{name}`", token.location)
            scope.explicitly_plated.update({name} - spec.nodes.keys())
    return scope


def read_source(source: DataSpec, spec: Spec, *extra_columns: str) -> DataTable:
    """Read all rows of the table `source`, without applying its `where` filter."""
    patterns = [plate.columns.text for plate in spec.plates.values() if plate.columns]
    return read_table(source, {*_iter_candidate_columns(spec), *extra_columns}, patterns)


def make_table_plate(table: DataTable, source: DataSpec, spec: Spec) -> Plate:
    filtered_table = _filter_rows(apply_na_rules(table, spec), source, spec)
    plate = make_plate(source.name, filtered_table.get_row_labels(), from_data=True, table=filtered_table)
    return replace(plate, order_origin=OrderOrigin(source.name, is_sorted=False))


def _read_arrays(
    spec: Spec, scope: Scope, diagnostics: Diagnostics, preloaded: Preloaded
) -> dict[str, ArrayFile]:
    """Read the arrays of `spec`, and add to `scope` the plates that only an array declares."""
    array_files = {}
    for source in (source for source in spec.data.values() if source.plate):
        scope.arrays[source.name] = None
        with diagnostics.catch_errors():
            if isinstance(array := preloaded.get(source.name), ArrayFile):
                array_files[source.name] = array
            elif not source.is_invalid:
                array_files[source.name] = read_array(source)
        for axis_index, name in enumerate(token.text for token in source.plate):
            if name in spec.plates or name in scope.tables:
                continue
            if scope.plates.setdefault(name) is None and source.name in array_files:
                labels = IntegerLabels(range(1, array_files[source.name].values.shape[axis_index] + 1))
                scope.plates[name] = make_plate(name, labels, from_data=True)
    return array_files


def _bind_array_to_plates(array: ArrayFile, source: DataSpec, scope: Scope) -> DataArray:
    plates = scope.resolve_plate_tokens(source.plate)
    for axis, (token, plate) in enumerate(zip(source.plate, plates, strict=True)):
        array = _filter_axis(array, axis, plate, scope, token.location)
    return DataArray(source.name, plates, array, make_data(array.values, get_plate_axes(plates)))


def _iter_candidate_columns(spec: Spec) -> Iterator[str]:
    for name in iter_references(*dependencies.iter_model_expressions(spec)):
        if name.table or name.name not in spec.nodes:
            yield name.name
    for syntax in dependencies.iter_column_expressions(spec):
        yield from (node.name for node in walk_ast(syntax) if isinstance(node, Name))
    for plate in spec.plates.values():
        yield from (token.text.rpartition(".")[2] for token in plate.levels or ())
        yield from (token.text for token in plate.labels or ())
    if spec.report.plot and spec.report.plot.by:
        yield spec.report.plot.by.text


def _filter_rows(table: DataTable, source: DataSpec, spec: Spec) -> DataTable:
    if source.where is None:
        return table
    row_mask = compute_where_mask(table, source, spec)
    if not row_mask.any():
        raise InputError(f"no row of {table.file} satisfies the `where` condition", source.where.location)
    return table.select_rows(row_mask)


def compute_where_mask(table: DataTable, source: DataSpec, spec: Spec) -> NDArray[np.bool_]:
    if source.where is None:
        return np.ones(table.row_count, dtype=bool)
    table = apply_na_rules(table, spec)
    row_numbers = range(1, table.row_count + 1)
    plate = make_plate(source.name, IntegerLabels(row_numbers), from_data=True, table=table)
    scope = Scope({source.name: plate}, {source.name: plate}, is_lenient=True, builtins=LOWERING_RULES)
    for name in iter_references(source.where):
        node = spec.nodes.get(name.name)
        formula = node and (node.value or node.short)
        if isinstance(formula, NumberLiteral | StringLiteral | Unary) and not any(iter_references(formula)):
            scope.nodes[name.name] = Lowering(scope).lower_value(formula)
    condition = Lowering(scope, prefer_columns=True).lower_numeric(source.where).expr
    for column in scope.iter_used_columns():
        if column.numeric is not None:
            non_numeric_mask = np.isnan(evaluate_fixed(column.numeric)) & ~table.get_missing_mask(column.name)
            invalid_index = trace_missing_dependency(condition, column.numeric, non_numeric_mask)
            invalid_rows = evaluate_fixed(invalid_index, (plate.axis,)).astype(int)
            if invalid_rows.any():
                table.select_rows(np.isin(row_numbers, invalid_rows)).get_numbers(column.name)  # raises
    return np.nan_to_num(evaluate_fixed(condition, (plate.axis,))) != 0


def resolve_column_token(token: Identifier, scope: Scope) -> Column:
    """Return the column that `token` names, as `x` or `table.x`."""
    table_name, _, name = token.text.partition(".")
    if name and table_name in scope.tables:
        return scope.resolve_column(name, token.location, table_name)
    return scope.resolve_column(token.text, token.location)


def _build_plate(plate_spec: PlateSpec, spec: Spec, scope: Scope) -> Plate:
    base_spec, visited = plate_spec, {plate_spec.name}
    while base_spec.like and base_spec.like.text in spec.plates:
        base_spec = spec.plates[base_spec.like.text]
        if base_spec.name in visited:
            message = f"the `like` references of plate `{plate_spec.name}` form a cycle"
            raise InputError(message, plate_spec.location)
        visited.add(base_spec.name)
    if base_spec.is_invalid:
        raise InputError()
    if base_spec.like:
        base_plate = scope.get_plate(base_spec.like.text, base_spec.like.location)
        plate = make_plate(plate_spec.name, base_plate.labels, from_data=True)
        return replace(plate, order_origin=base_plate.order_origin)
    if base_spec.size is not None:
        return make_plate(plate_spec.name, IntegerLabels(range(1, base_spec.size + 1)), from_data=False)
    if base_spec.labels is not None:
        return make_plate(plate_spec.name, [token.text for token in base_spec.labels], from_data=False)
    if base_spec.columns:
        return make_plate(plate_spec.name, _match_columns(base_spec.columns, scope), from_data=False)
    columns = [resolve_column_token(token, scope) for token in base_spec.levels or ()]
    labels, *other_levels = levels = [column.table.get_levels(column.name)[1] for column in columns]
    if other_levels:
        union = {label for column_levels in levels for label in column_levels}
        date_format = next(filter(None, map(get_date_format, levels)), None)
        labels = sort_labels(union) if scope.legacy_labels else make_levels(union, date_format)[0]
    if not labels:
        raise InputError(f"plate `{plate_spec.name}` has no labels: its column is empty", plate_spec.location)
    if "NA" in labels:
        note = f"`NA` is a label of `{plate_spec.name}`; if it means missing, list it under `missing`"
        scope.notes.append(note)
    order = max((column.table.get_categories(column.name) for column in columns), key=len)
    origin = None if scope.legacy_labels else OrderOrigin(base_spec.name, is_sorted=True, categories=order)
    return replace(make_plate(plate_spec.name, labels, from_data=True), order_origin=origin)


def _match_columns(pattern: Identifier, scope: Scope) -> list[str]:
    if None in scope.tables.values():
        raise InputError()
    tables, glob = scope.valid_tables.values(), normalise_label(pattern.text)
    headers = {header: normalise_label(header) for table in tables for header in table.headers}
    for fold in (str, str.casefold):  # ignore case only if nothing matches exactly
        if matches := [h for h, name in headers.items() if fnmatch.fnmatchcase(fold(name), fold(glob))]:
            return matches
    hint = f"the columns are {format_names(headers)}"
    raise InputError(f"no column matches `{pattern.text}`", pattern.location, hint)


def read_new_rows(source: DataSpec, spec: Spec, notes: list[str], *, legacy_labels: bool) -> DataTable:
    """Read a table for prediction, which may omit columns used only by `observed` and `where`."""
    expressions = [expression for node in spec.nodes.values() for expression in iter_data_expressions(node)]
    optional_names = {name.name for name in iter_references(*expressions, source.where)}
    required_columns = {name: header for name, header in source.columns.items() if name not in optional_names}

    def read_columns(columns: Mapping[str, Identifier]) -> DataTable:
        table = read_source(replace(source, columns=columns), spec)
        table.legacy_labels = legacy_labels
        return apply_na_rules(table, spec)

    try:
        table = read_columns(source.columns)
    except InputError:
        table = read_columns(required_columns)
        present = {name: header for name, header in source.columns.items() if table.has_column(header.text)}
        table = read_columns(required_columns | present) if present else table
    filter_names = [reference.name for reference in iter_references(source.where)]
    constant_names = {*CONSTANTS, *(name for name, node in spec.nodes.items() if not node.observed)}
    if missing := [name for name in filter_names if not (table.has_column(name) or name in constant_names)]:
        notes.append(f"`where` is not applied, since {table.file} has no column {format_names(missing)}")
        return table
    filtered_table = _filter_rows(table, source, spec)
    if dropped_count := table.row_count - filtered_table.row_count:
        notes.append(f"`where` drops {dropped_count:,} of the {table.row_count:,} rows of {table.file}")
    return filtered_table


def _filter_axis(array: ArrayFile, axis: int, plate: Plate, scope: Scope, location: Location) -> ArrayFile:
    """Reduce `axis` to the rows of `plate`, if it has the size of the unfiltered table."""
    length = array.values.shape[axis]
    if length == plate.size:
        return array
    message = f"{array.file} has {length:,} elements along `{plate.name}`, but the plate has {plate.size:,}"
    # Column plates and `like` plates share the labels of the table's plate.
    if table := next((p.table for p in scope.tables.values() if p and p.labels is plate.labels), None):
        indices, unfiltered_size = table.get_selection()
        if length == unfiltered_size:
            return _take_indices(array, indices, axis)
        if unfiltered_size != plate.size:
            message += f" of the {unfiltered_size:,} rows of {table.file}"
    raise InputError(message, location)


def _take_indices(array: ArrayFile, indices: NDArray[np.intp], axis: int) -> ArrayFile:
    lines = array.line_numbers
    if lines is not None and lines.shape[axis] > 1:
        lines = lines.take(indices, axis)
    mask = array.mask and _take_indices(array.mask, indices, axis)
    return replace(array, values=array.values.take(indices, axis), line_numbers=lines, mask=mask)
