"""Convert names and simple mathtext to spans of styled Unicode text, for any output format."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from pgmcli.report.text.formatting import MATH_DELIMITER, has_unpaired_dollar, sanitise_text, truncate_text

MAX_LABEL_LENGTH = 200
SCRIPT_SCALE = 0.7

_GREEK_NAMES = """alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi omicron pi rho
    sigma tau upsilon phi chi psi omega"""
GREEK = dict(zip(_GREEK_NAMES.split(), "αβγδεζηθικλμνξοπρστυφχψω", strict=True))
GREEK |= {name.title(): letter.upper() for name, letter in GREEK.items() if letter in "γδθλξπσυφψω"}
_SYMBOL_NAMES = """varepsilon vartheta varphi varpi ell hbar odot oplus star ast prime circ dagger times cdot
    pm infty partial nabla sim leq geq approx langle rangle perp parallel"""
COMMANDS = GREEK | dict(zip(_SYMBOL_NAMES.split(), "εϑφϖℓℏ⊙⊕⋆∗′∘†×·±∞∂∇∼≤≥≈⟨⟩⊥∥", strict=True))
ACCENTS = {"hat": "\u0302", "tilde": "\u0303", "bar": "\u0304", "dot": "\u0307", "vec": "\u20d7"}
UPRIGHT_COMMANDS = {"mathrm", "text", "textrm", "mathsf", "mathtt", "mathbf", "operatorname", "mathregular"}
ITALIC_COMMANDS = {"mathit", "mathcal", "mathbb", "boldsymbol"}
FUNCTIONS = {"log", "ln", "exp", "sin", "cos", "tan", "min", "max"}
SPACING = {",": " ", ";": " ", ":": " ", " ": " ", "quad": " ", "!": "", "left": "", "right": ""}


class TextSpan(NamedTuple):
    text: str
    italic: bool = False
    level: int = 0  # -1 in a subscript, 1 in a superscript


TextLine = Sequence[TextSpan]


def typeset_label(name: str, label: str | None) -> TextLine:
    """Typeset `label` if it is not blank, or else `name`, as a mathematical symbol where possible."""
    if not label or not label.strip():
        return _typeset_name(sanitise_text(name))
    label = truncate_text(sanitise_text(label), MAX_LABEL_LENGTH)
    try:
        return _parse_mathtext(label) or [TextSpan(label)]
    except ValueError:
        return [TextSpan(label)]


def estimate_width_ems(line: TextLine) -> float:
    """Estimate the width of `line` in a Times-like font, without loading font metrics."""

    def estimate_width(character: str) -> float:
        if unicodedata.combining(character):
            return 0.0
        if character in "mwMW@%…" or unicodedata.east_asian_width(character) == "W":
            return 0.95
        return 0.31 if character in "fijlrt .,:;'()[]/" else 0.7 if character.isupper() else 0.5

    return sum(sum(map(estimate_width, span.text)) * (SCRIPT_SCALE if span.level else 1) for span in line)


def _is_italic(text: str) -> bool:
    """Return whether `text` is a single letter other than a Greek capital, which is set upright."""
    return len(text) == 1 and (text.islower() or (text.isascii() and text.isalpha()))


def _typeset_name(name: str) -> TextLine:
    match = re.fullmatch(r"([^\W\d_]+)(\d*)((?:_[^\W_]+){0,2})", name)
    if match is None or len(base := GREEK.get(match[1], match[1])) > 1:
        return [TextSpan(name)]
    subscript = ",".join(GREEK.get(token, token) for token in (match[2], *match[3].split("_")) if token)
    if len(subscript) > 14:
        return [TextSpan(name)]
    subscripts = [TextSpan(subscript, _is_italic(subscript), -1)] if subscript else []
    return [TextSpan(base, _is_italic(base)), *subscripts]


def _parse_mathtext(label: str) -> TextLine:
    """Parse `label`. Raise `ValueError` if it is invalid, or not only symbols, scripts and accents."""
    if has_unpaired_dollar(label):
        raise ValueError(f"unpaired `$` in {label!r}")
    spans: list[TextSpan] = []
    for index, segment in enumerate(MATH_DELIMITER.split(label)):
        if index % 2:
            tokens = iter([*re.findall(r"\\[A-Za-z]+|\\.|.", segment), "}"])
            spans += _parse_group(tokens, is_upright=False, level=0)
            if next(tokens, None):
                raise ValueError(f"unmatched closing brace in {label!r}")
        else:
            spans.append(TextSpan(segment.replace(r"\$", "$")))
    runs = groupby((span for span in spans if span.text), key=lambda span: (span.italic, span.level))
    return [TextSpan("".join(span.text for span in run), *style) for style, run in runs]


def _parse_group(tokens: Iterator[str], is_upright: bool, level: int) -> list[TextSpan]:
    spans: list[TextSpan] = []
    for token in tokens:
        if token == "}":
            return spans
        if token == r"\rm":
            is_upright = True
        elif token != " " or (is_upright and spans):
            spans += _parse_atom(token, tokens, is_upright, level)
    raise ValueError("unmatched opening brace in mathtext")


def _parse_atom(token: str, tokens: Iterator[str], is_upright: bool, level: int) -> list[TextSpan]:
    def parse_argument(is_upright: bool, level: int) -> list[TextSpan]:
        first_token = next((token for token in tokens if token != " "), "}")
        return _parse_atom(first_token, tokens, is_upright, level)

    if token == "}":
        raise ValueError("expected the argument of a mathtext command or script, found `}`")
    if token == "{":
        return _parse_group(tokens, is_upright, level)
    if token in ("_", "^"):
        return parse_argument(is_upright, level or (1 if token == "^" else -1))
    if not token.startswith("\\"):
        return [TextSpan({"-": "−", "'": "′"}.get(token, token), not is_upright and _is_italic(token), level)]
    command = token[1:]
    if command in UPRIGHT_COMMANDS | ITALIC_COMMANDS:
        return parse_argument(command in UPRIGHT_COMMANDS, level)
    if command in ACCENTS:
        accent = ACCENTS[command]
        return [span._replace(text=span.text + accent) for span in parse_argument(is_upright, level)]
    if command in COMMANDS:
        return [TextSpan(COMMANDS[command], not is_upright and _is_italic(COMMANDS[command]), level)]
    if command in FUNCTIONS:
        return [TextSpan(f"{command} ", level=level)]
    if command in SPACING or not command.isalpha():
        return [TextSpan(SPACING.get(command, command), level=level)]
    raise ValueError(f"unknown mathtext command `{token}`")
