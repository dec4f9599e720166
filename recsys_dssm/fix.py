"""A Linear layer over multi-hot rows has a gradient as large as its weight, and Adam makes four more tables of it.

The cure has two parts. An embedding bag computes the same product from the ids alone, and has a gradient only for the
rows in use. Row-wise Adagrad (Adagrad by Duchi, Hazan and Singer, 2011) steps only those rows, and keeps one number for
each. torch's SparseAdam can train the bag too, with two whole tables of state. Copy this file, and:

    first = SparseBag(1_300_000, 256)  # was nn.Linear(1_300_000, 256); add its bias yourself
    optimizer = RowwiseAdagrad(first.parameters())  # the other layers keep their own optimizer
    hidden = first(Bags(ids, offsets, weights))  # was first(multi_hot_rows)
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class Bags(NamedTuple):
    """A batch of sparse rows: row b has the `weights` at the `ids` from `offsets[b]` up to `offsets[b + 1]`."""

    ids: Tensor  # [entries]
    offsets: Tensor  # [batch + 1]
    weights: Tensor  # [entries]

    def rows(self) -> Tensor:
        """Return the row of each entry."""
        return torch.repeat_interleave(self.offsets.diff(), output_size=len(self.ids))


class SparseBag(nn.EmbeddingBag):
    """`Linear(size, width, bias=False)` for sparse rows. It reads, and has a gradient for, only the ids in use."""

    def __init__(self, size: int, width: int, sparse: bool = True) -> None:
        super().__init__(size, width, mode="sum", sparse=sparse, include_last_offset=True)

    def reset_parameters(self) -> None:
        fill_table(self.weight)

    def forward(self, bags: Bags) -> Tensor:  # type: ignore[override]
        return super().forward(bags.ids, bags.offsets, bags.weights)  # [batch, width]


def fill_table(weight: Tensor) -> Tensor:
    """Small random rows, of a length that depends neither on their width nor on their number."""
    bound = 0.3 / weight.size(1) ** 0.5
    return nn.init.uniform_(weight, -bound, bound)


def update_rows(table: Tensor, squares: Tensor, ids: Tensor, gradient: Tensor, lr: float, eps: float) -> None:
    """Take one step, in place, for the distinct `ids` [touched] with their `gradient` [touched, width]."""
    squares[ids] += gradient.square().mean(dim=1)
    steps = -lr / (squares[ids].sqrt() + eps)  # [touched]
    table.index_add_(0, ids, gradient * steps[:, None])


class RowwiseAdagrad(torch.optim.Optimizer):
    """Adagrad with one accumulator per row, for tables with sparse gradients. Adam's moments are two tables."""

    def __init__(self, params: Iterable[Tensor], lr: float = 0.003, eps: float = 1e-10) -> None:
        super().__init__(params, {"lr": lr, "eps": eps})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        for group in self.param_groups:
            for table in group["params"]:
                state = self.state[table]
                if not state:
                    dtype = torch.promote_types(table.dtype, torch.float32)
                    state["squares"] = table.new_zeros(len(table), dtype=dtype)
                self._update(table, state["squares"], group["lr"], group["eps"])
        return loss

    def _update(self, table: Tensor, squares: Tensor, lr: float, eps: float) -> None:
        if table.grad is None:
            return
        if not table.grad.is_sparse:
            raise TypeError("RowwiseAdagrad trains tables with sparse gradients only. Give other weights to Adam.")
        gradient = table.grad.coalesce()  # an id in several bags must be summed before it is squared
        update_rows(table.detach(), squares, gradient.indices()[0], gradient.values(), lr, eps)
