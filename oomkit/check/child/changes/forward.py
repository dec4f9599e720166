"""`bf16` and `offload`: each is one of torch's contexts around the forward pass."""

from typing import Any

import torch
from torch import Tensor, nn

from oomkit.check.child.changes.change import Call, Change, around_models, around_modules, device_type
from oomkit.memory.internals import tree_map_only
from oomkit.memory.records.sites import Site
from oomkit.support.patches import Patches, passes_through
from oomkit.support.precision import recurrence_in_float32

_RECURRENT = (
    'run the recurrent layer on a float32 input under `with torch.autocast("cuda", enabled=False):`, as cuDNN would '
    "run it in float16, where unscaled gradients underflow"
)


class Bf16(Change):
    """Runs each call of a float32 model under autocast. As under accelerate, its results are float32 again."""

    def install(self, patches: Patches) -> None:
        self._has_autocast = False
        self._recurrent: set[Site] = set()
        around_modules(patches, self._notice_autocast)
        around_models(patches, self._call)
        if self.applied:
            patches.enter_context(recurrence_in_float32())

    @passes_through
    def _notice_autocast(self, call: Call, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Notice the script's own autocast, and its recurrent layers.

        Libraries turn autocast on inside the model's call, so it shows only in the layers.
        """
        if not self.applied and torch.is_grad_enabled():
            self._has_autocast |= torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu")
        if isinstance(module, nn.RNNBase) and device_type(module) != "cpu":
            self._recurrent.add(self.script.here())
        return call(module, *args, **kwargs)

    @passes_through
    def _call(self, call: Call, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        device = device_type(model)
        if next(model.parameters()).dtype != torch.float32 or torch.is_autocast_enabled(device):
            return call(model, *args, **kwargs)
        if setting := self.script.setting("bf16"):
            self.edit_at[setting.site] = setting.edit()
        else:
            self.edit_at[self.script.here()] = f'run the model under `with torch.autocast("{device}", torch.bfloat16):`'
        if not self.applied:
            return call(model, *args, **kwargs)
        with torch.autocast(device, torch.bfloat16):
            result = call(model, *args, **kwargs)
        return tree_map_only(Tensor, _back_to_float32, result)

    def edits(self) -> dict[Site, str]:
        if self._has_autocast or not self.edit_at:
            return {}
        edits = dict(self.edit_at)
        for site in self._recurrent:
            edits[site] = f"{edits[site]}, but {_RECURRENT}" if site in edits else _RECURRENT
        return edits


def _back_to_float32(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype == torch.bfloat16 else tensor


class Offload(Change):
    """Keeps what autograd saves during a model's call on the host until the backward pass."""

    def install(self, patches: Patches) -> None:
        around_models(patches, self._call)

    @passes_through
    def _call(self, call: Call, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled() or device_type(model) == "cpu":
            return call(model, *args, **kwargs)
        self.edit_at[self.script.here()] = "run this under `with torch.autograd.graph.save_on_cpu():`"
        if not self.applied:
            return call(model, *args, **kwargs)
        with torch.autograd.graph.save_on_cpu():
            return call(model, *args, **kwargs)
