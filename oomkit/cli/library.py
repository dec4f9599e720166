"""The commands, called from Python."""

import json
from argparse import Namespace
from collections.abc import Sequence
from os import PathLike, fspath
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

from oomkit.cli.evaluate import scores_of
from oomkit.cli.export import export
from oomkit.cli.train import train
from oomkit.config.compose import Composed, command_config
from oomkit.config.launch import launch
from oomkit.data.frames import SCRATCH_PREFIX, is_frame, saved
from oomkit.runs.folder import RunFolder
from oomkit.support.console import show_notes
from oomkit.support.messages import InputError, unprefixed_keys
from oomkit.support.streams import accept_any_text

_INTERRUPTED = 128  # and the signal's number


def train_from_python(settings: Sequence[str | dict[str, Any]]) -> dict[str, Any]:
    folders: list[Path] = []

    def run(job: Composed) -> int:
        folders.append(Path(job.config["out"]))
        return train(job)

    accept_any_text(encoding=None)  # the encoding is the calling program's choice
    show_notes()
    with TemporaryDirectory(prefix=SCRATCH_PREFIX) as scratch:
        words = [word for setting in settings for word in _as_words(setting, scratch)]
        options = Namespace(settings=words, config_dir=None, config_name="train", multirun=False, info=None, cfg=None)
        status = launch(options, run)
    if status > _INTERRUPTED:
        raise KeyboardInterrupt
    if not folders:
        raise InputError("These settings ran a sweep, which has a result.json in each job's folder and none in all.")
    return RunFolder(folders[0]).result()


def evaluate_from_python(settings: dict[str, Any]) -> dict[str, Any]:
    with TemporaryDirectory(prefix=SCRATCH_PREFIX) as scratch, unprefixed_keys():
        return scores_of(command_config("evaluate", _as_words(settings, scratch)))


def export_from_python(run: str | PathLike[str], output: str | PathLike[str]) -> None:
    export(command_config("export", [f"run={fspath(run)}", f"output={fspath(output)}"]))


def _as_words(setting: str | dict[str, Any], scratch: str) -> list[str]:
    """Write a setting as words of a command line. A frame is saved under `scratch`, and named by its path."""
    if isinstance(setting, str):
        return [setting]
    words = []
    for key, value in setting.items():
        if is_frame(value):
            value = saved(value, mkdtemp(dir=scratch))
        words.append(f"{key}={_as_text(value)}")
    return words


def _as_text(value: Any) -> str:
    return fspath(value) if isinstance(value, str | PathLike) else json.dumps(value, ensure_ascii=False)
