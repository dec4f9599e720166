"""Where a run's results come from: its data and its settings. For a run with a bug flag, the same run without it."""

import json
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypedDict

from oomkit.config.build import task_package
from oomkit.config.tree import Config
from oomkit.data import DataModule
from oomkit.data.frames import was_frame
from oomkit.support.messages import shell_word, shown_path

_SPLITS = "train", "val", "test"


class Cure(TypedDict):
    """What to read and to run after a run with a bug flag."""

    file: str | None  # the case's fix.py, if the run has failed
    command: str


def source_of(config: Config, data: DataModule | None) -> dict[str, str]:
    """Return each split's file, or `generated`."""
    paths = {split: Path(config["data"][split]) for split in _SPLITS if config["data"].get(split)}
    if not paths:
        return {"train": "generated" if data and data.is_generated else "the case's own"}
    return {split: f"a {path.stem}" if was_frame(path) else shown_path(path) for split, path in paths.items()}


def settings_as_typed(settings: dict[str, Any]) -> list[str]:
    """Write changed settings as the words of a command line."""
    words = []
    for key, value in settings.items():
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, separators=(",", ":"))
        words.append(shell_word(key) if key.startswith("~") else f"{key}={shell_word(text)}")
    return words


def cure_of(config: Config, changed: dict[str, Any], config_dir: Path | None, has_failed: bool) -> Cure | None:
    """Return the cure, if the run has a bug flag."""
    if not config["bug"]:
        return None
    settings = {"case": config["case"]}
    files = {f"data.{split}": config["data"][split] for split in _SPLITS if config["data"].get(split)}
    settings |= {key: shown_path(path) for key, path in files.items()} or {"size": config["size"]}
    settings |= {key: value for key, value in changed.items() if key != "resume"}
    words = ["oomkit", "train", *settings_as_typed(settings)]
    if config_dir:
        words.insert(2, f"--config-dir {shell_word(shown_path(config_dir))}")
    return Cure(file=_fix_file(config) if has_failed else None, command=" ".join(words))


def cure_in_words(cure: Cure) -> str:
    """Return the sentence that leads to the cure's command."""
    if cure["file"]:
        return f"A bug flag brought this back. The cure is in {cure['file']}, and this runs it:"
    return "A bug flag is on. This is the same run without it:"


def _fix_file(config: Config) -> str | None:
    spec = find_spec(task_package(config))
    for folder in (spec and spec.submodule_search_locations) or ():
        if Path(folder, "fix.py").is_file():
            return shown_path(Path(folder, "fix.py"))
    return None
