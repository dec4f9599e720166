"""How library code speaks to the user: notes through one logger, refusals through one exception."""

import logging
import shlex
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import islice
from pathlib import Path
from typing import Any, Self

log = logging.getLogger("oomkit")
_KEY_PREFIX = ContextVar("key_prefix", default="data.")


class InputError(ValueError):
    """A file or a setting that cannot be used. The message says where, what, and what to do."""

    trial: Mapping[str, Any] = {}  # settings under which reading gets past it, to find what else the file needs

    def passed_by(self, **settings: Any) -> Self:
        """Set `trial`. Its values need not be right: what is read with them is only looked at, and never used."""
        self.trial = settings
        return self


def reading_key(name: str) -> str:
    """Return the key of a setting such as `encoding`, as the user of the running command would type it."""
    return _KEY_PREFIX.get() + name


@contextmanager
def unprefixed_keys() -> Iterator[None]:
    """Have messages name keys as `predict` and `evaluate` take them: `encoding`, and not `data.encoding`."""
    token = _KEY_PREFIX.set("")
    try:
        yield
    finally:
        _KEY_PREFIX.reset(token)


def quoted(value: object) -> str:
    """Return a user's value, short and printable enough for one line of a message."""
    text = str(value)
    if len(text) > 60:
        text = text[:57] + "..."
    printable = "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
    return f'"{printable}"'


def shown_path(path: str | Path) -> str:
    """Return a path relative to the working directory, if it lies under that."""
    path = Path(path)
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def shell_word(path: object) -> str:
    """Return a path as it can be pasted into a command line, with quotes if it needs them."""
    text = str(path)
    word = shlex.quote(text)
    if word != text and sys.platform == "win32":
        return f'"{text}"'  # cmd.exe knows no single quotes
    return word


def examples(values: Iterable[object], limit: int = 5) -> str:
    """Return the first few of a user's values, for a message."""
    first = [quoted(value) for value in islice(values, limit + 1)]
    if len(first) > limit:
        first[limit] = "..."
    return ", ".join(first)
