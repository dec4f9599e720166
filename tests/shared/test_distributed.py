import socket
import subprocess
import sys

import pytest
import torch
from helpers import RECIPES, ROOT, command, matrix, result_of, train

import oomkit

PROBE = """
import torch
from pytorch_lightning import Callback

class Probe(Callback):
    def __init__(self, folder):
        self.folder = folder

    def on_train_end(self, trainer, task):
        counts = {len(values) for values in task.records.values()}, len(trainer.datamodule.splits["val"])
        weights = {name: weight.data for name, weight in task.named_parameters()}
        torch.save((weights, counts), f"{self.folder}/rank{trainer.global_rank}.pt")
"""


def probed(tmp_path, *settings):
    """Arguments for a run in which every process writes down its last weights."""
    (tmp_path / "case").mkdir()
    (tmp_path / "probe.py").write_text(PROBE)
    probe = f"+callbacks.probe={{_target_:probe.Probe,folder:'{tmp_path}'}}"
    return ["train.py", "--config-dir", tmp_path, probe, "size=smoke", f"out={tmp_path / 'run'}", *settings]


def assert_replicas_agree(tmp_path):
    (first, (scored, samples)), (second, _) = (torch.load(tmp_path / f"rank{rank}.pt") for rank in (0, 1))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert scored == {samples}


@pytest.mark.parametrize(("case", "recipe"), matrix(RECIPES, ("recsys_dssm", "tuned")))
def test_two_processes_end_equal_count_each_sample_once_and_resume_as_one(tmp_path, monkeypatch, case, recipe):
    settings = f"case={case}", f"recipe={recipe}", "trainer.max_epochs=2", "data.val_batch_size=23"
    done = command(*probed(tmp_path, *settings, "trainer.devices=2", "trainer.accelerator=cpu"))
    assert done.returncode == 0, done.stderr
    assert_replicas_agree(tmp_path)

    monkeypatch.syspath_prepend(tmp_path)
    run = tmp_path / "run"
    steps = result_of(run)["metrics"]["steps"]
    assert train(run, f"resume={run}", "trainer.devices=1", "trainer.max_epochs=3")["metrics"]["steps"] > steps
    assert not oomkit.load(run).training


@pytest.mark.slow
def test_one_process_goes_on_where_two_stopped_in_the_middle_of_an_epoch(tmp_path):
    batches = train(tmp_path / "whole", "trainer.max_epochs=1")["metrics"]["steps"]
    settings = "size=smoke", "trainer.devices=2", "trainer.accelerator=cpu", "trainer.max_steps=5"
    run = tmp_path / "run"
    assert command("train.py", *settings, f"out={run}").returncode == 0
    resumed = train(run, f"resume={run}", "trainer.devices=1", "trainer.max_steps=-1", "trainer.max_epochs=1")
    assert resumed["metrics"]["steps"] == 5 + batches - 2 * 5


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["reference", "tuned"])
def test_two_torchrun_nodes_end_equal(tmp_path, recipe):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    launcher = f"-m torch.distributed.run --nnodes 2 --master-addr 127.0.0.1 --master-port {port}".split()
    script = list(map(str, probed(tmp_path, f"recipe={recipe}", "trainer.num_nodes=2", "trainer.accelerator=cpu")))
    nodes = [subprocess.Popen([sys.executable, *launcher, "--node-rank", rank, *script], cwd=ROOT) for rank in "01"]
    try:
        assert [node.wait(300) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    assert_replicas_agree(tmp_path)
