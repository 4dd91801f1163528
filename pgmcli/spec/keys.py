"""Defines every spec key, for the section readers, the JSON Schema and the manual's tables."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pgmcli.spec.records import ReportSpec, SamplerSpec

Schema = dict[str, Any]  # a JSON Schema fragment


@dataclass(frozen=True)
class SpecKey:
    description: str
    schema: Schema


Keys = Mapping[str, SpecKey]


def make_object_schema(keys: Keys, *required_keys: str) -> Schema:
    properties = {name: {"description": key.description, **key.schema} for name, key in keys.items()}
    schema = {"type": ["object", "null"], "properties": properties, "additionalProperties": False}
    return schema | ({"required": list(required_keys)} if required_keys else {})


def _make_map_schema(schema: Schema) -> Schema:
    return {"type": ["object", "null"], "additionalProperties": schema}


def _make_list_schema(schema: Schema) -> Schema:
    return {"type": "array", "items": schema}


def _make_union(*schemas: Schema) -> Schema:
    return {"anyOf": list(schemas)}


def _make_list_union(schema: Schema) -> Schema:
    return _make_union(schema, _make_list_schema(schema))


METHODS = ("auto", "emcee", "nuts", "gibbs", "exact", "laplace", "vi", "vi-meanfield", "vi-fullrank")
PLOT_AXES = ("x", "y")
BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}

# pgm types a scalar by its key, and an editor by its syntax: a name may be a number, and `1e3` a string.
NAME: Schema = {"type": ["string", "number", "boolean"]}
TEXT: Schema = {"type": ["string", "number", "boolean", "null"]}
NUMBER: Schema = {"type": ["number", "string"]}
EXPRESSION: Schema = {"type": ["string", "number", "boolean", "array"]}
BOOLEAN = _make_union({"type": "boolean"}, {"enum": list(BOOLEANS)})
NAMES = _make_list_union(NAME)
NAME_MAP = _make_map_schema(NAME)

DATA_KEYS = {
    "file": SpecKey("The file, relative to the spec.", NAME),
    "values": SpecKey(
        "Columns of equal length, instead of `file`.", _make_map_schema(_make_list_schema(TEXT))
    ),
    "key": SpecKey("The column that labels the rows.", NAME),
    "columns": SpecKey("New column names, each mapped to a header or to a 1-based position.", NAME_MAP),
    "where": SpecKey("A condition on the columns; only rows that satisfy it are selected.", EXPRESSION),
    "missing": SpecKey("Additional missing-value markers.", _make_list_union(TEXT)),
    "date_format": SpecKey('The `strptime` format of the table\'s dates, such as `"%d/%m/%Y"`.', NAME),
    "plate": SpecKey("Reads the file as an array, with one of these plates for each axis.", NAMES),
    "mask": SpecKey("An array file of the same shape, with 0 where an element is missing.", NAME),
}
PLATE_KEYS = {
    "levels": SpecKey("The labels are the distinct values of this column or columns, sorted.", NAMES),
    "columns": SpecKey("The labels are the headers that match this pattern, such as `x*`.", NAME),
    "like": SpecKey("The labels are those of this other plate.", NAME),
}
NODE_KEYS = {
    "dist": SpecKey("The distribution of a random node, such as `normal(0, 1)`.", NAME),
    "value": SpecKey("The number, nested list or expression of a fixed or derived node.", EXPRESSION),
    "plate": SpecKey("The plate or plates that index the node.", NAMES),
    "label": SpecKey("The name in figures; mathtext is allowed.", TEXT),
    "unit": SpecKey("The unit in figures.", TEXT),
    "observed": SpecKey("The node's data: a column, number, list, state or expression of data.", EXPRESSION),
    "lower": SpecKey("Truncates the distribution from below.", EXPRESSION),
    "upper": SpecKey("Truncates the distribution from above.", EXPRESSION),
    "is_upper_limit": SpecKey("A condition: where true, the observed number is an upper limit.", EXPRESSION),
    "is_lower_limit": SpecKey("A condition: where true, the observed number is a lower limit.", EXPRESSION),
    "ordered": SpecKey("A plate along which the draws are sorted.", NAME),
    "when": SpecKey("A condition: observed elements where it is false are not modelled.", EXPRESSION),
    "first": SpecKey("The distribution of the first element of a series.", NAME),
    "marginalise": SpecKey("`false` samples the node instead of marginalising it.", BOOLEAN),
    "states": SpecKey("The labels of a discrete node's states.", _make_list_schema(NAME)),
    "given": SpecKey("The parents whose states select a row of `table`.", NAMES),
    "table": SpecKey(
        "A probability for each state; with `given`, a row of them for each case.",
        _make_union(EXPRESSION, _make_map_schema(EXPRESSION)),
    ),
    "selects": SpecKey("The probability that a row is in the table, or a condition for it.", EXPRESSION),
    "set": SpecKey("A `dist` or `value` from `--set`, as saved in a results directory.", EXPRESSION),
}
FACTOR_KEYS = {
    "over": SpecKey("The discrete nodes whose states select an entry of `table`.", NAMES),
    "table": SpecKey("A weight for each combination of the states of `over`.", NAME_MAP),
    "log": SpecKey("An expression to add to the log density.", EXPRESSION),
    "plate": SpecKey("The plate or plates over which the factor is repeated.", NAMES),
    "normalise": SpecKey("`false` accepts a factor whose normaliser depends on unknown nodes.", BOOLEAN),
}
SAMPLER_KEYS = {
    "method": SpecKey("The inference method.", {"enum": list(METHODS), "default": SamplerSpec.method}),
    "seed": SpecKey("The seed of all random numbers.", NUMBER | {"default": SamplerSpec.seed}),
    "ess": SpecKey("The target bulk ESS of each primary parameter.", NUMBER | {"default": SamplerSpec.ess}),
    "max_time": SpecKey("The timeout in seconds.", NUMBER | {"default": SamplerSpec.max_time}),
}
PLOT_KEYS = {
    "x": SpecKey("The column or expression along the horizontal axis.", EXPRESSION),
    "y": SpecKey("The observed node to show.", NAME),
    "by": SpecKey("The column that splits the points into groups.", NAME),
    "log": SpecKey(
        "The axes that are logarithmic, of `x` and `y`.", _make_list_union({"enum": list(PLOT_AXES)})
    ),
}
REPORT_KEYS = {
    "parameters": SpecKey("The primary nodes, which are printed and plotted, and must converge.", NAMES),
    "save": SpecKey("Additional derived nodes with plates to save.", NAMES),
    "outliers": SpecKey("An expression on a plate, whose posterior mean is each row's score.", EXPRESSION),
    "threshold": SpecKey(
        "Rows that score above this are flagged.", NUMBER | {"default": ReportSpec.threshold}
    ),
    "plot": SpecKey("What the fit figure shows.", make_object_schema(PLOT_KEYS)),
}
EXPECT_KEYS = {
    "that": SpecKey("A condition on the nodes.", NAME),
    "probability": SpecKey("The minimum posterior probability of the condition.", NUMBER),
}
NODES = _make_map_schema(_make_union(EXPRESSION, make_object_schema(NODE_KEYS)))
DATA = _make_map_schema(_make_union(NAME, make_object_schema(DATA_KEYS)))
PLATES = _make_map_schema(_make_union(NUMBER, _make_list_schema(NAME), make_object_schema(PLATE_KEYS)))
EXPECT = _make_list_union(make_object_schema(EXPECT_KEYS, *EXPECT_KEYS))
SECTIONS = {
    "nodes": SpecKey("The variables, each an expression, a distribution or a mapping of keys.", NODES),
    "data": SpecKey("Tables and arrays, each a file or a mapping of keys.", DATA),
    "plates": SpecKey("Named axes, each a size, a list of labels or a mapping of one key.", PLATES),
    "title": SpecKey("The heading in figures and the terminal.", TEXT),
    "edges": SpecKey("Edges to check, such as `a -> b -> c` or `a -- b`.", _make_list_union(TEXT)),
    "factors": SpecKey("Extra terms of the log density.", _make_map_schema(make_object_schema(FACTOR_KEYS))),
    "functions": SpecKey("Python functions, each `file.py:function`; needs `--allow-python`.", NAME_MAP),
    "sampler": SpecKey("The inference method and its stopping criteria.", make_object_schema(SAMPLER_KEYS)),
    "report": SpecKey("What to show and save.", make_object_schema(REPORT_KEYS)),
    "expect": SpecKey("Assertions about the posterior. `run` exits with status 4 if one fails.", EXPECT),
}


def build_json_schema() -> Schema:
    """Return the JSON Schema of a spec's keys and value types; `pgm check` validates the model."""
    header = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "A pgm spec"}
    return {**header, **make_object_schema(SECTIONS, "nodes"), "type": "object"}
