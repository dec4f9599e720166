"""Generated pairs and vectors. Words come in families of synonyms, whose vectors lie close together."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from oomkit.data.ids import numbered
from siamese_lstm.io.formats import Block, Layout
from siamese_lstm.io.vectors import WordVectors

_SYNONYMS = 4
_TOPICS = 8
_BLOCK_WORDS = 8192


def generate_vectors(words: int, dim: int) -> WordVectors:
    """Return vectors for `w0`, `w1` and so on, each the sum of its topic's, its family's and some noise."""

    def blocks(layout: Layout) -> Iterator[Block]:
        layout.rows = words
        rng = np.random.default_rng(0)
        topics = rng.standard_normal((_TOPICS, dim), dtype=np.float32)
        for start in range(0, words, _BLOCK_WORDS):
            numbers = np.arange(start, min(start + _BLOCK_WORDS, words))
            families = rng.standard_normal((_BLOCK_WORDS // _SYNONYMS, dim), dtype=np.float32)
            noise = rng.random((len(numbers), dim), dtype=np.float32) - 0.5
            of_topic = topics[numbers // _SYNONYMS % _TOPICS]
            of_family = families[(numbers - start) // _SYNONYMS]
            yield [f"w{number}" for number in numbers], 0.2 * (of_topic + of_family + noise)

    return WordVectors.cached(f"{words:,} generated vectors of {dim} values", 1, blocks)


def generate_pairs(pairs: int, words: int, longest: int, seed: int) -> tuple[pa.Array, pa.Array, np.ndarray]:
    """Generate pairs whose second text retells a share of the first in synonyms, and the rest on another topic.

    That share is the label.
    """
    rng = np.random.default_rng(seed)
    names = numbered("w", words)
    lengths = np.clip(rng.lognormal(np.log(10), 0.6, pairs).astype(np.int32), 3, longest)
    lengths[:: max(pairs // 20, 1)] = longest
    offsets = np.cumsum([0, *lengths], dtype=np.int32)

    def draw_families(topics: np.ndarray) -> np.ndarray:
        families_per_topic = words // _SYNONYMS // _TOPICS
        ranks = (rng.random(len(topics)) ** 3 * families_per_topic).astype(np.int64)  # low numbers are frequent
        return ranks * _TOPICS + topics

    def spell(families: np.ndarray) -> pa.Array:
        tokens = names.take(families * _SYNONYMS + rng.integers(_SYNONYMS, size=len(families)))
        texts = pa.ListArray.from_arrays(offsets, tokens.cast(pa.string()))
        return pc.binary_join(texts, " ").cast(pa.large_string())

    topic = np.repeat(rng.integers(_TOPICS, size=pairs), lengths)  # [tokens]
    first = draw_families(topic)
    is_retold = rng.random(len(first)) < np.repeat(rng.random(pairs), lengths)
    other_topic = (topic + np.repeat(rng.integers(1, _TOPICS, size=pairs), lengths)) % _TOPICS
    second = np.where(is_retold, first, draw_families(other_topic))
    labels = np.add.reduceat(is_retold.astype(int), offsets[:-1]) / lengths
    return spell(first), spell(second), labels
