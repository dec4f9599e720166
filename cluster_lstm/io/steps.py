"""Which feature and which step each header of a wide table names."""

import calendar
import re
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa

from oomkit.data.refusals import Ambiguous, Implausible
from oomkit.data.times import parse_dates
from oomkit.support.messages import examples

_MONTHS = [name.lower() for name in calendar.month_abbr[1:]]
MONTH = re.compile(rf"(?i)(?<![a-z])({'|'.join([*calendar.month_name[1:], *_MONTHS])})(?![a-z])")
NUMBER = re.compile(r"\d+(?:\.\d+)?")


def by_feature(names: list[str], path: Path, checks_plausibility: bool) -> list[list[str]]:
    """Group headers by feature: `x1, x2, y1, y2` are two of two steps. Steps sorted as text are put back."""
    groups = by_feature_name(names)
    _check_equal_groups(list(groups.values()), names, path)
    if len(groups) == len(names):  # Mon, Tue, Wed
        return [names]
    if names == sorted(names) and all(map(_is_numbered, names)):
        return [sorted(group, key=_number_in) for group in groups.values()]
    if checks_plausibility:
        check_run_forwards(list(groups.values()), path)
    return list(groups.values())


def by_feature_name(names: list[str]) -> dict[str, list[str]]:
    """Group headers by what is left of them without their numbers and months."""
    groups: dict[str, list[str]] = {}
    for name in names:
        feature = re.sub(r"^-|[\d.]+", "", MONTH.sub("", name))
        groups.setdefault(feature, []).append(name)
    return groups


def check_run_forwards(groups: list[list[str]], path: Path) -> None:
    for group in groups:
        if not _run_forwards(group):
            raise Implausible(f"{path}: the steps {examples(group)} run backwards, or in no order. Put them in order.")


def _check_equal_groups(groups: list[list[str]], names: list[str], path: Path) -> None:
    """Refuse headers unless every feature has the same number of steps."""
    longest = max(map(len, groups), default=0)
    odd = [name for group in groups if len(group) < longest for name in group]
    if odd or len(names) < 2:
        problem = f"{path}: {examples(odd or names)} is not named like the steps."
        raise Ambiguous(problem, {"To leave it out": {"ignore": odd}})


def _is_numbered(name: str) -> bool:
    """Tell whether a header has one number, and no month."""
    return len(re.findall(r"\d+", name)) == 1 and not MONTH.search(name)


def _number_in(name: str) -> int:
    return int(re.sub(r"\D", "", name))


def _run_forwards(names: list[str]) -> bool:
    """Tell whether the headers rise under any reading: as months, as dates, or as numbers."""
    months = [_MONTHS.index(match[0][:3].lower()) for match in map(MONTH.search, names) if match]
    if len(months) == len(names):
        months_onward = np.diff(months) % 12
        if (months_onward == 1).all():
            return True
        if not re.search(r"\d", names[0]):  # without years, they must stay within one
            return bool(months_onward.sum() < 12)
    return _rise_as_dates(names) or _rise_as_numbers(names)


def _rise_as_dates(names: list[str]) -> bool:
    dates = [re.sub(r"(?i)^[a-z]+_|_[a-z]+$", "", name) for name in names]  # without the feature, as in `sales_…`
    by_pattern = parse_dates(pa.array(dates, pa.large_string()))
    return any((np.diff(seconds) > 0).all() for seconds in by_pattern.values())


def _rise_as_numbers(names: list[str]) -> bool:
    from_left = [_numbers_in(name, NUMBER.pattern) for name in names]  # `2021 Q1`
    from_right = [numbers[::-1] for numbers in from_left]  # `Q1 2021`
    signed = [
        _numbers_in(re.sub(r"(?i)lag[_ ]?", "-", name), f"-?{NUMBER.pattern}") for name in names
    ]  # `t-3`, `lag_3`
    return any(all(one < other for one, other in pairwise(order)) for order in (from_left, from_right, signed))


def _numbers_in(name: str, pattern: str) -> list[float]:
    return [float(number) for number in re.findall(pattern, name)]
