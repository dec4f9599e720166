"""Ctrl-C and SIGTERM, treated alike."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any


class Interrupted(BaseException):
    """A signal has ended the run."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(f"Interrupted by {signal.Signals(signal_number).name}.")
        self.signal_number = signal_number

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return Interrupted, (self.signal_number,)  # a launcher's worker sends it back


@contextmanager
def on_signals(handler: Any) -> Iterator[None]:
    """Handle Ctrl-C and SIGTERM inside the block."""
    previous = {}
    if threading.current_thread() is threading.main_thread():  # no other thread may set a handler
        previous = {number: signal.signal(number, handler) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)


def interrupt_now(number: int, frame: FrameType | None) -> None:
    raise Interrupted(number)
