"""Reports of what a plan has seen so far, for the parent to use if the script never ends."""

import json
import os
import signal
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from time import perf_counter
from types import FrameType

from oomkit.check.outcome import Outcome

INTERIM, RESULT = "interim.json", "result.json"
REPORT_NOW = getattr(signal, "SIGUSR2", None)  # scripts take the usual signals for themselves; Windows has no such one
_SECONDS = 2.0  # between reports, while the peak stays
_RISE = 1.1  # of the peak, which is worth a report at once
_FREE_SECONDS, _SHARE = 0.5, 0.05  # the time that reports may take: so much, and this share of the plan's


def write_outcome(path: Path, outcome: Outcome) -> None:
    """Write the file whole or not at all, as the process may be killed at any moment."""
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(asdict(outcome), default=str))
    partial.replace(path)


class InterimReports:
    """Writes `outcome(is_last)` as the peak rises, and a last time when the parent asks the process to end."""

    def __init__(self, scratch: Path, outcome: Callable[[bool], Outcome]) -> None:
        self._path, self._outcome = scratch / INTERIM, outcome
        self._process = os.getpid()
        self._peak, self._over_budget = 0, False  # as last reported
        self._began = self._written_at = perf_counter()
        self._spent = 0.0

    def start(self) -> None:
        if REPORT_NOW:
            signal.signal(REPORT_NOW, self._leave)
        self._write()

    def update(self, peak: int, over_budget: bool) -> None:
        now = perf_counter()
        has_moved = not self._peak <= peak <= _RISE * self._peak  # it falls as a GPU comes into use
        is_due = has_moved or now - self._written_at > _SECONDS
        has_time = self._spent < _FREE_SECONDS + _SHARE * (now - self._began)
        if ((is_due and has_time) or over_budget != self._over_budget) and os.getpid() == self._process:
            self._peak, self._over_budget = peak, over_budget
            self._write()

    def _write(self, is_last: bool = False) -> None:
        began = perf_counter()
        write_outcome(self._path, self._outcome(is_last))
        self._written_at = perf_counter()
        self._spent += self._written_at - began

    def _leave(self, number: int, frame: FrameType | None) -> None:
        with suppress(Exception):  # the signal may have come while the books were half written
            self._write()  # the quick one first, as the parent does not wait for long
            self._write(is_last=True)
        os._exit(0)
