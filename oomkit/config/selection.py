"""Which files make up a run's config: its case, recipe, size and flags, or what a stored run brings.

A defaults list cannot say that, since the size and the flags depend on the case and on `data.train`.
"""

import os
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from omegaconf import DictConfig, OmegaConf

from oomkit.config import checks
from oomkit.config.app import Option, compose
from oomkit.config.catalog import case_files, group_files, lineage, variants
from oomkit.config.inherit import for_fine_tuning, inherited
from oomkit.config.literal import escaped, key_of, quote
from oomkit.config.request import SELECTORS, Request, composed_request, deciding_overrides, parsed_request
from oomkit.config.tree import Config, nested, overlay
from oomkit.runs.confine import confined
from oomkit.runs.folder import RunFolder
from oomkit.support.messages import InputError
from oomkit.support.resources import CONFIGS, read_yaml

T = TypeVar("T")

SHARED = read_yaml(CONFIGS / "train.yaml")
NOT_SETTINGS = (
    *("defaults", "hydra", "help", "needs", "about", "tuned_gains", "cures"),
    *("recipes", "sizes", "bugs", "original", "extras", "paths", "limits", "inherits", "fine_tuning"),
)
SHARED_SETTINGS = {key: value for key, value in SHARED.items() if key not in (*NOT_SETTINGS, "schedule")}
_CASE_SECTIONS = ("task", "model", "loss", "optimizer", "schedule")

_SHIPPED_PASSES: dict[Hashable, Any] = {}


@dataclass(frozen=True)
class Selection:
    """The files that apply to one job."""

    chosen: Config  # the case, recipe, size and flags
    files: list[str]  # the overrides that load files from the disk
    options: list[Option]  # and the files that are made in memory
    defaults: DictConfig  # what all of them give, before the user changes anything
    recipe: DictConfig | None = None  # the same without `init_from` and `optimizer=`, if those add anything
    stored: Config = field(default_factory=dict)  # a resumed run's config
    moved: dict[str, str] = field(default_factory=dict)  # the places outside its folder that it named, by key


class Selector:
    """Selects the files for the primary config `name`. Call it inside `composing`."""

    def __init__(self, name: str, config_dir: Path | None) -> None:
        self.name = name
        self.config_dir = config_dir
        # What Hydra's passes gave. Our files stay the same while a process runs, but a user's may be edited.
        self._passes = _SHIPPED_PASSES if config_dir is None else {}

    def is_shipped(self, groups: Sequence[str]) -> bool:
        """Tell whether these choices take only a case, a recipe, a size and flags from oomkit's own files."""
        if self.name != "train" or self.config_dir is not None:
            return False
        return all(key_of(word) in SELECTORS for word in groups)

    def select(self, groups: Sequence[str], values: Sequence[str]) -> Selection:
        """Select for a command line, given as its choices of groups and its overrides of values."""
        request = self._request(groups, deciding_overrides(values))
        if request.resume:
            named = {key_of(word) for word in values if "={" not in word}  # a mapping is merged into a stored one
            return self._for_resumed_run(request, _run_folder(request.resume), named)
        earlier = _run_folder(request.init_from).config() if request.init_from else {}
        mappings = {key_of(word) for word in values if "={" in word}
        return self._for_new_run(request, earlier, mappings)

    def _request(self, groups: Sequence[str], deciding: Sequence[str]) -> Request:
        if self.is_shipped(groups):
            request = parsed_request(SHARED, [*groups, *deciding])
            if request:
                return request
        key = ("request", self.name, *groups, *deciding)
        return self._once(key, partial(composed_request, self.name, groups, deciding))

    def _choose(self, request: Request, of_run: Config) -> Config:
        """Return the checked case and flags, with the recipe and the size. What was asked overrules a stored run."""
        known = request.fallback | of_run | request.asked
        chosen = {key: known[key] for key in SELECTORS}
        case = checks.one_of("case", chosen["case"], case_files(self.config_dir))
        chosen["bug"] = checks.bug_flags(chosen, self._case_file(case).get("bugs", {}))
        return chosen

    def _for_resumed_run(self, request: Request, run: RunFolder, named: set[str]) -> Selection:
        """Let the stored config stand for the whole of its case, as plain data."""
        stored, moved = confined(run.config(), run.path, named)
        chosen = self._choose(request, stored)
        if request.asked.get("optimizer"):
            raise InputError("A resumed run keeps its optimizer. Use init_from= to start a new run from its weights.")
        case_file = self._case_file(chosen["case"])
        settings = {key: escaped(stored[key]) for key in stored if key in (*SHARED_SETTINGS, *_CASE_SECTIONS)}
        settings |= {key: case_file.get(key, {}) for key in ("paths", "limits")}
        case = _case_option(settings)
        files = ["recipe=[]", "size=[]", "bug=[]"]
        return Selection(chosen, files, [case], _under(SHARED, [case]), stored=stored, moved=moved)

    def _for_new_run(self, request: Request, earlier: Config, mappings: set[str]) -> Selection:
        """Stack the case's files, what `init_from` brings from `earlier`, and the chosen optimizer."""
        chosen = self._choose(request, _choices_of(earlier, request.asked.get("case")))
        case_file = self._case_file(chosen["case"])
        has_files = request.has_data or bool(earlier and earlier["data"].get("train"))
        names = self._variant_names(chosen, case_file, has_files)
        files = self._variant_files(chosen["case"], names)

        changes = _inline_changes(case_file, names)
        inline = []
        if changes:
            case_file = _with_changes(case_file, changes)
            inline.append(_case_option(case_file))
        else:
            files.insert(0, f"case={quote(chosen['case'])}")
        own = self._merged(files, inline)

        above = []
        if earlier:
            above.append(_earlier_option(earlier, chosen, own, request.has_data, mappings))
        if request.asked.get("optimizer"):
            above.append(self._optimizer_option(request.asked["optimizer"], case_file))
        recipe = _under(own, []) if above else None
        return Selection(chosen, files, [*inline, *above], _under(own, above), recipe)

    def _variant_names(self, chosen: Config, case_file: Config, has_files: bool) -> dict[str, list[str]]:
        """Return the names that apply in the groups `recipe`, `size` and `bug`."""
        names = {}
        for group in ("recipe", "size"):
            names[group] = [checks.one_of(group, chosen[group], variants(group, chosen["case"], self.config_dir))]
        if has_files:  # a size describes generated data
            names["size"] = []
        names["bug"] = list(chosen["bug"])
        has_all_flags = 0 < len(chosen["bug"]) == len(case_file.get("bugs", {}))
        if has_all_flags and names["size"] == ["source"]:  # the program as it was posted
            names["bug"].append("original")
        return names

    def _variant_files(self, case: str, names: dict[str, list[str]]) -> list[str]:
        """Return the overrides that load these names' files, for the case and for those that it builds on."""
        owners = lineage(case, self.config_dir)
        overrides = []
        for group in names:
            paths = [quote(f"{owner}/{name}") for name in names[group] for owner in owners]
            overrides.append(f"{group}=[{','.join(paths)}]")
        return overrides

    def _optimizer_option(self, name: str, case_file: Config) -> Option:
        """Put this optimizer in place of the case's, and of that one's arguments. Of two, it replaces the dense one."""
        files = group_files("optimizer", self.config_dir)
        node = read_yaml(files[checks.one_of("optimizer", name, files)])
        if "dense" in (case_file.get("optimizer") or ()):
            return Option("optimizer", {"optimizer": {"dense": node}}, cleared={"optimizer": {"dense": None}})
        return Option("optimizer", {"optimizer": node}, cleared={"optimizer": None})

    def _case_file(self, case: str) -> Config:
        return self._merged([f"case={quote(case)}"])

    def _merged(self, files: Sequence[str], options: Sequence[Option] = ()) -> Config:
        """Return train.yaml with these files, and with nothing interpolated. The result is shared: do not change it."""

        def merge() -> Any:
            composed = compose("train", files, options)
            keys = [str(key) for key in composed if key != "hydra"]
            return OmegaConf.to_container(OmegaConf.masked_copy(composed, keys))

        return self._once(("merged", *files, repr(options)), merge)

    def _once(self, key: Hashable, run_pass: Callable[[], T]) -> T:
        if key not in self._passes:
            self._passes[key] = run_pass()
        return self._passes[key]


def _run_folder(path: str) -> RunFolder:
    return RunFolder(os.path.expanduser(path))  # noqa: PTH111 (pathlib raises on names such as ~old)


def _choices_of(earlier: Config, case: str | None) -> Config:
    """Return the case, recipe and size of the run that `init_from` names. Its bug flags are left behind."""
    if not earlier or case not in (None, earlier["case"]):
        return {}
    return {key: earlier[key] for key in ("case", "recipe", "size") if key in earlier}


def _inline_changes(case_file: Config, names: dict[str, list[str]]) -> list[Config]:
    """Return the settings of those recipes, sizes and flags that the case keeps in its one file."""
    changes = [case_file.get("recipes", {}).get(name) for name in names["recipe"]]
    changes += [case_file.get("sizes", {}).get(name) for name in names["size"]]
    for flag in names["bug"]:
        if flag in case_file["bugs"]:
            changes.append(case_file["bugs"][flag].get("set"))
        else:
            changes.append(case_file.get("original"))
    return [change for change in changes if change]


def _with_changes(case_file: Config, changes: Sequence[Config]) -> Config:
    """Apply inline changes. Unlike in Hydra's merging, a new `_target_` drops the old arguments."""
    for change in changes:
        case_file = overlay(case_file, nested(change))
    return case_file


def _case_option(settings: Config) -> Option:
    """Take these settings for the case. Their schedule replaces the shared one."""
    return Option("case", settings, cleared={"schedule": None})


def _earlier_option(earlier: Config, chosen: Config, own: Config, has_data: bool, mappings: set[str]) -> Option:
    """Put what `init_from` brings above the run's `own` files, and below all that the user sets."""
    settings = overlay(for_fine_tuning(own), inherited(earlier, chosen, own, has_data, mappings))
    if "_target_" not in settings.get("model", ()):
        return Option("earlier", settings, cleared={})
    # Another class would not take the recipe's arguments.
    model = overlay(own["model"], settings["model"])
    return Option("earlier", settings | {"model": model}, cleared={"model": None})


def _under(base: Config, options: Sequence[Option]) -> DictConfig:
    """Merge the options into `base` as Hydra would, which saves a pass."""
    merged = OmegaConf.create(base)
    for option in options:
        merged.merge_with(option.cleared, option.settings)
    return merged
