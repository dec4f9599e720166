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
_ENTRIES = re.compile(r"""\s*("[^"]*"|'[^']*'|[^,]*[^,\s])""")  # of a list, each quoted or not


def key_of(argument: str) -> str:
    if "=" not in argument and not argument.startswith("~"):
        raise InputError(f'"{argument}" is not of the form key=value. Quote a path that has spaces; see --help.')
    return argument.partition("=")[0].lstrip("+~")


def escaped(value: Any, unless: str = "(?!)") -> Any:
    """Return the value with each `${` in its texts kept from being interpolated."""
    if isinstance(value, dict):
        return {name: escaped(entry) for name, entry in value.items()}
    if isinstance(value, list):
        return list(map(escaped, value))
    return re.sub(rf"(\\*)\$\{{(?!{unless})", r"\1\1\\${", value) if isinstance(value, str) else value


def quote(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def as_typed(argument: str, paths: Container[str], sweeping: bool = False) -> str:
    """Return the override that gives a path, or a list of columns, exactly this text.

    Its own results pass unchanged.
    """
    key, text = key_of(argument), argument.partition("=")[2]
    if text == "null" or argument[0] == "~" or (argument.startswith("++") and "'" in text):
        return argument
    if key.endswith("columns") and not (sweeping and text.count("[") > 1):
        names = _ENTRIES.findall(text.strip().removeprefix("[").removesuffix("]"))
        names = [name if re.fullmatch(r"-?\d+", name) else quote(escaped(name.strip("'\""))) for name in names]
        return f"++{key}=[{','.join(names)}]"
    if key.endswith(("separator", "allow")) and not re.fullmatch(r"""(['"]).*\1""", text):
        return f"{key}={quote(escaped(text))}"
    several = sweeping and key not in ("out", "resume") and not exists(expanduser(text))
    if key not in paths or (several and text.startswith("choice(")):
        return argument
    return f"++{key}={','.join(_path(key, name) for name in (several and _ENTRIES.findall(text)) or [text])}"


def _path(key: str, text: str) -> str:
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        text = text[1:-1]
    if not text:
        raise InputError(f"{key}= names no path.")
    return text if text == "null" else quote(escaped(text, "(?!)" if exists(expanduser(text)) else _INTERPOLATED))
