"""A siamese LSTM whose 300 time steps are flattened into a Linear layer, over a table held on the device."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

WORDS, STEPS = 1_500_000, 300
device = torch.device("cuda")


class Siamese(nn.Module):
    def __init__(self, vectors):
        super().__init__()
        self.embedding = nn.Embedding.from_pretrained(vectors, padding_idx=2)
        self.lstm = nn.LSTM(300, 300, 2, batch_first=True, dropout=0.05, bidirectional=True)
        self.head = nn.Sequential(
            nn.Dropout(0.2),
            nn.Linear(STEPS * 600, 1500),  # the culprit
            *(nn.ReLU(), nn.Linear(1500, 1000), nn.ReLU(), nn.Linear(1000, 500), nn.ReLU(), nn.Linear(500, 5)),
        )

    def forward(self, tokens):
        return self.head(self.lstm(self.embedding(tokens))[0].flatten(1))


model = Siamese(torch.randn(WORDS, 300)).to(device)
optimizer = torch.optim.Adam(model.parameters(), foreach=False)
pairs = TensorDataset(*torch.randint(WORDS, (2, 5000, STEPS)), torch.randint(2, (5000,)))

for _ in range(10):
    for batch in DataLoader(pairs, batch_size=2, shuffle=True):
        first, second, dissimilar = (tensor.to(device) for tensor in batch)
        distance = F.pairwise_distance(model(first), model(second))
        loss = ((1 - dissimilar) * distance**2 + dissimilar * (2 - distance).clamp(min=0) ** 2).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
