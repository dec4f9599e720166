"""A change that is called exact, or safe, never alters a real run in silence."""

import pytest
import torch

from oomkit.check.child.run import run
from oomkit.check.job import Job
from oomkit.support.units import GiB

SCRIPT = """\
import torch
from torch import nn
class Twice(torch.autograd.Function):
    forward = staticmethod(lambda context, x: 2 * x)
    backward = staticmethod(lambda context, outer: 2 * outer)
def stored(x):
    (buffer := torch.zeros(4, 2, device="cuda"))[:] = x
    return buffer
torch.manual_seed(0)
model = nn.Linear(8, 2).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(30):
    loss = model(torch.randn(4, 8).cuda()).square().mean()
    other = model(torch.randn(4, 8).cuda())
    if [*range(30)][step] in range(20, 30):  # which a plan does not reach
        loss = loss + (USE).sum()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
torch.save(model.weight.detach().cpu(), "weight.pt")
"""


def measured(plan, tmp_path, use):
    unused = {"Linear in train mode at " + f"{tmp_path / 'script.py'}:14": (str(tmp_path / "script.py"), 14)}
    (tmp_path / "script.py").write_text(SCRIPT.replace("USE", use))
    return run(Job(str(tmp_path / "script.py"), [], GiB, changes=["no_grad"], unused_graphs=unused))


@pytest.mark.parametrize(
    "use", ["other", "other[other > 0].cpu().double().cuda()", "Twice.apply(other)", "stored(other)"]
)
def test_a_real_run_stops_when_a_graph_that_was_cut_reaches_a_loss(plan, tmp_path, use):
    outcome = measured(plan, tmp_path, use)
    assert outcome.status == "incomplete" and not (tmp_path / "weight.pt").exists()
    assert "no_grad would not be exact: at script.py:14" in outcome.not_seen[0]


@pytest.mark.parametrize("use", ["other.detach()", "other.data", "other.argmax(1)", "torch.ones_like(other)"])
def test_a_cut_result_may_be_used_in_ways_that_need_no_graph(plan, tmp_path, use):
    outcome = measured(plan, tmp_path, use)
    assert outcome.status == "ok" and "Applied from outside, no_grad" in outcome.text
    with_change = torch.load("weight.pt")
    run(Job(str(tmp_path / "script.py"), [], GiB))
    assert torch.equal(torch.load("weight.pt"), with_change)


def test_bf16_keeps_a_recurrent_layer_out_of_float16_and_says_how(plan):
    script = """\
import torch
states, _ = torch.nn.LSTM(8, 8).cuda()(torch.ones(3, 2, 8).cuda())
assert states.dtype == torch.float32
"""
    report = plan(script, changes=["bf16"])
    assert report["status"] == "ok" and "enabled=False" in report["text"], report["text"]
