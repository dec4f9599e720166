"""Learning from texts that are known only to be alike: a softmax over the batch's texts (Henderson et al., 2017)."""

import torch
import torch.nn.functional as F
from torch import Tensor


def in_batch_loss(vectors: Tensor, own: Tensor, scale: float) -> Tensor:
    """Each anchor is to be nearest to its positive, among all positives and negatives of the batch.

    `vectors` holds the anchors, then their positives, then any negatives. `own` is [anchors, candidates], and marks the
    texts of other rows that are alike too. On unit vectors the logits are `scale` times the cosine, less a constant.
    """
    anchors, candidates = vectors.float().split([len(own), len(vectors) - len(own)])
    logits = scale * (anchors @ candidates.T - candidates.square().sum(dim=1) / 2)  # [anchors, candidates]
    return F.cross_entropy(logits.masked_fill(own, -torch.inf), torch.arange(len(own), device=own.device))
