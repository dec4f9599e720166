"""Texts as arrays of word numbers, and batches of them that bring their own words' vectors."""

import zlib
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from scipy.sparse import csr_array
from torch import Tensor

from oomkit.support.messages import log
from siamese_lstm.io.vectors import WordVectors
from siamese_lstm.model import Texts

# Each punctuation mark is a token, and so is each character of the scripts that are written without spaces.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
ALONE = rf"([{_UNSPACED}]\pM*|[^\pL\pN\pM\pZ\p{{Cf}}\s])"
_NGRAM_SIZES = (3, 4, 5)
_MAX_SPELLED = 40  # characters of a word that give n-grams


def most_characters(max_tokens: int) -> int:
    """Return how much of a text is read to find its first tokens. The rest would be tokenised only to be dropped."""
    return max(100 * max_tokens, 20_000)


def clipped(texts: pa.Array, max_tokens: int) -> pa.Array:
    return pc.utf8_slice_codeunits(texts, 0, most_characters(max_tokens))


def tokenize(texts: pa.Array) -> pa.Array:
    """Return a list of tokens for each text. An empty text has one empty token, so that it still gets a vector."""
    spaced = pc.replace_substring_regex(pc.utf8_normalize(texts, "NFC"), ALONE, r" \1 ")
    return pc.utf8_split_whitespace(pc.utf8_trim_whitespace(spaced))


def subword_hashes(word: str) -> list[int]:
    """Hash the word, then its character n-grams. Stored models depend on these exact values."""
    marked = f"<{word[:_MAX_SPELLED]}>"
    ngrams = [marked[start : start + size] for size in _NGRAM_SIZES for start in range(len(marked) - size + 1)]
    return [zlib.crc32(part.encode()) for part in (f"[{word}]", *ngrams)]


class TextSource(Protocol):
    """Texts with their lengths in tokens, from which a model's batches are cut."""

    lengths: np.ndarray
    unknown_words: int

    def __len__(self) -> int: ...

    def batch(self, texts: np.ndarray) -> Any: ...

    def report(self, source: str) -> None: ...


class Corpus:
    """Texts that are split into words."""

    def __init__(self, texts: pa.Array, max_tokens: int, vectors: WordVectors | None, subwords: bool) -> None:
        tokens = tokenize(clipped(texts, max_tokens))
        full_lengths = pc.list_value_length(tokens).to_numpy()
        encoded = tokens.flatten().dictionary_encode()
        self.words = encoded.dictionary
        self.ids = encoded.indices.to_numpy()  # of all texts' words, end to end
        self.starts = np.cumsum(full_lengths) - full_lengths
        self.lengths = np.minimum(full_lengths, max_tokens)
        self.max_tokens = max_tokens
        self.cut = int(np.sum(full_lengths > max_tokens))
        self.subwords = _subword_matrix(self.words, subwords)

        self.vectors = vectors
        self.rows = csr_array((len(self.words), 1), dtype=np.float32)  # [words, the table's rows]
        self.unknown_share = 0.0
        self.unknown_words = 0
        if vectors:
            self.rows, listed = vectors.find(self.words)
            is_word = pc.match_substring_regex(self.words, r"\pL").to_numpy(zero_copy_only=False)[self.ids]
            unknown = self.ids[is_word & ~listed[self.ids]]
            self.unknown_share = len(unknown) / max(is_word.sum(), 1)
            self.unknown_words = len(np.unique(unknown))

    def __len__(self) -> int:
        return len(self.lengths)

    def batch(self, texts: np.ndarray) -> Texts:
        lengths = self.lengths[texts].astype(np.int64)
        steps = np.arange(lengths.max())
        real = steps < lengths[:, None]
        words, positions = np.unique(self.ids[(self.starts[texts, None] + steps)[real]], return_inverse=True)
        tokens = np.zeros(real.shape, dtype=np.int64)
        tokens[real] = positions
        subwords = ids_and_offsets(self.subwords[words])
        return Texts(torch.from_numpy(tokens), torch.from_numpy(lengths), self.vectors_of(words), subwords)

    def vectors_of(self, words: np.ndarray) -> Tensor:
        """Read [words, dim] from the disk."""
        if not self.vectors:
            return torch.empty(len(words), 0)
        return torch.from_numpy(self.vectors.read(self.rows[words]))

    def report(self, source: str) -> None:
        """Tell the user how many words are unknown, and how many texts are cut."""
        if self.vectors:
            tell = log.warning if self.unknown_share > 0.5 else log.info
            tell("%s: %.1f%% of the words are unknown to the vectors.", source, 100 * self.unknown_share)
        if self.cut:
            log.warning("%s: %d text(s) are cut to data.max_tokens=%d.", source, self.cut, self.max_tokens)

    def word_counts(self) -> tuple[Tensor, Tensor]:
        """Return each word's hash, and the number of texts that it is in."""
        offsets = np.append(self.starts, len(self.ids))
        occurs = csr_array((np.ones(len(self.ids), bool), self.ids.copy(), offsets), (len(self), len(self.words)))
        occurs.sum_duplicates()
        counts = np.bincount(occurs.indices, minlength=len(self.words))
        return torch.from_numpy(self.subwords.indices[self.subwords.indptr[:-1]]), torch.from_numpy(counts)


def _subword_matrix(words: pa.Array, is_wanted: bool) -> csr_array:
    """Return [words, hashes], with each word's own hash first. If it is not wanted, it is empty."""
    shape = len(words), 2**32
    if not is_wanted or not len(words):
        return csr_array(shape, dtype=bool)
    hashes = [np.array(subword_hashes(word), dtype=np.int64) for word in pc.utf8_lower(words).to_pylist()]
    offsets = np.cumsum([0, *map(len, hashes)])
    return csr_array((np.ones(offsets[-1], bool), np.concatenate(hashes), offsets), shape)


def ids_and_offsets(rows: csr_array) -> tuple[Tensor, Tensor]:
    """Return a sparse matrix as an embedding bag takes it."""
    return torch.from_numpy(rows.indices.astype(np.int64)), torch.from_numpy(rows.indptr.astype(np.int64))
