"""`torch.compile` in a plan. The code runs eagerly, which is one extreme of its memory.

The other is a compiler that fuses every pointwise operation into those that read its result. FlexAttention is the one
operation that is another algorithm when it is compiled.
"""

from collections.abc import Callable
from functools import wraps
from types import ModuleType
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from oomkit.check.child.changes.change import Call, around_modules
from oomkit.check.child.monitor import TraceController
from oomkit.memory.internals import math_attention
from oomkit.support.patches import Patches, after_import, passes_through

NOTE = "torch.compile was switched off, so the figures are those of eager code. Compiled, it may need less."


class Compiled:
    """Stands in for `torch.compile`, and knows whether compiled code is running."""

    def __init__(self, monitor: TraceController) -> None:
        self.has_run = False
        self._monitor = monitor
        self._depth = 0  # of the compiled calls that are running
        self._modules: WeakSet[nn.Module] = WeakSet()

    def install(self, patches: Patches, plan: bool) -> None:
        def compile_in_place(module: nn.Module, *_: Any, **options: Any) -> None:
            self._compile(module, **options)

        self._patches = patches
        patches.set(torch, "compile", self._compile)
        patches.set(nn.Module, "compile", compile_in_place)
        if plan:
            after_import(patches, {"torch.nn.attention.flex_attention": self._adapt_flex})

    def _compile(self, model: Any = None, *, disable: bool = False, **_: Any) -> Any:
        if model is None:
            return lambda later: self._compile(later, disable=disable)
        if disable:
            return model
        if isinstance(model, nn.Module):  # which stays as it is, so that the script can still copy and pickle it
            if not self._modules:
                around_modules(self._patches, self._call_module)
            self._modules.add(model)
            return model

        @wraps(model)
        @passes_through
        def compiled(*args: Any, **kwargs: Any) -> Any:
            return self._run(model, *args, **kwargs)

        return compiled

    @passes_through
    def _call_module(self, call: Call, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if module in self._modules:
            return self._run(call, module, *args, **kwargs)
        return call(module, *args, **kwargs)

    @passes_through
    def _run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.has_run = True
        self._depth += 1
        self._monitor.compiled_code_begins()
        result = None
        try:
            result = function(*args, **kwargs)
            return result
        finally:
            self._depth -= 1
            if not self._depth:
                self._monitor.compiled_code_ends(result)

    def _adapt_flex(self, module: ModuleType) -> None:
        def attend(query: Tensor, key: Tensor, value: Tensor, *args: Any, **options: Any) -> Any:
            grouped = query.size(1) != key.size(1)
            if self._depth:
                output = self._monitor.fused_attention(query, key, value, grouped)
            else:  # it forms all the scores
                output = math_attention(query, key, value, enable_gqa=grouped)
            wanted = options.get("return_aux")
            if not (wanted or options.get("return_lse")):
                return output
            sums = output.sum(dim=-1, dtype=torch.float32)  # in place of each row's log-sum-exp or highest score
            if not wanted:
                return output, sums
            return output, module.AuxOutput(*(sums if is_wanted else None for is_wanted in wanted))

        self._patches.set(module, "flex_attention", attend)
