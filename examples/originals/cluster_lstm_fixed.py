"""The average over neighbours, recomputed in the backward pass, and validation under no_grad."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

HIDDEN = 128


def average(own, sensitivity, neighbours):
    w = 1 / (1 + sensitivity[:, None] * (own[:, None] - neighbours) ** 2)
    return (w * neighbours).sum(1) / w.sum(1)


class ClusterLSTM(nn.Module):
    def __init__(self):
        super().__init__()
        self.gates, self.classify = nn.Linear(28 + HIDDEN, 5 * HIDDEN), nn.Linear(HIDDEN, 10)

    def forward(self, sequences):
        h = c = sequences.new_zeros(len(sequences), HIDDEN)
        for x in sequences.unbind(1):
            i, f, g, o, a = self.gates(torch.cat([x, h], 1)).chunk(5, 1)
            new_c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            p = torch.cat([new_c.tanh(), h, c])
            h, c = o.sigmoid() * checkpoint(average, p[: len(x)], a.relu(), p, use_reentrant=False), new_c
        return self.classify(h)


x, y = torch.rand(12_800, 28, 28), torch.randint(10, (12_800,))
model = ClusterLSTM().cuda()
optimizer = torch.optim.Adam(model.parameters(), foreach=False)
for epoch in range(10):
    model.train()
    for rows in torch.randperm(10_240).split(128):
        optimizer.zero_grad()
        F.cross_entropy(model(x[rows].cuda()), y[rows].cuda()).backward()
        optimizer.step()
    model.eval()
    correct = 0
    with torch.no_grad():
        for rows in torch.arange(10_240, 12_800).split(256):
            correct += (model(x[rows].cuda()).argmax(1).cpu() == y[rows]).sum().item()
    print(f"epoch {epoch}: {correct} of 2560 correct")
