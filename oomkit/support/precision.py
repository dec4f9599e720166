"""Keeping recurrent layers out of float16 when bfloat16 was asked for.

Under autocast, cuDNN runs them in float16 whatever the dtype (ATen/cudnn/AutocastRNN.cpp). bfloat16 training scales no
loss, so small gradients would underflow to zero in silence.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.nn.utils.rnn import PackedSequence


@contextmanager
def recurrence_in_float32() -> Iterator[None]:
    """Within this block, an RNN, LSTM or GRU on a GPU steps out of bfloat16 autocast."""
    left: dict[nn.Module, str] = {}  # the layers that are running, with their type of device

    def leave(layer: nn.Module, inputs: tuple[Any, ...]) -> Any:
        if not isinstance(layer, nn.RNNBase):
            return None
        weight = next(layer.parameters())
        device = weight.device.type
        if device == "cpu" or not _autocasts_to_bfloat16(device):
            return None
        left[layer] = device
        torch.set_autocast_enabled(device, False)
        return _cast(inputs, weight.dtype)

    def return_to_autocast(layer: nn.Module, inputs: Any, output: Any) -> None:
        if layer in left:
            torch.set_autocast_enabled(left.pop(layer), True)

    with register_module_forward_pre_hook(leave), register_module_forward_hook(return_to_autocast, always_call=True):
        yield


def _autocasts_to_bfloat16(device: str) -> bool:
    return torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == torch.bfloat16


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, tuple) and not isinstance(value, PackedSequence):
        return tuple(_cast(part, dtype) for part in value)
    return value.to(dtype) if isinstance(value, Tensor | PackedSequence) else value
