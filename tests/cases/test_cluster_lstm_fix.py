"""fix.py, as someone who copies it meets it."""

import pytest
import torch
from helpers import run_fix_alone

from cluster_lstm import compiled_sums, fix
from cluster_lstm.bugs import sums_from_cube
from oomkit.memory import trace
from oomkit.support.units import GiB, MiB

BOTH = pytest.mark.parametrize("sums", [fix.tiled_sums, compiled_sums])
ALONE = """
from fix import tiled_sums

p, a = torch.randn(300, 64, dtype=torch.float64).requires_grad_(), torch.rand(100, 64).double().requires_grad_()
w = 1 / (1 + a[:, :, None] * ((p[:, :, None] - p.T[None]) ** 2)[:100])
cube, ours = (w * p.T).sum(2) / w.sum(2), torch.div(*tiled_sums(p[:100], a, p))
torch.testing.assert_close(*([out, *torch.autograd.grad(out.sin().sum(), [p, a])] for out in (ours, cube)))
"""


def test_copied_alone_it_gives_the_cubes_values_and_gradients(tmp_path):
    run_fix_alone("cluster_lstm", ALONE, tmp_path)


def test_the_originals_28_steps_peak_under_50_mib_where_the_cube_takes_over_4_gib():
    def peak(sums):
        with trace(plan=True) as memory:
            positions, sensitivity = (torch.rand(rows, 128, requires_grad=True) for rows in (384, 128))
            for _ in range(28):
                positions = torch.div(*sums(positions[:128], sensitivity, positions)).repeat(3, 1)
            positions.sum().backward()
        return memory.report.peak_tensor_bytes

    assert peak(fix.tiled_sums) < 50 * MiB
    assert peak(sums_from_cube) > 4 * GiB


@BOTH
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_operation_matches_the_cube_in_value_and_gradient(sums, dtype, monkeypatch):
    monkeypatch.setattr(fix, "_TILE", 2000)
    positions, sensitivity = (
        torch.randn(57, 7, dtype=dtype).requires_grad_(),
        torch.rand(19, 7, dtype=dtype).requires_grad_(),
    )
    ours, cube = (torch.div(*kind(positions[:19], 5 * sensitivity, positions)) for kind in (sums, sums_from_cube))
    torch.testing.assert_close(ours, cube)
    torch.testing.assert_close(
        *(torch.autograd.grad(out.sin().sum(), [positions, sensitivity]) for out in (ours, cube))
    )


@BOTH
def test_the_operation_passes_gradcheck_and_keeps_only_its_inputs(sums):
    inputs = [torch.rand(rows, 3, dtype=torch.float64, requires_grad=True) for rows in (4, 4, 9)]
    assert torch.autograd.gradcheck(sums, inputs)
    weighted, _ = sums(*inputs)
    assert [saved.shape for saved in weighted.grad_fn.saved_tensors] == [tensor.shape for tensor in inputs]
