"""The fast path: fix.py's bag, with a gradient that is never written out.

A bag's output is `X @ weight` for a sparse X, so the gradient is `X.T @ output_gradient`. Written out, that is a row
for every id in the batch. Kept as its two factors it is a row for every bag, and the update multiplies them as it goes.
"""

import ctypes
import mmap
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from oomkit.support.factored import FactoredTable
from recsys_dssm.fix import Bags

_LARGE = 2**24  # weights, which take 64 MiB in float32


class Factors(NamedTuple):
    """The gradient that adds `weights[e] * values[rows[e]]` to the table's row `ids[e]`, for each entry e."""

    ids: Tensor  # [entries]
    rows: Tensor  # [entries]
    weights: Tensor  # [entries]
    values: Tensor  # [bags, width]


def concatenate(parts: list[Factors]) -> Factors:
    """Return the sum of several gradients."""
    if len(parts) == 1:
        return parts[0]
    shifted = []
    start = 0
    for part in parts:
        shifted.append(part._replace(rows=part.rows + start))
        start += len(part.values)
    return Factors(*(torch.cat(column) for column in zip(*shifted, strict=True)))


def summed_rows(ids: Tensor, rows: Tensor, weights: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Return the distinct ids and the gradient of each.

    The transposed product is a bag too, over the rows of `values`.
    """
    ids, order = ids.sort(stable=True)
    distinct, counts = ids.unique_consecutive(return_counts=True)
    offsets = counts.cumsum(0) - counts
    return distinct, F.embedding_bag(rows[order], values, offsets, mode="sum", per_sample_weights=weights[order])


def bag_sums(table: Tensor, bags: Bags) -> Tensor:
    """Return the bags' [batch, width] sums in float32."""
    if table.is_cpu and table.dtype == torch.bfloat16:
        from recsys_dssm.tuned.halves import sum_half_rows  # which loads Numba

        return sum_half_rows(table, bags)
    weights = bags.weights.to(table.dtype)
    return F.embedding_bag(
        bags.ids, table, bags.offsets, mode="sum", per_sample_weights=weights, include_last_offset=True
    ).float()


def pending(weight: Tensor) -> list[Factors]:
    """Return what stands in for `weight.grad`: the factors of each backward pass since the last `zero_grad`."""
    return weight.__dict__.setdefault("factors", [])


class _Bag(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, bags: Bags) -> Tensor:
        ctx.pending = pending(weight)
        ctx.bags = bags
        return bag_sums(weight.detach(), bags)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None]:
        # A copy: autograd hands the same tensor to every bag of a sum, and clipping scales each in place.
        values = gradient.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        ctx.pending.append(Factors(ctx.bags.ids, ctx.bags.rows(), ctx.bags.weights, values))
        return None, None


class FactoredBag(FactoredTable):
    """The same function as `SparseBag`. Its `weight.grad` stays None, so only `FactoredAdagrad` can train it.

    Args:
        size: the number of rows.
        width: of a row.
        half: whether the rows are in bfloat16. None asks for that if the table is large.
    """

    def __init__(self, size: int, width: int, half: bool | None = False) -> None:
        super().__init__()
        self.weight = nn.Parameter(draw_rows(empty_table(size, width, table_type(size, width, half))))

    def forward(self, bags: Bags) -> Tensor:
        return _Bag.apply(self.weight, bags)

    def gradient_rows(self) -> list[Tensor]:
        return write_out(self.weight)

    def average_over_processes(self) -> None:
        """Gather the factors of all processes. Every process ends with the same ones, in the same order."""
        if parts := pending(self.weight):
            columns = [_gather(column) for column in concatenate(parts)]
            parts[:] = [concatenate([Factors(*share) for share in zip(*columns, strict=True)])]
            parts[0].values.div_(dist.get_world_size())


def write_out(weight: Tensor) -> list[Tensor]:
    """Replace the factors by the gradient's distinct rows, and return those."""
    if parts := pending(weight):
        ids, values = summed_rows(*concatenate(parts))
        parts[:] = [Factors(ids, torch.arange(len(ids), device=ids.device), values.new_ones(len(ids)), values)]
    return [part.values for part in parts]


def table_type(size: int, width: int, half: bool | None) -> torch.dtype:
    return torch.bfloat16 if half or (half is None and size * width >= _LARGE) else torch.float32


def draw_rows(rows: Tensor, generator: torch.Generator | None = None) -> Tensor:
    """Fill rows with their starting values."""
    # Wide random rows are nearly orthogonal, so an untrained model already matches equal keywords. The wider the
    # table, the more that start is worth, and the larger it is made against the optimizer's steps.
    bound = 4e-4 * rows.size(1) ** 0.5
    return rows.uniform_(-bound, bound, generator=generator)


def empty_table(size: int, width: int, dtype: torch.dtype) -> Tensor:
    """Allocate a table, on Linux in 2 MiB pages. With small ones, each random row also misses the TLB."""
    table = torch.empty(size, width, dtype=dtype)
    advice = getattr(mmap, "MADV_HUGEPAGE", None)
    if table.is_cpu and advice:
        before_page = -table.data_ptr() % mmap.PAGESIZE
        start = table.data_ptr() + before_page
        length = max(table.nbytes - before_page, 0)
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), advice)
    return table


def _gather(tensor: Tensor) -> list[Tensor]:
    """Gather each process's tensor, though their lengths differ."""
    lengths = [tensor.new_zeros((), dtype=torch.int64) for _ in range(dist.get_world_size())]
    dist.all_gather(lengths, tensor.new_tensor(len(tensor), dtype=torch.int64))
    padded = tensor.new_zeros(max(int(max(lengths)), 1), *tensor.shape[1:])
    padded[: len(tensor)] = tensor
    shares = [torch.empty_like(padded) for _ in lengths]
    dist.all_gather(shares, padded)
    return [share[:length] for share, length in zip(shares, lengths, strict=True)]
