"""`oomkit train --multirun`. Each job is a process of its own, so that it has its own peak RSS and its own ranks."""

import signal
import subprocess
import sys
import time
from pathlib import Path

from oomkit.config.compose import sweep, train_config
from oomkit.messages import log
from oomkit.signals import on_signals


def new_folder(name: str) -> Path:
    while (path := Path("runs", f"{name}-{time.strftime('%Y%m%d-%H%M%S')}").absolute()).exists():
        time.sleep(0.2)
    return path


def run_sweep(settings: list[str], config_dir: Path | None) -> int:
    jobs = sweep(settings)
    configs = [train_config(job, config_dir) for job in jobs]  # a bad setting is refused before the first job
    root, statuses = configs[0]["out"] or new_folder("sweep"), []
    for number, job in enumerate(jobs):
        job = [*(setting for setting in job if not setting.startswith("out=")), f"out={Path(root, str(number))}"]
        log.info("Job %d of %d: %s", number + 1, len(jobs), " ".join(job))
        status, stopped_by = _run_job([*(["--config-dir", str(config_dir)] if config_dir else []), *job])
        status = 128 + stopped_by if stopped_by else 128 - status if status < 0 else status  # as a shell counts
        if status - 128 in (signal.SIGINT, signal.SIGTERM):
            return status
        statuses.append(status)
    return next((status for status in statuses if status), 0)


def _run_job(arguments: list[str]) -> tuple[int, int]:
    """The job's exit status, and the signal that this process got meanwhile, or 0."""
    received = 0

    def pass_on(number: int, frame: object) -> None:
        nonlocal received
        received = number
        if number != signal.SIGINT:  # the terminal has sent Ctrl-C to the job too, and a second would skip its saving
            job.send_signal(number)

    with subprocess.Popen([sys.executable, "-m", "oomkit", "train", *arguments]) as job, on_signals(pass_on):
        return job.wait(), received
