"""Learning from texts that are known only to be alike: a softmax over the batch's texts (Henderson et al., 2017)."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from siamese_lstm.model import Siamese
from siamese_lstm.pretrained import PretrainedEncoder
from siamese_lstm.tuned import AlignedSiamese

Model = Siamese | AlignedSiamese | PretrainedEncoder

_COSINE_SCALE = 20.0
# The layers that look at two texts at once. A softmax over all pairs of a batch cannot afford them.
_PAIR_LAYERS = ("compare_states", "compare_words", "combine", "judge", "overlap", "calibration")


def in_batch_loss(vectors: Tensor, own: Tensor, scale: float) -> Tensor:
    """Each anchor is to be nearest to its positive, among all positives and negatives of the batch.

    `vectors` holds the anchors, then their positives, then any negatives. `own` is [anchors, candidates], and marks the
    texts of other rows that are alike too. On unit vectors the logits are `scale` times the cosine, less a constant.
    """
    anchors, candidates = vectors.float().split([len(own), len(vectors) - len(own)])
    logits = scale * (anchors @ candidates.T - candidates.square().sum(dim=1) / 2)  # [anchors, candidates]
    return F.cross_entropy(logits.masked_fill(own, -torch.inf), torch.arange(len(own), device=own.device))


class ByVectors:
    """Trains any model with that loss, and judges a pair by its two vectors alone. It has no weights of its own."""

    def __init__(self, model: Model) -> None:
        self.model = model
        for name in _PAIR_LAYERS if isinstance(model, AlignedSiamese) else ():
            getattr(model, name).requires_grad_(False)

    def __call__(self, texts: Any) -> Tensor:
        """[pairs, opinions], as the model itself gives them."""
        if not isinstance(self.model, AlignedSiamese):
            return self.model(texts)
        halves = (vectors.float().chunk(2) for vectors in self.model.vectors(texts))
        return torch.stack([(first * second).sum(dim=1) for first, second in halves], dim=1)

    def embed(self, texts: Any) -> Tensor:
        """Return [texts, features]: the vectors of all of the model's opinions, side by side."""
        model = self.model
        return torch.cat(model.vectors(texts), dim=1) if isinstance(model, AlignedSiamese) else model.encode(texts)

    def loss_of(self, vectors: Tensor, own: Tensor) -> Tensor:
        if not isinstance(self.model, AlignedSiamese):
            return in_batch_loss(vectors, own, 1.0 if isinstance(self.model, Siamese) else _COSINE_SCALE)
        gist, whole = vectors.tensor_split([2 * self.model.hidden], dim=1)
        return in_batch_loss(gist, own, _COSINE_SCALE) + in_batch_loss(whole, own, _COSINE_SCALE)

    def loss(self, texts: Any, own: Tensor) -> Tensor:
        return self.loss_of(self.embed(texts), own)
