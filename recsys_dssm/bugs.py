"""The original's defects, each as a part that replaces its cure.

A part's first word is its flag: `bug=dense_input` swaps it in, through configs/bug/recsys_dssm/. Of these,
`dense_input` and `dense_optimizer` cost memory.
"""

from typing import Any

import torch
from torch import Tensor, nn

from recsys_dssm.fix import Bags, SparseBag, fill_table
from recsys_dssm.model import CosineLogitLoss, TwoTowers


class MultiHotLinear(nn.Module):
    """dense_input: each bag becomes a float64 row as long as the vocabulary, and goes through a Linear layer."""

    def __init__(self, size: int, width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(size, width, bias=False)
        fill_table(self.linear.weight.T)

    def forward(self, bags: Bags) -> Tensor:
        shape = len(bags.offsets) - 1, self.linear.in_features
        dtype = torch.float32 if bags.ids.is_mps else torch.float64  # which Apple's GPUs do not have
        rows = torch.zeros(shape, dtype=dtype, device=bags.ids.device)
        rows.index_put_((bags.rows(), bags.ids), bags.weights.to(dtype), accumulate=True)
        return self.linear(rows.float())


class DenseGradientBag(SparseBag):
    """dense_optimizer: the gradient is as large as the table, and so is all that Adam derives from it."""

    def __init__(self, size: int, width: int) -> None:
        super().__init__(size, width, sparse=False)


class RectifiedTowers(TwoTowers):
    """unstable_loss: a ReLU after the second layer, which can turn a whole vector to zero."""

    def __init__(self, *args: Any, **settings: Any) -> None:
        super().__init__(*args, **settings)
        for tower in (self.user_tower, self.item_tower):
            if isinstance(tower.head, nn.Sequential):
                tower.head.append(nn.ReLU())


class ClampedCosineLoss(CosineLogitLoss):
    """unstable_loss: the cosine itself is the probability. The clamp lets it reach 1, where log(1 - score) is -inf."""

    def __init__(self, negatives: float) -> None:
        super().__init__(negatives)
        del self.scale, self.shift

    def cross_entropy(self, cosines: Tensor, clicked: Tensor) -> Tensor:
        score = cosines.clamp(1e-6, 1)
        return -(clicked * score.log() + (1 - clicked) * (1 - score).log())
