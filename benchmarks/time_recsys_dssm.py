"""A training step: the ladder where the original runs, and on the source-size tables. Then top-20 of the catalogue."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor, nn
from torch.optim import Adam, SparseAdam

from benchmarks.contest import Contest, has_peer
from oomkit.support.nearest import top_k
from oomkit.training import SplitOptimizer
from recsys_dssm import Bags, FactoredAdagrad, FactoredBag, InBatchSoftmaxLoss, SparseBag, TwoTowers, fix
from recsys_dssm.bugs import MultiHotLinear
from recsys_dssm.model import Pairs

_RATE, _ROUNDS, _WARM_UP = 0.003, 30, 3


class FbgemmBag(nn.Module):
    """FBGEMM's table, which updates itself with row-wise Adagrad in the backward pass."""

    def __init__(self, size: int, width: int) -> None:
        from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops

        super().__init__()
        self.table = ops.SplitTableBatchedEmbeddingBagsCodegen(
            [(size, width, ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU)],
            optimizer=ops.OptimType.EXACT_ROWWISE_ADAGRAD,
            learning_rate=_RATE,
            eps=1e-10,
        )

    def forward(self, bags: Bags) -> Tensor:
        # The weights are all equal here. Given them one by one, FBGEMM takes over twice as long.
        return self.table(bags.ids, bags.offsets) * bags.weights[0]


def random_pairs(sizes: dict[str, int], batch: int) -> Pairs:
    def bags(table: str, ids: int) -> dict[str, Bags]:
        entries = batch * ids
        offsets, weights = torch.arange(0, entries + 1, ids), torch.full((entries,), ids**-0.5)
        return {table: Bags(torch.randint(sizes[table], (entries,)), offsets, weights)}

    no_hits = torch.empty(2, 0, dtype=torch.int64)
    return Pairs(bags("item", 20), bags("user", 50), None, torch.full((batch,), 1 / sizes["item"]), no_hits)


def table_of(bag: Any) -> Tensor:
    """[size, width], however the bag stores it."""
    if isinstance(bag, FbgemmBag):
        return bag.table.split_embedding_weights()[0]
    return (bag.linear.weight.T if isinstance(bag, MultiHotLinear) else bag.weight).detach()


class Step:
    """One row's training step. Every row starts from the same weights."""

    def __init__(self, sizes: dict[str, int], batches: list[Pairs], bag: Any, sparse: Any) -> None:
        self.model, self.batches = TwoTowers(sizes, width=256, dim=32, bag=bag), batches
        self.loss, self.losses = InBatchSoftmaxLoss(), list[float]()
        torch.manual_seed(0)
        for weight in (*self.model.user_tower.parameters(), *self.model.item_tower.parameters()):
            nn.init.uniform_(weight, -0.05, 0.05)
        for table in self.model.tables.values():
            for rows in table_of(table).split(4096):
                rows.copy_(fix.fill_table(torch.empty(rows.shape)))
        self.optimizer = SplitOptimizer(self.model, sparse, partial(Adam, foreach=False))

    def __call__(self, number: int) -> None:
        pairs = self.batches[number]
        self.optimizer.zero_grad()
        loss = self.loss(*self.model(pairs.users, pairs.items), pairs)
        loss.backward()
        self.optimizer.step()
        self.losses.append(loss.item())


def steps(title: str, sizes: dict[str, int], batch: int, rows: dict[str, Any], rounds: int) -> Iterator[Contest]:
    """All rows must have the same first loss, and those with row-wise Adagrad the same after an update too."""
    batches = [random_pairs(sizes, batch) for _ in range(_WARM_UP + rounds)]
    entries = {name: Step(sizes, batches, *parts) for name, parts in rows.items()}
    for name, step in entries.items():
        for _ in range(2):
            step(0)
        compared = 1 if name.startswith(("original", "sparse_adam")) else 2
        ours, theirs = entries["ours"].losses[:compared], step.losses[:compared]
        torch.testing.assert_close(
            theirs, ours, rtol=1e-3, atol=0, msg=f"{name}'s losses are {theirs}, and ours {ours}"
        )
    shape = f"tables of {sizes['item']:,} and {sizes['user']:,} by 256, batch {batch:,}, 20 and 50 ids a bag"
    yield Contest(f"{title}: {shape}", entries, rounds, _WARM_UP)
    entries.clear()


def by_rows(queries: Tensor, keys: Tensor) -> np.ndarray:
    """Return the top 200 from whole rows of scores, of which 32 MiB hold only a few."""
    return torch.cat([(own @ keys.T).topk(200).indices for own in queries.split(max(2**23 // len(keys), 1))]).numpy()


def contests(small: bool) -> Iterator[Contest]:
    torch.manual_seed(0)
    sizes = {"item": 1000, "user": 2000} if small else {"item": 127_000, "user": 1_300_000}
    ours = FactoredBag, partial(FactoredAdagrad, lr=_RATE)
    ladder: dict[str, Any] = {
        "ours": ours,
        "original": (MultiHotLinear, None),
        "sparse_adam_tenth": (SparseBag, SparseAdam),
        "plain_fix": (SparseBag, partial(fix.RowwiseAdagrad, lr=_RATE)),
    }
    source: dict[str, Any] = {"ours": ours, "sparse_adam": (SparseBag, SparseAdam)}
    if has_peer("fbgemm_gpu"):
        ladder["fbgemm_tenth"] = source["fbgemm"] = FbgemmBag, None
    tenth = {name: size // 10 for name, size in sizes.items()}
    yield from steps("The ladder, at a tenth of the size", tenth, 64 if small else 256, ladder, rounds=8)
    yield from steps("A training step", sizes, 64 if small else 2048, source, _ROUNDS)

    users, items = torch.randn(64 if small else 2048, 256), torch.randn(sizes["item"], 256)
    coordinates = np.arange(len(users)).repeat(20), np.random.default_rng(0).integers(len(items), size=len(users) * 20)
    seen = csr_array((np.ones(len(users) * 20, dtype=bool), coordinates), shape=(len(users), len(items)))
    ranking: dict[str, Callable[[int], object]] = {
        "ours": lambda _: top_k(users, items, 20, seen),
        "bare_topk": lambda _: [(block @ items.T).topk(20) for block in users.split(256)],
    }
    yield Contest("Top 20 of the catalogue; ours also leaves out what was seen", ranking, rounds=3, warm_up=1)

    queries, keys = torch.randn(16 if small else 512, 256), torch.randn(2000 if small else 1_000_000, 256)
    if not np.array_equal(np.sort(top_k(queries[:8], keys, 200)[1]), np.sort(by_rows(queries[:8], keys))):
        raise AssertionError("The tiles find other items than whole rows do.")
    large = {"ours": lambda _: top_k(queries, keys, 200), "whole_rows": lambda _: by_rows(queries, keys)}
    yield Contest(f"Top 200 of {len(keys):,} by 256, for {len(queries)} users", large, rounds=2, warm_up=0)
