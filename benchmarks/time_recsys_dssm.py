"""A training step on the source-size tables, and top-20 over the source-size catalogue."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor, nn
from torch.optim import Adam, SparseAdam

from benchmarks.contest import Contest, has_peer
from oomkit.training import SplitOptimizer
from recsys_dssm import Bags, FactoredBag, InBatchSoftmaxLoss, RowwiseAdagrad, SparseBag, TwoTowers
from recsys_dssm.model import Pairs
from recsys_dssm.ranking import top_items


class FbgemmBag(nn.Module):
    """FBGEMM's table, which updates itself with row-wise Adagrad in the backward pass."""

    def __init__(self, size: int, width: int) -> None:
        from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops

        super().__init__()
        self.table = ops.SplitTableBatchedEmbeddingBagsCodegen(
            [(size, width, ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU)],
            optimizer=ops.OptimType.EXACT_ROWWISE_ADAGRAD,
            learning_rate=0.02,
        )
        self.table.init_embedding_weights_uniform(-0.02, 0.02)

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


def training_step(sizes: dict[str, int], batches: list[Pairs], bag: Any, sparse: Any) -> Callable[[int], None]:
    model, loss = TwoTowers(sizes, width=256, dim=32, bag=bag), InBatchSoftmaxLoss()
    optimizer = SplitOptimizer(model, sparse, Adam)

    def step(number: int) -> None:
        pairs = batches[number]
        optimizer.zero_grad()
        loss(*model(pairs.users, pairs.items), pairs).backward()
        optimizer.step()

    return step


def contests(small: bool) -> Iterator[Contest]:
    torch.manual_seed(0)
    sizes = {"item": 1000, "user": 2000} if small else {"item": 127_000, "user": 1_300_000}
    batches = [random_pairs(sizes, 64 if small else 2048) for _ in range(33)]
    step = partial(training_step, sizes, batches)
    entries = {"ours": step(FactoredBag, RowwiseAdagrad), "sparse_adam": step(SparseBag, SparseAdam)}
    if has_peer("fbgemm_gpu"):
        entries["fbgemm"] = step(FbgemmBag, None)
    yield Contest("A training step: width 256, 20 and 50 ids a bag, one head and loss for all", entries, rounds=30)
    entries.clear()

    users, items = torch.randn(64 if small else 2048, 256), torch.randn(sizes["item"], 256)
    coordinates = np.arange(len(users)).repeat(20), np.random.default_rng(0).integers(len(items), size=len(users) * 20)
    seen = csr_array((np.ones(len(users) * 20, dtype=bool), coordinates), shape=(len(users), len(items)))
    ranking: dict[str, Callable[[int], object]] = {
        "ours": lambda _: top_items(users, items, seen, 20),
        "bare_topk": lambda _: [(block @ items.T).topk(20) for block in users.split(256)],
    }
    yield Contest("Top 20 of the catalogue; ours also leaves out what was seen", ranking, rounds=3, warm_up=1)
