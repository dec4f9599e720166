"""Pairs and triplets as batches: whole, or in parts that are encoded one at a time."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from oomkit.data import Samples
from oomkit.data.batching import within_budget
from siamese_lstm.corpus import Corpus
from siamese_lstm.io.files import Ranked
from siamese_lstm.pretrained import Tokenised


class MicroBatches(NamedTuple):
    """A training batch in parts, each with some of its rows: their first texts, then their second, then any third."""

    parts: list[Any]
    rows: list[int]  # of each part
    target: Tensor  # of the whole batch


class _Rows(Samples):
    """The corpus holds all first texts, then all second ones, then any third."""

    micro_batch_size: int | None = None

    def __init__(self, corpus: Corpus | Tokenised, sides: int) -> None:
        self.corpus, self.numbers = corpus, np.arange(len(corpus)).reshape(sides, -1)
        self.lengths: np.ndarray = corpus.lengths[self.numbers].max(axis=0)

    def __len__(self) -> int:
        return self.numbers.shape[1]

    def target(self, indices: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def collate(self, indices: np.ndarray, rng: np.random.Generator) -> tuple[Any, Tensor] | MicroBatches:
        size = self.micro_batch_size
        if not size or len(indices) <= size:
            return self.corpus.batch(self.numbers[:, indices].ravel()), torch.from_numpy(self.target(indices))
        indices = indices[np.argsort(self.lengths[indices], kind="stable")]  # so that a part has little padding
        lengths = self.lengths[indices]  # a part of long texts has fewer of them, so that all cost about the same
        rows = [indices[part] for part in within_budget(lengths, size, int(size * lengths.mean()))]
        parts = [self.corpus.batch(self.numbers[:, own].ravel()) for own in rows]
        return MicroBatches(parts, list(map(len, rows)), torch.from_numpy(self.target(indices)))


class PairSamples(_Rows):
    """Pairs, with how alike each is from 0 to 1."""

    fewest = 1
    word_overlap = np.zeros(0)  # the baseline's score, for the first pairs of a held-out set

    def __init__(self, corpus: Corpus | Tokenised, alike: np.ndarray) -> None:
        super().__init__(corpus, 2)
        self.alike = alike.astype(np.float32)

    def target(self, indices: np.ndarray) -> np.ndarray:
        return self.alike[indices]


class RankedSamples(_Rows):
    """Anchors with their positives, and any negatives."""

    def __init__(self, corpus: Corpus | Tokenised, rows: Ranked) -> None:
        super().__init__(corpus, len(rows.sides))
        self.same = pa.concat_arrays(rows.sides).dictionary_encode().indices.to_numpy()[self.numbers]

    def target(self, indices: np.ndarray) -> np.ndarray:
        """Return [anchors, candidates]: the other rows' texts that are an anchor's own, and so no negatives."""
        anchors, positives, *_ = same = self.same[:, indices]
        candidates = same[1:].ravel()
        shares_anchor = np.zeros((len(indices), len(candidates)), dtype=bool)
        shares_anchor[:, : len(indices)] = anchors[:, None] == anchors
        own = shares_anchor | (candidates == anchors[:, None]) | (candidates == positives[:, None])
        np.fill_diagonal(own, False)
        return own
