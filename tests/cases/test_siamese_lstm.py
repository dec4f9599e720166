import gzip
import os
import shutil
import struct

import numpy as np
import pyarrow as pa
import pytest
import torch
from helpers import REAL_DATA, damaged, damages, figure, needs_real_data, predict, train, weights
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy import stats
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import oomkit
from benchmarks.time_siamese_lstm import copy_weights
from oomkit.data import read_table, split_indices
from siamese_lstm import AlignedSiamese, MaskedBiLSTM, SentencePairs, Siamese, WordVectors
from siamese_lstm.io.corpus import Corpus, subword_hashes, tokenize
from siamese_lstm.io.files import LABEL, TEXTS
from siamese_lstm.io.generate import generate_pairs
from siamese_lstm.model import Pooling, Subwords
from siamese_lstm.scoring.calibration import calibrated, fit_weights, straight

WORDS = ["the", "Ёж", "a\u00a0b", "\u2009", "007", "the"]
VALUES = np.arange(18, dtype=np.float32).reshape(6, 3) / 4 - 1
LINES = "".join(f"{word} {' '.join(map(str, row))} \n" for word, row in zip(WORDS, VALUES, strict=True))
FASTTEXT = b"".join(
    [
        struct.pack("<14id3i2q", 793712314, 12, 3, 5, 5, 1, 5, 1, 2, 2, 0, 0, 0, 100, 1e-4, 6, 6, 0, 6, -1),
        *(word.encode() + b"\0" + struct.pack("<qb", 1, 0) for word in WORDS),
        struct.pack("<?2q", False, 6, 3) + VALUES.tobytes(),
    ]
)
FILES = {
    "fasttext.vec": f"6 3\n{LINES}".encode(),
    "fasttext.vec.gz": gzip.compress(f"6 3\n{LINES}".encode(), mtime=0),
    "windows.vec": f"6 3\n{LINES}\n".replace("\n", "\r\n").encode("utf-8-sig"),
    "utf16.vec": f"6 3\n{LINES}".encode("utf-16"),
    "glove.txt": LINES.replace(" \n", "\n").encode(),
    "word2vec.bin": b"6 3\n"
    + b"".join(w.encode() + b" " + row.tobytes() + b"\n" for w, row in zip(WORDS, VALUES, strict=True)),
    "fasttext.bin": FASTTEXT,
}


def opened(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    return WordVectors.open(tmp_path / name)


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_vectors(tmp_path, name):
    found = opened(tmp_path, name, FILES[name])[[*WORDS[:5], "THE", "unknown"]]
    np.testing.assert_array_equal(found, [*VALUES[:5], VALUES[0], np.zeros(3)])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (f"7 3\n{LINES}", "has 6 vectors, but declares 7"),
        (f"7 3\n{LINES}short 1.0 2.0\n", "line 8.*not a word and 3 numbers"),
        (f"{LINES}long 1.0 2.0 3.0 4.0\n", "line 7"),
        (f"{LINES}bad 1.0 nan 2.0\n", "line 7"),
        ("1 999999999\nword 1\n", "999999999 values"),
    ],
)
def test_a_bad_vector_file_is_refused(tmp_path, content, message):
    with pytest.raises(oomkit.InputError, match=message):
        opened(tmp_path, "bad.vec", content.encode())


@given(st.sampled_from(list(FILES)), damages)
def test_a_damaged_vector_file_is_read_or_refused(tmp_path, name, damage):
    try:
        vectors = opened(tmp_path, name, damaged(FILES[name], damage))
    except oomkit.InputError as error:
        assert name in str(error)
    else:
        assert np.isfinite(vectors[WORDS]).all()


def test_the_cache_is_used_again_until_the_file_changes(tmp_path):
    first, stat = opened(tmp_path, "v.vec", b"1 2\nword 1 2\n"), (tmp_path / "v.vec").stat()
    assert WordVectors.open(tmp_path / "v.vec").file.stat().st_ino == first.file.stat().st_ino
    (tmp_path / "v.vec").write_bytes(b"1 2\nword 3 4\n")
    os.utime(tmp_path / "v.vec", ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert WordVectors.open(tmp_path / "v.vec")[["word"]].tolist() == [[3, 4]]
    assert not first.folder.exists()


@needs_real_data
@pytest.mark.parametrize("path", sorted(REAL_DATA.glob("vectors/formats/*.[bvt]*")), ids=lambda path: path.name)
def test_real_files_read_as_gensim_reads_them(path):
    models = pytest.importorskip("gensim.models")
    if path.name == "lee_fasttext.bin":
        with pytest.raises(oomkit.InputError, match="layout from before 2017"):
            WordVectors.open(path)
        return
    ours = WordVectors.open(path)
    if ours.layout.buckets:
        theirs = models.fasttext.load_facebook_vectors(str(path))
    else:
        theirs = models.KeyedVectors.load_word2vec_format(
            path, binary=path.suffix == ".bin", no_header="glove" in path.name
        )
    words = theirs.index_to_key + ["unheardof", "неслыханное", "é"] * bool(ours.layout.buckets)
    assert ours.words == len(theirs)
    np.testing.assert_allclose(ours[words], theirs[words], atol=1e-6)


def test_any_script_is_split_into_words():
    texts = ["Don't stop, Ёж!", "我爱猫 cats", "नमस्ते दुनिया", "  ", "e\u0301"]
    expected = [["Don", "'", "t", "stop", ",", "Ёж", "!"], ["我", "爱", "猫", "cats"], ["नमस्ते", "दुनिया"], [""], ["é"]]
    assert tokenize(pa.array(texts)).to_pylist() == expected


def test_subword_hashes_never_change_since_stored_models_depend_on_them():
    assert subword_hashes("ёж") == [1278122232, 1676705031, 2302412432, 2372179960]


def test_the_dense_lstm_matches_a_packed_one_in_value_and_gradient():
    packed, ours = nn.LSTM(4, 5, 2, batch_first=True, bidirectional=True), MaskedBiLSTM(4, 5, 2)
    copy_weights(packed, ours)
    inputs, lengths = torch.randn(3, 6, 4, requires_grad=True), torch.tensor([6, 3, 5])
    theirs = pad_packed_sequence(packed(pack_padded_sequence(inputs, lengths, True, False))[0], True)[0]
    mine = ours(inputs, lengths) * (torch.arange(6) < lengths[:, None])[..., None]
    torch.testing.assert_close(mine, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(states.square().sum(), inputs) for states in (mine, theirs)))


def test_max_pooling_over_negative_states_is_negative():
    assert Pooling(1, "max")(torch.tensor([[[-2.0], [-1.0], [0.0]]]), torch.tensor([[True, True, False]])).item() == -1


CORPUS = Corpus(pa.array(["a b c d e f", "b c a", "e d c b a", ""]), 300, None, subwords=True)


def model_of(kind):
    options = {} if kind == "tuned" else {"pooling": kind}
    return (AlignedSiamese if kind == "tuned" else Siamese)(0, Subwords(64, 8), hidden=6, **options).eval()


@pytest.mark.parametrize("kind", ["mean", "max", "attention", "tuned"])
def test_a_text_has_one_vector_and_a_pair_one_score_in_any_batch_and_order(kind):
    model = model_of(kind)
    alone = torch.cat([model.encode(CORPUS.batch(np.array([text]))) for text in range(4)])
    torch.testing.assert_close(model.encode(CORPUS.batch(np.arange(4))), alone)
    torch.testing.assert_close(model(CORPUS.batch(np.array([0, 1, 2, 3])))[1:], model(CORPUS.batch(np.array([3, 1]))))


@pytest.mark.parametrize("kind", ["max", "tuned"])
def test_an_identical_or_empty_pair_has_a_finite_gradient(kind):
    model = model_of(kind)
    model.loss(CORPUS.batch(np.array([0, 3, 0, 3])), torch.tensor([0.0, 1.0])).backward()
    assert all(weight.grad.to_dense().isfinite().all() for weight in model.parameters())


def test_the_contrastive_loss_is_the_originals_with_y_for_dissimilar():
    model, texts, y = model_of("max"), CORPUS.batch(np.arange(4)), torch.tensor([1.0, 0.0])
    d = torch.pairwise_distance(*model.encode(texts).chunk(2), eps=0)
    torch.testing.assert_close(model.loss(texts, 1 - y), ((1 - y) * d**2 + y * (2 - d).clamp(min=0) ** 2).mean())


@pytest.mark.parametrize(("recipe", "floor"), [("reference", 0.6), ("tuned", 0.9)])
def test_it_learns_graded_similarity(tmp_path, recipe, floor):
    settings = "data.generated.pairs=800", "trainer.max_epochs=4"
    assert train(tmp_path, "case=siamese_lstm", f"recipe={recipe}", *settings)["metrics"]["val_spearman"] > floor


def test_calibration_starts_as_the_mean_and_learns_a_curve_that_no_blend_has():
    opinions = np.random.default_rng(0).random((2000, 2))
    np.testing.assert_allclose(calibrated(opinions, straight(2)), opinions.mean(axis=1))
    alike = 0.1 + 0.8 * opinions[:, 0] ** 4
    weights = fit_weights(opinions[:1000], alike[:1000])
    np.testing.assert_allclose(calibrated(opinions[1000:], weights), alike[1000:], atol=0.04)


@given(st.lists(st.tuples(st.floats(-1, 1), st.floats(0, 1), st.floats(-1, 2)), min_size=1, max_size=40))
def test_whatever_it_is_fitted_to_a_calibrated_score_rises_with_each_opinion_and_stays_in_range(rows):
    rows, rising = np.array(rows), np.linspace(0, 1, 11)
    weights = fit_weights(rows[:, :2], rows[:, 2])
    for opinions in (np.c_[rising, np.full(11, 0.5)], np.c_[np.full(11, 0.5), rising]):
        scores = calibrated(opinions, weights)
        assert (np.diff(scores) > 0).all() and scores[0] >= 0 and scores[-1] <= 1


def test_predict_uses_the_curves_of_validation_and_the_test_split_does_not_move_them(tmp_path):
    first, second, labels = generate_pairs(240, 100, 8, 0)
    rows = [f"{a},{b},{label**3}\n" for a, b, label in zip(first, second, labels, strict=True)]
    settings = ["case=siamese_lstm", "recipe=tuned", "model.hidden=8", "task.subword_buckets=512"]
    for number, split in enumerate(("train", "val", "test")):
        (tmp_path / f"{split}.csv").write_text("text_a,text_b,label\n" + "".join(rows[number::3]))
        settings.append(f"data.{split}={tmp_path / split}.csv")
    metrics = train(tmp_path / "run", *settings, "trainer.max_epochs=1")["metrics"]
    assert not np.allclose(weights(tmp_path / "run")["decision.curves"], straight(2))
    model, found = oomkit.load(tmp_path / "run"), {}
    for number, split in ((1, "val"), (2, "test")):
        found[split] = stats.pearsonr(model.predict(tmp_path / f"{split}.csv")["score"], labels[number::3] ** 3)[0]
    assert metrics["test_pearson"] == pytest.approx(found["test"], abs=1e-5)
    assert metrics["val_pearson"] < found["val"]  # the curves that it ships have seen all of those pairs


def write_pairs(path, alike, unlike):
    rng = np.random.default_rng(0)
    texts = [" ".join(rng.choice(["cat", "dog", "кот", "sun", "sea", "car", "red", "old"], 3)) for _ in range(301)]
    rows = [(text, text, alike) if n % 2 else (text, "nothing of the kind", unlike) for n, text in enumerate(texts)]
    path.write_text("sentence1\tsentence2\tlabel\n" + "".join("{}\t{}\t{}\n".format(*row) for row in rows))
    return (
        "case=siamese_lstm",
        f"data.train={path}",
        "model.hidden=8",
        "task.subword_buckets=512",
        "trainer.max_epochs=4",
    )


@pytest.mark.parametrize("recipe", ["reference", "tuned"])
def test_without_vectors_and_with_the_originals_labels_higher_still_scores_alike(tmp_path, notes, recipe):
    settings = write_pairs(tmp_path / "pairs.tsv", alike=0, unlike=1)
    train(tmp_path / "run", *settings, f"recipe={recipe}", "data.higher_is_alike=false", "data.max_tokens=3")
    assert any("are cut to data.max_tokens=3" in note for note in notes)
    same, different = (
        oomkit.load(tmp_path / "run")
        .predict([("red cat sea",) * 2, ("red cat sea", "nothing of the kind")])
        .to_pylist()
    )
    assert same["score"] > different["score"]
    assert (same["label"], different["label"]) == (0, 1)


def test_a_run_keeps_unseen_words_without_the_file_or_the_cache_and_not_in_its_checkpoint(tmp_path, notes):
    words = ["cat", "dog", "zebra", "yak", *(f"w{n}" for n in range(773))]
    rows = np.random.default_rng(0).normal(size=(777, 4)).round(3)
    (tmp_path / "v.vec").write_text(
        "".join(f"{word} {' '.join(map(str, row))}\n" for word, row in zip(words, rows, strict=True))
    )
    train(tmp_path / "run", *write_pairs(tmp_path / "pairs.tsv", 1, 0), f"data.vectors={tmp_path / 'v.vec'}")
    assert any("% of the words are unknown" in note for note in notes)
    assert not any(777 in tensor.shape for tensor in weights(tmp_path / "run", "last.ckpt").values())
    shutil.rmtree(WordVectors.open(tmp_path / "v.vec").folder)
    (tmp_path / "v.vec").unlink()
    (tmp_path / "texts.csv").write_text("text\nzebra\nyak\nqqq\nxxx\n")
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    zebra, yak, *unknown = (
        row["vector"]
        for row in predict(moved, tmp_path / "v.jsonl", f"input={tmp_path / 'texts.csv'}", "export=vectors")
    )
    assert zebra != yak != unknown[0] == pytest.approx(unknown[1])


SETS = {
    "sick": ("SICK_train.txt", "SICK_trial.txt", "SICK_test_annotated.txt", "en", stats.pearsonr),
    "stsb-ru": ("stsb-ru-train.csv", "stsb-ru-dev.csv", "stsb-ru-test.csv", "ru", stats.spearmanr),
    "mrpc": ("msr-para-train.tsv", "msr-para-val.tsv", "msr-para-test.tsv", "en", None),
}


def test_a_stray_label_among_binary_ones_is_named(tmp_path):
    (tmp_path / "pairs.csv").write_text("".join(f"a cat,a dog,{11 if n == 7 else n % 2}\n" for n in range(1, 99)))
    with pytest.raises(oomkit.InputError, match='line 7: the label is "11", but all except 1 are 0 or 1'):
        SentencePairs(tmp_path / "pairs.csv").setup()


@pytest.mark.slow
@needs_real_data
@pytest.mark.parametrize(
    ("name", "recipe", "floor"),
    [
        ("sick", "tuned", 0.86),
        ("stsb-ru", "tuned", 0.675),
        ("mrpc", "tuned", 0.72),
        ("sick", "reference", 0.669),
        ("sick", "pretrained", 0.885),
        ("stsb-ru", "pretrained", 0.81),
    ],
)
def test_scores_on_real_pairs(tmp_path, name, recipe, floor):
    *files, language, correlation = SETS[name]
    training, val, test = (REAL_DATA / "pairs" / name / file for file in files)
    vectors = REAL_DATA / "vectors" / language / f"{language}.300d.vec.gz"
    settings = f"recipe={recipe}", f"data.train={training}", f"data.val={val}"
    train(tmp_path / "run", "case=siamese_lstm", *settings, *[f"data.vectors={vectors}"] * (recipe != "pretrained"))
    rows = predict(tmp_path / "run", tmp_path / "scores.jsonl", f"input={test}")
    truth = read_table(test, [*TEXTS, LABEL]).numbers("label", "")
    if correlation:
        score = correlation([row["score"] for row in rows], truth).statistic
    else:
        score = np.mean(truth == [row["label"] for row in rows])
    figure("accuracy", name, recipe, score)
    assert score >= floor


def labelled(path, labels):
    path.write_text("text_a,text_b,score\n" + "".join(f"w{n},a dog,{label}\n" for n, label in enumerate(labels)))
    return path


@pytest.mark.parametrize("labels", [[0, 1] * 5, range(10)], ids=["binary", "graded"])
def test_validation_data_with_one_label_gets_a_warning_that_says_so(tmp_path, labels, notes):
    SentencePairs(labelled(tmp_path / "train.csv", labels), labelled(tmp_path / "val.csv", [1] * 12)).setup()
    assert any("val.csv: every label is 1" in note for note in notes)


@given(st.lists(st.sampled_from([0, 0, 0, 0, 1, 2]), min_size=2, max_size=25), st.floats(0.01, 0.99))
def test_our_own_split_has_two_labels_on_each_side_and_changes_only_where_it_must(tmp_path, notes, labels, fraction):
    data = SentencePairs(labelled(tmp_path / "pairs.csv", labels), val_fraction=fraction)
    assume(len(set(labels)) > 1)
    notes.clear()
    data.setup()
    if len(labels) < 4 or len(labels) - max(map(labels.count, labels)) < 2:
        assert any("one class" in note for note in notes)
        return
    splits = [data.splits[name] for name in ("train", "val")]
    assert all(np.ptp(split.alike) for split in splits)
    rows = [[int(word[1:]) for word in split.corpus.words.to_pylist() if word[0] == "w"] for split in splits]
    assert sorted(rows[0] + rows[1]) == list(range(len(labels)))
    drawn = split_indices(len(labels), fraction, seed=0)
    if all(np.ptp(np.take(labels, side)) for side in drawn):
        assert rows == [side.tolist() for side in drawn]


@pytest.mark.parametrize("name", ["meta.json", "words.parquet", "vectors.f32"])
@given(damage=damages | st.none())
def test_a_damaged_file_of_a_converted_table_is_read_or_named_in_one_line(tmp_path, name, damage):
    (tmp_path / "v.vec").write_text("cat 1 2\ndog 3 4\n")
    folder = shutil.copytree(WordVectors.open(tmp_path / "v.vec").folder, tmp_path / "copy", dirs_exist_ok=True)
    content = (folder / name).read_bytes()
    (folder / name).write_bytes(damaged(content, damage) if damage else content[: len(content) // 2])
    try:
        vectors = WordVectors(folder)[["dog"]]
    except oomkit.InputError as error:
        assert name in str(error) and "\n" not in str(error)
    else:
        assert damage and (name == "vectors.f32" or vectors.tolist() == [[3, 4]])
