from functools import cache
from itertools import accumulate

import numpy as np
import pytest
import torch
from memory import programs
from pytorch_lightning import LightningModule, Trainer
from torch import nn

from oomkit.memory import MemoryCallback, trace
from oomkit.memory.analysis.batch_size import largest_fitting
from oomkit.support import system
from oomkit.support.units import GiB, MiB


def run(program):
    torch.manual_seed(0)
    step = program()
    step()
    step()


@cache  # two tests look at each real run
def traced(program, **options):
    with trace(**options) as memory:
        run(program)
    return memory.report


@pytest.mark.parametrize("program", programs.HARD_TO_COUNT)
def test_the_tracer_agrees_with_torchs_profiler(program):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        run(program)
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    allocator_peak = max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))
    assert traced(program).peak_tensor_bytes == pytest.approx(allocator_peak, rel=0.05)


@pytest.mark.parametrize("program", programs.ALL)
def test_a_plan_matches_the_real_run_in_every_phase(program):
    plan = traced(program, plan=True)
    real = traced(program)
    assert plan.by_phase == pytest.approx(real.by_phase, rel=0.03)
    assert not plan.uncertain


def test_owners_and_phases_of_a_plain_loop():
    report = traced(lambda: programs.stepper(torch.optim.Adam([w := torch.ones(MiB, requires_grad=True)]), w.sum))
    assert {"setup", "forward", "backward", "optimizer"} <= report.by_phase.keys()
    sizes = [report.by_owner[owner] / MiB for owner in ("weights", "gradients", "optimizer state", "temporaries")]
    assert sizes == pytest.approx([4, 4, 8, 8], abs=0.01)
    assert not report.findings


def test_views_are_free_numpy_counts_and_freed_tensors_do_not():
    with trace() as memory:
        for _ in range(3):
            torch.ones(MiB).view(2, -1).T.expand(100, -1, 2)
        kept = torch.from_numpy(np.ones(MiB))
        kept.add_(1)
    assert memory.report.peak_tensor_bytes == pytest.approx(8 * MiB, abs=64)


def test_operations_are_seen_inside_inference_mode():
    with trace() as memory, torch.inference_mode():
        torch.nn.functional.cosine_similarity(torch.ones(MiB, 1), torch.ones(1, 8), dim=1)
    assert memory.report.peak_tensor_bytes > 32 * MiB


def test_the_budget_refuses_an_allocation_before_it_happens_and_names_its_line():
    points = torch.ones(1_000_000, 2)
    with pytest.raises(torch.OutOfMemoryError, match="budget of 1 GiB"), trace("1GiB") as memory:
        points[:, None] - points[None]  # 7 TiB, which no allocator would grant
    (finding,) = memory.report.findings
    assert (finding.kind, finding.shape, finding.file) == ("pairwise_tensor", [1_000_000, 1_000_000, 2], __file__)
    assert "points[:, None] - points[None]" in str(memory.report)


def test_a_weight_is_refused_in_a_half_built_layer_that_has_a_length():
    class Table(nn.Module):
        def __init__(self):
            super().__init__()
            self.rows = nn.Parameter(torch.empty(MiB, 64))

        def __len__(self):
            return len(self.rows)

    with pytest.raises(torch.OutOfMemoryError), trace("1MiB") as memory:
        Table()
    assert memory.report.by_owner["weights"] == 256 * MiB


def test_a_real_run_is_capped_by_free_memory_and_a_plan_is_not(monkeypatch):
    monkeypatch.setattr(system, "free_memory", lambda: 100 * MiB)
    with pytest.raises(torch.OutOfMemoryError), trace("1000GiB") as real:
        torch.ones(100 * GiB)
    with trace("1000GiB", plan=True) as plan:
        torch.ones(100 * GiB).mul(2).sum().item()
    assert "free on this machine" in real.report.verdict
    assert (plan.report.status, plan.report.peak_tensor_bytes // GiB) == ("ok", 800)


def test_a_size_that_depends_on_skipped_values_is_reported_and_counted_in_full():
    with trace(plan=True) as memory:
        values = torch.randn(MiB).cumsum(0)
        chosen = values[values > 0]
        values.unique()
    assert len(chosen) == MiB
    assert ["mask" in memory.report.uncertain[0], "unique" in memory.report.uncertain[1]] == [True, True]


def test_an_operation_without_a_meta_kernel_is_run_counted_and_reported():
    @torch.library.custom_op("oomkit_tests::tile", mutates_args=())
    def tile(values: torch.Tensor) -> torch.Tensor:
        return values.repeat(3)

    with trace(plan=True) as memory:
        tile(torch.ones(MiB))
    assert memory.report.peak_tensor_bytes == 16 * MiB
    assert "tile cannot be planned" in memory.report.uncertain[0]


class Collector(LightningModule):
    def __init__(self, leak):
        super().__init__()
        self.layers, self.leak, self.losses = nn.Sequential(nn.Linear(64, 4096), nn.Tanh()), leak, []

    def training_step(self, batch):
        if self.leak:
            self.losses.append(self.layers(batch).mean())
        return self.layers(batch).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(module, callback):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = Trainer(max_epochs=1, callbacks=[callback], accelerator="cpu", **quiet)
    trainer.fit(module, torch.utils.data.DataLoader(torch.randn(64 * 40, 64), batch_size=64))
    return callback.report


def test_the_callback_stops_tracing_a_healthy_run_and_follows_one_that_grows():
    healthy = fit(Collector(leak=False), MemoryCallback())
    assert "the first 5 training steps" in healthy.traced
    assert not healthy.findings
    with pytest.raises(torch.OutOfMemoryError):
        fit(Collector(leak=True), callback := MemoryCallback("30MiB"))
    assert callback.report.findings[0].kind == "graph_growth"
    assert not torch.utils._python_dispatch.is_in_torch_dispatch_mode()


@pytest.mark.parametrize("peak", [lambda b: 500 + 3 * b, lambda b: 10 + b * b, lambda b: max(90_000, 700 * b)])
@pytest.mark.parametrize("start", [1, 64, 9000])
def test_the_batch_size_search_ends_near_the_largest_that_fits(peak, start):
    largest = max(size for size in range(1, 16_385) if peak(size) <= 100_000)
    assert 0.97 * largest <= largest_fitting(peak, 100_000, start, peak(start), 16_384) <= largest
    assert largest_fitting(peak, 5, start, peak(start), 16_384) is None


@pytest.mark.parametrize("options", [dict, lambda: {"out": torch.empty(0)}], ids=["result", "out"])
def test_a_broadcast_is_refused_before_it_is_allocated(options):
    with pytest.raises(torch.OutOfMemoryError, match="passes the budget"), trace("1GiB"):
        row = torch.zeros(2**22)
        torch.sub(row[:, None], row, **options())  # 64 TiB, for which the allocator would raise another error
