"""What every request goes through, whether a predictor answers it or a task of the user's own."""

import inspect
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from numbers import Integral
from tempfile import TemporaryDirectory
from threading import RLock
from typing import Any

import torch

from oomkit.data.frames import is_frame, saved
from oomkit.support.messages import InputError


@cache
def options_of(predictions: Callable[..., Any], skipped: int) -> dict[str, Any] | None:
    """Return a method's arguments after the first `skipped`, with their defaults. None if it takes any keyword."""
    parameters = list(inspect.signature(predictions).parameters.values())
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return None
    return {parameter.name: parameter.default for parameter in parameters[skipped:]}


def check_names(options: Mapping[str, Any], known: Mapping[str, Any]) -> None:
    """Refuse an option that the model does not take."""
    for name in options:
        if name not in known:
            raise InputError(f"This model's predict has no option {name}. It takes: {', '.join(known)}.")
    if options.get("export") not in (None, "vectors"):
        raise InputError(f"export={options['export']} does not exist. The one choice is export=vectors.")


def check_values(options: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
    """Refuse a value from Python that the command would refuse too."""
    k = options.get("k", 1)
    if not isinstance(k, Integral) or isinstance(k, bool) or int(k) < 1:
        raise InputError(f"k={k!r} is not allowed: it must be a whole number, at least 1.")
    for name, value in options.items():
        if name.endswith("columns") and (isinstance(value, str) or not isinstance(value, Iterable)):
            raise InputError(f"{name}={value!r} is not allowed: it must be a list of names or positions.")
        if name == "encoding" and not isinstance(value, str):
            raise InputError(f"encoding={value!r} is not allowed: it must be a name, such as cp1252.")
        if isinstance(defaults[name], bool) and value not in (True, False):
            raise InputError(f"{name}={value!r} is not allowed: it must be True or False.")


@contextmanager
def frame_as_file(source: Any) -> Iterator[Any]:
    """Yield the path of a temporary copy of a frame. Any other input is yielded as it is."""
    if not is_frame(source):
        yield source
        return
    with TemporaryDirectory(prefix="oomkit-") as folder:
        yield saved(source, folder)


def fork_safe_lock() -> AbstractContextManager[bool]:
    """Return a lock that a fork waits for. A child would otherwise inherit it as held, by a thread that it lacks."""
    lock = RLock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock


@cache
def prepare_for_forks() -> None:
    """Give torch one thread in any process that is forked from this one, as a preforking server's workers are.

    GNU OpenMP's threads do not survive a fork, and a worker's first parallel operation would wait for them for ever.
    """
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))
