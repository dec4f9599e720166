"""Autocast on the device, with CUDA's lists of operators. They are read from the header that torch ships."""

import re
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves, tree_map

from standin.storage import NAME, Key, aten

_HEADER = Path(torch.__file__).with_name("include") / "ATen" / "autocast_mode.h"
_POLICIES = "LOWER_PRECISION_FP", "FP32", "FP32_SET_OPT_DTYPE", "PROMOTE"


def register():
    unlisted, listed = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    unlisted.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    header = _HEADER.read_text()
    for policy in _POLICIES:
        macro = re.search(rf"#define AT_FORALL_{policy}\(_\)((?:.*\\\n)*.*)", header)[1]
        for name, overload in re.findall(r"_\((\w+)(?:, (\w+))?\)", macro):
            op = getattr(getattr(aten, name), overload or "default")
            listed.impl(op, _casting(op, policy), "AutocastPrivateUse1")
    return unlisted, listed


def _eligible(value):
    return isinstance(value, torch.Tensor) and not value.is_cpu and value.is_floating_point() and value.itemsize < 8


def _casting(op, policy):
    def run(*args, **kwargs):
        with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(Key.AutocastPrivateUse1)):
            if policy == "FP32_SET_OPT_DTYPE":
                chosen = kwargs.get("dtype") or any(isinstance(value, torch.dtype) for value in args)
                if _eligible(args[0]) and not chosen:
                    kwargs["dtype"] = torch.float32
                return op(*args, **kwargs)
            has_float32 = any(_eligible(value) and value.dtype == torch.float32 for value in tree_leaves(args))
            in_float32 = policy == "FP32" or (policy == "PROMOTE" and has_float32)
            dtype = torch.float32 if in_float32 else torch.get_autocast_dtype(NAME)
            return op(*tree_map(lambda value: value.to(dtype) if _eligible(value) else value, args), **kwargs)

    return run
