"""Converts YAML values to the types that their keys require."""

import math
import re
from collections.abc import Callable, Collection

from pgmcli.errors import InputError, Location, format_names, suggest_name
from pgmcli.labels import parse_number
from pgmcli.spec.expression.lexer import KEYWORDS, YAML_INFINITY, YAML_NAN, abbreviate_text
from pgmcli.spec.keys import BOOLEANS
from pgmcli.spec.records import Identifier
from pgmcli.spec.yaml.tree import NO_BREAK_HINT, Tree, YamlList, YamlMap, YamlScalar, is_blank

MAX_NUMBER_LENGTH = 400


def make_value_error(tree: Tree, subject: str, expected: str, hint: str = "") -> InputError:
    if isinstance(tree, YamlScalar):
        actual = "it is empty" if is_blank(tree) else f"it is `{abbreviate_text(tree.text)}`"
    else:
        actual = "it is a list" if isinstance(tree, YamlList) else "it is a mapping"
    return InputError(f"{subject} must be {expected}, but {actual}", tree.location, hint)


def expect_scalar(tree: Tree, subject: str, expected: str = "text") -> YamlScalar:
    if not isinstance(tree, YamlScalar) or is_blank(tree):
        has_brackets = not isinstance(tree, YamlScalar) and tree.is_inline and expected == "text"
        hint = "quote the value if it includes the brackets" if has_brackets else ""
        raise make_value_error(tree, subject, expected, hint)
    return tree


def parse_text(tree: Tree, subject: str) -> str:
    is_nan = isinstance(tree, YamlScalar) and not tree.style and tree.text in YAML_NAN
    return "" if is_nan or is_blank(tree) else expect_scalar(tree, subject).text.strip()


def parse_identifier(tree: Tree, subject: str) -> Identifier:
    return Identifier(expect_scalar(tree, subject, "one name or label").text, tree.location)


def to_list(tree: Tree) -> list[Tree]:
    """Return the items of `tree` if it is a list, and `[tree]` otherwise."""
    return tree.items if isinstance(tree, YamlList) else [tree]


def parse_identifiers(tree: Tree, subject: str) -> tuple[Identifier, ...]:
    return tuple(parse_identifier(item, f"each of {subject}") for item in to_list(tree))


def parse_names(tree: Tree, subject: str) -> tuple[Identifier, ...]:
    identifiers = parse_identifiers(tree, subject)
    for identifier in identifiers:
        check_name(identifier.text, identifier.location)
    return identifiers


def parse_distinct_names(tree: Tree, subject: str) -> tuple[Identifier, ...]:
    parse_names(tree, subject)
    return parse_distinct_identifiers(tree, subject)


def parse_labels(tree: Tree, subject: str) -> tuple[Identifier, ...]:
    if not isinstance(tree, YamlList):
        raise make_value_error(tree, subject, "a list, such as `[low, high]`")
    if not tree.items:
        raise InputError(f"{subject} requires at least one label", tree.location)
    return parse_distinct_identifiers(tree, subject)


def split_identifiers(scalar: YamlScalar, separator: re.Pattern[str]) -> tuple[Identifier, ...]:
    """Split `scalar` at `separator` into stripped identifiers, each with its source location."""
    locate, identifiers = scalar.make_locator(), []
    starts = [0, *(match.end() for match in separator.finditer(scalar.text))]
    for start, segment in zip(starts, separator.split(scalar.text), strict=True):
        location = locate(start + len(segment) - len(segment.lstrip()), start + len(segment.rstrip()))
        identifiers.append(Identifier(segment.strip(), location))
    return tuple(identifiers)


def parse_distinct_identifiers(tree: Tree, subject: str) -> tuple[Identifier, ...]:
    identifiers = parse_identifiers(tree, subject)
    visited_texts = set()
    for identifier in identifiers:
        if identifier.text in visited_texts:
            raise InputError(f"`{identifier.text}` is repeated in {subject}", identifier.location)
        visited_texts.add(identifier.text)
    return identifiers


def parse_boolean(tree: Tree, subject: str) -> bool:
    if not isinstance(tree, YamlScalar) or tree.text.lower() not in BOOLEANS:
        raise make_value_error(tree, subject, "`true` or `false`")
    return BOOLEANS[tree.text.lower()]


def parse_choice(tree: Tree, subject: str, choices: Collection[str]) -> str:
    expected = f"one of {format_names(choices, len(choices))}"
    if (text := expect_scalar(tree, subject, expected).text) not in choices:
        raise make_value_error(tree, subject, expected, suggest_name(text, choices))
    return text


def parse_real(
    tree: Tree, subject: str, expected: str = "a number", is_valid: Callable[[float], bool] = math.isfinite
) -> float:
    text = expect_scalar(tree, subject, expected).text
    number = parse_number(text) if len(text) <= MAX_NUMBER_LENGTH else None
    if number is None or not math.isfinite(number) or not is_valid(number):
        raise make_value_error(tree, subject, expected)
    return number


def parse_positive(tree: Tree, subject: str) -> float:
    return parse_real(tree, subject, "a number above 0", lambda number: number > 0)


def parse_timeout(tree: Tree, subject: str) -> float:
    """Parse a timeout in seconds; infinity disables the timeout."""
    if isinstance(tree, YamlScalar) and tree.text.removeprefix("+") in ("inf", *YAML_INFINITY):
        return math.inf
    return parse_positive(tree, subject)


def parse_integer(tree: Tree, subject: str, minimum: int) -> int:
    expected = f"an integer of at least {minimum}"
    number = parse_real(tree, subject, expected, lambda number: number.is_integer() and number >= minimum)
    digits = parse_text(tree, subject).lstrip("0")
    return int(digits) if digits.isdigit() else int(number)  # a float would round a long seed


def check_name(text: str, location: Location) -> None:
    if text in KEYWORDS:
        raise InputError(f"`{text}` is an operator, so it cannot be a name", location)
    if not text.isidentifier():
        hint = "a name consists of letters, digits and `_`, and does not start with a digit"
        if "\xa0" in text:
            hint = NO_BREAK_HINT
        elif "," in text:
            hint = f"enclose several names in square brackets: `[{text}]`"
        elif "[" in text:
            hint = "remove the subscript, and give the node a `plate`"
        raise InputError(f"`{text}` is not a valid name", location, hint)


def expect_mapping(tree: Tree | None, subject: str, expected: str) -> dict[str, tuple[YamlScalar, Tree]]:
    if tree is None or is_blank(tree):
        return {}
    if isinstance(tree, YamlMap):
        return tree.pairs
    if isinstance(tree, YamlList):
        raise make_value_error(tree, subject, expected, "remove each `-`")
    hint = NO_BREAK_HINT if "\xa0" in tree.text else "write `key: value`, with a space after the colon"
    raise make_value_error(tree, subject, expected, hint)
