"""Convert text to ASCII LaTeX, which any engine compiles."""

import unicodedata

from pgmcli.report.text.mathtext import ACCENTS, COMMANDS, TextLine, TextSpan

MATH_SYMBOLS = {letter: f"\\{name}" for name, letter in COMMANDS.items()}
MATH_SYMBOLS |= {"ο": "o", "−": "-", "′": "'", "µ": r"\mu"}
MATH_ACCENTS = {accent: name for name, accent in ACCENTS.items()}
_COMBINING_ACCENTS = "\u0300\u0301\u0302\u0303\u0304\u0307\u0308\u030a\u030c\u0327"
TEXT_ACCENTS = dict(zip(_COMBINING_ACCENTS, "`'^~=.\"rvc", strict=True))
_TEXT_COMMANDS = "textbackslash textasciicircum textasciitilde textless textgreater textbar dots textdegree"
_TEXT_COMMANDS += " ss o O ae AE l L"
TEXT_ESCAPES = (
    {character: f"\\{character}" for character in "#$%&_{}"}
    | {character: f"{{{character}}}" for character in "`-[*"}  # prevents ligatures and line-break options
    | {c: f"\\{name}{{}}" for c, name in zip("\\^~<>|…°ßøØæÆłŁ", _TEXT_COMMANDS.split(), strict=True)}
    | {'"': r'\texttt{"}', "²": r"\textsuperscript{2}", "³": r"\textsuperscript{3}"}
)


def format_latex_line(line: TextLine) -> str:
    if len(line) == 1 and not line[0].italic and not line[0].level:
        return escape_latex(line[0].text)
    templates = {-1: "{}_{%s}", 0: "%s", 1: "{}^{%s}"}
    return "$" + "".join(templates[span.level] % _format_math_span(span) for span in line) + "$"


def _format_math_span(span: TextSpan) -> str:
    if not span.italic:
        return rf"\textnormal{{{escape_latex(span.text)}}}"
    atoms: list[str] = []
    for character in span.text:
        if character in MATH_ACCENTS and atoms:
            atoms[-1] = rf"\{MATH_ACCENTS[character]}{{{atoms[-1]}}}"
        elif character in MATH_SYMBOLS:
            atoms.append(f"{{{MATH_SYMBOLS[character]}}}")
        else:
            atoms.append(character if character.isascii() else rf"\textit{{{escape_latex(character)}}}")
    return "".join(atoms)


def escape_latex(text: str) -> str:
    """Escape `text` for LaTeX. A character missing from the standard fonts becomes its code point."""
    atoms: list[str] = []
    for character in unicodedata.normalize("NFD", text):
        if character in TEXT_ACCENTS and atoms and atoms[-1].isalpha():
            atoms[-1] = rf"\{TEXT_ACCENTS[character]}{{{atoms[-1]}}}"
        elif character in TEXT_ESCAPES or character.isascii():
            atoms.append(TEXT_ESCAPES.get(character, character))
        elif character in MATH_SYMBOLS:
            atoms.append(rf"\ensuremath{{{MATH_SYMBOLS[character]}}}")
        else:
            atoms.append(rf"{{\tiny U+{ord(character):04X}}}")
    return "".join(atoms)
