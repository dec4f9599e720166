"""What users do with a trained run: serve new users, find neighbours, add data, and read other scripts."""

import csv
import json
import shutil
from collections import defaultdict

import matplotlib
import numpy as np
import pytest
from helpers import REAL_DATA, ROOT, command, figure, needs_real_data, predict, train
from hypothesis import example, given
from hypothesis import settings as examples
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageFont
from torchmetrics.functional.text import char_error_rate

import oomkit
from latent_space import Graph
from latent_space.graph.start import among_neighbours
from ocr_crnn.io.direction import to_logical, to_visual
from oomkit.cli import main
from oomkit.runs import lineage
from oomkit.runs.folder import RunFolder
from oomkit.support.units import GiB
from oomkit.training.metrics import auc
from recsys_dssm import Clicks
from siamese_lstm.serve import search

STORED = ROOT / "tests" / "formats" / "1"


def scores_of(run, tmp_path, *settings):
    assert main(["evaluate", f"run={run}", f"output={tmp_path / 'scores.json'}", *settings]) == 0
    return json.loads((tmp_path / "scores.json").read_text())["metrics"]


def test_a_new_user_with_a_known_user_s_clicks_gets_that_user_s_list(notes):
    model = oomkit.load(STORED / "recsys_dssm-tuned")
    items = model.assets.items.take(model.catalogue.clicks[[3]].indices).to_pylist()
    history = [("new", item) for item in [*items, "unheard of"]]
    own, twin = model.predict(["u3"]), model.predict(history=history)
    assert twin["user"][0].as_py() == "new" and twin["item"] == own["item"]
    assert twin["score"].to_pylist() == pytest.approx(own["score"].to_pylist(), abs=1e-6)
    assert any('"unheard of"' in note for note in notes)
    first = own["item"][0].as_py()
    later = model.predict(["u3", "u4"], history=[("u3", first)], k=100).to_pylist()
    assert not {first, *items} & {row["item"] for row in later if row["user"] == "u3"}
    assert next(row["item"] for row in later if row["user"] == "u4") == model.predict(["u4"])["item"][0].as_py()


def test_similar_items_are_the_nearest_other_vectors():
    model = oomkit.load(STORED / "recsys_dssm-tuned")
    vectors = {
        row["id"]: row["vector"] for row in model.predict(export="vectors").to_pylist() if row["tower"] == "item"
    }
    expected = sorted(
        (name for name in vectors if name != "i5"), key=lambda name: -np.dot(vectors[name], vectors["i5"])
    )
    found = model.predict(["i5", "nothing"], similar=True, k=4)
    assert found.column_names == ["item", "rank", "similar", "score"]
    assert found["similar"].to_pylist() == expected[:4]


def test_fine_tuning_trains_on_the_earlier_clicks_and_edges_too(tmp_path):
    (tmp_path / "new.csv").write_text("new,i1\nnew,i2\nnew,i3\n")
    lineage.inherit(data := Clicks(tmp_path / "new.csv"), RunFolder(STORED / "recsys_dssm-tuned"))
    earlier = data.assets.clicks.nnz
    data.setup()
    assert len(data.splits["train"]) == earlier + 2

    (first := Graph(generated={"nodes": 50})).setup()
    (tmp_path / "new.txt").write_text("new n1\nnew n2\n")
    (graph := Graph(tmp_path / "new.txt")).inherit(first.assets, first.sample_keys)
    graph.setup()
    assert graph.counts == {"nodes": 51, "edges": first.counts["edges"] + 2, "known_nodes": 2, "known_samples": 0}


def test_a_released_graph_run_says_that_it_lacks_its_edges(tmp_path, capsys):
    (tmp_path / "new.txt").write_text("new n1\nnew n2\n")
    settings = "case=latent_space", "recipe=tuned", f"data.train={tmp_path / 'new.txt'}"
    train(tmp_path / "run", *settings, f"init_from={STORED / 'latent_space-tuned'}", status=2)
    assert "has not kept its" in capsys.readouterr().err


def test_a_new_node_starts_among_its_neighbours():
    positions = np.array([[0, 0], [10, 4], [99, 99], [99, 99], [77, 77]], dtype=np.float32)
    moved = among_neighbours(positions, np.array([[0, 1, 2], [2, 2, 3]]), 2, np.random.default_rng(0))
    assert moved == pytest.approx(np.array([[0, 0], [10, 4], [5, 2], [5, 2], [77, 77]]), abs=0.3)


@pytest.mark.parametrize("recipe", ["tuned", "reference"])
def test_the_nearest_texts_are_those_of_scoring_every_pair(tmp_path, monkeypatch, recipe):
    monkeypatch.setattr(search, "_TEXTS_PER_BLOCK", 16)
    if recipe == "reference":
        shutil.unpack_archive(STORED / "siamese_lstm-reference.tar.xz", tmp_path)
    model = oomkit.load(tmp_path if recipe == "reference" else STORED / "siamese_lstm-tuned")
    corpus = list(
        dict.fromkeys(
            " ".join(f"w{word}" for word in row) for row in np.random.default_rng(0).integers(60, size=(50, 3))
        )
    )
    queries = ["w1 w2", "w7 w30 w31 w4"]
    found = model.predict(queries, corpus=corpus, k=5)
    every = model.predict([(query, text) for query in queries for text in corpus])["score"].to_numpy().reshape(2, -1)
    assert found.column_names == ["text", "rank", "match", "score"]
    assert found["match"].to_pylist() == [corpus[n] for n in np.argsort(-every)[:, :5].ravel()]
    assert found["score"].to_numpy() == pytest.approx(-np.sort(-every)[:, :5].ravel(), abs=2e-4)


def test_the_reader_takes_images_from_memory_and_skips_a_damaged_file_only_when_told(tmp_path, notes):
    model, path = oomkit.load(STORED / "ocr_crnn-tuned"), STORED / "ocr_crnn-tuned" / "line.png"
    image = Image.open(path)
    expected = model.predict(path)["confidence"][0].as_py()
    for given_as in (image, np.asarray(image), [np.asarray(image.convert("RGB"))], np.asarray(image)[None]):
        assert model.predict(given_as)["confidence"].to_pylist() == pytest.approx([expected], rel=1e-4)
    (tmp_path / "bad.png").write_bytes(b"no image")
    with pytest.raises(oomkit.InputError, match="skip_bad=true"):
        model.predict([tmp_path / "bad.png", path])
    assert model.predict([tmp_path / "bad.png", path], skip_bad=True)["image"].to_pylist() == [str(path)]
    assert any("bad.png" in note for note in notes)


hebrew = st.text("אבגדהוז", min_size=1, max_size=5)


@given(hebrew, st.lists(hebrew | st.from_regex(r"[0-9]{1,4}", fullmatch=True), max_size=4))
def test_right_to_left_text_goes_to_the_order_of_its_pixels_and_back(first, rest):
    words = [first, *rest]
    shown = " ".join(word if word.isdigit() else word[::-1] for word in reversed(words))
    assert (to_visual(" ".join(words)), to_logical(shown)) == (shown, " ".join(words))


words = st.text("אבגדהוז", min_size=1, max_size=4) | st.text("ابتثجحخ", min_size=1, max_size=4)
numbers = st.from_regex(
    r"[0-9]{1,4}([-/.:,][0-9]{1,4}){0,2}%?|[$#+][0-9]{1,3}|\([0-9]{1,3}\)|[٠-٩]{1,3}", fullmatch=True
)


@example([("", "تاريخ", "2024-01-31")])
@example([("", "هاتف", "555-1234"), ("", "خصم", "50%")])
@example([("2024-01-31", "تاريخ", "")])
@example([("", "خصم", "50%"), ("PDF", "ملف", "")])
@example([("Hello there", "خصم", "50% now")])
@example([("", "هاتف", "555-1234 (A)")])
@examples(max_examples=300)
@given(st.lists(st.tuples(st.just(""), words, numbers | st.just("")), min_size=1, max_size=4))
def test_a_line_of_words_and_numbers_that_is_read_perfectly_comes_back_as_it_was_typed(parts):
    typed = " ".join(filter(None, (piece for part in parts for piece in part)))
    assert to_logical(to_visual(typed)) == typed


@pytest.mark.slow
def test_hebrew_lines_with_a_number_are_read_in_logical_order(tmp_path):
    font = ImageFont.truetype(f"{matplotlib.get_data_path()}/fonts/ttf/DejaVuSans.ttf", 26, layout_engine=0)
    rng, letters, texts = np.random.default_rng(0), list("אבגדהוזחטיכלמנסעפצקרשת"), {"train": [], "test": []}
    for split, count in (("train", 600), ("test", 40)):
        (tmp_path / split).mkdir()
        for line in range(count):
            first, last = ("".join(rng.choice(letters, rng.integers(3, 6))) for _ in range(2))
            number = rng.integers(10, 1000)
            shown = f"{last[::-1]} {number} {first[::-1]}"
            image = Image.new("L", (round(font.getlength(shown)) + 16, 40), 255)
            ImageDraw.Draw(image).text((8, 4), shown, font=font)
            image.save(tmp_path / split / f"{line:03}.png")
            texts[split].append(f"{first} {number} {last}")
            (tmp_path / split / f"{line:03}.gt.txt").write_text(texts[split][-1])
    train(tmp_path / "run", "case=ocr_crnn", "recipe=tuned", f"data.train={tmp_path / 'train'}")
    read = [row["text"] for row in predict(tmp_path / "run", tmp_path / "out.jsonl", f"input={tmp_path / 'test'}")]
    figure("after", "hebrew", "cer", cer := float(char_error_rate(read, texts["test"])))
    assert cer <= 0.02


@pytest.mark.slow
def test_a_thousand_texts_are_sought_among_a_hundred_thousand_in_bounded_memory(tmp_path):
    train(tmp_path / "run", "case=siamese_lstm", "recipe=tuned", "size=demo", "model.hidden=128", "trainer.max_steps=1")
    for name, count in (("queries", 1000), ("corpus", 100_000)):
        rows = np.random.default_rng(count).integers(20_000, size=(count, 10))
        (tmp_path / name).write_text("".join(" ".join(f"w{word}" for word in row) + "\n" for row in rows))
    script = f"""import oomkit, oomkit.support.system as system
assert len(oomkit.load("{tmp_path}/run").predict("{tmp_path}/queries", corpus="{tmp_path}/corpus")) == 20_000
print(system.peak_rss())"""
    figure("after", "search", "rss", rss := int(command("-c", script, timeout=1800).stdout))
    assert rss <= 1.5 * GiB


@pytest.mark.slow
@needs_real_data
def test_adding_a_node_to_a_real_graph_keeps_what_was_learnt(tmp_path):
    data, settings = REAL_DATA / "graphs" / "ca-grqc", ("case=latent_space", "recipe=tuned")
    train(tmp_path / "first", *settings, f"data.train={data / 'train.txt'}")
    (tmp_path / "new.txt").write_text(
        "".join(f"new {node}\n" for node in oomkit.load(tmp_path / "first").assets.nodes[:3])
    )
    train(tmp_path / "second", *settings, f"data.train={tmp_path / 'new.txt'}", f"init_from={tmp_path / 'first'}")
    scores = {}
    for run in ("first", "second"):
        edges, others = (
            oomkit.load(tmp_path / run).predict(data / f"test_{name}.txt")["score"] for name in ("pos", "neg")
        )
        scores[run] = auc(np.concatenate([edges, others]), np.arange(len(edges) + len(others)) < len(edges))
        figure("after", "ca-grqc", run, scores[run])
    given = f"input={data / 'test_pos.txt'}", f"negatives={data / 'test_neg.txt'}"
    assert scores_of(tmp_path / "second", tmp_path, *given)["auc"] == pytest.approx(scores["second"], abs=1e-4)
    assert scores["second"] >= scores["first"] - 0.01


@pytest.mark.slow
@needs_real_data
def test_users_left_out_of_training_are_served_from_their_history_and_fine_tuning_forgets_nothing(tmp_path):
    data = REAL_DATA / "recsys" / "citeulike-a"
    header, *rows = csv.reader((data / "train.csv").read_text().splitlines())
    new = set(sorted({row[0] for row in rows})[::6])
    for name, is_new in (("known", False), ("new", True)):
        with (tmp_path / f"{name}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([header, *(row for row in rows if (row[0] in new) == is_new)])
    keywords = f"data.item_keywords={data / 'item_keywords.csv'}"
    train(tmp_path / "run", "recipe=tuned", f"data.train={tmp_path / 'known.csv'}", keywords)
    wanted = defaultdict(set)
    for row in csv.DictReader((data / "test.csv").read_text().splitlines()):
        wanted[row["user"]].add(row["item"])

    def recall(run, *settings):
        offered = defaultdict(set)
        for row in predict(tmp_path / run, tmp_path / "top.jsonl", *settings):
            offered[row["user"]].add(row["item"])
        return np.mean([len(wanted[user] & offered[user]) / len(wanted[user]) for user in offered if wanted[user]])

    (tmp_path / "few.csv").write_text("user,item\n" + "".join(f"newcomer,{row[1]}\n" for row in rows[:3]))
    train(tmp_path / "more", "recipe=tuned", f"data.train={tmp_path / 'few.csv'}", f"init_from={tmp_path / 'run'}")
    found = {
        "known": recall("run"),
        "new": recall("run", f"history={tmp_path / 'new.csv'}"),
        "fine-tuned": recall("more"),
    }
    for name, value in found.items():
        figure("after", "citeulike-a", name, value)
    assert found["new"] >= 0.9 * found["known"]
    assert found["fine-tuned"] >= found["known"] - 0.01
