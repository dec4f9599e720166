"""A change that is called exact ends with the same weights and logged values, or does not apply."""

import os
import re
from dataclasses import replace

import pytest
import torch
from helpers import matrix
from hypothesis import given, settings
from hypothesis import strategies as st

from oomkit.check.catalog import CHANGES
from oomkit.check.child.run import run
from oomkit.check.job import Job
from oomkit.support.units import GiB

SCRIPT = """\
import itertools, logging, random, sys, numpy as np, torch, torch.nn.functional as F
from torch import nn
torch.manual_seed(0), random.seed(0), np.random.seed(0)
WORDS, kept, log, calls, ticks = 8192, [], [], 0, itertools.count()
own, noise = np.random.default_rng(0), torch.Generator().manual_seed(0)
class Meter(logging.Handler):
    __slots__ = ("calls",)
    emit = lambda self, record: log.append(record.msg.item())
meter, logger = Meter(), logging.Logger("script")
meter.calls = 0
logger.addHandler(meter)
class Centred(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.clone())
    backward = staticmethod(lambda context, outer: outer - outer.mean(0))
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.norm = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 8)), nn.BatchNorm1d(6)
        self.extra, self.count, self.gain, self.total = 0, 0, 1.0, torch.zeros(8)
    def forward(self, x, mask):
        h = self.inner(x) * self.gain
        {block}
        return x + h
class Body(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.blocks = nn.Embedding(20, 8), nn.ModuleList(Block() for _ in range(2))
    def forward(self, ids, mask):
        x = self.words(ids)
        for block in self.blocks:
            x = block(x, mask)
        return x
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = Body(), nn.Linear(8, WORDS)
    def forward(self, ids, mask, labels):
        logits = self.head(self.body(ids, mask))
        {model}
        return logits
model = Model(){device}
optimizer = torch.optim.SGD(model.parameters(), 0.1)
{setup}
for step in range(3):
    ids = torch.randint(20, ({rows}, 6)){device}
    mask = (torch.arange(6) < torch.randint(1, 7, ({rows}, 1)).sort(0).values){device}
    labels = ids.roll(1, 1).masked_fill(~mask, -100)
    logits = model(ids, mask, labels)
    flat = logits.view(-1, WORDS) if logits.ndim else None
    {before}
    loss = logits if flat is None else F.cross_entropy(flat, labels.flatten())
    loss = loss + sum(block.extra for block in model.body.blocks) + sum(one.square().mean() for one in kept)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    {after}
    log += [loss.item(), len(kept), calls, *(block.count + block.total.sum().item() for block in model.body.blocks)]
    kept.clear()
log += [random.random(), np.random.rand(), own.random(), torch.rand(()).item(), next(ticks)]
torch.save({{"log": torch.tensor(log), **{{k: v.cpu() for k, v in model.state_dict().items()}}}}, sys.argv[1])
"""
PARTS = {
    "block": [
        "pass",
        "h = h * mask[..., None]",
        "h = h * mask[..., None] / mask.sum()",
        "h = h / len(h)",
        "h = h - h.mean(0)",
        "h = h.softmax(0)",
        "h = h.roll(1, 0)",
        "h = h.transpose(0, 1).reshape(h.shape)",
        "h = h + torch.arange(len(h), device=h.device)[:, None, None] / 9",
        "h = h * 2 if step == 2 and not mask.all() else h",
        "h = h - h.amax(0) if step == 2 else h",
        "h = F.scaled_dot_product_attention(*[h[:, None]] * 3)[:, 0]",
        "h = self.norm(h)",
        "h = F.dropout(h)",
        "h = h * random.random()",
        "h = h * np.random.rand() * own.random()",
        "h = h + torch.randn(8, generator=noise).to(h.device)",
        "h = h / (1 + next(ticks))",
        "h = Centred.apply(h)",
        "h.register_hook(lambda gradient: gradient / gradient.norm())",
        "self.extra = h.square().mean()",
        "self.count += 1; h = h / self.count",
        "self.total += h.detach().sum((0, 1)).cpu()",
        "global calls; calls += 1",
        "kept.append(h)",
        "log.append(h.mean().item())",
        "logger.warning(h.detach().mean())",
        "h = h - h.mean(0) if len(h) > 7 else h",
        "meter.calls += 1; h = h / meter.calls",
        "self.inner[2].bias.data += h.detach().mean((0, 1))",
    ],
    "model": [
        "pass",
        "return F.cross_entropy(logits.flatten(0, 1), labels.flatten())",
        "return F.cross_entropy(logits.transpose(1, 2), labels, torch.linspace(1, 9, WORDS).to(ids.device) ** 9)",
        "self.last = logits",
        "logits[..., 3] = -1e4",
    ],
    "setup": [
        "",
        "model.body.words.scale_grad_by_freq = True",
        "model.body.blocks[0].inner[0].register_forward_hook(lambda layer, inputs, output: kept.append(output))",
        "model.body.register_forward_hook(lambda layer, inputs, output: output - output.mean(0))",
        "model.body.blocks[1].register_full_backward_hook(lambda *call: log.append(call[2][0].norm().item()))",
    ],
    "before": [
        "pass",
        "model.body.blocks[0].gain += 0.5",
        "model.body.blocks[0].inner[0].bias.data += 0.5",
        "model.body.blocks[0].inner.requires_grad_(step == 1)",
        "if logits.ndim: logits[..., 10:] = -1e4",
        "if logits.ndim: flat = flat[:, None].reshape(-1, WORDS).clone(); logits.mul_(2)",
        "log.append(logits.detach().max().item())",
    ],
    "after": ["pass", "log.append(100 * logits.detach().flatten()[:20].mean().item())"],
    "rows": [17, 4, 9],
    "device": [".cuda()", ""],
}
PLAIN = {name: choices[0] for name, choices in PARTS.items()}
EXACT = [name for name, kind in CHANGES.items() if kind.exact]
SECOND_RUNS = "micro_batches", "checkpointing", "chunked_loss"


@pytest.fixture(autouse=True)
def _own_allocator_settings(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())


def trained(folder, parts, changes):
    """The outcome with the changes, once it is known that it has stopped or has ended as the plain run does."""
    (script := folder / "script.py").write_text(SCRIPT.format(**PLAIN | parts))
    before, after = folder / "before.pt", folder / "after.pt"
    after.unlink(missing_ok=True)
    plain = run(Job(str(script), [str(before)], GiB, survey="no_grad" in changes))
    assert plain.status == "ok", plain.errors
    job = Job(str(script), [str(after)], GiB, changes=changes)
    outcome = run(replace(job, unused_graphs=plain.survey.unused_graphs))
    if outcome.status == "incomplete":
        assert re.search("would not be exact|failed with", outcome.not_seen[0]), outcome.text + outcome.errors
        assert not after.exists()
    else:
        assert outcome.status == "ok", outcome.errors
        torch.testing.assert_close(torch.load(after), torch.load(before), rtol=1e-3, atol=1e-5)
    return outcome


@pytest.mark.parametrize("examples", matrix([10, 25], 10))
def test_exact_changes_end_with_the_same_weights_and_logs_or_do_not_apply(tmp_path, examples):
    @settings(max_examples=examples)
    @given(
        st.fixed_dictionaries({name: st.sampled_from(choices) for name, choices in PARTS.items()}),
        st.lists(st.sampled_from([*EXACT, *SECOND_RUNS]), min_size=1, max_size=3, unique=True),
    )
    def check(parts, changes):
        trained(tmp_path, parts, changes)

    check()


@pytest.mark.slow
@pytest.mark.parametrize("changes", [*SECOND_RUNS, ",".join(EXACT)])
@pytest.mark.parametrize(("name", "part"), [(name, part) for name, choices in PARTS.items() for part in choices[1:]])
def test_each_part_alone_leaves_a_change_exact(tmp_path, name, part, changes):
    trained(tmp_path, {name: part}, changes.split(","))


@pytest.mark.parametrize(
    ("parts", "change", "words"),
    [
        ({}, "micro_batches", "run each Model on parts"),
        ({"block": PARTS["block"][1]}, "micro_batches", "run each Model on parts"),
        ({"model": PARTS["model"][2]}, "micro_batches", "run each Body on parts"),
        ({"block": "self.extra = h.square().mean()"}, "micro_batches", "run each Sequential on parts"),
        ({"block": "kept.append(h)"}, "checkpointing", "all other state alone"),
        ({"block": "self.count += 1; h = h / self.count"}, "checkpointing", "all other state alone"),
        ({"model": "self.last = logits"}, "chunked_loss", "into chunks"),
    ],
)
def test_a_change_applies_to_the_largest_part_that_allows_it(tmp_path, parts, change, words):
    outcome = trained(tmp_path, parts, [change])
    assert outcome.status == "ok" and words in outcome.survey.how[change][0]


@pytest.mark.parametrize(
    ("parts", "change", "reason"),
    [
        ({"block": "h = F.dropout(h)"}, "micro_batches", "Model draws random numbers"),
        ({"block": "h = h - h.mean(0)"}, "micro_batches", "Model works across its batch, in mean"),
        ({"block": "h = self.norm(h)"}, "micro_batches", "as batch norm does"),
        ({"setup": PARTS["setup"][2]}, "micro_batches", "Model keeps something of each call"),
        ({"after": PARTS["after"][1]}, "chunked_loss", "after a backward pass"),
        ({"before": "logits[..., 10:] = -1e4"}, "chunked_loss", "used for more than the loss"),
    ],
)
def test_a_plan_says_why_a_change_is_not_exact(plan, parts, change, reason):
    report = plan(SCRIPT.format(**PLAIN | parts | {"rows": 4096}), "unused.pt", changes=[change])
    assert reason in " ".join(report["text"].split())


@pytest.mark.parametrize(
    ("layers", "loss", "change", "status"),
    [
        ("Turned(nn.Conv1d(8, 8, 1)), nn.Dropout()", "model(x).mT.view(-1).square().mean()", "micro_batches", "ok"),
        ("Both(nn.Linear(8, 8), nn.Tanh()),", "slope(*model(x))", "micro_batches", "ok"),
        ("nn.Linear(8, 8), in_place(), in_place()", "model(x).sum()", "checkpointing", "incomplete"),
        ("nn.Linear(8, 8192),", "clipped(model(x[0]))", "chunked_loss", "incomplete"),
    ],
)
def test_a_change_keeps_the_layout_and_the_graph_that_a_script_relies_on(tmp_path, layers, loss, change, status):
    (script := tmp_path / "script.py").write_text(f"""
import sys, torch
from torch import nn
torch.manual_seed(0)
class Turned(nn.Sequential):
    forward = lambda self, x: self[0](x).mT
class Both(nn.Sequential):
    forward = lambda self, x: (self[1](inner := self[0](x)), inner)
in_place = lambda: nn.Sequential(nn.LeakyReLU(0.2, True), nn.Linear(8, 8))
slope = lambda outer, inner: torch.autograd.grad(outer.sum(), inner, create_graph=True)[0].sum()
def clipped(logits):
    loss = nn.functional.cross_entropy(logits, torch.arange(8))
    logits.register_hook(lambda gradient: gradient.clamp(-1e-3, 1e-3))
    return loss
model, x = nn.Sequential({layers}), torch.randn(16, 8, 8)
({loss}).backward()
torch.save([weight.grad for weight in model.parameters()], sys.argv[1])
""")
    before, after = tmp_path / "before.pt", tmp_path / "after.pt"
    assert run(Job(str(script), [str(before)], GiB)).status == "ok"
    assert run(Job(str(script), [str(after)], GiB, changes=[change])).status == status
    if status == "ok":
        torch.testing.assert_close(torch.load(after), torch.load(before))
