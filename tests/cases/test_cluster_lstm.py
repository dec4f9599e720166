import io
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import (
    REAL_DATA,
    ROOT,
    command,
    damaged,
    damages,
    figure,
    matrix,
    needs_real_data,
    predict,
    result_of,
    train,
)
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torchmetrics.functional.classification import multiclass_f1_score

import oomkit
from cluster_lstm import ClusterLSTM, SequenceClassifier, Sequences, compiled_sums, tiled_sums
from cluster_lstm.bugs import average_as_posted
from cluster_lstm.io.files import read_series
from cluster_lstm.io.generate import generate_series
from cluster_lstm.io.series import Known
from oomkit.data.reader import ReadOptions
from oomkit.support.units import MiB


@pytest.mark.parametrize("options", [{"average": average_as_posted}, {"clustering": False}])
def test_the_average_as_posted_is_a_plain_lstm_and_the_fifth_gate_gets_no_gradient(options):
    ours, plain = ClusterLSTM(3, 2, hidden=5, **options).double(), nn.LSTM(3, 5, batch_first=True).double()
    own = ours.from_input.weight, ours.from_hidden.weight, ours.from_input.bias, torch.zeros(20)
    plain.load_state_dict({name: weight[:20] for name, weight in zip(plain.state_dict(), own, strict=True)})
    inputs, lengths = torch.randn(4, 6, 3, dtype=torch.float64), torch.tensor([2, 6, 4, 4])
    logits = ours(inputs, lengths)
    torch.testing.assert_close(logits, ours.classify(plain(inputs)[0][range(4), lengths - 1]), rtol=0, atol=1e-14)
    logits.sum().backward()
    assert ours.from_input.weight.grad[20:].abs().sum() < 1e-14 < ours.from_input.weight.grad[:20].abs().sum()


def test_a_sequence_that_has_ended_is_nobodys_neighbour():
    network, inputs, counts = ClusterLSTM(3, 2, hidden=5), torch.randn(3, 4, 3), []

    def counting(own, sensitivity, neighbours):
        counts.append(len(neighbours))
        return tiled_sums(own, sensitivity, neighbours)

    network.sums, lengths = counting, torch.tensor([1, 4, 2])
    before = network(inputs, lengths)
    assert counts == [9, 6, 3, 3]
    inputs[0, 1:] = 99
    assert torch.equal(network(inputs, lengths), before)


@pytest.mark.parametrize("stored", [False, True])
def test_only_stored_neighbours_make_a_prediction_independent_of_its_batch(stored):
    network = ClusterLSTM(3, 2, 8, stored_neighbours=stored, convolution=3, pooled=True, sums=compiled_sums)
    network(torch.randn(9, 4, 3), torch.full((9,), 4))
    inputs, lengths = torch.randn(5, 7, 3), torch.tensor([5, 7, 3, 7, 1])
    inputs[0, 5:] = 0
    together, alone = network.eval()(inputs, lengths)[0], network(inputs[:1, :5], lengths[:1])[0]
    assert torch.allclose(together, alone, atol=1e-6) == stored


def npz():
    x = np.array([[[1, 10], [2, 20], [3.5, 30]], [[4, 40], [0, 0], [0, 0]]])
    np.savez(file := io.BytesIO(), x=x, y=np.array(["07", "b"]), lengths=np.array([3, 1]))
    return file.getvalue()


FILES = {
    "s.npz": npz(),
    "s.ts": b"#note\r\n@problemName s\r\n@classLabel true 07 b\r\n@DATA\r\n1,2,3.5:10,20,30:07\r\n4,?:40,?:b\r\n",
    "s.csv": b"ID;Time;u;v;Class\nx;10;3,5;30;07\ny;1;4;40;b\nx;1;1;10;07\nx;2;2;20;07\n",
    "dates.csv": b"id,date,u,v,label\nx,2026-01-03,3.5,30,07\nx,2025-12-31,1,10,07\nx,2026-01-02,2,20,07\n"
    b"y,2026-01-01,4,40,b",
}


def read(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    return read_series(tmp_path / name, ReadOptions(), Known())


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_sequences(tmp_path, name):
    series = read(tmp_path, name, FILES[name])
    assert series.values.tolist() == [[1, 10], [2, 20], [3.5, 30], [4, 40]]
    assert (series.lengths.tolist(), series.labels.to_pylist()) == ([3, 1], ["07", "b"])


@pytest.mark.parametrize(
    ("name", "more", "message"),
    [
        ("s.ts", b"1,?,3:1,2,3:b\n", "line 7"),
        ("s.ts", b"1,2:b\n", "line 7: 1 series"),
        ("s.csv", b"x;2;0;0;07\n", "line 6.*already has that step"),
        ("s.csv", b"x;3;0;0;b\n", "line 6.*one label"),
    ],
)
def test_a_bad_sequence_is_refused_by_line(tmp_path, name, more, message):
    with pytest.raises(oomkit.InputError, match=message):
        read(tmp_path, name, FILES[name] + more)


def test_an_npz_with_pickles_is_refused(tmp_path):
    np.savez(file := io.BytesIO(), x=np.array([[1], [2, 3]], dtype=object))
    with pytest.raises(oomkit.InputError, match="pickled"):
        read(tmp_path, "p.npz", file.getvalue())


@given(st.sampled_from(list(FILES)), damages)
def test_a_damaged_file_is_read_or_refused(tmp_path, name, damage):
    try:
        series = read(tmp_path, name, damaged(FILES[name], damage))
    except oomkit.InputError as error:
        assert name in str(error)
    else:
        assert series.lengths.sum() == len(series.values) > 0
        assert np.isfinite(series.values).all()


@pytest.mark.parametrize("recipe", matrix(("reference", "tuned"), "reference"))
def test_it_learns_from_a_file_sorted_by_class_and_predicts_in_its_order(tmp_path, recipe):
    series = generate_series(400, 16, 6, 3, ragged=True, seed=0)
    y = np.array(series.labels.to_pylist())
    for name, rows in (("train", np.argsort(y[:300])), ("test", 300 + np.argsort(y[300:]))):
        np.savez(tmp_path / name, x=1000 + 50 * series.padded(rows), y=y[rows])
    (data := Sequences(tmp_path / "train.npz", test=tmp_path / "test.npz", batch_size=20)).setup()
    assert all(len(classes.unique()) > 1 for *_, classes in data.test_dataloader())
    settings = f"recipe={recipe}", f"data.train={tmp_path / 'train.npz'}", "model.hidden=32", "trainer.max_epochs=10"
    train(tmp_path / "run", "case=cluster_lstm", *settings)
    rows = predict(tmp_path / "run", tmp_path / "out.jsonl", f"input={tmp_path / 'test.npz'}")
    assert [row["index"] for row in rows] == list(range(100))
    assert np.mean(np.sort(y[300:]) == [row["label"] for row in rows]) > 0.85


def test_the_fix_trains_at_source_size_and_validates_a_batch_of_1000_in_150_mib(tmp_path):
    result = train(tmp_path, "case=cluster_lstm", "size=source", "data.val_batch_size=1000", "trainer.max_steps=2")
    assert result["memory"]["peak_tensor_bytes"] < 150 * MiB


@pytest.mark.slow
def test_a_case_outside_the_package_trains_and_predicts(tmp_path):
    own = "--config-dir", ROOT / "examples" / "own_case"
    run, reviews = tmp_path / "run", own[1] / "reviews.csv"
    done = command("train.py", *own, "case=review_stars", f"data.train={reviews}", f"out={run}")
    assert done.returncode == 0, done.stderr
    stars = np.loadtxt(reviews, delimiter=",", skiprows=1, usecols=1)
    assert result_of(run)["metrics"]["val_error"] < 0.8 * np.abs(stars - np.median(stars)).mean()  # the best constant
    done = command("predict.py", *own, f"run={run}", f"input={reviews}", f"output={tmp_path}/o.csv")
    assert done.returncode == 0, done.stderr
    assert len((tmp_path / "o.csv").read_text().splitlines()) == 81


@pytest.mark.slow
@needs_real_data
@pytest.mark.parametrize(
    ("name", "recipe", "floor"),
    [("mnist-5k", "reference", 0.95), ("mnist-5k", "tuned", 0.975), ("japanese-vowels", "tuned", 0.97)],
)
def test_accuracy_on_real_sequences(tmp_path, name, recipe, floor):
    test, training = sorted(path for path in (REAL_DATA / "sequences" / name).iterdir() if path.suffix != ".md")
    train(tmp_path / "run", "case=cluster_lstm", f"recipe={recipe}", f"data.train={training}")
    guesses = [row["label"] for row in predict(tmp_path / "run", tmp_path / "out.jsonl", f"input={test}")]
    accuracy = np.mean(np.array(guesses) == read_series(test, ReadOptions(), Known()).labels.to_pylist())
    figure("accuracy", name, recipe, accuracy)
    assert accuracy >= floor


@pytest.mark.slow
@needs_real_data
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("clustering", ["true", "false"])
def test_either_cell_tells_speakers_apart_whether_or_not_the_clustering_helps(tmp_path, seed, clustering):
    test, training = sorted((REAL_DATA / "sequences" / "japanese-vowels").glob("*.ts"))
    settings = f"model.clustering={clustering}", f"seed={seed}", f"data.train={training}", f"data.test={test}"
    accuracy = train(tmp_path, "case=cluster_lstm", *settings)["metrics"]["test_accuracy"]
    figure("clustering", "clustering" if clustering == "true" else "plain LSTM", f"seed {seed}", accuracy)
    assert accuracy > 0.9


@given(st.integers(0, 99), st.integers(1, 40))
def test_macro_f1_is_that_of_torchmetrics(seed, count):
    rng = np.random.default_rng(seed)
    guess, truth = rng.integers(6, size=count), rng.integers(7, size=count)
    task = SequenceClassifier(SimpleNamespace(classes=list("abcdef"), make_model=lambda model: model(1, 6)))
    expected = multiclass_f1_score(torch.from_numpy(guess), torch.from_numpy(truth), 7, average="macro")
    assert task.score({"guess": guess, "truth": truth})["macro_f1"] == pytest.approx(float(expected))
