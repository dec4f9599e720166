"""The registry of the changes that `--with` applies and `--fix` searches. Torch is not imported.

To add one, write a subclass of `Change` in `child/changes/`, and give it an entry in `CHANGES`.
"""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from oomkit.support.messages import InputError, quoted


class Saving(NamedTuple):
    """A change removes at most this `share` of what an owner holds in these phases."""

    owner: Literal["weights", "gradients", "optimizer state", "saved activations", "inputs", "temporaries"]
    phases: tuple[Literal["forward", "backward", "optimizer", "validation", "inference"], ...] | None = None  # or all
    share: float = 1.0


class Entry(NamedTuple):
    """Where a change is implemented, what it costs, and the most that it can save.

    Attributes:
        implementation: "module.Class", in `child/changes/`.
        wrap_order: 0 to 3 for the allocator and optimizers, and from 4 for a change around modules. A higher one wraps
            a lower, so offload sees a checkpoint's input, and no_grad preempts both.
        exact: whether training ends with the same weights, within rounding.
        slowdown: a rank from 0 (none) to 8 (transfers in every step). It orders remedies that are otherwise equal.
        savings: `--fix` skips a plan that would not fit even with all of these. With none, it never tries the change
            unless `_is_useful` in search.py asks for it.
        price: completes the report's line "Price: ...".
        alters_graph: whether an error from autograd may be blamed on this change.
    """

    implementation: str
    wrap_order: int
    exact: bool
    slowdown: int
    savings: tuple[Saving, ...]
    price: str
    alters_graph: bool = False


_GRAPH = Saving("saved activations"), Saving("temporaries", ("forward", "backward", "validation", "inference"))
_STEP = Saving("temporaries", ("optimizer",))

CHANGES = {
    "no_grad": Entry(
        "no_grad.NoGrad",
        wrap_order=9,
        exact=True,
        slowdown=0,
        savings=_GRAPH,
        price="none",
        alters_graph=True,
    ),
    "expandable_segments": Entry(
        "allocator.ExpandableSegments",
        wrap_order=0,
        exact=True,
        slowdown=0,
        savings=(),
        price="slower calls to the allocator while memory grows; Linux only",
    ),
    "single_tensor_step": Entry(
        "optimizers.SingleTensorStep",
        wrap_order=1,
        exact=True,
        slowdown=1,
        savings=(_STEP,),
        price="more kernel launches in the optimizer's step",
    ),
    "chunked_loss": Entry(
        "chunked_loss.ChunkedLoss",
        wrap_order=4,
        exact=True,
        slowdown=2,
        savings=_GRAPH,
        price="the last layer runs forward twice",
        alters_graph=True,
    ),
    "checkpointing": Entry(
        "checkpointing.Checkpointing",
        wrap_order=6,
        exact=True,
        slowdown=3,
        savings=_GRAPH,
        price="up to a third more arithmetic, as the blocks run forward twice",
        alters_graph=True,
    ),
    "micro_batches": Entry(
        "micro_batches.MicroBatches",
        wrap_order=5,
        exact=True,
        slowdown=4,
        savings=_GRAPH,
        price="smaller kernels, and a second forward pass",
        alters_graph=True,
    ),
    "offload": Entry(
        "forward.Offload",
        wrap_order=7,
        exact=True,
        slowdown=8,
        savings=_GRAPH,
        price="transfers: the activations go to the host's RAM and back in every step",
        alters_graph=True,
    ),
    "bf16": Entry(
        "forward.Bf16",
        wrap_order=8,
        exact=False,
        slowdown=0,
        savings=tuple(saving._replace(share=0.5) for saving in _GRAPH),
        price=(
            "other numbers, with 8 bits of precision for 24. A card before Ampere, such as a T4, needs float16 instead"
        ),
    ),
    "adam_8bit": Entry(
        "optimizers.Adam8bit",
        wrap_order=3,
        exact=False,
        slowdown=0,
        savings=(Saving("optimizer state", share=0.75), _STEP),
        price="other numbers, from moments of 8 bits. It needs bitsandbytes",
    ),
    "adafactor": Entry(
        "optimizers.Adafactor",
        wrap_order=2,
        exact=False,
        slowdown=1,
        savings=(Saving("optimizer state"), _STEP),
        price="other numbers, from an optimizer with no momentum. Tune the learning rate again",
    ),
}


def parse_changes(text: str) -> list[str]:
    """Parse a list such as `bf16,checkpointing` into names, in the catalog's order."""
    names = [name.strip() for name in text.split(",")]
    for name in names:
        if name not in CHANGES:
            raise InputError(f"--with knows no change {quoted(name)}. Name some of {','.join(CHANGES)}.")
    return in_order(names)


def in_order(names: Iterable[str]) -> list[str]:
    return sorted(set(names), key=list(CHANGES).index)


def is_exact(names: Iterable[str]) -> bool:
    return all(CHANGES[name].exact for name in names)
