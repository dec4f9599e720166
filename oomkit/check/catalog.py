"""The changes by name: what each can save at best, and what it costs. Torch is not imported."""

from collections.abc import Iterable
from typing import NamedTuple

from oomkit.support.messages import InputError, quoted


class Saving(NamedTuple):
    """A change removes at most this `share` of what an owner holds in these phases."""

    owner: str
    phases: tuple[str, ...] | None = None  # None is all
    share: float = 1.0


class Kind(NamedTuple):
    """What a change is, what it costs, and the most that it can save."""

    exact: bool  # whether training ends with the same weights, within rounding
    slowdown: int  # a rank, and no measurement: it orders remedies that are otherwise equal
    savings: tuple[Saving, ...]
    price: str


_GRAPH = Saving("saved activations"), Saving("temporaries", ("forward", "backward", "validation", "inference"))
_STEP = Saving("temporaries", ("optimizer",))

CHANGES = {
    "no_grad": Kind(True, 0, _GRAPH, "none"),
    "expandable_segments": Kind(True, 0, (), "slower calls to the allocator while memory grows; Linux only"),
    "single_tensor_step": Kind(True, 1, (_STEP,), "more kernel launches in the optimizer's step"),
    "chunked_loss": Kind(True, 2, _GRAPH, "the last layer runs forward twice"),
    "checkpointing": Kind(True, 3, _GRAPH, "up to a third more arithmetic, as the blocks run forward twice"),
    "micro_batches": Kind(True, 4, _GRAPH, "smaller kernels, and a second forward pass"),
    "offload": Kind(True, 8, _GRAPH, "transfers: the activations go to the host's RAM and back in every step"),
    "bf16": Kind(
        False,
        0,
        tuple(saving._replace(share=0.5) for saving in _GRAPH),
        "other numbers, with 8 bits of precision for 24. A card before Ampere, such as a T4, needs float16 instead",
    ),
    "adam_8bit": Kind(
        False,
        0,
        (Saving("optimizer state", share=0.75), _STEP),
        "other numbers, from moments of 8 bits. It needs bitsandbytes",
    ),
    "adafactor": Kind(
        False,
        1,
        (Saving("optimizer state"), _STEP),
        "other numbers, from an optimizer with no momentum. Tune the learning rate again",
    ),
}


def parse_changes(text: str) -> list[str]:
    """`bf16,checkpointing` as names, in the catalog's order."""
    names = [name.strip() for name in text.split(",")]
    for name in names:
        if name not in CHANGES:
            raise InputError(f"--with knows no change {quoted(name)}. Name some of {','.join(CHANGES)}.")
    return in_order(names)


def in_order(names: Iterable[str]) -> list[str]:
    return sorted(set(names), key=list(CHANGES).index)


def is_exact(names: Iterable[str]) -> bool:
    return all(CHANGES[name].exact for name in names)
