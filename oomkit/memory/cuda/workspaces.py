"""What CUDA's kernels allocate beside their results. Each rule names its file under aten/src/ATen in torch's source."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from oomkit.memory.internals import in_backward
from oomkit.memory.records.ledger import Workspace
from oomkit.memory.records.operators import Operator, tensors_in
from oomkit.memory.records.requests import Unknown
from oomkit.memory.tracing.storages import Storages
from oomkit.support.units import KiB, MiB

_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "addbmm", "mv", "addmv", "dot", "_addmm_activation"}
_INDEX = torch.int64.itemsize


class Workspaces:
    """Adds them to the record, after each operation on the card."""

    def __init__(self, storages: Storages, capability: tuple[int, int]) -> None:
        self._storages, self._ledger, self._capability = storages, storages.ledger, capability
        self._threads: set[bool] = set()  # that have used cuBLAS: the program's own, and that of backward passes

    def __call__(self, op: Operator, args: Any, result: Any) -> None:
        sizes, unknown = [], 0
        if op.name in _PRODUCTS:
            sizes = [_dense_bytes(matrix) for matrix in tensors_in(args)[-2:] if not _suits_cublas(matrix)]
            self._hold_cublas_workspace()
        elif op.name in ("convolution", "convolution_backward"):
            sizes, unknown = self._convolution(op, args, result)
        elif op.name in _TEMPORARIES:
            sizes = _TEMPORARIES[op.name](result, *args)
        if sizes:
            with self._ledger.workspaces(*sizes):
                self._ledger.note(Unknown(unknown, optional=True))
            known, live = self._ledger.workspace, self._ledger.bytes
            if (not known or sum(sizes) + live > known.bytes + known.live_bytes) and not op.in_place:
                self._ledger.workspace = Workspace(sum(sizes), live, self._storages.allocations_of(result)[0])

    def _hold_cublas_workspace(self) -> None:
        """cuda/CublasHandlePool.cpp: one for each thread, which is never freed."""
        if in_backward() not in self._threads:
            self._threads.add(in_backward())
            self._ledger.request(32 * MiB if self._capability >= (9, 0) else 2 * 4096 * KiB + 8 * 16 * KiB)

    def _convolution(self, op: Operator, args: Any, result: Any) -> tuple[list[int], int]:
        """native/Convolution.cpp makes the operands dense, and native/cudnn/Conv_v8.cpp lets cuDNN pick an algorithm.

        Tensor cores read channels last, so other layouts are transposed in the workspace (cuDNN's developer guide,
        "Tensor Core operations"). Some algorithms also unfold what the filter slides over, once for each of its
        positions: the input, and for the input's gradient that of the output. `cudnn.benchmark` tries them all. Without
        it they are seen only in the backward pass of float32, and up to 3 × 3. Any algorithm whose workspace does not
        fit is passed over (`try_plans`).
        """
        if op.name == "convolution":
            output, (image, weight), groups = result, args[:2], args[8]
        else:
            (output, image, weight), groups = args[:3], args[9]
        channels_last = _is_channels_last(image) or _is_channels_last(weight)
        dense = _is_channels_last if channels_last else Tensor.is_contiguous
        copies = [
            _dense_bytes(t) for t in (image, weight, output) if not dense(t) and (t is not weight or channels_last)
        ]
        if groups == image.size(1) > 1:  # depthwise kernels need no workspace
            return copies, 0
        tensor_cores = self._capability >= ((7, 0) if image.itemsize == 2 else (8, 0))
        transposed = sum(map(_dense_bytes, (image, weight, output))) if tensor_cores and not channels_last else 0
        slid_over = [image] if op.name == "convolution" else [image, output]
        most = math.inf if torch.backends.cudnn.benchmark else 9 * (len(slid_over) > 1 and image.itemsize == 4)
        return [*copies, transposed], int(min(math.prod(weight.shape[2:]), most)) * max(map(_dense_bytes, slid_over))


def _dense_bytes(tensor: Tensor) -> int:
    return tensor.numel() * tensor.itemsize


def _is_channels_last(tensor: Tensor) -> bool:
    return tensor.ndim >= 4 and tensor.movedim(1, -1).is_contiguous() and not tensor.is_contiguous()


def _suits_cublas(matrix: Tensor) -> bool:
    """native/cuda/Blas.cpp, prepare_matrix_for_cublas: its rows or its columns are dense. Any other is copied."""
    if matrix.layout is not torch.strided or matrix.ndim < 2 or min(matrix.shape[-2:]) <= 1:
        return True
    (rows, columns), (row_stride, column_stride) = matrix.shape[-2:], matrix.stride()[-2:]
    return (column_stride == 1 and row_stride >= columns) or (row_stride == 1 and column_stride >= rows)


def _copies(*tensors: Tensor) -> list[int]:
    """Return the sizes of the tensors that a kernel first makes contiguous."""
    return [_dense_bytes(tensor) for tensor in tensors if not tensor.is_contiguous()]


def _embedding_backward(result: Tensor, gradient: Tensor, ids: Tensor, rows: int, *_: Any) -> list[int]:
    """native/cuda/EmbeddingBackwardKernel.cu: beyond 3072 ids it sorts them, and sums them in groups of ten."""
    if (count := ids.numel()) <= 3072:
        return _copies(gradient)
    groups = count // 10 + min(count, rows)
    return [*_copies(gradient), *[count * _INDEX] * 3, groups * gradient.size(-1) * 4]


def _sort(result: Any, values: Tensor, *_: Any) -> list[int]:
    """native/cuda/Sort.cpp: a row beyond 4096 entries goes to a radix sort, which needs second buffers."""
    return [_dense_bytes(values), 2 * values.numel() * _INDEX] if max(values.shape, default=0) > 4096 else []


def _sum(result: Tensor, values: Tensor, *_: Any) -> list[int]:
    """native/ReduceOpsUtils.h, make_reduction: all but half precision is first cast to the result's dtype."""
    cast = values.dtype != result.dtype and values.dtype not in (torch.float16, torch.bfloat16)
    return [values.numel() * result.itemsize] if cast else []


def _index_put(result: Any, target: Tensor, ids: Any, values: Tensor, accumulate: bool = False, *_: Any) -> list[int]:
    """native/cuda/Indexing.cu, index_put_with_sort_kernel."""
    count = max((index.numel() for index in tensors_in(ids)), default=0)
    sorting = [*_copies(values), *[count * _INDEX] * 4] if accumulate else []
    return sorting + (_mask_indices(values, target, ids) if values.numel() > 1 else [])  # a number is a masked_fill


def _mask_indices(picked: Tensor, whole: Tensor, ids: Any) -> list[int]:
    """native/IndexingUtils.h, expandTensors: a mask becomes its `nonzero`, which has a column for each dimension."""
    masks = [index for index in tensors_in(ids) if index.dtype == torch.bool]
    return [picked.numel() * mask.numel() // max(whole.numel(), 1) * mask.ndim * _INDEX for mask in masks]


_TEMPORARIES: dict[str, Callable[..., list[int]]] = {
    # native/cuda/SoftMax.cu. Its backward pass begins with `grad * output`.
    "_softmax": lambda result, values, *_: _copies(values),
    "_log_softmax": lambda result, values, *_: _copies(values),
    "_softmax_backward_data": lambda result, gradient, *_: [_dense_bytes(gradient)],
    "_log_softmax_backward_data": lambda result, gradient, *_: _copies(gradient),
    # native/transformers/attention.cpp: a softmax, a mask of the entries at -inf, and a `where` over both.
    "_safe_softmax": lambda result, *_: [result.numel()],
    # native/cuda/layer_norm_kernel.cu
    "native_layer_norm": lambda result, values, *_: _copies(values),
    "native_layer_norm_backward": lambda result, gradient, values, *_: _copies(gradient, values),
    # native/ReduceOps.cpp: `exp(values - max)`.
    "logsumexp": lambda result, values, *_: [_dense_bytes(values)],
    # native/Loss.cpp and native/cuda/Loss.cu: the loss of each element, before it is reduced.
    "binary_cross_entropy": lambda result, values, *_: [_dense_bytes(values) - _dense_bytes(result)],
    "binary_cross_entropy_with_logits": lambda result, values, *_: [2 * _dense_bytes(values) - _dense_bytes(result)],
    # native/cuda/LossCTC.cu: `log_beta`, as large as the `log_alpha` of the forward pass.
    "_ctc_loss_backward": lambda result, *args: [_dense_bytes(args[6])],
    # native/Distributions.cpp: one exponential draw for each class.
    "multinomial": lambda result, weights, *_: [_dense_bytes(weights)],
    "embedding_dense_backward": _embedding_backward,
    "sort": _sort,
    "sum": _sum,
    "index": _mask_indices,
    "masked_select": lambda result, values, mask: [result.numel() * max(values.ndim, mask.ndim) * _INDEX],
    "index_put": _index_put,
    "index_put_": _index_put,
    "_index_put_impl_": _index_put,
}
