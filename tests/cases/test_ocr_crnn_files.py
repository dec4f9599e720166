"""Label files as docTR's and PaddleOCR's manuals, ICDAR's word recognition task and MJSynth describe them."""

import json

import numpy as np
import pytest
from helpers import train
from PIL import Image

import oomkit
from ocr_crnn.io.files import list_images, list_labelled
from ocr_crnn.io.generate import draw_text
from ocr_crnn.io.images import read_image
from ocr_crnn.io.rows import Decoded, stretch_needed
from oomkit import InputError
from oomkit.data.reader import ReadOptions

TEXTS = ['say "hi", Bo', "007", "a b"]


def labels(folder, images, files, source=".", **settings):
    for name in (*images, *files):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
    for name in images:
        Image.new("L", (9, 9)).save(folder / name)
    for name, text in files.items():
        (folder / name).write_text(text)
    entries = list_labelled(folder / source, None, ReadOptions(**settings), folder)
    assert all(entry.path.exists() for entry in entries)
    return [entry.text for entry in entries]


DOCTR = {"labels.json": json.dumps({f"{n}.png": text for n, text in enumerate(TEXTS)})}
PADDLE = {"rec_gt_train.txt": "".join(f"images/{n}.png\t{text}\n" for n, text in enumerate(TEXTS))}
ICDAR = {"images/gt.txt": "\ufeff" + "".join(f"{n}.png, {json.dumps(text)}\r\n" for n, text in enumerate(TEXTS))}
IMAGES = [f"images/{n}.png" for n in range(3)]


@pytest.mark.parametrize(
    ("files", "source"),
    [(files, source) for files in (DOCTR, PADDLE) for source in (".", "images", *files)] + [(ICDAR, "images")],
)
def test_the_label_file_is_found_from_the_folder_from_its_images_or_by_its_name(tmp_path, files, source):
    assert labels(tmp_path, IMAGES, files, source) == TEXTS


@pytest.mark.parametrize("source", [".", "annotation_train.txt"])
def test_mjsynth_s_words_are_in_its_file_names(tmp_path, source):
    images = ["1/2/1_lamp_45.jpg", "1/2/2_River_7.jpg"]
    assert labels(tmp_path, images, {"annotation_train.txt": f"./{images[0]} 45\n./{images[1]} 7\n"}, source) == [
        "lamp",
        "River",
    ]


def test_labels_are_found_in_a_subfolder_and_before_trdg_s_numbers(tmp_path):
    files = {"hub/train/metadata.csv": "file_name,text\n0.png,lamp\n"}
    assert labels(tmp_path, ["hub/train/0.png"], files, "hub") == ["lamp"]
    assert labels(tmp_path, ["trdg/a cat_1.jpg", "trdg/dog_0.jpg"], {}, "trdg") == ["a cat", "dog"]


def test_a_table_may_name_images_without_their_endings(tmp_path):
    assert labels(tmp_path, ["007.png"], {"labels.csv": "image,text\n007,Bond\n"}) == ["Bond"]


def test_a_list_of_names_beside_the_images_holds_no_labels(tmp_path):
    assert labels(tmp_path, ["images/ab.png"], {"train.txt": "images/ab.png\n"}, "images") == ["ab"]


@pytest.mark.parametrize(
    ("images", "files", "cause"),
    [
        (["a.png"], {"a.xml": "<text>b</text>"}, "may hold a label"),
        (["a.png"], {"coco.json": '{"images": [{"file_name": "a.png"}]}'}, "names these images"),
        (["a.png"], {"gt.txt": "a.png,Latin,word\n"}, r"data\.columns"),
        (["a.png", "b.png"], {"train.txt": "a.png\tx\n", "test.txt": "b.png\ty\n"}, "several files"),
        (["a01-0.png", "a01-1.png"], {"words.txt": "a01-0 ok 154 AT A\na01-1 ok 154 NN MOVE\n"}, "may hold the labels"),
        (["images/a.png"], {"labels/a.txt": "word"}, "may hold a label"),
        ([f"{n:04}.png" for n in range(12)], {}, "serial numbers"),
        ([f"{n}.png" for n in range(20) if n != 7], {}, "serial numbers"),
        ([f"Screenshot ({n}).png" for n in range(12)], {}, "serial numbers"),
        ([f"a{n}.png" for n in range(6)], {f"a{n}.txt": f"0 0.5 0.{n} 0.2 0.1" for n in range(6)}, "boxes"),
        (["img_1.png", "img_2.png"], {}, "serial numbers"),
    ],
)
def test_file_names_are_never_learnt_in_place_of_labels_that_were_not_read(tmp_path, images, files, cause):
    with pytest.raises(InputError, match=cause):
        labels(tmp_path, images, files)


@pytest.mark.parametrize("mode", ["L", "RGB"])
@pytest.mark.parametrize("compression", ["raw", "tiff_lzw"])
def test_a_tiff_is_upright_in_each_orientation(tmp_path, mode, compression):
    upright = np.arange(6 * 20, dtype=np.uint8).reshape(6, 20)
    turned = upright, upright[:, ::-1], upright[::-1, ::-1], upright[::-1]
    for orientation, stored in enumerate([*turned, *(pixels.T for pixels in turned)], 1):
        Image.fromarray(stored).convert(mode).save(
            tmp_path / "a.tif", tiffinfo={274: orientation}, compression=compression
        )
        assert np.array_equal(read_image(tmp_path / "a.tif").convert("L"), upright), orientation


WORDS = ["to be", "or not", "that is", "the end", "of it", "all told"]


@pytest.mark.parametrize(
    ("spell", "layout"),
    [
        (lambda n, text: f"{n}_{text}", "counter_first"),
        (lambda n, text: f"{text} ({n + 1})", "counter_last"),
        (lambda n, text: " ".join("<space>" if symbol == " " else symbol for symbol in text), "spaced"),
        (lambda n, text: text.replace(" ", "|"), "piped"),
        (lambda n, text: " ".join(str(ord(symbol)) for symbol in text), None),
        (lambda n, text: f"<i>{text}</i>", None),
    ],
)
def test_labels_that_hold_what_no_image_shows_are_refused_with_the_layout_that_reads_them(tmp_path, spell, layout):
    images = [f"p{n}.png" for n in range(6)]
    files = {"gt.txt": "".join(f"p{n}.png {spell(n, text)}\n" for n, text in enumerate(WORDS))}
    with pytest.raises(InputError, match=f"labels such as.*data.{f'layout={layout}' if layout else 'sanity_checks'}"):
        labels(tmp_path, images, files)
    assert (labels(tmp_path, images, files, layout=layout, sanity_checks=bool(layout)) == WORDS) == bool(layout)


@pytest.mark.parametrize("texts", [[f"AB-{n * 731}" for n in range(6)], [f"0{n}1 234 5678" for n in range(6)]])
def test_number_plates_and_phone_numbers_are_labels(tmp_path, texts):
    assert labels(tmp_path, [f"{text}.png" for text in texts], {}) == sorted(texts)


def test_paddleocr_s_line_of_several_images_labels_each(tmp_path):
    files = {"gt.txt": '["a.png", "b.png"]\tone\nc.png\ttwo\n'}
    assert labels(tmp_path, ["a.png", "b.png", "c.png"], files) == ["one", "one", "two"]


PAGES = {
    "scan.xml": """<?xml version="1.0"?><!-- in tenths of a millimetre -->
        <alto xmlns="http://www.loc.gov/standards/alto/ns-v4#"><fileName>C:\\scans\\scan.png</fileName>
        <Page WIDTH="200"><TextLine ID="a" HPOS="20" VPOS="20" WIDTH="120" HEIGHT="20">
        <String CONTENT="to"/><SP/><String CONTENT="be"/><HYP CONTENT="-"/></TextLine>
        <TextLine ID="b" HPOS="0" VPOS="60" WIDTH="9" HEIGHT="9"/></Page></alto>""",
    "page/scan.xml": """<PcGts xmlns="http://schema.primaresearch.org/PAGE/gts/pagecontent/2013-07-15">
        <Page imageFilename="scan.png" imageWidth="100"><TextLine id="a"><Coords points="10,10 70,10 70,20 10,20"/>
        <Word><TextEquiv><Unicode>to</Unicode></TextEquiv></Word>
        <TextEquiv index="2"><Unicode>toe</Unicode></TextEquiv>
        <TextEquiv index="1"><Unicode>to be-</Unicode></TextEquiv></TextLine>
        <TextLine id="b"><Coords points="0,30 5,30 5,35"/></TextLine></Page></PcGts>""",
}


@pytest.mark.parametrize("name", PAGES)
def test_the_transcribed_lines_of_a_page_are_cut_from_its_image(tmp_path, tmp_path_factory, name):
    scratch = tmp_path_factory.mktemp("lines")
    page = np.random.default_rng(0).integers(256, size=(50, 100), dtype=np.uint8)
    Image.fromarray(page).save(tmp_path / "scan.png")
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(PAGES[name])
    (line,) = list_labelled(tmp_path, None, ReadOptions(), scratch)
    assert (line.name, line.text) == (f"{name}#a", "to be-")
    assert np.array_equal(read_image(line.path), page[10:20, 10:70])
    assert [entry.name for entry in list_images(tmp_path / name, ReadOptions(), scratch)] == [
        "scan.xml#a",
        "scan.xml#b",
    ]


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("scan.xml", '<TextLine ID="c" BASELINE="1 2 9 2"><String CONTENT="x"/></TextLine>'),
        ("scan.xml", '<TextLine ID="c"><Shape><Polygon POINTS=""/></Shape><String CONTENT="x"/></TextLine>'),
        ("page/scan.xml", '<TextLine id="c"><TextEquiv><Unicode>x</Unicode></TextEquiv></TextLine>'),
    ],
)
def test_a_line_without_an_outline_is_named_and_can_be_skipped(tmp_path, tmp_path_factory, name, line):
    Image.new("L", (100, 50)).save(tmp_path / "scan.png")
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(PAGES[name].replace("</Page>", f"{line}</Page>"))
    scratch = tmp_path_factory.mktemp("lines")
    with pytest.raises(InputError, match=r'(?s)line "c" has no outline.*skip_bad=true'):
        list_labelled(tmp_path, None, ReadOptions(), scratch)
    assert [line.text for line in list_labelled(tmp_path, None, ReadOptions(skip_bad=True), scratch)] == ["to be-"]


def test_an_image_with_two_labels_can_be_skipped(tmp_path):
    files = {"labels.csv": "image,text\na.png,one\nb.png,two\n./b.png,three\n"}
    assert labels(tmp_path, ["a.png", "b.png"], files, "labels.csv", skip_bad=True) == ["one"]


@pytest.mark.parametrize("form", ["{}", '{{"annotations": {}}}'])
def test_labels_may_be_a_json_list_of_records(tmp_path, form):
    records = [{"file_name": f"{n}.png", "text": text} for n, text in enumerate(TEXTS)]
    files = {"labels.json": form.format(json.dumps(records, indent=1))}
    assert labels(tmp_path, ["0.png", "1.png", "2.png"], files) == TEXTS


@pytest.mark.parametrize("recipe", ["reference", "tuned"])
def test_tight_plates_are_widened_in_training_and_ever_after(tmp_path, recipe):
    (plates := tmp_path / "plates").mkdir()
    for number in range(14):
        text = f"AA{number * 7919 % 10_000:04}B"
        draw_text(text, None, number).resize((60, 50)).save(plates / f"{text}.png")
    run = tmp_path / "run"
    settings = "case=ocr_crnn", f"recipe={recipe}", f"data.train={plates}", "trainer.max_steps=2"
    assert train(run, *settings)["data"]["images"] == 14
    train(run, f"resume={run}", "trainer.max_steps=3")
    model = oomkit.load(run)
    assert model.assets.stretch == 1.5
    widths = []
    model.model.register_forward_pre_hook(lambda _, inputs: widths.extend(inputs[1].tolist()))
    model.predict(plates)
    assert set(widths) == {round(1.5 * 32 * 60 / 50)}


@pytest.mark.parametrize(
    ("widths", "stretch"),
    [([150] * 18 + [55] * 6, 1.5), (range(50, 150, 4), 1.5), ([150] * 23 + [55], 1), ([30] * 9, 3)],
)
def test_many_tight_lines_are_widened_and_one_among_roomy_ones_is_not(widths, stretch):
    lines = [Decoded(None, "AB12CD34", (width, 48), 0, b"") for width in widths]
    assert stretch_needed(lines, height=32, least=1.0) == stretch
