"""Saving stand-ins for checkpoints. A plan's weights mean nothing, and would fill the disk with zeros."""

import json
import os
import struct
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from types import ModuleType
from typing import IO, Any
from uuid import uuid4

import torch

from oomkit.check.child.sandbox.held import HeldBack
from oomkit.memory.internals import tree_map_only, untraced
from oomkit.support.patches import Patches, after_import, pass_on

_TOKEN_BYTES = 32


class HeldBackSaves:
    """Replaces `torch.save`: the object stays in this process, and the file holds a token that can be moved."""

    def __init__(self, held: HeldBack) -> None:
        self._held = held
        self._load = torch.load
        self._saved: dict[bytes, Any] = {}

    def install(self, patches: Patches) -> None:
        for owner in (torch, torch.serialization):
            patches.set(owner, "save", self.save)
            patches.set(owner, "load", self.load)

        def patch_safetensors(module: ModuleType) -> None:
            load = module.load_file

            def load_file(filename: Any, device: Any = "cpu", **options: Any) -> dict[str, torch.Tensor]:
                """Map a safetensors file, which for a device the library would read whole."""
                return {name: tensor.to(device) for name, tensor in pass_on(load, filename, **options).items()}

            patches.set(module, "save_file", self.save_safetensors)
            patches.set(module, "load_file", load_file)

        after_import(patches, {"safetensors.torch": patch_safetensors})

    def save(self, obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        token = uuid4().hex.encode()
        self._saved[token] = tree_map_only(torch.Tensor, _Saved, obj)
        with self._open(f, "w") as file:
            file.write(token)

    def load(self, f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Return the object behind a token, or load a real file as torch does."""
        with self._open(f, "r") as file:
            start = file.tell()
            token = file.read(_TOKEN_BYTES)
            if token in self._saved:
                return tree_map_only(_Saved, lambda saved: saved.restored(map_location), self._saved[token])
            file.seek(start)
        return pass_on(self._load, self._held.place(f, "r"), map_location, *args, **kwargs)

    def save_safetensors(
        self, tensors: dict[str, torch.Tensor], filename: str | os.PathLike[str], metadata: dict[str, str] | None = None
    ) -> None:
        """Write a valid safetensors file, in which large tensors are holes that take no room."""
        header: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
        contents: list[tuple[int, bytes]] = []  # each with its offset in the data
        size = 0
        for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].element_size()):  # keeps them aligned
            entry, content = _serialised(name, tensor)
            header[name] = entry | {"shape": list(tensor.shape), "data_offsets": [size, size + tensor.nbytes]}
            contents.append((size, content))
            size += tensor.nbytes

        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        with self._open(filename, "w") as file:
            data_start = file.write(struct.pack("<Q", len(text)) + text)
            file.truncate(data_start + size)
            for offset, content in contents:
                file.seek(data_start + offset)
                file.write(content)

    def _open(self, f: Any, mode: str) -> AbstractContextManager[IO[bytes]]:
        if not isinstance(f, str | os.PathLike):
            return nullcontext(f)
        return Path(f).open(f"{mode}b")


def _is_large(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and tensor.layout == torch.strided and tensor.numel() > 2**16


def _serialised(name: str, tensor: torch.Tensor) -> tuple[dict[str, Any], bytes]:
    """Return the header's entry and the bytes that safetensors writes for one tensor. A large one has no bytes."""
    from safetensors.torch import save

    with untraced():
        stored = torch.empty(0, dtype=tensor.dtype) if _is_large(tensor) else tensor.contiguous()
        file = save({name: stored})
    data_start = 8 + struct.unpack_from("<Q", file)[0]  # the header follows its length, which has 8 bytes
    return json.loads(file[8:data_start])[name], file[data_start:]


class _Saved:
    """A saved tensor's description, with its values if it is small. The tensor itself would stay counted."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.shape = tensor.shape
        self.dtype = tensor.dtype
        self.device = tensor.device
        with untraced():
            self.values = None if _is_large(tensor) else tensor.detach().clone()

    def restored(self, map_location: Any) -> torch.Tensor:
        """Make the tensor anew, where `torch.load` would put it. A large one is all zeros."""
        if isinstance(map_location, dict):
            device = map_location.get(str(self.device), self.device)
        elif callable(map_location):  # a function is nearly always there to keep the storage on the host
            device = "cpu"
        elif map_location is None:
            device = self.device
        else:
            device = map_location
        if self.values is None:
            return torch.zeros(self.shape, dtype=self.dtype, device=device)
        return self.values.to(device, copy=True)
