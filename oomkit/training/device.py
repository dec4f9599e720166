"""What a run takes of a card: none if the installed torch cannot drive it, and the Triton kernels if asked."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from typing import Any

import torch
from lightning_fabric.utilities.exceptions import MisconfigurationException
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
    accelerator, cards = options["accelerator"], _cards(options)
    if not cards or not (fault := cuda_fault(cards[int(os.environ.get("LOCAL_RANK", 0)) % len(cards)])):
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
    if triton and not find_spec("triton"):
        raise InputError("triton=true needs Triton, which comes with torch's CUDA builds for Linux.")
    with Patches() as patches:
        patches.set(Choice, "triton", triton)
        yield


def _cards(options: dict[str, Any]) -> list[int]:
    """List the cards that the run would touch."""
    if not CUDAAccelerator.is_available():
        return []
    if options["accelerator"] in ("auto", "gpu", "cuda"):
        with suppress(MisconfigurationException, ValueError, TypeError):  # `make_trainer` explains these
            return CUDAAccelerator.parse_devices(-1 if options["devices"] == "auto" else options["devices"]) or [0]
    return [0]
