"""From tables of labelled pairs, or the generator, to batches of similar length."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from oomkit.data import DataModule
from oomkit.data.leaks import digests, split_groups
from oomkit.data.module import PathArgument
from oomkit.support.messages import InputError, log, quoted
from siamese_lstm.corpus import Corpus, tokenize
from siamese_lstm.io.encoders import encoder_digest, fetch_encoder, open_encoder
from siamese_lstm.io.files import Labelled, Ranked, read_pairs
from siamese_lstm.io.generate import generate_pairs, generate_vectors
from siamese_lstm.io.vectors import WordVectors
from siamese_lstm.pretrained import Tokenised
from siamese_lstm.samples import PairSamples, RankedSamples

_MAX_COMPARED = 20_000  # held-out pairs that the baseline scores


class Labels(TypedDict):
    """The scale of the training labels."""

    unlike: float
    alike: float
    binary: bool
    ranked: bool  # whether training had only alike pairs or triplets


@dataclass(frozen=True)
class Assets:
    """What a model of pairs knows of its data."""

    vectors: Path | None  # the folder of its word vectors
    subwords: bool
    max_tokens: int
    labels: Labels
    trained_on: np.ndarray  # the keys of its pairs
    encoder: Path | None = None  # the folder of the pretrained encoder that it started from


def corpus_of(texts: list[pa.Array], assets: Assets, source: str | None, encoder: Any = None) -> Corpus | Tokenised:
    """Tokenise texts: into words, or as the `SentenceTransformer` of a run with a pretrained encoder does."""
    if encoder is not None:
        tokenised = Tokenised(pa.concat_arrays(texts), encoder, assets.max_tokens)
        if tokenised.cut:
            log.warning("%s: %d text(s) are cut to %d tokens.", source or "input", tokenised.cut, tokenised.limit)
        return tokenised
    vectors = WordVectors(assets.vectors) if assets.vectors else None
    corpus = Corpus(pa.concat_arrays(texts), assets.max_tokens, vectors, assets.subwords)
    if vectors and source:
        tell = log.warning if corpus.unknown_share > 0.5 else log.info
        tell("%s: %.1f%% of the words are unknown to the vectors.", source, 100 * corpus.unknown_share)
    if corpus.cut:
        log.warning("%s: %d text(s) are cut to data.max_tokens=%d.", source or "input", corpus.cut, assets.max_tokens)
    return corpus


def pair_keys(first: pa.Array, second: pa.Array) -> np.ndarray:
    """Return a key for each pair. Order, letter case and spaces make no other pair of it."""
    sides = [
        pc.replace_substring_regex(pc.utf8_lower(pc.utf8_normalize(side, "NFC")), r"\s", "") for side in (first, second)
    ]
    pairs = zip(sides[0].to_pylist(), sides[1].to_pylist(), strict=True)
    return digests("\n".join(sorted(pair)) for pair in pairs)


def _with_two_labels(
    train: np.ndarray, val: np.ndarray, labels: np.ndarray, source: object
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows of a split, changed as little as gives each side two different labels."""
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


def _all_keys(rows: Labelled | Ranked) -> np.ndarray:
    others = [rows.second] if isinstance(rows, Labelled) else rows.sides[1:]
    return np.concatenate([pair_keys(rows[0], side) for side in others])


def pair_samples(pairs: Labelled, assets: Assets, source: str | None, encoder: Any = None) -> PairSamples:
    unlike, alike = assets.labels["unlike"], assets.labels["alike"]
    if assets.labels["ranked"] and len(np.unique(pairs.labels)) > 1:  # training had no scale of its own
        unlike, alike = pairs.labels.min(), pairs.labels.max()
    corpus = corpus_of([pairs.first, pairs.second], assets, source, encoder)
    samples = PairSamples(corpus, (pairs.labels - unlike) / (alike - unlike))
    if source in ("val", "test"):
        sides = (map(set, tokenize(pc.utf8_lower(side[:_MAX_COMPARED])).to_pylist()) for side in pairs[:2])
        samples.word_overlap = np.array(
            [len(one & other) / len(one | other) for one, other in zip(*sides, strict=True)]
        )
    return samples


class SentencePairs(DataModule):
    """Reads labelled pairs, alike pairs or triplets of texts, with any word vectors, or generates them."""

    assets_type = Assets
    assets: Assets
    earlier: Assets | None

    def __init__(
        self,
        *args: Any,
        vectors: PathArgument = None,
        higher_is_alike: bool = True,
        label_scores: Mapping[Any, float] | None = None,
        max_tokens: int = 300,
        subwords: bool = False,
        batch_size: int = 32,
        micro_batch_size: int | None = None,
        encoder: PathArgument = None,
        **settings: Any,
    ) -> None:
        super().__init__(*args, batch_size=batch_size, **settings)
        self.vectors, self.higher_is_alike, self.label_scores = vectors, higher_is_alike, label_scores
        self.max_tokens, self.subwords = max_tokens, subwords
        self.micro_batch_size, self.encoder = micro_batch_size, encoder
        self.val_batch_size = self.val_batch_size or (micro_batch_size and min(micro_batch_size, batch_size))

    def read(self) -> None:
        sizes = {"pairs": 2000, "words": 2000, "dim": 32, "longest": 30} | self.generated
        train: Labelled | Ranked
        if self.train:
            train = read_pairs(self.train, self.reading, self.label_scores, None, is_train=True)
        else:
            train = Labelled(*generate_pairs(sizes["pairs"], sizes["words"], sizes["longest"], self.seed))
        if isinstance(train, Labelled) and not np.ptp(train.labels):
            raise InputError(
                f"{self.train}: every label is {train.labels[0]:g}. Training needs pairs alike and unlike. "
                "If all are alike, leave the label out of data.columns."
            )
        values = np.unique(train.labels) if isinstance(train, Labelled) else np.array([0.0, 1.0])
        allowed = values if len(values) == 2 and isinstance(train, Labelled) else None
        given = {name: self._labelled(path, allowed) for name, path in (("val", self.val), ("test", self.test)) if path}
        if isinstance(train, Ranked) and "val" in given and np.ptp(given["val"].labels):
            values = np.unique(given["val"].labels)
        flipped = not self.higher_is_alike and not self.label_scores and isinstance(train, Labelled)
        unlike, alike = values[[-1, 0] if flipped else [0, -1]].tolist()
        labels = Labels(unlike=unlike, alike=alike, binary=len(values) == 2, ranked=isinstance(train, Ranked))
        self._describe(train, given.get("val"), labels)
        keys = [_all_keys(part) for part in (train, given.get("val")) if part is not None]
        trained_on = np.unique(np.concatenate([*keys, self.earlier.trained_on if self.earlier else keys[0]]))
        train, given["val"], drawn = self._split(train, given.get("val"))
        if "test" in given:
            given["test"] = self._without(trained_on, given["test"], self.test, "test")

        folder = self._encoder_folder()
        vectors: WordVectors | None
        if folder:
            vectors = None
        elif self.vectors:
            vectors = WordVectors.open(self.vectors, self.reading.encoding)
        elif self.earlier and self.earlier.vectors:
            vectors = WordVectors(self.earlier.vectors)
        else:
            vectors = None if self.train else generate_vectors(sizes["words"], sizes["dim"])
        subwords = self.subwords or not vectors
        self.assets = Assets(vectors.folder if vectors else None, subwords, self.max_tokens, labels, trained_on, folder)
        self.remember(
            [vectors.digest if vectors else encoder_digest(folder) if folder else ""],
            *(part for part in drawn if part is not None),
        )
        encoder = folder and open_encoder(folder)
        self.splits["train"] = samples = (
            RankedSamples(corpus_of(train.sides, self.assets, "train", encoder), train)
            if isinstance(train, Ranked)
            else pair_samples(train, self.assets, "train", encoder)
        )
        samples.micro_batch_size = self.micro_batch_size
        for name, part in given.items():
            if len(part.labels):
                self.splits[name] = pair_samples(part, self.assets, name, encoder)

    def _encoder_folder(self) -> Path | None:
        """Return the pretrained encoder's files. A run that goes on from another needs no network for them."""
        if self.earlier and bool(self.earlier.encoder) != bool(self.encoder):
            raise InputError("init_from needs recipe=pretrained in both runs, or in neither.")
        if not self.encoder:
            return None
        if self.vectors:
            raise InputError("A pretrained encoder has word vectors of its own. Unset data.vectors.")
        if self.resumed_assets:
            return self.resumed_assets / "encoder"
        if self.earlier:
            log.info("The encoder is that of the earlier run, whatever model.encoder says.")
            return self.earlier.encoder
        return fetch_encoder(str(self.encoder))

    def held_out(self, path: Path) -> PairSamples:
        labels = self.assets.labels
        binary = labels["binary"] and not labels["ranked"]
        pairs = self._labelled(path, np.sort([labels["unlike"], labels["alike"]]) if binary else None)
        pairs = self._without(self.assets.trained_on, pairs, path, "test")
        samples = pair_samples(pairs, self.assets, None, self.assets.encoder and open_encoder(self.assets.encoder))
        unknown = samples.corpus.unknown_words
        self.counts = {"pairs": len(samples), "labels": len(np.unique(pairs.labels)), "unknown_words": unknown}
        if not (self.assets.vectors or self.assets.encoder):
            log.info("This model knows words by their spelling alone, so none is unknown.")
        elif unknown:
            fate = "their spelling" if self.assets.subwords else "their n-grams if the vectors have any, or as zeros"
            log.info("%d distinct words are not among the word vectors. They are read by %s.", unknown, fate)
        return samples

    def _labelled(self, path: Path, allowed: np.ndarray | None) -> Labelled:
        part = read_pairs(path, self.reading, self.label_scores, allowed, is_train=False)
        part = part.as_pairs(np.random.default_rng(self.seed)) if isinstance(part, Ranked) else part
        if not np.ptp(part.labels):
            text = "%s: every label is %g, so neither AUC nor a correlation can be worked out."
            log.warning(text, path, part.labels[0])
        return part

    def _split(self, train: Labelled | Ranked, val: Labelled | None) -> tuple[Labelled | Ranked, Labelled, list[Any]]:
        """Return the two sides, and for the fingerprint their columns as they were given or drawn."""
        if val is not None:
            return train, self._without(_all_keys(train), val, self.val, "val"), [*train, *val]
        groups = self.groups(pair_keys(train[0], train[1])[:, None])
        rows = split_groups(groups, self.val_fraction, self.seed)
        drawn = [column for side in rows for column in train.take(side)]
        if isinstance(train, Ranked):
            return train.take(rows[0]), train.take(rows[1]).as_pairs(np.random.default_rng(self.seed)), drawn
        first = np.unique(groups, return_index=True)[1]  # each group's first row stands for it
        sides = _with_two_labels(
            np.unique(groups[rows[0]]), np.unique(groups[rows[1]]), train.labels[first], self.train
        )
        rows = (
            sides
            if len(first) == len(groups)
            else (np.flatnonzero(np.isin(groups, sides[0])), np.flatnonzero(np.isin(groups, sides[1])))
        )
        return train.take(rows[0]), train.take(rows[1]), drawn

    def _without(self, trained_on: np.ndarray, pairs: Labelled, source: object, split: str) -> Labelled:
        return pairs.take(self.unseen(np.isin(pair_keys(pairs.first, pairs.second), trained_on), source, split))

    def _describe(self, train: Labelled | Ranked, val: Labelled | None, labels: Labels) -> None:
        if isinstance(train, Ranked):
            sides, values = train.sides, np.array([1.0, 0.0])[: len(train.sides) - 1]
            pairs = len(values) * len(train.anchors)
        else:
            kind = "Binary" if labels["binary"] else "Graded"
            log.info("%s labels: %g is unlike and %g is alike.", kind, labels["unlike"], labels["alike"])
            sides, values, pairs = [train.first, train.second], train.labels, len(train.labels)
        more = np.zeros(0) if val is None else val.labels
        self.counts = {"pairs": pairs + len(more), "labels": len(np.union1d(values, more))}
        for row in range(0, len(train[0]), -(-len(train[0]) // 3)):
            texts = " | ".join(quoted(" ".join(tokenize(side[row : row + 1])[0].as_py())) for side in sides)
            self.examples.append(texts + (f": {train.labels[row]:g}" if isinstance(train, Labelled) else ""))
