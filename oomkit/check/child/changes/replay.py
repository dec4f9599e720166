"""A checkpoint whose second run sees the program as the first one did, and leaves no trace in it."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

from oomkit.check.child.changes.change import Change
from oomkit.check.child.changes.state import ProgramState
from oomkit.support.patches import pass_on, passes_through


class _Replay:
    """The context of a second run.

    A checkpoint puts back torch's generators alone. So batch norm would count each batch twice, and a hook add twice
    to its list.
    """

    def __init__(self, state: ProgramState) -> None:
        self._state = state

    def __enter__(self) -> None:
        self._undo = self._state.swap_in()

    def __exit__(self, *error: object) -> None:
        self._undo()


def recomputed(
    change: Change, function: Callable[..., Any], modules: Sequence[nn.Module], args: Any, kwargs: dict[str, Any]
) -> tuple[Any, bool]:
    """Call a function of these modules under a checkpoint. Return its result, and whether it has changed any state."""
    name = type(modules[0]).__name__
    state = ProgramState(modules, [args, kwargs], change.script.locator, values=True)
    if state.has_iterator:
        change.refuse(f"{name} can reach an iterator, which a second run might advance")
        return pass_on(function, *args, **kwargs), False

    @passes_through
    def run(*values: Any) -> Any:  # a checkpoint finds the device, and so its generator, in positional arguments
        return function(*values[:count], **dict(zip(names, values[count:], strict=True)))

    count, names, replay = len(args), list(kwargs), _Replay(state)
    result = pass_on(
        checkpoint, run, *args, *kwargs.values(), use_reentrant=False, context_fn=lambda: (nullcontext(), replay)
    )
    if not state.is_restorable:
        change.stop(f"{name} writes to a large tensor of its own, as a second run would again")
    return result, bool(state.changed())
