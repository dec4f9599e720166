"""What a trained model answers, and the picture of its results for the report."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import torch
from pytorch_lightning.utilities import move_data_to_device
from torch import Tensor

from oomkit.data.batching import in_order
from oomkit.data.columns import Columns
from oomkit.data.reader import Source
from oomkit.data.writer import vector_column
from oomkit.export import Portable
from oomkit.support.messages import InputError
from oomkit.training import Task
from siamese_lstm.calibration import Decision
from siamese_lstm.data import Assets, Labels, SentencePairs, corpus_of
from siamese_lstm.io.files import read_sides, read_texts
from siamese_lstm.pretrained import PretrainedEncoder
from siamese_lstm.ranking import ByVectors, Model
from siamese_lstm.serve import pretrained_script
from siamese_lstm.serve.export import portable
from siamese_lstm.serve.search import nearest_texts

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_ROWS_PER_BLOCK, _PREDICT_BATCH = 50_000, 32
_SIDES = "text_a", "text_b"


class Comparing(Task):
    """The half of `Similarity` that scores pairs, encodes texts and finds the nearest ones."""

    model: Model
    assets: Assets
    labels: Labels
    threshold: Tensor
    blend: Tensor
    curves: Tensor | None
    _by_vectors: ByVectors | None

    @property
    def scorer(self) -> Model | ByVectors:
        """Return the module that has the loss and scores a pair, with one column for each of its heads."""
        return self._by_vectors or self.model

    @property
    def decision(self) -> Decision:
        curves = None if self.curves is None else self.curves.cpu().numpy()
        return Decision(self.labels["binary"], float(self.blend), curves, float(self.threshold))

    def predictions(
        self,
        input: Source | None,
        export: str | None = None,
        columns: Columns | None = None,
        encoding: str | None = None,
        header: bool | None = None,
        skip_bad: bool = False,
        corpus: Source | None = None,
        corpus_columns: Columns | None = None,
        k: int = 20,
    ) -> Iterator[pa.Table]:
        """Yield a score for each pair.

        With `export`, a vector for each distinct text; with `corpus`, its k nearest there.
        """
        if input is None:
            raise InputError("predict needs input=, a table of pairs of texts, or with corpus= a list of texts.")
        reading = self.reading(columns, encoding, header, skip_bad)
        if export or corpus is not None:  # the input is single texts
            reading = reading._replace(trained_columns=None)
        if corpus is not None:
            if export or k < 1:
                raise InputError("corpus= needs a k of at least 1, and does not go with export=.")
            texts = (
                read_texts(input, reading, "columns"),
                read_texts(corpus, reading._replace(columns=corpus_columns), "corpus_columns"),
            )
            yield from nearest_texts(self, *texts, k)
            return
        sides = [read_texts(input, reading)] if export else read_sides(input, reading)
        for start in range(0, len(sides[0]), _ROWS_PER_BLOCK):
            block = [side[start : start + _ROWS_PER_BLOCK] for side in sides]
            results = self.apply_to(block, self.model.encode if export else self.scorer, "input")
            if export:
                yield pa.table({"text": block[0], "vector": vector_column(results)})
            else:
                yield pa.table(dict(zip(_SIDES, block, strict=True)) | self.to_predictions(results))

    def apply_to(
        self, sides: list[pa.Array], function: Callable[[Any], Tensor], source: str | None = None
    ) -> np.ndarray:
        """Apply a function to batches of similar length, and return its results in the order of the input."""
        corpus, rows = corpus_of(sides, self.assets, source, getattr(self.model, "encoder", None)), len(sides[0])
        batches = in_order(rows, _PREDICT_BATCH, corpus.lengths.reshape(-1, rows).max(axis=0))
        numbers = np.arange(len(corpus)).reshape(-1, rows)
        results = [function(move_data_to_device(corpus.batch(numbers[:, own].ravel()), self.device)) for own in batches]
        return torch.cat(results).cpu().numpy()[np.argsort(batches.order)]

    def to_predictions(self, opinions: np.ndarray) -> dict[str, np.ndarray]:
        scores, is_alike = self.decision.apply(opinions)
        ends = np.array([self.labels["unlike"], self.labels["alike"]])
        if self.labels["binary"]:  # in the user's own convention
            labels = ends.astype(np.int64) if (ends % 1 == 0).all() else ends
            return {"score": scores, "label": labels[is_alike.astype(int)]}
        return {"score": ends.min() + scores * np.ptp(ends)}  # on the labels' scale

    def portable(self) -> Portable:
        if isinstance(self.model, PretrainedEncoder):
            return Portable(None, (), (), pretrained_script, {}, save=self.model.save)
        return portable(self.model, self.assets)

    def plot(self, figure: Figure, data: SentencePairs) -> None:
        axes, scores, alike = (
            figure.subplots(),
            self.to_predictions(self.records["opinions"])["score"],
            self.records["alike"],
        )
        if self.labels["binary"]:
            bins = np.histogram_bin_edges(scores, 30).tolist()
            sides = ("unlike", self.labels["unlike"], alike < 0.5), ("alike", self.labels["alike"], alike > 0.5)
            for name, label, chosen in sides:
                axes.hist(scores[chosen], bins, alpha=0.6, label=f"{name} (label {label:g})")
            axes.axvline(float(self.threshold), color="black", linestyle="--", label="threshold")
            axes.set(xlabel="score", ylabel="held-out pairs")
            axes.legend()
        else:
            labels = self.labels["unlike"] + alike * (self.labels["alike"] - self.labels["unlike"])
            axes.scatter(labels[:20_000], scores[:20_000], s=8, alpha=0.35, lw=0)
            axes.set(xlabel="label of a held-out pair", ylabel="score")
