"""What is particular to a library. Each adapter is loaded when the program imports the module that it adapts."""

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
    "transformers.generation.stopping_criteria": "transformers.adapt_generate",
    "transformers.generation.utils": "transformers.adapt_texts",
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
    def load(name: str, module: ModuleType) -> None:
        file, function = name.split(".")
        getattr(import_module(f"{__name__}.{file}"), function)(module, context)

    after_import(context.patches, {module: partial(load, name) for module, name in _ADAPTERS.items()})
    if context.pretend:  # or it would load its CUDA library
        hooks = {"bitsandbytes": partial(load, "bitsandbytes.adapt")}
        after_import(context.patches, hooks, lambda patches: patches.set(torch.cuda, "is_available", lambda: False))


class Followed:
    """A loader for a library's own loop, which is then cut as the program's loops are."""

    def __init__(self, loader: Any, loops: Loops, length: int | None = None) -> None:
        self._loader, self._loops, self._length = loader, loops, length

    def __iter__(self) -> Iterator[Any]:
        return iter(self._loops.over(self._loader, self._loops.monitor.locator.here(), self._length))

    @passes_through
    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)
