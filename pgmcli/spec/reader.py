"""Reads expressions and file names, and validates the keys of mappings."""

from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from pgmcli.errors import Diagnostics, InputError, Location, format_names, suggest_name
from pgmcli.spec.expression.ast import Call, ListLiteral, Syntax, walk_ast
from pgmcli.spec.expression.parser import parse_scalar
from pgmcli.spec.parsers import check_name, expect_mapping, expect_scalar
from pgmcli.spec.records import Identifier
from pgmcli.spec.yaml.tree import NO_BREAK_HINT, Tree, YamlList, YamlMap, YamlScalar

MAX_SUGGESTIONS = 100  # each costs a search, and a data file passed as a spec has an error on every line


def reject_split_call(trees: Iterable[Tree]) -> None:
    """Reject `{dist: normal(0, 10)}`, which YAML parses as `dist: normal(0` and `10)`."""
    unclosed_scalar = None
    for tree in trees:
        if isinstance(tree, YamlScalar) and not tree.style:
            balance = tree.text.count("(") - tree.text.count(")")
            if balance < 0 and unclosed_scalar:
                hint = 'inside `{}` or `[]`, enclose an expression that contains a comma in "double quotes"'
                message = f"YAML splits the expression at the comma, leaving `{unclosed_scalar.text}`"
                raise InputError(message, unclosed_scalar.location, hint)
            unclosed_scalar = unclosed_scalar or (tree if balance > 0 else None)


class SpecReader:
    """The state shared by the section readers of one spec."""

    def __init__(self, directory: Path, diagnostics: Diagnostics) -> None:
        self.directory = directory
        self.diagnostics = diagnostics
        self.rejected_functions: set[str] = set()

    def read_expression(self, tree: Tree, subject: str) -> Syntax:
        if isinstance(tree, YamlList):
            if tree.is_inline:
                reject_split_call(tree.items)
            items = tuple(self.read_expression(item, f"each of {subject}") for item in tree.items)
            return ListLiteral(tree.location, items)
        syntax = parse_scalar(expect_scalar(tree, subject, "an expression"))
        called_functions = (node.function.name for node in walk_ast(syntax) if isinstance(node, Call))
        if self.rejected_functions and not self.rejected_functions.isdisjoint(called_functions):
            raise InputError
        return syntax

    def resolve_file(self, tree: Tree, subject: str) -> tuple[Identifier, Path]:
        """Return a file's name and path, relative to the spec's directory unless set by an option."""
        scalar = expect_scalar(tree, subject, "a file name")
        if "\0" in scalar.text:
            raise InputError(f"{subject} cannot contain the character U+0000", scalar.location)
        path = Path(scalar.text).expanduser() if scalar.text.startswith("~/") else Path(scalar.text)
        directory = Path() if scalar.source.option else self.directory
        return Identifier(scalar.text, scalar.location), directory / path

    def read_entries(self, tree: Tree | None, subject: str) -> list[tuple[YamlScalar, Tree]]:
        """Return the entries of the mapping `tree` whose keys are valid names, and report the others."""
        entries = []
        with self.diagnostics.catch_errors():
            for key, value in expect_mapping(tree, subject, "a mapping of `name: ...` lines").values():
                with self.diagnostics.catch_errors():
                    check_name(key.text, key.location)
                    entries.append((key, value))
        return entries


class Fields:
    """A mapping with a fixed set of keys. Each error is recorded, and sets `is_invalid`."""

    def __init__(
        self, tree: Tree | None, subject: str, valid_keys: Collection[str], diagnostics: Diagnostics
    ) -> None:
        self.diagnostics = diagnostics
        self.is_invalid = False
        self.trees: dict[str, Tree] = {}
        self._keys: dict[str, YamlScalar] = {}
        expected = f"a mapping with keys such as {format_names(list(valid_keys)[:3])}"
        try:
            pairs = expect_mapping(tree, subject, expected)
            if isinstance(tree, YamlMap) and tree.is_inline and pairs.keys() - valid_keys:
                reject_split_call(node for pair in pairs.values() for node in pair)
        except InputError as error:
            self.record_error(error)
            return
        for name, (key, value) in pairs.items():
            if name in valid_keys:
                self._keys[name], self.trees[name] = key, value
                continue
            hint = suggest_name(name, valid_keys) if len(diagnostics.entries) < MAX_SUGGESTIONS else ""
            if "\xa0" in name:
                hint = NO_BREAK_HINT
            elif ":" in name:
                hint = "add a space after the colon"
            hint = hint or f"the keys are {format_names(valid_keys, max_count=len(valid_keys))}"
            self.record_error(InputError(f"`{name}` is not a key of {subject}", key.location, hint))

    def __contains__(self, key: str) -> bool:
        return key in self.trees

    def record_error(self, error: InputError) -> None:
        self.diagnostics.entries += error.diagnostics
        self.is_invalid = True

    def reject_key(self, key: str, message: str, hint: str = "") -> None:
        self.record_error(InputError(message, self._keys[key].location, hint))

    def require_key(self, is_present: bool, message: str, location: Location) -> None:
        """Record `message` if a key is missing, unless an earlier error may be the cause."""
        if not is_present and not self.is_invalid:
            self.record_error(InputError(message, location))

    def get_exclusive_key(self, keys: Collection[str]) -> str | None:
        """Return the first present key of the mutually exclusive `keys`, and reject any others."""
        present_keys = [key for key in self.trees if key in keys]
        for key in present_keys[1:]:
            self.reject_key(key, f"`{key}` cannot be combined with `{present_keys[0]}`", "remove one of them")
        return present_keys[0] if present_keys else None

    def get_value[T](self, key: str, convert: Callable[[Tree, str], T]) -> T | None:
        """Return the value of `key` parsed by `convert`, or None if it is missing or invalid."""
        if key in self.trees:
            try:
                return convert(self.trees[key], f"`{key}`")
            except InputError as error:
                self.record_error(error)
        return None

    def get_or_default[T](self, key: str, convert: Callable[[Tree, str], T], default: T) -> T:
        value = self.get_value(key, convert)
        return default if value is None else value
