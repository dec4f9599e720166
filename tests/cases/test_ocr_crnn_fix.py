"""fix.py, as someone who copies it meets it."""

import pytest
import torch
import torch.nn.functional as F
from helpers import run_fix_alone

from benchmarks.time_ocr_crnn import Original
from ocr_crnn.fix import validate
from oomkit.memory import trace
from oomkit.support.units import GiB

ALONE = """
from fix import validate

class Reader(torch.nn.Linear):
    def forward(self, columns, widths):
        return super().forward(torch.nn.functional.dropout(columns, 0.5, self.training)).log_softmax(2), widths

model, columns, widths = Reader(4, 6), torch.randn(3, 9, 4), torch.tensor([9, 4, 6])
targets, lengths = torch.tensor([[1, 2, 2], [3, 5, 5], [4, 1, 5]]), torch.tensor([3, 1, 2])
ours = validate(model, zip(*(tensor.split(2) for tensor in (columns, widths, targets, lengths))))
alone = [
    torch.nn.functional.ctc_loss(model.eval()(line[None, :width], width)[0][0], text[:length], width, length)
    for line, width, text, length in zip(columns, widths, targets, lengths)
]
torch.testing.assert_close(torch.tensor(ours), sum(alone) / 3)
"""
BATCH = torch.randn(2, 3, 50, 200), torch.tensor([200, 200]), torch.arange(1, 11).view(2, 5), torch.tensor([5, 5])


def test_copied_alone_it_gives_the_mean_of_each_lines_loss_without_padding_or_dropout(tmp_path):
    run_fix_alone("ocr_crnn", ALONE, tmp_path)


def as_the_original(model, batches):
    total = 0
    for images, widths, targets, _ in batches:
        log_probs, frames = model(images, widths)
        total += F.ctc_loss(log_probs.transpose(0, 1), targets, frames, torch.full_like(frames, targets.size(1)))
    return total.item() / len(batches)


def test_it_gives_the_originals_loss_and_its_peak_does_not_grow_by_a_graph_a_batch():
    model, losses, peaks = Original().eval(), [], []
    for loop, count in ((as_the_original, 2), (as_the_original, 6), (validate, 2), (validate, 6)):
        with trace() as memory:
            losses.append(loop(model, [BATCH] * count))
        peaks.append(memory.report.peak_tensor_bytes)
    assert losses == pytest.approx([losses[0]] * 4)
    assert (peaks[1] - peaks[0]) / 4 == pytest.approx(0.3 * GiB * 2 / 32, rel=0.1)
    assert peaks[3] == peaks[2] < peaks[0]


def test_each_layer_is_left_in_the_mode_that_it_had():
    model = Original()
    model.gru.eval()
    validate(model, [BATCH])
    assert (model.training, model.project[2].training, model.gru.training) == (True, True, False)


def test_a_spent_iterator_is_refused():
    with pytest.raises(ValueError, match="no batches"):
        validate(Original(), iter([]))
