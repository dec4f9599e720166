"""What a run takes of a card: none if the installed torch cannot drive it, and the Triton kernels if asked."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from typing import Any

import torch
from lightning_fabric.utilities.exceptions import MisconfigurationException
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.accelerators import CUDAAccelerator

from oomkit.memory.cuda.machine import cuda_fault
from oomkit.support.compiled import Choice
from oomkit.support.messages import InputError, log
from oomkit.support.patches import Patches


@contextmanager
def working_device(options: dict[str, Any], planning: bool) -> Iterator[dict[str, Any]]:
    """Hide a card that torch cannot drive, and yield the Trainer's options that change for the CPU.

    Lightning makes torch count cards through NVML, which also sees those whose driver is too old. Even an optimizer on
    the CPU would then ask such a card for its stream.
    """
    accelerator = options["accelerator"]
    cards = _cards(options)
    fault = cuda_fault(_own_card(cards)) if cards else None
    if not fault:
        yield {}
        return
    reason = f"torch {torch.__version__} cannot drive the GPU: {fault}"
    if accelerator in ("gpu", "cuda") and not planning:
        raise InputError(f"{reason}. Install a torch that suits it, or set trainer.accelerator=cpu.")
    if accelerator == "auto" and not planning:
        log.warning("Training on the CPU, as %s.", reason)
    with Patches() as patches:
        patches.set(torch.cuda, "is_available", lambda: False)
        patches.set(torch.cuda, "device_count", lambda: 0)
        yield {"accelerator": "cpu", "devices": len(cards)} if accelerator == "auto" else {}


@contextmanager
def chosen_kernels(triton: bool) -> Iterator[None]:
    """Send CUDA tensors to the Triton kernels within the block, or to their twins in plain torch."""
    if triton and not find_spec("triton"):
        raise InputError("triton=true needs Triton, which comes with torch's CUDA builds for Linux.")
    with Patches() as patches:
        patches.set(Choice, "triton", triton)
        patches.set(Choice, "was_consulted", False)
        yield


class WarnWithoutTritonKernel(Callback):
    """Warns once if a whole epoch has not reached a Triton kernel. Code that has one calls `takes_triton`."""

    def __init__(self) -> None:
        self._has_trained = False  # a resumed epoch may have no batch left
        self._warned = False

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        self._has_trained = True

    def on_train_epoch_end(self, trainer: Trainer, task: LightningModule) -> None:
        if self._has_trained and not Choice.was_consulted and not self._warned:
            self._warned = True
            log.warning("triton=true has no effect: this model has no Triton kernel.")


def _own_card(cards: list[int]) -> int:
    rank = int(os.environ.get("LOCAL_RANK", 0))
    return cards[rank % len(cards)]


def _cards(options: dict[str, Any]) -> list[int]:
    """List the cards that the run would touch."""
    if not CUDAAccelerator.is_available():
        return []
    if options["accelerator"] in ("auto", "gpu", "cuda"):
        with suppress(MisconfigurationException, ValueError, TypeError):  # `make_trainer` explains these
            devices = -1 if options["devices"] == "auto" else options["devices"]
            return CUDAAccelerator.parse_devices(devices) or [0]
    return [0]
