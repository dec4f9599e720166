"""A training step at the original's size, 32 images of 3 × 50 × 200, with one change a row.

original       channels first, ReLU before the pooling, and the GRU across the batch
plain_fix      the GRU along the text. The memory cure itself is in validation, and costs a training step nothing
channels_last  torch's own advice for convolutions on the CPU, which is the peer
ours           a few images at a time, and pooling before the ReLU that does not keep its input

All but the original compute the same, and it does up to the GRU. This case has no compiled loop.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from benchmarks.contest import Contest
from ocr_crnn import CRNN, CTCLoss


class Original(nn.Module):
    def __init__(self, batch_first: bool = False) -> None:
        super().__init__()
        first, second = nn.Conv2d(3, 128, (3, 6), padding=1), nn.Conv2d(128, 64, (3, 6), padding=1)
        self.convolutions = nn.Sequential(first, nn.ReLU(), nn.MaxPool2d(2), second, nn.ReLU(), nn.MaxPool2d(2))
        self.project = nn.Sequential(nn.Linear(768, 64), nn.ReLU(), nn.Dropout(0.2))
        self.gru, self.classify = nn.GRU(64, 32, batch_first=batch_first, bidirectional=True), nn.Linear(64, 75)

    def forward(self, images: Tensor, widths: Tensor) -> tuple[Tensor, Tensor]:
        columns = self.project(self.convolutions(images).permute(0, 3, 1, 2).flatten(2))
        return self.classify(self.gru(columns)[0]).log_softmax(dim=2), torch.full_like(widths, columns.size(1))


def copy_weights(source: CRNN, target: Original) -> None:
    layers: list[nn.Module] = [*source.convolutions, source.project[0], source.classify]
    for mine, theirs in zip(
        layers, [target.convolutions[0], target.convolutions[3], target.project[0], target.classify], strict=True
    ):
        theirs.load_state_dict({"weight": mine.weight, "bias": mine.bias})
    rightward, leftward = (direction.state_dict() for direction in source.recurrent.children())
    target.gru.load_state_dict(rightward | {f"{name}_reverse": weight for name, weight in leftward.items()})


def contests(small: bool) -> Iterator[Contest]:
    torch.manual_seed(0)
    batch = 2 if small else 32
    images, widths = torch.randn(batch, 3, 50, 200), torch.full((batch,), 200)
    targets, lengths = torch.randint(1, 75, (batch, 5)), torch.full((batch,), 5)

    def step(model: nn.Module, bf16: bool = False) -> Callable[[int], None]:
        optimizer = torch.optim.Adam(model.train().parameters())

        def run(_: int) -> None:
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
                outputs = model(images, widths)
            CTCLoss()(*outputs, targets, lengths).mean().backward()
            optimizer.step()

        return run

    ours, plain, channels_last = CRNN(74).eval(), Original(batch_first=True).eval(), Original(batch_first=True).eval()
    channels_last.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    for model in (plain, channels_last):
        copy_weights(ours, model)
        torch.testing.assert_close(model(images, widths), ours(images, widths), rtol=1e-4, atol=1e-4)
    original = step(Original())
    entries = {"ours": step(ours), "channels_last": step(channels_last), "plain_fix": step(plain), "original": original}
    yield Contest("A training step in float32", entries, rounds=9, warm_up=2)
    if torch.ops.mkldnn._is_mkldnn_bf16_supported():
        entries = {"ours in bf16": step(CRNN(74), bf16=True), "original_against_bf16": original}
        yield Contest("The same with ours in bf16, which is not equal precision", entries, rounds=5, warm_up=2)
    else:
        print("This CPU has no bf16 instructions, so bf16 is not timed.")
