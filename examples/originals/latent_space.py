"""A latent distance model, fitted to a dense adjacency matrix over all pairs at once."""

import torch

N = 25_059
edges = torch.randint(N, (2, 120_000))
Y = torch.zeros(N, N).cuda()
Y[edges[0], edges[1]] = Y[edges[1], edges[0]] = 1
Z = torch.randn(N, 2).cuda().requires_grad_()
b = torch.zeros(1).cuda().requires_grad_()


def negative_log_likelihood():
    difference = Z.unsqueeze(1).expand(N, N, 2) - Z.unsqueeze(0).expand(N, N, 2)  # the culprit
    logits = b - torch.sqrt((difference**2).sum(2) + 1e-4)
    terms = Y * torch.log(torch.sigmoid(logits)) + (1 - Y) * torch.log(torch.sigmoid(-logits))
    return -(terms * (1 - torch.eye(N).cuda())).sum()


for _ in range(10_000):
    loss = negative_log_likelihood()
    loss.backward(retain_graph=True)
    for weight in (Z, b):
        weight.data -= 1e-3 * weight.grad
        weight.grad.zero_()
