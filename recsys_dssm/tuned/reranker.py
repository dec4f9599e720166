"""The tuned recipe's second stage: the towers' best items are scored again, with what near neighbours say of them.

The evidence is in votes.py. A quadratic form weighs it, which fitting.py chooses.
"""

import numpy as np
import torch
from torch import Tensor, nn

from recsys_dssm.tuned.votes import FEATURES, rescored


class Reranker(nn.Module):
    """Adds a bonus to the cosines of a user's shortlist. Until a fit shows that this helps, the bonus is 0."""

    form: Tensor

    def __init__(self, shortlist: int) -> None:
        super().__init__()
        self.shortlist = shortlist
        self.register_buffer("form", torch.zeros(len(FEATURES), len(FEATURES)))

    @property
    def in_use(self) -> bool:
        return bool(self.form.cpu().numpy().any())

    def forward(self, features: np.ndarray) -> np.ndarray:
        return rescored(features, self.form.cpu().numpy())
