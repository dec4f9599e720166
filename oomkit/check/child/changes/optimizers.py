"""`single_tensor_step`, `adafactor` and `adam_8bit`: the optimizer's temporaries, and its state."""

from collections.abc import Callable
from functools import wraps
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import optim
from torch.optim.optimizer import register_optimizer_step_pre_hook

from oomkit.check.child.changes.change import Change
from oomkit.check.child.script import TRANSFORMERS, Script
from oomkit.check.job import Job
from oomkit.memory.records.sites import Site
from oomkit.support.messages import InputError
from oomkit.support.patches import Patches, after_import, pass_on

# Each keeps a moment or two for every weight. AdamW is built by Adam's constructor.
_ADAPTIVE = (optim.Adam, optim.NAdam, optim.RAdam, optim.Adamax, optim.RMSprop, optim.Adagrad)


class SingleTensorStep(Change):
    """Steps one weight at a time. On a GPU torch updates all at once, through a temporary as large as all of them."""

    def install(self, patches: Patches) -> None:
        self._made: WeakKeyDictionary[optim.Optimizer, tuple[Site, str]] = WeakKeyDictionary()
        construct = optim.Optimizer.__init__

        @wraps(construct)
        def constructed(optimizer: optim.Optimizer, *args: Any, **kwargs: Any) -> None:
            pass_on(construct, optimizer, *args, **kwargs)
            self._made[optimizer] = self.script.here(), self._edit(type(optimizer).__name__)

        patches.set(optim.Optimizer, "__init__", constructed)
        # At the step and not before, since loading a checkpoint replaces the groups.
        patches.enter_context(register_optimizer_step_pre_hook(self._before_step))

    def _edit(self, name: str) -> str:
        if self.script.called_by("transformers"):
            return f"give the Trainer its optimizer, as `optimizers=({name}(..., foreach=False), None)`"
        return f"pass `foreach=False` to {name}"

    def _before_step(self, optimizer: optim.Optimizer, args: Any, kwargs: Any) -> None:
        if optimizer not in self._made or isinstance(optimizer, optim.Adafactor):  # its default is one at a time
            return
        for group in optimizer.param_groups:
            may_use_foreach = group.get("foreach", False) is not False  # None lets torch choose
            if may_use_foreach and not group.get("fused"):
                site, edit = self._made[optimizer]
                self.edit_at.setdefault(site, edit)
                if self.applied:
                    group["foreach"] = False


class _OtherOptimizer(Change):
    """A change that swaps the script's optimizer for one with less state."""

    def _suggest(self, setting_name: str, replacement: str, optimizer: optim.Optimizer) -> None:
        """Note the edit: the Trainer's own setting if transformers is building the optimizer, or else the class."""
        setting = self.script.setting(setting_name)
        if setting and self.script.called_by("transformers"):
            self.edit_at[setting.site] = setting.edit()
        else:
            self.edit_at[self.script.here()] = f"use `{replacement}` in place of {type(optimizer).__name__}"


class Adafactor(_OtherOptimizer):
    """Keeps a matrix's second moment as one row and one column, and no first moment (Shazeer and Stern, 2018)."""

    def install(self, patches: Patches) -> None:
        for kind in _ADAPTIVE:
            patches.set(kind, "__init__", self._replacing(kind.__init__))
        if self.applied:
            after_import(patches, {TRANSFORMERS.module: lambda module: self._set_for_trainer(patches, module)})

    def _replacing(self, construct: Callable[..., None]) -> Callable[..., None]:
        @wraps(construct)
        def constructed(optimizer: optim.Optimizer, *args: Any, **kwargs: Any) -> None:
            pass_on(construct, optimizer, *args, **kwargs)
            if not type(optimizer).__module__.startswith("torch."):  # a subclass may do anything with the moments
                return
            self._suggest("adafactor", "torch.optim.Adafactor", optimizer)
            if self.applied:
                _turn_into(optimizer, optim.Adafactor, "lr", "weight_decay")

        return constructed

    def _set_for_trainer(self, patches: Patches, module: ModuleType) -> None:
        """Select transformers' own Adafactor, which has other temporaries than torch's."""
        finish = module.TrainingArguments.__post_init__

        def finished(arguments: Any) -> None:
            arguments.optim = "adafactor"
            pass_on(finish, arguments)
            if setting := self.script.setting("adafactor"):
                self.edit_at[setting.site] = setting.edit()

        patches.set(module.TrainingArguments, "__post_init__", finished)


class Adam8bit(_OtherOptimizer):
    """Keeps Adam's moments in a byte each, with a scale for each block of them (Dettmers and others, 2022)."""

    def __init__(self, job: Job, script: Script, applied: bool, for_real: bool) -> None:
        super().__init__(job, script, applied, for_real)
        if applied and for_real and not find_spec("bitsandbytes"):
            raise InputError("A real run with adam_8bit needs bitsandbytes. Install it, or drop --measure.")

    def install(self, patches: Patches) -> None:
        construct = optim.Adam.__init__  # AdamW is built by it too

        @wraps(construct)
        def constructed(optimizer: optim.Adam, *args: Any, **kwargs: Any) -> None:
            pass_on(construct, optimizer, *args, **kwargs)
            if type(optimizer) not in (optim.Adam, optim.AdamW) or optimizer.defaults["amsgrad"]:
                return
            name = "AdamW8bit" if optimizer.defaults["decoupled_weight_decay"] else "Adam8bit"
            self._suggest("adam_8bit", f"bitsandbytes.optim.{name}", optimizer)
            if self.applied:
                kind = getattr(import_module("bitsandbytes.optim"), name) if self.for_real else _PlannedAdam8bit
                _turn_into(optimizer, kind, "lr", "betas", "eps", "weight_decay")

        patches.set(optim.Adam, "__init__", constructed)


class _PlannedAdam8bit(optim.Optimizer):
    """Has the state of bitsandbytes' optimizer and takes no step, so that a plan does without that library."""

    _BLOCK = 256  # values that share a scale
    _SMALLEST = 4096  # a weight with fewer values keeps its moments in float32

    def __init__(self, groups: list[dict[str, Any]], **defaults: Any) -> None:
        super().__init__(groups, defaults)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None and not self.state[weight]:
                    self._make_state(weight)
        return loss

    def _make_state(self, weight: torch.Tensor) -> None:
        count = weight.numel()
        dtype = torch.float32 if count < self._SMALLEST else torch.uint8
        self.state[weight]["moments"] = weight.new_empty(2, count, dtype=dtype)
        self.state[weight]["scales"] = weight.new_empty(2, count // self._BLOCK, dtype=torch.float32)


def _turn_into(optimizer: optim.Optimizer, kind: type, *kept: str) -> None:
    """Change an optimizer's class in place, as the script may have taken it from anywhere. The `kept` settings stay."""
    groups = optimizer.param_groups
    defaults = optimizer.defaults
    for options in (*groups, defaults):
        for name in {"eps", "foreach", "fused"} - set(kept):
            options.pop(name, None)
    vars(optimizer).clear()
    optimizer.__class__ = kind
    optimizer.__init__(groups, **{name: defaults[name] for name in kept})  # type: ignore[misc]
    optimizer.defaults = defaults | optimizer.defaults  # OneCycleLR insists on betas, even unused ones
