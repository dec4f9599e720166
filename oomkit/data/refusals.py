"""Refusing a file that could be read in another way.

Such a refusal carries cures: settings under which the file may be readable. Each is tried before it is suggested.
And reading goes on past a refusal where it can, so that one message names all the settings that a file needs.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from logging import LogRecord
from typing import Any, TypeVar

from oomkit.data.settings import Settings
from oomkit.data.text import first_block_only
from oomkit.support.messages import InputError, log

T = TypeVar("T")
S = TypeVar("S", bound=Settings)
Cures = Mapping[str, Mapping[str, Any]]  # from a condition, such as "If each row is a step", to its settings
_KEYS_OF_PREDICT = {"columns", "encoding", "header", "skip_bad"}
_MAX_REFUSALS = 6


class Ambiguous(InputError):
    """Raised for a file that other settings may read. `with_cures` tries them, and names only those that do."""

    def __init__(self, problem: str, cures: Cures) -> None:
        super().__init__(problem + _advice(cures, "data."))
        self.problem = problem
        self.cures = cures


class Implausible(Ambiguous):
    """Raised for data that was read without an error, and is unlikely to be what its owner means."""

    def __init__(self, problem: str, cures: Cures | None = None) -> None:
        super().__init__(problem, {**(cures or {}), "If it is right as it stands": {"sanity_checks": False}})


class Undecided(InputError):
    """Raised for a readable file that needs a choice that only its owner can make, such as the lowest good rating."""

    def __init__(self, message: str, key: str) -> None:
        super().__init__(message)
        self.key = key  # of the setting that gives the choice


def with_all_refusals(read: Callable[[S], T], reading: S) -> T:
    """Return `with_cures(read, reading)`. If the file is refused, add the refusals that would follow that one."""
    try:
        return with_cures(read, reading)
    except InputError as error:
        with _muted():
            later = _later_refusals(error, read, reading)
        if later:
            error.args = ("\n".join([str(error), "That is not all that it needs:", *later]),)
        raise


def _later_refusals(error: InputError, read: Callable[[S], object], reading: S) -> list[str]:
    """Get past each refusal in turn, with its cure or with a stand-in for the user's answer, and list the next."""
    refusals: list[str] = []
    for _ in range(_MAX_REFUSALS):
        passed = reading._replace(**error.trial)
        if isinstance(error, Undecided):
            passed = passed._replace(settled=reading.settled | {error.key})
        if passed == reading:
            break
        reading = passed
        try:
            with_cures(read, reading)
        except InputError as following:
            if str(following) == str(error):
                break
            condition = f"With {error.choice}: " if isinstance(error, _Cured) and error.choice else ""
            refusals.append(f"- {condition}{following}")
            error = following
        else:
            break
    return refusals


class _Cured(InputError):
    """An `Ambiguous` refusal whose cures have been tried."""

    choice = ""  # the cure that is its `trial`, as it is typed, if there are others


def with_cures(read: Callable[[S], T], reading: S) -> T:
    """Return `read(reading)`. If the file is ambiguous, name the settings under which its first rows can be read."""
    try:
        return read(reading)
    except Ambiguous as error:
        problem = error.problem
        cures = error.cures
        trial = error.trial
    with first_block_only(), _muted():
        working = {condition: cure for condition, cure in cures.items() if _works(cure, read, reading, depth=2)}
    refusal = _Cured(problem + _advice(working, reading.prefix))
    if working and not trial:
        trial, *others = working.values()
        if others:
            refusal.choice = _assignments(trial, reading.prefix)
    raise refusal.passed_by(**trial)


def _works(cure: Mapping[str, Any], read: Callable[[S], object], reading: S, depth: int) -> bool:
    """Try whether the file can be read with this cure, or with a chain of up to `depth` cures that starts with it."""
    cured = reading._replace(**cure)
    if cured == reading:
        return False
    if reading.is_predicting and not cure.keys() <= _KEYS_OF_PREDICT:
        return False
    try:
        read(cured._replace(skip_bad=True))  # a few damaged rows are another matter
    except Ambiguous as error:
        if depth == 1:
            return False
        # A further cure must neither take this one back nor switch the checks off.
        barred = {*cure, "sanity_checks"}
        further = [other for other in error.cures.values() if barred.isdisjoint(other)]
        return any(_works(other, read, cured, depth - 1) for other in further)
    except Undecided:
        return True
    except InputError:
        return False
    return True


def _advice(cures: Cures, prefix: str) -> str:
    """Write each cure as a sentence, such as `If each row is a step, set data.layout=long.`"""
    return "".join(f" {condition}, set {_assignments(settings, prefix)}." for condition, settings in cures.items())


def _assignments(settings: Mapping[str, Any], prefix: str) -> str:
    return " ".join(f"{prefix}{key}={_as_typed(value)}" for key, value in settings.items())


def _as_typed(value: object) -> str:
    """Return a setting's value as it is typed on the command line."""
    if isinstance(value, list):
        return f"[{','.join(map(_as_typed, value))}]"
    if isinstance(value, bool):
        return str(value).lower()
    return str(value)


@contextmanager
def _muted() -> Iterator[None]:
    """Drop the log's messages, which a trial would repeat."""

    def drop(record: LogRecord) -> bool:
        return False

    log.filters.insert(0, drop)
    try:
        yield
    finally:
        log.removeFilter(drop)
