import json
import linecache
import os
import sys
from dataclasses import asdict
from unittest import mock

import pytest
import torch
from check.fork_server import ForkServer

from oomkit.check import process
from oomkit.check.child.run import run
from oomkit.check.child.sandbox import seccomp
from oomkit.check.child.sandbox.held import HeldBack
from oomkit.check.child.sandbox.shadow import Shadow
from oomkit.check.job import Job
from oomkit.check.outcome import Outcome
from oomkit.check.page import render_page
from oomkit.support.units import GiB


@pytest.fixture(autouse=True)
def _own_environment():
    """A plan in this process may set the allocator's options, which later tests must not see."""
    with mock.patch.dict(os.environ):
        yield


def plan_here(job, folder):
    """Plan a job in this process, which has imported torch already. Its writes are not held back."""
    linecache.checkcache(job.script)
    (folder / "output").touch()
    held = HeldBack(Shadow(folder, [], []), {}, folder, barrier=False)
    try:
        return run(job, held)
    finally:
        torch.set_default_device(None)


@pytest.fixture
def plan(tmp_path, monkeypatch):
    """Plans a script's source in this process, and returns its JSON with its text and its page."""

    def plan(source, *arguments, budget=8 * GiB, html=False, **options):
        script = tmp_path / "script.py"
        script.write_text(source)
        job = Job(str(script), list(map(str, arguments)), budget, **options)
        outcome = plan_here(job, tmp_path)
        return outcome.to_json() | {
            "text": outcome.text + outcome.errors,
            "html": render_page(outcome) if html else "",
        }

    monkeypatch.chdir(tmp_path)
    return plan


@pytest.fixture
def plans_in_process(tmp_path, monkeypatch):
    """Has `oomkit check` make its plans in this process, for tests that are not about the sandbox or the process."""

    def run_unconfined(job, folders, seconds):
        try:
            outcome = plan_here(job, tmp_path)
        finally:  # a second plan imports the test's own modules again, as a new process would
            for name, module in list(sys.modules.items()):
                if str(tmp_path) in str(getattr(module, "__spec__", "")):
                    del sys.modules[name]
        return Outcome.from_dict(json.loads(json.dumps(asdict(outcome), default=str)))

    monkeypatch.setattr(process, "run_confined", run_unconfined)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def _fork_server(tmp_path_factory):
    if not seccomp.is_available():
        yield None
        return
    server = ForkServer(tmp_path_factory.mktemp("fork server"))
    yield server
    server.close()


@pytest.fixture
def plans_in_forks(_fork_server, monkeypatch):
    """Has `oomkit check` fork its plans' processes from one that has imported torch, where the system allows that."""
    if _fork_server:
        monkeypatch.setattr(process, "_start", _fork_server.start)
