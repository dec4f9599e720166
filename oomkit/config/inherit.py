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


def inherited(earlier: Config, chosen: Config, file: Config, has_data: bool, given: Container[str]) -> Config:
    """Return the earlier run's settings that a run of the `chosen` kind takes over. `file` is that run's own config.

    A run that is given no data trains on the earlier run's. A mapping that is `given` replaces the earlier one whole.
    """
    if earlier["case"] != chosen["case"]:
        return {}
    names = [f"data.{name}" for name in earlier["data"] if re.fullmatch(READING, name)]
    if not has_data:
        if (path := earlier["data"].get("train")) and not Path(path).exists():
            raise InputError(f"init_from needs data.train: the earlier run's data is gone, or was a frame ({path}).")
        names += [key for key in file["paths"] if key.startswith("data.")]
    if not has_data and earlier.get("size") == chosen["size"]:
        names.append("data.generated")
    if (earlier["recipe"], earlier.get("bug") or []) == (chosen["recipe"], chosen["bug"]):
        names += [f"model.{name}" for name in earlier.get("model") or () if name != _OF_ONE_RUN]
        names += file["inherits"].get("with_recipe", ())
    names += file["inherits"].get("always", ())
    found = {name: value for name in names if name not in given and (value := _value(earlier, name)) is not ...}
    return nested(escaped(found))


def for_fine_tuning(file: Config) -> Config:
    """Return the settings that differ from those for training afresh: lower learning rates, and the case's own."""
    factor = file["fine_tuning"]["rate"]
    rates = {key: rate for key, rate in leaves(file.get("optimizer") or {}, "optimizer.") if key.endswith(".lr")}
    lowered = {key: float(f"{factor * rate:.3g}") for key, rate in rates.items() if isinstance(rate, int | float)}
    return overlay(nested(lowered), nested(file["fine_tuning"]["set"]))


def _value(config: Any, key: str) -> Any:
    """Return the value of a dotted key, or `...` if the config lacks it."""
    for name in key.split("."):
        if not isinstance(config, dict) or name not in config:
            return ...
        config = config[name]
    return config
