"""A plan's weights mean nothing, so what it saves with `torch.save` stays in this process."""

import builtins
import io
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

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
        for name in ("remove", "unlink"):  # the checkpoint that would have replaced this one was not written
            patches.set(os, name, self._answer(getattr(os, name), None, or_real_checkpoint=True))
        for name, answer in (("exists", True), ("isfile", True), ("getsize", 1)):
            patches.set(os.path, name, self._answer(getattr(os.path, name), answer))

    def _answer(self, real: Any, answer: Any, or_real_checkpoint: bool = False) -> Any:
        def pretended(path: Any, **kwargs: Any) -> Any:
            named = isinstance(path, str | os.PathLike) and not kwargs
            if named and (_key(path) in self.saved or (or_real_checkpoint and self._is_checkpoint(Path(path)))):
                return answer
            return real(path, **kwargs)

        return pretended

    def save(self, obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        with _disable_current_modes():
            self.saved[_key(f)] = tree_map_only(torch.Tensor, _stand_in, obj)

    def load(self, f: Any, *args: Any, **kwargs: Any) -> Any:
        if _key(f) not in self.saved:
            return self._load(f, *args, **kwargs)
        return tree_map_only(torch.Tensor, _restored, self.saved[_key(f)])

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


def _stand_in(tensor: torch.Tensor) -> torch.Tensor:
    """Keeping the tensor itself would keep its memory counted."""
    if tensor.is_floating_point() and tensor.layout == torch.strided and tensor.numel() > 2**16:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    return tensor.detach().clone()


def _restored(tensor: torch.Tensor) -> torch.Tensor:
    return torch.zeros(tensor.shape, dtype=tensor.dtype) if tensor.is_meta else tensor.clone()


def _key(target: Any) -> Any:
    name = target if isinstance(target, str | os.PathLike) else getattr(target, "name", None)
    return Path(name).absolute() if isinstance(name, str | os.PathLike) else id(target)
