"""Which feature and which step each header of a wide table names."""

import calendar
import re
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa

from oomkit.data.refusals import Ambiguous, Implausible
from oomkit.data.times import readings
from oomkit.support.messages import examples

_MONTHS = [name.lower() for name in calendar.month_abbr[1:]]
_MONTH = re.compile(rf"(?i)(?<![a-z])({'|'.join([*calendar.month_name[1:], *_MONTHS])})(?![a-z])")
_NUMBER = r"\d+(?:\.\d+)?"


def by_feature(names: list[str], path: Path, checks_plausibility: bool) -> list[list[str]]:
    """Group headers by feature: `x1, x2, y1, y2` are two of two steps. Steps sorted as text are put back."""
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(re.sub(r"^-|[\d.]+", "", _MONTH.sub("", name)), []).append(name)
    if len(set(map(len, groups.values()))) != 1 or len(names) < 2:
        others = [name for group in groups.values() if len(group) < max(map(len, groups.values())) for name in group]
        raise Ambiguous(
            f"{path}: {examples(others or names)} is not named like the steps.", {"To leave it out": {"ignore": others}}
        )
    if len(groups) == len(names):  # Mon, Tue, Wed
        return [names]
    numbers = {name: re.findall(r"\d+", name) for name in names}
    if names == sorted(names) and all(len(numbers[name]) == 1 and not _MONTH.search(name) for name in names):
        return [sorted(group, key=lambda name: int(numbers[name][0])) for group in groups.values()]
    for group in groups.values():
        if checks_plausibility and not _run_forwards(group):
            raise Implausible(f"{path}: the steps {examples(group)} run backwards, or in no order. Put them in order.")
    return list(groups.values())


def _run_forwards(names: list[str]) -> bool:
    """Tell whether the headers rise under any reading: as dates, as months, or as numbers."""
    if all(months := [_MONTH.search(name) for name in names]):
        onward = np.diff([_MONTHS.index(month[0][:3].lower()) for month in months if month]) % 12
        if (onward == 1).all() or not re.search(r"\d", names[0]):
            return bool(onward.sum() < 12 or (onward == 1).all())
    dates = pa.array([re.sub(r"(?i)^[a-z]+_|_[a-z]+$", "", name) for name in names], pa.large_string())
    if any((np.diff(seconds) > 0).all() for seconds in readings(dates).values()):
        return True
    parts = [tuple(map(float, re.findall(_NUMBER, name))) for name in names]
    signed = [tuple(map(float, re.findall(f"-?{_NUMBER}", re.sub(r"(?i)lag[_ ]?", "-", name)))) for name in names]
    orders = parts, [part[::-1] for part in parts], signed  # `2021 Q1`, `Q1 2021`, and `t-3`
    return any(all(one < other for one, other in pairwise(order)) for order in orders)
