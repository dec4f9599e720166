"""From a command line to a checked config. Hydra composes it, once it is known which of the case's files apply."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from os.path import expanduser
from pathlib import Path
from typing import Any

from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from oomkit.config import checks
from oomkit.config.app import Option, compose, composing, group_names
from oomkit.config.catalog import case_files
from oomkit.config.literal import as_typed, escaped, key_of
from oomkit.config.request import SELECTORS
from oomkit.config.selection import NOT_SETTINGS, SHARED, SHARED_SETTINGS, Selector
from oomkit.config.tree import Config, leaves, overlay
from oomkit.support.messages import InputError
from oomkit.support.resources import CONFIGS, read_yaml

_OUR_GROUPS = (*SELECTORS, "logger", "optimizer", "experiment")
# Settings that a result names elsewhere, or that only say where it goes. A logger's may hold a password.
_NO_BEARING = r"out|resume|plan|data\.(train|val|test)|(trainer\.)?logger\b.*"


@dataclass(frozen=True)
class Composed:
    """One job's checked config, and how Hydra came to it."""

    config: Config
    hydra: DictConfig  # Hydra's own settings
    choices: list[str]  # the overrides that load its files
    options: list[Option]  # its files that were made in memory
    is_shipped: bool  # whether it is no more than a case, a recipe, a size and flags of oomkit's own
    user_keys: set[str]  # the settings that the command line names, or that a file of the user's changes
    changed: Config  # what differs from the recipe, or from a resumed run, by its key as a command line has it
    config_dir: Path | None
    moved: dict[str, str]  # the places outside its folder that a resumed run's config named, by key


def train_config(arguments: Sequence[str], config_dir: Path | None = None) -> Config:
    composer = Composer("train", config_dir)
    return composer.compose(composer.overrides(arguments)).config


def command_config(name: str, arguments: Sequence[str]) -> Config:
    """Compose the config of a command that uses a trained run."""
    declared = read_yaml(CONFIGS / f"{name}.yaml")
    overrides = [as_typed(word, declared["paths"]) for word in arguments]
    with composing(), explained(declared):
        config = plain(compose(name, overrides))
    checks.check_settings(config, declared, declared["limits"])
    for key, example in declared["needs"].items():
        if not config.get(key):
            raise InputError(f"{name} needs {key}=, such as {key}={example}.")
    return config


class Composer:
    """Composes training configs in two steps: it selects the files that apply, and Hydra then merges them."""

    def __init__(self, name: str, config_dir: Path | None) -> None:
        self.name = name
        self.config_dir = config_dir
        self._selector = Selector(name, config_dir)

    def overrides(self, arguments: Sequence[str], sweeping: bool = False) -> list[str]:
        """Write a command line in Hydra's grammar."""
        named_cases = " ".join(word for word in arguments if key_of(word) == "case")
        paths = list(SHARED["paths"])
        for case, file in case_files(self.config_dir).items():
            if case in named_cases or not named_cases:
                paths += read_yaml(file).get("paths", ())
        return [as_typed(word, paths, sweeping) for word in arguments]

    def compose(self, overrides: Sequence[str]) -> Composed:
        with composing(self.config_dir):
            groups, values = _groups_and_values(overrides)
            with explained():
                selection = self._selector.select(groups, values)
                defaults = plain(selection.defaults, selection.chosen)
                recipe = plain(selection.recipe, selection.chosen) if selection.recipe else defaults
            choices = [word for word in groups if not _is_selected(word)] + selection.files
            preliminary = _placeholders_to_delete(values, defaults)
            if selection.stored:
                preliminary.append("out=${resume}")
            with explained(defaults):
                composed = compose(self.name, [*choices, *preliminary, *values], selection.options)
                settings = plain(composed, selection.chosen)
        config = overlay(SHARED_SETTINGS, settings)  # a shared setting cannot go missing

        checks.check_settings(config, defaults, composed.limits)
        checks.check_run(config)
        if selection.stored:
            trained_with = defaults | {key: selection.stored.get(key) for key in SELECTORS}
            checks.check_resumable(config, trained_with, composed.paths)
        return Composed(
            config=config,
            hydra=composed.hydra,
            choices=choices,
            options=selection.options,
            is_shipped=self._selector.is_shipped(groups),
            user_keys=set(map(key_of, overrides)) | _changed_keys(config, defaults),
            changed=_differences(config, recipe),
            config_dir=self.config_dir,
            moved=selection.moved,
        )


def _groups_and_values(overrides: Sequence[str]) -> tuple[list[str], list[str]]:
    """Divide overrides into those that choose an option of a group, and those that set a value."""
    known = group_names()
    groups = []
    values = []
    for word in overrides:
        key = key_of(word)
        if key.partition("@")[0] in known or "/" in key:
            groups.append(_as_choice(word))
        else:
            values.append(word)
    return groups, values


def _as_choice(override: str) -> str:
    """Drop the `+`, as our groups are all in the defaults list, and write the choice of nothing as Hydra does."""
    if key_of(override) not in _OUR_GROUPS or override.startswith("~"):
        return override
    return re.sub("=null$", "=[]", override.lstrip("+"))


def _is_selected(override: str) -> bool:
    """Tell whether the selection takes the place of this choice of a group."""
    return key_of(override) in SELECTORS or re.fullmatch(r"optimizer=\w+", override) is not None


def _placeholders_to_delete(values: Sequence[str], defaults: Config) -> list[str]:
    """Return overrides that give a value to each setting that `~key` deletes, since Hydra cannot delete a null."""
    words = {word.removesuffix("=null") for word in values}
    return [f"++{key}=0" for key, _ in leaves(defaults) if f"~{key}" in words]


def _changed_keys(config: Config, defaults: Config) -> set[str]:
    before = dict(leaves(defaults))
    return {key for key, value in leaves(config) if value != before.get(key)}


def _differences(config: Config, recipe: Config) -> Config:
    """Return the overrides that turn the recipe into this config, as far as they can bear on a result."""
    now = dict(leaves(config))
    before = dict(leaves(recipe))
    differences = {}
    for key, value in now.items():
        if key not in before:
            differences[f"+{key}"] = value
        elif value != before[key]:
            differences[key] = value
    differences |= {f"~{key}": None for key in before if key not in now}
    if now.get("data.seed") == now["seed"]:  # which it follows
        differences.pop("data.seed", None)
    return {key: value for key, value in differences.items() if not re.fullmatch(_NO_BEARING, key.lstrip("+~"))}


def plain(composed: DictConfig, chosen: Config | None = None) -> Any:
    """Return the settings as plain data, with absolute paths."""
    composed.merge_with(escaped(chosen or {}))
    for key, is_always_a_path in composed.get("paths", {}).items():
        value = OmegaConf.select(composed, key)
        if value is None:
            continue
        path = Path(expanduser(str(value)))
        if is_always_a_path or path.exists():
            OmegaConf.update(composed, key, escaped(str(path.absolute())))
    settings = OmegaConf.masked_copy(composed, [str(key) for key in composed if key not in NOT_SETTINGS])
    return OmegaConf.to_container(settings, resolve=True, throw_on_missing=True)


@contextmanager
def explained(defaults: Config | None = None) -> Iterator[None]:
    """Turn Hydra's errors into ones that say what to do."""
    try:
        yield
    except (HydraException, OmegaConfBaseException, YAMLError) as error:
        if isinstance(error, MissingConfigException) and error.options is not None:
            group, _, name = str(error.missing_cfg_file).rpartition("/")
            checks.one_of(group, name, [option for option in error.options if not option.startswith("_")])
        # Hydra gives the unknown key only in its message.
        unknown = re.match(r"Could not (?:override|delete from config\.) '(.*?)'", str(error))
        if defaults and unknown:
            raise checks.unknown_key(unknown[1], defaults) from None
        text = f"{error}\n{error.__cause__ or ''}"
        lines = [line for line in text.splitlines() if line and "https:" not in line]
        raise InputError(f"The settings cannot be read: {' '.join(lines[:4])}") from None
