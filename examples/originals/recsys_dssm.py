"""Two towers over clicks, with each user and keyword as a dense multi-hot row."""

import torch
import torch.nn.functional as F
from torch import nn

USERS, KEYWORDS, BATCH = 1_300_000, 127_000, 256
device = "cuda" if torch.cuda.is_available() else "cpu"


def tower(inputs):
    first = nn.Linear(inputs, 256)  # the culprit
    return nn.Sequential(first, nn.ReLU(), nn.Linear(256, 32), nn.ReLU())


def multi_hot(width, ids_per_row):
    rows = torch.zeros(BATCH, width, dtype=torch.float64, device=device)
    return rows.scatter_(1, torch.randint(width, (BATCH, ids_per_row), device=device), 1.0).float()


towers = nn.ModuleList([tower(KEYWORDS), tower(USERS)]).to(device)
optimizer = torch.optim.Adam(towers.parameters(), foreach=False)

for step in range(20_000):
    clicked = torch.randint(2, (BATCH,), device=device)
    user, keyword = towers[0](multi_hot(KEYWORDS, 20)), towers[1](multi_hot(USERS, 50))
    score = F.cosine_similarity(user, keyword, eps=1e-6).clamp(1e-6, 1)
    loss = -(clicked * score.log() + (1 - clicked) * (1 - score).log()).sum()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 1000 == 0:
        print(f"step {step}: loss {loss.item():.3f}")
