"""`oomkit train`: from a config to its data, its task, and the fit."""

from functools import partial

import torch

from oomkit.cli.plan import plan
from oomkit.cli.run import Run
from oomkit.config.build import build_data, build_task
from oomkit.config.tree import Config
from oomkit.memory import Report
from oomkit.runs import checkpoint
from oomkit.runs.assets import load_assets
from oomkit.training.fit import Fit
from oomkit.training.trainer import quiet_lightning


def train(config: Config) -> int:
    quiet_lightning()
    run = Run(config)
    return run.execute(partial(_steps, config, run))


def _steps(config: Config, run: Run) -> Report:
    data, earlier = build_data(config), run.earlier()
    if earlier:
        data.inherit(load_assets(earlier.assets, data.assets_type))  # its ids and symbols keep their numbers
    if config["resume"]:
        data.resumed_assets = run.folder.assets
    data.setup()
    run.accept(data)
    if config["plan"]:
        return plan(config, data)

    with run.trace:
        options, callbacks = run.trainer_settings()
        torch.manual_seed(config["seed"])
        task = build_task(config, data.assets)
        if not run.folder.last.exists():  # otherwise the weights come from there
            task.initialise(data)
            if earlier:
                checkpoint.inherit_weights(
                    task, task.to_inherit(checkpoint.load(earlier.weights())["state_dict"], data)
                )
                task.after_inheriting(data)
        stages = config["refit"], config["patience"], config["save_every"]
        while not run.fit or run.goes_into_overtime(options):
            run.begin(data)
            run.fit = Fit(task, data, run.folder, options, callbacks, *stages)
            run.fit.run()  # `trainer.fit`, then any refit and the test
    return run.trace.report
