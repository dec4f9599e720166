"""Checking values before anything heavy is imported. The rules are the `limits` of the YAML files."""

import math
import re
from typing import Any

from oomkit.config.tree import Config, leaves
from oomkit.messages import InputError

_RULE = re.compile(r"(\w+)(?: ([\[(])(\S+), (\S+)([\])]))?( or null)?")
_TYPES: dict[str, tuple[tuple[type, ...], str]] = {
    "int": ((int,), "a whole number"),
    "float": ((int, float), "a number"),
    "bool": ((bool,), "true or false"),
    "str": ((str,), "text"),
    "list": ((list,), "a list such as [a,b]"),
}


def check_values(config: Config, defaults: Config, limits: Config) -> None:
    known = dict(leaves(defaults))
    for key, value in leaves(config):
        rule = limits.get(key) or _rule_like(known.get(key))
        if wanted := _violation(value, rule):
            raise InputError(f"{key}={_typed(value)} is not allowed: it must be {wanted}.")


def _rule_like(default: Any) -> str:
    name = type(default).__name__
    return f"{name} [0, inf)" if name in ("int", "float") else name if name in _TYPES else "any"


def _violation(value: Any, rule: str | list[Any]) -> str | None:
    """What the value should have been, if it breaks the rule."""
    if isinstance(rule, list):
        return None if value in rule else "one of " + ", ".join(dict.fromkeys(map(_typed, rule)))
    match = _RULE.fullmatch(rule)
    if not match or match[1] not in (*_TYPES, "any"):
        raise InputError(f'"{rule}" in limits is no rule. Write a list of choices, or like "int [1, inf) or null".')
    kind, opening, low, high, closing, nullable = match.groups()
    if kind == "any" or (nullable and value is None):
        return None
    types, wanted = _TYPES[kind]
    fits = type(value) in types
    if opening:
        wanted += f", at least {low}" if opening == "[" else f" above {low}"
        if math.isfinite(float(high)):
            wanted += f" and at most {high}" if closing == "]" else f" and below {high}"
        fits = fits and (value >= float(low) if opening == "[" else value > float(low))
        fits = fits and (value <= float(high) if closing == "]" else value < float(high))
    return None if fits else wanted


def _typed(value: Any) -> str:
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
