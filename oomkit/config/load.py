"""Opening a run's folder: as a predictor, which needs no Lightning, or as the task that trained."""

from __future__ import annotations

import sys
from os import PathLike
from typing import TYPE_CHECKING

from hydra.utils import get_object

from oomkit.config.build import build_model, build_task, task_package
from oomkit.config.tree import Config
from oomkit.runs.assets import load_assets
from oomkit.runs.checkpoint import read_weights
from oomkit.runs.folder import RunFolder
from oomkit.runs.sources import find_package
from oomkit.serving import Predictor, predictor_type
from oomkit.support.messages import InputError
from oomkit.support.resources import shipped_cases

if TYPE_CHECKING:
    from oomkit.training import Task


def load_predictor(run: str | PathLike[str]) -> Predictor | Task:
    """Return what predicts for a run. A task of the user's own does so itself, since it may override anything."""
    folder = RunFolder(run)
    config = folder.config()
    package = task_package(config)
    if package not in shipped_cases() or "model" not in config:
        return _task_of(folder, config)
    weights = folder.weights()
    kind = predictor_type(f"{package}.serve")
    assets = load_assets(folder.assets, kind.assets_type)
    predictor = kind.untrained(assets, build_model(config), config["task"])
    read_weights(predictor, weights)
    predictor.data_settings = config["data"]
    return predictor.eval()


def load_task(run: str | PathLike[str]) -> Task:
    """Return a run's LightningModule, with its best weights."""
    folder = RunFolder(run)
    return _task_of(folder, folder.config())


def _task_of(folder: RunFolder, config: Config) -> Task:
    weights = folder.weights()
    package = task_package(config)
    if package not in sys.modules and not find_package(package):
        raise InputError(f"{folder.path} needs the code of {package}. Name its folder in --config-dir, or install it.")
    assets_type = getattr(get_object(config["task"]["_target_"]), "assets_type", dict)
    task = build_task(config, load_assets(folder.assets, assets_type))
    read_weights(task, weights)
    task.has_weights = True
    task.data_settings = config["data"]
    return task.eval()
