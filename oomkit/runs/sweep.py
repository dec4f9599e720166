"""The jobs of a sweep. Each is a process of its own, so that it has its own peak RSS and its own ranks."""

import json
import signal
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import psutil
from filelock import FileLock

from oomkit.runs.comparison import JobRecord, show_table
from oomkit.runs.folder import RunFolder
from oomkit.runs.outputs import check_place
from oomkit.support.files import write_text
from oomkit.support.messages import InputError
from oomkit.support.signals import Interrupted, on_signals

_OVER_BUDGET_OR_DIVERGED = {3, 4}  # exit statuses


def supervise(root: Path, run_jobs: Callable[[], object], searches: bool) -> int:
    """Call `run_jobs`, show the table of those that ran, and return the sweep's exit status."""
    check_place(f"out={root}", root / "sweep.csv")
    if any(any(root.glob(name)) for name in ("*/config.yaml", "*/job.json", "sweep.csv")):
        raise InputError(f"{root} already holds a sweep. Choose another out=.")
    try:
        with on_signals(_terminate_workers):
            run_jobs()
    finally:
        jobs: list[JobRecord] = [json.loads(file.read_bytes()) for file in root.rglob("job.json")]
        jobs.sort(key=lambda job: job["number"])
        show_table(jobs, root / "sweep.csv")

    failures = [job["exit_status"] for job in jobs if job["exit_status"]]
    if not failures:
        return 0
    # A search is meant to try settings that pass the budget or diverge.
    if searches and len(failures) < len(jobs) and set(failures) <= _OVER_BUDGET_OR_DIVERGED:
        return 0
    return failures[0]


def _terminate_workers(number: int, frame: object) -> None:
    if number == signal.SIGTERM:  # Ctrl-C reaches them anyway
        for worker in psutil.Process().children():
            worker.terminate()


def run_job(number: int, folder: Path, options: list[str], settings: list[str]) -> float | None:
    """Run one job in a new process, and return its monitored score if it ends well."""
    command = [sys.executable, "-m", "oomkit", "train", *options, *settings, f"out={folder}", "hydra.mode=RUN"]
    status, was_signalled = _run_passing_signals_on(command)
    result = RunFolder(folder).result()
    record = JobRecord(number=number, settings=settings, exit_status=status, result=result)
    write_text(folder / "job.json", json.dumps(record))
    if status - 128 in (signal.SIGINT, signal.SIGTERM):
        if was_signalled:
            _wait_for_other_jobs(folder.parent)
        raise Interrupted(status - 128)
    if status:
        return None
    return result["metrics"].get(result["monitor"])


def _run_passing_signals_on(command: list[str]) -> tuple[int, bool]:
    """Return the command's exit status as a shell counts it, and whether this process was signalled meanwhile."""
    received = []

    def pass_on(number: int, frame: object) -> None:
        received.append(number)
        if number != signal.SIGINT:  # the terminal has sent Ctrl-C to the job too, and a second would skip its saving
            job.send_signal(number)

    with subprocess.Popen(command) as job, on_signals(pass_on):
        status = job.wait()
    if received:
        return 128 + received[0], True
    if status < 0:  # the negated number of the signal that killed it
        return 128 - status, False
    return status, False


def _wait_for_other_jobs(root: Path) -> None:
    """Let the other jobs finish saving, since a launcher kills them once this one has raised."""
    for lock in root.glob("*/.lock"):
        with FileLock(lock):
            pass
