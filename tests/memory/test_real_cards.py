"""Plans are held to the peaks that other people measured on real cards."""

import runpy
import sys

import pytest

from benchmarks.cards.compare import FOLDER, measured, plan
from benchmarks.results import stored
from benchmarks.rows.memory import PROGRAMS
from oomkit.memory import trace

PEAKS = {peak["id"]: peak for peak in measured()}


def test_every_peak_has_a_program_and_a_source():
    recorded = stored()["real_cards"]
    assert recorded.keys() == PEAKS.keys(), "run make figures SECTIONS=cards"
    for name, peak in PEAKS.items():
        program = peak["command"].split()[0]
        source = peak["source"]
        assert (FOLDER / program).is_file() and program in PROGRAMS, name
        assert {"repo", "path", "commit"} <= source.keys() or source.get("title") or source.get("description"), name
        assert all(recorded[name][key] == peak[key] for key in ("command", "gpu", "quantity")), f"plan {name} again"


def plan_in_this_process(gpu, command):
    with pytest.MonkeyPatch.context() as patch, trace(plan=True, gpu=gpu) as memory:
        patch.setattr(sys, "argv", command.split())
        runpy.run_path(str(FOLDER / sys.argv[0]), run_name="__main__")
    assert memory.report.status == "ok"
    return memory.report.to_dict()["memory"]


@pytest.mark.parametrize(
    "make_plan", [plan_in_this_process, pytest.param(plan, marks=pytest.mark.slow)], ids=["trace", "oomkit check"]
)
def test_a_small_plan_is_within_its_margin(make_plan):
    peak = PEAKS["attention_naive"]
    memory = make_plan(peak["gpu"], peak["command"])
    assert abs(memory["cuda_peak_allocated_bytes"] - peak["bytes"]) <= memory["margin_bytes"]
