"""factored.py's bag, with its rows divided among the processes.

A bag's sum is the sum of its parts. So each id goes to the process that owns its row, which returns one partial sum for
each bag. In the backward pass the bags' gradients go to all owners, and each keeps the factors for its own rows.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from oomkit.support.messages import InputError
from oomkit.support.sharding import Peers, ShardedTable, pieces
from recsys_dssm.fix import Bags
from recsys_dssm.model import TwoTowers
from recsys_dssm.tuned.factored import (
    FactoredBag,
    Factors,
    bag_sums,
    draw_rows,
    empty_table,
    pending,
    table_type,
    write_out,
)


class ShardedTowers(TwoTowers):
    """`TwoTowers` whose tables are sharded. `model.sharded=true` selects it.

    Args:
        sizes: how many items, users and keywords there are.
        bag: `FactoredBag`, or a `partial` of it, whose settings the shards take.
        **settings: those of `TwoTowers`.
    """

    def __init__(self, sizes: Mapping[str, int], bag: Any = FactoredBag, **settings: Any) -> None:
        if getattr(bag, "func", bag) is not FactoredBag:
            raise InputError("model.sharded=true goes with recipe=tuned, and with no flag that replaces its bags.")
        super().__init__(sizes, bag=partial(ShardedBag, **getattr(bag, "keywords", {})), **settings)


class ShardedBag(ShardedTable):
    """The same function as `FactoredBag`. All processes must call it together, each with its own bags."""

    def __init__(self, size: int, width: int, half: bool | None = False) -> None:
        super().__init__(size, width, table_type(size, width, half))
        self.seed = int(torch.randint(2**31, ()))

    def first_values(self, rows: range, known: int) -> Tensor:
        """Draw each piece from a seed of its own, so that a row starts alike in any number of processes."""
        values = empty_table(len(rows), self.shape[1], self.weight.dtype)
        for piece in pieces(range(self.shape[0]), values):
            start = max(piece.start, rows.start, known)
            stop = min(piece.stop, rows.stop)
            if start < stop:
                generator = torch.Generator().manual_seed(self.seed + piece.start)
                drawn = draw_rows(values.new_empty(piece.stop - piece.start, self.shape[1]), generator)
                values[start - rows.start : stop - rows.start] = drawn[start - piece.start : stop - piece.start]
        return values.to(self.weight.device)

    def forward(self, bags: Bags) -> Tensor:
        peers = self.hold()
        return _Lookup.apply(self.weight, bags, peers, peers.share(self.shape[0]))

    def gradient_rows(self) -> list[Tensor]:
        return write_out(self.weight)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, bags: Bags, peers: Peers, share: int) -> Tensor:
        batch = len(bags.offsets) - 1
        each = [1] * peers.count
        owners, order = (bags.ids // share).int().sort(stable=True)  # [entries]
        columns = (bags.ids % share).int(), bags.rows().int(), bags.weights.float().view(torch.int32)
        sent = torch.bincount(owners, minlength=peers.count)
        sizes = peers.exchange(torch.stack([sent, torch.full_like(sent, batch)], dim=1), each, each)  # [processes, 2]
        received, batches = sizes.T.tolist()
        entries = peers.exchange(torch.stack(columns, dim=1)[order], sent.tolist(), received)  # [entries, 3]

        # The bags of all processes, one after the other, with only the ids that this process owns.
        ids = entries[:, 0].long()
        weights = entries[:, 2].contiguous().view(torch.float32)
        starts = sizes[:, 1].cumsum(0) - sizes[:, 1]
        rows = entries[:, 1] + starts.repeat_interleave(sizes[:, 0], output_size=len(ids))
        offsets = torch.searchsorted(rows, torch.arange(sum(batches) + 1, device=rows.device))
        sums = bag_sums(weight.detach(), Bags(ids, offsets, weights))  # [all bags, width]
        ctx.kept = pending(weight), (ids, rows, weights), peers, batches
        return peers.exchange(sums, batches, [batch] * peers.count).unflatten(0, (peers.count, batch)).sum(dim=0)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, ...]:
        factors, (ids, rows, weights), peers, batches = ctx.kept
        values = peers.gather(gradient.float() / peers.count, batches)  # [all bags, width], averaged as DDP does
        factors.append(Factors(ids, rows, weights, values))
        return None, None, None, None
