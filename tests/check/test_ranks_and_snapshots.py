"""`--nproc auto` and `--snapshot`."""

import json
import pickle
from itertools import accumulate

import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.cuda import _memory_viz as viewer

from oomkit.check.job import Job
from oomkit.check.outcome import Memory, Outcome
from oomkit.check.ranks import describe_fewest, find_fewest
from oomkit.check.trial import Trial
from oomkit.cli import main


def sharding(fixed, sharded, room, least=1, below_least="incomplete"):
    def plan(job, label):
        planned.append(job.nproc)
        need = fixed + -(-sharded // job.nproc)
        status = "ok" if need <= room else "over_budget"
        if job.nproc < least:
            status = below_least
        return Trial(job, Outcome(status, Memory(tensors=need, total=need, limit=room)))

    planned = []
    return plan, planned


@given(st.integers(0, 800), st.integers(1, 30_000), st.integers(1, 2))
def test_the_fewest_ranks_fit_and_one_fewer_do_not(fixed, sharded, least):
    plan, planned = sharding(fixed, sharded, 1000, least)
    fewest, trial, _ = find_fewest(Job(""), plan)
    assert len(planned) <= 12
    assert fewest == trial.job.nproc == next(n for n in range(1, 999) if plan(Job("", nproc=n), "").status == "ok")


@pytest.mark.parametrize("status", ["over_budget", "incomplete", "failed"])
def test_one_fewer_rank_is_said_not_to_fit_only_if_its_plan_showed_that(status):
    plan, _ = sharding(0, 100, 1000, least=3, below_least=status)
    answer = describe_fewest(find_fewest(Job(""), plan))
    assert ("are 3, and 2 do not" in answer) == (status == "over_budget")
    assert ("the plan with 2 has no verdict" in answer) == (status != "over_budget")


def test_a_script_that_shards_nothing_is_told_that_more_ranks_do_not_help():
    plan, planned = sharding(2000, 0, 1000)
    assert "No number of ranks fits" in describe_fewest(find_fewest(Job(""), plan))
    assert planned == [8, 16]


SHARDED = """
import torch
from torch.distributed.fsdp import fully_shard
torch.distributed.init_process_group("nccl")
model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096, bias=False) for _ in range(16)))
for part in (*model, model):
    fully_shard(part)
optimizer = torch.optim.Adam(model.parameters())
for step in range(2):
    model(torch.ones(2, 4096).cuda()).sum().backward()
    optimizer.step()
"""


@pytest.mark.slow
def test_nproc_auto_names_the_ranks_for_a_sharded_script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(SHARDED)
    assert main(["check", "--budget", "1GiB", "--nproc", "auto", "--json", "report.json", "train.py"]) == 0
    fewest = json.loads((tmp_path / "report.json").read_text())["nproc"]
    assert [main(["check", "--budget", "1GiB", "--nproc", str(n), "train.py"]) for n in (fewest, fewest - 1)] == [0, 3]


GROWING = """
import torch
model, kept = torch.nn.Linear(2048, 2048).cuda(), []
for step in range(500):
    kept.append(model(torch.ones(1024, 2048).cuda()).tanh().sum())
    model(torch.ones(3, 2048).cuda()).sum().backward()
    torch.cuda.empty_cache()
"""


@pytest.mark.parametrize(
    "options",
    [
        ("--budget", "1GiB"),
        pytest.param(("--gpu", "t4"), marks=pytest.mark.slow),
        pytest.param(("--budget", "1GiB", "--with", "expandable_segments"), marks=pytest.mark.slow),
    ],
)
def test_a_snapshot_loads_in_pytorchs_viewer_and_has_the_plans_peak(tmp_path, plans_in_process, options):
    (tmp_path / "train.py").write_text(GROWING)
    main(["check", *options, "--json", "report.json", "--snapshot", "plan.pickle", "train.py"])
    memory = json.loads((tmp_path / "report.json").read_text())["memory"]
    snapshot = pickle.loads((tmp_path / "plan.pickle").read_bytes())
    [trace] = snapshot["device_traces"]
    peak = max(accumulate({"alloc": 1, "free_completed": -1}.get(one["action"], 0) * one["size"] for one in trace))
    assert peak == pytest.approx(memory.get("cuda_peak_allocated_bytes", memory["peak_tensor_bytes"]), rel=0.005)
    assert {frame["line"] for one in trace for frame in one["frames"]} >= {3, 5, 6}
    assert "total_reserved" in viewer.segsum(snapshot) and "TOTAL MEM" in viewer.trace(snapshot)
    assert viewer.trace_plot(snapshot) and viewer.segment_plot(snapshot)
