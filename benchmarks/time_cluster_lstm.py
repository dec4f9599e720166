"""One time step's average over neighbours, forward and backward, at batch 256 and 128 hidden units."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from benchmarks.contest import Contest
from cluster_lstm import compiled_sums
from cluster_lstm.bugs import sums_from_cube


def contests(small: bool) -> Iterator[Contest]:
    torch.manual_seed(0)
    batch, hidden = (16, 8) if small else (256, 128)
    positions = torch.randn(3 * batch, hidden, requires_grad=True)
    sensitivity = torch.rand(batch, hidden, requires_grad=True)

    def entry(sums: Any) -> Callable[[int], None]:
        def run(_: int) -> None:
            weighted, total = sums(positions[:batch], sensitivity, positions)
            torch.autograd.grad((weighted / total).sum(), [positions, sensitivity])

        return run

    entries = {"ours": entry(compiled_sums), "cube": entry(sums_from_cube)}
    yield Contest(f"The average over {3 * batch} neighbours, forward and backward", entries, rounds=9, warm_up=2)
