"""Parses labels as dates and times."""

import re
from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta

# A timestamp is an integer: nanoseconds * RESOLUTIONS + resolution, so `2024Q1` differs from `Jan 2024`.
RESOLUTIONS = 4
QUARTER, MONTH, DAY = range(3)
TICKS_PER_SECOND = 10**9 * RESOLUTIONS

MONTH_NAME = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
DATE_LIKE = re.compile(
    rf"\d+[-/.]\d+[-/.]\d|^\d\d?[ _]\d\d?[ _]\d{{4}}|^[1-4]q\d\d|^\d\d?\s?[ap]\.?m|"
    rf"\d{{4}}[-/ ]?[mqw]\d|\d{{4}}[-/]\d|\d[-/]\d{{4}}|\d:\d\d|^\d{{8}}t\d|^q\d\D+\d"
    rf"|(?<![a-z])({MONTH_NAME})[a-z]*\W*\d|\d\W*({MONTH_NAME})",
    re.IGNORECASE,
)
TIME = (
    r"(?P<hour>\d\d?)(?::(?P<minute>[0-5]\d)(?::(?P<second>[0-5]\d|60)(?:[.,](?P<fraction>\d{1,9}))?)?"
    r"|(?=\ ?[ap]\.?m))\s?(?:(?P<half>[ap])\.?m\.?)?"
    r"\s?(?:z|utc|gmt)?(?:(?P<sign>[+-])(?P<hours>\d\d?):?(?P<minutes>\d\d)?)?"
)
TIME_START = re.compile(r"(?:^|[\sT_])(?=\d\d?(?::\d\d|\s?[aApP]\.?[mM]))")
TIME_DIRECTIVES = re.compile(r",?[ T_]%[HI]:%M(:%S)?(.%f)? ?(%p)? ?(%z|%Z|Z)?$")
PADDED_ISO = re.compile(r"\d{4}-\d\d(-\d\d([T ]\d\d:\d\d(:\d\d(\.\d+)?)?(?P<offset>Z|[+-]\d\d:\d\d)?)?)?")
ZERO_DIGITS = str.maketrans("123456789", "0" * 9)

# Substitutions that reduce a date to fields separated by single spaces, with abbreviated month names.
SIMPLIFICATIONS = (
    (r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*\W+|(?<=\d)(st|nd|rd|th)\b|\b(of|at)\b", ""),
    (
        r"(sept|january|february|march|april|june|july|august|(sept|nov|dec)ember|october)\b",
        lambda m: m[0][:3],
    ),
    (r"^(?:q([1-4]) |([1-4])q ?)(\d\d|\d{4})$", r"q\1\2-\3"),  # `Q1 24`, `1Q24`
    (r"^([a-z]{3}|q\d)\s?[-'’](\d\d)$", r"\1 '\2"),  # spreadsheets write a month as `Jan-24`
    (r"[-/.,_\s]+|(?<=\d)(?=[a-z])|(?<=[a-z]{3})(?=\d)", " "),
)
UNAMBIGUOUS_FORMATS = (
    *("%Y %m %d", "%d %b %Y", "%b %d %Y", "%Y %b %d", "%d %b %y", "%b %d %y", "%G w%V %u", "%Y%m%d t%H%M%S"),
    *("%Y %m", "%Y m%m", "%m %Y", "%b %Y", "%Y %b", "%b '%y", "%Y q%m", "q%m %Y", "q%m '%y"),
)
DAY_FIRST, MONTH_FIRST, YEAR_FIRST = "day first", "month first", "year first"
FIELD_ORDERS = {
    DAY_FIRST: ("%d %m %Y", "%d %m %y"),
    MONTH_FIRST: ("%m %d %Y", "%m %d %y"),
    YEAR_FIRST: ("%y %m %d",),
}


class DateLabels(list[str]):
    """Labels from a table that has a `date_format`."""

    def __init__(self, labels: Iterable[str], date_format: str) -> None:
        super().__init__(labels)
        self.date_format = date_format


def get_date_format(labels: Sequence[str]) -> str | None:
    return labels.date_format if isinstance(labels, DateLabels) else None


def attach_date_format(labels: list[str], date_format: str | None) -> list[str]:
    return DateLabels(labels, date_format) if date_format else labels


def is_date_format(date_format: str) -> bool:
    """Return whether `strptime` parses the output of `strftime` for `date_format`."""
    example = datetime.fromisoformat("2024-11-23T14:35:46Z")
    try:
        datetime.strptime(example.strftime(date_format), date_format)
    except ValueError, re.PatternError:
        return False
    return "%" in date_format


def has_uniform_layout(labels: Sequence[str]) -> bool:
    """Return whether `labels` differ only in the values of their digits."""
    layout = labels[0].translate(ZERO_DIGITS) + "\n"
    return ("\n".join(labels) + "\n").translate(ZERO_DIGITS) == layout * len(labels)


def is_uniform_iso(labels: Sequence[str]) -> bool:
    """Return whether `labels` are padded ISO 8601 with one layout and offset, so sortable as text."""
    match = PADDED_ISO.fullmatch(labels[0]) if labels else None
    if match is None or not has_uniform_layout(labels):
        return False
    return not match["offset"] or all(label.endswith(match["offset"]) for label in labels)


def parse_dates(labels: Sequence[str]) -> dict[str, list[int]]:
    """Return the timestamps of `labels` for each field order that parses all of them, if any."""
    date_format = get_date_format(labels)
    if not labels or not (date_format or DATE_LIKE.search(labels[0])):
        return {}
    return _parse_labels(labels, date_format) if _parse_labels(labels[:1], date_format) else {}


def pair_timestamps(left: Sequence[str], right: Sequence[str]) -> list[tuple[list[int], list[int]]]:
    """Pair the timestamps of `left` and `right` by common field order, or else in all combinations."""
    left_times = parse_dates(left)
    right_times = parse_dates(right) if left_times else {}
    common_pairs = [(left_times[order], right_times[order]) for order in left_times if order in right_times]
    return common_pairs or [(a, b) for a in left_times.values() for b in right_times.values()]


def _parse_labels(labels: Sequence[str], date_format: str | None) -> dict[str, list[int]]:
    """Parse the dates and the times of `labels` separately, as each has few distinct values."""
    dates, times = [], []
    for label in labels:
        time_match = TIME_START.search(label)
        dates.append(label[: time_match.start()] if time_match else label)
        times.append(label[time_match.end() :] if time_match else "")
    offsets = {time: _parse_time(time) for time in set(times)}
    valid_offsets = {time: offset for time, offset in offsets.items() if offset is not None}
    if date_format and (len(valid_offsets) < len(offsets) or not dates[0]):
        timestamps = _parse_format({label: label for label in labels}, date_format)
        if len(timestamps) == len(set(labels)):
            return {date_format: [timestamps[label] for label in labels]}
    if len(valid_offsets) < len(offsets):
        return {}
    return {
        order: [days[date] + valid_offsets[time] for date, time in zip(dates, times, strict=True)]
        for order, days in _parse_days(set(dates), date_format).items()
    }


def _parse_time(time: str) -> int | None:
    """Return the offset of `time` from midnight UTC in timestamp units, or None if it is invalid."""
    match = re.fullmatch(TIME, time, re.IGNORECASE)
    if match is None:
        return None if time else 0
    hour, minute, second, fraction, meridiem, sign, offset_hours, offset_minutes = match.groups("")
    if int(hour) > (12 if meridiem else 24):
        return None
    hour_of_day = int(hour) % 12 + 12 * (meridiem in "pP") if meridiem else int(hour)
    utc_offset = (int(offset_hours or 0) * 60 + int(offset_minutes or 0)) * (-1 if sign == "-" else 1)
    seconds = (hour_of_day * 60 + int(minute or 0) - utc_offset) * 60 + int(second or 0)
    return seconds * TICKS_PER_SECOND + int(fraction.ljust(9, "0")) * RESOLUTIONS


def _parse_days(dates: set[str], date_format: str | None) -> dict[str, dict[str, int]]:
    if dates == {""}:  # times of day
        return {"": {"": 0}}
    explicit_days = {}
    if date_format:
        day_format = TIME_DIRECTIVES.sub("", date_format)
        explicit_days = _parse_format({date: date.rstrip(",") for date in dates}, day_format)
    unparsed_dates = {date: _simplify_date(date) for date in dates - explicit_days.keys()}
    days = _parse_formats(unparsed_dates, UNAMBIGUOUS_FORMATS)
    if days is not None:
        return {date_format or "": explicit_days | days}
    if date_format:
        return {}
    orders = {}
    for order, formats in FIELD_ORDERS.items():
        if (days := _parse_formats(unparsed_dates, (*formats, *UNAMBIGUOUS_FORMATS))) is not None:
            orders[order] = days
    # Most `15/01/24` dates also parse with the year first, but then span decades.
    spans = {order: max(days.values()) - min(days.values()) for order, days in orders.items()}
    if len(orders) > 1 and min(spans, key=spans.__getitem__) != YEAR_FIRST:
        orders.pop(YEAR_FIRST, None)
    return orders


def _simplify_date(date: str) -> str:
    date = date.lower()
    for pattern, replacement in SIMPLIFICATIONS:
        date = re.sub(pattern, replacement, date)
    return date.strip()


def _parse_formats(dates: dict[str, str], formats: Sequence[str]) -> dict[str, int] | None:
    """Parse each value of `dates` with any of `formats`; return None if a value matches none."""
    timestamps: dict[str, int] = {}
    while dates:
        key = next(iter(dates))
        date_format = next((entry for entry in formats if _parse_format({key: dates[key]}, entry)), None)
        if date_format is None:
            return None
        timestamps |= _parse_format(dates, date_format)
        dates = {key: date for key, date in dates.items() if key not in timestamps}
    return timestamps


def _parse_format(dates: dict[str, str], date_format: str) -> dict[str, int]:
    """Return the timestamp for each key of `dates` whose value matches `date_format`."""
    resolution = QUARTER if "q%m" in date_format else DAY if re.search("%[djuw]", date_format) else MONTH
    timestamps = {}
    for key, date in dates.items():
        try:
            date_time = datetime.strptime(date, date_format)
            if resolution == QUARTER:
                date_time = date_time.replace(month=3 * date_time.month - 2)
        except ValueError:
            continue
        elapsed_time = date_time.replace(tzinfo=None) - datetime.min - (date_time.utcoffset() or timedelta())
        timestamps[key] = elapsed_time // timedelta(microseconds=1) * 1000 * RESOLUTIONS + resolution
    return timestamps
