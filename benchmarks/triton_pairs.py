"""Each Triton kernel beside its twin, as functions from the same inputs to all values and gradients."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cluster_lstm.fix import tiled_sums
from latent_space.fix import Bernoulli
from recsys_dssm.tuned.kernels import update_in_torch


class Pair(NamedTuple):
    """A kernel and its twin, ready to be called."""

    name: str
    kernel: Callable[[], list[Tensor]]
    twin: Callable[[], list[Tensor]]

    def error(self) -> float:
        """Return the largest difference of any result, over that result's largest value."""
        both = zip(self.kernel(), self.twin(), strict=True)
        return max(float((ours - theirs).abs().max() / theirs.abs().max()) for ours, theirs in both)


def _with_gradients(function: Callable[..., Any], *inputs: Tensor) -> list[Tensor]:
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    outputs = result if isinstance(result := function(*leaves), tuple) else (result,)
    gradients = torch.autograd.grad(
        outputs, leaves, [output.detach().new_ones(output.shape).cumsum(-1).cos() + 2 for output in outputs]
    )
    return [*(output.detach() for output in outputs), *gradients]


def _updated(update: Callable[..., None], table: Tensor, *factors: Tensor) -> list[Tensor]:
    table, squares = table.clone(), torch.full((len(table),), 0.01, device=table.device)
    update(table, squares, *factors, 0.05, 1e-10)
    return [table.float(), squares]


def _kernel(case: str, name: str, *arguments: Any) -> Any:
    found = getattr(import_module(f"{case}.{'tuned' if case == 'recsys_dssm' else 'kernels'}.triton_kernel"), name)
    return getattr(found, "apply", found)(*arguments)


def pairs(device: str, small: bool) -> Iterator[Pair]:
    """The small sizes are multiples of no block. The others are those of a step at `size=source`."""
    torch.manual_seed(0)
    size, width, bags, entries = (23, 37, 5, 60) if small else (127_000, 256, 512, 16_384)
    factors = (
        torch.randint(size, (entries,)),
        torch.randint(bags, (entries,)),
        torch.rand(entries),
        torch.randn(bags, width),
    )
    inputs = [tensor.to(device) for tensor in (torch.randn(size, width), *factors)]
    updates = partial(_kernel, "recsys_dssm", "update"), update_in_torch
    yield Pair("row-wise update", *(partial(_updated, update, *inputs) for update in updates))

    for groups, size, dim in [(2, 37, 2), (1, 21, 3)] if small else [(24, 1024, 2)]:
        inputs = [(3 * torch.randn(groups, size, dim)).to(device), (torch.randn(groups, size) - 1).to(device)]
        sums = partial(_kernel, "latent_space", "AllPairs"), Bernoulli().all_pairs
        yield Pair(f"all pairs in {dim} dimensions", *(partial(_with_gradients, one, *inputs) for one in sums))

    batch, count, hidden = (11, 19, 37) if small else (128, 384, 128)
    inputs = [
        tensor.to(device)
        for tensor in (torch.randn(batch, hidden), torch.rand(batch, hidden), torch.randn(count, hidden))
    ]
    cells = partial(_kernel, "cluster_lstm", "Sums"), tiled_sums
    yield Pair("the cell's sums", *(partial(_with_gradients, one, *inputs) for one in cells))
