"""What only some cases can get wrong once there is new data and an earlier run. tests/contract has the rest."""

import runpy
import shutil

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from helpers import REAL_DATA, ROOT, figure, matrix, needs_real_data, train, write_lines
from hypothesis import given
from hypothesis import strategies as st

import oomkit
from latent_space import Graph
from ocr_crnn import TextLines
from oomkit import InputError
from oomkit.config.compose import train_config
from oomkit.data.ids import lookup, vocabulary
from recsys_dssm import Clicks
from recsys_dssm.serve.ids import Numbers
from siamese_lstm import SentencePairs, Similarity

STORED = ROOT / "tests" / "formats"
RNG = np.random.default_rng


def read(data):
    data.setup()
    return data


def shop(users=300):
    """Each user clicks 9 of the 20 items of their kind, one a day."""
    rng = RNG(0)
    rows = [
        (f"u{u}", f"i{8 * i + u % 8}", 10**9 + 86_400 * day + u)
        for u in range(users)
        for day, i in enumerate(rng.permutation(20)[:9])
    ]
    return pd.DataFrame(rows, columns=["who", "what", "when"])


def test_the_headline_has_the_best_epochs_figure_and_not_one_that_the_second_stage_was_fitted_to(tmp_path):
    shop()[["who", "what"]].to_csv(tmp_path / "log.csv", index=False)
    settings = "recipe=tuned", f"data.train={tmp_path / 'log.csv'}", "task.k=5", "patience=null", "model.width=8"
    result = train(run := tmp_path / "run", *settings, "optimizer.sparse.lr=1e-9", "optimizer.dense.lr=1e-9")
    figure_ = f"hold {result['metrics']['val_recall@5']:.1%} of"
    assert result["metrics"]["best_epoch"] < 3 and oomkit.load(run).reranker.in_use
    assert figure_ in result["headline"]
    (run / "report.html").unlink()  # so that the results are written again
    assert figure_ in train(run, f"resume={run}")["headline"]


def test_a_threshold_and_curves_are_scored_on_pairs_that_they_were_not_fitted_to():
    def mean_score(labels, name, **settings):
        frame = pd.DataFrame({"text_a": "a", "text_b": [f"b{n}" for n in range(40)], "label": np.resize(labels, 40)})
        task = Similarity(read(SentencePairs(frame, label_scores={})).assets, subword_buckets=8, **settings)
        alike = np.resize(labels, 20).astype(np.float32)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Similarity, "is_fitting", True)
            noise = (RNG(seed).random((20, 1), np.float32) for seed in range(100))
            return np.mean([task.score({"opinions": opinions, "alike": alike})[name] for opinions in noise])

    assert mean_score([0, 1], "accuracy") == pytest.approx(0.5, abs=0.03)
    assert mean_score([0, 0.5, 1], "pearson", calibrate=True) < 0.02  # fitted to all pairs, noise would correlate


@pytest.mark.parametrize(
    ("columns", "header"), matrix([("[who,what,when]", True), ("[2,1,0]", False)], ("[who,what,when]", True))
)
def test_a_test_evaluates_input_and_a_history_may_have_the_times_that_training_had(tmp_path, columns, header):
    log = shop(60)[["when", "what", "who"]]
    is_late = log.when > log.when.quantile(0.9)
    for name, rows in (("train", log[~is_late]), ("test", log[is_late])):
        rows.to_csv(tmp_path / f"{name}.csv", index=False, header=header)
        with (tmp_path / f"{name}.csv").open("a") as file:
            file.write("1000000000,,u1\n")
    files = (f"data.{name}={tmp_path / name}.csv" for name in ("train", "test"))
    settings = f"data.columns={columns}", "data.split=time", "data.skip_bad=true", "trainer.max_steps=1"
    result = train(run := tmp_path / "run", *files, *settings)
    evaluated, model = oomkit.evaluate(run, tmp_path / "test.csv"), oomkit.load(run)
    assert evaluated["data"]["clicks"] == is_late.sum()
    assert evaluated["metrics"]["recall@20"] == result["metrics"]["test_recall@20"]
    plain = log[is_late].rename(columns={"who": "user", "what": "item"})[["user", "item"]]
    assert oomkit.evaluate(run, plain) == evaluated
    expected = model.predict(history=list(plain.itertuples(index=False)))
    assert model.predict(history=tmp_path / "test.csv") == model.predict(history=plain) == expected
    if header:
        with pytest.raises(InputError, match='no column named "who"'):
            model.predict(history=log[["when", "what"]])
    with pytest.raises(InputError, match="empty"):
        model.predict(history=tmp_path / "test.csv", skip_bad=False)


@pytest.mark.parametrize("faded", [1e-8, 1e-20, 1e-60])
def test_a_faded_click_counts_for_next_to_nothing_and_one_without_a_weight_for_one(faded):
    log = pd.DataFrame({"user": np.arange(90) % 9, "item": np.arange(90), "age": [faded] * 20 + [1.0] * 70})
    first = read(Clicks(log, weights="age"))
    counts = first.assets.catalogue().weighted.sum(axis=0)
    assert 0 < counts[:20].min() <= counts[:20].max() < 1e-7 and counts[20:] == pytest.approx(1)
    (later := Clicks(pd.DataFrame({"user": [0], "item": ["new"]}))).inherit(first.assets, first.sample_keys)
    assert read(later).assets.catalogue().weighted.sum(axis=0) == pytest.approx([*counts, 1])


@pytest.mark.parametrize(
    ("kind", "header", "settings"),
    [
        (Clicks, "user,plays,timestamp", {"split": "time"}),
        (Clicks, "plays,item,label", {}),
        (Clicks, "user,plays", {}),
        (Graph, "source,plays,timestamp", {}),
    ],
)
def test_the_column_of_the_weights_is_never_taken_for_the_ids_too(tmp_path, kind, header, settings):
    rows = ([n % 7 + 1, n % 5 + 1, n % 2 if "label" in header else 10**9 + n] for n in range(60))
    lines = (",".join(map(str, row[: header.count(",") + 1])) for row in rows)
    (tmp_path / "log.csv").write_text("\n".join([header, *lines]))
    with pytest.raises(InputError, match=r"data\.weights names the column of the (item|user|target)"):
        read(kind(tmp_path / "log.csv", weights="plays", **settings))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("labels.csv", "image,text\n0.bin.png,ab\n1.bin.png,cd\n0.bin.png,{}"),
        ("list.txt", "0.bin.png\tab\n1.bin.png\tcd\n../scans/0.bin.png\t{}"),
        ("labels.json", '{{"0.bin.png": "ab", "1.bin.png": "cd", "0.bin.png": "{}"}}'),
    ],
)
def test_an_image_with_two_labels_is_refused_and_one_that_is_listed_twice_is_not(tmp_path, name, content):
    folder = write_lines(tmp_path / "scans", ["ab", "cd"])
    (folder / name).write_text(content.format("ab"))
    assert read(TextLines(folder / name)).assets.alphabet == list("abcd")
    (folder / name).write_text(content.format("ba"))
    for data in (TextLines(folder / name), TextLines(folder, labels=folder / name)):
        with pytest.raises(InputError, match='two different labels, "ab" and "ba"'):
            read(data)


def test_a_graph_exports_the_vectors_of_the_nodes_that_are_asked_for(notes):
    model = oomkit.load(STORED / "1" / "latent_space-tuned")
    every = {row["node"]: row for row in model.predict(export="vectors").to_pylist()}
    for asked, names in (
        (["n7"], ["n7"]),
        (["n9", "nobody", "n2"], ["n9", "n2"]),
        ([("n1", "n5"), ("n1", "n3")], ["n1", "n5", "n3"]),
    ):
        assert model.predict(asked, export="vectors").to_pylist() == [every[name] for name in names]
    assert any('"nobody"' in note for note in notes)


spellings = st.lists(st.sampled_from(["7", "7.0", "7.00", "007", "7.5", "70", "-7", "-7.0", "a", "a.0", "0", "0.0"]))


@given(spellings, spellings)
def test_an_id_is_found_as_it_is_spelled_or_else_as_the_same_whole_number(first, second):
    def whole(name):
        return name if name == "a.0" else name.removesuffix(".00").removesuffix(".0")

    known = list(dict.fromkeys(first))
    numbers = lookup(pa.array(second, pa.string()), pa.array(known, pa.string()))
    for name, number, single in zip(second, numbers, map(Numbers(known).find, second), strict=True):
        if name in known:
            assert known[number] == known[single] == name
        elif whole(name) in map(whole, known):
            assert whole(known[number]) == whole(known[single]) == whole(name)
        else:
            assert number == single == -1
    both = vocabulary(pa.array(first, pa.string()), pa.array(second, pa.string())).to_pylist()
    assert both == known + list(dict.fromkeys(name for name, n in zip(second, numbers, strict=True) if n < 0))


def test_a_stored_run_with_float_ids_serves_their_whole_numbers_in_its_export_too(tmp_path):
    shutil.unpack_archive(STORED / "2" / "recsys_dssm-timed.tar.xz", run := tmp_path / "run")
    oomkit.export_model(run, tmp_path / "out")
    exported, model = runpy.run_path(str(tmp_path / "out" / "run_model.py"))["Recommender"](), oomkit.load(run)
    expected = model.predict(["7.0"])["item"].to_pylist()
    assert model.predict([7])["item"].to_pylist() == [row["item"] for row in exported(7)] == expected
    assert model.predict(["nobody"])["item"].to_pylist() != expected


def test_what_is_given_overrules_the_earlier_run_and_the_defaults_for_fine_tuning(tmp_path, monkeypatch):
    shutil.unpack_archive(STORED / "2" / "ocr_crnn-finetuned.tar.xz", tmp_path)
    plain = train_config([f"init_from={tmp_path}", "data.train=more"])
    assert (plain["recipe"], plain["data"]["height"], plain["task"]["easing"]) == ("tuned", 16, 0)
    assert plain["optimizer"]["lr"] == pytest.approx(
        0.2 * train_config(["case=ocr_crnn", "recipe=tuned"])["optimizer"]["lr"]
    )
    assert plain["data"]["test"] is None and plain["data"]["rendered_lines"] is None
    with pytest.raises(InputError, match="data is gone"):
        train_config([f"init_from={tmp_path}"])
    monkeypatch.chdir(tmp_path)  # the stored paths are relative
    own = train_config([f"init_from={tmp_path}", "optimizer.lr=0.5", "trainer.max_epochs=40", "model.dropout=0"])
    assert (own["optimizer"]["lr"], own["trainer"]["max_epochs"], own["model"]["dropout"]) == (0.5, 40, 0)
    assert own["model"]["hidden"] == 2 and own["data"]["train"].endswith("data/train")
    assert train_config([f"init_from={tmp_path}", "optimizer=sgd"])["optimizer"]["_target_"] == "torch.optim.SGD"
    assert "hidden" not in train_config([f"init_from={tmp_path}", "recipe=reference"])["model"]


def test_three_new_pairs_keep_the_threshold_and_may_bring_labels_of_their_own(tmp_path):
    def pairs(name, numbers, labels):
        rows = (f"w{n} w{n + 1},w{n + 50 * (n % 2)} w{n + 1},{labels[n % 2]}\n" for n in numbers)
        (tmp_path / name).write_text("text_a,text_b,label\n" + "".join(rows))
        return f"data.train={tmp_path / name}"

    small = "case=siamese_lstm", "model.hidden=4", "task.subword_buckets=64", "trainer.max_epochs=1"
    train(tmp_path / "a", *small, pairs("a.csv", range(80), ["like", "not"]), "data.label_scores={like:1,not:0}")
    threshold = oomkit.load(tmp_path / "a").decision.threshold
    later = f"init_from={tmp_path / 'a'}", "data.label_scores={same:1,other:0}", "trainer.max_epochs=1"
    for count, verdict in ((3, "kept unchecked"), (12, "too few to trust")):
        new = pairs("b.csv", range(100, 100 + count), ["same", "other"])
        assert verdict in train(tmp_path / str(count), *later, new)["headline"]
        assert oomkit.load(tmp_path / str(count)).decision.threshold == threshold != 0.5


def test_a_second_run_that_is_told_not_to_validate_says_that_it_is_unchecked(tmp_path):
    first = f"init_from={STORED / '1' / 'cluster_lstm-reference'}"
    assert "kept unchecked" in train(tmp_path, first, "trainer.limit_val_batches=0", "trainer.max_steps=1")["headline"]


def test_predict_takes_the_positions_that_training_had(tmp_path):
    (path := tmp_path / "edges.csv").write_text("".join(f"{n},{n % 13},{13 + n % 11}\n" for n in range(60)))
    train(tmp_path / "run", "case=latent_space", f"data.train={path}", "data.columns=[1,2]", "trainer.max_steps=1")
    model = oomkit.load(tmp_path / "run")
    assert model.predict(path) == model.predict([(n % 13, 13 + n % 11) for n in range(60)])


def test_a_log_that_has_all_the_earlier_clicks_does_not_count_their_weights_again():
    log = pd.DataFrame({"user": np.arange(90) % 9, "item": np.arange(90), "plays": 4})
    first = read(Clicks(log[:60], weights="plays"))
    for new, counts in ((log, {1}), (log[30:], {1, 2})):
        (later := Clicks(new, weights="plays")).inherit(first.assets, first.sample_keys)
        assert set(read(later).assets.weights.data) == counts


def test_grades_that_lack_the_ends_of_the_earlier_scale_keep_that_scale():
    def scale(grades, earlier=None):
        data = SentencePairs(
            pd.DataFrame({"text_a": "a", "text_b": [f"b{n}" for n in range(40)], "score": np.resize(grades, 40)})
        )
        if earlier:
            data.inherit(earlier.assets, earlier.sample_keys)
        return read(data)

    first = scale([0, 2.5, 5])
    assert scale([1, 2.5, 4.5], first).assets.labels == first.assets.labels
    assert scale([0, 0.5, 1], first).assets.labels["alike"] == 1


def test_an_older_fine_tuned_run_is_not_resumed_as_its_own_parent(tmp_path, monkeypatch, capsys):
    shutil.unpack_archive(STORED / "2" / "recsys_dssm-finetuned.tar.xz", tmp_path)
    monkeypatch.chdir(tmp_path)
    train(tmp_path, f"resume={tmp_path}", f"init_from={tmp_path}", status=2)
    assert "needs the run that it started from" in capsys.readouterr().err


OWN_READ = """
from oomkit.data import split_indices

class Reviews(DataModule):
    def read(self):
        table = self.table(self.train, [TEXT, STARS])
        texts, stars = table.ids("text"), table.numbers("stars", "Give 1 to 5.")
        for name, rows in zip(("train", "val"), split_indices(len(table), self.val_fraction, self.seed)):
            self.splits[name] = Rated(texts.take(rows), stars[rows])
        self.assets = {"mean": float(stars.mean())}
        self.remember(texts, stars)
"""


def test_a_case_that_overrides_read_trains_fine_tunes_and_resumes_and_is_told_what_it_lacks(tmp_path, monkeypatch):
    folder = shutil.copytree(ROOT / "examples" / "own_case", tmp_path / "own")
    source = (folder / "review_stars.py").read_text()
    (folder / "own_read.py").write_text(source + OWN_READ)
    (folder / "case" / "own_read.yaml").write_text(
        (folder / "case" / "review_stars.yaml").read_text().replace("review_stars.", "own_read.")
    )
    monkeypatch.syspath_prepend(folder)
    own = "--config-dir", str(folder)
    train(tmp_path / "a", *own, "case=own_read", f"data.train={folder / 'reviews.csv'}", "trainer.max_epochs=1")
    later = train(tmp_path / "b", *own, f"init_from={tmp_path / 'a'}", "size=demo", "trainer.max_epochs=1")
    assert later["start"] and "may hold samples that the earlier run trained on" in later["headline"]
    shutil.rmtree(tmp_path / "a")
    assert train(tmp_path / "b", *own, f"resume={tmp_path / 'b'}", "trainer.max_epochs=2")["start"] == later["start"]


@pytest.mark.slow
@needs_real_data
def test_twenty_lines_of_a_new_book_lower_the_error_rate_on_its_other_lines(tmp_path):
    data = REAL_DATA / "ocr" / "fraktur-lines"

    def listed(name, images):
        (tmp_path / name).write_text("".join(f"{data / image}\n" for image in images))
        return tmp_path / name

    first, second = (
        [name for name in (data / "train.txt").read_text().split() if book in name] for book in ("frapan", "munzinger")
    )
    train(
        tmp_path / "a", "case=ocr_crnn", "recipe=tuned", f"data.train={listed('a.txt', first)}", "trainer.max_epochs=5"
    )
    for seed in range(3):
        lines = RNG(seed).permutation(second)
        train(
            run := tmp_path / str(seed),
            f"init_from={tmp_path / 'a'}",
            f"data.train={listed('b.txt', lines[:20])}",
            f"seed={seed}",
        )
        before, after = (
            oomkit.evaluate(one, listed("rest.txt", lines[20:]))["metrics"]["cer"] for one in (tmp_path / "a", run)
        )
        if not seed:
            figure("after", "fraktur-lines", "first", before)
            figure("after", "fraktur-lines", "second", after)
        print(f"seed {seed}: {before:.4f} to {after:.4f}")
        assert after < before
