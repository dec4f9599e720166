"""An encoder of BERT's size, at a batch size that a T4 cannot hold. The batch size is its optional argument."""

import sys

import torch
from torch import nn

batch_size = int(sys.argv[1]) if len(sys.argv) > 1 else 48
layer = nn.TransformerEncoderLayer(768, 12, 3072, batch_first=True)
model = nn.TransformerEncoder(layer, 12).cuda()
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(10_000):
    loss = model(torch.randn(batch_size, 512, 768, device="cuda")).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
