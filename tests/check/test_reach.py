"""A plan reaches the parts of a script that need the most, or says that it has not."""

import pytest
import torch
from helpers import torch_threads

from oomkit.check.child.loops import stopping as loops
from oomkit.support.units import MiB

MODEL = """\
import itertools, torch
from torch import nn
from torch.utils.data import DataLoader
model = nn.Linear(4096, 4096, bias=False).cuda()  # 64 MiB
optimizer = torch.optim.Adam(model.parameters(), foreach=False)
def loss_of(rows=1):
    return model(torch.randn(rows, 4096, device="cuda")).sum()
def step(rows=1):
    loss_of(rows).backward()
    optimizer.step()
    optimizer.zero_grad()
HUGE = 2**20  # rows, of 16 GiB
"""
LATE = {
    "an evaluation every 5,000 steps": """
for i in range(1, 10**6):
    step()
    if i % 5000 == 0:
        with torch.no_grad():
            loss_of(HUGE)
""",
    "a stage from epoch 50 on": """
for epoch in range(100):
    for i in range(1000):
        step(HUGE if epoch >= 50 else 1)
""",
    "a long batch late in the data": """
for batch in DataLoader([8] * 3000 + [HUGE] + [8] * 99, None, collate_fn=lambda n: torch.zeros(n, 1)):
    step(len(batch))
""",
    "a long batch that is drawn by hand": """
loader = DataLoader([8] * 3000 + [HUGE] + [8] * 99, None, collate_fn=lambda n: torch.zeros(n, 1))
batches = (batch for epoch in itertools.count() for batch in loader)
for i in range(10**5):
    for part in range(2):
        step(len(next(batches)))
""",
    "a long sample that is sliced from a list": """
lengths = [1 + n % 7 for n in range(3000)]
lengths[2500] = HUGE
for i in range(0, len(lengths), 3):
    step(max(lengths[i : i + 3]))
""",
    "a length that follows the step": "for i in range(10**6):\n    step(2 ** min(i // 1000, 20))",
    "a length that follows the epoch": "for epoch in range(21):\n    for i in range(100):\n        step(2**epoch)",
    "an evaluation every ten minutes": """
import time
last = time.time()
for i in range(10**6):
    step()
    if time.time() - last > 600:
        loss_of(HUGE)
""",
    "the last of a few settings": """
for rows in (1, 2, 4, HUGE):
    for i in range(1000):
        step(rows)
""",
    "a test after training": """
for i in range(10**6):
    step()
with torch.no_grad():
    loss_of(HUGE)
""",
    "predictions joined after their loop": """
step()
with torch.no_grad():
    torch.cat([model(torch.randn(320, 4096, device="cuda")) for i in range(1000)])  # 4.9 GiB, twice
""",
    "a cache that is made anew, a little longer": """
step()
cache = torch.zeros(0, 4096, device="cuda")
with torch.no_grad():
    for token in range(5000):
        cache = torch.cat([cache, model(torch.randn(64, 4096, device="cuda"))])
""",
}


@pytest.mark.parametrize("name", LATE)
def test_what_comes_late_is_reached(plan, monkeypatch, name):
    monkeypatch.setitem(loops._PATIENCE, "a buffer to fill", 2000)
    report = plan(MODEL + LATE[name])
    assert report["status"] == "over_budget", report["text"]


LEAKS = {
    "in each epoch": "for epoch in range(200):\n    for i in range(100):\n        step()\n    %s",
    "in every tenth step": "for i in range(2000):\n    step()\n    if i %% 10 == 0:\n        %s",
}


@pytest.mark.parametrize("name", LEAKS)
def test_what_is_kept_now_and_then_is_projected_and_what_is_replaced_is_not(plan, name):
    report = plan(f"{MODEL}kept = []\n{LEAKS[name] % 'kept.append(model.weight.detach().clone())'}", budget=2**30)
    assert report["memory"]["peak_tensor_bytes"] == pytest.approx((200 + 6) * 64 * MiB, rel=0.1), report["text"]
    assert report["findings"][0]["kept_at"]["line"] == 17
    report = plan(f"{MODEL}kept = []\n{LEAKS[name] % 'kept = [*kept[-2:], model.weight.detach().clone()]'}")
    assert (report["status"], report["findings"]) == ("ok", []), report["text"]


def test_a_product_of_the_results_of_a_cut_loop_is_no_fit(plan, monkeypatch):
    monkeypatch.setattr("oomkit.check.child.loops.stopping._WHOLE_LOOP", 100)
    script = """
step()
with torch.no_grad():
    vectors = torch.cat([model(torch.randn(16, 4096, device="cuda"))[:, :8].clone() for i in range(6000)])
    vectors %s
"""
    assert plan(MODEL + script % "@ vectors.T")["status"] == "incomplete"
    assert plan(MODEL + script % "* 2")["status"] == "ok"


def test_data_parallel_and_a_side_stream_run_on_the_one_card(plan):
    script = "nn.DataParallel(model, [0, 1])(torch.ones(2, 4096)).record_stream(torch.cuda.current_stream())"
    assert plan(MODEL + script)["status"] == "ok"


def test_a_stage_that_the_loop_never_gets_to_is_not_forced(plan):
    report = plan(MODEL + LATE["a stage from epoch 50 on"].replace("range(100)", "range(40)"))
    assert report["status"] == "ok", report["text"]


def test_an_optimizer_that_waits_for_a_counter_steps(plan):
    report = plan(f"""{MODEL}
waiting = 0
for i in range(10**5):
    loss_of().backward()
    waiting += 1
    if waiting == 64:
        optimizer.step()
        waiting = 0
""")
    assert (report["status"], report["memory"]["by_owner"]["optimizer state"]) == ("ok", 128 * MiB), report["text"]


def test_an_optimizer_that_never_steps_leaves_the_plan_incomplete(plan, monkeypatch):
    monkeypatch.setattr("oomkit.check.child.loops.stopping._PATIENCE", loops._PATIENCE | {"an optimizer's step": 200})
    report = plan(f"""{MODEL}
for i in range(10**5):
    loss_of().backward()
    if str(i) == "9999":
        optimizer.step()
""")
    assert report["status"] == "incomplete"
    assert report["not_seen"] == ["a step of the optimizer from script.py:5"]


def test_a_checkpoint_that_is_loaded_onto_the_device_counts(plan):
    report = plan(f"{MODEL}torch.save(model.state_dict(), 'a.pt')\nkept = torch.load('a.pt')")
    assert report["memory"]["peak_tensor_bytes"] == 128 * MiB
    report = plan(f"{MODEL}torch.save(model.state_dict(), 'a.pt')\nkept = torch.load('a.pt')", budget=100 * MiB)
    assert "map_location" in report["text"] and "sparse" not in report["text"]


def test_an_error_after_a_loop_was_cut_is_no_fit(plan):
    report = plan(f"{MODEL}losses = []\nfor i in range(1000):\n    losses.append(step())\nlosses[500]")
    assert (report["status"], report["not_seen"]) == (
        "incomplete",
        ["what follows script.py:16, where it raised IndexError"],
    )
    assert plan(f"{MODEL}[][500]")["status"] == "failed"


def test_a_rank_of_a_distributed_job_holds_its_gradients_twice(plan):
    script = """
import os, torch.distributed as dist
dist.init_process_group("nccl")
assert dist.get_world_size() == 4
model = nn.parallel.DistributedDataParallel(model, device_ids=[int(os.environ["LOCAL_RANK"])])
for i in range(100):
    step()
dist.destroy_process_group()
"""
    report = plan(MODEL + script, nproc=4)
    assert (report["status"], report["memory"]["by_owner"]["gradients"]) == ("ok", 128 * MiB), report["text"]


def test_lightnings_default_trainer_takes_the_gpu_and_validates_in_its_first_epoch(plan):
    script = """
import pytorch_lightning as pl
class Task(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = model.cpu()
    def training_step(self, batch):
        assert batch.is_cuda
        return loss_of()
    def validation_step(self, batch):
        loss_of(1 if self.trainer.sanity_checking else HUGE)
    def configure_optimizers(self):
        return optimizer
pl.Trainer(logger=False, check_val_every_n_epoch=50).fit(Task(), DataLoader(range(10**4)), DataLoader(range(2)))
"""
    report = plan(MODEL + script)
    assert report["memory"]["by_phase"]["validation"] > 2**35, report["text"]


def test_a_plan_takes_one_thread_and_gives_the_others_back(plan):
    with torch_threads(2):
        assert plan(MODEL + "step()\nassert torch.get_num_threads() == 1")["status"] == "ok"
        assert torch.get_num_threads() == 2
