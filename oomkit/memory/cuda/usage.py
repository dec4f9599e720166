"""All that a card would hold for a record of requests, and whether that fits."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from oomkit.memory.cuda.allocator import replay
from oomkit.memory.records.requests import Event
from oomkit.support.cards import CONTEXT_BYTES, Card
from oomkit.support.units import format_bytes

# For what no rule gives: the kernels that the context loads as it goes, temporaries that are not modelled, and the
# order of requests, which moves the fragmentation.
_MARGIN = 0.08  # of what is reserved


@dataclass(frozen=True)
class Usage:
    """What a program takes on a card: tensors, workspaces, fragmentation and context."""

    card: Card
    tensors: int
    allocated: int  # with the kernels' workspaces, and each request rounded up
    reserved: int  # with what the allocator holds and cannot use
    margin: int
    full_in: str | None  # the phase in which the card is full, if the margin is taken too

    @property
    def total(self) -> int:
        return self.reserved + CONTEXT_BYTES

    @property
    def tight(self) -> bool:
        """Tell whether only the margin keeps it from fitting."""
        return self.full_in is not None and self.total <= self.card.bytes

    @property
    def parts(self) -> dict[str, int]:
        return {
            "tensors": self.tensors,
            "workspaces": self.allocated - self.tensors,
            "fragmentation": self.reserved - self.allocated,
            "context": CONTEXT_BYTES,
        }

    @property
    def verdict(self) -> str:
        needs = f"it needs {format_bytes(self.total)}"
        card = f"the {self.card.name}'s {format_bytes(self.card.bytes)}"
        margin = format_bytes(self.margin)
        if self.tight:
            return f"Too tight to count on: {needs} of {card}, and may take up to {margin} more."
        if self.full_in:
            return f"Does not fit: {needs}, and passes {card} in {self.full_in}."
        return f"Fits: {needs} of {card}, and may take up to {margin} more."

    def to_dict(self) -> dict[str, Any]:
        """Return its keys of `memory` in result.json."""
        return {
            "gpu": self.card.name,
            "cuda_peak_allocated_bytes": self.allocated,
            "cuda_peak_reserved_bytes": self.reserved,
            "device_bytes": self.total,
            "margin_bytes": self.margin,
            "tight": self.tight,
            "on_card": self.parts,
        }


def usage(record: Sequence[Event], card: Card, tensors: int, projected: int, projected_in: str) -> Usage:
    """Replay a record through the allocator, and work out what it takes on a card and whether that fits.

    Args:
        record: The program's requests and frees.
        card: The card.
        tensors: The peak of the tensors, with projected growth.
        projected: The part of that which is not in the record, since a loop would have grown by it.
        projected_in: The phase to name if the card is full with that growth.
    """
    expandable = expandable_segments()
    room = card.bytes - CONTEXT_BYTES
    unlimited = replay(record, expandable=expandable)
    unknown = max(unlimited.with_unknown - unlimited.allocated, 0)
    margin = unknown + int(_MARGIN * (unlimited.reserved + projected))
    # A full card makes the allocator return what it has cached, so a job may fit in less than it takes when it can.
    full_in = None
    for capacity in (room - margin, room):
        if unlimited.reserved + projected <= capacity:
            peaks = unlimited
            break
        peaks = replay(record, capacity - projected, expandable)
        if peaks.full_in is None:
            break
        full_in = projected_in if projected else peaks.full_in
    allocated = max(peaks.allocated + projected, tensors)
    reserved = max(peaks.reserved + projected, allocated)
    optional = min(unlimited.with_optional - unlimited.allocated, room - reserved)
    return Usage(card, tensors, allocated, reserved, max(margin, optional), full_in)


def expandable_segments() -> bool:
    """Tell whether the environment turns on the allocator's `expandable_segments`."""
    settings = " ".join(os.environ.get(name, "") for name in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"))
    return re.search(r"expandable_segments\s*:\s*True", settings) is not None
