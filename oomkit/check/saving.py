"""A plan's weights mean nothing, so what it saves with `torch.save` stays in this process."""

import builtins
import io
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from oomkit.check.patching import Patches

_SIGNATURES = (b"PK", b"\x80\x02")  # of torch's two formats


class HeldBackSaves:
    def __init__(self) -> None:
        self.saved: dict[Any, Any] = {}
        self._open, self._load = builtins.open, torch.load

    def install(self, patches: Patches) -> None:
        for owner in (torch, torch.serialization):
            patches.set(owner, "save", self.save)
        patches.set(torch, "load", self.load)
        for module in (builtins, io):
            patches.set(module, "open", self.open)
        for owner, names in ((os, "replace rename"), (shutil, "move copy copy2 copyfile")):
            for name in names.split():
                patches.set(owner, name, self._transfer(getattr(owner, name)))

    def save(self, obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        self.saved[_key(f)] = obj

    def load(self, f: Any, *args: Any, **kwargs: Any) -> Any:
        return self.saved[_key(f)] if _key(f) in self.saved else self._load(f, *args, **kwargs)

    def open(self, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        """`torch.save(model, open(path, "wb"))` would empty a checkpoint before `torch.save` is even called."""
        if "w" in mode and "b" in mode and isinstance(file, str | os.PathLike) and self._is_checkpoint(Path(file)):
            sink = io.BytesIO()
            sink.name = os.fspath(file)
            return sink
        return self._open(file, mode, *args, **kwargs)

    def _is_checkpoint(self, path: Path) -> bool:
        with suppress(OSError):
            if path.is_file() and path.suffix not in (".npz", ".zip", ".xlsx"):
                with self._open(path, "rb") as file:
                    return file.read(2) in _SIGNATURES
        return False

    def _transfer(self, real: Any) -> Any:
        """Saving beside a checkpoint and renaming must not replace it either."""

        def transfer(src: Any, dst: Any, *args: Any, **kwargs: Any) -> Any:
            if _key(src) not in self.saved:
                return real(src, dst, *args, **kwargs)
            self.saved[_key(dst)] = self.saved[_key(src)]
            return dst

        return transfer


def _key(target: Any) -> Any:
    name = target if isinstance(target, str | os.PathLike) else getattr(target, "name", None)
    return Path(name).absolute() if isinstance(name, str | os.PathLike) else id(target)
