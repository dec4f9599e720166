"""fix.py, as someone who copies it meets it."""

import pytest
import torch
from helpers import run_fix_alone
from torch import nn

from oomkit.memory import trace
from recsys_dssm.fix import Bags, RowwiseAdagrad, SparseBag

ALONE = """
from fix import Bags, RowwiseAdagrad, SparseBag

bag, linear = SparseBag(5, 4), torch.nn.Linear(5, 4, bias=False)
linear.load_state_dict({"weight": bag.weight.T})
# A repeated id, an empty bag, an id in two bags, and two ids in none.
bags = Bags(torch.tensor([1, 1, 2, 1, 3, 3]), torch.tensor([0, 3, 3, 6]), torch.tensor([0.5, 1, 2, 3, -1, 0.25]))
rows = torch.tensor([[0, 1.5, 2, 0, 0], [0, 0, 0, 0, 0], [0, 3, 0, -0.75, 0]])
optimizer, squares = RowwiseAdagrad(bag.parameters(), lr=0.1), torch.zeros(5)
for target in torch.randn(3, 3, 4):
    optimizer.zero_grad()
    linear.zero_grad()
    torch.testing.assert_close(bag(bags), linear(rows))
    for hidden in (bag(bags), linear(rows)):
        (hidden - target).square().sum().backward()
    torch.testing.assert_close(bag.weight.grad.to_dense(), linear.weight.grad.T)
    optimizer.step()
    squares += linear.weight.grad.square().mean(dim=0)
    linear.weight.data -= 0.1 * linear.weight.grad / (squares.sqrt() + 1e-10)
    torch.testing.assert_close(bag.weight, linear.weight.T)
"""


def test_copied_alone_it_gives_the_linear_layers_values_and_gradients_and_adagrads_steps(tmp_path):
    run_fix_alone("recsys_dssm", ALONE, tmp_path)


def test_at_the_originals_size_it_peaks_at_about_its_weights_where_linear_and_adam_take_six_times_that():
    users, ids = 1_300_000, torch.randint(1_300_000, (256, 50))

    def peak(layer, optimizer, batch):
        with trace(plan=True) as memory:
            optimizer = optimizer((layer := layer(users, 256)).parameters())
            for _ in range(2):
                optimizer.zero_grad()
                layer(batch()).sum().backward()
                optimizer.step()
        return memory.report.peak_tensor_bytes / (users * 256 * 4)

    bags = Bags(ids.flatten(), torch.arange(0, ids.numel() + 1, 50), torch.ones(ids.numel()))
    assert 1 < peak(SparseBag, RowwiseAdagrad, lambda: bags) < 1.06
    assert peak(nn.Linear, torch.optim.Adam, lambda: torch.zeros(256, users).scatter_(1, ids, 1.0)) > 6


def test_a_dense_gradient_is_refused():
    (layer := nn.Linear(2, 2))(torch.ones(2)).sum().backward()
    with pytest.raises(TypeError, match="sparse gradients only"):
        RowwiseAdagrad(layer.parameters()).step()
