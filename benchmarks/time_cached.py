"""A contrastive batch of 2,048 pairs with `recipe=tuned`: whole, and by gradient caching over 64 pairs at a time."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from benchmarks.contest import Contest
from oomkit.config.build import build_data, build_task
from oomkit.config.compose import train_config
from oomkit.memory import trace
from oomkit.support.units import format_bytes
from oomkit.training.optim import make_optimizer
from siamese_lstm.io.generate import generate_pairs


def step_of(pairs: int, micro_batch_size: int | None) -> Callable[..., None]:
    """Return a whole training step, with a model and an optimizer of its own."""
    config = train_config(["case=siamese_lstm", "recipe=tuned"])
    config["data"] |= {"batch_size": pairs, "micro_batch_size": micro_batch_size}
    data = build_data(config)
    first, second, _ = generate_pairs(2 * pairs, words=5000, longest=30, seed=0)
    data.train = data.path_of(pa.table({"anchor": first, "positive": second}))
    data.setup()
    task: Any = build_task(config, data.assets)
    optimizer = make_optimizer(task.optimizer_factory, task)

    def step(*_: int) -> None:
        task.training_step(data.splits["train"].collate(np.arange(pairs), np.random.default_rng(0)), 0).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def contests(small: bool) -> Iterator[Contest]:
    pairs = 128 if small else 2048
    sizes = {"ours": pairs // 32, "whole_batch": None}
    entries = {name: step_of(pairs, size) for name, size in sizes.items()}
    yield (contest := Contest(f"A contrastive step of {pairs:,} generated pairs", entries, rounds=2, warm_up=0))
    for name, size in sizes.items():
        with trace(plan=size is None) as memory:  # the whole batch's peak is planned, which saves a minute
            step = step_of(pairs, size)
            step(), step()
        contest.figures[name] = {"tensor": memory.report.peak_tensor_bytes}
        print(f"  {name:22} {format_bytes(memory.report.peak_tensor_bytes)} of tensors")
