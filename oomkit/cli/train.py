"""`oomkit train`: from a config to its data, its task, and the fit."""

from functools import partial

import torch

from oomkit.cli.plan import plan
from oomkit.cli.run import Run
from oomkit.config.build import build_data, build_task
from oomkit.config.tree import Config
from oomkit.data import DataModule
from oomkit.memory import Report
from oomkit.runs import checkpoint
from oomkit.training import Task
from oomkit.training.fit import Fit
from oomkit.training.trainer import quiet_lightning


def train(config: Config) -> int:
    quiet_lightning()
    run = Run(config)
    return run.execute(partial(_steps, config, run))


def _steps(config: Config, run: Run) -> Report:
    data = build_data(config)
    run.bring_earlier(data)
    data.setup()
    run.accept(data)
    if config["plan"]:
        return plan(config, data)

    with run.trace:
        options, callbacks = run.trainer_settings()
        torch.manual_seed(config["seed"])
        task = build_task(config, data.assets)
        if data.earlier is not None:
            task.starts_trained = True
            # What the earlier run fitted to its validation data stands, unless it would now be scored on that data.
            task.fits_at_start = data.validates_as_earlier
        if not run.folder.last.exists():  # otherwise the weights come from there
            _give_first_weights(task, data, run)
        stages = config["refit"], config["patience"], config["save_every"]
        while not run.fit or run.goes_into_overtime(options):
            run.begin(data)
            run.fit = Fit(task, data, run.folder, options, callbacks, *stages)
            run.fit.run()  # `trainer.fit`, then any refit and the test
    return run.trace.report


def _give_first_weights(task: Task, data: DataModule, run: Run) -> None:
    task.initialise(data)
    if data.earlier is None:
        return
    if run.config["resume"] and run.folder.start.exists():
        checkpoint.load_weights(task, run.folder.start)
        return
    weights = checkpoint.load(run.earlier().weights())["state_dict"]
    checkpoint.inherit_weights(task, task.to_inherit(weights, data))
    task.after_inheriting(data)
