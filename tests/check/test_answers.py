"""There is always an answer, and "Fits" is one only of a script that was seen at work."""

import json
import sys

import pytest
from helpers import matrix

from oomkit.cli import main
from oomkit.support.units import GiB, MiB

START = "import os, signal, time, torch\nprint('the script', 'speaks')\nx = torch.ones(2**28, device='cuda')\n"


@pytest.fixture
def check(tmp_path, monkeypatch, capfd, plans_in_forks):
    def check(source, *options, budget="2GiB"):
        (tmp_path / "script.py").write_text(source)
        status = main(["check", "--budget", budget, "--json", "report.json", *options, "script.py"])
        return json.loads((tmp_path / "report.json").read_text()) | {"exit": status, "all": "".join(capfd.readouterr())}

    monkeypatch.chdir(tmp_path)
    return check


ENDLESS = {
    "a wait that swallows every error": "while True:\n    try: time.sleep(99)\n    except BaseException: pass",
    "code that takes no signal": "signal.signal(signal.SIGUSR2, signal.SIG_IGN); time.sleep(99)",
}


@pytest.mark.skipif(sys.platform == "win32", reason="it blocks signals")
@pytest.mark.parametrize(("budget", "status"), matrix([("2GiB", 5), ("512MiB", 3)], ("2GiB", 5)))
@pytest.mark.parametrize("name", matrix(ENDLESS, "a wait that swallows every error"))
def test_at_its_time_limit_a_plan_reports_what_it_has_seen(check, tmp_path, name, budget, status):
    report = check(START + ENDLESS[name], "--max-seconds", "2", "--html", "page.html", budget=budget)
    assert (report["exit"], report["memory"]["peak_tensor_bytes"]) == (status, GiB)
    assert "the limit of 2 s" in report["not_seen"][0] and "Fits" not in report["all"]
    assert "the limit of 2" in (tmp_path / "page.html").read_text()


@pytest.mark.skipif(sys.platform == "win32", reason="it sends signals")
@pytest.mark.parametrize(
    ("death", "words"),
    matrix(
        [
            ("os.kill(os.getpid(), signal.SIGKILL)", "was killed"),
            ("__import__('ctypes').string_at(0)", "died of SIGSEGV"),
            ("os._exit(0)", "left with status 0"),
        ],
        ("os.kill(os.getpid(), signal.SIGKILL)", "was killed"),
    ),
)
def test_a_plan_that_dies_reports_what_it_had_seen_and_the_scripts_last_words(check, death, words):
    report = check(START + death)
    assert (report["exit"], report["memory"]["peak_tensor_bytes"]) == (5, GiB)
    assert words in report["not_seen"][0] and "the script speaks" in report["all"]


def test_the_scripts_output_is_shown_only_on_request(check):
    assert check(START)["all"].startswith("Fits")
    assert "the script speaks" in check(START, "--show-output")["all"]


@pytest.mark.parametrize(
    "source",
    [
        "import torch",
        "import sys, torch\nsys.exit()",
        "import sys, torch\ntorch.zeros(3)\nsys.exit(0)",
        "import torch\noptimizer = torch.optim.SGD(torch.nn.Linear(2, 2).cuda().parameters())\nfor file in []: pass",
    ],
)
def test_a_script_that_ends_before_its_work_is_incomplete(plan, source):
    assert plan(source)["status"] == "incomplete"


def test_what_a_failing_script_has_built_on_the_host_says_nothing_of_the_card(plan):
    report = plan("import torch\nweights = torch.ones(2**32)\nopen('missing')\nweights[:8].cuda()")
    assert report["status"] == "failed"


def test_lbfgs_is_planned_with_its_whole_history(plan):
    script = """
import torch
x = torch.nn.Parameter(torch.randn(2**20, device="cuda"))
optimizer = torch.optim.LBFGS([x], history_size=30)
optimizer.step(lambda: (loss := x.square().sum()).backward() or loss)
"""
    assert plan(script)["memory"]["by_owner"]["optimizer state"] == pytest.approx(60 * 4 * MiB, rel=0.1)
    assert plan(script, lowest=True)["memory"]["peak_tensor_bytes"] < 40 * MiB


def test_made_up_values_do_not_end_a_search(plan):
    script = """
import torch
basis = []
for iteration in range(50):
    basis.append(torch.randn(2**20, device="cuda") @ torch.randn(2**20, 1, device="cuda") * torch.ones(2**20).cuda())
    if basis[-1].norm() < 1e-6:
        break
"""
    assert plan(script)["memory"]["peak_tensor_bytes"] > 200 * MiB


def test_training_on_texts_from_a_loop_that_was_cut_is_no_fit(plan, monkeypatch):
    monkeypatch.setattr("oomkit.check.child.loops.stopping._WHOLE_LOOP_BEFORE_TRAINING", 100)
    script = """
import torch
model = torch.nn.Sequential(torch.nn.Embedding(50_000, 64), torch.nn.Linear(64, 50_000)).cuda()
tokens = torch.zeros(32, 4, dtype=torch.long, device="cuda")
with torch.no_grad():
    for _ in range(%d):
        tokens = torch.cat([tokens, model(tokens[:, -1]).argmax(1, keepdim=True)], 1)
model(tokens[:, :-1]).flatten(0, 1).log_softmax(1).mean().backward()
"""
    assert plan(script % 2000)["status"] == "incomplete"
    assert plan(script % 100)["status"] == "ok"


@pytest.mark.parametrize(
    "source",
    [
        "assert torch.ones(2**20, device='cuda').to('meta').is_meta and torch.ones(2**40, device='meta').is_meta",
        """
class Wrapper(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = torch.nn.Linear(4, 4)
    def __getattr__(self, name):
        return self._modules["inner"] if name == "inner" else getattr(self._modules["inner"], name)
Wrapper().inner.cuda()
""",
        """
small, large = torch.ones(2, device="cuda"), torch.ones(2**20, device="cuda")
del small
stats = torch.accelerator.memory_stats()
assert torch.accelerator.device_count() == 2 and torch.accelerator.memory_allocated() == 2**22
assert [stats[f"allocation.all.{name}"] for name in ("current", "peak", "allocated", "freed")] == [1, 2, 2, 1]
assert (stats["segment.all.current"], stats["reserved_bytes.small_pool.current"]) == (2, 2**21)
assert stats["inactive_split_bytes.large_pool.current"] == 2**24 and "4096 KiB" in torch.cuda.memory_summary()
""",
        """
from torch.distributed.fsdp import fully_shard
torch.distributed.init_process_group("nccl")
with torch.device("meta"):
    layer = torch.nn.Linear(256, 256)
fully_shard(layer).to_empty(device="cuda").reset_parameters()
layer(torch.ones(4, 256, device="cuda")).sum().backward()
""",
    ],
    ids=["meta", "getattr", "statistics", "fsdp2 from meta"],
)
def test_the_pretended_cards_do_what_a_script_expects(plan, source):
    report = plan(f"import torch\n{source}", nproc=2)
    assert report["status"] == "ok", report["text"]
