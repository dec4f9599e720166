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
        card, margin = f"the {self.card.name}'s {format_bytes(self.card.bytes)}", format_bytes(self.margin)
        if self.tight:
            return f"Too tight to count on: {needs} of {card}, and may take up to {margin} more."
        if self.full_in:
            return f"Does not fit: {needs}, and passes {card} in {self.full_in}."
        return f"Fits: {needs} of {card}, and may take up to {margin} more."

    def to_dict(self) -> dict[str, Any]:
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
    """`tensors` is their peak. `projected` of those bytes are not in the record: a loop would have grown by them."""
    expandable = expandable_segments()
    roomy = replay(record, expandable=expandable)
    unknown = max(roomy.with_unknown - roomy.allocated, 0)
    margin = unknown + int(_MARGIN * (roomy.reserved + projected))
    # A full card makes the allocator return what it has cached, so a job may fit in less than it takes when it can.
    peaks, full_in = roomy, None
    for capacity in (card.bytes - CONTEXT_BYTES - margin, card.bytes - CONTEXT_BYTES):
        if roomy.reserved + projected <= capacity:
            peaks = roomy
            break
        peaks = replay(record, capacity - projected, expandable)
        if peaks.full_in is None:
            break
        full_in = projected_in if projected else peaks.full_in
    allocated = max(peaks.allocated + projected, tensors)
    reserved = max(peaks.reserved + projected, allocated)
    optional = min(roomy.with_optional - roomy.allocated, card.bytes - CONTEXT_BYTES - reserved)
    return Usage(card, tensors, allocated, reserved, max(margin, optional), full_in)


def expandable_segments() -> bool:
    settings = " ".join(os.environ.get(name, "") for name in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"))
    return re.search(r"expandable_segments\s*:\s*True", settings) is not None
