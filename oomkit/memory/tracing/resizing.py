"""Storages that are emptied and filled again in place, as FSDP does with weights. No operator is called for that."""

from dataclasses import replace

import torch
from torch import UntypedStorage

from oomkit.memory import internals
from oomkit.memory.tracing.storages import Storages
from oomkit.support.patches import Patches, pass_on


def follow_resizing(patches: Patches, storages: Storages) -> None:
    """Patch `UntypedStorage.resize_`, so that a resized storage counts at its new size."""
    resize = UntypedStorage.resize_

    def resized(storage: UntypedStorage, size: int) -> UntypedStorage:
        with internals.untraced():
            whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        allocation = storages.allocation_of(whole)
        if allocation and allocation.unbacked and size <= UntypedStorage.nbytes(storage):
            vars(storage).update(size=lambda: size, nbytes=lambda: size)  # its pages are mapped, and cost nothing
        else:
            pass_on(resize, storage, size)
        if allocation:
            ledger = storages.ledger
            successor = replace(allocation, bytes=size, phase=ledger.phase, iteration=ledger.iteration)
            storages.register(successor, whole, refuse=False)
        return storage

    patches.set(UntypedStorage, "resize_", resized)
