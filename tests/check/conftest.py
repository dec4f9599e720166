import linecache

import pytest
import torch

from oomkit.check.child.run import run
from oomkit.check.child.sandbox.held import HeldBack
from oomkit.check.child.sandbox.shadow import Shadow
from oomkit.check.job import Job
from oomkit.support.units import GiB


@pytest.fixture
def plan(tmp_path, monkeypatch):
    """Plans a script in this process, which has imported torch already. Its writes are not held back."""

    def plan(source, *arguments, budget=8 * GiB, **options):
        (script := tmp_path / "script.py").write_text(source)
        linecache.checkcache(str(script))
        (tmp_path / "output").touch()
        held = HeldBack(Shadow(tmp_path, [], []), {}, tmp_path, barrier=False)
        try:
            outcome = run(Job(str(script), list(map(str, arguments)), budget, **options), held)
        finally:
            torch.set_default_device(None)
        return outcome.to_json() | {"text": outcome.text + outcome.errors, "html": outcome.html}

    monkeypatch.chdir(tmp_path)
    return plan
