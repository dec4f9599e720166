"""The recommender's step in two processes: sharded tables, replicated ones, and TorchRec's row-wise ones."""

import multiprocessing
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Adam

from benchmarks.contest import Contest, has_peer
from benchmarks.run import measure
from benchmarks.time_recsys_dssm import random_pairs
from oomkit.support.sharding import Peers, sharded_tables
from oomkit.training import SplitOptimizer
from recsys_dssm import Bags, FactoredAdagrad, FactoredBag, InBatchSoftmaxLoss, TwoTowers
from recsys_dssm.model import Pairs

_RATE, _WIDTH, _ROUNDS, _WARM_UP = 0.003, 256, 20, 3


class Step:
    """Our step, with the towers under DDP. The tables are in float32, as TorchRec's are."""

    def __init__(self, sizes: dict[str, int], batches: list[Pairs], sharded: bool) -> None:
        model = TwoTowers(sizes, _WIDTH, None, FactoredBag, sharded)
        for table in sharded_tables(model).values():
            table.place(Peers(dist.get_rank(), 2))
        vars(model)["_ddp_params_and_buffers_to_ignore"] = [f"tables.{name}.weight" for name in sizes]
        self.model, self.batches, self.loss = DistributedDataParallel(model), batches, InBatchSoftmaxLoss()
        self.replicated = [table for table in model.tables.values() if isinstance(table, FactoredBag)]
        self.optimizer = SplitOptimizer(model, partial(FactoredAdagrad, lr=_RATE), partial(Adam, foreach=False))

    def __call__(self, number: int) -> None:
        pairs = self.batches[number]
        self.optimizer.zero_grad()
        self.loss(*self.model(pairs.users, pairs.items), pairs).backward()
        for table in self.replicated:
            table.average_over_processes()
        self.optimizer.step()
        dist.barrier()


class TorchRecTowers(nn.Module):
    """The same towers over one collection of TorchRec's, which looks both tables up at once."""

    def __init__(self, sizes: dict[str, int]) -> None:
        import torchrec

        super().__init__()
        tables = [torchrec.EmbeddingBagConfig(size, _WIDTH, name, feature_names=[name]) for name, size in sizes.items()]
        self.tables = torchrec.EmbeddingBagCollection(tables, device=torch.device("meta"))
        self.towers = TwoTowers({}, _WIDTH, None)

    def forward(self, users: dict[str, Bags], items: dict[str, Bags]) -> tuple[Tensor, Tensor]:
        import torchrec

        bags = users | items
        ids, lengths = zip(*((bag.ids, bag.offsets.diff()) for bag in bags.values()), strict=True)
        sums = self.tables(torchrec.KeyedJaggedTensor(list(bags), torch.cat(ids), lengths=torch.cat(lengths)))
        # The weights of a bag are all equal here, which spares TorchRec its slower, weighted path.
        user, item = (sums[name] * bag.weights[0] for name, bag in bags.items())
        return self.towers.user_tower(user), self.towers.item_tower(item)


class TorchRecStep:
    """Row-wise sharding by a plan made by hand, since TorchRec's planner offers none on the CPU."""

    def __init__(self, sizes: dict[str, int], batches: list[Pairs]) -> None:
        from torchrec.distributed import DistributedModelParallel, sharding_plan
        from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
        from torchrec.distributed.types import ShardingPlan
        from torchrec.optim import RowWiseAdagrad
        from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

        model: Any = TorchRecTowers(sizes)
        apply_optimizer_in_backward(RowWiseAdagrad, model.tables.parameters(), {"lr": _RATE})
        sharder, by_rows = EmbeddingBagCollectionSharder(), {name: sharding_plan.row_wise() for name in sizes}
        plan = sharding_plan.construct_module_sharding_plan(model.tables, by_rows, sharder, 2, 2, "cpu")
        self.model = DistributedModelParallel(
            model, device=torch.device("cpu"), plan=ShardingPlan({"tables": plan}), sharders=[sharder]
        )
        self.batches, self.loss = batches, InBatchSoftmaxLoss()
        self.optimizer = Adam(model.towers.parameters(), foreach=False)

    def __call__(self, number: int) -> None:
        pairs = self.batches[number]
        self.optimizer.zero_grad()
        self.loss(*self.model(pairs.users, pairs.items), pairs).backward()
        self.optimizer.step()
        dist.barrier()


@contextmanager
def _contest(rank: int, meeting: str, small: bool, with_peer: bool) -> Iterator[Contest]:
    threads = torch.get_num_threads()
    torch.set_num_threads(max(threads // 2, 1))
    dist.init_process_group("gloo", f"file://{meeting}/store", rank=rank, world_size=2)
    try:
        torch.manual_seed(rank)
        sizes, batch = ({"item": 1000, "user": 2000}, 64) if small else ({"item": 127_000, "user": 1_300_000}, 512)
        batches = [random_pairs(sizes, batch) for _ in range(_WARM_UP + _ROUNDS)]
        entries: dict[str, Any] = {"ours": Step(sizes, batches, True), "replicated": Step(sizes, batches, False)}
        entries |= {"torchrec": TorchRecStep(sizes, batches)} if with_peer else {}
        shape = f"tables of {sizes['item']:,} and {sizes['user']:,} by {_WIDTH}, batch {batch} each"
        yield Contest(f"A sharded step in two processes: {shape}", entries, _ROUNDS, _WARM_UP)
    finally:
        dist.destroy_process_group()
        torch.set_num_threads(threads)


def _second_process(*arguments: Any) -> None:
    with _contest(1, *arguments) as contest:
        measure(contest)


def contests(small: bool) -> Iterator[Contest]:
    with TemporaryDirectory() as meeting:
        arguments = meeting, small, has_peer("torchrec", "pip install --no-deps, as CONTRIBUTING.md shows")
        second = multiprocessing.get_context("spawn").Process(target=_second_process, args=arguments, daemon=True)
        second.start()
        with _contest(0, *arguments) as contest:
            yield contest
        second.join()
