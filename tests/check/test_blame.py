"""What a check blames, and what it advises. The scripts are planned in this process, which imports torch once."""

import linecache
import os
from pathlib import Path

import pytest
import torch
from check.scripts import PRELUDE, SCRIPTS

from oomkit.check.run import run
from oomkit.check.sandbox.held import HeldBack
from oomkit.check.sandbox.shadow import Shadow
from oomkit.units import GiB


@pytest.fixture
def plan(tmp_path, monkeypatch):
    def plan(source, *arguments, budget=8 * GiB, **options):
        (script := tmp_path / "script.py").write_text(source)
        linecache.checkcache(str(script))
        held = HeldBack(Shadow(tmp_path, [], []), {}, Path(os.devnull), barrier=False)
        try:
            outcome = run(str(script), list(map(str, arguments)), budget, held=held, **options)
        finally:
            torch.set_default_device(None)
        assert outcome["json"]["message"] is None, outcome["errors"]
        return outcome["json"] | {"text": outcome["text"], "html": outcome["html"]}

    monkeypatch.chdir(tmp_path)
    return plan


def line_at(place):
    return linecache.getline(place["file"], place["line"])


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_common_fault_is_found_at_its_line(plan, name):
    script = SCRIPTS[name]
    report = plan(PRELUDE + script.body, script.full, "broken")
    first = report["findings"][0]
    assert (report["status"], first["kind"]) == ("over_budget", script.kind), report["text"]
    assert "# here" in line_at(first)


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_cure_of_a_common_fault_gets_no_finding(plan, name):
    script = SCRIPTS[name]
    report = plan(PRELUDE + script.body, script.full, "fixed")
    assert (report["status"], report["findings"]) == ("ok", []), report["text"]
