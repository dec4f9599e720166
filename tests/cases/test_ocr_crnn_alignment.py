from pathlib import Path

import matplotlib
import numpy as np
import pytest
import torch
from helpers import train
from PIL import Image, ImageDraw, ImageFont

from ocr_crnn import CRNN, LineReader, ResidualCRNN
from ocr_crnn.io.assets import Assets
from ocr_crnn.io.images import prepare
from ocr_crnn.io.padding import stack
from ocr_crnn.tuned.flat_start import flat_start_loss, inked_frames

FONT = ImageFont.truetype(
    Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"), 22, layout_engine=ImageFont.Layout.BASIC
)
HEBREW = "אבגדהוזחטיכלמנסעפצקרשת"
LATIN = "abcdefghijklmnopqrstuvwxyz"
TUNED = "case=ocr_crnn", "recipe=tuned"


def draw(shown: str, width: int, left: float) -> Image.Image:
    image = Image.new("L", (width, 32), 255)
    ImageDraw.Draw(image).text((left, 2), shown, font=FONT, fill=0)
    return image


def write_lines_with_margins(folder: Path, letters: str, width: int, before: float) -> Path:
    """Draw 600 lines of two words and a number, with the share `before` of the spare width on their left."""
    folder.mkdir()
    rng = np.random.default_rng(0)
    for index in range(600):
        first, second = ("".join(rng.choice(list(letters), rng.integers(3, 6))) for _ in range(2))
        number = rng.integers(10, 1000)
        text = f"{first} {second} {number}"
        shown = f"{number} {second[::-1]} {first[::-1]}" if letters == HEBREW else text
        spare = width - 8 - FONT.getlength(shown)
        draw(shown, width, 4 + before * spare).save(folder / f"{index}.png")
        (folder / f"{index}.gt.txt").write_text(text, "utf-8")
    return folder


def test_a_flat_start_spreads_each_label_over_its_ink_and_leaves_the_padding_out():
    inked = torch.tensor([[0, 1, 1, 0, 1, 1, 0], [0, 0, 1, 1, 1, 0, 0], [0] * 7]).bool()
    targets = torch.tensor([[2, 1], [3, 0], [1, 2]])
    log_probs = torch.zeros(3, 7, 4, requires_grad=True)
    flat_start_loss(log_probs, torch.tensor([7, 5, 3]), targets, torch.tensor([2, 1, 2]), inked).sum().backward()
    taught = [line.nonzero()[:, 1].tolist() for line in log_probs.grad]
    assert taught == [[0, 2, 2, 0, 1, 1, 0], [0, 0, 3, 3, 3], [0, 0, 0]]


@pytest.mark.parametrize("kind", [CRNN, ResidualCRNN])
@pytest.mark.parametrize("left", [4, 100, 200])
@pytest.mark.parametrize("is_worn", [False, True], ids=["clean", "ruled and noisy"])
def test_ink_is_found_at_the_text_and_not_in_the_margins(kind, left, is_worn):
    pixels = prepare(draw("number", 300, left), 32, 1)
    if is_worn:
        pixels[28] = 1
        pixels += np.random.default_rng(0).normal(0, 0.08, pixels.shape)
    images, widths = stack([pixels, np.ones((32, 400, 1), np.float32)])
    log_probs, frames = kind(5, 1, 32)(images, widths)
    inked = inked_frames(images, widths, frames, log_probs.size(1))[0]
    found = 150 + 4 * (inked.nonzero() + 0.5 - frames[0] / 2)  # in pixels: the frames are centred on the image
    length = FONT.getlength("number")
    assert found.min() == pytest.approx(left, abs=12)
    assert found.max() == pytest.approx(left + length, abs=12)
    assert 4 * len(found) > 0.8 * length


@pytest.mark.parametrize(("easing", "is_used"), [(1, True), (0, False)])
def test_the_flat_start_acts_only_while_easing(tmp_path, easing, is_used):
    settings = *TUNED, f"task.easing={easing}", "trainer.max_steps=3"
    on, off = (train(tmp_path / flag, *settings, f"task.flat_start={flag}")["metrics"] for flag in ("true", "false"))
    assert (on["val_loss"] != off["val_loss"]) == is_used


def test_a_run_that_reads_only_a_part_of_each_line_gets_advice():
    task = LineReader(Assets(["a"], 32, 1, False))
    assert "plateau" in task.why_unfinished({"cer": 0.9})
    assert "task.flat_start=true" in task.why_unfinished({"cer": 0.24})
    assert task.why_unfinished({"cer": 0.05}) is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("letters", "width", "before", "seed"),
    [
        *(pytest.param(HEBREW, 220, 0, seed, id=f"hebrew at the left, seed {seed}") for seed in range(3)),
        pytest.param(LATIN, 300, 1, 0, id="latin at the right"),
        pytest.param(LATIN, 380, 0.5, 0, id="latin in the centre"),
    ],
)
def test_lines_with_blank_margins_are_learnt(tmp_path, letters, width, before, seed):
    lines = write_lines_with_margins(tmp_path / "lines", letters, width, before)
    # A third of the recipe's epochs, with as many steps of easing.
    settings = f"data.train={lines}", f"seed={seed}", "trainer.max_epochs=8", "task.easing=0.3"
    assert train(tmp_path / "run", *TUNED, *settings)["metrics"]["val_cer"] < 0.02
