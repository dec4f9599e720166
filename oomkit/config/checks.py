"""Refusing a bad key or value before anything heavy is imported. The rules for values are the YAML files' `limits`."""

import difflib
import math
import re
from collections.abc import Collection, Container
from pathlib import Path
from typing import Any, NamedTuple

from oomkit.config.tree import Config, leaves
from oomkit.support.cards import find_card
from oomkit.support.messages import InputError
from oomkit.support.units import parse_bytes

# A key added here is an argument of some class, which refuses it if it is unknown.
_OPEN = ("trainer.", "callbacks.", "logger.", "optimizer.", "schedule.", "model.", "loss.")
# The `data.*` settings that describe a file.
READING = "columns|header|encoding|layout|time_format|sanity_checks|ignore|features_per_step|skip_bad"
READING += "|label_scores.*|min_rating|events|keyword_.*"
# What may differ when a run is resumed. Files may have moved or be described anew, as what is read is checked instead.
_FREE_ON_RESUME = rf"(memory|logger|trainer)\.(?!accumulate_grad).*|data\.(workers|micro_batch_size|encoder|{READING})"
_FREE_ON_RESUME += "|patience|plan|save_every|triton"
_PLUGINS = "joblib", "submitit", "optuna"  # those that we test
_RULE = re.compile(r"(\w+)(?: ([\[(])(\S+), (\S+)([\])]))?( or null)?")
_TYPES: dict[str, tuple[tuple[type, ...], str]] = {
    "int": ((int,), "a whole number"),
    "float": ((int, float), "a number"),
    "bool": ((bool,), "true or false"),
    "str": ((str,), "text"),
    "list": ((list,), "a list such as [a,b]"),
    "dict": ((dict,), "a mapping such as {a:1,b:0}"),
}


def one_of(key: str, name: Any, options: Collection[str]) -> str:
    """Return the name if it is among a group's options, and refuse it otherwise."""
    if isinstance(name, str) and name in options:
        return name
    message = f"{key}={name} does not exist. Choose from: {', '.join(options)}."
    if key == "case":
        message += " A case of your own needs --config-dir."
    elif key in ("hydra/launcher", "hydra/sweeper") and str(name).startswith(_PLUGINS):
        plugin = name.split("_")[0]
        message += f" To get it: pip install hydra-{plugin}-{key.removeprefix('hydra/')}"
    raise InputError(message)


def bug_flags(chosen: Config, bugs: Collection[str]) -> list[str]:
    """Return the chosen flags in the case's order, however they were typed."""
    asked = chosen["bug"] or []
    if not isinstance(asked, list | dict):
        asked = [asked]
    known = [*bugs, "original"]
    for flag in asked:
        if flag not in known:
            raise InputError(f"bug={flag} is no flag of {chosen['case']}. Its flags are: {', '.join(known)}.")
    if asked and chosen["recipe"] != "reference":
        raise InputError(f"Bug flags break recipe=reference, and do not go with recipe={chosen['recipe']}.")
    return [flag for flag in bugs if flag in asked or "original" in asked]


def unknown_key(key: str, defaults: Config) -> InputError:
    """Return the error for a key that is no setting, with the one that may have been meant."""
    known = [name for name, _ in leaves(defaults) if not name.startswith(("paths.", "limits.", "needs."))]
    inner = [name for name in known if name.startswith(f"{key}.")]
    if inner:
        return InputError(f"{key} is a group of settings. Name one, such as {inner[0]}.")
    near = difflib.get_close_matches(key, known, n=1, cutoff=0.7)
    cure = f"Did you mean {near[0]}?" if near else "See --help."
    if key.startswith(_OPEN):
        cure += f" To add it: +{key}="
    return InputError(f"There is no setting {key}. {cure}")


def check_settings(config: Config, defaults: Config, limits: Config) -> None:
    known = dict(leaves(defaults))
    mappings = tuple(f"{key}." for key, rule in limits.items() if str(rule).startswith("dict"))  # with the user's keys
    for key, value in leaves(config):
        if key not in known and not key.startswith((*_OPEN, *mappings)):
            raise unknown_key(key, defaults)
        rule = limits.get(key) or _rule_like(known.get(key))
        if wanted := _violation(value, rule):
            raise InputError(f"{key}={_typed(value)} is not allowed: it must be {wanted}.")


def check_run(config: Config) -> None:
    if not all("_target_" in config.get(key, ()) for key in ("task", "data")):
        raise InputError("task and data each need a _target_. A case's file must start with: # @package _global_")
    if config["memory"]["budget"] is not None and parse_bytes(config["memory"]["budget"]) < 1024:
        raise InputError(f"memory.budget={config['memory']['budget']} is a few bytes. Add a unit, such as GiB.")
    if config["memory"]["gpu"] is not None:
        find_card(config["memory"]["gpu"])
    if config["trainer"]["max_steps"] == 0:
        raise InputError("trainer.max_steps=0 would train nothing. Give at least 1, or -1 for no limit.")
    if isinstance(config["trainer"]["logger"], str):
        raise InputError(f"trainer.logger takes a class and its arguments. Try logger={config['trainer']['logger']}.")


def check_resumable(config: Config, stored: Config, paths: Container[str]) -> None:
    if Path(config["out"] or config["resume"]).resolve() != Path(config["resume"]).resolve():
        raise InputError("A resumed run stays in its folder. Drop out=, or use init_from= to start a new run from it.")
    now = dict(leaves(config))
    before = dict(leaves(stored))
    for key in [*before, *now]:
        may_change = key in paths or re.fullmatch(_FREE_ON_RESUME, key)
        if not may_change and now.get(key) != before.get(key):
            raise InputError(
                f"The run was trained with {key}={before.get(key)} and cannot be resumed with {now.get(key)}. "
                "Drop that setting, or use init_from= to start a new run from its weights."
            )


def _rule_like(default: Any) -> str:
    """Return the rule for a key that `limits` lacks: its default's type, and for a number no negative value."""
    kind = type(default).__name__
    if kind in ("int", "float"):
        return f"{kind} [0, inf)"
    return kind if kind in _TYPES else "any"


def _violation(value: Any, rule: str | Collection[Any]) -> str | None:
    """Return what the value should have been, if it breaks the rule."""
    if not isinstance(rule, str):
        choices = dict.fromkeys(map(_typed, rule))
        return None if value in rule else f"one of {', '.join(choices)}"
    match = _RULE.fullmatch(rule)
    if not match or match[1] not in (*_TYPES, "any"):
        raise InputError(f'"{rule}" in limits is no rule. Write a list of choices, or like "int [1, inf) or null".')
    kind, opening, low, high, closing, nullable = match.groups()
    if kind == "any" or (nullable and value is None):
        return None
    types, wanted = _TYPES[kind]
    has_type = type(value) in types
    if not opening:
        return None if has_type else wanted
    interval = _Interval(low, high, includes_low=opening == "[", includes_high=closing == "]")
    if has_type and interval.holds(value):
        return None
    return wanted + interval.in_words()


class _Interval(NamedTuple):
    """The range of a rule, with its ends as they are written there."""

    low: str
    high: str
    includes_low: bool
    includes_high: bool

    def holds(self, value: float) -> bool:
        low, high = float(self.low), float(self.high)
        fits_low = value >= low if self.includes_low else value > low
        fits_high = value <= high if self.includes_high else value < high
        return fits_low and fits_high

    def in_words(self) -> str:
        words = f", at least {self.low}" if self.includes_low else f" above {self.low}"
        if math.isfinite(float(self.high)):
            words += f" and at most {self.high}" if self.includes_high else f" and below {self.high}"
        return words


def _typed(value: Any) -> str:
    """Write a value as it is typed on the command line."""
    if value is None:
        return "null"
    return str(value).lower() if isinstance(value, bool) else str(value)
