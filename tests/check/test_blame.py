"""What a check blames, and what it advises."""

import gc
import linecache
import re

import pytest
from check.scripts import PRELUDE, SCRIPTS
from helpers import matrix

from oomkit.check.child.loops import stopping
from oomkit.support.units import GiB, MiB


@pytest.fixture(scope="module", autouse=True)
def _small_heap():
    """A plan that looks for discarded models would walk all that earlier tests have left, many times."""
    gc.collect()
    gc.freeze()


def line_at(place):
    return linecache.getline(place["file"], place["line"])


@pytest.mark.parametrize("name", matrix(SCRIPTS, *(name for name in SCRIPTS if "GAN" not in name)))
def test_a_common_fault_is_found_at_its_line(plan, name):
    script = SCRIPTS[name]
    report = plan(PRELUDE + script.body, script.full, "broken")
    first = report["findings"][0]
    assert (report["status"], first["kind"]) == ("over_budget", script.kind), report["text"]
    assert "# here" in line_at(first)


@pytest.mark.parametrize("name", matrix(SCRIPTS, *(name for name in SCRIPTS if "outputs collected" not in name)))
def test_the_cure_of_a_common_fault_gets_no_finding(plan, name):
    script = SCRIPTS[name]
    report = plan(PRELUDE + script.body, script.full, "fixed")
    assert (report["status"], report["findings"]) == ("ok", []), report["text"]


TRAINING = """\
import collections, torch
from torch import nn
model = nn.Sequential(nn.Linear(64, 4096), nn.Tanh()).cuda()
class Meter:
    def __init__(self):
        self.values = collections.deque()
    def see(self, value):
        self.values.append(value.clone())  # a meter
def train():
    total, seen, numbers, history, meter = 0, [], [], {"loss": [], "output": []}, Meter()
    by_step = {}
    for step in range(10**5):
        output = model(torch.randn(256, 64, device="cuda"))
        loss = output.mean()
        numbers.append(loss.item())
        history["loss"].append(loss.detach())
        %s
        model(torch.randn(1, 64, device="cuda")).sum().backward()
train()
"""


@pytest.mark.parametrize(
    "keeps",
    [
        "total += loss",
        "total = total + loss",
        "seen.append(loss)",
        "seen.append({'step': step, 'output': output.detach()})",
        "seen = seen + [output.detach()]",
        "history['output'].append(output.detach())",
        "by_step[step] = output.detach()",
        "meter.see(output.detach())",
        "total = torch.cat([total, output.detach()]) if step else output.detach()",
    ],
)
def test_growth_names_the_line_that_keeps_the_tensor(plan, keeps):
    report = plan(TRAINING % keeps, budget=64 * MiB, html=keeps == "seen.append(loss)")
    assert ("# a meter" if "meter" in keeps else keeps) in line_at(report["findings"][0]["kept_at"]), report["text"]
    assert not report["html"] or keeps in report["html"]


NETWORK = """\
import copy, sys, torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
batch, length, vocabulary, width = map(int, sys.argv[1:5])
options = sys.argv[5:]
class Attention(nn.Module):
    def forward(self, x):
        positions = torch.arange(length, device=x.device)
        mask = (positions[:, None] < positions).float()
        heads = x.view(batch, length, 4, -1).transpose(1, 2)
        if "plain" in options:
            heads = (heads @ heads.mT + mask).softmax(-1) @ heads  # scores
        elif "unfused" in options:
            heads = F.scaled_dot_product_attention(*[heads[None]] * 3)[0]  # scores
        else:
            heads = F.scaled_dot_product_attention(heads, heads, heads, mask)
        return heads.transpose(1, 2).reshape(x.shape)
class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = Attention()
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
    def forward(self, x):
        return self.mlp(self.attention(x))  # layers
class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, layer = nn.Embedding(vocabulary, width), Layer()
        self.layers = nn.ModuleList(copy.deepcopy(layer) for _ in range(4))
        self.head = nn.Linear(width, vocabulary, bias=False)
    def forward(self, ids):
        x = self.tokens(ids)
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False) if "checkpoint" in options else layer(x)
        logits = self.head(x)  # logits
        return F.cross_entropy(logits.flatten(0, 1), ids.flatten())
network = Network().cuda()
optimizer = torch.optim.AdamW(network.parameters())
for step in range(3):
    with torch.autocast("cuda", torch.bfloat16, enabled="autocast" in options):
        loss = network(torch.randint(vocabulary, (batch, length), device="cuda"))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
"""
# The script's arguments; then its first finding's line and module, and what the advice has and lacks.
ADVICE = {
    "a small mask is not blamed": ("2048 256 10 256", "# layers", "layers.*.mlp", "bf16.*checkpoint", "pairs"),
    "it has autocast": ("4096 256 10 256 autocast", "# layers", "layers.*.mlp", "checkpoint", "bf16"),
    "it has checkpoints": ("8192 256 10 256 checkpoint", "", "", "bf16", "checkpoint"),
    "plain attention": ("4 8192 10 64 plain", "# scores", "layers.*.attention", "^Use F.scaled_dot", "broadcast"),
    "unfused attention": ("4 8192 10 64 unfused", "# scores", "layers.*.attention", "^No fused kernel", "^Use"),
    "logits": ("64 512 50000 64", "# logits", "head", "chunk", "sparse=True"),
    "a language model's weights": ("1 8 200000 1024", "vocabulary", "", "foreach=False", "sparse=True"),
}


@pytest.mark.parametrize("name", ADVICE)
def test_advice_is_about_what_the_script_does(plan, name):
    arguments, line, module, says, never_says = ADVICE[name]
    report = plan(NETWORK, *arguments.split(), budget=7 * GiB)
    first, advice = report["findings"][0], " ".join(finding["fix"] for finding in report["findings"])
    assert line in line_at(first), report["text"]
    assert (first["module"] or "").startswith(module), report["text"]
    assert re.search(says, first["fix"]) and not re.search(never_says, advice), report["text"]


def test_a_full_decomposition_is_told_to_leave_out_the_vectors_that_it_does_not_use(plan):
    report = plan("import torch\ntorch.linalg.svd(torch.randn(100_000, 64).cuda())")
    assert "full_matrices=False" in report["findings"][0]["fix"]
    assert "A worked fix" not in report["text"]


def test_code_that_a_library_generates_is_not_blamed(plan):
    report = plan("""\
import torch
model = torch.fx.symbolic_trace(torch.nn.Sequential(torch.nn.Linear(8, 4096), torch.nn.Tanh())).cuda()
model(torch.randn(2**20, 8).cuda()).sum().backward()
""")
    assert "backward()" in line_at(report["findings"][0])


def test_evaluation_under_autocast_and_no_grad_records_nothing(plan):
    report = plan("""\
import torch
model = torch.nn.Linear(1024, 1024).cuda().eval()
for batch in range(20):
    with torch.no_grad(), torch.autocast("cuda"):
        model(torch.randn(8, 1024).cuda())
""")
    assert (report["status"], report["findings"]) == ("ok", []), report["text"]


def test_advice_under_lightning_names_its_settings(plan):
    report = plan(PRELUDE + SCRIPTS["a Lightning module that keeps its outputs"].body, 30, "fixed", budget=2 * MiB)
    advice = " ".join(finding["fix"] for finding in report["findings"])
    assert "accumulate_grad_batches" in advice and 'precision="bf16-mixed"' in advice, report["text"]


HOOKED = """\
import gc, torch
class Probe(torch.nn.Linear):
    def __init__(self):
        super().__init__(16384, 16384, bias=False)  # 1 GiB
        self.register_forward_hook(lambda *call: self.train() and None)
"""


@pytest.mark.parametrize(
    "source",
    [
        "for trial in range(10**5):\n    model = Probe().cuda()",
        "for fold in range(10):\n    model = Probe().cuda()\n    model(torch.ones(16384).cuda()).sum().backward()",
        "gc.disable()\n" + "model = Probe().cuda()\n" * 7,
    ],
)
def test_discarded_models_in_a_cycle_are_not_the_model_itself(plan, source):
    report = plan(HOOKED + source, budget=5 * GiB)
    assert report["status"] == "over_budget" and "gc.collect()" in report["findings"][0]["fix"], report["text"]
    assert "smaller model" not in report["text"]


def test_models_that_the_script_collects_do_not_pile_up(plan):
    report = plan(HOOKED + "for trial in range(20):\n    gc.collect()\n    model = Probe().cuda()", budget=5 * GiB)
    assert (report["status"], report["findings"]) == ("ok", []), report["text"]


def test_growth_is_not_blamed_for_a_large_tensor_that_is_only_old(plan):
    script = """\
import torch
net = torch.nn.Linear(64, 8).cuda()
with torch.no_grad():
    net(torch.ones(2, 64, device="cuda"))
    features = torch.ones(200 * 2**16, 64, device="cuda")  # here
    torch.cat([net(features[at : at + 2**16]) for at in range(0, len(features), 2**16)])
"""
    report = plan(script, budget=2 * GiB)
    assert "# here" in line_at(report["findings"][0]) and "validation" not in report["text"], report["text"]


def test_kept_views_are_named_in_inference_mode_too(plan):
    script = """\
import torch
net, kept = torch.nn.Linear(64, 1024).cuda(), []
with torch.inference_mode():
    for batch in range(5000):
        kept.append(net(torch.ones(16, 256, 64, device="cuda"))[:, 0])
"""
    assert "clone()" in plan(script)["findings"][0]["fix"]


@pytest.mark.parametrize(
    "evaluation",
    [
        "net(x), torch.autograd.grad(net(x).sum(), x)",
        "with torch.no_grad(): net(x)\nstate = net[0].weight.new_zeros(2**20)",
    ],
)
def test_no_grad_is_not_advised_where_it_would_break_the_script_or_do_nothing(plan, evaluation):
    script = """\
import torch
net = torch.nn.Sequential(torch.nn.Linear(1, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1)).cuda()
x = torch.rand(50_000, 1, device="cuda", requires_grad=True)
torch.autograd.grad(net(x).sum(), x, create_graph=True)[0].sum().backward()
net.eval()
"""
    assert all("no_grad" not in plan(script + evaluation, budget=budget)["text"] for budget in (GiB, MiB))


@pytest.mark.parametrize(
    ("loss", "accumulates"),
    [
        ("(a - b).square().mean()", True),
        ("(a @ b.T).log_softmax(1).diag().mean()", False),
        ("torch.cdist(a, b).mean()", False),
        ("torch.cosine_similarity(a[:, None], b[None], dim=-1).mean()", False),
    ],
)
def test_accumulation_is_not_advised_for_in_batch_negatives(plan, loss, accumulates):
    script = f"""\
import torch
net = torch.nn.Sequential(torch.nn.Linear(64, 2048), torch.nn.Tanh(), torch.nn.Linear(2048, 16)).cuda()
for step in range(9):
    a, b = (net(torch.randn(256, 512, 64, device="cuda")).mean(1) for view in range(2))
    {loss}.backward()
"""
    findings = plan(script, budget=GiB)["findings"]
    assert ("accumul" in findings[0]["fix"]) == accumulates and all(one["kind"] != "graph_growth" for one in findings)


def test_a_cache_of_keys_is_no_leak_and_a_smaller_batch_helps(plan, monkeypatch):
    monkeypatch.setitem(stopping._PATIENCE, "a buffer to fill", 2000)
    script = """\
import torch
class Decoder(torch.nn.Linear):
    def forward(self, token, keys):
        return torch.cat([keys, super().forward(token)], 2)
net, keys = Decoder(128, 128).cuda(), torch.zeros(64, 32, 0, 128, device="cuda")
with torch.no_grad():
    for position in range(50_000):
        keys = net(torch.ones(64, 32, 1, 128, device="cuda"), keys)
"""
    first = plan(script)["findings"][0]
    assert (first["kind"], first["phase"], first["smaller_batch_helps"]) == ("kv_cache", "inference", True)


@pytest.mark.parametrize(("gpu", "advised"), [("t4", False), ("l4", True)])
def test_bf16_is_advised_only_for_a_card_that_has_it(plan, gpu, advised):
    script = "import torch\ntorch.nn.Linear(64, 4096).cuda()(torch.ones(2**21, 64).cuda()).tanh().sum().backward()"
    fix = plan(script, budget=None, gpu=gpu)["findings"][0]["fix"]
    assert "float16" in fix and ("bf16" in fix) == advised
