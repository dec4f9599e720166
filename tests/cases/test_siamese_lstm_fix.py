"""fix.py, as someone who copies it meets it."""

import pytest
import torch
from helpers import run_fix_alone
from torch import nn

from oomkit.memory import trace
from siamese_lstm.fix import MaskedBiLSTM, masked_max, real_steps

ALONE = """
from fix import MaskedBiLSTM, masked_max, real_steps

original, ours = torch.nn.LSTM(4, 5, 2, batch_first=True, bidirectional=True), MaskedBiLSTM(4, 5, 2)
for layers, suffix in ((ours.onward, ""), (ours.backward, "_reverse")):
    for n, layer in enumerate(layers):
        layer.load_state_dict({name: getattr(original, f"{name[:-1]}{n}{suffix}") for name in layer.state_dict()})
words, lengths = torch.randn(3, 9, 4, requires_grad=True), torch.tensor([6, 1, 9])
pooled = masked_max(ours(words, lengths), real_steps(lengths, 9))
alone = torch.stack([original(text[:length])[0].amax(0) for text, length in zip(words, lengths)])
torch.testing.assert_close(*([out, *torch.autograd.grad(out.sin().sum(), words)] for out in (pooled, alone)))
"""


def test_copied_alone_it_pools_what_the_originals_lstm_gives_for_each_text_without_padding(tmp_path):
    run_fix_alone("siamese_lstm", ALONE, tmp_path)


def peak(features, lstm, width):
    with trace() as memory:
        head = nn.Linear(width, 1500)
        optimizer = torch.optim.Adam([*lstm.parameters(), *head.parameters()], foreach=False)
        head(features()).sum().backward()
        optimizer.step()
    return memory.report.peak_tensor_bytes


def test_flattening_costs_six_copies_of_a_wide_layer_and_pooling_under_a_twentieth_of_that():
    words, lengths = torch.randn(4, 300, 8), torch.tensor([300, 7, 12, 30])
    original, ours = nn.LSTM(8, 8, 2, batch_first=True, bidirectional=True), MaskedBiLSTM(8, 8, 2)
    flattened = peak(lambda: original(words)[0].flatten(1), original, 300 * 16)
    pooled = peak(lambda: masked_max(ours(words, lengths), real_steps(lengths, 300)), ours, 16)
    assert flattened == pytest.approx(6 * 4 * 300 * 16 * 1500, rel=0.05)  # with its gradient, moments and temporaries
    assert pooled < flattened / 20
