import pytest

from pgmcli.dates import DateLabels, parse_dates
from pgmcli.labels import AMBIGUOUS_DATE, find_labels, make_levels

SORTED_DATES = [
    "2023-12-31|2024-01-05|2024-10-01",
    "2024-1-5|2024-1-12|2024-2-1|2024-10-1",
    "2024/1/5|2024/1/12|2024/10/1",
    "12/15/2023|1/15/2024|2/1/2024|10/15/2024",
    "31.12.2023|15.01.2024|01.02.2024",
    "31/12/23|15/01/24|01/02/24",
    "1/1/2024|2/1/2024|10/1/2024",
    "31-Dec-23|15-Jan-24|1-Feb-24",
    "31DEC2023|15JAN2024|01FEB2024",
    "Dec 31, 2023|Jan 15, 2024|Sept. 1, 2024",
    "Sunday, 31st December 2023|Monday, 15th January 2024|Thursday, 1st August 2024",
    "Dec 2023|Jan 2024|February 2024",
    "Dec-23|Jan-24|Feb-24",
    "12/2023|1/2024|10/2024",
    "2024M2|2024M10",
    "2023Q4|2024-Q1|2024 Q2",
    "Q4 2023|Q1 2024",
    "Q4 23|Q1 24",
    "4Q23|1Q24|2Q2024",
    "15 01 2024|03 02 2024",
    "15_01_2024|03_02_2024",
    "11 AM|12 PM|1 PM",
    "1/15/2024 12:30 AM|1/15/2024 9:00 AM|1/15/2024 12:00 PM|1/15/2024 1:05 PM",
    "Jan 15, 2024, 9 am|Jan 15, 2024, 10 am|Jan 15, 2024 at 1:00 p.m.",
    "2024-10-27T02:30:00+02:00|2024-10-27T02:15:00+01:00|2024-10-27T01:20:00Z",
    "2024-10-27 02:30:00+02:00|2024-10-27 02:15:00+01:00",
    "2024-1-5 9:00:00.000000001|2024-1-5 9:00:00.000000002|2024-1-5 10:00",
    "9:30|10:00|23:59:59",
    "2023-12-31|1/15/2024|2024-02-01",
]


@pytest.mark.parametrize("joined_labels", SORTED_DATES)
def test_dates_sort_chronologically(joined_labels):
    dates = joined_labels.split("|")
    assert make_levels(reversed(dates), None) == (dates, {})
    assert all(timestamps == sorted(timestamps) for timestamps in parse_dates(dates).values())
    assert parse_dates(dates)


@pytest.mark.parametrize(
    "joined_labels", ["5-9|10-14", "May|June", "2019-20|2020-21", "1:10|1:100", "2/30/2024", "7|8"]
)
def test_non_date_labels_are_not_parsed(joined_labels):
    assert parse_dates(joined_labels.split("|")) == {}


@pytest.mark.parametrize(
    ("date_format", "joined_labels"),
    [
        ("%d/%m/%Y", "2/1/2024|1/2/2024"),
        ("%m/%d/%Y", "1/2/2024|2/1/2024"),
        ("%d/%m/%Y", "2/1/2024 9:00|2/1/2024 10:00|1/2/2024 8:00"),
        ("%d/%m/%Y %H:%M", "2/1/2024 9:00|1/2/2024 8:00"),
        ("%H:%M %d/%m/%Y", "9:00 2/1/2024|8:00 1/2/2024"),
        ("%d%m%Y", "15012024|01022024"),
        ("%y/%m/%d", "24/01/15|24/02/01"),
    ],
)
def test_date_format_determines_level_order(date_format, joined_labels):
    dates = joined_labels.split("|")
    assert make_levels(reversed(dates), date_format)[0] == dates


def test_equivalent_date_strings_merge_into_one_level():
    levels, aliases = make_levels(["1/15/2024", "01/15/2024", "2024-01-16"], None)
    assert (levels, aliases) == (["01/15/2024", "2024-01-16"], {"1/15/2024": "01/15/2024"})
    assert len(make_levels(["2024Q1", "Jan 2024", "2024-01-01"], None)[0]) == 3


@pytest.mark.parametrize(
    ("query", "labels", "expected"),
    [
        ("7.0", ["6", "7"], 1),
        ("7", ["007"], -1),
        ("007", ["7"], -1),
        ("7.0", ["007", "7"], 1),
        ("9007199254740993", ["9007199254740992"], -1),
        ("Zu\u0308rich", ["Z\xfcrich"], 0),
        ("2024-01-15", ["1/14/2024", "1/15/2024"], 1),
        ("01/02/2024", ["1/2/2024", "2/1/2024"], 0),
        ("2024-01-02", ["1/2/2024", "2/1/2024"], AMBIGUOUS_DATE),
        ("2024-01-02", DateLabels(["1/2/2024", "2/1/2024"], "%d/%m/%Y"), 1),
    ],
)
def test_label_lookup_returns_expected_index(query, labels, expected):
    assert find_labels([query], labels) == [expected]


def test_durations_match_across_storage_units():
    labels = ["3600000000 microsecon", "7200 seconds", "5 ms"]
    assert find_labels(["7200000 ms", "3600000000000 ns", "5 s"], labels) == [1, 0, -1]
