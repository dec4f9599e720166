"""Each text's nearest texts in a corpus, which is encoded a block at a time."""

from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import torch

from oomkit.support.console import track
from oomkit.support.messages import log
from oomkit.support.nearest import top_k
from siamese_lstm.model import Texts

_TEXTS_PER_BLOCK = 10_000
# For a model that must see both texts to score them: the pairs that it gets in all, and the fewest for a text.
_PAIRS_JUDGED, _MIN_JUDGED = 50_000, 40


class Comparer(Protocol):
    """What a search needs of a trained model."""

    model: Any

    @property
    def scorer(self) -> Any: ...
    def apply_to(self, sides: list[pa.Array], function: Callable[[Texts], torch.Tensor]) -> np.ndarray: ...
    def to_predictions(self, opinions: np.ndarray) -> dict[str, np.ndarray]: ...


def nearest_texts(task: Comparer, queries: pa.Array, corpus: pa.Array, k: int) -> Iterator[pa.Table]:
    by_distance, k = hasattr(task.model, "from_distance"), min(k, len(corpus))
    wanted = k if by_distance else min(max(2 * k, _MIN_JUDGED, _PAIRS_JUDGED // len(queries)), len(corpus))
    if k < wanted < len(corpus):
        log.info("The model scores each text's %d nearest by their vectors, and not all %d.", wanted, len(corpus))
    distances, matches = _nearest_vectors(task, queries, corpus, wanted)
    step = max(_TEXTS_PER_BLOCK // wanted, 1)
    for start in track(range(0, len(queries), step), "scoring"):
        rows = slice(start, start + step)
        texts, found = queries[rows], matches[rows]  # [texts], [texts, wanted]
        if by_distance:
            opinions = task.model.from_distance(distances[rows].reshape(-1, 1))
        else:
            pairs = [texts.take(np.arange(len(texts)).repeat(wanted)), corpus.take(found.ravel())]
            opinions = task.apply_to(pairs, task.scorer)
        scores = task.to_predictions(opinions)["score"].reshape(found.shape)
        order = np.argsort(-scores, kind="stable")[:, :k]  # [texts, k]
        yield pa.table(
            {
                "text": texts.take(np.arange(len(texts)).repeat(k)),
                "rank": np.tile(np.arange(1, k + 1), len(texts)),
                "match": corpus.take(np.take_along_axis(found, order, axis=1).ravel()),
                "score": np.take_along_axis(scores, order, axis=1).ravel(),
            }
        )


def _nearest_vectors(task: Comparer, queries: pa.Array, corpus: pa.Array, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Distances and positions in the corpus, each [queries, k]. Between unit vectors this is the cosine's order."""

    def encoded(texts: pa.Array) -> Iterator[torch.Tensor]:
        for start in track(range(0, len(texts), _TEXTS_PER_BLOCK), "encoding"):
            # In float64, since a small distance is the difference of two large products.
            yield torch.from_numpy(task.apply_to([texts[start : start + _TEXTS_PER_BLOCK]], task.model.encode)).double()

    own = torch.cat(list(encoded(queries)))  # [queries, dim]
    # -|q - c|² / 2 = q·c - |c|² / 2 - |q|² / 2, so one more column makes a product of it.
    extended = torch.cat([own, own.new_ones(len(own), 1)], dim=1)
    best, matches = np.empty((len(own), 0)), np.empty((len(own), 0), dtype=np.int64)
    for number, vectors in enumerate(encoded(corpus)):
        keys = torch.cat([vectors, -vectors.square().sum(dim=1, keepdim=True) / 2], dim=1)
        products, positions = top_k(extended, keys, min(k, len(keys)))
        best, matches = np.hstack([best, products]), np.hstack([matches, positions + number * _TEXTS_PER_BLOCK])
        order = np.argsort(-best, kind="stable")[:, :k]
        best, matches = np.take_along_axis(best, order, axis=1), np.take_along_axis(matches, order, axis=1)
    squares = own.square().sum(dim=1, keepdim=True).numpy() - 2 * best
    return np.sqrt(squares.clip(min=0)).astype(np.float32), matches
