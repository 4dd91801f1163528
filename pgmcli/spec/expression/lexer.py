"""Tokenises expression text, matches brackets and enforces size limits."""

import re
from typing import NamedTuple

from pgmcli import limits
from pgmcli.errors import InputError
from pgmcli.spec.yaml.tree import Locator

KEYWORDS = ("and", "or", "not")
CLOSING_BRACKETS = {"(": ")", "[": "]"}
YAML_INFINITY = (".inf", ".Inf", ".INF")
YAML_NAN = (".nan", ".NaN", ".NAN")
TOKEN = re.compile(
    r"""(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?
        | (?<!\w)\.(?:inf|Inf|INF|nan|NaN|NAN)\b)  # YAML's spelling; `table.inf` is a column
      | (?P<name>[^\s\x00-@\[-^`{-\x7f][^\s\x00-/:-@\[-^`{-\x7f]*)
      | (?P<quoted>'[^']*'|"[^"]*")
      | (?P<symbol>\*\*|[=!<>]=|[-+*/%@^<>=()\[\],:.])
      | (?P<stray>\S)""",
    re.VERBOSE,
)
CHARACTER_HINTS = {
    "'\"": "close the quote",
    "‘’“”": "use straight quotes",
    "−–—": "type `-` for minus",
    "×·⋅∗": "type `*` to multiply",
    "²³": "type `^` for a power",
    "≤≥≠": "type `<=`, `>=` or `!=`",
    "&": "write `and`",
    "|": "write `or`, or `abs(x)`",
    "!": "write `not`, or `!=`",
    "~": "write the distribution alone, as in `slope: normal(0, 10)`; negation is `not`",
    "?": "write `where(condition, a, b)`",
    "{}": "group with parentheses",
    "#": "add a space before a comment; `>-` blocks and quoted values cannot contain one",
    "$": "a table's column is written `table.column`",
}


class Token(NamedTuple):
    kind: str  # `number`, `name`, `quoted`, `end`, or the symbol or keyword itself
    text: str
    start: int
    end: int


def tokenise_expression(text: str, locate: Locator) -> list[Token]:
    """Return the tokens of `text`, followed by a token of kind `end`."""
    tokens: list[Token] = []
    brackets: list[Token] = []
    for match in TOKEN.finditer(text):
        kind, lexeme = str(match.lastgroup), match[0]
        token = Token(lexeme if kind == "symbol" or lexeme in KEYWORDS else kind, lexeme, *match.span())
        if kind == "stray" or (kind == "name" and not lexeme.isidentifier()):
            raise _make_character_error(token, locate)
        if lexeme in CLOSING_BRACKETS:
            brackets.append(token)
            if len(brackets) > limits.MAX_EXPRESSION_DEPTH:
                raise make_limit_error(f"{limits.MAX_EXPRESSION_DEPTH} levels of brackets", token, locate)
        elif lexeme in (")", "]"):
            if not brackets:
                raise InputError(f"unmatched `{lexeme}`", locate(token.start, token.end))
            if (expected := CLOSING_BRACKETS[brackets.pop().text]) != lexeme:
                raise InputError(f"expected `{expected}`, not `{lexeme}`", locate(token.start, token.end))
        tokens.append(token)
        if len(tokens) > limits.MAX_SPEC_VALUES:
            raise make_limit_error(f"{limits.MAX_SPEC_VALUES:,} values and operators", token, locate)
    if brackets:
        bracket = brackets[-1]
        hint = f"add `{CLOSING_BRACKETS[bracket.text]}`"
        raise InputError(f"`{bracket.text}` is never closed", locate(bracket.start, bracket.end), hint)
    end = tokens[-1].end if tokens else 0
    return [*tokens, Token("end", "", end, end)]


def abbreviate_text(text: str) -> str:
    return text if len(text) <= 40 else f"{text[:40]}..."


def make_limit_error(limit: str, token: Token, locate: Locator) -> InputError:
    return InputError(f"the expression exceeds the limit of {limit}", locate(token.start, token.end))


def _make_character_error(token: Token, locate: Locator) -> InputError:
    offset = next(i for i, char in enumerate(token.text) if not ("_" + char if i else char).isidentifier())
    character = token.text[offset]
    description = f"`{character}`" if character.isprintable() else f"character U+{ord(character):04X}"
    hint = next((hint for characters, hint in CHARACTER_HINTS.items() if character in characters), "")
    start = token.start + offset
    return InputError(f"unexpected {description} in an expression", locate(start, start + 1), hint)
