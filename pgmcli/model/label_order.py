"""Checks that the order of a plate's labels is reliable, for the operations that depend on it."""

import json
import math
import re
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from pgmcli.dates import DateLabels, get_date_format, has_uniform_layout, is_uniform_iso, parse_dates
from pgmcli.errors import InputError, Location, format_names
from pgmcli.labels import NUMBER, IntegerLabels
from pgmcli.model.plates import Plate

MAX_LISTED_LABELS = 120
DATE_FORMAT_HINT = (
    'add `date_format: "%d/%m/%Y"` or `date_format: "%m/%d/%Y"` to the table, as the dates are written'
)
# Words that have a conventional order. `|` separates synonyms.
WORD_SEQUENCES = [
    {word: rank for rank, synonyms in enumerate(sequence.split()) for word in synonyms.split("|")}
    for sequence in (
        "jan|january feb|february mar|march apr|april may jun|june jul|july aug|august sep|sept|september "
        "oct|october nov|november dec|december",
        "mo|mon|monday tu|tue|tues|tuesday we|wed|wednesday th|thu|thur|thurs|thursday fr|fri|friday "
        "sa|sat|saturday su|sun|sunday",
        "januar|janvier|enero februar|février|febrero märz|mars|marzo april|avril|abril mai|mayo "
        "juni|juin|junio juli|juillet|julio august|août|agosto september|septembre|septiembre "
        "oktober|octobre|octubre november|novembre|noviembre dezember|décembre|diciembre",
        "spring summer autumn|fall winter",
        "none low|mild|small medium|mid|middle|moderate high|severe|large",
        "i ii iii iv v vi vii viii ix x xi xii",
        "zero one|first two|second three|third four|fourth five|fifth six|sixth seven|seventh eight|eighth "
        "nine|ninth ten|tenth",
        "screening pre|before|baseline|early|pretest during|mid|middle post|after|late|posttest followup",
        "dawn morning noon|midday afternoon evening|dusk night",
        "never rarely|seldom sometimes|occasionally often|frequently usually always",
        "disagree neutral|neither agree",
        "poor|bad fair|average good excellent",
    )
]
# Seconds in each unit, so that `30 min` precedes `1 h`.
UNIT_SECONDS = {"s sec second": 1, "min minute": 60, "h hr hour": 3600, "d day": 86400, "w wk week": 604_800}
UNIT_SECONDS |= {"mo month": 2_629_800, "y yr year": 31_557_600}  # 30.4375 and 365.25 days
DURATION_UNITS = {unit: seconds for units, seconds in UNIT_SECONDS.items() for unit in units.split()}
DURATION_UNITS |= {f"{unit}s": seconds for unit, seconds in DURATION_UNITS.items()}
# Two or three fields that may be a date with the most significant field last: `15/01`, `12/23`, `15012024`.
PARTIAL_DATE = re.compile(
    r"([0-3]\d)[/.]([0-3]\d)\.|([0-3]?\d)/(\d\d?)|(0[1-9]|1[0-2])\.((?:19|20)\d\d)"
    r"|([0-3]\d)([0-3]\d)((?:19|20)\d\d)"
)
BOUND = re.compile(
    r"(?:(?P<upper>[<≤]=?|under|below|less than|up to)|[>≥]=?|over|above|more than)\s*(?=\W?\d)", re.I
)
TOKEN = re.compile(r"((?:(?<![\w.)\]%])-)?(?:\d+(?:\.\d+)?(?:e[+-]\d+)?|\b[iI]nf\b))|([^\W\d_]+)")
NEGATIVE = re.compile(r"(?<![\w.)\]%])[-−]\d|\de-\d")
THOUSANDS_SEPARATOR = re.compile(r"(?<=\d),(?=\d{3}(?!\d))")
YEAR = re.compile(r"(?<![\d.])(?:19|20)\d\d(?!\d)|(?<=FY)\d\d(?!\d)")
YEAR_LAST_DATE = re.compile(
    r"^\d\d?(([-/.])\d\d?\2\d{2,4}|\W+[^\W\d]{3,}\W+(19|20)\d\d)(?!\d)"
    r"|(?<!\d)\d\d?([-/.])\d\d?\4(19|20)\d\d(?!\d)"
)


def require_order(
    plate: Plate, operation: str, location: Location, group_codes: NDArray[np.intp] | None = None
) -> None:
    """Reject `operation` unless the data determine the order of `plate`, within each group."""
    origin, labels = plate.order_origin, plate.labels
    if origin is None or isinstance(labels, IntegerLabels) or len(labels) < 2:
        return
    prefix = f"{operation} depends on the order of `{plate.name}`"
    if not origin.is_sorted:
        _require_chronological_rows(labels, origin.plate_name, prefix, location, group_codes)
    elif origin.categories:
        ranks = {category: rank for rank, category in enumerate(origin.categories)}
        expected_order = sorted(labels, key=lambda label: ranks.get(label, len(ranks)))
        prefix += ", but it ignores the order of the column's categories"
        _require_equal_order(labels, expected_order, origin.plate_name, prefix, location)
    elif is_uniform_iso(labels):
        return
    elif timestamps := parse_dates(labels):
        for values in timestamps.values():
            if index_pair := next(((i, i + 1) for i, (a, b) in enumerate(pairwise(values)) if a >= b), None):
                raise make_ambiguous_date_error(prefix, [labels[index] for index in index_pair], location)
    elif all(map(PARTIAL_DATE.fullmatch, labels)):
        _require_consistent_fields(labels, prefix, location)
    elif not all(map(NUMBER.fullmatch, labels)):
        _require_natural_order(labels, origin.plate_name, prefix, location)


def make_ambiguous_date_error(prefix: str, dates: Sequence[str], location: Location | None) -> InputError:
    message = f"{prefix}, but the order of day and month is ambiguous in {format_names(dates)}"
    return InputError(message, location, DATE_FORMAT_HINT)


def _require_chronological_rows(
    keys: Sequence[str],
    table_name: str,
    prefix: str,
    location: Location,
    group_codes: NDArray[np.intp] | None,
) -> None:
    codes = np.zeros(len(keys), np.intp) if group_codes is None else group_codes
    row_order = np.argsort(codes, kind="stable")
    is_same_group = codes[row_order[:-1]] == codes[row_order[1:]]
    sort_keys = {"": keys} if is_uniform_iso(keys) else parse_dates(keys)
    inversions = []
    for values in sort_keys.values():
        ordered_keys = np.array(values, dtype=object)[row_order]
        inversions.append(np.flatnonzero((ordered_keys[:-1] >= ordered_keys[1:]) & is_same_group))
    if inversions and all(map(len, inversions)):
        index = min(inversions, key=len)[0]
        message = f"{prefix}, but the keys of `{table_name}` are not in chronological order: "
        message += f"`{keys[row_order[index + 1]]}` follows `{keys[row_order[index]]}`"
        hint = "sort the rows by date, use a `levels` plate of the dates, or remove `key` to use file order"
        raise InputError(message, location, hint)


def _require_consistent_fields(labels: Sequence[str], prefix: str, location: Location) -> None:
    """Reject `labels` unless they ascend regardless of which field is the most significant."""
    fields = [[int(x) for x in match.groups() if x] for match in map(PARTIAL_DATE.fullmatch, labels) if match]
    for index, (a, b) in enumerate(pairwise(fields)):
        if a > b or a[::-1] > b[::-1] or a[-1:] + a[:-1] > b[-1:] + b[:-1]:
            message = f"{prefix}, but {format_names(labels[index : index + 2])} may be dates in another order"
            hint = 'add a `date_format` such as "%m/%y" or "%d%m%Y" to the table, '
            hint += "or write the plate as a list"
            raise InputError(message, location, hint)


def _require_natural_order(labels: Sequence[str], plate_name: str, prefix: str, location: Location) -> None:
    if date := next(filter(YEAR_LAST_DATE.search, labels), None):
        date_format = get_date_format(labels)
        single_labels = (DateLabels([label], date_format) if date_format else [label] for label in labels)
        invalid_label = next((label[0] for label in single_labels if not parse_dates(label)), None)
        if invalid_label is None:
            cause, hint = "mix day-first and month-first dates", "write every date in one format"
        else:
            cause = f"include `{invalid_label}`, which is not a date"
            cause += f" in `{date_format}`" if date_format else ""
            hint = "correct the label, list it under `missing`, set `date_format`, "
            hint += "or write the plate as a list"
        raise InputError(f"{prefix}, but its labels, such as `{date}`, {cause}", location, hint)
    if has_uniform_layout(labels) and not YEAR.search(labels[0]) and not NEGATIVE.search(labels[0]):
        return  # zero-padded identifiers already sort correctly, and can be numerous
    prefix += ", but its labels sort as text"
    _require_equal_order(labels, sort_naturally(labels), plate_name, prefix, location)


def _require_equal_order(
    labels: Sequence[str], expected_order: Sequence[str], plate_name: str, prefix: str, location: Location
) -> None:
    if mismatch := next(((a, b) for a, b in zip(labels, expected_order, strict=True) if a != b), None):
        items = [_quote_label(label) for label in expected_order[:MAX_LISTED_LABELS]]
        items += ["..."] * (len(expected_order) > MAX_LISTED_LABELS)
        example = f"{plate_name}: [{', '.join(items)}]"
        hint = f"list the labels in the intended order under `plates`, as in `{example}`"
        raise InputError(f"{prefix}, which sorts `{mismatch[1]}` after `{mismatch[0]}`", location, hint)


def _quote_label(label: str) -> str:
    return label if re.fullmatch(r"\w([\w.+ /-]*[\w+])?", label) else json.dumps(label, ensure_ascii=False)


def _parse_duration(label: str) -> tuple[float] | None:
    """Return the duration in seconds of a `label` such as `6 months` or `week 2`, as a sort key."""
    tokens = TOKEN.findall(label.lower())
    if len(tokens) != 2 or BOUND.match(label):
        return None
    number, unit = (tokens[0][0], tokens[1][1]) if tokens[0][0] else (tokens[1][0], tokens[0][1])
    if not number or unit not in DURATION_UNITS or (len(unit) == 1 and not tokens[0][0]):
        return None  # `S1` and `D2` are identifiers
    return (float(number) * DURATION_UNITS[unit],)


def sort_naturally(labels: Sequence[str]) -> list[str]:
    """Sort `labels` by year, embedded numbers and `WORD_SEQUENCES`, and otherwise as text."""
    non_na_labels = [label for label in labels if label != "NA"]

    def list_words(label: str) -> list[str]:
        return [word for _, word in TOKEN.findall(label.lower())]

    if all(durations := list(map(_parse_duration, labels))):
        return [label for _, label in sorted(zip(durations, labels, strict=True))]
    label_words = list(map(list_words, non_na_labels))
    max_unranked = len(non_na_labels) > 3  # such as `Total` or `unknown`
    matches = (s for s in WORD_SEQUENCES if sum(map(s.keys().isdisjoint, label_words)) <= max_unranked)
    ranks: dict[str, int] = next(matches, {})
    has_years = all(map(YEAR.search, non_na_labels))

    def make_key(label: str) -> list[tuple[int, float | str]]:
        bound = BOUND.match(label)
        text = (label[bound.end() :] if bound else label).replace("−", "-")
        text = text if text[:1] in "([" else THOUSANDS_SEPARATOR.sub("", text)
        key: list[tuple[int, float | str]] = [
            (0, float(number)) if number else (0, ranks[word.lower()]) if word.lower() in ranks else (1, word)
            for number, word in TOKEN.findall(text)
        ]
        if bound:  # `<5` precedes `5-9`, and `>5` follows it
            key.insert(1, (0, -math.inf) if bound["upper"] else (2, 0))
        if ranks is WORD_SEQUENCES[0]:  # the month precedes the day
            key[:0] = [(0, ranks[word]) for word in list_words(label) if word in ranks][:1] or [(2, 0)]
        if has_years:
            key.insert(0, (0, int(year[0]) if (year := YEAR.search(label)) else math.inf))
        return key

    return sorted(labels, key=make_key)
