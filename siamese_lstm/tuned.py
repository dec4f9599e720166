"""The tuned model, which has two opinions on a pair. Both texts share every weight. Plain torch.

One is the cosine of two max-pooled LSTMs, which does best on plain sentences with a small vocabulary. The other matches
each word with the other text's, and does best on names and rare words: it starts out as weighted word overlap, which a
few thousand pairs are too few to learn. The first follows InferSent (Conneau and colleagues, 2017), and the second ESIM
(Chen and colleagues, 2017).
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from siamese_lstm.fix import MaskedBiLSTM, masked_max
from siamese_lstm.model import Subwords, Texts

_WORD_LENGTH = 5.0  # what unit vectors are scaled to on their way into a layer


class Encoded(NamedTuple):
    """All that the encoder knows of a batch of texts."""

    words: Tensor  # [texts, time, pretrained + subword features], each part of unit length
    states: Tensor  # [texts, time, 2 * hidden]
    weights: Tensor  # [texts, time], summing to 1 over the real steps
    real: Tensor  # [texts, time]
    gist: Tensor  # [texts, 2 * hidden], of unit length
    vector: Tensor  # [texts, features], of unit length: the gist and the weighted words


class AlignedSiamese(nn.Module):
    """The tuned model: it compares two texts as whole vectors, and word by word."""

    rarity: Tensor

    def __init__(
        self,
        pretrained: nn.Module,
        pretrained_dim: int,
        subwords: Subwords | None = None,
        hidden: int = 128,
        dropout: float = 0.15,
    ) -> None:
        super().__init__()
        if subwords is None:
            raise ValueError("AlignedSiamese needs subwords.")
        self.pretrained, self.subwords, self.dropout = pretrained, subwords, nn.Dropout(dropout)
        self.hidden = hidden
        self.parts = [size for size in (pretrained_dim, subwords.embedding_dim) if size]
        features, matches = sum(self.parts), 3 * len(self.parts)
        self.gist, self.context = MaskedBiLSTM(self.parts[0], hidden), MaskedBiLSTM(features, hidden)
        self.register_buffer("rarity", torch.ones(subwords.num_embeddings))  # each word's inverse document frequency
        self.importance = nn.Linear(2 * hidden, 1)
        self.shares = nn.Parameter(torch.zeros(len(self.parts) + 1))  # of the parts of a text's vector
        self.compare_states, self.compare_words = (
            nn.Linear(4 * hidden + matches, hidden),
            nn.Linear(2 * features, hidden),
        )
        self.combine = MaskedBiLSTM(hidden, half := -(-hidden // 2))
        self.judge = nn.Sequential(self.dropout, nn.Linear(8 * half, hidden), nn.ReLU(), nn.Linear(hidden, 1))
        self.overlap, self.calibration = nn.Linear(2 * matches + 1, 1), nn.Linear(1, 1)
        for layer, weight in ((self.importance, 0.0), (self.overlap, 0.3), (self.calibration, 1.0)):
            nn.init.constant_(layer.weight, weight)
            nn.init.zeros_(layer.bias)

    def count_words(self, hashes: Tensor, texts_with_word: Tensor, texts: int) -> None:
        counts = torch.zeros_like(self.rarity).index_add_(0, hashes % len(self.rarity), texts_with_word.float())
        self.rarity.copy_(torch.log1p(texts / (counts + 1)))

    def _encode(self, texts: Texts) -> Encoded:
        vocabulary = torch.cat([F.normalize(self.pretrained(texts)), self.subwords(texts)], dim=1)
        words = F.embedding(texts.tokens, vocabulary)  # [texts, time, features]
        real = texts.real
        inputs = self.dropout(_WORD_LENGTH * words)
        gist_states = self.gist(inputs[..., : self.parts[0]], texts.lengths)  # [texts, time, 2 * hidden]
        gist = F.normalize(masked_max(gist_states, real))  # [texts, 2 * hidden]
        states = self.context(inputs, texts.lengths)  # [texts, time, 2 * hidden]
        hashes, offsets = texts.subwords
        rarity = self.rarity[hashes[offsets[:-1]] % len(self.rarity)][texts.tokens]  # [texts, time]
        importance = rarity.log() + self.importance(states)[..., 0]
        weights = importance.masked_fill(~real, -torch.inf).softmax(dim=1)
        mean_word = (weights[:, None] @ words)[:, 0]  # [texts, features]
        # Detached, so that the two opinions are formed apart and err in different places.
        parts = *mean_word.split(self.parts, dim=1), gist.detach()
        scaled = [share.exp() * F.normalize(part) for share, part in zip(self.shares, parts, strict=True)]
        return Encoded(words, states, weights, real, gist, F.normalize(torch.cat(scaled, dim=1)))

    def encode(self, texts: Texts) -> Tensor:
        return self._encode(texts).vector

    def vectors(self, texts: Texts) -> tuple[Tensor, Tensor]:
        """Return the gist, and the whole vector of `encode`."""
        encoded = self._encode(texts)
        return encoded.gist, encoded.vector

    def _match(self, own: Encoded, lengths: Tensor) -> Tensor:
        """Return the logit of each pair, from how well each text's words are met by the other's."""
        other = Encoded(*(tensor.roll(len(tensor) // 2, dims=0) for tensor in own))
        parts = zip(own.words.split(self.parts, dim=2), other.words.split(self.parts, dim=2), strict=True)
        alike = torch.stack([mine @ theirs.mT for mine, theirs in parts], dim=3)  # [texts, time, time, parts]
        alike = alike.masked_fill(~other.real[:, None, :, None], -1e4)
        best = alike.max(dim=2).values  # [texts, time, parts]
        attention = (8 * alike.mean(dim=3)).softmax(dim=2)  # [texts, time, time]
        matches = torch.cat([best, best**2, best**6], dim=2)  # from "related" to "the same word"

        aligned = attention @ other.states  # [texts, time, 2 * hidden]
        by_states = torch.cat([(own.states - aligned).abs(), own.states * aligned, matches], dim=2)
        by_words = torch.cat(
            [own.words - attention @ other.words, own.words * (1 - best.mean(dim=2, keepdim=True))], dim=2
        )
        compared = (
            self.compare_states(by_states).relu() + self.compare_words(self.dropout(_WORD_LENGTH * by_words)).relu()
        )
        compared = self.combine(self.dropout(compared), lengths)  # [texts, time, hidden]

        pooled = torch.cat([(own.weights[:, None] @ compared)[:, 0], masked_max(compared, own.real)], dim=1)
        overlap = torch.cat([_symmetric((own.weights[:, None] @ matches)[:, 0]), _cosine(own.vector)[:, None]], dim=1)
        return (self.judge(_symmetric(pooled)) + self.overlap(_spread(overlap)))[:, 0].float()

    def forward(self, texts: Texts) -> Tensor:
        """[pairs, 2]: how alike each pair is, from 0 to 1, by each opinion."""
        encoded = self._encode(texts)
        return torch.stack([_cosine(encoded.gist), self._match(encoded, texts.lengths).sigmoid()], dim=1)

    def loss(self, texts: Texts, alike: Tensor) -> Tensor:
        """Give each opinion its own term. A third keeps the cosine of exported vectors meaningful."""
        encoded = self._encode(texts)
        by_vectors = self.calibration(_spread(_cosine(encoded.vector))[:, None])[:, 0].float()
        return (
            3 * F.mse_loss(_cosine(encoded.gist), alike)
            + F.binary_cross_entropy_with_logits(self._match(encoded, texts.lengths), alike)
            + F.binary_cross_entropy_with_logits(by_vectors, alike)
        )


def _cosine(unit_vectors: Tensor) -> Tensor:
    return torch.mul(*unit_vectors.float().chunk(2)).sum(dim=1)


def _spread(similarity: Tensor) -> Tensor:
    """Similarities crowd between 0.4 and 1. Centred and widened, they suit a layer that starts near 0."""
    return 4 * (similarity - 0.7)


def _symmetric(features: Tensor) -> Tensor:
    """[2 * pairs, n] to [pairs, 2 * n], the same whichever text comes first."""
    first, second = features.chunk(2)
    return torch.cat([torch.minimum(first, second), torch.maximum(first, second)], dim=1)
