"""The exact loss over all pairs, and its gradient: the ladder where the original runs, and at its 25,059 nodes."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.contest import Contest, has_peer
from latent_space import Bernoulli, CompiledBernoulli
from latent_space.fix import SMOOTHING, distance

_ROWS = 64  # of a block: few enough that it stays in the cache


Method = Callable[[Tensor, Tensor], None]


def tiled(likelihood: Bernoulli, positions: Tensor, bias: Tensor) -> None:
    (2 * likelihood.all_pairs(positions[None], (bias / 2).expand(1, len(positions)))).backward()


def original(positions: Tensor, bias: Tensor) -> None:
    """Less its adjacency matrix, as the other rows leave out the edges too."""
    logits = bias - distance(positions[:, None] - positions[None])  # [nodes, nodes]
    (-(-logits).sigmoid().log() * (1 - torch.eye(len(positions)))).sum().backward()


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


def all_pairs(title: str, nodes: int, baselines: dict[str, Method], rounds: int) -> Contest:
    """Running each row once, to compare its gradient with ours, is also its warm-up."""
    start = 5 * torch.randn(nodes, 2)

    def gradient(method: Method, _: int = 0) -> Tensor:
        positions, bias = start.clone().requires_grad_(), torch.ones((), requires_grad=True)
        method(positions, bias)
        assert positions.grad is not None
        return positions.grad

    methods = {"ours": partial(tiled, CompiledBernoulli())} | baselines
    ours = gradient(methods["ours"])
    for name, method in baselines.items():
        error = torch.dist(gradient(method), ours) / ours.norm()
        assert error < 1e-4, f"{name}'s gradient is off ours by {error:.1e}"
    entries = {name: partial(gradient, method) for name, method in methods.items()}
    return Contest(f"{title}: all pairs of {nodes:,} nodes", entries, rounds, warm_up=0)


def contests(small: bool) -> Iterator[Contest]:
    torch.manual_seed(0)
    ladder: dict[str, Method] = {"original": original, "plain_fix": partial(tiled, Bernoulli())}
    if not small and has_peer("pykeops"):
        ladder["keops"] = keops
    yield all_pairs("The ladder", 300 if small else 5000, ladder, rounds=5)
    yield all_pairs("Exact loss and gradient", 500 if small else 25_059, {"chunked_autograd": chunked_autograd}, 3)
