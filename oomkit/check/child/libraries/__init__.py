"""Adapters for the libraries that a script may use, one file for each.

`_ADAPTERS` registers them. Each is loaded when the script imports the module that it adapts.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

import torch

from oomkit.check.child.loops.truncation import Loops
from oomkit.support.patches import Patches, after_import, passes_through

MAX_ACCUMULATED = 2  # from the second batch on, the gradients are there before the forward pass, and no more comes
_ADAPTERS = {
    "pytorch_lightning.trainer.trainer": "lightning.adapt_trainer",
    "lightning.pytorch.trainer.trainer": "lightning.adapt_trainer",
    "lightning_fabric.fabric": "lightning.adapt_fabric",
    "lightning.fabric.fabric": "lightning.adapt_fabric",
    "transformers.trainer": "transformers.adapt_trainer",
    "transformers.generation.utils": "transformers.adapt_generate",
    "transformers.modeling_layers": "transformers.adapt_layers",
    "triton.runtime.autotuner": "triton.adapt",
    "accelerate.state": "accelerate.adapt",
    "torch.optim.lbfgs": "lbfgs.adapt",
    "torch.distributed": "distributed.adapt",
}


@dataclass(frozen=True)
class Context:
    """What an adapter of a library needs of the running plan."""

    patches: Patches
    loops: Loops
    pretend: bool  # whether the GPU is pretended
    nproc: int | None
    notes: list[str]
    advice: dict[str, str]  # by topic, what suits this program better than the usual advice


def install_adapters(context: Context) -> None:
    """Have each adapter run as soon as its module has been imported."""

    def load(name: str, module: ModuleType) -> None:
        file, function = name.split(".")
        adapt = getattr(import_module(f"{__name__}.{file}"), function)
        adapt(module, context)

    def hide_cuda(patches: Patches) -> None:
        patches.set(torch.cuda, "is_available", lambda: False)

    after_import(context.patches, {module: partial(load, name) for module, name in _ADAPTERS.items()})
    if context.pretend:  # bitsandbytes would load its CUDA library
        after_import(context.patches, {"bitsandbytes": partial(load, "bitsandbytes.adapt")}, meanwhile=hide_cuda)


class Followed:
    """Wraps a loader, so that a library's own loop over it is cut as the script's loops are."""

    def __init__(self, loader: Any, loops: Loops, length: int | None = None) -> None:
        self._loader = loader
        self._loops = loops
        self._length = length

    def __iter__(self) -> Iterator[Any]:
        return iter(self._loops.over(self._loader, self._loops.monitor.locator.here(), self._length))

    @passes_through
    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)
