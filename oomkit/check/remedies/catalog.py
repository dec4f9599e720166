"""The changes by name: what each can save at best, and what it costs. Torch is not imported."""

from collections.abc import Iterable
from typing import NamedTuple

from oomkit.messages import InputError, quoted

_PASSES = ("forward", "backward")
_OF_A_BATCH = ("saved activations", "temporaries")


class Saving(NamedTuple):
    """A change removes at most this `share` of what these owners hold in these phases."""

    owners: tuple[str, ...]
    phases: tuple[str, ...] | None = None  # None is all
    share: float = 1.0


class Kind(NamedTuple):
    exact: bool  # whether training ends with the same weights, within rounding
    slowdown: int  # a rank, and no measurement: it orders remedies that are otherwise equal
    price: str
    savings: tuple[Saving, ...] = ()


CHANGES = {
    "no_grad": Kind(True, 0, "none", (Saving(_OF_A_BATCH),)),
    "expandable_segments": Kind(True, 0, "slower calls to the allocator while memory grows; Linux only"),
    "single_tensor_step": Kind(
        True,
        1,
        "more kernel launches in the optimizer's step",
        (Saving(("temporaries",), ("optimizer",)),),
    ),
    "checkpointing": Kind(
        True,
        3,
        "more arithmetic, as the blocks run forward twice: up to a third more a step",
        (Saving(_OF_A_BATCH, _PASSES),),
    ),
    "offload": Kind(
        True,
        8,
        "transfers: what the backward pass needs goes to the host's RAM and back in every step",
        (Saving(_OF_A_BATCH, _PASSES),),
    ),
    "bf16": Kind(
        False,
        0,
        "other numbers, with 8 bits of precision in place of 24. A card before Ampere, such as a T4, needs float16 "
        "and a GradScaler instead",
        (Saving(_OF_A_BATCH, share=0.5),),
    ),
    "adafactor": Kind(
        False,
        1,
        "other numbers: it is another optimizer, with no momentum, so tune the learning rate again",
        (Saving(("optimizer state",)), Saving(("temporaries",), ("optimizer",))),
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
