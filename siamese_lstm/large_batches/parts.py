"""`data.micro_batch_size`: a batch in parts, which gradient_cache.py encodes one at a time."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from oomkit.data.batching import within_budget
from siamese_lstm.large_batches.gradient_cache import cached
from siamese_lstm.model import PairModel, Subwords


class MicroBatches(NamedTuple):
    """A training batch in parts, each with some of its rows: their first texts, then their second, then any third."""

    parts: list[Any]
    rows: list[int]  # of each part
    target: Tensor  # of the whole batch


def split_by_length(indices: np.ndarray, lengths: np.ndarray, size: int) -> list[np.ndarray]:
    """Return a batch's rows in parts of similar length. A part of long texts has fewer, so that all cost alike."""
    indices = indices[np.argsort(lengths[indices], kind="stable")]
    own = lengths[indices]
    return [indices[part] for part in within_budget(own, size, int(size * own.mean()))]


def loss_in_parts(model: PairModel, batch: MicroBatches, is_ranked: bool) -> Tensor:
    """Return the whole batch's loss, while holding the activations of one part."""
    for module in model.modules():
        if isinstance(module, Subwords):
            module.in_parts = True
    return _ranking_loss(model, batch) if is_ranked else _pair_loss(model, batch)


def _pair_loss(model: PairModel, batch: MicroBatches) -> Tensor:
    """Each pair has a loss of its own, so a part's sum is all that is kept of it."""

    def summed_loss(part: tuple[Any, Tensor]) -> Tensor:
        texts, alike = part
        return model.loss(texts, alike)[None] * len(alike)

    labelled = zip(batch.parts, batch.target.split(batch.rows), strict=True)
    return cached(summed_loss, labelled, batch.target.device).sum() / sum(batch.rows)


def _ranking_loss(model: PairModel, batch: MicroBatches) -> Tensor:
    """Every text meets every other, so all vectors are kept, and put back into the order of a whole batch."""
    vectors = cached(model.embed, batch.parts, batch.target.device)
    sides = len(vectors) // sum(batch.rows)
    parts = vectors.split([sides * rows for rows in batch.rows])
    by_side = torch.cat([part.unflatten(0, (sides, -1)) for part in parts], dim=1)  # [sides, rows, features]
    return model.ranking_loss(by_side.flatten(0, 1), batch.target)
