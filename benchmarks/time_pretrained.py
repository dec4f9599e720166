"""One epoch of fine-tuning beside sentence-transformers' own Trainer: the same encoder, pairs, loss and batch size.

Each side has a process of its own, so that its RSS is its own. The pairs are SICK's where the real data is present.
"""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from pytorch_lightning import Trainer

from benchmarks.contest import Contest, has_peer
from oomkit.config.build import build_data, build_task
from oomkit.config.compose import train_config
from oomkit.data import read_table
from oomkit.memory import trace
from oomkit.support.system import peak_rss
from oomkit.support.units import format_bytes
from siamese_lstm.io.encoders import fetch_encoder, open_encoder
from siamese_lstm.io.files import LABEL, TEXTS
from siamese_lstm.io.generate import generate_pairs

_SICK = Path(os.environ.get("OOMKIT_TEST_DATA", Path(__file__).parents[2] / "shared/data"), "pairs/sick")
_SETTINGS = "case=siamese_lstm", "recipe=pretrained"
_TRACED_STEPS = 5
_STATE: dict[str, Any] = {}  # of a side's process


def pairs_of(name: str, count: int | None) -> pa.Table:
    if not _SICK.exists():
        first, second, labels = generate_pairs(count or 4500, 2000, 30, seed=len(name))
    else:
        table = read_table(_SICK / name, [*TEXTS, LABEL])
        (first, second, _), labels = table.columns.values(), (table.numbers("label", "") - 1) / 4
    return pa.table({"text_a": first, "text_b": second, "score": labels.astype(np.float32)})[:count]


def ours(pairs: pa.Table, steps: int) -> tuple[Callable[[], object], Callable[[list[str]], Any]]:
    """Return the function that trains, and the one that encodes."""
    config = train_config(_SETTINGS)
    data = build_data(config | {"data": config["data"] | {"val_fraction": 1e-6}})
    data.train = data.path_of(pairs)
    data.setup()
    task = build_task(config, data.assets)
    quiet: dict[str, Any] = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = Trainer(
        accelerator="cpu", max_epochs=1, max_steps=steps, limit_val_batches=0, gradient_clip_val=1, **quiet
    )
    model: Any = task.model
    return partial(trainer.fit, task, data), lambda texts: model.eval().encode(texts)


def theirs(pairs: pa.Table, steps: int) -> tuple[Callable[[], object], Callable[[list[str]], Any]]:
    import datasets
    import sentence_transformers as library
    from sentence_transformers.sentence_transformer.losses import CosineSimilarityLoss

    config, _STATE["scratch"] = train_config(_SETTINGS), TemporaryDirectory()
    model = open_encoder(fetch_encoder(config["model"]["encoder"]))
    arguments = library.SentenceTransformerTrainingArguments(
        _STATE["scratch"].name,
        per_device_train_batch_size=config["data"]["batch_size"],
        learning_rate=config["optimizer"]["dense"]["lr"],
        warmup_steps=config["schedule"]["warmup"],
        num_train_epochs=1,
        max_steps=steps,
        use_cpu=True,
        save_strategy="no",
        disable_tqdm=True,
    )
    dataset = datasets.Dataset.from_dict(pairs.to_pydict())
    trainer = library.SentenceTransformerTrainer(model, arguments, dataset, loss=CosineSimilarityLoss(model))
    return trainer.train, partial(model.encode, convert_to_tensor=True)


def _prepare(side: Any, count: int | None) -> None:
    _STATE["train"], _STATE["encode"] = side(pairs_of("SICK_train.txt", count), -1)


def _train() -> None:
    _STATE["train"]()


def _figures(side: Any, count: int | None) -> dict[str, float]:
    """Return the peak RSS of training and the test's Pearson. Then trace a few steps anew, since tracing takes time."""
    rss, test, cosines = peak_rss(), pairs_of("SICK_test_annotated.txt", count), []
    with torch.no_grad():
        for block in test.to_batches(64):
            cosines += torch.cosine_similarity(*(_STATE["encode"](block[n].to_pylist()) for n in (0, 1))).tolist()
    _STATE.clear()
    with trace() as memory:
        side(pairs_of("SICK_train.txt", count), _TRACED_STEPS)[0]()
    return {"rss": rss, "pearson": np.corrcoef(cosines, test["score"])[0, 1], "tensor": memory.report.peak_tensor_bytes}


def contests(small: bool) -> Iterator[Contest]:
    count, sides = (
        96 if small else None,
        {"ours": ours} | ({"sentence_transformers": theirs} if has_peer("datasets") else {}),
    )
    pools = {name: ProcessPoolExecutor(1, get_context("spawn")) for name in sides}
    for name, pool in pools.items():
        pool.submit(_prepare, sides[name], count).result()
    entries = {name: partial(lambda pool, _: pool.submit(_train).result(), pool) for name, pool in pools.items()}
    contest = Contest(f"An epoch of {'SICK' if _SICK.exists() else 'generated pairs'}", entries, rounds=1, warm_up=0)
    yield contest
    for name, pool in pools.items():
        with pool:
            contest.figures[name] = figures = pool.submit(_figures, sides[name], count).result()
        tensors, rss = (format_bytes(int(figures[key])) for key in ("tensor", "rss"))
        print(f"  {name:22} {tensors} of tensors, {rss} of RSS, and a test Pearson of {figures['pearson']:.3f}")
