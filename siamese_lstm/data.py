"""From tables of labelled pairs, or the generator, to batches of similar length."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from oomkit.data import DataModule, Parts, digests
from oomkit.data.fingerprint import Content
from oomkit.data.leaks import copy_groups
from oomkit.data.module import PathArgument
from oomkit.data.split import all_but
from oomkit.support.messages import InputError, log, quoted
from siamese_lstm.corpus import Corpus, tokenize
from siamese_lstm.io.encoders import encoder_digest, fetch_encoder, open_encoder
from siamese_lstm.io.files import Labelled, Ranked, read_pairs
from siamese_lstm.io.generate import generate_pairs, generate_vectors
from siamese_lstm.io.vectors import WordVectors
from siamese_lstm.pretrained import Tokenised
from siamese_lstm.samples import PairSamples, RankedSamples

_MAX_COMPARED = 20_000  # held-out pairs that the baseline scores
_GENERATED = {"pairs": 2000, "words": 2000, "dim": 32, "longest": 30}
PairRows = Labelled | Ranked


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


def _with_two_labels(train: np.ndarray, val: np.ndarray, labels: np.ndarray, source: object) -> np.ndarray:
    """Return the validation rows of a split, changed as little as gives each side two different labels."""
    values, counts = np.unique(labels, return_counts=True)
    if len(labels) - counts.max() < 2 or len(labels) < 4:
        most = f"{counts.max()} of the {len(labels)} pairs have the label {values[counts.argmax()]:g}"
        log.warning("%s: %s. Validation needs two different labels to score by, and has one class.", source, most)
        return val
    sides = [train.copy(), val.copy()]
    for own, other in ((1, 0), (0, 1)):
        if len(sides[own]) < 2:
            sides[own], sides[other] = np.append(sides[own], sides[other][-1]), sides[other][:-1]
    for needy, giving in (sides[::-1], sides):
        if not np.ptp(labels[needy]):
            # The other side gets this side's label in return, and keeps one that differs from it.
            swapped = np.flatnonzero(labels[giving] != labels[needy[0]])[0]
            needy[0], giving[swapped] = giving[swapped], needy[0]
    return sides[1]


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


class SentencePairs(DataModule[PairRows]):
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
        self._sizes = _GENERATED | self.generated
        self._two_labels: np.ndarray | None = None  # the training file's, if it has only two
        self._drawn: np.ndarray | None = None  # the rows that were first drawn for validation

    def load_rows(self, path: Path, split: str) -> PairRows:
        if split == "train":
            return self._checked_training(read_pairs(path, self.reading, self.label_scores, None, is_train=True))
        if split == "test":
            labels = self.assets.labels
            is_binary = labels["binary"] and not labels["ranked"]
            allowed = np.sort([labels["unlike"], labels["alike"]]) if is_binary else None
        else:
            allowed = self._two_labels
        pairs = self._as_labelled(read_pairs(path, self.reading, self.label_scores, allowed, is_train=False))
        if not np.ptp(pairs.labels):
            text = "%s: every label is %g, so neither AUC nor a correlation can be worked out."
            log.warning(text, path, pairs.labels[0])
        return pairs

    def _checked_training(self, rows: PairRows) -> PairRows:
        if isinstance(rows, Ranked):
            return rows
        values = np.unique(rows.labels)
        if len(values) == 1:
            raise InputError(
                f"{self.train}: every label is {values[0]:g}. Training needs pairs alike and unlike. "
                "If all are alike, leave the label out of data.columns."
            )
        self._two_labels = values if len(values) == 2 else None
        return rows

    def _as_labelled(self, rows: PairRows) -> Labelled:
        return rows.as_pairs(np.random.default_rng(self.seed)) if isinstance(rows, Ranked) else rows

    def generate(self) -> tuple[PairRows, None]:
        sizes = self._sizes
        return Labelled(*generate_pairs(sizes["pairs"], sizes["words"], sizes["longest"], self.seed)), None

    def row_keys(self, rows: PairRows) -> np.ndarray:
        """Return a key for each pair of a row: one, or two for a triplet."""
        others = [rows.second] if isinstance(rows, Labelled) else rows.sides[1:]
        return np.stack([pair_keys(rows[0], side) for side in others], axis=1)

    def hold_out(self, rows: PairRows, keys: np.ndarray, is_new: np.ndarray | None) -> np.ndarray:
        """Draw as any case does, and then see to it that both sides have two different labels."""
        self._drawn = drawn = super().hold_out(rows, keys, is_new)
        if isinstance(rows, Ranked) or not len(drawn):
            return drawn
        candidates = np.arange(len(keys)) if is_new is None else np.flatnonzero(is_new)
        groups = copy_groups(keys[candidates]) if self.prevent_leaks else np.arange(len(candidates))
        first_rows = candidates[np.unique(groups, return_index=True)[1]]  # each stands for its group
        val = np.unique(groups[np.isin(candidates, drawn)])
        val = _with_two_labels(all_but(val, len(first_rows)), val, rows.labels[first_rows], self.train)
        chosen = candidates[np.isin(groups, val)]
        can_score = self.earlier is None or is_new is None or len(np.unique(rows.labels[chosen])) > 1
        return chosen if can_score else chosen[:0]  # the few new pairs are better spent on training

    def make_assets(self, parts: Parts[PairRows]) -> Assets:
        encoder = self._encoder_folder()
        vectors = None if encoder else self._word_vectors()
        return Assets(
            vectors=vectors.folder if vectors else None,
            subwords=self.subwords or not vectors,
            max_tokens=self.max_tokens,
            labels=self._scale(parts.given_train, parts.given_val),
            encoder=encoder,
        )

    def _scale(self, train: PairRows, val: PairRows | None) -> Labels:
        """Return which labels stand for unlike and for alike."""
        if isinstance(train, Ranked):
            values = np.unique(val.labels) if isinstance(val, Labelled) and np.ptp(val.labels) else np.array([0.0, 1.0])
            return Labels(unlike=float(values[0]), alike=float(values[-1]), binary=len(values) == 2, ranked=True)
        values = np.unique(train.labels)
        unlike, alike = float(values[0]), float(values[-1])
        if not self.higher_is_alike and not self.label_scores:
            unlike, alike = alike, unlike
        own = Labels(unlike=unlike, alike=alike, binary=len(values) == 2, ranked=False)
        return self.earlier.labels if self.earlier and _is_same_scale(own, self.earlier.labels) else own

    def _word_vectors(self) -> WordVectors | None:
        if self.vectors:
            return WordVectors.open(self.vectors, self.reading.encoding)
        if self.earlier and self.earlier.vectors:
            return WordVectors(self.earlier.vectors)
        return None if self.train else generate_vectors(self._sizes["words"], self._sizes["dim"])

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

    @cached_property
    def _opened_encoder(self) -> Any:
        return open_encoder(self.assets.encoder) if self.assets.encoder else None

    def make_samples(self, rows: PairRows, split: str) -> PairSamples | RankedSamples:
        if split != "train":
            return pair_samples(self._as_labelled(rows), self.assets, split, self._opened_encoder)
        samples = (
            RankedSamples(corpus_of(rows.sides, self.assets, split, self._opened_encoder), rows)
            if isinstance(rows, Ranked)
            else pair_samples(rows, self.assets, split, self._opened_encoder)
        )
        samples.micro_batch_size = self.micro_batch_size
        return samples

    def complete_splits(self, parts: Parts[PairRows]) -> None:
        del self._opened_encoder  # only its tokenizer was needed

    def fingerprinted(self, parts: Parts[PairRows]) -> Iterator[Content]:
        if self.assets.vectors:
            yield [WordVectors(self.assets.vectors).digest]
        else:
            yield [encoder_digest(self.assets.encoder) if self.assets.encoder else ""]
        given, sides = parts.given_train, [parts.given_train]
        if self._drawn is not None:
            sides = [given.take(all_but(self._drawn, len(given[0]))), given.take(self._drawn)]
        if parts.given_val is not None:
            sides.append(parts.given_val)
        yield from (column for rows in sides for column in rows if column is not None)

    def describe(self, parts: Parts[PairRows]) -> None:
        train, labels = parts.given_train, self.assets.labels
        if isinstance(train, Ranked):
            sides, values = train.sides, np.array([1.0, 0.0])[: len(train.sides) - 1]
            pairs = len(values) * len(train.anchors)
        else:
            kind = "Binary" if labels["binary"] else "Graded"
            log.info("%s labels: %g is unlike and %g is alike.", kind, labels["unlike"], labels["alike"])
            sides, values, pairs = [train.first, train.second], train.labels, len(train.labels)
        more = parts.given_val.labels if isinstance(parts.given_val, Labelled) else np.zeros(0)
        self.counts = {"pairs": pairs + len(more), "labels": len(np.union1d(values, more))}
        for row in range(0, len(train[0]), -(-len(train[0]) // 3)):
            texts = " | ".join(quoted(" ".join(tokenize(side[row : row + 1])[0].as_py())) for side in sides)
            self.examples.append(texts + (f": {train.labels[row]:g}" if isinstance(train, Labelled) else ""))

    def count_test(self, rows: PairRows, samples: Any) -> dict[str, int]:
        unknown = samples.corpus.unknown_words
        if not (self.assets.vectors or self.assets.encoder):
            log.info("This model knows words by their spelling alone, so none is unknown.")
        elif unknown:
            fate = "their spelling" if self.assets.subwords else "their n-grams if the vectors have any, or as zeros"
            log.info("%d distinct words are not among the word vectors. They are read by %s.", unknown, fate)
        return {"pairs": len(samples), "labels": len(np.unique(samples.alike)), "unknown_words": unknown}


def _is_same_scale(own: Labels, earlier: Labels) -> bool:
    """Tell whether these grades lie on the earlier run's scale, and only happen to lack its ends."""
    if own["binary"] or earlier["binary"] or earlier["ranked"]:
        return False
    span = earlier["alike"] - earlier["unlike"]
    low, high = (own["unlike"] - earlier["unlike"]) / span, (own["alike"] - earlier["unlike"]) / span
    return low >= 0 and high <= 1 and high - low > 0.5
