"""What a command asks for, as far as that decides which config files apply."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

from oomkit.config.app import compose, group_choices
from oomkit.config.literal import key_of
from oomkit.config.tree import Config
from oomkit.support.messages import InputError

SELECTORS = ("case", "recipe", "size", "bug")
_DECIDING = ("resume", "init_from", "data.train")


@dataclass(frozen=True)
class Request:
    """The choices of the command line, and of any experiment or primary config."""

    asked: Config  # the option that was chosen for each group
    fallback: Config  # the case, recipe, size and flags, where neither `asked` nor a stored run names them
    resume: str | None
    init_from: str | None
    has_data: bool  # whether `data.train` is set


def deciding_overrides(values: Sequence[str]) -> list[str]:
    """Return those overrides of values that have a part in which files apply."""
    deciding = [word for word in values if key_of(word) in _DECIDING]
    if any("${" in word for word in deciding):
        deciding += [word for word in values if key_of(word) == "seed"]
    return deciding


def parsed_request(shared: Config, overrides: Sequence[str]) -> Request | None:
    """Read the request off the command line, which saves a pass where no file of the user's can choose anything.

    Return None if it takes composing after all: to interpolate, to delete, or to refuse a sweep.
    """
    if any("${" in word for word in overrides):
        return None
    given: dict[str, Any] = {}
    for override in OverridesParser.create().parse_overrides(list(overrides)):
        if override.is_delete() or override.is_sweep_override() or isinstance(override.value(), dict):
            return None
        given[override.key_or_group] = override.value()
    return Request(
        asked={key: given[key] for key in SELECTORS if key in given},
        fallback=_default_options(shared),
        resume=given.get("resume"),
        init_from=given.get("init_from"),
        has_data=given.get("data.train") is not None,
    )


def _default_options(shared: Config) -> Config:
    """Return the option that train.yaml's defaults list has for each group."""
    entries = [entry for entry in shared["defaults"] if isinstance(entry, dict)]
    return {group.removeprefix("optional "): option for entry in entries for group, option in entry.items()}


def composed_request(name: str, groups: Sequence[str], deciding: Sequence[str]) -> Request:
    """Find the request by composing the primary config `name`, since its files may choose groups and set paths."""
    composed = compose(name, [*groups, *deciding])
    if "paths" not in composed:
        raise InputError(f"{name} must build on oomkit's settings: put train in its defaults list.")
    fallback: Any = OmegaConf.to_container(OmegaConf.create({key: composed[key] for key in SELECTORS}))
    data = dict(composed.data.items_ex(resolve=False))
    return Request(
        asked=group_choices(name, groups),
        fallback=fallback,
        resume=composed.resume,
        init_from=composed.init_from,
        has_data=data["train"] is not None,
    )
