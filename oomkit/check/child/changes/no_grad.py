"""`no_grad`: no graph for a call of a model whose graph no backward pass uses.

Only a whole plan can tell which calls those are. So one plan watches, and hands them to the run with the change. A real
run goes on watching, in cut_graphs.py.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from oomkit.check.child.changes.change import Call, Change, around_models, around_modules
from oomkit.check.child.changes.cut_graphs import CutGraphs
from oomkit.check.child.script import Script
from oomkit.check.job import Job
from oomkit.memory.internals import base_of, tree_leaves
from oomkit.memory.records.sites import Site
from oomkit.support.patches import Patches, pass_on, passes_through

_EDIT = "run this under `with torch.no_grad():`, as no backward pass uses its graph"


@dataclass
class _Place:
    """The calls of one kind of model, in one mode, that the same lines of the script lead to."""

    lines: list[Site]  # innermost first
    weights: set[int]
    records: bool = False  # whether one of them has made a graph
    used: bool = False  # whether a backward pass has reached one

    def on_backward(self, gradients: object) -> None:
        self.used = True


class NoGrad(Change):
    """Turns autograd off for the model calls whose graphs no backward pass uses."""

    def __init__(self, job: Job, script: Script, applied: bool, for_real: bool) -> None:
        super().__init__(job, script, applied, for_real)
        self._cut_graphs = CutGraphs(self)
        self._places: dict[str, _Place] = {}
        self._current: _Place | None = None
        self._in_optimizer: set[int] = set()  # the weights that an optimizer holds
        self._trained: set[int] = set()  # those that it has found with a gradient

    def install(self, patches: Patches) -> None:
        if self.applied:
            around_models(patches, self._call)
            if self.for_real and self.job.unused_graphs:
                patches.enter_context(self._cut_graphs)
        else:
            around_modules(patches, self._watch_layer)
            around_models(patches, self._watch_model)
            patches.enter_context(register_optimizer_step_pre_hook(self._before_step))

    def _name_place(self, model: nn.Module) -> str:
        """Name a call by all of its lines, as one helper may serve both training and validation."""
        lines = " < ".join(f"{file}:{line}" for file, line in self.script.lines())
        mode = "train" if model.training else "eval"
        return f"{type(model).__name__} in {mode} mode at {lines}"

    @passes_through
    def _call(self, call: Call, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        site = self.job.unused_graphs.get(self._name_place(model))
        if not site:
            return call(model, *args, **kwargs)
        self.edit_at[Site(*site)] = _EDIT
        self._cut_graphs.cutting = Site(*site) if torch.is_grad_enabled() else None
        try:
            with torch.no_grad():
                return call(model, *args, **kwargs)
        finally:
            self._cut_graphs.cutting = None
            torch.clear_autocast_cache()  # or a later call would train on casts that have no graph

    @passes_through
    def _watch_model(self, call: Call, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        place = _Place(self.script.lines(), set())
        self._current = self._places.setdefault(self._name_place(model), place)
        self._current.weights.update(map(id, model.parameters()))
        try:
            return call(model, *args, **kwargs)
        finally:
            self._current = None

    def _watch_layer(self, call: Call, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Watch for a backward pass through any layer's result, as a hook may hand an inner one to a loss."""
        result = pass_on(call, module, *args, **kwargs)
        place = self._current
        if not place or place.used:
            return result
        for part in tree_leaves(result):
            # A view's own node is dropped if the view is then written to.
            node = base_of(part).grad_fn if isinstance(part, Tensor) else None
            if node:
                place.records = True
                node.register_prehook(place.on_backward)
        return result

    def _before_step(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        for group in optimizer.param_groups:
            self._in_optimizer.update(map(id, group["params"]))
            self._trained.update(id(weight) for weight in group["params"] if weight.grad is not None)

    def unused(self) -> dict[str, Site]:
        """Return the places whose graphs were never used, each with its innermost line that leads to no used one."""
        in_use = {line for place in self._places.values() if place.used for line in place.lines}
        return {
            name: next((line for line in place.lines if line not in in_use), place.lines[0])
            for name, place in self._places.items()
            if place.lines and self._is_unused(place)
        }

    def _is_unused(self, place: _Place) -> bool:
        # A model that an optimizer holds but has yet to train may join the loss after the steps that a plan sees.
        starts_later = not place.weights.isdisjoint(self._in_optimizer) and place.weights.isdisjoint(self._trained)
        return place.records and not place.used and not starts_later

    def edits(self) -> dict[Site, str]:
        return self.edit_at | dict.fromkeys(self.unused().values(), _EDIT)
