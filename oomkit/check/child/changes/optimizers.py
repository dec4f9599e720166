"""`single_tensor_step`, `adafactor` and `adam_8bit`: the optimizer's temporaries, and its state."""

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
from oomkit.memory.records.sites import Site
from oomkit.support.messages import InputError
from oomkit.support.patches import Patches, after_import, pass_on

# Each keeps a moment or two for every weight. AdamW is built by Adam's constructor.
_ADAPTIVE = (optim.Adam, optim.NAdam, optim.RAdam, optim.Adamax, optim.RMSprop, optim.Adagrad)


class SingleTensorStep(Change):
    """On a GPU torch updates all weights at once, through a temporary as large as all of them."""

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
            if group.get("foreach", False) is not False and not group.get("fused"):
                self._edits.setdefault(*self._made[optimizer])
                if self.applied:
                    group["foreach"] = False


class Adafactor(Change):
    """Shazeer and Stern, 2018: a matrix's second moment as one row and one column, and no first moment."""

    def install(self, patches: Patches) -> None:
        for kind in _ADAPTIVE:
            patches.set(kind, "__init__", self._replacing(kind.__init__))
        if self.applied:
            after_import(patches, {TRANSFORMERS.module: lambda module: self._set_for_trainer(patches, module)})

    def _replacing(self, construct: Any) -> Any:
        @wraps(construct)
        def constructed(optimizer: optim.Optimizer, *args: Any, **kwargs: Any) -> None:
            pass_on(construct, optimizer, *args, **kwargs)
            if not type(optimizer).__module__.startswith("torch."):  # a subclass may do anything with the moments
                return
            if self.script.called_by("transformers") and (setting := self.script.setting("adafactor")):
                self._edits[setting.site] = setting.edit()
            else:
                self._edits[self.script.here()] = f"use `torch.optim.Adafactor` in place of {type(optimizer).__name__}"
            if self.applied:
                _turn_into(optimizer, optim.Adafactor, "lr", "weight_decay")

        return constructed

    def _set_for_trainer(self, patches: Patches, module: ModuleType) -> None:
        """transformers has an Adafactor of its own, with other temporaries than torch's."""
        finish = module.TrainingArguments.__post_init__

        def finished(arguments: Any) -> None:
            arguments.optim = "adafactor"
            pass_on(finish, arguments)
            if setting := self.script.setting("adafactor"):
                self._edits[setting.site] = setting.edit()

        patches.set(module.TrainingArguments, "__post_init__", finished)


class Adam8bit(Change):
    """Dettmers and others, 2022: Adam's moments in a byte each, with a scale for each block of them."""

    def __init__(self, script: Script, applied: bool, for_real: bool) -> None:
        super().__init__(script, applied, for_real)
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
            if self.script.called_by("transformers") and (setting := self.script.setting("adam_8bit")):
                self._edits[setting.site] = setting.edit()
            else:
                self._edits[self.script.here()] = (
                    f"use `bitsandbytes.optim.{name}` in place of {type(optimizer).__name__}"
                )
            if self.applied:
                kind = getattr(import_module("bitsandbytes.optim"), name) if self.for_real else _PlannedAdam8bit
                _turn_into(optimizer, kind, "lr", "betas", "eps", "weight_decay")

        patches.set(optim.Adam, "__init__", constructed)


class _PlannedAdam8bit(optim.Optimizer):
    """Has the state of bitsandbytes' optimizer and takes no step, so that a plan does without that library."""

    _BLOCK, _SMALLEST = 256, 4096  # a weight with fewer values keeps its moments in float32

    def __init__(self, groups: Any, **defaults: Any) -> None:
        super().__init__(groups, defaults)

    def step(self, closure: Any = None) -> Any:
        loss = closure() if closure else None
        for weight in (weight for group in self.param_groups for weight in group["params"]):
            if weight.grad is not None and not self.state[weight]:
                count, is_small = weight.numel(), weight.numel() < self._SMALLEST
                self.state[weight]["moments"] = weight.new_empty(
                    2, count, dtype=torch.float32 if is_small else torch.uint8
                )
                self.state[weight]["scales"] = weight.new_empty(2, count // self._BLOCK, dtype=torch.float32)
        return loss


def _turn_into(optimizer: optim.Optimizer, kind: type, *kept: str) -> None:
    """Change the class in place, as the script may have taken it from anywhere. The `kept` settings stay."""
    groups, defaults = optimizer.param_groups, optimizer.defaults
    for options in (*groups, defaults):
        for name in {"eps", "foreach", "fused"} - set(kept):
            options.pop(name, None)
    vars(optimizer).clear()
    optimizer.__class__ = kind
    optimizer.__init__(groups, **{name: defaults[name] for name in kept})  # type: ignore[misc]
    optimizer.defaults = defaults | optimizer.defaults  # OneCycleLR insists on betas, even unused ones
