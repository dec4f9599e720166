"""Headers of a wide table that leave open whether a row is one series or several. Only a setting then decides."""

import re
from itertools import groupby
from pathlib import Path

from cluster_lstm.io.interleaved import one_or_several
from cluster_lstm.io.steps import MONTH, NUMBER, by_feature_name
from oomkit.support.messages import InputError, examples

_WEEKDAY = "(mon|tues?|wed|wednes|thur?s?|fri|sat|satur|sun)(day)?"
_PART_OF_A_CYCLE = re.compile(rf"(?i)(?<![a-z])({_WEEKDAY}|spring|summer|autumn|fall|winter|am|pm)(?![a-z])")
_DATE = re.compile(r"(?<!\d)(19|20)\d\d|\d[:/-]\d")
_UNIT = re.compile(r"(?i)(?<![a-z])(hour|day|week|month|year)(?![a-z])")
_REPEAT = re.compile(r"(.+)[#.]\d+")  # a header's second use, as we and as pandas tell it from the first
# Names come round again after so many columns, in any language.
_WEEK = 7
_YEAR = 12
_CYCLES = 5, 6, _WEEK, _YEAR


def check_headers_decide(names: list[str], path: Path) -> None:
    """Refuse headers that may name features as well as steps: `W1 Mon, W1 Tue`, or `ch0_t0, ch0_t1`."""
    counts = [len(groups) for groups in _by_either_number(names)] or _names_in_a_cycle(names)
    if counts:
        problem = f"{path}: the headers {examples(names, 3)} may name the steps of one series, or several features."
        raise one_or_several(problem, *counts)


def name_times(names: list[str]) -> bool:
    """Tell whether the headers say that each is a step, as dates do, and `v1, v2` or `B, C` do not."""
    are_times = all(_is_dated(name) or _UNIT.search(name) or _PART_OF_A_CYCLE.search(name) for name in names)
    return are_times and len(_first_uses(names)) == len(names)


def by_numbered_feature(names: list[str], features: int, path: Path) -> list[list[str]] | None:
    """Group headers such as `ch0_t0` by the number that takes so many values. Return None if neither does."""
    fitting = [groups for groups in _by_either_number(names) if len(groups) == features]
    if len(fitting) > 1:
        raise InputError(f"{path}: either number of {examples(names, 3)} may be the feature's. Name those by letters.")
    return fitting[0] if fitting else None


def _by_either_number(names: list[str]) -> list[list[list[str]]]:
    """Return the headers grouped by their first number, and by their second, if those run as a grid's rows do."""
    numbers = [tuple(NUMBER.findall(name)) for name in names]
    if any(len(pair) != 2 for pair in numbers) or len(by_feature_name(names)) > 1 or all(map(_is_dated, names)):
        return []
    first: dict[str, list[str]] = {}
    second: dict[str, list[str]] = {}
    for name, (one, other) in zip(names, numbers, strict=True):
        first.setdefault(one, []).append(name)
        second.setdefault(other, []).append(name)
    is_grid = min(len(first), len(second)) > 1 and len(first) * len(second) == len(set(numbers)) == len(names)
    return [list(first.values()), list(second.values())] if is_grid else []


def _names_in_a_cycle(names: list[str]) -> list[int]:
    """Return how many features there would be, if the headers come round again as those of a calendar do."""
    named = len(by_feature_name(names))
    if named in (1, len(names)):
        return []
    if all(map(_PART_OF_A_CYCLE.search, names)):
        return [named]
    firsts = _first_uses(names)
    if len(firsts) < len(names):
        repeats_bare = any(name.rpartition("#")[0] in firsts for name in names)
        return [len(firsts)] if repeats_bare or len(firsts) in _CYCLES else []
    longest_run = max(len(list(run)) for _, run in groupby(names, key=NUMBER.findall))  # of headers with one number
    are_months = longest_run == _YEAR and all(map(_is_dated, names))
    return [longest_run] if longest_run == _WEEK or are_months else []


def _is_dated(name: str) -> bool:
    return bool(MONTH.search(name) or _DATE.search(name))


def _first_uses(names: list[str]) -> set[str]:
    """Return the headers without those that repeat another."""
    present = set(names)
    repeats = {match[0] for match in map(_REPEAT.fullmatch, names) if match and match[1] in present}
    return present - repeats
