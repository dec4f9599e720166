"""Trying a later iteration of a loop only as far as its first call of a model, to see how large the input is there."""

from functools import wraps
from typing import Any

from torch import nn

from oomkit.check.child.monitor import TraceController
from oomkit.memory.records.sites import Site
from oomkit.memory.tracing.batches import Place, sizes_of
from oomkit.support.patches import Patches, passes_through


class Skip(BaseException):
    """Ends an iteration whose input is no larger than those that have run. The rewritten loop catches it."""


class Probes:
    """Runs an iteration as far as its first call of a model, to learn the size of its input."""

    def __init__(self, monitor: TraceController) -> None:
        self._monitor = monitor
        self._largest: dict[Place, int] = {}  # of the inputs that have run, for each model and mode
        self.first_size: int | None = None  # of the first input since this was cleared, in elements
        self.loop: Site | None = None  # whose iteration is being tried, until a larger input lets it run on
        self.larger = 1.0  # by how much that must be
        self.failed = False  # whether that iteration raised an error, as it may when those before it have not run

    def install(self, patches: Patches) -> None:
        """Look at the input of each module's call before it runs."""
        call = nn.Module.__call__

        @wraps(call)
        @passes_through
        def measured(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            self._before_call(module, [args, kwargs])
            return call(module, *args, **kwargs)

        patches.set(nn.Module, "__call__", measured)

    def begin(self, loop: Site, larger: float) -> None:
        """Try this loop's next iteration. It runs on only if its input is so many times `larger` than any before."""
        self.loop = loop
        self.larger = larger
        self.failed = False

    def _before_call(self, module: nn.Module, inputs: object) -> None:
        """Note the size of a model's input, and raise `Skip` if it is being tried and is nothing new."""
        if self._monitor.inside_module or next(module.parameters(), None) is None:
            return
        sizes = dict(sizes_of(inputs, (id(module), module.training)))
        if self.first_size is None:
            self.first_size = sum(size for place, size in sizes.items() if place[-1] == "all")
        if self.loop and all(size <= self.larger * self._largest.get(place, 0) for place, size in sizes.items()):
            raise Skip
        self.loop = None
        self._largest |= {place: size for place, size in sizes.items() if size > self._largest.get(place, 0)}

    def absorb(self, loop: Site, error: BaseException | None) -> bool:
        """Return whether the error only ends an iteration that this loop is trying. Note it if it is a failure."""
        if loop != self.loop or not isinstance(error, Skip | Exception):
            return False
        self.failed = not isinstance(error, Skip)
        return True
