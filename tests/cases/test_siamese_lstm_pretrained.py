import json
import shutil
import signal

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import SignalAt, command, inject, matrix, result_of, train, weights
from torch import nn

import oomkit
from benchmarks import tiny_encoder
from oomkit.cli import main
from oomkit.config.build import build_data, build_task
from oomkit.config.compose import train_config
from siamese_lstm.io.generate import generate_pairs
from siamese_lstm.large_batches.gradient_cache import cached
from siamese_lstm.large_batches.parts import MicroBatches

CASE = "case=siamese_lstm"
TEXTS = ["w1 w2 w3", "", "Unknown words, 猫", "w7 " * 200]


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return tiny_encoder.build(tmp_path_factory.mktemp("tiny, (bert)"))


@pytest.fixture
def pretrained(encoder):
    return CASE, "recipe=pretrained", f"model.encoder={encoder}"


def write_rows(path, kind, count=96):
    first, second, labels = (np.asarray(part) for part in generate_pairs(count, 200, 12, 0))
    columns = {
        "graded": {"text_a": first, "text_b": second, "score": labels},
        "binary": {"text_a": first, "text_b": second, "label": (labels > 0.5) * 1},
        "positives": {"anchor": first, "positive": second},
        "triplets": {"anchor": first, "positive": second, "negative": np.roll(second, 7)},
    }[kind]
    path.write_text("\n".join(",".join(map(str, row)) for row in [columns, *zip(*columns.values(), strict=True)]))
    return f"data.train={path}"


def test_a_run_learns_needs_nothing_outside_its_folder_and_exports_for_the_library(tmp_path, encoder, monkeypatch):
    from sentence_transformers import SentenceTransformer

    source, run = tmp_path / "source", tmp_path / "run"
    SentenceTransformer(str(encoder), prompts={"own": "w9 w8 "}, default_prompt_name="own").save(str(source))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    settings = "recipe=pretrained", f"model.encoder={source}", "optimizer.dense.lr=0.003", "trainer.max_epochs=2"
    result = train(run, CASE, *settings, write_rows(tmp_path / "pairs.csv", "graded", 800))
    scores = result["metrics"]
    assert scores["val_pearson"] > result["start"]["val_pearson"] + 0.05
    assert not [name for name in weights(run) if "word_embeddings" in name]
    for folder in source, tmp_path / "cache":
        shutil.rmtree(folder)

    assert train(run, f"resume={run}", "trainer.max_epochs=3")["metrics"]["steps"] > scores["steps"]
    assert [json.loads(row)["epoch"] for row in (run / "metrics.jsonl").read_text().splitlines()] == [0, 1, 2, 3]
    assert main(["evaluate", f"run={run}", f"input={tmp_path / 'pairs.csv'}", "prevent_leaks=false"]) == 0
    model = oomkit.load(run)
    found = model.predict(["w1 w2"], corpus=["w5 w6", "w2 w1 w3"], k=2)
    as_pairs = model.predict([("w1 w2", match) for match in found["match"].to_pylist()])
    np.testing.assert_allclose(found["score"], as_pairs["score"], atol=1e-5)
    assert main(["export", f"run={run}", f"output={tmp_path / 'exported'}"]) == 0
    theirs = SentenceTransformer(str(tmp_path / "exported")).encode(TEXTS, normalize_embeddings=True)
    np.testing.assert_allclose(model.model.encode(TEXTS).detach(), theirs, atol=1e-5)


def test_on_a_card_the_encoder_takes_no_kernel_from_the_hub(tmp_path, pretrained, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert train(tmp_path / "plan", *pretrained, "plan=true", "memory.gpu=t4")["status"] == "ok"


def test_training_that_harms_leaves_the_encoder_as_it_was(tmp_path, pretrained):
    from sentence_transformers import SentenceTransformer

    settings = write_rows(tmp_path / "rows.csv", "graded", 600), "optimizer.dense.lr=10", "trainer.max_epochs=1"
    result = train(tmp_path / "run", *pretrained, *settings, draw=True)
    assert result["metrics"].items() >= (result["start"] | {"best_epoch": 0}).items()
    theirs = SentenceTransformer(pretrained[-1].partition("=")[2]).encode(TEXTS, normalize_embeddings=True)
    np.testing.assert_allclose(oomkit.load(tmp_path / "run").model.encode(TEXTS).detach(), theirs, atol=1e-5)


@pytest.mark.parametrize("kind", matrix(["binary", "positives", "triplets"], "triplets"))
def test_each_kind_of_label_trains_resumes_exactly_and_has_a_true_plan(tmp_path, pretrained, monkeypatch, kind):
    settings = *pretrained, write_rows(tmp_path / "rows.csv", kind), "data.micro_batch_size=8", "trainer.max_epochs=2"
    real = train(tmp_path / "whole", *settings)["memory"]["peak_tensor_bytes"]
    assert train(tmp_path / "plan", *settings, "plan=true")["memory"]["peak_tensor_bytes"] == pytest.approx(
        real, rel=0.1
    )
    with monkeypatch.context() as patch:
        inject(patch, SignalAt(2, signal.SIGINT))
        train(tmp_path / "broken", *settings, status=130)
    train(tmp_path / "broken", f"resume={tmp_path / 'broken'}")
    torch.testing.assert_close(*(weights(tmp_path / run, "last.ckpt") for run in ("whole", "broken")), rtol=0, atol=0)
    assert result_of(tmp_path / "broken")["start"]["val_auc"] > 0.5


@pytest.mark.slow
def test_it_trains_in_two_processes_in_bf16_on_the_device_and_from_an_earlier_run(tmp_path, pretrained, device):
    settings = *pretrained, "size=smoke", "data.micro_batch_size=8", "trainer.max_steps=3"
    done = command("train.py", *settings, f"out={tmp_path / 'two'}", "trainer.devices=2", "trainer.accelerator=cpu")
    assert done.returncode == 0, done.stderr
    loss = train(tmp_path / "plain", *settings)["metrics"]["train_loss"]
    assert train(tmp_path / "bf16", *settings, "trainer.precision=bf16-mixed")["metrics"][
        "train_loss"
    ] == pytest.approx(loss, rel=0.05)
    assert device.train(tmp_path / "device", *settings).result["metrics"]["train_loss"] == pytest.approx(loss, rel=0.05)
    later = train(tmp_path / "later", *settings, f"init_from={tmp_path / 'plain'}")["start"]
    assert later["val_pearson"] == pytest.approx(result_of(tmp_path / "plain")["metrics"]["val_pearson"], abs=1e-4)


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda folder: (folder / "model.safetensors").rename(folder / "pytorch_model.bin"), "pickles"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut"), "cannot be read as an encoder"),
        (
            lambda folder: (folder / "modules.json").write_text(
                json.dumps([{"name": "0", "path": "", "type": "this.s"}])
            ),
            "cannot be read as an encoder",
        ),
        (shutil.rmtree, "model.encoder=FOLDER"),
    ],
    ids=["a pickle", "damaged", "code of its own", "missing"],
)
def test_an_encoder_that_cannot_be_used_gets_one_line(tmp_path, encoder, capsys, spoil, said):
    spoil(folder := shutil.copytree(encoder, tmp_path / "encoder"))
    train(tmp_path / "run", CASE, "recipe=pretrained", f"model.encoder={folder}", status=2)
    output = capsys.readouterr()
    assert said in output.err.splitlines()[-1] and "Zen of Python" not in output.out


@pytest.mark.parametrize("kind", ["graded", "triplets"])
@pytest.mark.parametrize("recipe", ["reference", "tuned", "pretrained"])
def test_a_cached_batch_has_the_gradient_of_the_whole_one(tmp_path, pretrained, recipe, kind):
    model = pretrained if recipe == "pretrained" else (CASE, f"recipe={recipe}", "model.hidden=16")
    config = train_config([*model, write_rows(tmp_path / "rows.csv", kind)])
    (data := build_data(config)).setup()
    task, samples, gradients = build_task(config, data.assets).eval(), data.splits["train"], []
    for samples.micro_batch_size in None, 7:
        batch = samples.collate(np.arange(40), np.random.default_rng(0))
        task.zero_grad()
        task.training_step(batch, 0).backward()
        gradients.append({name: one.grad.to_dense() for name, one in task.named_parameters() if one.grad is not None})
    largest = max(one.abs().max() for one in gradients[0].values())
    assert isinstance(batch, MicroBatches) and largest > 0
    torch.testing.assert_close(*gradients, rtol=0, atol=min(1e-5, 0.01 * largest))


def test_the_second_pass_drops_what_the_first_one_dropped():
    encoder, inputs, gradients = nn.Sequential(nn.Linear(8, 64), nn.Dropout(), nn.Linear(64, 4)), torch.randn(30, 8), []
    for join in cached, lambda encode, parts: torch.cat([encode(part) for part in parts]):
        torch.manual_seed(1)
        vectors = join(encoder, inputs.split(7))
        loss = F.cross_entropy(vectors[:15] @ vectors[15:].T, torch.arange(15))
        gradients.append(torch.autograd.grad(loss, list(encoder.parameters())))
    torch.testing.assert_close(*gradients, rtol=0, atol=1e-6)


def test_the_report_names_micro_batches_and_they_make_the_batch_fit(tmp_path):
    settings = CASE, "recipe=tuned", write_rows(tmp_path / "rows.csv", "positives", 600), "data.batch_size=512"
    settings += "memory.budget=80MiB", "trainer.max_epochs=1", "task.subword_buckets=1024"
    fixes = [finding["fix"] for finding in train(tmp_path / "whole", *settings, status=3)["findings"]]
    assert "data.micro_batch_size" in fixes[0] and "accumulate" not in "".join(fixes)
    train(tmp_path / "cached", *settings, "data.micro_batch_size=32")
