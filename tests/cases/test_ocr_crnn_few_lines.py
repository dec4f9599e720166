import csv
import difflib
import re
from collections import Counter
from pathlib import Path

import matplotlib
import numpy as np
import pytest
import torch
from helpers import REAL_DATA, figure, needs_real_data, predict, train, write_lines
from hypothesis import given
from hypothesis import strategies as st
from torchmetrics.functional.text import char_error_rate

from ocr_crnn import greedy_decode
from ocr_crnn.io.direction import places_in, to_logical, to_visual
from ocr_crnn.io.files import list_labelled
from ocr_crnn.io.fonts import find_fonts
from ocr_crnn.io.images import frames_needed, frames_of
from ocr_crnn.io.render import Renderer
from ocr_crnn.scoring.decode import symbol_confidences
from ocr_crnn.tuned.few_lines import FewTextLines
from oomkit.cli import main
from oomkit.data.reader import ReadOptions
from oomkit.training.metrics import auc

FONTS = Path(matplotlib.get_data_path(), "fonts", "ttf")
TUNED = "case=ocr_crnn", "recipe=tuned"


def test_a_font_draws_only_the_symbols_that_it_has():
    fonts = {Path(font.path).stem: font for font in find_fonts(None, Counter("abc abc ж猫"))}
    assert fonts["DejaVuSans"].symbols == set("abc ж") and fonts["cmr10"].symbols == set("abc ")
    assert not {"cmex10", "cmsy10", "LastResortHE-Regular"} & fonts.keys()  # they have other shapes in those places
    renderer, rng = Renderer([fonts["cmr10"]], ["abc жж 猫 cab"], [], True), np.random.default_rng(0)
    assert set("".join(renderer.line(12, True, rng)[1] for _ in range(20))) == set("abc ")


def test_held_out_texts_are_never_rendered():
    held_out = ["0", "11", "01", "10 10 10 10"]
    renderer = Renderer(find_fonts(FONTS / "cmtt10.ttf", Counter("01")), ["10", "1", "00", "0"], held_out, True)
    rng = np.random.default_rng(0)
    texts = {renderer.line(length, True, rng)[1] for length in [1, 2, 14] * 60}
    assert {"1", "00", "10"} < texts and not texts & set(held_out) and not any(held_out[-1] in text for text in texts)


def test_rendered_lines_come_before_and_beside_the_real_ones_and_validation_is_real(tmp_path):
    labels = [f"{number}x{number * 7}" for number in range(10, 30)]
    (tmp_path / "more.txt").write_text("é猫\n")
    settings = {"epoch_lines": 200, "rendered_lines": 50, "render_text": tmp_path / "more.txt", "channels": 1}
    data = FewTextLines(write_lines(tmp_path / "scans", labels), val_fraction=0.05, **settings)
    data.setup()
    batches = list(data.train_dataloader())
    real = np.array([text in labels for batch in batches for text in batch.texts])
    assert len(real) == 190 and not real[:50].any() and 0.3 < real[56:].mean() < 0.7
    assert "é" in data.assets.alphabet and "猫" not in data.assets.alphabet
    assert all(
        frames_of(width) >= frames_needed(text)
        for one in batches
        for width, text in zip(one.widths, one.texts, strict=True)
    )
    (held_out,) = next(iter(data.val_dataloader())).texts
    assert held_out in labels and not any(held_out in batch.texts for batch in batches)


def test_a_run_on_the_plateau_goes_on_unless_its_length_was_chosen(tmp_path, notes):
    settings = (
        *TUNED,
        "optimizer.lr=1e-9",
        "trainer.limit_train_batches=1",
        "trainer.limit_val_batches=1",
        "task.overtime_at=2",
    )
    assert train(tmp_path / "own", *settings, "trainer.max_epochs=2")["metrics"]["steps"] == 4
    assert train(tmp_path / "own", f"resume={tmp_path / 'own'}")["metrics"]["steps"] == 4
    assert train(tmp_path / "chosen", *settings, "trainer.max_epochs=1")["metrics"]["steps"] == 1
    assert any("still on CTC's plateau. Go on with resume=" in note for note in notes)


def test_each_symbol_has_the_peak_of_its_own_frames():
    chances = torch.tensor(
        [[0.1, 0.6, 0.3], [0.1, 0.8, 0.1], [0.9, 0.05, 0.05], [0.2, 0.5, 0.3], [0, 0.3, 0.7], [0, 1, 0]]
    )
    given = chances.log()[None], torch.tensor([5])
    assert greedy_decode(*given)[0] == [[1, 1, 2]]
    assert symbol_confidences(*given) == [pytest.approx([0.8, 0.5, 0.7])]


@given(st.text("אבג ab12(", max_size=20))
def test_each_character_is_traced_to_where_it_is_printed(shown):
    text = to_logical(shown.strip())
    places = places_in(shown, text)
    assert len(set(places)) == len(text) and sorted(shown[place] for place in places) == sorted(text)


def test_the_confidences_of_right_to_left_text_are_in_its_logical_order():
    assert places_in(to_visual("אבא 121"), "אבא 121") == [6, 5, 4, 3, 0, 1, 2]


def test_allow_limits_the_symbols_and_characters_gives_each_a_confidence(tmp_path):
    folder, run = write_lines(tmp_path / "scans", ["<b>01", "10&a", "a1b0", "<b>10"]), tmp_path / "run"
    train(run, *TUNED, f"data.train={folder}", "data.sanity_checks=false", "trainer.max_steps=1", "optimizer.lr=1e-9")
    free = predict(run, tmp_path / "free.jsonl", f"input={folder}", "characters=true")
    assert set("".join(row["text"] for row in free)) - set("01")
    assert [len(row["confidences"]) for row in free] == [len(row["text"]) for row in free]
    assert (
        main(
            ["predict", f"run={run}", f"input={folder}", f"output={tmp_path / 'a.csv'}", "allow=01", "characters=true"]
        )
        == 0
    )
    rows = list(csv.DictReader((tmp_path / "a.csv").read_text().splitlines()))
    assert set() < set("".join(row["text"] for row in rows)) <= set("01")
    assert [len(row["confidences"].split()) for row in rows] == [len(row["text"]) for row in rows]
    page = (run / "report.html").read_text()
    assert "<mark>" in page.partition("<pre>true")[2] and "<b>0" not in page and "<b>1" not in page
    assert re.search(
        r'class="verdict[^"]*">(\s*<p>.*</p>)*\s*<p>On the validation data, the character error rate is', page
    )


@pytest.mark.slow
@needs_real_data
@pytest.mark.parametrize(("name", "ceiling"), [("uw3-70", 0.08), ("fraktur-lines", 0.12)])
def test_fifty_lines_are_enough_and_confidence_finds_the_errors(tmp_path, name, ceiling):
    data = REAL_DATA / "ocr" / name
    chosen = np.random.default_rng(0).permutation((data / "train.txt").read_text().split())[:50]
    (tmp_path / "train.txt").write_text("".join(f"{data / image}\n" for image in chosen))
    train(tmp_path / "run", *TUNED, f"data.train={tmp_path / 'train.txt'}")
    rows = predict(tmp_path / "run", tmp_path / "text.jsonl", f"input={data / 'test.txt'}", "characters=true")
    truth, is_right = [entry.text for entry in list_labelled(data / "test.txt", None, ReadOptions(), tmp_path)], []
    for row, text in zip(rows, truth, strict=True):
        is_right.append(np.zeros(len(row["text"]), dtype=bool))
        for start, _, size in difflib.SequenceMatcher(None, row["text"], text, autojunk=False).get_matching_blocks():
            is_right[-1][start : start + size] = True
    cer = float(char_error_rate([row["text"] for row in rows], truth))
    telling = auc(np.concatenate([row["confidences"] for row in rows]), np.concatenate(is_right))
    figure("fifty", name, "cer", cer)
    figure("fifty", name, "confidence", telling)
    assert cer <= ceiling and telling >= 0.85


def test_a_dropped_symbol_makes_its_neighbour_doubtful():
    chances = torch.tensor([[[0.02, 0, 0], [0, 0.9, 0.1], [0.01, 0, 0], [0.1, 0.1, 0.8], [0.6, 0.2, 0.2]]])
    for forced, expected in ([0, 0, 1, 0, 0], [0.01, 0.8]), ([1, 0, 0, 0, 0], [0.02, 0.8]):
        (found,) = symbol_confidences(chances.log(), torch.tensor([5]), torch.tensor([forced]).bool())
        assert found == pytest.approx(expected)


def test_a_resumed_run_notices_other_text_to_render(tmp_path, capsys):
    folder, run, text = (
        write_lines(tmp_path / "scans", ["x01", "y10", "x11", "y00"]),
        tmp_path / "run",
        tmp_path / "more.txt",
    )
    text.write_text("aaa bbb")
    train(run, *TUNED, f"data.train={folder}", f"data.render_text={text}", "trainer.max_steps=1")
    text.write_text("zzz ccc")
    assert main(["train", f"resume={run}", "trainer.max_steps=2"]) == 2 and "data" in capsys.readouterr().err
