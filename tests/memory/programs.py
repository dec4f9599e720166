"""Small programs that other memory tools get wrong. Each returns a function that takes one training step."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence


def stepper(optimizer, loss):
    def step():
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    return step


def sparse_gradients():
    bag = nn.EmbeddingBag(50_000, 64, mode="sum", sparse=True)
    return stepper(
        torch.optim.SparseAdam(bag.parameters()), lambda: bag(torch.randint(50_000, (512, 20))).square().mean()
    )


def frozen_weights():
    model = nn.Sequential(nn.Embedding(12_500, 128).requires_grad_(False), nn.Linear(128, 256))
    return stepper(
        torch.optim.Adam(model[1].parameters()), lambda: model(torch.randint(12_500, (2048,))).square().mean()
    )


def module_called_twice():
    model = nn.Sequential(nn.Linear(128, 512), nn.Tanh(), nn.Linear(512, 128))
    return stepper(torch.optim.Adam(model.parameters()), lambda: model(model(torch.randn(1024, 128))).square().mean())


def packed_sequences():
    lstm = nn.LSTM(64, 128, bidirectional=True)
    lengths = torch.arange(256) % 6 + 1

    def loss():
        return lstm(pack_padded_sequence(torch.randn(6, 256, 64), lengths, enforce_sorted=False))[0].data.mean()

    return stepper(torch.optim.Adam(lstm.parameters()), loss)


def ctc():
    head = nn.Linear(64, 200)
    targets = torch.randint(1, 200, (64, 20))
    frames = torch.full((64,), 100)
    lengths = torch.full((64,), 20)

    def loss():
        return F.ctc_loss(head(torch.randn(100, 64, 64)).log_softmax(-1), targets, frames, lengths)

    return stepper(torch.optim.SGD(head.parameters(), 0.1), loss)


def fused_lstm():
    lstm = nn.LSTM(128, 256, num_layers=2)
    return stepper(torch.optim.Adam(lstm.parameters()), lambda: lstm(torch.randn(16, 64, 128))[0].mean())


def transformer():
    layer = nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
    return stepper(torch.optim.AdamW(layer.parameters(), foreach=True), lambda: layer(torch.randn(8, 256, 128)).mean())


def convolutions():
    model = nn.Sequential(nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU(True), nn.MaxPool2d(2), nn.Conv2d(32, 32, 3))
    model.to(memory_format=torch.channels_last)
    return stepper(torch.optim.SGD(model.parameters(), 0.1, 0.9), lambda: model(torch.randn(16, 3, 64, 64)).mean())


HARD_TO_COUNT = [sparse_gradients, frozen_weights, module_called_twice, packed_sequences, ctc]
ALL = [*HARD_TO_COUNT, fused_lstm, transformer, convolutions]
