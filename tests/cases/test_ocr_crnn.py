import io
import itertools
import math

import numpy as np
import pytest
import torch
from helpers import REAL_DATA, damaged, damages, figure, needs_real_data, predict, train, weights, write_lines
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from torchmetrics.functional.text import char_error_rate

import oomkit
from benchmarks.time_ocr_crnn import Original, copy_weights
from ocr_crnn import CRNN, CTCLoss, ResidualCRNN, TextLines, greedy_decode
from ocr_crnn.io.files import list_labelled
from ocr_crnn.io.generate import draw_text, generate_texts
from ocr_crnn.io.images import distort, frames_needed, frames_of, prepare, read_image
from ocr_crnn.io.padding import stack
from oomkit.data.reader import ReadOptions
from oomkit.memory import trace


@pytest.mark.parametrize("kind", [CRNN, ResidualCRNN])
def test_an_image_reads_the_same_alone_and_in_any_batch(kind):
    model, rng = kind(5, 1, 32).eval(), np.random.default_rng(0)
    for bias in (weight for name, weight in model.named_parameters() if name.endswith("bias")):
        bias.data.normal_()
    images = [rng.random((32, width, 1), dtype=np.float32) for width in (24, 131, 57, 58, 59)]
    together, frames = model(*stack(images))
    for image, own, count in zip(images, together, frames, strict=True):
        torch.testing.assert_close(own[:count], model(*stack([image]))[0][0], atol=1e-4, rtol=1e-4)
        assert count >= frames_of(image.shape[1])


def test_the_reference_has_the_originals_weights_and_columns():
    ours, original, images = CRNN(74).eval(), Original().eval(), torch.randn(2, 3, 50, 200)
    assert sum(map(torch.numel, ours.parameters())) == sum(map(torch.numel, original.parameters()))
    copy_weights(ours, original)
    columns = []
    for model in (ours, original):
        model.project.register_forward_hook(lambda *call: columns.append(call[2]))
        assert model(images, torch.tensor([200, 200]))[1].tolist() == [47, 47]
    torch.testing.assert_close(*columns)


def test_our_pooling_has_the_gradients_of_torchs_in_under_half_the_memory():
    images, widths, results = torch.randn(17, 3, 32, 99), torch.tensor([99, 50] * 8 + [77]), []
    for options in ({}, {"pool": torch.nn.MaxPool2d(2)}):
        torch.manual_seed(0)
        with trace() as memory:
            (model := CRNN(5, 3, 32, **options))(images, widths)[0].square().mean().backward()
        results.append(([weight.grad for weight in model.parameters()], memory.report.peak_tensor_bytes))
    (ours, our_peak), (theirs, their_peak) = results
    torch.testing.assert_close(ours, theirs)
    assert our_peak < 0.5 * their_peak


def collapse(path):
    return [symbol for symbol, _ in itertools.groupby(path) if symbol]


@pytest.mark.parametrize("penalty", [0.0, 3.0])
def test_ctc_matches_the_sum_over_all_alignments_in_value_and_gradient(penalty):
    logits, text = torch.randn(1, 7, 3, dtype=torch.float64, requires_grad=True), [1, 1, 2]
    ours = CTCLoss()(logits.log_softmax(2), torch.tensor([5]), torch.tensor([[*text, 0]]), torch.tensor([3]), penalty)
    scores = logits.log_softmax(2)[0] - torch.tensor([penalty, 0, 0])
    paths = [path for path in itertools.product(range(3), repeat=5) if collapse(path) == text]
    plain = -torch.stack([scores[range(5), path].sum() for path in paths]).logsumexp(0)
    torch.testing.assert_close(ours[0], plain)
    torch.testing.assert_close(torch.autograd.grad(ours, logits), torch.autograd.grad(plain, logits))


@given(st.lists(st.integers(0, 2), min_size=1, max_size=9), st.integers(0, 3))
def test_greedy_decoding_merges_repeats_drops_blanks_and_stops_at_the_last_frame(path, padding):
    log_probs = (20.0 * torch.nn.functional.one_hot(torch.tensor([path + [1] * padding]), 3)).log_softmax(2)
    (text,), confidence = greedy_decode(log_probs, torch.tensor([len(path)]))
    assert text == collapse(path)
    assert 0.99 < confidence <= 1
    assert frames_needed("".join(map(str, text))) <= len(path)


def test_aab_needs_four_frames():
    losses = [
        CTCLoss()(torch.zeros(1, 4, 3).log_softmax(2), torch.tensor([n]), torch.tensor([[1, 1, 2]]), torch.tensor([3]))
        for n in (3, 4)
    ]
    assert [math.isinf(loss) for loss in losses] == [True, False]
    assert frames_needed("aab") == 4


@given(st.integers(24, 300), st.integers(0, 99))
def test_a_distorted_image_still_holds_its_label(width, seed):
    distorted = distort(np.ones((32, width, 1), np.float32), 3.0, frames_of(width), np.random.default_rng(seed))
    assert frames_of(distorted.shape[1]) >= frames_of(width)
    assert distorted.dtype == np.float32
    assert np.isfinite(distorted).all()


GREY = ImageOps.autocontrast(draw_text("1007", None, 0).point(lambda value: 255 * (value > 128)))


def transparent(ink):
    image = Image.new("RGBA", GREY.size, ink)
    image.putalpha(ImageOps.invert(GREY))
    return image


def turned():
    (exif := Image.Exif())[0x0112] = 6
    return GREY.rotate(90, expand=True), {"exif": exif}


@pytest.mark.parametrize(
    ("image", "options"),
    [
        (GREY.convert("RGB").quantize(), {}),
        (GREY.convert("1"), {}),
        (Image.fromarray(np.asarray(GREY).astype(np.uint16) * 200 + 3000), {}),
        (GREY.convert("CMYK"), {"format": "tiff"}),
        (ImageOps.invert(GREY), {}),
        (transparent("black"), {}),
        (transparent("white"), {}),
        turned(),
    ],
    ids=["palette", "1 bit", "16 bits", "cmyk", "inverted", "transparent", "white on transparent", "exif"],
)
def test_an_image_in_any_mode_is_prepared_like_the_plain_one(tmp_path, image, options):
    image.save(tmp_path / "line.png", **options)
    np.testing.assert_allclose(prepare(read_image(tmp_path / "line.png"), 32, 1), prepare(GREY, 32, 1), atol=0.02)


@given(st.sampled_from(["png", "jpeg", "tiff", "bmp", "gif"]), damages)
def test_a_damaged_image_is_read_or_refused(tmp_path, kind, damage):
    GREY.resize((20, 8)).save(whole := io.BytesIO(), kind)
    (tmp_path / "line.png").write_bytes(damaged(whole.getvalue(), damage))
    try:
        assert read_image(tmp_path / "line.png").mode in ("L", "RGB")
    except oomkit.InputError as error:
        assert "line.png" in str(error)


@pytest.mark.parametrize(
    ("files", "source"),
    [
        ({}, "."),
        ({"007.gt.txt": "\ufeff007\r\n", "é a.gt.txt": "e\u0301 a"}, "."),
        ({"labels.csv": "File;Text\n007.png;007\né a.png;é a\n"}, "."),
        ({"labels.csv": "File;Text\n007.png;007\né a.png;é a\n", "._labels.csv": "\0"}, "."),
        ({"labels.csv": "Scans, March\nimage,text\n007.png,007\né a.png,é a\n"}, "labels.csv"),
        ({"t.jsonl": '{"image": "007.png", "text": "007"}\n{"image": "é a.png", "text": "é a"}'}, "t.jsonl"),
        ({"list.txt": "007.png\r\n\r\n.\\é a.png\r\n"}, "list.txt"),
        ({"list.txt": "007.png 007\né a.png\té a\n"}, "list.txt"),
    ],
)
def test_labels_come_from_names_transcripts_tables_or_lists(tmp_path, files, source):
    for name in ("007.png", "é a.png", "._007.png"):
        GREY.save(tmp_path / name)
    for name, content in files.items():
        (tmp_path / name).write_bytes(content.encode())
    entries = list_labelled(tmp_path / source, None, ReadOptions(), tmp_path)
    assert [(entry.path.name, entry.text) for entry in entries] == [("007.png", "007"), ("é a.png", "é a")]


@pytest.mark.parametrize(("names", "message"), [("a.xlsx", "no readable workbook"), ("a.csv b.tsv", r"data\.labels")])
def test_a_folder_whose_labels_are_in_doubt_is_refused(tmp_path, names, message):
    GREY.save(tmp_path / "1.png")
    for name in names.split():
        (tmp_path / name).write_text("1.png,one")
    with pytest.raises(oomkit.InputError, match=message):
        list_labelled(tmp_path, None, ReadOptions(), tmp_path)


def test_predictions_are_labels_only_when_named_and_then_with_a_warning(tmp_path, notes):
    GREY.save(tmp_path / "1.png")
    (tmp_path / "text.csv").write_text("image,text,confidence\n1.png,7,0.4\n")
    assert list_labelled(tmp_path, None, ReadOptions(), tmp_path)[0].text == "1"
    assert list_labelled(tmp_path, tmp_path / "text.csv", ReadOptions(), tmp_path)[0].text == "7"
    assert any("output of predict" in note for note in notes)


def test_every_unusable_sample_is_named_before_training(tmp_path):
    folder = write_lines(tmp_path / "lines", ["12"] * 7)
    (folder / "0.bin.png").write_bytes((folder / "0.bin.png").read_bytes()[:200])
    Image.new("1", (7000, 7000)).save(folder / "1.bin.png")
    (folder / "2.gt.txt").unlink()
    (folder / "3.gt.txt").write_text("1" * 30)
    with pytest.raises(oomkit.InputError) as refusal:
        TextLines(folder).setup()
    for problem in ("0.bin.png is damaged", "1.bin.png has over", "2.bin.png has no label", "3.bin.png is too narrow"):
        assert problem in str(refusal.value)
    (data := TextLines(folder, skip_bad=True)).setup()
    assert len(data.splits["train"]) + len(data.splits["val"]) == 3


TUNED = "case=ocr_crnn", "recipe=tuned"


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    folder = tmp_path_factory.mktemp("digits")
    lines = write_lines(folder / "lines", [text.replace("2", "7") for text in generate_texts(200, 3, 5, seed=0)])
    train(
        folder / "run",
        *TUNED,
        f"data.train={lines}",
        "data.rendered_lines=0",
        "data.epoch_lines=600",
        "trainer.max_epochs=3",
    )
    return folder


def test_it_reads_unseen_lines_in_the_order_given(digits, tmp_path):
    write_lines(tmp_path / "new", texts := ["1007", "7", "0011771"])
    rows = predict(digits / "run", tmp_path / "text.jsonl", f"input={tmp_path / 'new'}")
    assert [(row["image"], row["text"]) for row in rows] == [(f"{n}.bin.png", text) for n, text in enumerate(texts)]
    assert all(0.5 < row["confidence"] <= 1 for row in rows)


def test_fine_tuning_adds_symbols_and_test_only_symbols_are_errors(digits, tmp_path, notes):
    more, test = (
        write_lines(tmp_path / "more", ["1A0", "A7", "#1"] * 3),
        write_lines(tmp_path / "test", ["1007", "10Z7"]),
    )
    settings = f"init_from={digits / 'run'}", f"data.train={more}", f"data.test={test}", "optimizer.lr=1e-9"
    metrics = train(tmp_path / "run", *TUNED, *settings, "trainer.max_steps=1")["metrics"]
    assert oomkit.load(tmp_path / "run").assets.alphabet == list("017#A")
    old, new = (weights(run)["model.classify.weight"] for run in (digits / "run", tmp_path / "run"))
    torch.testing.assert_close(new[:4], old)
    assert (metrics["test_exact"], metrics["test_cer"]) == (0.5, 1 / 8)
    assert any('only the test set has, which count as errors: "Z"' in note for note in notes)


@pytest.mark.slow
def test_validation_needs_the_same_memory_for_10_batches_and_for_200(tmp_path):
    settings = (
        "case=ocr_crnn",
        "trainer.max_steps=1",
        "data.generated.val=400",
        "data.batch_size=2",
        "data.generated.width=100",
    )
    few, many = (train(tmp_path / str(n), *settings, f"trainer.limit_val_batches={n}")["memory"] for n in (10, 200))
    assert "200 validation batches" in many["traced"]
    assert many["by_phase"]["validation"] == pytest.approx(few["by_phase"]["validation"], abs=256)


@pytest.mark.slow
@needs_real_data
@pytest.mark.parametrize(
    ("name", "recipe", "seed", "floor"),
    [
        *(("captcha-1040", "tuned", seed, 0.98) for seed in range(3)),
        ("captcha-1040", "reference", 0, 0.9),
        ("fraktur-lines", "tuned", 0, None),
    ],
)
def test_error_rates_on_real_lines(tmp_path, name, recipe, seed, floor):
    data = REAL_DATA / "ocr" / name
    train(tmp_path / "run", "case=ocr_crnn", f"recipe={recipe}", f"seed={seed}", f"data.train={data / 'train.txt'}")
    read = [row["text"] for row in predict(tmp_path / "run", tmp_path / "text.jsonl", f"input={data / 'test.txt'}")]
    truth = [entry.text for entry in list_labelled(data / "test.txt", None, ReadOptions(), tmp_path)]
    exact, cer = np.mean(np.array(read) == truth), char_error_rate(read, truth)
    if seed == 0:
        figure("accuracy", name, recipe, exact if floor else cer)
    assert exact >= floor if floor else cer <= 0.0085
