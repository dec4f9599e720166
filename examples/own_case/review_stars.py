"""A whole case outside the package: a model, its data and its task. case/review_stars.yaml registers it."""

import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from oomkit.data import DataModule, Parts, Role, Samples, digests, read_table
from oomkit.training import Schedule, Task

TEXT, STARS = Role("text", "review comment"), Role("stars", "rating score")


class WordScores(nn.Module):
    def __init__(self, buckets: int) -> None:
        super().__init__()
        self.scores = nn.EmbeddingBag.from_pretrained(torch.zeros(buckets, 1), freeze=False)

    def forward(self, texts: list[str]) -> Tensor:
        words = [[zlib.crc32(word.encode()) % self.scores.num_embeddings for word in text.split()] for text in texts]
        ids = torch.tensor([word for text in words for word in text], dtype=torch.int64)
        offsets = torch.tensor([0, *map(len, words[:-1])]).cumsum(dim=0)
        return self.scores(ids.to(self.scores.weight.device), offsets.to(self.scores.weight.device))[:, 0]


@dataclass
class Rated(Samples):
    texts: pa.Array
    stars: np.ndarray

    def __len__(self) -> int:
        return len(self.stars)

    def collate(self, indices: np.ndarray, rng: np.random.Generator) -> tuple[list[str], Tensor]:
        return self.texts.take(indices).to_pylist(), torch.from_numpy(self.stars[indices]).float()


class Reviews(DataModule[pa.Table]):
    def load_rows(self, path: Path, split: str) -> pa.Table:
        table = self.table(path, [TEXT, STARS])
        return pa.table({"text": table.ids("text"), "stars": table.numbers("stars", "Give 1 to 5.")})

    def row_keys(self, rows: pa.Table) -> np.ndarray:
        return digests(rows["text"].to_pylist())[:, None]

    def make_assets(self, parts: Parts[pa.Table]) -> dict[str, float]:
        # Inherited weights expect the mean that they were trained with.
        return self.earlier or {"mean": float(parts.train["stars"].to_numpy().mean())}

    def make_samples(self, rows: pa.Table, split: str) -> Rated:
        return Rated(rows["text"].combine_chunks(), rows["stars"].to_numpy())

    def fingerprinted(self, parts: Parts[pa.Table]) -> Iterator[Any]:
        for rows in filter(None, [parts.given_train, parts.given_val]):
            yield from (rows["text"].combine_chunks(), rows["stars"].to_numpy())


class Stars(Task):
    monitor, higher_is_better = "error", False

    def __init__(
        self, assets: dict[str, Any], model: Callable[[], nn.Module], optimizer: Any, schedule: Schedule
    ) -> None:
        super().__init__(optimizer, schedule)
        self.model, self.mean = model(), assets["mean"]

    def evaluate(self, batch: tuple[list[str], Tensor]) -> dict[str, Tensor]:
        return {"error": (self.mean + self.model(batch[0]) - batch[1]).abs()}

    def training_step(self, batch: tuple[list[str], Tensor], batch_idx: int) -> Tensor:
        return self.evaluate(batch)["error"].square().mean()

    def score(self, records: dict[str, np.ndarray]) -> dict[str, float]:
        return {"error": records["error"].mean()}

    def predictions(self, input: Any) -> Iterator[pa.Table]:
        texts = read_table(input, [TEXT]).ids("text")
        yield pa.table({"text": texts, "stars": (self.mean + self.model(texts.to_pylist())).cpu().numpy()})
