"""The terminal: notes and progress bars share one console, so that neither draws over the other."""

import logging
import os
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from rich import get_console, reconfigure
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from oomkit.support.messages import log

T = TypeVar("T")

# Users' text passes through here, so nothing is read as markup.
CONSOLE_OPTIONS: dict[str, Any] = {"markup": False, "highlight": False, "emoji": False, "soft_wrap": True}
console = get_console()  # Lightning's bar draws on this one


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        console.print(record.getMessage(), style="yellow" if record.levelno >= logging.WARNING else None)


def is_first_process() -> bool:
    """Tell whether this is the one process of a distributed run that speaks and writes."""
    return all(os.environ.get(name, "0") == "0" for name in ("RANK", "LOCAL_RANK", "NODE_RANK", "SLURM_PROCID"))


def show_notes() -> None:
    """Send oomkit's log to the terminal, in the first process alone."""
    reconfigure(**CONSOLE_OPTIONS, quiet=not is_first_process())
    log.handlers = [_Handler()]
    log.propagate = False
    log.setLevel(logging.INFO)
    # Lightning's tips are about choices that oomkit has made on purpose.
    warnings.filterwarnings("ignore", module="pytorch_lightning|lightning_fabric")


def shows_bars() -> bool:
    """Tell whether this is a terminal on which notes are shown."""
    return console.is_terminal and log.isEnabledFor(logging.INFO)


def progress_bar() -> Progress:
    """Return a bar that vanishes when it is done."""
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    return Progress(*columns, console=console, transient=True, refresh_per_second=4, disable=not shows_bars())


def track(items: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
    with progress_bar() as bar:
        yield from bar.track(items, total, description=description)
