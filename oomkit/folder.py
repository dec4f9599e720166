"""A run's folder: where each of its files is, and the version of their formats."""

import json
from os import PathLike
from pathlib import Path
from typing import Any

import yaml

from oomkit.config.catalog import read_yaml
from oomkit.files import write_text
from oomkit.messages import InputError

FORMAT = 1


def check_format(content: Any, path: Path) -> None:
    version = content.get("format") if isinstance(content, dict) else None
    if type(version) is not int:
        raise InputError(f"{path} was not written by oomkit, or is damaged.")
    if version > FORMAT:
        raise InputError(f"{path} has format {version}, and this oomkit reads up to {FORMAT}. Upgrade oomkit.")


class RunFolder:
    def __init__(self, path: str | PathLike[str]) -> None:
        self.path = Path(path)
        self.assets = self.path / "assets"
        self.best = self.path / "checkpoints" / "best.pt"  # the weights with the best validation score
        self.last = self.path / "checkpoints" / "last.ckpt"  # all that `resume` needs
        self.refit = self.path / "checkpoints" / "refit.pt"  # the best weights, trained on with the validation data
        self.refit_last = self.path / "checkpoints" / "refit.ckpt"  # only while that is under way
        self.report = self.path / "report.html"
        self._config = self.path / "config.yaml"
        self._metrics = self.path / "metrics.jsonl"

    def weights(self) -> Path:
        """The checkpoint to predict with. A run that was interrupted in its first epoch has only the last."""
        for path in (self.refit, self.best, self.last):
            if path.exists():
                return path
        raise InputError(f"{self.path} holds no trained weights. Its result.json says how the run ended.")

    def check_unused(self) -> None:
        if self._config.exists():
            raise InputError(f"{self.path} already holds a run. Choose another out=, or use resume={self.path}.")
        if any(path.is_file() for path in (self.path, *self.path.parents)):
            raise InputError(f"out={self.path} cannot be a folder, as a file is in the way. Choose another.")

    def config(self) -> dict[str, Any]:
        if not self._config.is_file():
            raise InputError(f"{self.path} is no run's folder: it has no config.yaml.")
        config = read_yaml(self._config)
        check_format(config, self._config)
        if not {"case", "data", "task"} <= config.keys():
            raise InputError(f"{self._config} is incomplete. Restore it from a copy.")
        return {key: value for key, value in config.items() if key not in ("format", "data_fingerprint")}

    def fingerprint(self) -> str | None:
        """Of the data that the run was trained on."""
        return read_yaml(self._config).get("data_fingerprint")

    def write_config(self, config: dict[str, Any], fingerprint: str | None) -> None:
        content = {"format": FORMAT} | config | {"data_fingerprint": fingerprint}
        write_text(self._config, yaml.safe_dump(content, sort_keys=False, allow_unicode=True))

    def write_metrics(self, rows: list[dict[str, Any]]) -> None:
        write_text(self._metrics, "".join(json.dumps({"format": FORMAT} | row) + "\n" for row in rows))

    def write_result(self, result: dict[str, Any]) -> None:
        write_text(self.path / "result.json", json.dumps({"format": FORMAT} | result, indent=2) + "\n")
