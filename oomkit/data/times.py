"""Dates and times of day in their usual spellings, as numbers that order them."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_NUMERIC = "%Y %m %d", "%d %m %Y", "%m %d %Y", "%d %m %y", "%m %d %y", "%y %m %d", "%Y %m", "%m %Y"
_NAMED = "%d %b %Y", "%b %d %Y", "%Y %b %d", "%d %b %y", "%b %d %y", "%b %Y", "%b %y", "%Y %b"
_PATTERNS = *_NUMERIC, *_NAMED, *(pattern.replace("%b", "%B") for pattern in _NAMED)
_DATE_AND_CLOCK = (
    r"(?i)^(?P<date>.*?)"
    r"(?:"
    r"(?:^|[T ,:_]+)(?P<hour>\d?\d):(?P<minute>\d\d)(?::(?P<second>\d\d(?:[.,]\d+)?))?"
    r" ?(?P<am_pm>[ap]m)?"
    r" ?(?:Z|UTC|GMT)?(?:(?P<zone_hours>[-+]\d\d):?(?P<zone_minutes>\d\d)?)?(?: UTC)?"
    r"(?P<year> \d{4})?"  # as in `Tue Mar 02 00:05:09 +0000 2021`
    r")?$"
)
_DATES_LIKE_NUMBERS = {  # each pattern, with the shape of its dates
    "%m.%Y": r"\d\d?\.\d{4}",
    "%Y.%m": r"\d{4}\.\d\d?",
    "%d.%m": r"\d\d\.\d\d",
    "%d%m%Y": r"\d{3,4}(19|20)\d\d",
    "%m%d%Y": r"\d{3,4}(19|20)\d\d",
}
_WEEKDAY = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*", re.IGNORECASE)


def is_time_of_day(cell: str) -> bool:
    """Tell whether a cell starts with hours and minutes, and so with no date."""
    return re.match(r"\d?\d:\d\d", cell) is not None


def iso_times(cells: pa.Array) -> np.ndarray | None:
    """Return nanoseconds, if all the cells are in ISO 8601. This is the quick way, and serves most logs."""
    if len(cells) and cells[0].as_py().endswith(" UTC"):
        cells = pc.replace_substring(cells, " UTC", "Z")
    for kind in (pa.timestamp("ns"), pa.timestamp("ns", "UTC")):
        with suppress(pa.ArrowInvalid):
            cells[:1].cast(kind)  # most columns of another kind fail here, at no cost
            return cells.cast(kind).cast(pa.int64()).to_numpy()
    return None


def reordering_patterns(cells: pa.Array, numbers: np.ndarray) -> list[str]:
    """Return the date patterns that fit all of these numbers, such as `12.2019`, and put them in another order."""
    patterns = []
    for pattern, shape in _DATES_LIKE_NUMBERS.items():
        if not _may_be_dates(cells, pattern, shape):
            continue
        (seconds,) = parse_dates(cells, pattern).values()
        if np.isnan(seconds).any():
            continue
        by_date = numbers[np.argsort(seconds)]
        if (np.diff(by_date) < 0).any():
            patterns.append(pattern)
    return patterns


def _may_be_dates(cells: pa.Array, pattern: str, shape: str) -> bool:
    """Rule out most columns before all of their cells are parsed."""
    if not re.fullmatch(shape, cells[0].as_py()):
        return False
    if not pc.all(pc.match_substring_regex(cells, f"^{shape}$")).as_py():
        return False
    return not np.isnan(_strptime(cells[:100].to_pylist(), pattern)).any()


def parse_dates(cells: pa.Array, pattern: str | None = None) -> dict[str, np.ndarray]:
    """Return the cells' seconds under each date pattern that reads the most of them, with NaN for the other cells.

    A `strptime` pattern of the date, or of the whole time, takes the place of the usual ones.
    """
    parts = pc.extract_regex(pc.replace_substring(cells, "\n", " "), _DATE_AND_CLOCK)
    clock = _seconds_of_day(parts)
    dates = pc.binary_join_element_wise(parts.field("date"), parts.field("year"), pa.scalar("", cells.type))
    encoded = dates.dictionary_encode()  # a log has few days, and each is parsed once
    days = [_normalised(date) for date in encoded.dictionary.to_pylist()]
    if days == [""]:  # times of day alone
        return {"": np.where(pc.equal(parts.field("hour"), ""), np.nan, clock)}

    def seconds_under(date_pattern: str) -> np.ndarray:
        midnights = _strptime(days, _normalised(date_pattern))
        return midnights[encoded.indices.to_numpy()] + clock

    if pattern:
        date_pattern = re.split(r"[T ,:_]*%[HI]", pattern)[0]
        seconds = seconds_under(date_pattern)
        if np.isnan(seconds).all():  # the clock too is spelled in a way of its own
            return {pattern: _strptime(cells.to_pylist(), pattern)}
        return {date_pattern: seconds}
    parsed = {candidate: seconds_under(candidate) for candidate in _likely_patterns(days)}
    failures = {candidate: np.isnan(seconds).sum() for candidate, seconds in parsed.items()}
    fewest = min(failures.values())
    return {candidate: seconds for candidate, seconds in parsed.items() if failures[candidate] == fewest}


def pattern_in_words(pattern: str) -> str:
    """Return `day, month, year` for `%d/%m/%Y`."""
    words = {"d": "day", "y": "year"}
    return ", ".join(words.get(code.lower(), "month") for code in re.findall(r"%(\w)", pattern))


def _likely_patterns(dates: list[str]) -> list[str]:
    """Return the usual patterns that read any of a sample of the dates, and at least one."""
    sample = dates[:: len(dates) // 20 + 1]
    likely = [pattern for pattern in _PATTERNS if not np.isnan(_strptime(sample, pattern)).all()]
    return likely or [_PATTERNS[0]]


def _normalised(date: str) -> str:
    """Return a date, or its pattern, without a weekday and with spaces for its punctuation."""
    date = _WEEKDAY.sub("", date)
    date = re.sub(r"(?<=\d)(st|nd|rd|th)\b|^%[aA]", "", date)
    return re.sub(r"[-/., _]+", " ", date).strip()


def _strptime(texts: Sequence[str], pattern: str) -> np.ndarray:
    """Return seconds since 1970, with NaN for a text that does not fit.

    Arrow's own `strptime` is too lenient to choose among patterns: it takes the `21` of `01 02 21` for a `%Y`.
    """
    seconds = np.full(len(texts), np.nan)
    for number, text in enumerate(texts):
        with suppress(ValueError, re.error):
            time = datetime.strptime(text, pattern)
            seconds[number] = time.replace(tzinfo=time.tzinfo or UTC).timestamp()
    return seconds


def _seconds_of_day(parts: pa.StructArray) -> np.ndarray:
    """Return the seconds since midnight in UTC."""

    def number(name: str) -> np.ndarray:
        digits = pc.replace_substring(parts.field(name), ",", ".")
        return pc.if_else(pc.equal(digits, ""), "0", digits).cast(pa.float64()).to_numpy()

    am_pm = pc.utf8_lower(parts.field("am_pm"))
    is_pm = np.asarray(pc.equal(am_pm, "pm"))
    hour = number("hour")
    hour = np.where(pc.equal(am_pm, ""), hour, hour % 12 + 12 * is_pm)
    zone_hours = number("zone_hours")
    minutes_east = 60 * zone_hours + np.copysign(number("zone_minutes"), zone_hours)
    return 60 * (60 * hour + number("minute") - minutes_east) + number("second")
