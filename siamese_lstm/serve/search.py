"""Each text's nearest texts in a corpus, which is encoded a block at a time."""

from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from oomkit.data.writer import ranked_table
from oomkit.support.console import track
from oomkit.support.messages import log
from oomkit.support.nearest import top_k

_TEXTS_PER_BLOCK = 10_000
# For a model that must see both texts to score them: the pairs that it gets in all, and the fewest for a text.
_PAIRS_JUDGED, _MIN_JUDGED = 50_000, 40


class Comparer(Protocol):
    """What a search needs of a predictor."""

    model: Any

    def in_batches(self, function: Callable[[Any], Tensor], sides: list[pa.Array]) -> np.ndarray: ...
    def answers(self, opinions: np.ndarray) -> dict[str, np.ndarray]: ...


def nearest_texts(predictor: Comparer, queries: pa.Array, corpus: pa.Array, k: int) -> Iterator[pa.Table]:
    """Find candidates by their vectors, and rank them by the score that each pair would get."""
    model = predictor.model
    by_distance = hasattr(model, "from_distance")
    wanted = k = min(k, len(corpus))
    if not by_distance:
        wanted = min(max(2 * k, _MIN_JUDGED, _PAIRS_JUDGED // len(queries)), len(corpus))
    if k < wanted < len(corpus):
        log.info("The model scores each text's %d nearest by their vectors, and not all %d.", wanted, len(corpus))
    distances, matches = _nearest_vectors(predictor, queries, corpus, wanted)

    step = max(_TEXTS_PER_BLOCK // wanted, 1)
    for start in track(range(0, len(queries), step), "scoring"):
        rows = slice(start, start + step)
        texts = queries[rows]
        found = matches[rows]  # [texts, wanted]
        if by_distance:
            opinions = model.from_distance(distances[rows].reshape(-1, 1))
        else:
            pairs = [texts.take(np.arange(len(texts)).repeat(wanted)), corpus.take(found.ravel())]
            opinions = predictor.in_batches(model, pairs)
        scores = predictor.answers(opinions)["score"].reshape(found.shape)
        yield ranked_table(texts, *_best(scores, found, k), corpus, ["text", "rank", "match", "score"])


def _nearest_vectors(predictor: Comparer, queries: pa.Array, corpus: pa.Array, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Return distances and positions in the corpus, each [queries, k]. For unit vectors this is the cosine's order."""

    def encoded(texts: pa.Array) -> Iterator[Tensor]:
        for start in track(range(0, len(texts), _TEXTS_PER_BLOCK), "encoding"):
            vectors = predictor.in_batches(predictor.model.encode, [texts[start : start + _TEXTS_PER_BLOCK]])
            yield torch.from_numpy(vectors).double()  # since a small distance is the difference of two large products

    own = torch.cat(list(encoded(queries)))  # [queries, dim]
    # -|q - c|² / 2 = q·c - |c|² / 2 - |q|² / 2, so one more column makes a product of it.
    extended = torch.cat([own, own.new_ones(len(own), 1)], dim=1)
    best = np.empty((len(own), 0))
    matches = np.empty((len(own), 0), dtype=np.int64)
    for number, vectors in enumerate(encoded(corpus)):
        keys = torch.cat([vectors, -vectors.square().sum(dim=1, keepdim=True) / 2], dim=1)
        products, positions = top_k(extended, keys, min(k, len(keys)))
        positions += number * _TEXTS_PER_BLOCK
        best, matches = _best(np.hstack([best, products]), np.hstack([matches, positions]), k)
    squares = own.square().sum(dim=1, keepdim=True).numpy() - 2 * best
    return np.sqrt(squares.clip(min=0)).astype(np.float32), matches


def _best(scores: np.ndarray, found: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    order = np.argsort(-scores, kind="stable")[:, :k]
    return np.take_along_axis(scores, order, axis=1), np.take_along_axis(found, order, axis=1)
