"""Keeping what a stored config writes inside its run's folder. The folder may come from anyone."""

import os
import re
from collections.abc import Container
from pathlib import Path, PureWindowsPath
from typing import Any

from oomkit.runs.folder import RunFolder
from oomkit.support.messages import InputError, quoted

_PLUGIN_SECTIONS = "trainer", "callbacks", "logger"  # the only parts of a config that may write files
_FOLDERS = ("dir", "dirpath", "directory", "folder", "root")  # how the names of their places end
_FILES = ("path", "file")


def confined(config: dict[str, Any], folder: Path, named: Container[str]) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the config with its plug-ins' places moved into the folder, and the outside places that they had.

    Keys that the command line has `named` again are left alone.
    """
    confiner = _Confiner(folder, named)
    sections = {name: confiner.confine(config[name], name) for name in _PLUGIN_SECTIONS if name in config}
    return config | sections, confiner.moved


class _Confiner:
    """Walks the sections of one stored config."""

    def __init__(self, folder: Path, named: Container[str]) -> None:
        self.folder = folder
        self.named = named
        self.moved: dict[str, str] = {}  # the outside place that each key had

    def confine(self, value: Any, key: str) -> Any:
        if key in self.named:
            return value
        if isinstance(value, dict):
            return {name: self.confine(entry, f"{key}.{name}") for name, entry in value.items()}
        if isinstance(value, list):
            return [self.confine(entry, f"{key}.{number}") for number, entry in enumerate(value)]
        if not isinstance(value, str):
            return value
        if key.endswith(_FOLDERS + _FILES) and "://" not in value:
            return self._place_inside(value, key)
        if _leads_away(value) or "._args_." in key:
            raise InputError(
                f"{self.folder}: the stored {key} is {quoted(value)}, which may lead outside the run's folder. "
                f"If you mean that, name it again on the command line, as {key}=…"
            )
        return value

    def _place_inside(self, value: str, key: str) -> str:
        root = self.folder.resolve()
        place = Path(os.path.normpath(root / os.path.expanduser(value)))  # noqa: PTH111 (pathlib raises on ~nobody)
        if not place.is_relative_to(root):
            self.moved[key] = value
            place = root if key.endswith(_FOLDERS) else root / f"moved-{place.name}"
        # A logger's relative folder is looked for in the run's, also after that has been moved.
        if re.fullmatch(r"logger\.(\w+\.)?save_dir", key):
            place = place.relative_to(root)
        return str(place)


def _leads_away(text: str) -> bool:
    """Tell whether a text, taken as a path or a URL, could name a place outside the current folder."""
    path = PureWindowsPath(text)  # which knows both kinds of separator
    is_absolute = bool(path.root and path.name)
    return is_absolute or ".." in path.parts or text.startswith(("~", "file:")) or "://" in text


def check_links(run: RunFolder, config: dict[str, Any]) -> None:
    """Refuse a link that would lead a resumed run's writes outside its folder."""
    trainer = config["trainer"]
    has_plugins = config["callbacks"] or config["logger"] or trainer["logger"] or "_target_" in str(trainer)
    writes_anywhere = has_plugins or trainer.get("profiler") or trainer.get("enable_checkpointing")
    places = {run.last.parent}
    if writes_anywhere:
        # A link in place of one of our own files does no harm: it is replaced, and not written through.
        places = set(run.path.rglob("*")) - set(run.files)
    for path in places:
        if path.is_symlink() and not Path(os.path.realpath(path)).is_relative_to(run.path.resolve()):
            raise InputError(
                f"{path} is a link to outside the run's folder, and a resumed run writes nowhere else. "
                "Put a copy in its place, or use init_from= to start a new run."
            )
