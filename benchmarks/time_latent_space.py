"""The exact loss over all pairs, and its gradient, at the original's 25,059 nodes."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.contest import Contest, has_peer
from latent_space import CompiledBernoulli
from latent_space.model import SMOOTHING, distance

_ROWS = 64  # of a block: few enough that it stays in the cache


def compiled(positions: Tensor, bias: Tensor) -> None:
    (2 * CompiledBernoulli().all_pairs(positions[None], (bias / 2).expand(1, len(positions)))).backward()


def chunked_autograd(positions: Tensor, bias: Tensor) -> None:
    for top in range(0, len(positions), _ROWS):
        terms = F.softplus(bias - distance(positions[top : top + _ROWS, None] - positions[None]))
        (terms.sum() - terms.diagonal(top).sum()).backward()


def keops(positions: Tensor, bias: Tensor) -> None:
    from pykeops.torch import LazyTensor

    squares = LazyTensor(positions[:, None]).sqdist(LazyTensor(positions[None]))
    logits = LazyTensor(bias.view(1)) - (squares + SMOOTHING).sqrt()
    diagonal = len(positions) * F.softplus(bias - SMOOTHING**0.5)
    ((1 + logits.exp()).log().sum(dim=1).sum() - diagonal).backward()


def contests(small: bool) -> Iterator[Contest]:
    torch.manual_seed(0)
    start = 5 * torch.randn(500 if small else 25_059, 2)
    gradients: dict[str, Any] = {}

    def entry(method: Callable[[Tensor, Tensor], None]) -> Callable[[int], None]:
        def run(_: int) -> None:
            method(positions := start.clone().requires_grad_(), torch.ones((), requires_grad=True))
            gradients[method.__name__] = positions.grad

        return run

    entries = {"ours": entry(compiled), "chunked_autograd": entry(chunked_autograd)}
    if not small and has_peer("pykeops"):
        entries["keops"] = entry(keops)
    yield Contest(f"Exact loss and gradient over all pairs of {len(start):,} nodes", entries, rounds=2, warm_up=1)
    ours = gradients.pop("compiled")
    for name, theirs in gradients.items():
        print(f"  gradient against {name}: relative error {torch.dist(ours, theirs) / torch.norm(theirs):.1e}")
