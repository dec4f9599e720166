"""From a command line to a checked config. Hydra composes it, once it is known which of the case's files apply."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, reduce
from itertools import count
from os.path import expanduser
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from oomkit.config import checks
from oomkit.config.app import compose, composing
from oomkit.config.catalog import case_files, group_files, lineage, variants
from oomkit.config.inherit import for_fine_tuning, inherited
from oomkit.config.literal import as_typed, escaped, key_of, quote
from oomkit.config.tree import Config, leaves, nested, overlay
from oomkit.runs.confine import confined
from oomkit.runs.folder import RunFolder
from oomkit.support.messages import InputError
from oomkit.support.resources import CONFIGS, read_yaml

SHARED = read_yaml(CONFIGS / "train.yaml")
_VARIANTS = ("recipe", "size")
_NUMBERS = count()
_SELECTORS = ("case", *_VARIANTS, "bug")
_NOT_SETTINGS = (
    *("defaults", "hydra", "help", "needs", "about", "tuned_gains", "cures"),
    *("recipes", "sizes", "bugs", "original", "extras", "paths", "limits", "inherits", "fine_tuning"),
)
_SHARED_SETTINGS = {key: value for key, value in SHARED.items() if key not in (*_NOT_SETTINGS, "schedule")}


@dataclass(frozen=True)
class Composed:
    """One job's checked config, and how Hydra came to it."""

    config: Config
    hydra: DictConfig  # Hydra's own settings
    choices: list[str]  # the overrides that load its files
    moved: dict[str, str]  # the places outside its folder that a resumed run's config named, by key


@dataclass(frozen=True)
class _Selection:
    """Which case, recipe, size and flags apply."""

    chosen: Config
    overrides: list[str]  # that load their files
    stored: Config = field(default_factory=dict)  # a resumed run's config
    moved: dict[str, str] = field(default_factory=dict)


_SHIPPED: dict[tuple[str, ...], tuple[_Selection, Config]] = {}


def train_config(arguments: Sequence[str], config_dir: Path | None = None) -> Config:
    composer = Composer("train", config_dir)
    return composer.compose(composer.overrides(arguments)).config


def command_config(name: str, arguments: Sequence[str]) -> Config:
    """Compose the config of a command that uses a trained run."""
    declared = read_yaml(CONFIGS / f"{name}.yaml")
    with composing(), explained(declared):
        config = plain(compose(name, [as_typed(word, declared["paths"]) for word in arguments]))
    checks.check_settings(config, declared, declared["limits"])
    if missing := [key for key in declared["needs"] if not config.get(key)]:
        raise InputError(f"{name} needs {missing[0]}=, such as {missing[0]}={declared['needs'][missing[0]]}.")
    return config


class Composer:
    """Composes training configs in two passes: the first finds the files that apply, and the second merges them."""

    def __init__(self, name: str, config_dir: Path | None) -> None:
        self.name, self.config_dir = name, config_dir
        self._selections: dict[tuple[str, ...], tuple[_Selection, Config]] = {}  # with the config before any change

    def overrides(self, arguments: Sequence[str], sweeping: bool = False) -> list[str]:
        """Write a command line in Hydra's grammar."""
        cases, named = case_files(self.config_dir), " ".join(word for word in arguments if key_of(word) == "case")
        paths = [key for case in cases if case in named or not named for key in read_yaml(cases[case]).get("paths", ())]
        return [as_typed(word, [*SHARED["paths"], *paths], sweeping) for word in arguments]

    def compose(self, overrides: Sequence[str]) -> Composed:
        with composing(self.config_dir):
            known = GlobalHydra.instance().config_loader().list_groups("")
            groups = [
                _choice(word) for word in overrides if key_of(word).partition("@")[0] in known or "/" in key_of(word)
            ]
            values = [word for word in overrides if _choice(word) not in groups]
            selection, defaults = self._selection(groups, values)
            choices = [word for word in groups if not _is_selected(word)] + selection.overrides
            deleted = [
                key for key, _ in leaves(defaults) if f"~{key}" in (word.removesuffix("=null") for word in values)
            ]
            before = [f"++{key}=0" for key in deleted]  # Hydra cannot delete a null
            before += ["out=${resume}"] * bool(selection.stored)
            with explained(defaults):
                composed = compose(self.name, [*choices, *before, *values])
                config = overlay(
                    _SHARED_SETTINGS, plain(composed, selection.chosen)
                )  # a shared setting cannot go missing
        checks.check_settings(config, defaults, composed.limits)
        checks.check_run(config)
        if stored := selection.stored:
            checks.check_resumable(config, defaults | {key: stored.get(key) for key in _SELECTORS}, composed.paths)
        return Composed(config, composed.hydra, choices, selection.moved)

    def _selection(self, groups: list[str], values: list[str]) -> tuple[_Selection, Config]:
        """Select once for all the jobs that differ only in values which have no part in it."""
        deciding = [word for word in values if key_of(word) in ("resume", "init_from", "data.train")]
        if any("${" in word for word in deciding):
            deciding += [word for word in values if key_of(word) == "seed"]
        named = {key_of(word) for word in values if "={" not in word} - {"out"}  # a mapping is merged into a stored one
        mappings = {key_of(word) for word in values if "={" in word}
        key, known = (*groups, *deciding, *sorted(named | mappings)), self._selections
        reads_a_run = named & {"resume", "init_from"}
        if self.is_shipped(groups) and not reads_a_run:  # these files do not change while a process runs
            key, known = (*groups, *(word if word.endswith(("=", "null")) else "=" for word in deciding)), _SHIPPED
        if key not in known:
            with explained():
                selection = self._select(groups, deciding, named, mappings)
                known[key] = selection, plain(compose("train", selection.overrides), selection.chosen)
        return known[key]

    def is_shipped(self, groups: Sequence[str]) -> bool:
        """Tell whether these choices take only a case, a recipe, a size and flags from oomkit's own files."""
        return (self.name, self.config_dir) == ("train", None) and all(key_of(word) in _SELECTORS for word in groups)

    def _select(self, groups: list[str], deciding: list[str], named: set[str], mappings: set[str]) -> _Selection:
        first = compose(self.name, groups + deciding)
        if "paths" not in first:
            raise InputError(f"{self.name} must build on oomkit's settings: put train in its defaults list.")
        stored: Config = {}
        if first.resume:
            run = RunFolder(expanduser(first.resume))
            stored, moved = confined(run.config(), run.path, named)
        earlier = RunFolder(expanduser(first.init_from)).config() if first.init_from and not stored else {}
        loader = GlobalHydra.instance().config_loader()
        asked = loader.compute_defaults_list(self.name, groups, RunMode.RUN).overrides.override_choices
        known = stored or _choices_of(earlier, asked.get("case"))
        chosen = {key: asked[key] if key in asked else known.get(key, first[key]) for key in _SELECTORS}
        case = checks.one_of("case", chosen["case"], case_files(self.config_dir))
        file: Any = _case_file(case) if self.config_dir is None else _case_file.__wrapped__(case)
        chosen["bug"] = checks.bug_flags(chosen, file.get("bugs", {}))
        if not stored:
            has_data = dict(first.data.items_ex(resolve=False))["train"] is not None
            is_generated = not (has_data or (earlier and earlier["data"].get("train")))
            overrides = self._files(chosen, file, is_generated, asked.get("optimizer"))
            if earlier:
                overrides += _from_earlier(earlier, chosen, overrides, has_data, mappings)
            return _Selection(chosen, overrides)
        if asked.get("optimizer"):
            raise InputError("A resumed run keeps its optimizer. Use init_from= to start a new run from its weights.")
        # The stored config stands for the whole of its case, as plain data.
        parts = (*_SHARED_SETTINGS, "task", "model", "loss", "optimizer", "schedule")
        whole = {key: escaped(stored[key]) for key in stored if key in parts}
        whole |= {key: file.get(key, {}) for key in ("paths", "limits")}
        return _Selection(chosen, [_as_case(whole), "recipe=[]", "size=[]", "bug=[]"], stored, moved)

    def _files(self, chosen: Config, file: Config, is_generated: bool, optimizer: str | None) -> list[str]:
        """Return the overrides that load the chosen recipe, size, flags and optimizer of the case in `file`."""
        case, flags, bugs = chosen["case"], chosen["bug"], file.get("bugs", {})
        files = {key: [checks.one_of(key, chosen[key], variants(key, case, self.config_dir))] for key in _VARIANTS}
        if not is_generated:
            files["size"] = []
        as_posted = files["size"] == ["source"] and 0 < len(flags) == len(bugs)
        # A case may keep its recipes, sizes and flags in its one file. There, a new `_target_` drops the old arguments.
        inline = [file.get(f"{key}s", {}).get(name) for key, names in files.items() for name in names]
        inline += [*(bugs[flag].get("set") for flag in flags), as_posted and file.get("original")]
        whole = reduce(overlay, map(nested, filter(None, inline)), {key: file[key] for key in file if key != "hydra"})
        files["bug"] = [*flags, "original"] if as_posted else flags
        owners = lineage(case, self.config_dir)
        paths = {key: [quote(f"{owner}/{name}") for name in names for owner in owners] for key, names in files.items()}
        overrides = [f"{key}=[{','.join(options)}]" for key, options in paths.items()]
        if optimizer:
            file_of = group_files("optimizer", self.config_dir)
            node = read_yaml(file_of[checks.one_of("optimizer", optimizer, file_of)])
            overrides.append(_as_optimizer(node, is_split="dense" in (whole.get("optimizer") or ())))
        return [_as_case(whole) if any(inline) else f"case={quote(case)}", *overrides]


@cache
def _case_file(case: str) -> Any:
    return OmegaConf.to_container(compose("train", [f"case={quote(case)}"]))


def _choices_of(earlier: Config, case: str | None) -> Config:
    """Return the case, recipe and size of the run that `init_from` names. Its bug flags are left behind."""
    if not earlier or case not in (None, earlier["case"]):
        return {}
    return {key: earlier[key] for key in ("case", *_VARIANTS) if key in earlier}


def _from_earlier(earlier: Config, chosen: Config, files: list[str], has_data: bool, given: set[str]) -> list[str]:
    """Return the override that puts what `init_from` brings above these files, and below all that the user sets."""
    own: Any = OmegaConf.to_container(compose("train", [word for word in files if key_of(word) != "optimizer"]))
    settings = overlay(for_fine_tuning(own), inherited(earlier, chosen, own, has_data, given))
    cleared = {}
    if "_target_" in settings.get("model", ()):  # another class would not take the recipe's arguments
        settings["model"], cleared = overlay(own["model"], settings["model"]), {"model": None}
    return [_stored_option("earlier", cleared, settings)]


def _as_case(settings: Config) -> str:
    """Return the override that takes these settings for the case. Their schedule replaces the shared one."""
    return _stored_option("case", {"schedule": None}, settings)


def _as_optimizer(node: Config, is_split: bool) -> str:
    """Return the override that puts this optimizer in place of the case's, and of that one's arguments."""
    return _stored_option("optimizer", *({"optimizer": {"dense": part} if is_split else part} for part in (None, node)))


def _stored_option(group: str, cleared: Config, settings: Config) -> str:
    """Register an option of a group. Hydra merges mappings, so those that it replaces are first set to null."""
    name = f"_{next(_NUMBERS)}"
    ConfigStore.instance().store(f"{name}_clear", cleared, group, "_global_")
    ConfigStore.instance().store(name, settings | {"defaults": [f"{name}_clear", "_self_"]}, group, "_global_")
    return f"{group}={quote(name)}"


def _is_selected(override: str) -> bool:
    """Tell whether `_select` has turned this choice of a group into an override of its own."""
    return key_of(override) in _SELECTORS or re.fullmatch(r"optimizer=\w+", override) is not None


def _choice(override: str) -> str:
    """Drop the `+`, as our groups are all in the defaults list, and write the choice of nothing as Hydra does."""
    ours = key_of(override) in (*_SELECTORS, "logger", "optimizer", "experiment")
    return re.sub("=null$", "=[]", override.lstrip("+")) if ours and override[0] != "~" else override


def plain(composed: DictConfig, chosen: Config | None = None) -> Any:
    """Return the settings as plain data, with absolute paths."""
    composed.merge_with(escaped(chosen or {}))
    for key, always in composed.get("paths", {}).items():
        if (path := OmegaConf.select(composed, key)) is not None and (always or Path(expanduser(str(path))).exists()):
            OmegaConf.update(composed, key, escaped(str(Path(expanduser(str(path))).absolute())))
    settings = OmegaConf.masked_copy(composed, [str(key) for key in composed if key not in _NOT_SETTINGS])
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
        if defaults and (unknown := re.match(r"Could not (?:override|delete from config\.) '(.*?)'", str(error))):
            raise checks.unknown_key(unknown[1], defaults) from None
        lines = [line for line in f"{error}\n{error.__cause__ or ''}".splitlines() if line and "https:" not in line]
        raise InputError(f"The settings cannot be read: {' '.join(lines[:4])}") from None
