"""NumPy's joins of arrays that came from tensors. A plan joins with torch, so the result counts but takes no memory."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from oomkit.support.patches import pass_on

_JOINS = np.concatenate, np.stack, np.vstack


def counted(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a stand-in for one of NumPy's joins that the script is about to call. Any other function stays."""
    if not any(function is join for join in _JOINS):
        return function
    in_torch: Callable[..., torch.Tensor] = getattr(torch, function.__name__)

    def join(*args: Any, **kwargs: Any) -> Any:
        has_other_options = bool(kwargs.keys() - {"axis"})
        if not args or not _are_tensors(args[0]) or has_other_options:
            return pass_on(function, *args, **kwargs)
        tensors = [array.base for array in args[0]]
        return pass_on(in_torch, tensors, *args[1:], *kwargs.values()).numpy()

    return join


def _are_tensors(arrays: Any) -> bool:
    return type(arrays) in (list, tuple) and len(arrays) > 0 and all(map(_is_a_tensor, arrays))


def _is_a_tensor(array: object) -> bool:
    """Tell whether this is an array of floats, just as `.numpy()` gave it."""
    if type(array) is not np.ndarray or not isinstance(array.base, torch.Tensor) or array.dtype.kind != "f":
        return False
    return array.ndim > 0 and array.shape == array.base.shape
