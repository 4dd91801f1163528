"""Parses the numbers in table cells, with decimal and thousands separators."""

import math
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np
from numpy.typing import NDArray

from pgmcli.data.raw_table import MERGED, MISSING_TEXTS, SPREADSHEET_ERROR, UNCALCULATED, Cells

SEPARATOR_HINT = "write numbers with a decimal point and no thousands separators"
NAMED_VALUES = {"true": 1.0, "false": 0.0, "∞": math.inf, "+∞": math.inf, "-∞": -math.inf}
ASCII_EQUIVALENTS = str.maketrans(
    {"\u2212": "-", "\u2013": "-", "’": "'"}
    | dict.fromkeys("\xa0\u2009\u202f", " ")
    | {chr(ord(sign) + 0xFEE0): sign for sign in "0123456789+-."}  # full-width forms
)
NOT_FINITE = re.compile(r"([+-]?)\.?(?:(inf)(?:inity)?|nan(?:\(\w*\))?)")
NUMERAL = re.compile(
    r"""(?P<sign>[+-]?) (?=[.,]?\d)
    (?: (?P<whole>\d*) | (?P<groups>[1-9]\d{0,2} (?P<between>[.,'\ ]) \d{3} (?:(?P=between)\d{3})*) )
    (?: (?!(?P=between)) (?P<mark>\.|,(?=\d|e)) (?P<fraction>\d*) )?
    (?: [ed] (?P<exponent>[+-]?\d+) )?""",
    re.ASCII | re.VERBOSE,
)


class NumberStyle(Enum):
    """The decimal separator that a cell's text implies."""

    NEUTRAL = auto()  # 12, 1e3, 1 234
    POINT = auto()  # 0.5
    COMMA = auto()  # 0,5 and 1.234,5
    COMMA_GROUPS = auto()  # 1,234.5 and 1,234,567
    POINT_OR_GROUP = auto()  # 1.234
    COMMA_OR_GROUP = auto()  # 1,234


def parse_numeral(text: str) -> tuple[float, NumberStyle] | None:
    """Return the value and style of `text`, or None. A single separator is parsed as the decimal one."""
    text = (text if text.isascii() else text.translate(ASCII_EQUIVALENTS)).lower()
    match = NUMERAL.fullmatch(text)
    if match is None:
        if non_finite := NOT_FINITE.fullmatch(text):
            return float(f"{non_finite[1]}inf") if non_finite[2] else math.nan, NumberStyle.NEUTRAL
        return (NAMED_VALUES[text], NumberStyle.NEUTRAL) if text in NAMED_VALUES else None
    sign, integer_part, groups, group_separator, decimal_separator, fraction, exponent = match.groups("")
    if group_separator == ",":
        style = NumberStyle.COMMA_GROUPS
    elif group_separator == ".":
        style = NumberStyle.COMMA
    elif not decimal_separator:
        style = NumberStyle.NEUTRAL
    elif len(fraction) == 3 and 0 < len(integer_part) <= 3 and integer_part[0] != "0" and not exponent:
        style = NumberStyle.POINT_OR_GROUP if decimal_separator == "." else NumberStyle.COMMA_OR_GROUP
    else:
        style = NumberStyle.POINT if decimal_separator == "." else NumberStyle.COMMA
    digits = integer_part or groups.replace(group_separator, "")
    return float(f"{sign}{digits}.{fraction}e{exponent or 0}"), style


def has_decimal_commas(cells: Iterable[str]) -> bool:
    """Return whether more of `cells` have an unambiguous decimal comma than a decimal point."""
    styles = [numeral[1] for numeral in map(parse_numeral, cells) if numeral]
    point_count = styles.count(NumberStyle.POINT) + styles.count(NumberStyle.COMMA_GROUPS)
    return styles.count(NumberStyle.COMMA) > point_count


class MissingMarkers:
    """The spec's missing-value markers. `-99` also matches `-99.0`."""

    def __init__(self, texts: Collection[str]) -> None:
        self.texts = {text.strip() for text in texts}
        self.values = [numeral[0] for numeral in map(parse_numeral, self.texts) if numeral]

    def is_missing(self, text: str) -> bool:
        numeral = parse_numeral(text) if self.values else None
        return text in self.texts or (numeral is not None and numeral[0] in self.values)


@dataclass(frozen=True)
class ParsedNumbers:
    values: NDArray[np.float64]  # NaN where missing or invalid
    invalid_mask: NDArray[np.bool_]


def parse_numbers(cells: Cells, markers: MissingMarkers, has_decimal_comma: bool) -> ParsedNumbers:
    values = cells.to_floats()
    if values is None:
        codes, texts = cells.factorise_texts()
        distinct_numbers = _parse_texts(texts, markers, has_decimal_comma)
        return ParsedNumbers(distinct_numbers.values[codes], distinct_numbers.invalid_mask[codes])
    if markers.values:
        values = np.where(np.isin(values, markers.values), np.nan, values)
    return ParsedNumbers(values, np.zeros(len(values), dtype=bool))


def _parse_texts(texts: list[str], markers: MissingMarkers, has_decimal_comma: bool) -> ParsedNumbers:
    missing_mask = [text in MISSING_TEXTS or markers.is_missing(text) for text in texts]
    numerals = [None if missing_mask[index] else parse_numeral(text) for index, text in enumerate(texts)]
    styles = {numeral[1] for numeral in numerals if numeral}
    ambiguous_styles = _find_ambiguous_styles(styles, has_decimal_comma)
    values, invalid_mask = np.full(len(texts), np.nan), ~np.array(missing_mask, dtype=bool)
    for index, numeral in enumerate(numerals):
        if numeral is not None and numeral[1] not in ambiguous_styles:
            value, style = numeral
            is_grouped = style is NumberStyle.COMMA_OR_GROUP and NumberStyle.COMMA_GROUPS in styles
            values[index], invalid_mask[index] = round(value * 1000) if is_grouped else value, False
    values[np.isin(values, markers.values)] = np.nan
    return ParsedNumbers(values, invalid_mask)


def _find_ambiguous_styles(styles: set[NumberStyle], has_decimal_comma: bool) -> set[NumberStyle]:
    """Return the styles that are ambiguous in a column that contains all of `styles`."""
    point_styles = {NumberStyle.POINT, NumberStyle.COMMA_GROUPS}
    has_points = bool(styles & point_styles)
    if has_points and NumberStyle.COMMA in styles:
        conflicts = point_styles | {NumberStyle.POINT_OR_GROUP} if has_decimal_comma else {NumberStyle.COMMA}
        return conflicts | {NumberStyle.COMMA_OR_GROUP}
    if has_points:
        return set() if NumberStyle.COMMA_GROUPS in styles else {NumberStyle.COMMA_OR_GROUP}
    if has_decimal_comma or NumberStyle.COMMA in styles:
        return {NumberStyle.POINT_OR_GROUP}
    return {NumberStyle.COMMA_OR_GROUP}


def explain_invalid_number(text: str) -> tuple[str, str]:
    """Return the reason that `parse_numbers` rejected `text`, as a sentence predicate, and a hint."""
    if text == UNCALCULATED:
        return "is a formula with no saved result", "open the workbook in a spreadsheet program, and save it"
    if text == MERGED:
        return "is part of a merged cell", "unmerge the cells, and give each row a value"
    if SPREADSHEET_ERROR.fullmatch(text):
        return "is a formula error, not a number or a label", "fix it, or list it under `missing:`"
    numeral = parse_numeral(text)
    if numeral is None:
        return "is not a number", _get_text_hint(text)
    if numeral[1] in (NumberStyle.COMMA_OR_GROUP, NumberStyle.POINT_OR_GROUP):
        mark = "comma" if "," in text else "point"
        return f"is ambiguous: its {mark} may be a decimal {mark} or a thousands separator", SEPARATOR_HINT
    return "mixes decimal commas with decimal points in one column", "use one decimal separator"


def _get_text_hint(text: str) -> str:
    if text[0] in "<>≤≥":
        return "write only the number, and flag limits in a column for `is_upper_limit` or `is_lower_limit`"
    if re.fullmatch(r"[\d.,' +-]*\d[\d.,' ]*", text) and "," in text:
        return SEPARATOR_HINT
    if text[0] in "[{":
        return "a cell must contain one value: use a separate column for each element"
    if re.match(r"\d{4}-\d\d-\d\d|\d+:\d\d", text):
        return "a date or a time can be a label; for a number, add a column of days or seconds"
    if re.fullmatch(r"\([\d.,]+\)|[\d.,]+-", text):
        return "write a negative number with a leading minus sign"
    if any(map(str.isdigit, text)) and not text.startswith("#"):
        return "write only the number, with no unit or other symbol"
    return "if it marks a missing value, list it under the table's `missing:`"
