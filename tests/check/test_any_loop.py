"""Any loop is cut once its memory is steady or regular: without a model, and in a library."""

import json

import pytest
from helpers import matrix

from oomkit.check.child.loops import steady, stopping, unfollowed
from oomkit.cli import main
from oomkit.support.units import GiB, MiB

START = "import collections, torch\nx, kept = torch.ones(2**16, device='cuda'), []  # 256 KiB\n"


@pytest.fixture(autouse=True)
def _short_windows(monkeypatch):
    monkeypatch.setattr(steady, "_OPERATIONS", 40)
    monkeypatch.setattr(stopping, "_WHOLE_PLAIN_LOOP", 2000)


@pytest.fixture
def short_wait_for_buffers(monkeypatch):
    monkeypatch.setitem(stopping._PATIENCE, "a buffer to fill", 2000)


@pytest.mark.parametrize(
    ("loop", "tensors"),
    [
        ("for i in range(10**9):\n    y = x * 2", 3),
        ("i = 0\nwhile i < 10**9:\n    y, i = x * 2, i + 1", 3),
        ("for i in range(10**5):\n    kept.append(x * 2)", 10**5),
        ("i = 0\nwhile i < 10**6:\n    kept.append(x * 2)\n    i += 10", 10**5),
        ("y = x\nfor i in range(10**5):\n    y = torch.cat([y, x])", 2 * 10**5),
        ("for i in range(10**6):\n    y = x * 2\n    if i == 900_000:\n        x.repeat(5000)", 5000),
        ("for i in range(10**6):\n    y = x.repeat(1 + i // 1000)", 1000),
        ("for i in range(1, 10**6):\n    kept.append(x * 2)\n    if i % 4000 == 0:\n        kept = []", 4000),
        ("for i in range(10**5):\n    y = x * 2\n    if i >= 60_000:\n        kept.append(y)", 40_000),
        ("for i in range(10**6):\n    y = x * 2\n    if i % 25 == 0:\n        kept.append(y)", 40_000),
        ("for i in range(10**7):\n    y = x.repeat(80)\n    if i % 10**4 == 0:\n        kept.append(y)", 80_000),
        ("kept = collections.deque(maxlen=5000)\nfor i in range(10**6):\n    kept.append(x * 2)", 5000),
    ],
)
def test_a_loop_without_a_model_is_cut_and_projected(plan, loop, tensors):
    report = plan(START + loop)
    assert report["memory"]["peak_tensor_bytes"] == pytest.approx(tensors * 2**18, rel=0.05), report["text"]
    assert report["status"] == ("ok" if tensors < 2**15 else "over_budget")


def test_a_model_whose_size_comes_from_a_cut_loop_is_no_fit(plan):
    script = (
        "words = set()\nfor i in range(10**6):\n    words.add(i), x.sum()\ntorch.nn.Embedding(len(words), 4096).cuda()"
    )
    report = plan(START + script)
    assert report["status"] == "incomplete" and "on which the model's size may depend" in report["not_seen"][0]


def test_all_the_layers_of_a_model_are_built(plan):
    report = plan(START + "layers = [torch.nn.Linear(512, 512, bias=False).cuda() for _ in range(1000)]")
    assert report["memory"]["by_owner"]["weights"] == 1000 * MiB


TRIMS = [
    "if len(kept) > 600: kept.pop(0)",
    "while len(kept) > LIMIT: del kept[0]",
    "kept = kept[-LIMIT:]",
    "del kept[:-LIMIT]",
    "if len(kept) == LIMIT: kept = []",
]
REPLAY = """
import torch
model, kept, LIMIT = torch.nn.Linear(4, 4).cuda(), [], 600
for step in range(10**6):
    kept.append(torch.ones(2**18, device="cuda"))
    model(torch.ones(4).cuda()).sum().backward()
    %s
"""


@pytest.mark.parametrize("trim", TRIMS)
def test_a_list_that_is_trimmed_by_hand_is_bounded(plan, trim):
    report = plan(REPLAY % trim)
    assert report["memory"]["peak_tensor_bytes"] == pytest.approx(600 * MiB, rel=0.02), report["text"]
    assert report["findings"] == []


STEPS = """
import collections, numpy as np, torch
model, kept, rows = torch.nn.Linear(512, 512, bias=False).cuda(), %s, 512
for step in range(20_000):
    (out := model(torch.ones(rows, 512, device="cuda"))).sum().backward()
    out = out.detach()  # 1 MiB
    %s
"""


@pytest.mark.parametrize(
    ("kept", "line", "figure", "mebibytes"),
    [
        ("[]", "if step > 15_000: kept.append(out)", "tensor", 5000),
        ("[]", "if step in (5000, 9000, 30_000): rows *= 32", "tensor", 3 * 1024),
        ("[]", "kept.append(out)\n    if len(kept) == 1500: torch.cat(kept); kept = []", "tensor", 3000),
        ("collections.deque(maxlen=500)", "kept.append(out.cpu())", "host", 500),
        ("[]", "kept.append(out.cpu())\n    if len(kept) > 500: kept.pop(0)", "host", 500),
        ("[]", "if step % 10 == 0: kept.append(out.cpu())", "host", 2000),
        ("[]", "kept.append(out.cpu().numpy())\nnp.concatenate(kept, axis=0)", "host", 40_000),
    ],
)
def test_what_training_keeps_late_rarely_or_for_a_while_is_projected(
    plan, short_wait_for_buffers, kept, line, figure, mebibytes
):
    report = plan(STEPS % (kept, line))
    assert report["memory"][f"peak_{figure}_bytes"] == pytest.approx(mebibytes * MiB, rel=0.05), report["text"]


def test_a_batch_that_grows_with_the_step_is_no_leak(plan, short_wait_for_buffers):
    first = plan(STEPS % ("[]", "rows += 500"))["findings"][0]
    assert (first["kind"], first["smaller_batch_helps"]) == ("activations", True)


def test_a_length_that_is_only_compared_is_no_limit(plan, monkeypatch):
    monkeypatch.setitem(stopping._PATIENCE, "a buffer to fill", 200)
    assert plan(REPLAY % "if len(kept) > LIMIT: model.train()")["status"] == "over_budget"


@pytest.mark.parametrize(("keeps", "batches"), [("kept.append(%s)", 10**5), ("last.append(%s)", 500)])
@pytest.mark.parametrize("result", ["model(x).cpu()", "model(x).cpu().numpy()", "(x * 2).cpu()"])
def test_what_a_loop_keeps_on_the_host_is_projected(plan, keeps, batches, result):
    script = f"""
import collections, torch
model, x = torch.nn.Linear(512, 512).cuda().eval(), torch.ones(512, 512).cuda()
kept, last = [], collections.deque(maxlen=500)
with torch.no_grad():
    for batch in range(10**5):
        {keeps % result}
"""
    report = plan(script)
    assert report["memory"]["peak_host_bytes"] == pytest.approx(batches * MiB, rel=0.03), report["text"]
    assert (report["status"], report["findings"]) == ("ok", [])
    assert plan(script, ram=GiB)["status"] == ("ok" if batches < 1024 else "over_budget")


def test_a_host_that_grows_for_an_unknown_time_is_not_shown_to_fit_its_limit(plan):
    script = STEPS.replace("range(20_000)", "iter(int, 1)")
    assert plan(script % ("[]", "kept.append(out.cpu())"), ram=GiB)["status"] == "incomplete"
    assert plan(script % ("collections.deque(maxlen=500)", "kept.append(out.cpu())"), ram=GiB)["status"] == "ok"


def test_a_host_that_passes_this_machines_ram_is_warned_of_beside_the_verdict(plan):
    report = plan("import torch\ntorch.ones(2).cuda()\nkept = [torch.ones(2**39) for _ in range(2)]\ntorch.cat(kept)")
    assert report["text"].splitlines()[1].startswith("Warning: it keeps 8 TiB of tensors on the host")


LIBRARY = """
import torch
def encode(model, count):
    results = []
    for start in range(0, count, 64):
        results.extend(model(torch.ones(64, 256, device="cuda")))
    return torch.stack([results[number] for number in range(count)])
"""


@pytest.fixture
def plans_with_short_waits(plans_in_process, monkeypatch):
    monkeypatch.setattr(unfollowed, "_WITH_A_MODEL", 3000)
    monkeypatch.setattr(stopping, "_WHOLE_LOOP_BEFORE_TRAINING", 3000)
    monkeypatch.setitem(stopping._PATIENCE, "a buffer to fill", 2000)


@pytest.mark.parametrize(
    ("count", "status", "short_waits"),
    matrix([(2**19, 0, True), (2**19, 0, False), (2**21, 3, False)], (2**19, 0, True)),
)
def test_a_librarys_own_loop_is_found_and_cut_and_gives_all_its_results(
    tmp_path, monkeypatch, request, count, status, short_waits
):
    if short_waits:
        request.getfixturevalue("plans_with_short_waits")
    (installed := tmp_path / "site-packages").mkdir()
    (installed / "encoders.py").write_text(LIBRARY)
    (tmp_path / "script.py").write_text(
        "import torch, encoders\nmodel = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(30))).cuda()\n"
        f"with torch.no_grad():\n    assert len(encoders.encode(model, {count})) == {count}"
    )
    monkeypatch.syspath_prepend(installed)
    monkeypatch.chdir(tmp_path)
    assert main(["check", "--budget", "3GiB", "--json", "report.json", "script.py"]) == status
    memory = json.loads((tmp_path / "report.json").read_text())["memory"]
    assert memory["peak_tensor_bytes"] == pytest.approx(2 * count * 1024, rel=0.05)
    assert "validation" not in json.dumps(memory)
