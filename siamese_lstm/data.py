"""From tables of labelled pairs, or the generator, to batches of similar length."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from oomkit.data import DataModule, Role, Samples, split_indices
from oomkit.data.module import PathArgument
from oomkit.messages import InputError, log
from siamese_lstm.corpus import Corpus
from siamese_lstm.generate import generate_pairs, generate_vectors
from siamese_lstm.model import Texts
from siamese_lstm.vectors import WordVectors

TEXTS = [
    Role("text_a", "text1 sentence1 sentence_a sent1 s1 question1 q1 #1_string string1 premise left first", prose=True),
    Role(
        "text_b",
        "text2 sentence2 sentence_b sent2 s2 question2 q2 #2_string string2 hypothesis right second",
        prose=True,
    ),
]
LABEL = Role("label", "score similarity similarity_score relatedness relatedness_score quality is_duplicate target y")

_STRAY_SHARE = 0.02  # of labels beside the two usual ones, up to which they look like slips


class Labelled(NamedTuple):
    first: pa.Array
    second: pa.Array
    labels: np.ndarray

    def take(self, rows: np.ndarray) -> "Labelled":
        return Labelled(self.first.take(rows), self.second.take(rows), self.labels[rows])


def corpus_of(texts: list[pa.Array], assets: dict[str, Any], source: str) -> Corpus:
    vectors = WordVectors(assets["vectors"]) if assets["vectors"] else None
    corpus = Corpus(pa.concat_arrays(texts), assets["max_tokens"], vectors, assets["subwords"])
    if vectors:
        tell = log.warning if corpus.unknown_share > 0.5 else log.info
        tell("%s: %.1f%% of the words are unknown to the vectors.", source, 100 * corpus.unknown_share)
    if corpus.cut:
        log.warning("%s: %d text(s) are cut to data.max_tokens=%d.", source, corpus.cut, assets["max_tokens"])
    return corpus


def _with_two_labels(
    train: np.ndarray, val: np.ndarray, labels: np.ndarray, source: object
) -> tuple[np.ndarray, np.ndarray]:
    """The rows of a split, changed as little as gives each side two different labels."""
    values, counts = np.unique(labels, return_counts=True)
    if len(labels) - counts.max() < 2 or len(labels) < 4:
        most = f"{counts.max()} of the {len(labels)} pairs have the label {values[counts.argmax()]:g}"
        log.warning("%s: %s. Validation needs two different labels to score by, and has one class.", source, most)
        return train, val
    sides = [train.copy(), val.copy()]
    for own, other in ((1, 0), (0, 1)):
        if len(sides[own]) < 2:
            sides[own], sides[other] = np.append(sides[own], sides[other][-1]), sides[other][:-1]
    for needy, giving in (sides[::-1], sides):
        if not np.ptp(labels[needy]):
            # The other side gets this side's label in return, and keeps one that differs from it.
            swapped = np.flatnonzero(labels[giving] != labels[needy[0]])[0]
            needy[0], giving[swapped] = giving[swapped], needy[0]
    return sides[0], sides[1]


class PairSamples(Samples):
    """Text i of the corpus and text i + len(self) are a pair."""

    fewest = 1

    def __init__(self, corpus: Corpus, alike: np.ndarray) -> None:
        self.corpus, self.alike = corpus, alike.astype(np.float32)
        self.lengths = corpus.lengths.reshape(2, -1).max(axis=0)

    def __len__(self) -> int:
        return len(self.alike)

    def collate(self, indices: np.ndarray, rng: np.random.Generator) -> tuple[Texts, Tensor]:
        return self.corpus.batch(np.concatenate([indices, indices + len(self)])), torch.from_numpy(self.alike[indices])


class SentencePairs(DataModule):
    def __init__(
        self,
        *args: Any,
        vectors: PathArgument = None,
        higher_is_alike: bool = True,
        max_tokens: int = 300,
        subwords: bool = False,
        batch_size: int = 32,
        **settings: Any,
    ) -> None:
        super().__init__(*args, batch_size=batch_size, **settings)
        self.vectors, self.higher_is_alike = vectors, higher_is_alike
        self.max_tokens, self.subwords = max_tokens, subwords

    def read(self) -> None:
        sizes = {"pairs": 2000, "words": 2000, "dim": 32, "longest": 30} | self.generated
        if self.train:
            train = self._read(self.train)
        else:
            train = Labelled(*generate_pairs(sizes["pairs"], sizes["words"], sizes["longest"], self.seed))
        values = np.unique(train.labels)
        if len(values) < 2:
            raise InputError(f"{self.train}: every label is {values[0]:g}. Training needs pairs alike and unlike.")
        unlike, alike = values[[0, -1] if self.higher_is_alike else [-1, 0]].tolist()
        binary = len(values) == 2
        log.info("%s labels: %g is unlike and %g is alike.", "Binary" if binary else "Graded", unlike, alike)

        parts = {
            name: self._read(path, values if binary else None)
            for name, path in (("val", self.val), ("test", self.test))
            if path
        }
        for name, part in parts.items():
            if not np.ptp(part.labels):
                cause = f"every label is {part.labels[0]:g}, so neither AUC nor a correlation can be worked out"
                log.warning("%s: %s.", getattr(self, name), cause)
        if "val" in parts:
            drawn = [train, parts["val"]]
        else:
            rows = split_indices(len(train.labels), self.val_fraction, self.seed)
            drawn = [train.take(side) for side in rows]
            train, parts["val"] = map(train.take, _with_two_labels(*rows, train.labels, self.train))
        vectors: WordVectors | None
        if self.vectors:
            vectors = WordVectors.open(self.vectors, self.encoding)
        elif self.assets.get("vectors"):  # fine-tuning
            vectors = WordVectors(self.assets["vectors"])
        else:
            vectors = None if self.train else generate_vectors(sizes["words"], sizes["dim"])
        self.assets = {
            "vectors": vectors.folder if vectors else None,
            "subwords": self.subwords or not vectors,
            "max_tokens": self.max_tokens,
            "labels": {"unlike": unlike, "alike": alike, "binary": binary},
        }
        self.remember([vectors.digest if vectors else ""], *drawn[0], *drawn[1])
        for name, part in ({"train": train} | parts).items():
            corpus = corpus_of([part.first, part.second], self.assets, name)
            self.splits[name] = PairSamples(corpus, (part.labels - unlike) / (alike - unlike))

    def _read(self, path: Path, allowed: np.ndarray | None = None) -> Labelled:
        table = self.table(path, [*TEXTS, LABEL])
        cure = "If that column is not the label, set data.columns=[text_a,text_b,label] with their names or positions."
        labels = table.flags("label", cure).astype(float) if table.is_flag("label") else table.numbers("label", cure)
        if allowed is not None and (bad := ~np.isin(labels, allowed)).any():
            table.refuse("label", bad, f"the training labels are {allowed[0]:g} and {allowed[1]:g}. Use the same here.")
        values, counts = np.unique(labels, return_counts=True)
        usual = np.sort(values[np.argsort(counts)[-2:]])
        if 0 < (stray := ~np.isin(labels, usual)).mean() <= _STRAY_SHARE:
            where = table.where(int(stray.argmax()))
            text = "%s: all labels but %d are %g or %g. Mend those, or the labels count as graded and not as binary."
            log.warning(text, where, stray.sum(), *usual)
        for role in TEXTS:
            if len(empty := pc.indices_nonzero(pc.equal(table.columns[role.name], ""))):
                log.warning(
                    "%s: the %s is empty, as in %d row(s) in all.", table.where(empty[0].as_py()), role.name, len(empty)
                )
        return Labelled(table.columns["text_a"], table.columns["text_b"], labels)
