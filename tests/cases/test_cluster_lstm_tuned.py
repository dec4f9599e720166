"""The tuned recipe's network and augmentations, and its lead over the reference on many kinds of sequences."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import figure, matrix, train, weights
from hypothesis import given
from hypothesis import strategies as st

import oomkit
from cluster_lstm import ClusterLSTM
from cluster_lstm.model import real_steps
from cluster_lstm.tuned import ResidualClusterLSTM
from cluster_lstm.tuned.augment import mix, warp

LENGTHS = st.lists(st.integers(1, 40), min_size=1, max_size=5).map(torch.tensor)


def padded(values, lengths):
    return values * real_steps(lengths, values.size(1))[..., None]


@given(LENGTHS, st.sampled_from([4, 8, 30]))
def test_a_sequence_gets_the_same_result_alone_and_padded_however_often_it_is_halved(lengths, typical):
    torch.manual_seed(0)
    options = {"stored_neighbours": True, "convolution": 3, "pooled": True, "cell_steps": 4}
    network = ResidualClusterLSTM(2, 3, 6, **options)
    network.adapt_to(typical)
    for weight in network.blocks.parameters():
        weight.data.normal_()
    inputs = padded(torch.randn(len(lengths), lengths.max(), 2), lengths)
    network(inputs, lengths).sum().backward()
    assert all(weight.grad.isfinite().all() for weight in network.parameters())
    together = network.eval()(inputs, lengths)
    torch.testing.assert_close(together[:1], network(inputs[:1, : lengths[0]], lengths[:1]), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("steps", "read"), [(1, 1), (32, 32), (33, 17), (1460, 23)])
def test_the_cell_reads_at_most_32_steps_of_a_typical_sequence(steps, read):
    network, calls = ResidualClusterLSTM(1, 2, 4, convolution=3), []
    network.adapt_to(steps)
    network.from_hidden.register_forward_hook(lambda *call: calls.append(call))
    network(torch.randn(2, steps, 1), torch.tensor([steps, steps]))
    assert len(calls) == read


def test_new_blocks_leave_the_result_of_weights_trained_without_them():
    earlier, network = (kind(2, 3, 6, convolution=3) for kind in (ClusterLSTM, ResidualClusterLSTM))
    network.load_state_dict(earlier.state_dict(), strict=False)
    batch = torch.randn(4, 9, 2), torch.full((4,), 9)
    torch.testing.assert_close(network(*batch), earlier(*batch))


@given(LENGTHS, st.integers(0, 99))
def test_a_warp_keeps_order_and_padding_and_moves_no_step_beyond_its_reach(lengths, seed):
    torch.manual_seed(seed)
    clock = padded(torch.arange(1.0, 41).expand(len(lengths), -1)[..., None], lengths)
    warped = warp(clock, lengths, 0.1)
    assert torch.equal(warped > 0, clock > 0)
    assert ((warped - clock).abs() <= 0.1 * lengths[:, None, None] + 1e-4).all()
    assert (warped.diff(dim=1)[clock[:, 1:] > 0] >= 0).all()


@given(LENGTHS, st.integers(0, 99))
def test_mixup_blends_every_real_step_as_it_blends_the_label(lengths, seed):
    torch.manual_seed(seed)
    labels = torch.eye(len(lengths))
    mixed, targets = mix(padded(labels[:, None].expand(-1, 40, -1), lengths), lengths, labels, 1.0)
    torch.testing.assert_close(mixed, padded(targets[:, None].expand(-1, 40, -1), lengths))
    assert (targets.diagonal() >= 0.5).all()
    assert len(lengths) == 1 or (targets.diagonal() < 1).all()


@pytest.mark.parametrize("cue", matrix(("height", "time"), "time"))
def test_a_run_warps_unless_the_class_lies_in_the_time_of_an_event(tmp_path, cue):
    rng, y = np.random.default_rng(0), np.arange(300) % 3
    centres, heights = 20 + y[:, None, None], 1  # of a bump in each feature
    if cue == "height":
        centres = rng.uniform(10, 30, (300, 1, 1)) + rng.uniform(-2, 2, (300, 1, 4))
        heights = 1 + 0.3 * y[:, None, None]
    x = heights * np.exp(-(((np.arange(40)[:, None] - centres) / 2) ** 2))
    np.savez(tmp_path / "bumps.npz", x=x + rng.normal(0, 0.01, x.shape), y=y)
    settings = "case=cluster_lstm", "recipe=tuned", f"data.train={tmp_path / 'bumps.npz'}", "model.hidden=8"
    train(run := tmp_path / "run", *settings, "trainer.max_steps=1")
    train(run, f"resume={run}", "trainer.max_steps=2")
    assert weights(run, "last.ckpt")["warps"] == (cue == "height")
    assert oomkit.load(run).model.halvings == 1


def archive_set(name):
    """A set's folder in aeon or sktime, installed or unpacked into a folder on PYTHONPATH. Neither is imported."""
    for spec in filter(None, map(find_spec, ("aeon", "sktime"))):
        for package in spec.submodule_search_locations:
            if (folder := Path(package, "datasets", "data", name)).is_dir():
                return folder
    return pytest.skip(f"{name} comes with aeon: pip install --no-deps aeon")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ItalyPowerDemand", "BasicMotions", "GunPoint", "PickupGestureWiimoteZ", "ArrowHead"])
def test_over_three_seeds_tuned_is_not_below_reference_by_more_than_their_spread(tmp_path, name):
    folder = archive_set(name)
    files = f"data.train={folder / name}_TRAIN.ts", f"data.test={folder / name}_TEST.ts"
    scores = {"reference": [], "tuned": []}
    for recipe, accuracies in scores.items():
        for seed in range(3):
            settings = "case=cluster_lstm", f"recipe={recipe}", f"seed={seed}", *files
            result = train(tmp_path / f"{recipe}{seed}", *settings)
            accuracies.append(result["metrics"]["test_accuracy"])
            figure("sequences", name, f"{recipe} seed {seed}", accuracies[-1])
    spread = max(np.std(accuracies, ddof=1) for accuracies in scores.values())
    assert np.mean(scores["tuned"]) >= np.mean(scores["reference"]) - spread
