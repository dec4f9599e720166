"""What `init_from` brings: the earlier run's model and way of reading, and the defaults for fine-tuning."""

import re
from collections.abc import Container
from pathlib import Path
from typing import Any

from oomkit.config.checks import READING
from oomkit.config.literal import escaped
from oomkit.config.tree import Config, leaves, nested, overlay
from oomkit.support.messages import InputError

_OF_ONE_RUN = "sharded"  # a setting of the model that says where it runs, and not what it is
_MISSING = object()


def inherited(earlier: Config, chosen: Config, own: Config, has_data: bool, given: Container[str]) -> Config:
    """Return the earlier run's settings that a run of the `chosen` kind takes over. `own` is that run's own config.

    A run that is given no data trains on the earlier run's. A mapping that is `given` replaces the earlier one whole.
    """
    if earlier["case"] != chosen["case"]:
        return {}
    keys = [f"data.{name}" for name in earlier["data"] if re.fullmatch(READING, name)]
    if not has_data:
        keys += _data_source_keys(earlier, chosen, own)
    earlier_flags = earlier.get("bug") or []
    if earlier["recipe"] == chosen["recipe"] and earlier_flags == chosen["bug"]:
        keys += _recipe_keys(earlier, own)
    keys += own["inherits"].get("always", ())
    values = {key: _value(earlier, key) for key in keys if key not in given}
    found = {key: value for key, value in values.items() if value is not _MISSING}
    return nested(escaped(found))


def _data_source_keys(earlier: Config, chosen: Config, own: Config) -> list[str]:
    """Return the keys that say where the earlier run's data came from: its paths, or the generator's sizes."""
    path = earlier["data"].get("train")
    if path and not Path(path).exists():
        raise InputError(f"init_from needs data.train: the earlier run's data is gone, or was a frame ({path}).")
    keys = [key for key in own["paths"] if key.startswith("data.")]
    if earlier.get("size") == chosen["size"]:
        keys.append("data.generated")
    return keys


def _recipe_keys(earlier: Config, own: Config) -> list[str]:
    """Return the keys that carry over only to the same recipe and flags."""
    model = earlier.get("model") or {}
    keys = [f"model.{name}" for name in model if name != _OF_ONE_RUN]
    return [*keys, *own["inherits"].get("with_recipe", ())]


def for_fine_tuning(own: Config) -> Config:
    """Return the settings that differ from those for training afresh: lower learning rates, and the case's own."""
    factor = own["fine_tuning"]["rate"]
    lowered = {}
    for key, value in leaves(own.get("optimizer") or {}, "optimizer."):
        if key.endswith(".lr") and isinstance(value, int | float):
            lowered[key] = float(f"{factor * value:.3g}")
    return overlay(nested(lowered), nested(own["fine_tuning"]["set"]))


def _value(config: Any, key: str) -> Any:
    """Return the value of a dotted key, or `_MISSING` if the config lacks it."""
    for name in key.split("."):
        if not isinstance(config, dict) or name not in config:
            return _MISSING
        config = config[name]
    return config
