"""A CRNN whose validation sums loss tensors with gradients on. That cause is assumed: the post shows no loop."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class CRNN(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(3, 128, (3, 6), padding=1), nn.Conv2d(128, 64, (3, 6), padding=1)
        self.project = nn.Sequential(nn.Linear(768, 64), nn.ReLU(), nn.Dropout(0.2))
        self.gru, self.classify = nn.GRU(64, 32, bidirectional=True), nn.Linear(64, 75)

    def forward(self, images, targets):
        x = F.max_pool2d(F.relu(self.conv1(images)), 2)  # the culprit
        x = F.max_pool2d(F.relu(self.conv2(x)), 2)
        x = self.classify(self.gru(self.project(x.permute(0, 3, 1, 2).flatten(2)))[0])
        frames, lengths = [x.size(1)] * len(x), [targets.size(1)] * len(x)
        return F.ctc_loss(x.transpose(0, 1).log_softmax(2), targets, frames, lengths)


def loader(count):
    return DataLoader(TensorDataset(torch.rand(count, 3, 50, 200), torch.randint(1, 75, (count, 5))), batch_size=32)


model = CRNN().cuda()
optimizer = torch.optim.Adam(model.parameters(), foreach=False)
for epoch in range(200):
    model.train()
    for images, targets in loader(8640):
        optimizer.zero_grad()
        model(images.cuda(), targets.cuda()).backward()
        optimizer.step()
    model.eval()
    total = 0
    for images, targets in loader(960):
        total += model(images.cuda(), targets.cuda())
    print(f"epoch {epoch}: validation loss {total / 30:.3f}")
