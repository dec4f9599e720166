"""Text as it was typed. Hydra's grammar would choke on commas and Cyrillic, and turn 2024_01 into a number."""

import re
from collections.abc import Container
from os.path import exists, expanduser
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString

from oomkit.support.messages import InputError
from oomkit.support.resources import CONFIGS, read_yaml

# A typed path may use the config's values, as in out=runs/${case}. Any other `${` in it is part of its name.
_INTERPOLATED = rf"({'|'.join(read_yaml(CONFIGS / 'train.yaml'))}|task|model|loss|optimizer|now)[.:}}]"
_NEVER = "(?!)"  # a pattern that matches nothing
_ENTRIES = re.compile(r"""\s*("[^"]*"|'[^']*'|[^,]*[^,\s])""")  # of a list, each quoted or not


def key_of(argument: str) -> str:
    """Return an override's key, without its `+` or `~`."""
    if "=" not in argument and not argument.startswith("~"):
        raise InputError(f'"{argument}" is not of the form key=value. Quote a path that has spaces; see --help.')
    return argument.partition("=")[0].lstrip("+~")


def escaped(value: Any, unless: str = _NEVER) -> Any:
    """Escape each `${` in a value's texts against interpolation, `unless` that pattern follows it."""
    if isinstance(value, dict):
        return {name: escaped(entry) for name, entry in value.items()}
    if isinstance(value, list):
        return [escaped(entry) for entry in value]
    if isinstance(value, str):
        return re.sub(rf"(\\*)\$\{{(?!{unless})", r"\1\1\\${", value)  # backslashes before it are doubled
    return value


def quote(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def as_typed(argument: str, paths: Container[str], sweeping: bool = False) -> str:
    """Return the override that gives a path, or a list of columns, exactly this text.

    Its own results pass unchanged.
    """
    key = key_of(argument)
    text = argument.partition("=")[2]
    is_own_result = argument.startswith("++") and "'" in text
    if text == "null" or argument.startswith("~") or is_own_result:
        return argument
    sweeps_lists = sweeping and text.count("[") > 1
    if key.endswith("columns") and not sweeps_lists:
        return f"++{key}={_columns(text)}"
    if key.endswith(("separator", "allow")) and not _is_quoted(text):
        return f"{key}={quote(escaped(text))}"
    if key in paths:
        return _path_override(argument, sweeping)
    return argument


def _is_quoted(text: str) -> bool:
    return len(text) > 1 and text[0] == text[-1] and text[0] in "'\""


def _columns(text: str) -> str:
    """Write a list of columns with each name quoted. A whole number stays one, as it is a position."""
    entries = []
    for entry in _ENTRIES.findall(text.strip().removeprefix("[").removesuffix("]")):
        if re.fullmatch(r"-?\d+", entry):
            entries.append(entry)
        else:
            entries.append(quote(escaped(entry.strip("'\""))))
    return f"[{','.join(entries)}]"


def _path_override(argument: str, sweeping: bool) -> str:
    """Quote a path. In a sweep commas separate several paths, unless a file of that whole name exists."""
    key = key_of(argument)
    text = argument.partition("=")[2]
    names = [text]
    if sweeping and key not in ("out", "resume") and not exists(expanduser(text)):
        if text.startswith("choice("):
            return argument
        names = _ENTRIES.findall(text) or [text]
    return f"++{key}={','.join(_path(key, name) for name in names)}"


def _path(key: str, text: str) -> str:
    if _is_quoted(text):
        text = text[1:-1]
    if not text:
        raise InputError(f"{key}= names no path.")
    if text == "null":
        return text
    if exists(expanduser(text)):
        return quote(escaped(text))
    return quote(escaped(text, unless=_INTERPOLATED))
