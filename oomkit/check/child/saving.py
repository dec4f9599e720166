"""A plan's weights mean nothing, and written out they would fill the disk with zeros. So stand-ins are saved."""

import json
import os
import struct
from contextlib import nullcontext
from pathlib import Path
from types import ModuleType
from typing import Any
from uuid import uuid4

import torch

from oomkit.check.child.sandbox.held import HeldBack
from oomkit.memory.internals import tree_map_only, untraced
from oomkit.support.patches import Patches, after_import, pass_on

_TOKEN_BYTES = 32


class HeldBackSaves:
    """`torch.save` keeps its object in this process. The file holds a token, and can be moved and copied."""

    def __init__(self, held: HeldBack) -> None:
        self._held, self._load = held, torch.load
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
        with self._open(f, "r") as file:
            start, token = file.tell(), file.read(_TOKEN_BYTES)
            if token in self._saved:
                return tree_map_only(_Saved, lambda saved: saved.restored(map_location), self._saved[token])
            file.seek(start)
        return pass_on(self._load, self._held.place(f, "r"), map_location, *args, **kwargs)

    def save_safetensors(self, tensors: dict[str, torch.Tensor], filename: Any, metadata: Any = None) -> None:
        """A valid file, in which large tensors are holes that take no room."""
        from safetensors.torch import save

        header: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
        contents, size = {}, 0
        for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].element_size()):  # keeps them aligned
            with untraced():
                alone = save({name: torch.empty(0, dtype=tensor.dtype) if _is_large(tensor) else tensor.contiguous()})
            start = 8 + struct.unpack_from("<Q", alone)[0]
            place = {"shape": list(tensor.shape), "data_offsets": [size, size + tensor.nbytes]}
            header[name] = json.loads(alone[8:start])[name] | place
            contents[name], size = alone[start:], size + tensor.nbytes
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        with self._open(filename, "w") as file:
            start = file.write(struct.pack("<Q", len(text)) + text)
            file.truncate(start + size)
            for name, content in contents.items():
                file.seek(start + header[name]["data_offsets"][0])
                file.write(content)

    def _open(self, f: Any, mode: str) -> Any:
        if not isinstance(f, str | os.PathLike):
            return nullcontext(f)
        return Path(f).open(f"{mode}b")


def _is_large(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and tensor.layout == torch.strided and tensor.numel() > 2**16


class _Saved:
    """Keeping the tensor itself would keep its memory counted."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.shape, self.dtype, self.device = tensor.shape, tensor.dtype, tensor.device
        with untraced():
            self.values = None if _is_large(tensor) else tensor.detach().clone()

    def restored(self, map_location: Any) -> torch.Tensor:
        if isinstance(map_location, dict):
            device = map_location.get(str(self.device), self.device)
        else:  # a function is nearly always there to keep the storage on the host
            device = "cpu" if callable(map_location) else self.device if map_location is None else map_location
        if self.values is None:
            return torch.zeros(self.shape, dtype=self.dtype, device=device)
        return self.values.to(device, copy=True)
