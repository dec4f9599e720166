"""A training step at the original's size, 32 images of 3 × 50 × 200: the reference against the original's layout."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from benchmarks.contest import Contest
from ocr_crnn import CRNN, CTCLoss


class Original(nn.Module):
    """Channels first, ReLU before the pooling, and the GRU across the batch."""

    def __init__(self) -> None:
        super().__init__()
        first, second = nn.Conv2d(3, 128, (3, 6), padding=1), nn.Conv2d(128, 64, (3, 6), padding=1)
        self.convolutions = nn.Sequential(first, nn.ReLU(), nn.MaxPool2d(2), second, nn.ReLU(), nn.MaxPool2d(2))
        self.project = nn.Sequential(nn.Linear(768, 64), nn.ReLU(), nn.Dropout(0.2))
        self.gru, self.classify = nn.GRU(64, 32, bidirectional=True), nn.Linear(64, 75)

    def forward(self, images: Tensor, widths: Tensor) -> tuple[Tensor, Tensor]:
        columns = self.project(self.convolutions(images).permute(0, 3, 1, 2).flatten(2))
        return self.classify(self.gru(columns)[0]).log_softmax(dim=2), torch.full_like(widths, columns.size(1))


def contests(small: bool) -> Iterator[Contest]:
    torch.manual_seed(0)
    batch = 2 if small else 32
    images, widths = torch.randn(batch, 3, 50, 200), torch.full((batch,), 200)
    targets, lengths = torch.randint(1, 75, (batch, 5)), torch.full((batch,), 5)

    def step(model: nn.Module, bf16: bool = False) -> Callable[[int], None]:
        optimizer = torch.optim.Adam(model.parameters())

        def run(_: int) -> None:
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
                outputs = model(images, widths)
            CTCLoss()(*outputs, targets, lengths).mean().backward()
            optimizer.step()

        return run

    original = step(Original())
    yield Contest("A training step in float32", {"ours": step(CRNN(74)), "original": original}, rounds=9, warm_up=2)
    if torch.ops.mkldnn._is_mkldnn_bf16_supported():
        entries = {"ours in bf16": step(CRNN(74), bf16=True), "original_against_bf16": original}
        yield Contest("The same with ours in bf16, which is not equal precision", entries, rounds=5, warm_up=2)
    else:
        print("This CPU has no bf16 instructions, so bf16 is not timed.")
