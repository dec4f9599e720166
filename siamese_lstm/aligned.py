"""The tuned model: one LSTM encoder for both texts, and a score that also matches them word by word. Plain torch.

A few thousand pairs are too few to learn that equal words mean alike texts. So the model starts out as weighted word
overlap, and the LSTM learns which words matter and what their differences mean.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from siamese_lstm.model import MaskedBiLSTM, Subwords, Texts, masked_max


class Encoded(NamedTuple):
    words: Tensor  # [texts, time, pretrained + subword features], each part of unit length
    states: Tensor  # [texts, time, 2 * hidden]
    weights: Tensor  # [texts, time], summing to 1 over the real steps
    real: Tensor  # [texts, time]
    vector: Tensor  # [texts, features], of unit length


class AlignedSiamese(nn.Module):
    rarity: Tensor

    def __init__(
        self,
        pretrained: nn.Module,
        pretrained_dim: int,
        subwords: Subwords | None = None,
        hidden: int = 128,
        dropout: float = 0.2,
    ) -> None:
        super().__init__()
        if subwords is None:
            raise ValueError("AlignedSiamese needs subwords.")
        self.pretrained, self.subwords, self.dropout = pretrained, subwords, nn.Dropout(dropout)
        self.parts = [size for size in (pretrained_dim, subwords.embedding_dim) if size]
        self.lstm = MaskedBiLSTM(sum(self.parts), hidden)
        self.register_buffer("rarity", torch.ones(subwords.num_embeddings))  # each word's inverse document frequency
        self.importance = nn.Linear(2 * hidden, 1)
        self.shares = nn.Parameter(torch.zeros(len(self.parts) + 1))  # of the parts of a text's vector
        matches = 3 * len(self.parts)
        self.compare = nn.Sequential(nn.Linear(4 * hidden + matches, hidden), nn.ReLU())
        self.judge = nn.Sequential(nn.Dropout(dropout), nn.Linear(4 * hidden, hidden), nn.ReLU(), nn.Linear(hidden, 1))
        self.overlap = nn.Linear(2 * matches + 1, 1)
        self.calibration = nn.Linear(1, 1)
        for layer, weight in ((self.importance, 0.0), (self.overlap, 0.3), (self.calibration, 1.0)):
            nn.init.constant_(layer.weight, weight)
            nn.init.zeros_(layer.bias)

    def count_words(self, hashes: Tensor, texts_with_word: Tensor, texts: int) -> None:
        counts = torch.zeros_like(self.rarity).index_add_(0, hashes % len(self.rarity), texts_with_word.float())
        self.rarity.copy_(torch.log1p(texts / (counts + 1)))

    def _encode(self, texts: Texts) -> Encoded:
        vocabulary = torch.cat([F.normalize(self.pretrained(texts)), self.subwords(texts)], dim=1)
        words, real = F.embedding(texts.tokens, vocabulary), texts.real
        states = self.lstm(self.dropout(4 * words), texts.lengths)
        hashes, offsets = texts.subwords
        rarity = self.rarity[hashes[offsets[:-1]] % len(self.rarity)][texts.tokens]
        weights = (rarity.log() + self.importance(states)[..., 0]).masked_fill(~real, -torch.inf).softmax(dim=1)
        parts = *(weights[:, None] @ words)[:, 0].split(self.parts, dim=1), masked_max(states, real)
        scaled = [share.exp() * F.normalize(part) for share, part in zip(self.shares, parts, strict=True)]
        return Encoded(words, states, weights, real, F.normalize(torch.cat(scaled, dim=1)))

    def encode(self, texts: Texts) -> Tensor:
        return self._encode(texts).vector

    def _logits(self, texts: Texts) -> tuple[Tensor, Tensor]:
        """From the texts' vectors alone, and with the matching of their words."""
        own = self._encode(texts)
        other = Encoded(*(tensor.roll(len(tensor) // 2, dims=0) for tensor in own))  # each text's partner
        cosine = _spread((own.vector * other.vector).sum(dim=1, keepdim=True).chunk(2)[0])

        parts = zip(own.words.split(self.parts, dim=2), other.words.split(self.parts, dim=2), strict=True)
        alike = torch.stack([mine @ theirs.mT for mine, theirs in parts], dim=3)  # [texts, time, time, parts]
        alike = alike.masked_fill(~other.real[:, None, :, None], -1e4)
        best = alike.max(dim=2).values  # of each word, with any word of the partner
        matches = torch.cat([best, best**2, best**6], dim=2)  # from "related" to "the same word"
        partner = (8 * alike.mean(dim=3)).softmax(dim=2) @ other.states
        features = torch.cat([(own.states - partner).abs(), own.states * partner, matches], dim=2)
        compared = self.compare(features)

        pooled = torch.cat([(own.weights[:, None] @ compared)[:, 0], masked_max(compared, own.real)], dim=1)
        covered = _spread((own.weights[:, None] @ matches)[:, 0])
        full = self.judge(_symmetric(pooled)) + self.overlap(torch.cat([_symmetric(covered), cosine], dim=1))
        return self.calibration(cosine)[:, 0].float(), full[:, 0].float()

    def forward(self, texts: Texts) -> Tensor:
        """How alike each pair is, from 0 to 1."""
        return self._logits(texts)[1].sigmoid()

    def loss(self, texts: Texts, alike: Tensor) -> Tensor:
        """Cross-entropy with soft labels. Its first term keeps the cosine of exported vectors meaningful."""
        by_vectors, full = (F.binary_cross_entropy_with_logits(logits, alike) for logits in self._logits(texts))
        return by_vectors + full


def _spread(similarity: Tensor) -> Tensor:
    """Similarities crowd between 0.4 and 1. Centred and widened, they suit a layer that starts near 0."""
    return 4 * (similarity - 0.7)


def _symmetric(features: Tensor) -> Tensor:
    """[2 * pairs, n] to [pairs, 2 * n], the same whichever text comes first."""
    first, second = features.chunk(2)
    return torch.cat([torch.minimum(first, second), torch.maximum(first, second)], dim=1)
