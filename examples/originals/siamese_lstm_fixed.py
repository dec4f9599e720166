"""Pooling over the real tokens, and a table that stays on the host."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

WORDS, BATCH = 1_500_000, 16
vectors = torch.randn(WORDS, 300)  # or np.memmap, which need not fit in RAM either
lstm = nn.LSTM(300, 300, 2, batch_first=True, dropout=0.05, bidirectional=True).cuda()
head = nn.Sequential(nn.Dropout(0.2), nn.Linear(600, 1500), nn.ReLU(), nn.Linear(1500, 1000), nn.ReLU()).cuda()
head.extend(nn.Sequential(nn.Linear(1000, 500), nn.ReLU(), nn.Linear(500, 5)).cuda())
optimizer = torch.optim.Adam([*lstm.parameters(), *head.parameters()])


def encode(tokens, lengths):
    packed = pack_padded_sequence(vectors[tokens].cuda(), lengths, batch_first=True, enforce_sorted=False)
    states, _ = pad_packed_sequence(lstm(packed)[0], batch_first=True, padding_value=-torch.inf)
    return head(states.amax(dim=1))


for _ in range(25_000):
    tokens, lengths = torch.randint(WORDS, (2 * BATCH, 20)), torch.randint(3, 21, (2 * BATCH,))
    distance = F.pairwise_distance(*encode(tokens, lengths).chunk(2))
    loss = torch.where(torch.rand_like(distance) < 0.5, distance, (2 - distance).relu()).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
