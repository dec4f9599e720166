"""`scaled_dot_product_attention` on CUDA.

The choice of kernel is that of native/transformers/cuda/sdp_utils.cpp. The buffers are those of flash_api.cpp
(FlashAttention-2, Dao 2023), and of attention.cu and attention_backward.cu for the memory-efficient kernel. cuDNN's
kernel counts as FlashAttention. It comes before the plain formula on Hopper and on Blackwell's server cards.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends import cuda as enabled
from torch.nn.attention import SDPBackend, sdpa_kernel

from oomkit.memory import internals
from oomkit.memory.cuda.fused import run_fused
from oomkit.memory.records.ledger import Ledger
from oomkit.memory.records.requests import round_up
from oomkit.memory.tracing.tracer import Tracer

_HALF = torch.float16, torch.bfloat16
_VOLTA = 7, 0
_AMPERE = 8, 0
# From 2.14 on. In float32 a plan still counts the plain formula: that is what has been measured, and it needs more.
_EFFICIENT_TAKES_GROUPS = torch.__version__ >= "2.14"


def attention(
    tracer: Tracer,
    capability: tuple[int, int],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    """Run attention in the memory of the kernel that a card of this capability would choose."""
    kernel = choose_kernel(capability, query, key, value, attn_mask, is_causal, options.get("enable_gqa", False))
    mask = attn_mask
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, query.new_zeros(()), query.new_full((), -torch.inf))
    if kernel == "math":  # it forms the whole matrix, in float32
        return internals.math_attention(query, key, value, mask, dropout_p, is_causal, **options)
    if mask is not None:
        if any(stride % 8 for stride in mask.stride()[:-1]):  # preprocess_mask
            mask = F.pad(mask, (0, 8 - mask.size(-1) % 8))[..., : mask.size(-1)]
        mask = mask.expand(*query.shape[:3], key.size(2))
    fused = _FusedAttention(tracer.ledger, kernel == "flash", dropout_p, is_causal, options)
    return run_fused(tracer, fused, query, key, value, mask)[0]


def fused_attention(tracer: Tracer, query: Tensor, key: Tensor, value: Tensor, grouped: bool) -> Tensor:
    """Attend in the memory of FlashAttention, as a compiled FlexAttention does whatever its mask."""
    fused = _FusedAttention(tracer.ledger, flash=True, dropout=0.0, causal=False, options={"enable_gqa": grouped})
    return run_fused(tracer, fused, query, key, value, None)[0]


def choose_kernel(
    capability: tuple[int, int],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    causal: bool,
    grouped: bool,
) -> Literal["flash", "efficient", "math"]:
    """Pick the kernel that CUDA would. Each tensor is [batch, heads, length, head size]."""
    if all(_suits_fused_kernels(tensor, query.dtype) for tensor in (query, key, value)):
        suits_flash = _suits_flash(capability, query, key, value, grouped)
        flash_takes_mask = mask is None and (not causal or query.size(2) == key.size(2))
        if enabled.flash_sdp_enabled() and suits_flash and flash_takes_mask:
            return "flash"
        if enabled.mem_efficient_sdp_enabled() and _suits_efficient(capability, query, key, value, grouped):
            return "efficient"
        cudnn_is_next = capability[0] in (9, 10) or not enabled.math_sdp_enabled()
        if enabled.cudnn_sdp_enabled() and suits_flash and cudnn_is_next:
            return "flash"
    if enabled.math_sdp_enabled():
        return "math"
    raise RuntimeError("No available kernel: on this card, none of those that sdpa_kernel allows takes these inputs.")


def _suits_fused_kernels(tensor: Tensor, dtype: torch.dtype) -> bool:
    return tensor.ndim == 4 and tensor.stride(-1) == 1 and tensor.numel() > 0 and tensor.dtype == dtype


def _suits_flash(capability: tuple[int, int], query: Tensor, key: Tensor, value: Tensor, grouped: bool) -> bool:
    """Tell whether FlashAttention and cuDNN's kernel take these dtypes and shapes."""
    if query.dtype not in _HALF or capability < _AMPERE:
        return False
    return _heads_match(query, key, value, grouped) and query.size(-1) == key.size(-1) == value.size(-1) <= 256


def _suits_efficient(capability: tuple[int, int], query: Tensor, key: Tensor, value: Tensor, grouped: bool) -> bool:
    """Tell whether the memory-efficient kernel takes these dtypes and shapes."""
    dtypes = (torch.float32, *_HALF) if capability >= _AMPERE else (torch.float32, torch.float16)
    if query.dtype not in dtypes:
        return False
    takes_groups = grouped and query.dtype in _HALF and _EFFICIENT_TAKES_GROUPS
    if not _heads_match(query, key, value, takes_groups):
        return False
    alignment = _head_size_alignment(capability, query.dtype)
    return query.size(-1) == key.size(-1) and query.size(-1) % alignment == 0 and value.size(-1) % alignment == 0


def _heads_match(query: Tensor, key: Tensor, value: Tensor, grouped: bool) -> bool:
    """Tell whether the batch sizes and numbers of heads are equal. If `grouped`, the query's heads may differ."""
    if key.shape[:2] != value.shape[:2] or len(query) != len(key):
        return False
    return grouped or query.size(1) == key.size(1)


def _head_size_alignment(capability: tuple[int, int], dtype: torch.dtype) -> int:
    """Return what the head size must be a multiple of: minimum_gemm_alignment."""
    if dtype in _HALF and capability >= _VOLTA:
        return 8
    return 4 if capability >= _AMPERE else 1


@dataclass
class _FusedAttention:
    """The allocations of FlashAttention or of the memory-efficient kernel, as a `Kernel`."""

    ledger: Ledger
    flash: bool
    dropout: float
    causal: bool
    options: dict[str, Any]

    @property
    def random(self) -> bool:
        return self.dropout > 0

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None
    ) -> tuple[list[Tensor], list[Tensor]]:
        batch, heads, length, _ = query.shape
        output = torch.empty_like(query) if self.flash else _heads_last(query, value.size(-1))
        rows = length if self.flash else round_up(length, 32)
        log_sum_exp = query.new_empty(batch, heads, rows, dtype=torch.float32)
        return [output], [output, log_sum_exp]

    def backward(
        self, gradients: Sequence[Tensor], query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None
    ) -> list[Tensor | None]:
        batch, heads, length, size = query.shape
        [gradient] = gradients
        copy_bytes = 0 if gradient.transpose(1, 2).is_contiguous() else gradient.numel() * gradient.itemsize
        with self.ledger.workspaces(copy_bytes):
            results: list[Tensor | None] = [self._new_gradient(tensor) for tensor in (query, key, value)]
            results.append(mask.new_empty(mask.shape) if mask is not None and mask.requires_grad else None)
            rows = batch * heads * round_up(length, 128 if self.flash else 64)
            # In float32: a sum for each row, and the query's gradient.
            sizes = [4 * rows, 4 * rows * round_up(size, 32)]
            if key.size(1) != heads:  # the gradients of key and value, before they are summed over each group
                sizes += [batch * heads * key.size(2) * size * key.itemsize] * 2
            with self.ledger.workspaces(*sizes):
                return results

    def _new_gradient(self, tensor: Tensor) -> Tensor:
        return torch.empty_like(tensor) if self.flash else _heads_last(tensor, tensor.size(-1))

    def compute(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> list[Tensor]:
        call = torch.ops.aten.scaled_dot_product_attention.default
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
            return [internals.decomposed(call, query, key, value, mask, self.dropout, self.causal, **self.options)]


def _heads_last(like: Tensor, size: int) -> Tensor:
    """Allocate [batch, heads, length, size], laid out so that joining the heads needs no copy."""
    batch, heads, length, _ = like.shape
    return like.new_empty_strided((batch, heads, length, size), (length * heads * size, size, heads * size, 1))
