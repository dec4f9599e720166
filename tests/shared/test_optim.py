from copy import deepcopy
from functools import partial

import pytest
import torch
from torch import nn

from oomkit.training import Schedule, SplitOptimizer
from oomkit.training.gradients import clip_gradients

BAGS = torch.tensor([[1, 1, 2], [1, 3, 3]])


def network(sparse):
    torch.manual_seed(0)
    return nn.Sequential(nn.EmbeddingBag(5, 4, mode="sum", sparse=sparse), nn.Linear(4, 1))


@pytest.mark.parametrize("by_value", [False, True])
def test_clipping_sparse_gradients_matches_torch_on_a_dense_twin(by_value):
    sparse, dense = network(True), network(False)
    for model in (sparse, dense):
        model(BAGS).square().sum().backward()
    clip_gradients(sparse, 0.1, by_value)
    (nn.utils.clip_grad_value_ if by_value else nn.utils.clip_grad_norm_)(dense.parameters(), 0.1)
    for ours, theirs in zip(sparse.parameters(), dense.parameters(), strict=True):
        torch.testing.assert_close(ours.grad.to_dense(), theirs.grad)


def test_a_loaded_optimizer_keeps_its_state_and_still_follows_the_learning_rate():
    make = partial(SplitOptimizer, sparse=torch.optim.SparseAdam, dense=torch.optim.Adam)

    def step(model, optimizer, lr):
        for group in optimizer.param_groups:
            group["lr"] = lr
        optimizer.zero_grad()
        optimizer.step(lambda: model(BAGS).square().sum().backward())

    step(first := network(True), unbroken := make(first), 0.1)
    resumed = make(second := deepcopy(first))
    resumed.load_state_dict(deepcopy(unbroken.state_dict()))
    step(first, unbroken, 0.5)
    step(second, resumed, 0.5)
    torch.testing.assert_close(second.state_dict(), first.state_dict(), rtol=0, atol=0)


def test_the_schedule_rises_holds_and_falls():
    factors = [Schedule(warmup=0.2, decay=0.4).factor(step, 10) for step in range(10)]
    assert factors == [0.5, 1, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25]
