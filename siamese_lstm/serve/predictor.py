"""What a trained model of pairs answers: how alike two texts are, a text's vector, and its nearest in a corpus."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from oomkit import serving
from oomkit.data.batching import in_order
from oomkit.data.columns import Columns
from oomkit.data.ids import unguarded
from oomkit.data.reader import ReadOptions, Source
from oomkit.data.writer import vector_column, written_columns
from oomkit.support.devices import to_device
from oomkit.support.messages import InputError
from siamese_lstm.io.assets import Assets
from siamese_lstm.io.corpus import Corpus, TextSource
from siamese_lstm.io.files import read_sides, read_texts
from siamese_lstm.model import PairModel
from siamese_lstm.scoring.decision import Decision
from siamese_lstm.serve.search import nearest_texts
from siamese_lstm.tuned.pretrained import PretrainedEncoder, Tokenised

if TYPE_CHECKING:
    from oomkit.export import Portable

_ROWS_PER_BLOCK = 50_000
_BATCH_SIZE = 32
_OUTPUT_HEADERS = "text_a,text_b,score", "text,rank,match", "text,x0"


class Predictor(serving.Predictor):
    """Serves a model of pairs.

    Args:
        model: the trained network.
        assets: its word vectors, and the scale of its labels.
        decision: turns the network's opinions into a score.
    """

    assets_type = Assets
    model: PairModel
    assets: Assets

    def __init__(self, model: PairModel, assets: Assets, decision: Decision) -> None:
        super().__init__(model, assets)
        self.decision = decision
        self.word_vectors = assets.word_vectors()

    @classmethod
    def of(cls, task: Any) -> Self:
        return cls(task.model, task.assets, task.decision)

    @classmethod
    def untrained(cls, assets: Assets, model: Callable[..., Any], settings: Mapping[str, Any]) -> Self:
        network = assets.make_model(model, settings.get("subword_buckets", 65_536), settings.get("subword_dim", 128))
        return cls(
            network, assets, Decision(assets.labels["binary"], network.opinions, settings.get("calibrate", False))
        )

    # The questions.

    def score_pairs(self, first: pa.Array, second: pa.Array) -> Iterator[pa.Table]:
        """Yield each pair's score, and after binary training its label."""
        for start in range(0, len(first), _ROWS_PER_BLOCK):
            sides = [side[start : start + _ROWS_PER_BLOCK] for side in (first, second)]
            answers = self.answers(self.in_batches(self.model, sides, "input"))
            yield pa.table({"text_a": sides[0], "text_b": sides[1]} | answers)

    def vectors(self, texts: pa.Array) -> Iterator[pa.Table]:
        for start in range(0, len(texts), _ROWS_PER_BLOCK):
            block = texts[start : start + _ROWS_PER_BLOCK]
            yield pa.table(
                {"text": block, "vector": vector_column(self.in_batches(self.model.encode, [block], "input"))}
            )

    def nearest(self, queries: pa.Array, corpus: pa.Array, k: int) -> Iterator[pa.Table]:
        """Yield each query's k nearest texts of the corpus."""
        return nearest_texts(self, queries, corpus, k)

    # From a request to its question.

    def predictions(
        self,
        input: Source | None,
        reading: ReadOptions,
        export: str | None = None,
        corpus: Source | None = None,
        corpus_columns: Columns | None = None,
        k: int = 20,
    ) -> Iterator[pa.Table]:
        """Score the input's pairs. With `export` or `corpus`, the input is single texts."""
        if input is None:
            raise InputError("predict needs input=, a table of pairs of texts, or with corpus= a list of texts.")
        if export and corpus is not None:
            raise InputError("corpus= does not go with export=.")
        single = reading._replace(trained_columns=None)
        if corpus is not None:
            queries = _as_typed(read_texts(input, single, "columns"), input)
            texts = _as_typed(read_texts(corpus, single._replace(columns=corpus_columns), "corpus_columns"), corpus)
            yield from self.nearest(queries, texts, k)
        elif export:
            yield from self.vectors(_as_typed(read_texts(input, single), input))
        else:
            yield from self.score_pairs(*(_as_typed(side, input) for side in read_sides(input, reading)))

    # Running the model.

    def in_batches(
        self, function: Callable[[Any], Tensor], sides: list[pa.Array], source: str | None = None
    ) -> np.ndarray:
        """Apply a function to batches of rows of similar length, and return its results in the order of the rows.

        Given the name of their `source`, the user is told of unknown words and of texts that are cut.
        """
        corpus = self._tokenised(pa.concat_arrays(sides))
        if source:
            corpus.report(source)
        numbers = np.arange(len(corpus)).reshape(len(sides), -1)  # [sides, rows]
        batches = in_order(numbers.shape[1], _BATCH_SIZE, corpus.lengths[numbers].max(axis=0))
        results = [function(to_device(corpus.batch(numbers[:, rows].ravel()), self.device)) for rows in batches]
        return torch.cat(results).cpu().numpy()[np.argsort(batches.order)]

    def _tokenised(self, texts: pa.Array) -> TextSource:
        if isinstance(self.model, PretrainedEncoder):
            return Tokenised(texts, self.model.encoder, self.assets.max_tokens)
        return Corpus(texts, self.assets.max_tokens, self.word_vectors, self.assets.subwords)

    def answers(self, opinions: np.ndarray) -> dict[str, np.ndarray]:
        """Return the columns for [pairs, opinions]: a score on the labels' scale, or a score and a binary label."""
        scores, is_alike = self.decision(opinions)
        labels = self.assets.labels
        ends = np.array([labels["unlike"], labels["alike"]])
        if not labels["binary"]:
            return {"score": ends.min() + scores * np.ptp(ends)}
        if (ends % 1 == 0).all():
            ends = ends.astype(np.int64)
        return {"score": scores, "label": ends[is_alike.astype(int)]}  # in the user's own convention

    def portable(self) -> Portable:
        from siamese_lstm.serve.export import portable

        return portable(self.model, self.assets)


def _as_typed(texts: pa.Array, source: Source) -> pa.Array:
    """Undo the guard against formulas, in a CSV file that `predict` wrote. Elsewhere an apostrophe is the user's."""
    if not isinstance(source, str | PathLike) or Path(source).suffix.lower() != ".csv":
        return texts
    is_ours = ",".join(written_columns(Path(source))).startswith(_OUTPUT_HEADERS)
    return unguarded(texts) if is_ours else texts
