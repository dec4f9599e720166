"""What CUDA's kernels allocate beside their results. Each rule names its file under aten/src/ATen in torch's source."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from oomkit.memory.internals import in_backward
from oomkit.memory.records.ledger import Workspace
from oomkit.memory.records.operators import Args, Operator, tensors_in
from oomkit.memory.records.requests import Unknown
from oomkit.memory.tracing.storages import Storages
from oomkit.support.units import KiB, MiB

_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "addbmm", "mv", "addmv", "dot", "_addmm_activation"}
_INDEX = torch.int64.itemsize


class Workspaces:
    """Adds each kernel's workspaces to the allocator's record. It is called after each operation on the card."""

    def __init__(self, storages: Storages, capability: tuple[int, int]) -> None:
        self._storages = storages
        self._ledger = storages.ledger
        self._capability = capability
        self._threads: set[bool] = set()  # that have used cuBLAS: the program's own, and that of backward passes

    def __call__(self, op: Operator, args: Args, result: Any) -> None:
        if op.name in _PRODUCTS:
            copies = [_dense_bytes(matrix) for matrix in tensors_in(args)[-2:] if not _suits_cublas(matrix)]
            self._hold_cublas_workspace()
            self._record(op, result, copies)
        elif op.name in ("convolution", "convolution_backward"):
            sizes, optional = self._convolution(op, args, result)
            self._record(op, result, sizes, optional)
        elif op.name in _TEMPORARIES:
            self._record(op, result, _TEMPORARIES[op.name](result, *args))

    def _record(self, op: Operator, result: Any, sizes: list[int], optional: int = 0) -> None:
        """Request and free workspaces, and remember them if the card has never been so full with any other."""
        if not sizes:
            return
        ledger = self._ledger
        with ledger.workspaces(*sizes):
            ledger.note(Unknown(optional, optional=True))
        fullest = ledger.workspace
        is_fullest = fullest is None or sum(sizes) + ledger.bytes > fullest.bytes + fullest.live_bytes
        if is_fullest and not op.in_place:
            ledger.workspace = Workspace(sum(sizes), ledger.bytes, self._storages.allocations_of(result)[0])

    def _hold_cublas_workspace(self) -> None:
        """Request cuBLAS's workspace, which cuda/CublasHandlePool.cpp makes once for each thread and never frees."""
        thread = in_backward()
        if thread not in self._threads:
            self._threads.add(thread)
            self._ledger.request(32 * MiB if self._capability >= (9, 0) else 2 * 4096 * KiB + 8 * 16 * KiB)

    def _convolution(self, op: Operator, args: Args, result: Any) -> tuple[list[int], int]:
        """Return the sizes of a convolution's workspaces, and how much more cuDNN may take if there is room.

        native/Convolution.cpp makes the operands dense, and native/cudnn/Conv_v8.cpp lets cuDNN pick an algorithm.
        Tensor cores read channels last, so other layouts are transposed in the workspace (cuDNN's developer guide,
        "Tensor Core operations").
        """
        is_forward = op.name == "convolution"
        if is_forward:
            output = result
            image, weight = args[:2]
            groups = args[8]
        else:
            output, image, weight = args[:3]  # the first is the output's gradient
            groups = args[9]
        operands = image, weight, output
        channels_last = _is_channels_last(image) or _is_channels_last(weight)
        if channels_last:
            copies = [_dense_bytes(tensor) for tensor in operands if not _is_channels_last(tensor)]
        else:
            copies = _copies(*(tensor for tensor in operands if tensor is not weight))
        if groups == image.size(1) > 1:  # depthwise kernels need no workspace
            return copies, 0
        has_tensor_cores = self._capability >= ((7, 0) if image.itemsize == 2 else (8, 0))
        transposed = sum(map(_dense_bytes, operands)) if has_tensor_cores and not channels_last else 0
        return [*copies, transposed], _unfolded_bytes(image, weight, output, is_forward)


def _unfolded_bytes(image: Tensor, weight: Tensor, output: Tensor, is_forward: bool) -> int:
    """Return the workspace of the cuDNN algorithms that unfold a tensor, once for each position of the filter.

    They unfold what the filter slides over: the input, and for the input's gradient that of the output.
    `cudnn.benchmark` tries them all. Without it they are seen only in the backward pass of float32, and up to 3 × 3.
    Any algorithm whose workspace does not fit is passed over (`try_plans`).
    """
    positions = math.prod(weight.shape[2:])
    if not torch.backends.cudnn.benchmark:
        if is_forward or image.itemsize != 4:
            return 0
        positions = min(positions, 3 * 3)
    slid_over = [image] if is_forward else [image, output]
    return positions * max(map(_dense_bytes, slid_over))


def _dense_bytes(tensor: Tensor) -> int:
    return tensor.numel() * tensor.itemsize


def _is_channels_last(tensor: Tensor) -> bool:
    return tensor.ndim >= 4 and tensor.movedim(1, -1).is_contiguous() and not tensor.is_contiguous()


def _suits_cublas(matrix: Tensor) -> bool:
    """Tell whether a matrix has dense rows or columns.

    native/cuda/Blas.cpp, prepare_matrix_for_cublas: any other is copied.
    """
    if matrix.layout is not torch.strided or matrix.ndim < 2 or min(matrix.shape[-2:]) <= 1:
        return True
    rows, columns = matrix.shape[-2:]
    row_stride, column_stride = matrix.stride()[-2:]
    return (column_stride == 1 and row_stride >= columns) or (row_stride == 1 and column_stride >= rows)


def _copies(*tensors: Tensor) -> list[int]:
    """Return the sizes of the tensors that a kernel first makes contiguous."""
    return [_dense_bytes(tensor) for tensor in tensors if not tensor.is_contiguous()]


# Each rule below takes an operation's result and arguments, and returns the sizes of its temporaries.


def _embedding_backward(result: Tensor, gradient: Tensor, ids: Tensor, rows: int, *_: Any) -> list[int]:
    """native/cuda/EmbeddingBackwardKernel.cu: beyond 3072 ids it sorts them, and sums them in groups of ten."""
    count = ids.numel()
    if count <= 3072:
        return _copies(gradient)
    groups = count // 10 + min(count, rows)
    sort_buffers = [count * _INDEX] * 3
    partial_sums = groups * gradient.size(-1) * 4  # in float32
    return [*_copies(gradient), *sort_buffers, partial_sums]


def _sort(result: Any, values: Tensor, *_: Any) -> list[int]:
    """native/cuda/Sort.cpp: a row beyond 4096 entries goes to a radix sort, which needs second buffers."""
    if max(values.shape, default=0) <= 4096:
        return []
    return [_dense_bytes(values), 2 * values.numel() * _INDEX]


def _sum(result: Tensor, values: Tensor, *_: Any) -> list[int]:
    """native/ReduceOpsUtils.h, make_reduction: all but half precision is first cast to the result's dtype."""
    cast = values.dtype != result.dtype and values.dtype not in (torch.float16, torch.bfloat16)
    return [values.numel() * result.itemsize] if cast else []


def _index_put(result: Any, target: Tensor, ids: Any, values: Tensor, accumulate: bool = False, *_: Any) -> list[int]:
    """native/cuda/Indexing.cu, index_put_with_sort_kernel: to accumulate, it sorts the indices."""
    sizes = []
    if accumulate:
        count = max((index.numel() for index in tensors_in(ids)), default=0)
        sizes += _copies(values)
        sizes += [count * _INDEX] * 4
    if values.numel() > 1:  # a number is a masked_fill
        sizes += _mask_indices(values, target, ids)
    return sizes


def _mask_indices(picked: Tensor, whole: Tensor, ids: Any) -> list[int]:
    """native/IndexingUtils.h, expandTensors: a mask becomes its `nonzero`, which has a column for each dimension."""
    sizes = []
    for mask in tensors_in(ids):
        if mask.dtype == torch.bool:
            selected = picked.numel() * mask.numel() // max(whole.numel(), 1)
            sizes.append(selected * mask.ndim * _INDEX)
    return sizes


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
