import json
from pathlib import Path

import pytest
import torch
from check.scripts import FOREIGN, PRELUDE, SCRIPTS
from helpers import CASES, ROOT, command, kinds, matrix

from oomkit.support.units import GiB


def check(tmp_path, script, *arguments, budget="8GiB", flags=()):
    """Always a process of its own, as a script may change torch's defaults."""
    if isinstance(script, str):
        (tmp_path / "script.py").write_text(script)
        script = tmp_path / "script.py"
    options = "--budget", budget, "--json", tmp_path / "report.json", *flags
    done = command("-m", "oomkit", "check", *options, script, *arguments, cwd=tmp_path)
    assert (tmp_path / "report.json").exists(), done.stderr
    report = json.loads((tmp_path / "report.json").read_text())
    assert done.returncode == {"ok": 0, "failed": 2, "over_budget": 3, "incomplete": 5}[report["status"]]
    return report | {"output": done.stdout + done.stderr}


def blamed_line(report):
    finding = report["findings"][0]
    return Path(finding["file"]).read_text().splitlines()[finding["line"] - 1]


ORIGINALS = {
    "recsys_dssm": ("7.5GiB", "optimizer", "dense_optimizer_state"),
    "latent_space": ("11GiB", "forward", "pairwise_tensor"),
    "siamese_lstm": ("6GiB", "optimizer", "wide_layer"),
    "ocr_crnn": ("4GiB", "validation", "graph_growth"),
    "cluster_lstm": ("8GiB", "validation", "pairwise_tensor"),
}


@pytest.mark.parametrize("case", matrix(CASES, "recsys_dssm"))
def test_an_original_is_refused_for_its_cause_and_its_twin_fits(tmp_path, case):
    (budget, phase, kind), folder = ORIGINALS[case], ROOT / "examples" / "originals"
    report = check(tmp_path, folder / f"{case}.py", budget=budget, flags=("--html", tmp_path / "report.html"))
    assert (report["status"], report["memory"]["stopped_in"], kinds(report)[0]) == ("over_budget", phase, kind)
    assert "# the culprit" in blamed_line(report)
    assert f"A worked fix: {ROOT}/docs/" in (tmp_path / "report.html").read_text()
    fixed = check(tmp_path, folder / f"{case}_fixed.py", budget=budget)
    assert (fixed["status"], fixed["findings"]) == ("ok", []), fixed["output"]
    for result in (report, fixed):
        memory = result["memory"]
        peak, rss = (memory[f"peak_{name}_bytes"] / GiB for name in ("tensor", "rss"))
        print(f"FIGURE {case} {result['status']}: {peak:.2f} GiB planned in {result['seconds']} s, RSS {rss:.2f} GiB")
        assert memory["peak_rss_bytes"] < 1.5 * GiB


@pytest.mark.parametrize("name", matrix((*SCRIPTS, *FOREIGN), "one backward for a whole epoch"))
def test_planned_and_measured_peaks_agree(tmp_path, name):
    if name in FOREIGN:
        pytest.importorskip("transformers")
    body, size = (FOREIGN[name], 8) if name in FOREIGN else (SCRIPTS[name].body, SCRIPTS[name].small)
    reports = [check(tmp_path, PRELUDE + body, size, "broken", flags=flags) for flags in ((), ("--measure",))]
    assert [report["status"] for report in reports] == ["ok", "ok"], [report["output"] for report in reports]
    planned, measured = (report["memory"]["peak_tensor_bytes"] for report in reports)
    print(f"FIGURE {name}: planned / measured = {planned / measured:.4f}")
    assert planned == pytest.approx(measured, rel=0.05)


def test_only_the_device_counts_and_a_plan_overwrites_no_checkpoint(tmp_path):
    for name in ("a.pt", "b.pt", "c.pt"):
        torch.save(torch.ones(3), tmp_path / name)
    (tmp_path / "engine.py").write_text("def train(step):\n    for _ in range(10**9):\n        step()\n")
    script = """
import os, torch, engine
host = torch.randn(2**32)
model = torch.nn.Linear(1024, 1024, bias=False).to("cuda:0")
assert model.weight.is_cuda and not host.is_cuda and model.weight.cpu().device.type == "cpu"
engine.train(lambda: model(host[:1024].cuda()).sum().backward())
torch.save(model.state_dict(), "a.pt")
with open("b.pt", "wb") as file:
    torch.save(model, file)
torch.save(model.state_dict(), "c.tmp")
os.replace("c.tmp", "c.pt")
model.load_state_dict(torch.load("c.pt"))
os.remove("a.pt")
"""
    report = check(tmp_path, script, budget="20MiB")
    assert report["status"] == "ok", report["output"]
    assert report["memory"]["by_owner"]["weights"] == 4 * 2**20
    assert all(torch.load(tmp_path / name).tolist() == [1, 1, 1] for name in ("a.pt", "b.pt", "c.pt"))


@pytest.mark.slow
def test_a_plan_under_lightning_writes_no_checkpoint(tmp_path):
    saving = "trainer.save_checkpoint('new/last.ckpt'); type(trainer.model).load_from_checkpoint('new/last.ckpt')"
    report = check(tmp_path, PRELUDE + SCRIPTS["a Lightning module that keeps its outputs"].body + saving, 30, "fixed")
    assert report["status"] == "ok", report["output"]
    assert {"forward", "backward", "optimizer", "validation"} <= report["memory"]["by_phase"].keys()
    assert not list(tmp_path.rglob("*.ckpt"))


@pytest.mark.slow
def test_a_function_with_loops_runs_in_another_process(tmp_path):
    script = """
import torch
from joblib import Parallel, delayed
def evens(n):
    found = 0
    for i in range(n):
        found += i % 2 == 0
    return found
assert torch.tensor(Parallel(2)(map(delayed(evens), [100, 7]))).tolist() == [50, 4]
"""
    assert check(tmp_path, script)["status"] == "ok"


@pytest.mark.slow
@pytest.mark.parametrize("flags", [(), ("--measure",)])
def test_an_lstm_runs_under_autocast_on_any_cpu(tmp_path, flags):
    script = """
import torch
lstm = torch.nn.LSTM(8, 8, 2).cuda()
with torch.autocast("cuda"):
    lstm(torch.randn(5, 3, 8).cuda())[0].sum().backward()
"""
    assert check(tmp_path, script, flags=flags)["status"] == "ok"


def test_a_script_that_fails_by_itself_gets_its_traceback(tmp_path):
    report = check(
        tmp_path, "import sys, torch\nprint(sys.argv[1:])\ntorch.ones(999, 999) @ torch.ones(7, 999)", "--its", "--json"
    )
    assert report["status"] == "failed"
    assert all(
        text in report["output"] for text in ("['--its', '--json']", 'script.py", line 3', "cannot be multiplied")
    )
    assert "tracer.py" not in report["output"]
