"""Reads every section of a spec other than `nodes`."""

import re
from dataclasses import replace
from functools import partial
from itertools import pairwise

from pgmcli import limits
from pgmcli.dates import is_date_format
from pgmcli.errors import InputError
from pgmcli.spec import keys, parsers, records
from pgmcli.spec.expression.lexer import abbreviate_text
from pgmcli.spec.parsers import expect_mapping, expect_scalar, make_value_error, parse_identifier, to_list
from pgmcli.spec.reader import Fields, SpecReader
from pgmcli.spec.records import DataSpec, EdgeSpec, FunctionSpec, Identifier, PlateSpec, SamplerSpec
from pgmcli.spec.tables import read_factor_table
from pgmcli.spec.yaml.tree import Tree, YamlList, YamlMap, YamlScalar

TABLE_KEYS = ("values", "key", "columns", "where", "date_format")
ARROW = re.compile("->|--")
EDGE_FORMS = "`a -> b`, `a -> b -> c` or `a -- b`"


def read_data(name: YamlScalar, tree: Tree, reader: SpecReader) -> DataSpec:
    subject = f"the data `{name.text}`"
    if not isinstance(tree, YamlMap):
        with reader.diagnostics.catch_errors():
            return DataSpec(name.text, name.location, *reader.resolve_file(tree, subject))
        return DataSpec(name.text, name.location, is_invalid=True)
    fields = Fields(tree, subject, keys.DATA_KEYS, reader.diagnostics)
    has_source = bool(fields.get_exclusive_key(("file", "values")))
    fields.require_key(has_source, f"{subject} requires `file` or `values`", name.location)
    plate = fields.get_value("plate", parsers.parse_names)
    if plate == ():
        fields.reject_key("plate", f"`plate` must list at least one plate for {subject}")
    for key in TABLE_KEYS:
        if key in fields and "plate" in fields:
            message = f"`{key}` applies only to a table, but `plate` makes `{name.text}` an array"
            fields.reject_key(key, message)
    if "mask" in fields and "plate" not in fields:
        message = f"`mask` applies only to an array, but `{name.text}` has no `plate`"
        fields.reject_key("mask", message, "for a table, use `where`")
    file, path = fields.get_value("file", reader.resolve_file) or (None, None)
    mask, mask_path = fields.get_value("mask", reader.resolve_file) or (None, None)
    return DataSpec(
        name.text,
        name.location,
        file=file,
        path=path,
        values=fields.get_value("values", _read_inline_columns),
        key=fields.get_value("key", parse_identifier),
        columns=fields.get_value("columns", _read_column_names) or {},
        where=fields.get_value("where", reader.read_expression),
        missing=fields.get_value("missing", _read_missing_markers) or (),
        date_format=fields.get_value("date_format", _read_date_format),
        plate=plate or (),
        mask=mask,
        mask_path=mask_path,
        is_invalid=fields.is_invalid,
    )


def _read_missing_markers(tree: Tree, subject: str) -> tuple[str, ...]:
    return tuple(parsers.parse_text(item, f"each of {subject}") for item in to_list(tree))


def _read_date_format(tree: Tree, subject: str) -> str:
    date_format = parsers.parse_text(tree, subject)
    if not is_date_format(date_format):
        raise make_value_error(tree, subject, 'a `strptime` format, such as `"%d/%m/%Y"`')
    return date_format


def _read_column_names(tree: Tree, subject: str) -> dict[str, Identifier]:
    pairs = expect_mapping(tree, subject, "a mapping of `name: header` lines")
    for key, _ in pairs.values():
        parsers.check_name(key.text, key.location)
    return {name: parse_identifier(header, f"the header for `{name}`") for name, (_, header) in pairs.items()}


def _read_inline_columns(tree: Tree, subject: str) -> dict[str, tuple[Identifier, ...]]:
    columns: dict[str, tuple[Identifier, ...]] = {}
    for name, (key, cells) in expect_mapping(tree, subject, "a mapping of `column: [...]` lines").items():
        if not isinstance(cells, YamlList):
            raise make_value_error(cells, f"the column `{name}`", "a list, such as `[28, 8, -3]`")
        cell_subject = f"each cell of `{name}`"
        column = (Identifier(parsers.parse_text(cell, cell_subject), cell.location) for cell in cells.items)
        columns[name] = tuple(column)
        first_name = next(iter(columns))
        if len(columns[name]) != len(columns[first_name]):
            sizes = f"`{name}` has {len(columns[name]):,} and `{first_name}` has {len(columns[first_name]):,}"
            raise InputError(f"the columns have different lengths: {sizes}", key.location)
    if not any(columns.values()):
        raise InputError(f"{subject} contains no rows", tree.location)
    return columns


def read_plate(name: YamlScalar, tree: Tree, reader: SpecReader) -> PlateSpec:
    subject = f"the plate `{name.text}`"
    plate = PlateSpec(name.text, name.location)
    if isinstance(tree, YamlMap):
        fields = Fields(tree, subject, keys.PLATE_KEYS, reader.diagnostics)
        forms = "a size, a list of labels, `levels`, `columns` or `like`"
        has_form = bool(fields.get_exclusive_key(keys.PLATE_KEYS))
        fields.require_key(has_form, f"{subject} requires {forms}", name.location)
        levels = fields.get_value("levels", parsers.parse_identifiers)
        if levels == ():
            fields.reject_key("levels", f"`levels` requires at least one column for {subject}")
        columns = fields.get_value("columns", parse_identifier)
        source_plate = fields.get_value("like", parse_identifier)
        return replace(plate, levels=levels, columns=columns, like=source_plate, is_invalid=fields.is_invalid)
    with reader.diagnostics.catch_errors():
        if isinstance(tree, YamlList):
            return replace(plate, labels=parsers.parse_labels(tree, subject))
        size = parsers.parse_integer(tree, f"the size of {subject}", 1)
        if size > limits.MAX_ELEMENTS:
            message = f"{subject} exceeds the limit of {limits.MAX_ELEMENTS:,} elements"
            raise InputError(message, tree.location)
        return replace(plate, size=size)
    return replace(plate, is_invalid=True)


def read_functions(tree: Tree | None, reader: SpecReader, allow_python: bool) -> dict[str, FunctionSpec]:
    """Read the `functions` section; return none without `allow_python`, so that none is imported."""
    entries = reader.read_entries(tree, "`functions`")
    functions = {}
    if entries and not allow_python:
        message = "`functions` runs Python code, which requires {option}"
        hint = "if you trust the spec and its Python files, add {option}"
        reader.diagnostics.add_error(message, entries[0][0].location, hint, "allow_python=True")
    for name, value in entries:
        with reader.diagnostics.catch_errors():
            subject, expected = f"the function `{name.text}`", "`file.py:function`"
            scalar = expect_scalar(value, subject, expected)
            file, _, attribute = scalar.text.rpartition(":")
            if not file.strip() or not attribute.isidentifier():
                raise make_value_error(scalar, subject, expected)
            _, path = reader.resolve_file(replace(scalar, text=file), subject)
            if allow_python:
                functions[name.text] = FunctionSpec(name.text, name.location, path, attribute)
    reader.rejected_functions = {name.text for name, _ in entries} - functions.keys()
    return functions


def read_edge_chain(tree: Tree) -> list[EdgeSpec]:
    scalar = expect_scalar(tree, "an edge", EDGE_FORMS)
    endpoints, arrows = parsers.split_identifiers(scalar, ARROW), ARROW.findall(scalar.text)
    for index, endpoint in enumerate(endpoints):
        if not arrows or not endpoint.text.isidentifier():
            message = f"an edge must have the form {EDGE_FORMS}, not `{abbreviate_text(scalar.text)}`"
            raise InputError(message, endpoint.location, "write one node on each side of an arrow")
        if index and endpoints[index - 1].text == endpoint.text:
            raise InputError(f"the edge connects `{endpoint.text}` to itself", endpoint.location)
    return [EdgeSpec(*pair, arrow == "->") for pair, arrow in zip(pairwise(endpoints), arrows, strict=True)]


def read_factor(name: YamlScalar, tree: Tree, reader: SpecReader) -> records.FactorSpec | None:
    """Return the factor defined by `tree`, or None if it is invalid."""
    subject = f"the factor `{name.text}`"
    fields = Fields(tree, subject, keys.FACTOR_KEYS, reader.diagnostics)
    kind = fields.get_exclusive_key(("table", "log"))
    scope = fields.get_value("over", parsers.parse_distinct_names) or ()
    fields.require_key(kind is not None, f"{subject} requires `log`, or `over` and `table`", name.location)
    if kind == "table":
        fields.require_key(bool(scope), f"{subject} requires `over` with `table`", name.location)
    if kind == "log" and "over" in fields:
        hint = "remove `over`: the scope is the nodes in `log`, and `plate` sums over elements"
        fields.reject_key("over", "`over` cannot be combined with `log`", hint)
    read_table = partial(read_factor_table, scope=scope, reader=reader)
    table = fields.get_value("table", read_table) if scope else None
    plate: tuple[Identifier, ...] = fields.get_or_default("plate", parsers.parse_names, ())
    log_weight = fields.get_value("log", reader.read_expression)
    normalise = fields.get_or_default("normalise", parsers.parse_boolean, True)
    factor = records.FactorSpec(name.text, name.location, scope, table, plate, log_weight, normalise)
    return None if fields.is_invalid else factor


def read_sampler(tree: Tree | None, reader: SpecReader) -> SamplerSpec:
    fields = Fields(tree, "`sampler`", keys.SAMPLER_KEYS, reader.diagnostics)
    parse_method = partial(parsers.parse_choice, choices=keys.METHODS)
    return SamplerSpec(
        method=fields.get_or_default("method", parse_method, SamplerSpec.method),
        seed=fields.get_or_default("seed", partial(parsers.parse_integer, minimum=0), SamplerSpec.seed),
        ess=fields.get_or_default("ess", parsers.parse_positive, SamplerSpec.ess),
        max_time=fields.get_or_default("max_time", parsers.parse_timeout, SamplerSpec.max_time),
        ess_overridden="ess" in fields and bool(fields.trees["ess"].source.option),
    )


def read_report(tree: Tree | None, reader: SpecReader) -> records.ReportSpec:
    fields = Fields(tree, "`report`", keys.REPORT_KEYS, reader.diagnostics)
    return records.ReportSpec(
        parameters=fields.get_value("parameters", parsers.parse_distinct_identifiers),
        save=fields.get_or_default("save", parsers.parse_distinct_identifiers, ()),
        outliers=fields.get_value("outliers", reader.read_expression),
        threshold=fields.get_or_default("threshold", parsers.parse_real, records.ReportSpec.threshold),
        plot=_read_plot(fields.trees["plot"], reader) if "plot" in fields else None,
    )


def _read_plot(tree: Tree, reader: SpecReader) -> records.PlotSpec:
    def read_axes(tree: Tree, subject: str) -> tuple[str, ...]:
        item_subject = f"each of {subject}"
        return tuple(parsers.parse_choice(axis, item_subject, keys.PLOT_AXES) for axis in to_list(tree))

    fields = Fields(tree, "`plot`", keys.PLOT_KEYS, reader.diagnostics)
    x = fields.get_value("x", reader.read_expression)
    y = fields.get_value("y", parse_identifier)
    by = fields.get_value("by", parse_identifier)
    return records.PlotSpec(tree.location, x, y, by, log=fields.get_or_default("log", read_axes, ()))


def read_expectation(tree: Tree, reader: SpecReader) -> records.ExpectSpec | None:
    """Return the expectation defined by `tree`, or None if it is invalid."""
    fields = Fields(tree, "an expectation", keys.EXPECT_KEYS, reader.diagnostics)
    for key in keys.EXPECT_KEYS:
        fields.require_key(key in fields, f"the expectation requires `{key}`", tree.location)
    scalar = fields.get_value("that", partial(expect_scalar, expected="a condition"))
    condition = fields.get_value("that", reader.read_expression) if scalar else None
    expected = "a number above 0 and at most 1"
    parse_probability = partial(parsers.parse_real, expected=expected, is_valid=lambda p: 0 < p <= 1)
    probability = fields.get_value("probability", parse_probability)
    if scalar is None or condition is None or probability is None:
        return None
    return records.ExpectSpec(condition, scalar.text.strip().replace("\n", " "), probability)
