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
from oomkit.support.files import write_text

# The files in the scratch folder through which the two processes talk.
REQUEST = "job.json"
INTERIM = "interim.json"
RESULT = "result.json"
REPORT_NOW = getattr(signal, "SIGUSR2", None)  # scripts take the usual signals for themselves; Windows has no such one
_SECONDS = 2.0  # between reports, while the peak stays
_RISE = 1.1  # of the peak, which is worth a report at once
# Reports may take this long in all, and beyond that this share of the plan's time.
_FREE_SECONDS = 0.5
_SHARE = 0.05


def write_outcome(path: Path, outcome: Outcome) -> None:
    """Write the file whole or not at all, as the process may be killed at any moment."""
    write_text(path, json.dumps(asdict(outcome), default=str))


class InterimReports:
    """Writes `outcome(is_last)` as the peak rises, and a last time when the parent asks the process to end."""

    def __init__(self, scratch: Path, outcome: Callable[[bool], Outcome]) -> None:
        self._path = scratch / INTERIM
        self._outcome = outcome
        self._process = os.getpid()
        self._reported_peak = 0
        self._reported_over_budget = False
        self._began = self._written_at = perf_counter()
        self._spent = 0.0

    def start(self) -> None:
        """Write the first report, which starts the parent's clock."""
        if REPORT_NOW:
            signal.signal(REPORT_NOW, self._leave)
        self._write()

    def update(self, peak: int, over_budget: bool) -> None:
        """Write a report if the verdict has changed, or if one is due and there is time for it."""
        if over_budget == self._reported_over_budget and not self._is_due(peak):
            return
        if os.getpid() != self._process:  # a fork of the script's
            return
        self._reported_peak = peak
        self._reported_over_budget = over_budget
        self._write()

    def _is_due(self, peak: int) -> bool:
        now = perf_counter()
        has_moved = not self._reported_peak <= peak <= _RISE * self._reported_peak  # it falls as a GPU comes into use
        is_stale = now - self._written_at > _SECONDS
        has_time = self._spent < _FREE_SECONDS + _SHARE * (now - self._began)
        return (has_moved or is_stale) and has_time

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
