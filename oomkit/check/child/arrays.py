"""NumPy's joins of arrays that are tensors. A plan makes them with torch, so that they count and take no memory."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from oomkit.support.patches import pass_on

_JOINS = np.concatenate, np.stack, np.vstack


def counted(function: Any) -> Any:
    """Return the function that a script is about to call, or if it is such a join, one that stands in for it."""
    if not any(function is join for join in _JOINS):
        return function
    in_torch: Callable[..., torch.Tensor] = getattr(torch, function.__name__)

    def join(*args: Any, **kwargs: Any) -> Any:
        arrays = args[0] if args and type(args[0]) in (list, tuple) else ()
        if not arrays or not all(map(_is_a_tensor, arrays)) or kwargs.keys() - {"axis"}:
            return pass_on(function, *args, **kwargs)
        return pass_on(in_torch, [array.base for array in arrays], *args[1:], *kwargs.values()).numpy()

    return join


def _is_a_tensor(array: Any) -> bool:
    """Tell an array of floats that is just as `.numpy()` gave it."""
    if type(array) is not np.ndarray or not isinstance(array.base, torch.Tensor) or array.dtype.kind != "f":
        return False
    return array.ndim > 0 and array.shape == array.base.shape
