"""Training uses private names of Lightning and torch in one module, and each of them still does its job."""

import ast
import inspect
from functools import cache

import pytest
import torch
from helpers import CASES, ROOT
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.strategies import DDPStrategy
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from oomkit.training import internals

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
NAMED_TUPLES = {"_replace", "_asdict", "_fields", "_make"}  # public, despite the underscore


class Line(LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(1, 1)

    def training_step(self, batch, batch_idx):
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def test_a_task_has_a_trainer_once_it_is_attached():
    task = Line()
    assert not internals.has_trainer(task)
    task.trainer = Trainer(accelerator="cpu", **QUIET)
    assert internals.has_trainer(task)


def test_gloo_becomes_the_backend_that_the_strategy_reports():
    trainer = Trainer(accelerator="cpu", strategy=DDPStrategy(process_group_backend="nccl"), **QUIET)
    internals.use_gloo(trainer)
    assert trainer.strategy.process_group_backend == "gloo"


@pytest.mark.parametrize(("strategy", "expected"), [("ddp_spawn", True), ("ddp", False), ("auto", False)])
def test_a_strategy_that_uses_multiprocessing_is_told_from_the_others(strategy, expected):
    trainer = Trainer(accelerator="cpu", strategy=strategy, **QUIET)
    assert internals.starts_processes_by_multiprocessing(trainer) is expected


def test_ddp_ignores_a_hidden_weight():
    task = Line()
    internals.hide_from_ddp(task, ["layer.weight"])
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        assert set(DistributedDataParallel(task).parameters_to_ignore) == {"layer.weight"}
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("fused", [True, False])
def test_only_a_fused_optimizer_unscales_in_its_step(fused):
    assert internals.unscales_in_its_step(torch.optim.Adam(Line().parameters(), fused=fused)) is fused


def test_changing_the_values_changes_the_sparse_gradient():
    gradient = torch.tensor([0.0, 2.0]).to_sparse()
    internals.sparse_values(gradient).mul_(3)
    assert gradient.to_dense().tolist() == [0, 6]


def test_a_checkpoint_and_the_running_loop_count_the_batches_of_an_epoch(tmp_path):
    completed = []

    class Watch(Callback):
        def on_train_batch_start(self, trainer, *_):
            completed.append(trainer.fit_loop.epoch_loop.batch_progress.current.completed)  # as data/loaders.py does

    trainer = Trainer(accelerator="cpu", max_steps=2, callbacks=[Watch()], **QUIET)
    trainer.fit(Line(), torch.utils.data.DataLoader(torch.ones(5, 1)))
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    progress = internals.batch_progress(torch.load(tmp_path / "last.ckpt"))
    assert (progress["current"]["ready"], progress["is_last_batch"]) == (2, False)
    assert completed == [0, 1]


def test_each_function_of_internals_is_tested_here():
    tests = (ROOT / "tests/shared/test_training_internals.py").read_text()
    functions = [
        node.name for node in ast.parse(inspect.getsource(internals)).body if isinstance(node, ast.FunctionDef)
    ]
    assert [name for name in functions if f"internals.{name}(" not in tests] == []


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in NAMED_TUPLES


def private_names(nodes):
    """Yield each private attribute or import, and each private name that is given to `getattr` and its like."""
    for node in nodes:
        match node:
            case ast.Attribute(attr=name):
                names = [name]
            case ast.Call(ast.Name("getattr" | "hasattr" | "setattr"), [_, ast.Constant(str(name)), *_]):
                names = [name]
            case ast.ImportFrom(str(module), aliases):
                names = [*module.split("."), *(alias.name for alias in aliases)]
            case ast.Import(aliases):
                names = [part for alias in aliases for part in alias.name.split(".")]
            case _:
                names = []
        yield from filter(is_private, names)


def defined_names(nodes):
    """Yield the names of definitions, of variables, and of the attributes that a class sets on itself."""
    for node in nodes:
        match node:
            case ast.FunctionDef(name) | ast.ClassDef(name) | ast.Name(name, ast.Store()):
                yield name
            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                yield name


@cache
def libraries_own():
    """The private members that our classes inherit, and so could set or override unnoticed."""
    task = Line()
    examples = task, task.configure_optimizers(), nn.LSTM(1, 1), nn.Embedding(1, 1)
    return {name for example in examples for name in dir(example)}


@pytest.mark.parametrize("package", ["oomkit/training", *CASES])
def test_no_other_module_uses_a_private_name_of_torch_or_lightning(package):
    paths = [path for path in (ROOT / package).rglob("*.py") if path != ROOT / "oomkit/training/internals.py"]
    nodes = {path: list(ast.walk(ast.parse(path.read_text()))) for path in paths}
    ours = {name for path in paths for name in defined_names(nodes[path])} - libraries_own()
    foreign = {(path.name, name) for path in paths for name in private_names(nodes[path]) if name not in ours}
    assert foreign == set()
