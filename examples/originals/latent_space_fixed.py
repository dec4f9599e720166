"""Minibatches of edges and of sampled pairs, each weighted by how many it stands for."""

import torch
import torch.nn.functional as F

N, BATCH = 25_059, 16_384
edges = torch.randint(N, (2, 120_000)).cuda()
Z = torch.randn(N, 2).cuda().requires_grad_()
b = torch.zeros(1).cuda().requires_grad_()
optimizer = torch.optim.Adam([Z, b], lr=0.1)


def logits(i, j):
    return b - ((Z[i] - Z[j]).square().sum(1) + 1e-4).sqrt()


for _ in range(10_000):
    i = torch.randint(N, (BATCH,), device="cuda")
    j = (i + torch.randint_like(i, 1, N)) % N
    chosen = edges[:, torch.randint(edges.size(1), (BATCH,), device="cuda")]
    loss = N * (N - 1) * F.softplus(logits(i, j)).mean() - 2 * edges.size(1) * logits(*chosen).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
