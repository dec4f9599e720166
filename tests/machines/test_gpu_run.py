"""`make gpu`, with the stand-in device for the card."""

import gc
import json
from contextlib import nullcontext
from functools import cache

import pytest
import torch
from helpers import command, matrix
from standin import NAME
from standin.usage import USAGE

from benchmarks import gpu
from benchmarks.rows.memory import on_a_card


@cache
def _just_enough_for(case):
    return int(1.1 * gpu._train(f"case={case}", "size=smoke", "trainer.max_epochs=1")["memory"]["peak_tensor_bytes"])


class StandIn(gpu.Card):
    device, size, small_kernels = NAME, "smoke", True

    def describe(self):
        return {"name": NAME, "capability": [7, 5]}

    def budget_of(self, case):
        return _just_enough_for(case)

    def capped(self, budget):
        return nullcontext([f"memory.budget={budget}"])

    def reset(self):
        gc.collect()
        USAGE.peak = self.before = USAGE.bytes

    def peaks(self):
        return {"allocated": USAGE.peak - self.before}

    def wait(self):
        pass


def _prove(path, word):
    card = StandIn()
    chosen = (item for item in gpu.items(card) if word in item[1] and item[0] != "kernel")
    return gpu.prove(card, chosen, path)


@pytest.mark.parametrize("case", matrix(gpu._INPUTS, "latent_space"))
def test_each_case_trains_crashes_and_is_cured(tmp_path, device, case):
    device.call(_prove, tmp_path / "gpu.json", case)
    results = json.loads((tmp_path / "gpu.json").read_text())
    assert [item for item in results["items"] if not item["ok"]] == []
    assert {item["part"] for item in results["items"]} == {"trains", "crashes", "is cured"}
    assert results["versions"]["torch"] == torch.__version__
    assert len(list(on_a_card({"gpu": results}))) == 1 + len(results["items"])


def test_an_item_that_fails_does_not_stop_the_others(tmp_path):
    twin = next(gpu.pairs("cpu", small=True)).twin
    wrong, right = (gpu.Pair("", kernel, twin) for kernel in (lambda: [2 * one for one in twin()], twin))
    finds = lambda: 1 / 0, lambda: gpu.race(StandIn(), wrong), lambda: gpu.race(StandIn(), right)
    items = gpu.prove(StandIn(), (("kernel", "", find) for find in finds), tmp_path / "gpu.json")["items"]
    assert [item["ok"] for item in items] == [False, False, True] and "ZeroDivisionError" in items[0]["failure"]


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a card")
def test_with_no_card_it_says_so_and_writes_nothing():
    done = command("benchmarks/gpu.py")
    assert done.returncode == 2 and "needs a CUDA card" in done.stdout and not gpu.FILE.exists()
