"""`checkpointing`: keep only each block's input, and run the block again in the backward pass."""

from collections.abc import Sequence
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import nn

from oomkit.check.child.changes.blocks import find_pieces, segments
from oomkit.check.child.changes.change import Call, Change, around_models, around_modules
from oomkit.check.child.changes.replay import recomputed
from oomkit.check.child.changes.state import ProgramState
from oomkit.check.child.script import running_frames
from oomkit.memory.internals import in_backward
from oomkit.memory.records.sites import Site
from oomkit.support.patches import Patches, passes_through
from oomkit.support.resources import manual_page

_PAGE = manual_page("remedies")
_TWICE = f". Its second run must leave running statistics and all other state alone: {_PAGE} shows how"


class Checkpointing(Change):
    """Recomputes each of a model's repeated blocks in the backward pass."""

    def install(self, patches: Patches) -> None:
        self._examined: WeakSet[nn.Module] = WeakSet()
        self._blocks: WeakSet[nn.Module] = WeakSet()
        self._chains: WeakSet[nn.Module] = WeakSet()
        self._has_checkpoints = False  # of the script's own
        self._with_state: set[Site] = set()  # the lines whose blocks change more than their results
        run_chain = nn.Sequential.forward
        patches.set(nn.Sequential, "forward", lambda chain, input: self._run_chain(run_chain, chain, input))
        around_modules(patches, self._call_block)
        around_models(patches, self._call_model)

    def edits(self) -> dict[Site, str]:
        if self._has_checkpoints:
            return {}
        return {site: edit + _TWICE if site in self._with_state else edit for site, edit in self.edit_at.items()}

    @passes_through
    def _call_model(self, call: Call, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled() and model not in self._examined:
            whole = _owner_of(model)
            self._examined.update(whole.modules())
            self._examine(whole)
        return call(model, *args, **kwargs)

    def _examine(self, model: nn.Module) -> None:
        """Turn on the model's own checkpointing if it has any, and otherwise choose its blocks and chains."""
        pretrained = _pretrained_models(model)
        if pretrained and all(map(self._can_use_own_switch, pretrained)):
            for part in pretrained:
                self._use_own_switch(part)
            return
        for part in pretrained:  # whose blocks are treated as any others
            if getattr(part.config, "use_cache", False):
                self.edit_at[self.script.here()] = "set `config.use_cache = False`, or each key is cached twice"
                if self.applied:
                    part.config.use_cache = False
        blocks, chains = find_pieces(model)
        self._blocks.update(blocks)
        self._chains.update(chains)

    def _can_use_own_switch(self, model: nn.Module) -> bool:
        """Tell whether transformers' own checkpointing would be exact.

        It does nothing in eval mode. It puts back no running statistics, nor what a user's hook changes.
        """
        has_own_code = ProgramState([model], (), self.script, values=False).has_own_code
        return model.training and not _has_statistics(model) and not has_own_code

    def _use_own_switch(self, model: Any) -> None:
        """Turn on transformers' own checkpointing, which also keeps the cache of keys and values out of the rerun."""
        if any(getattr(module, "gradient_checkpointing", False) for module in model.modules()):
            return
        renamed = hasattr(model, "activation_checkpointing_enable")
        if setting := self.script.setting("checkpointing"):
            site = setting.site
            edit = setting.edit()
        else:
            site = self.script.here()
            edit = f"before this, call {type(model).__name__}'s `gradient_checkpointing_enable()`"
        if renamed:
            edit += " (the newer name has `activation_` for `gradient_`)"
        self.edit_at[site] = edit
        if self.applied:
            enable = model.activation_checkpointing_enable if renamed else model.gradient_checkpointing_enable
            enable({"use_reentrant": False})

    @passes_through
    def _call_block(self, call: Call, block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled() or block not in self._blocks:
            return call(block, *args, **kwargs)
        if in_backward():  # a block runs there only under a checkpoint
            self._has_checkpoints = not self.applied
        else:
            self._suggest(f"run each {type(block).__name__} as `checkpoint(block, x, use_reentrant=False)`", block)
        if not self.applied:
            return call(block, *args, **kwargs)
        return self._checkpointed(partial(call, block), [block], args, kwargs)

    @passes_through
    def _run_chain(self, forward: Call, chain: nn.Sequential, value: Any) -> Any:
        if not torch.is_grad_enabled() or chain not in self._chains:
            return forward(chain, value)
        slices = segments(chain)
        layers = list(chain)
        edit = f"run the Sequential as `for a, b in {slices}: x = checkpoint(layers[a:b], x, use_reentrant=False)`"
        first = slices[0][0]
        if first > 0:
            edit += f", after `x = layers[:{first}](x)`"
        self._suggest(edit, chain)
        if not self.applied:
            return forward(chain, value)
        value = _in_turn(layers[:first], value)
        for start, stop in slices:
            value = self._checkpointed(partial(_in_turn, layers[start:stop]), layers[start:stop], [value], {})
        return value

    @passes_through
    def _checkpointed(
        self, function: Call, modules: Sequence[nn.Module], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        result, has_changed_state = recomputed(self, function, modules, args, kwargs)
        if has_changed_state:
            self._with_state.add(self.script.here())
        return result

    def _suggest(self, edit: str, module: nn.Module) -> None:
        self.edit_at.setdefault(self.script.here(), f"{edit}, with torch.utils.checkpoint")
        if _has_statistics(module):
            self._with_state.add(self.script.here())


def _owner_of(model: nn.Module) -> nn.Module:
    """Return the outermost module that holds this one and has a method running.

    A method such as Lightning's `training_step` calls the parts of a model, which is never called itself.
    """
    for frame in running_frames():
        if frame.f_code.co_varnames[:1] != ("self",):
            continue
        owner = frame.f_locals.get("self")
        if isinstance(owner, nn.Module) and any(part is model for part in owner.modules()):
            model = owner
    return model


def _pretrained_models(module: nn.Module) -> list[Any]:
    """Return the outermost models of transformers that are being trained, and have a switch for checkpointing."""
    if getattr(type(module), "supports_gradient_checkpointing", False):
        return [module] if any(weight.requires_grad for weight in module.parameters()) else []
    return [model for child in module.children() for model in _pretrained_models(child)]


def _has_statistics(module: nn.Module) -> bool:
    return any(part.training and getattr(part, "track_running_stats", False) for part in module.modules())


@passes_through
def _in_turn(layers: Sequence[nn.Module], value: Any) -> Any:
    for layer in layers:
        value = layer(value)
    return value
