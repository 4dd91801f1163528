"""Reads the `nodes` section."""

import re
from functools import partial

from pgmcli.errors import InputError
from pgmcli.spec import parsers
from pgmcli.spec.expression.ast import ListLiteral, StringLiteral, Syntax
from pgmcli.spec.keys import NODE_KEYS
from pgmcli.spec.reader import Fields, SpecReader
from pgmcli.spec.records import NodeSpec
from pgmcli.spec.tables import read_node_table
from pgmcli.spec.yaml.tree import Tree, YamlList, YamlMap, YamlScalar, is_blank, iterate_scalars

# `set` stores a `--set` override: only the frontend can determine whether it is a `dist` or a `value`.
DEFINITION_KEYS = ("dist", "value", "table", "selects", "set")
LIMIT_KEYS = ("is_upper_limit", "is_lower_limit")
COMMON_KEYS = ("plate", "label", "unit")
DIST_KEYS = ("observed", "lower", "upper", *LIMIT_KEYS, "ordered", "when", "first", "marginalise")
# The additional keys that each kind of node accepts; None is a structure-only node.
ALLOWED_KEYS = {
    "dist": DIST_KEYS,
    "value": (),
    "table": ("states", "given", "observed", "when", "marginalise"),
    "states": ("observed", "marginalise"),
    "selects": (),
    "set": ("states", *DIST_KEYS),
    None: ("observed",),
}
UNLIKELY_NAMES = ("observed", "dist", *LIMIT_KEYS)
# Keys whose omission would silently change a model. Those not in `UNLIKELY_NAMES` are plausible node names.
MODEL_KEYS = ("dist", "plate", "selects", "given", "table", *DIST_KEYS)


def read_nodes(tree: Tree, root: Tree, reader: SpecReader) -> dict[str, NodeSpec]:
    nodes: dict[str, NodeSpec] = {}
    previous_entry: tuple[YamlScalar, Tree] | None = None
    for name, value in reader.read_entries(tree, "`nodes`"):
        if previous_entry and is_blank(previous_entry[1]) and name.text in NODE_KEYS:
            # The previous node is already reported as empty.
            nodes[name.text] = NodeSpec(name.text, name.location, is_invalid=True)
        elif previous_entry and _is_misindented_key(name.text, value, previous_entry[1], root):
            previous_name = previous_entry[0].text
            is_mapping = isinstance(previous_entry[1], YamlMap)
            fix = "indent it" if is_mapping else f"give `{previous_name}` a `dist:` line and indent both"
            message = f"`{name.text}` is parsed as a new node, not as a key of `{previous_name}`"
            reader.diagnostics.add_error(message, name.location, f"{fix}; or if it is a node, rename it")
            nodes[name.text] = NodeSpec(name.text, name.location, is_invalid=True)
            nodes[previous_name] = NodeSpec(previous_name, previous_entry[0].location, is_invalid=True)
        else:
            nodes[name.text] = _read_node(name, value, reader)
            previous_entry = name, value
    return nodes


def _is_misindented_key(name: str, value: Tree, previous_tree: Tree, root: Tree) -> bool:
    """Return whether the node `name` is probably an under-indented key of `previous_tree`."""
    if name not in MODEL_KEYS or isinstance(value, YamlMap):
        return False
    if isinstance(previous_tree, YamlMap):
        if name in previous_tree.pairs:
            return False
        if name in UNLIKELY_NAMES:
            return True
        if "value" in previous_tree.pairs and name != "plate":
            return False
    elif name not in UNLIKELY_NAMES:
        return False
    name_pattern = re.compile(rf"\b{name}\b")
    return not any(name_pattern.search(scalar.text) for scalar in iterate_scalars(root))


def _read_node(name: YamlScalar, tree: Tree, reader: SpecReader) -> NodeSpec:
    subject = f"the node `{name.text}`"
    if not isinstance(tree, YamlMap):
        with reader.diagnostics.catch_errors():
            if is_blank(tree):
                hint = "indent its keys below it, or write `{}` for a node that is structure only"
                raise InputError(f"{subject} is empty", name.location, hint)
            return NodeSpec(name.text, name.location, short=reader.read_expression(tree, subject))
        return NodeSpec(name.text, name.location, is_invalid=True)
    fields = Fields(tree, subject, NODE_KEYS, reader.diagnostics)
    _check_key_combination(fields)
    states = fields.get_value("states", parsers.parse_labels)
    parents = fields.get_value("given", parsers.parse_distinct_names) or ()
    table = None
    if states and not fields.is_invalid:
        read_table = partial(read_node_table, parents=parents, states=states, reader=reader)
        table = fields.get_value("table", read_table)
    labels = {state.text for state in states or ()}
    read_value = partial(_read_state_or_expression, states=labels, reader=reader)
    return NodeSpec(
        name.text,
        name.location,
        short=fields.get_value("set", read_value),
        dist=fields.get_value("dist", reader.read_expression),
        value=fields.get_value("value", reader.read_expression),
        plate=fields.get_value("plate", parsers.parse_names),
        observed=fields.get_value("observed", read_value),
        lower=fields.get_value("lower", reader.read_expression),
        upper=fields.get_value("upper", reader.read_expression),
        is_upper_limit=fields.get_value("is_upper_limit", reader.read_expression),
        is_lower_limit=fields.get_value("is_lower_limit", reader.read_expression),
        ordered=fields.get_value("ordered", parsers.parse_identifier),
        when=fields.get_value("when", reader.read_expression),
        first=fields.get_value("first", reader.read_expression),
        marginalise=fields.get_or_default("marginalise", parsers.parse_boolean, True),
        states=states,
        given=parents,
        table=table,
        selects=fields.get_value("selects", reader.read_expression),
        label=fields.get_value("label", parsers.parse_text),
        unit=fields.get_value("unit", parsers.parse_text),
        is_overridden="set" in fields,
        is_invalid=fields.is_invalid,
    )


def _check_key_combination(fields: Fields) -> None:
    kind = fields.get_exclusive_key(DEFINITION_KEYS) or ("states" if "states" in fields else None)
    if fields.is_invalid:  # a misspelt key may be the missing one
        return
    for key in fields.trees:
        if key == kind or key in COMMON_KEYS:
            continue
        if key not in ALLOWED_KEYS[kind]:
            required_key = "table" if key == "given" else "dist"
            if key == "states":
                hint = "`states` requires `table`; `categorical` takes its labels from the plate in `over`"
                fields.reject_key(key, f"`states` cannot be combined with `{kind}`", hint)
            elif kind in DEFINITION_KEYS:
                hint = f"it requires `{required_key}`"
                fields.reject_key(key, f"`{key}` cannot be combined with `{kind}`", hint)
            else:
                fields.reject_key(key, f"`{key}` requires `{required_key}`")
        elif key in (*LIMIT_KEYS, "when") and "observed" not in fields:
            fields.reject_key(key, f"`{key}` requires `observed`")
    if kind == "table" and "states" not in fields:
        fields.reject_key("table", "`table` requires `states`", "list them, as in `states: [low, high]`")


def _read_state_or_expression(tree: Tree, subject: str, states: set[str], reader: SpecReader) -> Syntax:
    if isinstance(tree, YamlScalar) and tree.text in states:
        return StringLiteral(tree.location, tree.text)
    if isinstance(tree, YamlList) and states:
        items = tuple(_read_state_or_expression(item, subject, states, reader) for item in tree.items)
        return ListLiteral(tree.location, items)
    return reader.read_expression(tree, subject)
