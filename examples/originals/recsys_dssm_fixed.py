"""The towers as sparse embedding bags, with a loss on logits."""

import torch
import torch.nn.functional as F
from torch import nn

USERS, KEYWORDS, BATCH = 1_300_000, 127_000, 256
device = "cuda" if torch.cuda.is_available() else "cpu"


class Tower(nn.Module):
    def __init__(self, inputs):
        super().__init__()
        self.bag = nn.EmbeddingBag(inputs, 256, mode="sum", sparse=True)
        self.bias, self.head = nn.Parameter(torch.zeros(256)), nn.Linear(256, 32)

    def forward(self, ids):
        return self.head((self.bag(ids) / ids.size(1) ** 0.5 + self.bias).relu())


users, keywords = Tower(KEYWORDS).to(device), Tower(USERS).to(device)
optimizers = [
    torch.optim.SparseAdam([users.bag.weight, keywords.bag.weight]),
    torch.optim.Adam([users.bias, keywords.bias, *users.head.parameters(), *keywords.head.parameters()]),
]

for _ in range(20_000):
    liked, likers = torch.randint(KEYWORDS, (BATCH, 20)), torch.randint(USERS, (BATCH, 50))
    logits = 10 * F.cosine_similarity(users(liked.to(device)), keywords(likers.to(device))) - 5
    F.binary_cross_entropy_with_logits(logits, torch.rand_like(logits).round()).backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
