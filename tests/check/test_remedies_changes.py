"""Each change, applied from outside to a script that runs for real."""

import copy
import json
import os
from dataclasses import replace

import pytest
import torch
from helpers import ROOT, command, matrix
from torch import nn

from oomkit.check.child.changes.blocks import find_pieces, segments
from oomkit.check.child.run import run
from oomkit.check.job import Job
from oomkit.support.units import GiB

# With dropout, batch norm, Python's generator, and a buffer that the forward pass both reads and writes.
NETWORKS = """\
import random, sys, torch
from torch import nn
torch.manual_seed(0), random.seed(0)
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide, self.norm, self.drop = nn.Linear(32, 128), nn.BatchNorm1d(128, momentum=None), nn.Dropout(0.3)
        self.narrow = nn.utils.parametrizations.spectral_norm(nn.Linear(128, 32))
    def forward(self, x, *, gain):
        return x + self.narrow(self.drop(self.norm(self.wide(x)).relu()) * random.uniform(0.5, 1)) * gain
class Blocks(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(4))
    def forward(self, x):
        for block in self.blocks:
            x = block(x, gain=0.5)
        return x
def chain():
    layers = lambda: (nn.Linear(32, 32), nn.BatchNorm1d(32), nn.ReLU(inplace=True), nn.Dropout(0.3))
    return nn.Sequential(*(layer for _ in range(6) for layer in layers()))
"""
TRAINING = f"""{NETWORKS}
model, rows = {{"blocks": Blocks, "chain": chain}}[sys.argv[1]]().cuda(), int(sys.argv[2])
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
def loss_of(count):
    return model(torch.randn(count, 32, device="cuda")).square().mean()
for step in range(3):
    model.train()
    loss_of(rows).backward()
    optimizer.step()
    optimizer.zero_grad()
    model.eval()
    score = loss_of(int(sys.argv[3])).item()
torch.save({{name: value.cpu() for name, value in model.state_dict().items()}}, sys.argv[4])
"""


@pytest.fixture(autouse=True)
def _own_allocator_settings(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())


def measure(tmp_path, source, *arguments, changes=()):
    """A real run in this process, with a survey. `no_grad` goes where a run before it found a place."""
    (script := tmp_path / "script.py").write_text(source)
    job = Job(str(script), list(map(str, arguments)), GiB, survey=True)
    if "no_grad" in changes:
        job = replace(job, unused_graphs=run(job).survey.unused_graphs)
    outcome = run(replace(job, changes=changes))
    assert outcome.status == "ok", outcome.errors
    return outcome


def peak(outcome, phase):
    return outcome.report["memory"]["by_phase"][phase]


EXACT = [
    ("checkpointing", "blocks", "forward"),
    ("checkpointing", "chain", "forward"),
    ("no_grad", "blocks", "validation"),
    ("single_tensor_step", "blocks", "optimizer"),
    ("checkpointing,offload,no_grad,single_tensor_step,expandable_segments", "blocks", "forward"),
]


@pytest.mark.parametrize(("changes", "network", "phase"), EXACT)
def test_an_exact_change_saves_memory_and_ends_with_the_same_weights_and_statistics(tmp_path, changes, network, phase):
    before = measure(tmp_path, TRAINING, network, 256, 256, tmp_path / "before.pt")
    after = measure(tmp_path, TRAINING, network, 256, 256, tmp_path / "after.pt", changes=changes.split(","))
    assert peak(after, phase) < 0.9 * peak(before, phase)
    torch.testing.assert_close(torch.load(tmp_path / "after.pt"), torch.load(tmp_path / "before.pt"))


@pytest.mark.parametrize(
    ("changes", "network"),
    matrix([(changes, network) for changes, network, _ in EXACT] + [("bf16,adafactor", "chain")]),
)
def test_a_changed_run_peaks_within_five_percent_of_its_plan(tmp_path, changes, network):
    (tmp_path / "script.py").write_text(TRAINING)
    rows = {"no_grad": (512, 8192), "single_tensor_step": (2, 2)}.get(changes, (4096, 2))
    peaks = []
    for flags in ((), ("--measure",)):
        options = "--budget", "1GiB", "--json", "report.json", "--with", changes, *flags
        done = command("-m", "oomkit", "check", *options, "script.py", network, *rows, "weights.pt", cwd=tmp_path)
        assert (done.returncode, "found nothing" in done.stdout) == (0, False), done.stdout + done.stderr
        peaks.append(json.loads((tmp_path / "report.json").read_text())["memory"]["peak_tensor_bytes"])
    print(f"FIGURE {changes}, {network}: planned / measured = {peaks[0] / peaks[1]:.4f}")
    assert peaks[0] == pytest.approx(peaks[1], rel=0.05)


LANGUAGE_MODEL = """\
import sys, torch
from torch import nn
torch.manual_seed(0)
words, width = map(int, sys.argv[1:3])
body = nn.Linear(16, width), nn.Tanh(), nn.Linear(width, 16)
model = nn.Sequential(nn.Embedding(words, 16), *body, nn.Linear(16, words))
optimizer = torch.optim.SGD(model.cuda().parameters(), 1.0)
for step in range(2):
    ids = torch.randint(words, (11, 24)).cuda()
    logits, labels = model(ids)[:, :-1], ids[:, 1:].masked_fill(ids[:, 1:] % 5 == 0, -100)
    nn.functional.cross_entropy({}, label_smoothing=0.1).backward()
    optimizer.step()
    optimizer.zero_grad()
torch.save({{name: value.cpu() for name, value in model.state_dict().items()}}, sys.argv[3])
"""


@pytest.mark.parametrize(
    ("change", "sizes", "arguments"),
    [
        ("chunked_loss", (128_000, 16), "logits.reshape(-1, words), labels.flatten()"),
        ("chunked_loss", (32_000, 16), "logits.float().transpose(1, 2), labels"),
        ("micro_batches", (50, 4096), "logits.transpose(1, 2), labels"),
    ],
)
def test_splitting_the_work_halves_the_peak_and_ends_with_the_same_weights(tmp_path, change, sizes, arguments):
    script = LANGUAGE_MODEL.format(arguments)
    before = measure(tmp_path, script, *sizes, tmp_path / "before.pt")
    after = measure(tmp_path, script, *sizes, tmp_path / "after.pt", changes=[change])
    peaks = [outcome.report["memory"]["peak_tensor_bytes"] for outcome in (before, after)]
    print(f"FIGURE {change}, {sizes}: {peaks[1] / peaks[0]:.2f} of the peak")
    assert change in before.survey.how and peaks[1] < peaks[0] / 2
    torch.testing.assert_close(torch.load(tmp_path / "after.pt"), torch.load(tmp_path / "before.pt"))


def test_logits_that_are_used_for_more_than_the_loss_have_their_values(tmp_path):
    script = LANGUAGE_MODEL.format("logits.transpose(1, 2) * logits.std(), labels")
    for name, changes in ("before.pt", []), ("after.pt", ["chunked_loss"]):
        measure(tmp_path, script, 16_000, 16, tmp_path / name, changes=changes)
    torch.testing.assert_close(torch.load(tmp_path / "after.pt"), torch.load(tmp_path / "before.pt"))


def test_adam_8bit_plans_a_quarter_of_adams_state(plan):
    script = """
import torch
model = torch.nn.Linear(4096, 4096, bias=False).cuda()
optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
for step in range(2):
    model(torch.ones(1, 4096).cuda()).sum().backward()
    optimizer.step()
"""
    state = plan(script, changes=["adam_8bit"])["memory"]["by_owner"]["optimizer state"]
    assert state == pytest.approx(2 * 4096**2, rel=0.02)


def test_each_edit_names_the_line_to_change(tmp_path):
    how = measure(tmp_path, TRAINING, "blocks", 8, 8, tmp_path / "weights.pt").survey.how
    for name, code, words in [
        ("single_tensor_step", "torch.optim.AdamW", "`foreach=False` to AdamW"),
        ("adafactor", "torch.optim.AdamW", "Adafactor` in place of AdamW"),
        ("checkpointing", "x = block(x", "each Block as `checkpoint("),
        ("no_grad", "score = loss_of(", "torch.no_grad()"),
        ("bf16", "return model(", "torch.autocast("),
    ]:
        line = next(number for number, text in enumerate(TRAINING.splitlines(), 1) if code in text)
        assert len(how[name]) == 1, how[name]
        [edit] = how[name]
        assert f"script.py:{line}, " in edit
        assert words in edit
    assert "running statistics" in how["checkpointing"][0]


TWO_MODELS = """\
import torch
from torch import nn
model, other = nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)).eval()
optimizer, inner = torch.optim.SGD(model.parameters(), 0.1), []
{setup}
for step in range(2):
    x = torch.randn(2, 3, 4)
    ({loss}).sum().backward()
    optimizer.step()
"""


@pytest.mark.parametrize(
    ("setup", "loss", "offered"),
    [
        ("", "model(x) - other(x).detach()", True),
        ("other.train()", "model(x) - other(x).detach()", True),
        ("", "model(x) + other(x)", False),
        ("", "model(x) + other(x).relu_()", False),
        ("other.requires_grad_(False)", "other(model(x))", False),
        ("other.requires_grad_(False)", "model(other(x))", False),
        ("", "model(x + torch.autograd.grad(other(x.requires_grad_()).sum(), x)[0])", False),
        ("other[1].register_forward_hook(lambda *call: inner.append(call[2]))", "(other(x), inner.pop())[1]", False),
        ("optimizer.add_param_group({'params': other.parameters()})", "model(x) + (other(x), 0)[step < 1000]", False),
    ],
)
def test_no_grad_is_offered_only_for_a_graph_that_no_backward_pass_uses(tmp_path, setup, loss, offered):
    survey = measure(tmp_path, TWO_MODELS.format(setup=setup, loss=loss)).survey
    assert ("no_grad" in survey.how, len(survey.unused_graphs)) == (offered, int(offered))


def test_no_grad_inside_autocast_leaves_the_next_call_its_gradients(tmp_path):
    script = """
import torch
model, x = torch.nn.Linear(4, 4), torch.randn(2, 4)
with torch.autocast("cpu"):
    target = model(x).detach()
    loss = (model(2 * x) - target).square().sum()
loss.backward()
assert model.weight.grad.any()
"""
    assert "no_grad" in measure(tmp_path, script, changes=["no_grad"]).survey.how


def test_a_change_that_the_script_has_made_already_is_not_offered(tmp_path):
    script = f"""{NETWORKS}
from torch.utils.checkpoint import checkpoint
model = Blocks().cuda()
optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
with torch.autocast("cuda", torch.bfloat16):
    checkpoint(model, torch.randn(8, 32).cuda(), use_reentrant=False).sum().backward()
optimizer.step()
"""
    assert not {"bf16", "checkpointing", "single_tensor_step"} & measure(tmp_path, script).survey.how.keys()
    assert "single_tensor_step found nothing" in measure(tmp_path, script, changes=["single_tensor_step"]).text


def test_adafactor_keeps_the_groups_rates_and_works_under_a_scheduler(tmp_path):
    script = """
import torch
from torch.optim import AdamW
a, b = torch.nn.Linear(64, 64), torch.nn.Linear(64, 64)
optimizer = AdamW([{"params": a.parameters(), "lr": 0.5, "eps": 1e-6}, {"params": b.parameters()}], lr=0.25)
assert [(group["lr"], group["weight_decay"]) for group in optimizer.param_groups] == [(0.5, 0.01), (0.25, 0.01)]
schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10)
before = a.weight.clone()
for step in range(2):
    b(a(torch.randn(2, 64))).sum().backward()
    optimizer.step()
    schedule.step()
assert optimizer.state[a.weight].keys() == {"step", "row_var", "col_var"} and not a.weight.equal(before)
"""
    assert "in place of AdamW" in measure(tmp_path, script, changes=["adafactor"]).text.replace("\n  ", " ")


def test_a_model_with_changes_can_be_copied_and_pickled_and_torch_is_left_as_it_was(tmp_path):
    script = f"""{NETWORKS}
import copy, pickle
model = chain()
model(torch.randn(8, 32)).sum().backward()
for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
    twin.zero_grad()
    twin(torch.randn(8, 32)).sum().backward()
    assert twin[0].weight.grad is not None
"""
    before = nn.Module.__call__, nn.Sequential.forward, torch.optim.Adam.__init__
    measure(tmp_path, script, changes=["checkpointing", "bf16", "adafactor"])
    assert (nn.Module.__call__, nn.Sequential.forward, torch.optim.Adam.__init__) == before


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(*(nn.Sequential(nn.Linear(1, 1), nn.ReLU()) for _ in range(2)))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList(Residual() for _ in range(8))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.mlp = Attention(), Residual()


def test_the_blocks_of_a_resnet_are_found_inside_its_stages():
    stages = [nn.Sequential(*(Residual() for _ in range(depth))) for depth in (3, 4, 6, 3)]
    blocks, chains = find_pieces(nn.Sequential(nn.Linear(1, 1), *stages))
    assert (blocks, chains) == ([block for stage in stages for block in stage], [])


def test_the_blocks_of_a_transformer_are_its_layers_and_not_their_heads():
    layers = nn.ModuleList(Layer() for _ in range(3))
    assert find_pieces(nn.ModuleDict({"embed": nn.Embedding(1, 1), "layers": layers}))[0] == list(layers)


def test_a_plain_chain_is_cut_into_segments_that_never_begin_in_place():
    features = nn.Sequential(*(layer for _ in range(12) for layer in (nn.Linear(1, 1), nn.ReLU(inplace=True))))
    head = nn.Sequential(nn.Linear(1, 1), nn.ReLU())
    assert features in find_pieces(nn.ModuleDict({"features": features, "head": head}))[1]
    assert segments(features) == [(0, 6), (6, 12), (12, 18), (18, 24)]


def test_the_manuals_checkpoint_updates_running_statistics_once():
    manual = {}
    exec((ROOT / "docs" / "remedies.md").read_text("utf-8").split("```python")[1].partition("```")[0], manual)
    plain, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh()), torch.randn(8, 4)
    twin = copy.deepcopy(plain)
    plain(x).square().sum().backward()
    manual["checkpointed"](twin, x).square().sum().backward()
    torch.testing.assert_close(twin.state_dict(), plain.state_dict())
    torch.testing.assert_close(twin[0].weight.grad, plain[0].weight.grad)
