"""Whether every optimizer that a program has built has been seen at work. Its state appears in its first step."""

from dataclasses import dataclass
from functools import wraps
from typing import Any
from weakref import ref

from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from oomkit.check.child.monitor import Progress, TraceController
from oomkit.memory.analysis.report import where
from oomkit.memory.records.ledger import STEP
from oomkit.memory.records.sites import Site
from oomkit.support.patches import Patches, passes_through

_STEPS_WITH_STATE = 2  # with accumulation, the second is the first to begin with gradients as well


@dataclass
class _Built:
    """An optimizer that the script has built."""

    optimizer: ref[Optimizer]
    site: Site
    weights: set[int]
    stepped_in: int | None = None  # the training step


class Optimizers:
    """The script's optimizers, and whether each has stepped yet."""

    def __init__(self, monitor: TraceController) -> None:
        self._monitor = monitor
        self._built: list[_Built] = []

    def install(self, patches: Patches) -> None:
        """Note each optimizer as it is built, and as it first steps."""
        build = Optimizer.__init__

        @wraps(build)
        @passes_through
        def built(optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
            build(optimizer, *args, **kwargs)
            if weights := _trained(optimizer):
                self._monitor.optimizer_built()
                self._built.append(_Built(ref(optimizer), self._monitor.locator.here(), weights))

        patches.set(Optimizer, "__init__", built)
        patches.enter_context(register_optimizer_step_post_hook(self._stepped))

    def _stepped(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        for built in self._built:
            if built.stepped_in is not None:
                continue
            # One that another has replaced, or wraps, is done as well.
            if built.optimizer() is optimizer or built.weights <= _trained(optimizer):
                built.stepped_in = self._monitor.progress().batches[STEP]

    def pending(self, now: Progress, training: bool) -> bool:
        """Tell whether a loop should run on, for an optimizer to take its first steps.

        A loop that is not `training` may only be filling a replay buffer, if no step has come before it.
        """
        steps = [built.stepped_in for built in self._built if built.optimizer()]
        if not training:
            return None in steps and not now.batches[STEP] and not now.over_budget
        return any(step is None or now.batches[STEP] < step + _STEPS_WITH_STATE for step in steps)

    @property
    def unused(self) -> bool:
        """Tell whether an optimizer that is still alive has never stepped."""
        return any(built.stepped_in is None and built.optimizer() for built in self._built)

    def not_seen(self) -> list[str]:
        sites = {built.site: None for built in self._built if built.stepped_in is None}
        return [f"a step of the optimizer from {where(*site)}" for site in sites]


def _trained(optimizer: Optimizer) -> set[int]:
    return {id(weight) for group in optimizer.param_groups for weight in group["params"] if weight.requires_grad}
