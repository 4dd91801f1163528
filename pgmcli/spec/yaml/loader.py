"""Parses and serialises YAML, and enforces the size limits on a spec."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from pgmcli import limits
from pgmcli.errors import Diagnostics, InputError, Location
from pgmcli.spec.yaml.tree import NO_BREAK_HINT, SourceText, Tree, YamlList, YamlMap, YamlScalar, is_blank
from pgmcli.text import decode_text

TEXT_TAG, LIST_TAG, MAPPING_TAG = (f"tag:yaml.org,2002:{kind}" for kind in ("str", "seq", "map"))
LINE_BREAK = re.compile("\r\n|[\r\n\x85\u2028\u2029]")  # YAML's line breaks
QUOTES = ("'", '"')
MERGE_KEY = "<<"
SIZE_LIMIT_TEXT = f"{limits.MAX_SPEC_BYTES / 1e6:g} MB"
DEPTH_LIMIT_TEXT = f"{limits.MAX_SPEC_DEPTH} levels of YAML"
QUOTE_HINT = 'enclose the entire value in "double quotes"'
# Hints for lines that commonly cause YAML syntax errors; the first match applies.
SYNTAX_HINTS = [
    (re.compile(r"^ *\t"), "indent with spaces, not tabs"),
    (re.compile("\xa0"), NO_BREAK_HINT),
    (re.compile(r"^```"), "remove the Markdown fence"),
    (re.compile(r"^\s*\w+\s*[~=]"), "define a node with a colon, as in `slope: normal(0, 10)`"),
    (re.compile(r"^\s*\w+:[^\s:]"), "add a space after the colon"),
    (re.compile(r"\{.*\w\["), f"inside braces, `[` is YAML syntax: {QUOTE_HINT}"),
    (re.compile(r"""^\s*\w+:\s+(['"].*['"]\s*[^\s#]|\[.*\]\s*[^\s#]|[*@%`])"""), QUOTE_HINT),
    (re.compile(r"^\s*\w+:\s[^{#]*:\s"), f"start a new line for each key, or for one value, {QUOTE_HINT}"),
]


def read_spec_text(path: Path) -> str:
    location = Location(str(path))
    try:
        with path.open("rb") as file:
            content = file.read(limits.MAX_SPEC_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read the spec: {error.strerror}", location) from None
    if len(content) > limits.MAX_SPEC_BYTES:
        raise _make_limit_error(SIZE_LIMIT_TEXT, location, "move its tables to data files")
    return decode_text(content, location.file)


def parse_yaml(text: str, file: str, diagnostics: Diagnostics) -> Tree | None:
    """Parse the single YAML document in `text`; return None if there is none."""
    source = SourceText(file, LINE_BREAK.split(text))
    if match := yaml.reader.Reader.NON_PRINTABLE.search(text):
        preceding_lines = LINE_BREAK.split(text[: match.start()])
        location = source.locate_span(len(preceding_lines) - 1, len(preceding_lines[-1]))
        raise InputError(f"a spec cannot contain the control character U+{ord(match[0]):04X}", location)
    composer = _Composer(source, diagnostics)
    try:
        for event in yaml.parse(text, yaml.CBaseLoader):
            composer.handle_event(event)
    except yaml.MarkedYAMLError as error:
        raise _make_syntax_error(error, source) from None
    return composer.root


def to_yaml(spec: Tree | Mapping[str, Any]) -> str:
    """Serialise `spec`, a parsed tree or a Python mapping, as YAML."""
    root = _to_yaml_node(spec, {})
    return yaml.serialize(root, Dumper=yaml.CBaseDumper, allow_unicode=True, width=limits.MAX_SPEC_BYTES)


def _to_yaml_node(value: Any, cache: dict[Tree, yaml.Node]) -> yaml.Node:
    """Convert `value` recursively. `cache` preserves the aliases and styles of parsed collections."""
    if isinstance(value, YamlScalar):  # command-line arguments can contain undecodable bytes
        return yaml.ScalarNode(TEXT_TAG, value.text.encode(errors="replace").decode())
    if isinstance(value, YamlList | YamlMap):
        if value not in cache:
            children = value.items if isinstance(value, YamlList) else dict(value.pairs.values())
            node = cache[value] = _to_yaml_node(children, cache)
            assert isinstance(node, yaml.CollectionNode)
            node.flow_style = value.is_inline
        return cache[value]
    if isinstance(value, Mapping):
        pairs = [(_to_yaml_node(key, cache), _to_yaml_node(item, cache)) for key, item in value.items()]
        return yaml.MappingNode(MAPPING_TAG, pairs, flow_style=False)
    if isinstance(value, Iterable) and not isinstance(value, str):
        return yaml.SequenceNode(LIST_TAG, [_to_yaml_node(item, cache) for item in value], flow_style=False)
    text = "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
    return yaml.ScalarNode(TEXT_TAG, text)


def _make_limit_error(limit: str, location: Location, hint: str = "") -> InputError:
    return InputError(f"the spec exceeds the limit of {limit}", location, hint)


def _make_syntax_error(error: Any, source: SourceText) -> InputError:
    """Locate `error` at a line that matches `SYNTAX_HINTS`, since YAML often reports a later line."""
    problem_mark, context_mark = error.problem_mark, error.context_mark
    if "nesting depth" in error.problem:  # libyaml's lookahead can reach its depth limit first
        return _make_limit_error(DEPTH_LIMIT_TEXT, source.locate_span(problem_mark.line, problem_mark.column))
    message = f"invalid YAML: {error.problem}"
    is_unclosed = context_mark is not None and re.search("simple key|flow|quoted", error.context)
    error_mark = context_mark if is_unclosed else problem_mark
    candidates = [(error_mark.line, error_mark.column), (problem_mark.line, problem_mark.column)]
    if "mapping values" in error.problem and problem_mark.line:
        candidates.append((problem_mark.line - 1, 0))
    for line, column in candidates:
        location = source.locate_span(line, column)
        for pattern, hint in SYNTAX_HINTS:
            if pattern.search(location.text[:500]):
                return InputError(message, location, hint)
    hint = "check that the keys of each block have the same indentation"
    if "mapping values" in error.problem:
        hint += "; a node with additional keys requires a separate `dist:` or `value:` line"
    elif is_unclosed:
        hint = "write `key: value`" if "simple key" in error.context else "check the closing delimiter"
    return InputError(message, source.locate_span(error_mark.line, error_mark.column), hint)


@dataclass(slots=True)
class _OpenCollection:
    """An unterminated list or mapping, with the composer's counts at its start event."""

    event: Any
    value_count: int
    char_count: int
    depth: int = 0  # of its deepest child
    children: list[Tree] = field(default_factory=list)


class _Composer:
    """Builds the tree from events iteratively; PyYAML's recursive composer crashes on deep nesting."""

    def __init__(self, source: SourceText, diagnostics: Diagnostics) -> None:
        self.source = source
        self.diagnostics = diagnostics
        self.root: Tree | None = None
        self.stack: list[_OpenCollection] = []
        self.anchors: dict[str, tuple[Tree, int, int, int]] = {}  # with value count, character count, depth
        self.value_count = self.char_count = 0  # as if aliases were expanded

    def handle_event(self, event: Any) -> None:
        if isinstance(event, yaml.ScalarEvent):
            self._add_counts(event, 1, len(event.value), 0)
            self._attach_node(self._build_scalar(event), event.anchor, 1, len(event.value), 0)
        elif isinstance(event, yaml.CollectionStartEvent):
            self._reject_tag(event)
            collection = _OpenCollection(event, self.value_count, self.char_count)
            self._add_counts(event, 1, 0, 1)
            self.stack.append(collection)
        elif isinstance(event, yaml.CollectionEndEvent):
            collection = self.stack.pop()
            counts = self.value_count - collection.value_count, self.char_count - collection.char_count
            tree = self._build_collection(collection)
            self._attach_node(tree, collection.event.anchor, *counts, collection.depth + 1)
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                message = (
                    f"the alias `*{event.anchor}` must follow a complete node anchored `&{event.anchor}`"
                )
                raise InputError(message, self._locate_event(event), f"if it is text, {QUOTE_HINT}")
            tree, value_count, char_count, depth = self.anchors[event.anchor]
            self._add_counts(event, value_count, char_count, depth)
            self._attach_node(tree, "", value_count, char_count, depth)
        elif isinstance(event, yaml.DocumentStartEvent) and self.root is not None:
            hint = "a spec is a single document"
            raise InputError("unexpected second YAML document", self._locate_event(event), hint)

    def _locate_event(self, event: Any) -> Location:
        return self.source.locate_span(event.start_mark.line, event.start_mark.column)

    def _add_counts(self, event: Any, value_count: int, char_count: int, depth: int) -> None:
        self.value_count += value_count
        self.char_count += char_count
        if len(self.stack) + depth > limits.MAX_SPEC_DEPTH:
            limit = DEPTH_LIMIT_TEXT
        elif self.value_count > limits.MAX_SPEC_VALUES:
            limit = f"{limits.MAX_SPEC_VALUES:,} values, counting each use of an alias"
        elif self.char_count > limits.MAX_SPEC_BYTES:
            limit = f"{SIZE_LIMIT_TEXT}, counting each use of an alias"
        else:
            return
        raise _make_limit_error(limit, self._locate_event(event))

    def _attach_node(
        self, tree: Tree, anchor: str | None, value_count: int, char_count: int, depth: int
    ) -> None:
        if anchor:
            self.anchors[anchor] = tree, value_count, char_count, depth
        if not self.stack:
            self.root = tree
            return
        parent = self.stack[-1]
        parent.children.append(tree)
        if depth > parent.depth:
            parent.depth = depth

    def _reject_tag(self, event: Any) -> None:
        if event.tag:
            hint = f"negation is `not`; if the value is text, {QUOTE_HINT}"
            message = f"a spec cannot contain a YAML tag (`{event.tag}`)"
            raise InputError(message, self._locate_event(event), hint)

    def _build_scalar(self, event: Any) -> YamlScalar:
        self._reject_tag(event)
        line, column, text = event.start_mark.line, event.start_mark.column, event.value
        end = event.end_mark.line, event.end_mark.column
        if event.style in QUOTES and end == (line, column + len(text) + 2):
            return YamlScalar(self.source, line, column + 1, text, event.style)
        if event.style or event.anchor or line != event.end_mark.line:
            return YamlScalar(self.source, line, column, text, event.style, end)
        return YamlScalar(self.source, line, column, text)

    def _build_collection(self, collection: _OpenCollection) -> Tree:
        start, is_inline = collection.event.start_mark, bool(collection.event.flow_style)
        if isinstance(collection.event, yaml.SequenceStartEvent):
            return YamlList(self.source, start.line, start.column, is_inline, collection.children)
        pairs: dict[str, tuple[YamlScalar, Tree]] = {}
        for key, value in zip(collection.children[::2], collection.children[1::2], strict=True):
            key_count = len(pairs)
            if not isinstance(key, YamlScalar):
                hint = "remove the brackets, as in `low, easy: ...`"
                raise InputError("a key must be text, not a list or a mapping", key.location, hint)
            first_key, first_value = pairs.setdefault(key.text, (key, value))
            # `reject_split_call` reports repeated empty keys inside braces.
            if len(pairs) == key_count and not (is_inline and is_blank(value) and is_blank(first_value)):
                hint = f"it is first defined on line {first_key.line + 1}"
                self.diagnostics.add_error(f"the key `{key.text}` is repeated", key.location, hint)
        if MERGE_KEY in pairs:
            key, merge_value = pairs.pop(MERGE_KEY)
            for merge_source in merge_value.items if isinstance(merge_value, YamlList) else [merge_value]:
                if not isinstance(merge_source, YamlMap):
                    raise InputError(
                        "the merge key `<<` requires a mapping or a list of mappings", key.location
                    )
                pairs |= {name: pair for name, pair in merge_source.pairs.items() if name not in pairs}
        return YamlMap(self.source, start.line, start.column, is_inline, pairs)
