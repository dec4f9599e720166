"""Which feature and which step each header of a wide table names."""

import calendar
import re
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa

from cluster_lstm.io.interleaved import one_or_several
from oomkit.data.refusals import Ambiguous, Implausible
from oomkit.data.times import parse_dates
from oomkit.support.messages import examples

_MONTHS = [name.lower() for name in calendar.month_abbr[1:]]
_MONTH = re.compile(rf"(?i)(?<![a-z])({'|'.join([*calendar.month_name[1:], *_MONTHS])})(?![a-z])")
_WEEKDAY = re.compile(r"(?i)(?<![a-z])(mo|tu|we|th|fr|sa|su)")
_REPEAT = re.compile(r"(.+)[#.]\d+")  # a header's second use, as we and as pandas tell it from the first
_WEEK = 7
_CYCLES = 5, 6, _WEEK, 12  # of names that come round again, such as the days of a week in any language
_NUMBER = r"\d+(?:\.\d+)?"


def by_feature(names: list[str], path: Path, checks_plausibility: bool) -> list[list[str]]:
    """Group headers by feature: `x1, x2, y1, y2` are two of two steps. Steps sorted as text are put back."""
    groups = by_feature_name(names)
    _check_equal_groups(list(groups.values()), names, path)
    if len(groups) == len(names):  # Mon, Tue, Wed
        return [names]
    if names == sorted(names) and all(map(_is_numbered, names)):
        return [sorted(group, key=_number_in) for group in groups.values()]
    for group in groups.values():
        if checks_plausibility and not _run_forwards(group):
            raise Implausible(f"{path}: the steps {examples(group)} run backwards, or in no order. Put them in order.")
    return list(groups.values())


def by_feature_name(names: list[str]) -> dict[str, list[str]]:
    """Group headers by what is left of them without their numbers and months."""
    groups: dict[str, list[str]] = {}
    for name in names:
        feature = re.sub(r"^-|[\d.]+", "", _MONTH.sub("", name))
        groups.setdefault(feature, []).append(name)
    return groups


def only_count_columns(names: list[str]) -> bool:
    """Tell whether the headers are like `v1, v2, v3`, which say nothing of what a step is, as dates or years do."""
    return all(map(_is_numbered, names)) and min(map(_number_in, names)) <= 1


def check_names_do_not_cycle(names: list[str], path: Path) -> None:
    """Refuse headers that come round again as weekdays do, since features that stand side by side do so too."""
    groups = by_feature_name(names)
    if len(groups) in (1, len(names)):
        return
    firsts = _first_uses(names)
    repeats_bare = any(name.rpartition("#")[0] in firsts for name in names)
    weekdays = {match[1].lower() for match in map(_WEEKDAY.search, names) if match}
    if len(weekdays) >= min(_CYCLES):
        cycle = len(weekdays)
    elif len(groups) == len(by_feature_name(names[:_WEEK])) == _WEEK:
        cycle = _WEEK
    elif len(firsts) < len(names) and (repeats_bare or len(firsts) in _CYCLES):
        cycle = len(firsts)
    else:
        return
    problem = (
        f"{path}: the headers {examples(names, 3)} come round again after {cycle} columns, as features of a step may."
    )
    raise one_or_several(problem, cycle)


def has_repeats(names: list[str]) -> bool:
    return len(_first_uses(names)) < len(names)


def _first_uses(names: list[str]) -> set[str]:
    """Return the headers without those that repeat another."""
    present = set(names)
    repeats = {match[0] for match in map(_REPEAT.fullmatch, names) if match and match[1] in present}
    return present - repeats


def _check_equal_groups(groups: list[list[str]], names: list[str], path: Path) -> None:
    """Refuse headers unless every feature has the same number of steps."""
    longest = max(map(len, groups), default=0)
    odd = [name for group in groups if len(group) < longest for name in group]
    if odd or len(names) < 2:
        problem = f"{path}: {examples(odd or names)} is not named like the steps."
        raise Ambiguous(problem, {"To leave it out": {"ignore": odd}})


def _is_numbered(name: str) -> bool:
    """Tell whether a header has one number, and no month."""
    return len(re.findall(r"\d+", name)) == 1 and not _MONTH.search(name)


def _number_in(name: str) -> int:
    return int(re.sub(r"\D", "", name))


def _run_forwards(names: list[str]) -> bool:
    """Tell whether the headers rise under any reading: as months, as dates, or as numbers."""
    months = [_MONTHS.index(match[0][:3].lower()) for match in map(_MONTH.search, names) if match]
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
    from_left = [_numbers_in(name, _NUMBER) for name in names]  # `2021 Q1`
    from_right = [numbers[::-1] for numbers in from_left]  # `Q1 2021`
    signed = [_numbers_in(re.sub(r"(?i)lag[_ ]?", "-", name), f"-?{_NUMBER}") for name in names]  # `t-3`, `lag_3`
    return any(all(one < other for one, other in pairwise(order)) for order in (from_left, from_right, signed))


def _numbers_in(name: str, pattern: str) -> list[float]:
    return [float(number) for number in re.findall(pattern, name)]
