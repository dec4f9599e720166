"""Refusing a bad key or value before anything heavy is imported. The rules for values are the YAML files' `limits`."""

import difflib
import math
import re
from collections.abc import Collection, Container
from pathlib import Path
from typing import Any

from oomkit.config.tree import Config, leaves
from oomkit.support.cards import find_card
from oomkit.support.messages import InputError
from oomkit.support.units import parse_bytes

# A key added here is an argument of some class, which refuses it if it is unknown.
_OPEN = ("trainer.", "callbacks.", "logger.", "optimizer.", "schedule.", "model.", "loss.")
# The `data.*` settings that describe a file.
READING = "columns|header|encoding|layout|time_format|sanity_checks|ignore|skip_bad"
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
    if not isinstance(name, str) or name not in options:
        is_plugin = key in ("hydra/launcher", "hydra/sweeper") and str(name).startswith(_PLUGINS)
        hint = f" To get it: pip install hydra-{name.split('_')[0]}-{key[6:]}" if is_plugin else ""
        hint = " A case of your own needs --config-dir." if key == "case" else hint
        raise InputError(f"{key}={name} does not exist. Choose from: {', '.join(options)}.{hint}")
    return name


def bug_flags(chosen: Config, bugs: Collection[str]) -> list[str]:
    """Return the chosen flags in the case's order, however they were typed."""
    asked = [chosen["bug"]] if isinstance(chosen["bug"], str) else list(chosen["bug"] or ())
    for flag in asked:
        if flag not in (known := [*bugs, "original"]):
            raise InputError(f"bug={flag} is no flag of {chosen['case']}. Its flags are: {', '.join(known)}.")
    if asked and chosen["recipe"] != "reference":
        raise InputError(f"Bug flags break recipe=reference, and do not go with recipe={chosen['recipe']}.")
    return [flag for flag in bugs if flag in asked or "original" in asked]


def unknown_key(key: str, defaults: Config) -> InputError:
    known = [name for name, _ in leaves(defaults)]
    if inner := next((name for name in known if name.startswith(key + ".")), None):
        return InputError(f"{key} is a group of settings. Name one, such as {inner}.")
    near = difflib.get_close_matches(key, known, n=1, cutoff=0.7)
    cure = f"Did you mean {near[0]}?" if near else "See --help."
    return InputError(f"There is no setting {key}. {cure}" + (f" To add it: +{key}=" if key.startswith(_OPEN) else ""))


def check_settings(config: Config, defaults: Config, limits: Config) -> None:
    known = dict(leaves(defaults))
    mappings = tuple(f"{key}." for key, rule in limits.items() if str(rule).startswith("dict"))  # with the user's keys
    for key, value in leaves(config):
        if key not in known and not key.startswith((*_OPEN, *mappings)):
            raise unknown_key(key, defaults)
        if wanted := _violation(value, limits.get(key) or _rule_like(known.get(key))):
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
    now, before = dict(leaves(config)), dict(leaves(stored))
    for key in [*before, *now]:
        if key not in paths and not re.fullmatch(_FREE_ON_RESUME, key) and now.get(key) != before.get(key):
            raise InputError(
                f"The run was trained with {key}={before.get(key)} and cannot be resumed with {now.get(key)}. "
                "Drop that setting, or use init_from= to start a new run from its weights."
            )


def _rule_like(default: Any) -> str:
    name = type(default).__name__
    return f"{name} [0, inf)" if name in ("int", "float") else name if name in _TYPES else "any"


def _violation(value: Any, rule: str | Collection[Any]) -> str | None:
    """Return what the value should have been, if it breaks the rule."""
    if not isinstance(rule, str):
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
