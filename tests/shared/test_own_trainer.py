"""In a plain Lightning Trainer, with the Python defaults, a case trains as the command does."""

import json
from functools import partial

import pandas as pd
import pytest
import torch
from helpers import CASES, ROOT, result_of, train, weights
from pytorch_lightning import Trainer
from shared.test_leaks import CASES as FILES

import oomkit
from cluster_lstm import SequenceClassifier, Sequences
from latent_space import Graph, LatentSpace, LinkPredictor
from ocr_crnn import LineReader, TextLines
from recsys_dssm import Clicks, Recommender, TwoTowers
from siamese_lstm import AlignedSiamese, SentencePairs, Similarity

CLASSES = {
    "recsys_dssm": (Clicks, Recommender),
    "latent_space": (Graph, LinkPredictor),
    "siamese_lstm": (SentencePairs, Similarity),
    "ocr_crnn": (TextLines, LineReader),
    "cluster_lstm": (Sequences, SequenceClassifier),
}
QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}


@pytest.mark.parametrize("case", CASES)
def test_the_weights_are_the_commands_and_the_checkpoint_rebuilds_the_model(tmp_path, case):
    (make_data, make_task), (_, write, ending, _) = CLASSES[case], FILES[case]
    path = write(tmp_path / f"data{ending}", list(range(70)))
    train(run := tmp_path / "run", f"case={case}", f"data.train={path}", "trainer.max_epochs=2", "refit=0", draw=True)
    page = (run / "report.html").read_text()
    assert page.count("data:image") + page.count("<canvas") >= 3  # the results, the learning curves and the memory

    (data := make_data(path)).setup()
    torch.manual_seed(0)
    trainer, task = Trainer(max_epochs=2, default_root_dir=tmp_path, **QUIET), make_task(data.assets)
    trainer.fit(task, data)
    torch.testing.assert_close(task.state_dict(), weights(run, "last.ckpt"), rtol=0, atol=0)
    assert trainer.callback_metrics["train_loss"].isfinite()

    loaded = make_task.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
    given = None if case == "recsys_dssm" else path
    assert loaded.predict(given) == task.predict(given)
    assert sum(len(next(iter(batch.values()))) for batch in trainer.predict(loaded, data)) == len(data.splits["val"])
    assert trainer.test(loaded, data, verbose=False) == []
    with pytest.raises(oomkit.InputError, match=r"oomkit\.load"):
        make_task.load_from_checkpoint(run / "checkpoints" / "last.ckpt")


def test_a_tree_trains_without_validation_and_its_model_is_asked_for_again(tmp_path):
    (data := Graph(pd.DataFrame({"source": range(9), "target": range(1, 10)}))).setup()
    task = LinkPredictor(data.assets, wide := partial(LatentSpace, dim=5), bias_prior=0.7)
    (trainer := Trainer(max_steps=2, enable_checkpointing=False, **QUIET)).fit(task, data)
    trainer.save_checkpoint(path := tmp_path / "a.ckpt")
    with pytest.raises(oomkit.InputError, match="Pass model again"):
        LinkPredictor.load_from_checkpoint(path)
    loaded, pair = LinkPredictor.load_from_checkpoint(path, model=wide), torch.tensor([[0], [1]])
    assert loaded.bias_prior == 0.7 and loaded(pair) == task.model(pair)


def test_training_on_does_not_start_the_weights_afresh():
    (data := Graph(generated={"nodes": 50})).setup()
    task = LinkPredictor(data.assets, optimizer=partial(torch.optim.SGD, lr=0))
    task.load_state_dict({name: value + 1 for name, value in task.state_dict().items()})
    before = task.model.positions.clone()
    Trainer(max_steps=1, enable_checkpointing=False, **QUIET).fit(task, data)
    assert torch.equal(task.model.positions, before)


def test_train_from_python_takes_a_frame_and_returns_the_result(tmp_path, notes):
    edges = pd.DataFrame({"source": [n % 13 for n in range(60)], "target": [13 + n % 11 for n in range(60)]})
    result = oomkit.train("case=latent_space", {"data.train": edges, "trainer.max_epochs": 1}, out=tmp_path)
    assert result == result_of(tmp_path) and result["data"] == {"nodes": 24, "edges": 60, "val_samples": 15}
    assert sum("recipe=tuned ranks missing edges better" in note for note in notes) == 1
    with pytest.raises(oomkit.InputError, match="no setting"):
        oomkit.train("typo=1")


STORED = {  # tasks each with an argument that a subclass now takes, or with weights that have moved
    "latent_space": ({}, ["n1"], {"k": 3}, "RerankingLinkPredictor"),
    "recsys_dssm": ({"model": partial(TwoTowers, width=4, dim=4)}, ["u1"], {"k": 3}, "TunedRecommender"),
    "siamese_lstm": ({"model": partial(AlignedSiamese, hidden=4)}, [("a 1", "b 2")], {}, "Similarity"),
}


@pytest.mark.parametrize("case", STORED)
def test_a_checkpoint_of_format_2_from_a_plain_trainer_predicts_as_it_did(case):
    folder = ROOT / "tests" / "formats" / "2" / "own_trainer"
    parts, request, options, kind = STORED[case]
    task = CLASSES[case][1].load_from_checkpoint(folder / f"{case}.ckpt", **parts)
    assert type(task).__name__ == kind
    expected = json.loads((folder / "expected.json").read_text())[case]
    found = task.predict(request, **options).to_pylist()
    assert found == [row | {"score": pytest.approx(row["score"], rel=1e-3)} for row in expected]
