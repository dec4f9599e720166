"""Handing `oomkit train` to Hydra: to show its config, to run it, or to sweep with a launcher and a sweeper."""

from argparse import Namespace
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import Any

from hydra.types import RunMode

from oomkit.config.app import run_app, show_info
from oomkit.config.catalog import case_files
from oomkit.config.compose import Composed, Composer
from oomkit.config.literal import escaped, key_of, quote
from oomkit.config.sweep import Sweep
from oomkit.runs.folder import new_folder
from oomkit.support.messages import InputError, log
from oomkit.support.resources import read_yaml

Train = Callable[[Composed], int]  # runs one job, and returns its exit status


def launch(options: Namespace, train: Train) -> int:
    """Do what the command line of `oomkit train` asks, and return the exit status."""
    composer = Composer(options.config_name, options.config_dir)
    overrides = composer.overrides(options.settings, options.multirun)
    sweep = Sweep(composer, overrides) if options.multirun else None
    first = sweep.first if sweep else composer.compose(overrides)
    if options.info:
        show_info(options.info, composer.name, composer.config_dir, first.choices, first.options)
        return 0
    if options.cfg:
        jobs = map(composer.compose, sweep.jobs()) if sweep else [first]
        _print_configs(jobs, options)
        return 0

    if not sweep and first.hydra.mode is RunMode.MULTIRUN:  # as an experiment may ask
        sweep = Sweep(composer, overrides)
    if sweep:
        with new_folder(_named_folder(first, first.hydra.sweep.dir), "sweep") as out:
            return sweep.run(out)
    with new_folder(_named_folder(first, first.hydra.run.dir), first.config["case"]) as out:
        job = _in_folder(first, out, composer, overrides)
        _log_notes(job, composer, names_size="size" in map(key_of, overrides))
        # `hydra.main` would compose twice more, and has work to do only if somebody has set Hydra's own settings.
        if job.is_shipped and not any(key_of(word).startswith("hydra") for word in overrides):
            return train(job)
        return _run_in_hydra(job, train)


def _print_configs(jobs: Iterable[Composed], options: Namespace) -> None:
    flags = [f"--cfg={options.cfg}"]
    if options.resolve or options.cfg == "job":
        flags.append("--resolve")
    if options.package:
        flags.append(f"--package={options.package}")
    for number, job in enumerate(jobs):
        if number:
            print("---")
        run_app(job.config, job.hydra, flags, print)


def _named_folder(job: Composed, hydras_folder: str) -> str | None:
    """Return `out`, or else Hydra's own folder if the user has set that."""
    if job.config["out"]:
        return job.config["out"]
    return None if hydras_folder == "." else hydras_folder


def _in_folder(job: Composed, out: Path, composer: Composer, overrides: Sequence[str]) -> Composed:
    """Return the job with `out` as its folder. It is composed again if another setting may interpolate that."""
    if job.config["out"] == str(out):
        return job
    if job.is_shipped and not any("${" in word for word in overrides):
        return replace(job, config=job.config | {"out": str(out)})
    return composer.compose([*overrides, f"++out={quote(escaped(str(out)))}"])


def _log_notes(job: Composed, composer: Composer, names_size: bool) -> None:
    config = job.config
    case = read_yaml(case_files(composer.config_dir)[config["case"]])
    for key, place in job.moved.items():
        log.warning("The stored %s is outside the run, so it writes inside. To keep it: %s=%s", key, key, place)
    for flag in config["bug"]:
        log.warning("bug=%s: %s.", flag, case["bugs"][flag]["about"])
    if config["data"]["train"] and names_size:
        log.info("size=%s has no effect: it sets the generated data, and data.train is given.", config["size"])
    is_plain_reference = config["recipe"] == "reference" and not (config["bug"] or config["resume"])
    if config["data"]["train"] and is_plain_reference and "tuned_gains" in case:
        log.info("This is recipe=reference, the original's network. recipe=tuned %s.", case["tuned_gains"])


def _run_in_hydra(job: Composed, train: Train) -> int:
    # `hydra.main` returns nothing, and would announce an error that the command explains in one line.
    outcome: Future[int] = Future()

    def function(_: Any) -> None:
        try:
            outcome.set_result(train(job))
        except (InputError, OSError) as error:
            outcome.set_exception(error)

    run_app(job.config, job.hydra, [], function)
    return outcome.result(timeout=0)
