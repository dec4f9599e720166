"""A run's folder: where each of its files is, who may write to it, and the version of their formats."""

import json
import math
import os
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from oomkit.runs import migrate
from oomkit.runs.migrate import FORMAT
from oomkit.runs.trust import check_targets
from oomkit.support.console import is_first_process
from oomkit.support.files import remove_partial_files, strict_json, write_text
from oomkit.support.messages import InputError, shell_word
from oomkit.support.resources import read_yaml


def check_format(content: Any, path: Path) -> None:
    version = content.get("format") if isinstance(content, dict) else None
    if type(version) is not int:
        raise InputError(f"{path} was not written by oomkit, or is damaged.")
    if version > FORMAT:
        raise InputError(f"{path} has format {version}, and this oomkit reads up to {FORMAT}. Upgrade oomkit.")


@contextmanager
def new_folder(given: str | None, name: str) -> Iterator[Path]:
    """Yield the folder that was asked for, or else runs/NAME-TIME, claimed at once so that no other run chooses it."""
    if os.environ.get("LOCAL_RANK", "0") != "0":  # Lightning starts this with the first process's command line
        given = os.environ.get("OOMKIT_OUT", given)
    path = Path(given).absolute() if given else _claim_dated_folder(name)
    os.environ["OOMKIT_OUT"] = str(path)
    try:
        yield path
    finally:
        if not given and is_first_process() and not any(path.iterdir()):
            path.rmdir()


def _claim_dated_folder(name: str) -> Path:
    """Make runs/NAME-TIME, and wait for the next second if another run has it. Other processes only name it."""
    while True:
        path = Path(f"runs/{name}-{time.strftime('%Y%m%d-%H%M%S')}").absolute()
        try:
            if is_first_process():
                path.mkdir(parents=True)
            return path
        except FileExistsError:
            time.sleep(0.2)


_NOT_SETTINGS = "format", "data_fingerprint", "data_files", "changed"  # in config.yaml


class RunFolder:
    """The files of one run."""

    def __init__(self, path: str | PathLike[str]) -> None:
        self.path = Path(path)
        self.assets = self.path / "assets"
        self.best = self.path / "checkpoints" / "best.pt"  # the weights with the best validation score
        self.last = self.path / "checkpoints" / "last.ckpt"  # all that `resume` needs
        self.refit = self.path / "checkpoints" / "refit.pt"  # the best weights, trained on with the validation data
        self.refit_last = self.path / "checkpoints" / "refit.ckpt"  # only while that is under way
        self.start = self.path / "checkpoints" / "start.pt"  # the weights from `init_from`, until training ends
        self.report = self.path / "report.html"
        self._config = self.path / "config.yaml"
        self._metrics = self.path / "metrics.jsonl"
        self._result = self.path / "result.json"
        self._checkpoints = self.best, self.last, self.refit, self.refit_last, self.start
        self.files = (self._config, *self._checkpoints, self.report, self._metrics, self._result)

    def holds_a_run(self) -> bool:
        """Tell a run's folder from one with a config.yaml of some other program."""
        with suppress(OSError):
            return self._config.is_file() and b"\ndata_fingerprint:" in self._config.read_bytes()
        return False

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Be the folder's only writer. The system holds the lock for the process, so a killed run leaves none."""
        if self.path.is_file():
            raise InputError(f"out={self.path} cannot be a folder, as a file is in the way. Choose another.")
        is_new = not self.path.exists()
        file = self.path / ".lock"
        self.path.mkdir(parents=True, exist_ok=True)
        if file.is_symlink():
            file.unlink()
        try:
            lock = FileLock(file).acquire(timeout=0)
        except Timeout:
            raise InputError(f"Another run is writing to {self.path}. Let it end, or choose another out=.") from None
        try:
            with lock:
                try:
                    yield
                finally:
                    with suppress(OSError):  # Windows removes it on release instead
                        file.unlink()
        finally:
            if is_new and not any(self.path.iterdir()):  # a run that was refused leaves nothing
                self.path.rmdir()

    def is_set_up(self) -> bool:
        """Tell whether a run got as far as storing its assets. A full disk or a kill can stop it before."""
        return (self.assets / "index.json").exists() or any(path.exists() for path in self._checkpoints)

    def has_refit(self) -> bool:
        return self.refit.exists() and not migrate.refit_is_stale(self.refit, self.best)

    def weights(self) -> Path:
        """Return the checkpoint to predict with. A run that was interrupted in its first epoch has only the last."""
        if self.has_refit():
            return self.refit
        for path in (self.best, self.last):
            if path.exists():
                return path
        raise InputError(f"{self.path} holds no trained weights. Its result.json says how the run ended.")

    def check_unused(self) -> None:
        """Refuse a folder in which a new run would write over anything."""
        if self.holds_a_run() and self.fingerprint() is not None and not self.is_set_up():
            return  # it was stopped while storing its assets, and starts afresh
        if self._config.exists():
            raise InputError(
                f"{self.path} already holds a run. Choose another out=, or use resume={shell_word(self.path)}."
            )
        for path in (*self.files, self.assets):
            if path.exists():
                raise InputError(f"{path} exists, and a run would write over it. Choose another out=.")

    def abandon(self) -> None:
        """Free the folder of a run that was refused before its first step."""
        self._config.unlink(missing_ok=True)
        shutil.rmtree(self.assets, ignore_errors=True)

    def remove_leftovers(self) -> None:
        """Delete the half-written files of a run that was killed. Only the holder of the lock may."""
        remove_partial_files(self.path)
        if not self.last.parent.is_symlink():
            remove_partial_files(self.last.parent)

    def check_resumable(self) -> None:
        if self.fingerprint() is None:
            raise InputError(f"{self.path} never began to train, so there is nothing to resume. Start a new run.")
        # A kill or a full disk can come between the first epoch's two saves. Starting again then loses nothing.
        is_early = all(row.get("epoch", 0) <= 1 for row in self.rows())
        barely_began = is_early and self.result().get("status") != "ok"
        has_progress = self.refit.exists() or (self.best.exists() and not barely_began)
        if has_progress and not self.last.exists():
            raise InputError(
                f"{self.last} is gone, so the run cannot be resumed. "
                f"To train on from its weights, use init_from={shell_word(self.path)}."
            )

    def config(self) -> dict[str, Any]:
        """Return the stored config as plain data, once it is known to name no code but a case's."""
        config = self._stored()
        check_targets(config, self.path)
        return {key: value for key, value in config.items() if key not in _NOT_SETTINGS}

    def _stored(self) -> dict[str, Any]:
        if not self._config.is_file():
            raise InputError(f"{self.path} is no run's folder: it has no config.yaml.")
        try:
            config = json.loads(json.dumps(read_yaml(self._config)))
        except (TypeError, ValueError) as error:  # such as a date, or an anchor that contains itself
            raise InputError(f"{self._config} cannot be read: {error}") from None
        check_format(config, self._config)
        if "case" not in config or not all(isinstance(config.get(key), dict) for key in ("data", "task")):
            raise InputError(f"{self._config} is incomplete. Restore it from a copy.")
        return migrate.config(config, self.path)

    def fingerprint(self) -> str | None:
        """Return the fingerprint of the data that the run was trained on."""
        return read_yaml(self._config).get("data_fingerprint")

    def inputs(self) -> list[str]:
        """List the files and folders that the run was trained on."""
        stored = self._stored()
        named = [*stored["data"].values(), *(stored.get("data_files") or ())]
        return [name for name in named if isinstance(name, str) and Path(name).is_absolute()]

    def rows(self) -> list[dict[str, Any]]:
        """Read metrics.jsonl. It is only a record, so a run goes on without one that is missing or damaged."""
        with suppress(OSError, ValueError):
            return [_parse_row(line) for line in self._metrics.read_bytes().splitlines()]
        return []

    def result(self) -> dict[str, Any]:
        """Read result.json, or return nothing if it is missing or damaged."""
        with suppress(OSError, ValueError):
            return json.loads(self._result.read_bytes())
        return {}

    def changed_settings(self) -> dict[str, Any]:
        """Return the settings that the run's earlier commands changed from its recipe's.

        Without a record of them, `resume` says that the stored config has them.
        """
        changed = self._stored().get("changed")
        return changed if isinstance(changed, dict) else {"resume": self.path.name}

    def write_config(
        self, config: dict[str, Any], changed: dict[str, Any], fingerprint: str | None, found: Iterable[Path] = ()
    ) -> None:
        """Store the config and what it has `changed`, the data's fingerprint, and the files `found` for it."""
        about_data = {"data_fingerprint": fingerprint, "data_files": sorted(map(str, found))}
        content = {"format": FORMAT} | config | {"changed": changed} | about_data
        write_text(self._config, yaml.safe_dump(content, sort_keys=False, allow_unicode=True))

    def write_metrics(self, rows: list[dict[str, Any]]) -> None:
        write_text(self._metrics, "".join(strict_json({"format": FORMAT} | row) + "\n" for row in rows))

    def write_result(self, result: dict[str, Any]) -> None:
        write_text(self._result, strict_json({"format": FORMAT} | result, indent=2) + "\n")


def _parse_row(line: bytes) -> dict[str, Any]:
    """Read a line of metrics.jsonl, in which null stands for NaN."""
    return {name: math.nan if value is None else value for name, value in json.loads(line).items() if name != "format"}
