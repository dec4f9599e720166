"""`oomkit train`: from a config to its data, its task, and the fit."""

from functools import partial

import torch

from oomkit.cli.plan import plan
from oomkit.cli.run import Run
from oomkit.config.build import build_data, build_task
from oomkit.config.compose import Composed
from oomkit.config.tree import Config
from oomkit.data import DataModule
from oomkit.memory import Report
from oomkit.runs import checkpoint, lineage
from oomkit.runs.folder import RunFolder
from oomkit.support.messages import InputError, log, shell_word
from oomkit.training import Task
from oomkit.training.best import warn_if_patience_is_idle
from oomkit.training.trainer import quiet_lightning


def train(job: Composed) -> int:
    quiet_lightning()
    run = Run(job)
    return run.execute(partial(_steps, job, run))


def _steps(job: Composed, run: Run) -> Report:
    config = job.config
    data = run.data = _read_data(config, run.folder, run.goes_on)
    if config["plan"]:
        return plan(config, data)

    with run.trace:
        options, callbacks = run.trainer_settings()
        task = _make_task(config, data, run.folder)
        if "patience" in job.user_keys:
            warn_if_patience_is_idle(task, config["patience"])
        run.fit_task(task, data, options, callbacks)  # `trainer.fit`, then any refit and the test
    return run.trace.report


def _read_data(config: Config, folder: RunFolder, goes_on: bool) -> DataModule:
    """Read the data, with what it needs of any earlier run. A run that `goes_on` must find the data that it had."""
    data = build_data(config)
    if goes_on:  # it has its own copy of what `init_from` brought
        lineage.restore(data, folder, config["init_from"])
    elif config["init_from"]:
        lineage.inherit(data, _earlier_run(config))
    data.setup()

    for example in data.examples:
        log.info("  %s", example)
    if goes_on and data.fingerprint != folder.fingerprint():
        raise InputError(
            f"The data has changed since {folder.path} was trained, so it cannot be resumed. "
            f"To train on from its weights, use init_from={shell_word(folder.path)}."
        )
    return data


def _make_task(config: Config, data: DataModule, folder: RunFolder) -> Task:
    """Build the task, with the weights that training starts from."""
    torch.manual_seed(config["seed"])
    task = build_task(config, data.assets)
    if data.earlier is not None:
        task.starts_trained = True
        # What the earlier run fitted to its validation data stands, unless it would now be scored on that data.
        task.fits_at_start = data.validates_as_earlier
    if folder.last.exists():  # the Trainer loads the weights from there
        return task

    task.initialise(data)
    if data.earlier is not None:
        _inherit_weights(config, task, data, folder)
    return task


def _inherit_weights(config: Config, task: Task, data: DataModule, folder: RunFolder) -> None:
    if config["resume"] and folder.start.exists():
        checkpoint.load_weights(task, folder.start)
        return
    weights = checkpoint.load(_earlier_run(config).weights())["state_dict"]
    checkpoint.inherit_weights(task, task.to_inherit(weights, data))
    task.after_inheriting(data)


def _earlier_run(config: Config) -> RunFolder:
    """Return the folder of the run that `init_from` names."""
    earlier = RunFolder(config["init_from"])
    case = earlier.config()["case"]
    if case != config["case"]:
        raise InputError(f"init_from={earlier.path} is a run of {case}, and this is {config['case']}.")
    return earlier
