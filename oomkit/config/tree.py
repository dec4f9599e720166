"""Configs are plain nested dicts once Hydra has composed them."""

from collections.abc import Iterator
from typing import Any

Config = dict[str, Any]


def leaves(config: Config, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each value with its dotted key."""
    for name, value in config.items():
        if isinstance(value, dict):
            yield from leaves(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def nested(config: Config) -> Config:
    """Return the settings with each dotted key at their top written out as nested ones."""
    result: Config = {}
    for key, value in config.items():
        for name in reversed(key.split(".")):
            value = {name: value}
        result = overlay(result, value)
    return result


def overlay(base: Config, changes: Config) -> Config:
    """Merge `changes` into a copy of `base`. A node with another `_target_` replaces the old one whole."""
    if "_target_" in base and changes.get("_target_", base["_target_"]) != base["_target_"]:
        return changes
    merged = dict(base)
    for name, value in changes.items():
        both_nodes = isinstance(value, dict) and isinstance(base.get(name), dict)
        merged[name] = overlay(base[name], value) if both_nodes else value
    return merged
