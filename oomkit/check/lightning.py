"""A script's Lightning Trainer: on the pretended GPU, and in a plan with short loops and stand-ins for checkpoints."""

from contextlib import suppress
from functools import wraps
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from oomkit.check.device import CUDA
from oomkit.check.loops import ROUNDS, Loops
from oomkit.check.patching import Patches
from oomkit.memory.ledger import STEP, VALIDATION

MODULES = ("pytorch_lightning.trainer.trainer", "lightning.pytorch.trainer.trainer")


def patch_trainer(module: ModuleType, patches: Patches, loops: Loops, pretend: bool) -> None:
    trainer_class = module.Trainer
    build, run = trainer_class.__init__, trainer_class._run

    @wraps(build)
    def built(trainer: Any, **options: Any) -> None:
        trainer.oomkit_asked = dict(options)
        if pretend:
            options |= {"accelerator": "cpu", "devices": 1, "num_nodes": 1, "strategy": "auto"}
            if str(options.get("precision")) in ("16", "16-mixed"):
                options["precision"] = "bf16-mixed"
        if loops.cut:
            steps = ROUNDS + options.get("accumulate_grad_batches", 1)
            short = {"max_epochs": 1, "min_epochs": None, "min_steps": None, "check_val_every_n_epoch": 1}
            options |= short | {"val_check_interval": None}
            for loop, limit in (("train", steps), ("val", ROUNDS), ("test", ROUNDS), ("predict", ROUNDS)):
                given = options.get(f"limit_{loop}_batches")
                options[f"limit_{loop}_batches"] = min(given, limit) if type(given) is int or given == 0 else limit
        build(trainer, **options)

    def ran(trainer: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        asked = trainer.oomkit_asked
        if pretend and asked.get("accelerator") in ("gpu", "cuda", "mps", "auto"):
            _keep_on_gpu(trainer, model)
        try:
            return run(trainer, model, *args, **kwargs)
        finally:
            if loops.cut:
                _count_skipped(trainer, asked, loops)

    def save(trainer: Any, filepath: Any, *args: Any, **kwargs: Any) -> None:
        Path(filepath).parent.mkdir(parents=True, exist_ok=True)
        torch.save(trainer._checkpoint_connector.dump_checkpoint(weights_only=True), filepath)

    patches.set(trainer_class, "__init__", built)
    patches.set(trainer_class, "_run", ran)
    if loops.cut:
        patches.set(trainer_class, "save_checkpoint", save)
        patches.set(module._CheckpointConnector, "_parse_ckpt_path", lambda *_, **__: None)  # "best" was never saved
        patches.set(module.Strategy, "remove_checkpoint", lambda *_: None)
        checkpoints = import_module(module.__name__.replace("trainer.trainer", "callbacks")).ModelCheckpoint
        patches.set(checkpoints, "_link_checkpoint", staticmethod(lambda *_: None))


def _keep_on_gpu(trainer: Any, model: Any) -> None:
    move = trainer.strategy.batch_to_device
    trainer.strategy.model_to_device = lambda: model.to(CUDA)
    trainer.strategy.batch_to_device = lambda batch, device=None, dataloader_idx=0: move(batch, CUDA, dataloader_idx)


def _count_skipped(trainer: Any, asked: dict[str, Any], loops: Loops) -> None:
    loops.trace.skipped = True
    for kind, loader in (
        (STEP, trainer.train_dataloader),
        (VALIDATION, trainer.val_dataloaders or trainer.test_dataloaders),
    ):
        if growth := loops.trace.growth.get(kind):
            with suppress(TypeError):  # a loader without a length
                rounds = sum(map(len, loader if isinstance(loader, list) else [loader]))
                if any(block in loops.trace.ledger.live for block in growth.kept):  # not released at the epoch's end
                    rounds *= max(asked.get("max_epochs") or 1, 1)
                if kind == STEP and asked.get("max_steps", -1) > 0:
                    rounds = asked["max_steps"] * asked.get("accumulate_grad_batches", 1)
                loops.totals[kind] = rounds
