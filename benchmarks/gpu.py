"""All that needs a real card, in one run: `make gpu`.

It writes benchmarks/gpu.json, from which the table in docs/cards.md is made. Each item records its own failure, and
the others go on.
"""

import gc
import json
import platform
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from functools import partial
from importlib import metadata
from pathlib import Path
from time import perf_counter
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
sys.path[0] = str(ROOT)

import numpy as np  # noqa: E402
import torch  # noqa: E402

import oomkit  # noqa: E402
from benchmarks import tiny_encoder  # noqa: E402
from benchmarks.triton_pairs import Pair, pairs  # noqa: E402
from ocr_crnn.io.generate import draw_text  # noqa: E402
from oomkit.config.compose import train_config  # noqa: E402
from oomkit.memory.cuda.machine import cuda_fault  # noqa: E402
from oomkit.support.units import parse_bytes  # noqa: E402

FILE = Path(__file__).with_suffix(".json")
Item = tuple[str, str, Callable[[], dict[str, Any]]]  # its part, its name, and what finds its figures
_INPUTS: dict[str, Any] = {
    "recsys_dssm": ["u1", "u2"],
    "latent_space": [("n1", "n2")],
    "siamese_lstm": [("w1 w2", "w2 w3")],
    "ocr_crnn": [draw_text("123", None, 0)],
    "cluster_lstm": None,  # depends on the model's features
}
_SHORT = "trainer.max_steps=20", "trainer.limit_val_batches=30"


class Card:
    """The first CUDA device. The tests put their stand-in in its place."""

    device, size, small_kernels = "cuda", "source", False

    def describe(self) -> dict[str, Any]:
        free, total = torch.cuda.mem_get_info()
        card = torch.cuda.get_device_properties(0)
        sizes = {"bytes": total, "context_bytes": total - free}
        return {"name": card.name, "capability": [card.major, card.minor], "cuda": torch.version.cuda} | sizes

    def budget_of(self, case: str) -> int:
        return parse_bytes(train_config([f"case={case}", f"size={self.size}"])["memory"]["budget"])

    @contextmanager
    def capped(self, budget: int) -> Iterator[list[str]]:
        """Limit the allocator itself, and yield the settings that keep oomkit's own budget out of its way."""
        torch.cuda.set_per_process_memory_fraction(min(budget / torch.cuda.mem_get_info()[1], 1.0))
        try:
            yield ["memory.budget=null"]
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)

    def reset(self) -> None:
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()

    def peaks(self) -> dict[str, int]:
        return {"allocated": torch.cuda.max_memory_allocated(), "reserved": torch.cuda.max_memory_reserved()}

    def wait(self) -> None:
        torch.cuda.synchronize()


def _train(*settings: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        return oomkit.train(*settings, f"out={folder}/run")


def round_trip(card: Card, case: str, recipe: str, *more: str) -> dict[str, Any]:
    """Train, resume, and predict on the card and on the CPU."""
    with tempfile.TemporaryDirectory() as folder:
        settings = f"case={case}", f"recipe={recipe}", "size=smoke", f"out={folder}/run", "trainer.max_epochs=1", *more
        first, second = oomkit.train(*settings), oomkit.train(f"resume={folder}/run", "trainer.max_epochs=2")
        model: Any = oomkit.load(f"{folder}/run")
        given = _INPUTS[case] or np.random.default_rng(0).random((2, 5, len(model.assets.mean)))
        on_cpu, on_card = model.predict(given), model.to(card.device).predict(given)
    numbers = [name for name in on_cpu.column_names if on_cpu[name].type in ("float", "double")]
    error = max(float(np.abs(np.subtract(on_cpu[name], on_card[name])).max()) for name in numbers)
    went_on = first["status"] == second["status"] == "ok" and second["metrics"]["steps"] > first["metrics"]["steps"]
    return {"ok": went_on and error < 0.01, "score": second["metrics"][second["monitor"]], "against_cpu": error}


def with_an_encoder(card: Card) -> dict[str, Any]:
    """Do the same with a tiny encoder, so that the machine needs no network."""
    with tempfile.TemporaryDirectory() as folder:
        return round_trip(card, "siamese_lstm", "pretrained", f"model.encoder={tiny_encoder.build(Path(folder))}")


def crash(card: Card, case: str) -> dict[str, Any]:
    """Run the original under its own card's memory, where it must fail."""
    with card.capped(budget := card.budget_of(case)) as capping:
        result = _train(f"case={case}", f"size={card.size}", "bug=original", "trainer.max_epochs=1", *capping)
    return {"ok": result["status"] == "over_budget", "cap": budget, "stopped_in": result["memory"]["stopped_in"]}


def cure(card: Card, case: str) -> dict[str, Any]:
    """Run the fix under the same cap, and set its plan beside the card's own counters."""
    settings = f"case={case}", f"size={card.size}", *_SHORT
    with card.capped(budget := card.budget_of(case)) as capping:
        result, peaks = _train(*settings, *capping), card.peaks()
    like = {8: "a100-80", 9: "h100"}.get(min(card.describe()["capability"][0], 9), "t4")  # by its generation
    plan = _train(*settings, "plan=true", f"memory.gpu={like}", f"memory.budget={budget}")["memory"]
    planned = {name: plan[f"cuda_peak_{name}_bytes"] for name in peaks}
    within = all(peaks[name] <= planned[name] + plan["margin_bytes"] for name in peaks)
    return {
        "ok": result["status"] == "ok" and within,
        "status": result["status"],
        "measured": peaks,
        "planned": planned,
    }


def race(card: Card, pair: Pair) -> dict[str, Any]:
    """Check a kernel against its twin, and time both in turn, with their gradients."""
    error, seconds = pair.error(), np.zeros((1 if card.small_kernels else 20, 2))
    for turn, side in np.ndindex(seconds.shape):
        card.wait()
        began = perf_counter()
        (pair.kernel, pair.twin)[side]()
        card.wait()
        seconds[turn, side] = perf_counter() - began
    kernel, twin = np.median(seconds, axis=0)
    return {"ok": error < 1e-4, "error": error, "seconds": kernel, "speedup": twin / kernel}


def items(card: Card) -> Iterator[Item]:
    for case in _INPUTS:
        for recipe in "reference", "tuned":
            yield "trains", f"{case} {recipe}", partial(round_trip, card, case, recipe)
    yield "trains", "siamese_lstm pretrained", partial(with_an_encoder, card)
    for case in _INPUTS:
        yield "crashes", case, partial(crash, card, case)
        yield "is cured", case, partial(cure, card, case)
    for pair in pairs(card.device, card.small_kernels):  # last, as a faulty kernel can leave the card unusable
        yield "kernel", pair.name, partial(race, card, pair)
    for case in ("recsys_dssm", "latent_space", "cluster_lstm") if card.device == "cuda" else ():
        yield "trains", f"{case} tuned, with its kernel", partial(round_trip, card, case, "tuned", "triton=true")


def prove(card: Card, chosen: Iterator[Item], path: Path) -> dict[str, Any]:
    """Run the items, and write the file anew after each."""
    installed = {one.name.lower(): one.version for one in metadata.distributions()}
    versions = {name: installed.get(name) for name in ("oomkit", "torch", "triton", "pytorch-lightning")}
    results: dict[str, Any] = {
        "card": card.describe(),
        "versions": versions | {"python": platform.python_version()},
        "items": [],
    }
    for part, name, find in chosen:
        began = perf_counter()
        try:
            card.reset()
            with redirect_stdout(sys.stderr):
                figures = find()
        except Exception as error:
            traceback.print_exc()
            figures = {"ok": False, "failure": f"{type(error).__name__}: {error}"}
        results["items"].append({"part": part, "name": name, "took": round(perf_counter() - began, 1)} | figures)
        print("ok    " if figures["ok"] else "FAILED", part, name, flush=True)
        path.write_text(json.dumps(results, indent=1) + "\n")
    return results


def main() -> int:
    if fault := cuda_fault(0) if torch.cuda.is_available() else f"torch {torch.__version__} sees none":
        print(f"This needs a CUDA card, and {fault}. Nothing was run.")
        return 2
    results = prove(card := Card(), items(card), FILE)
    return int(not all(item["ok"] for item in results["items"]))


if __name__ == "__main__":
    sys.exit(main())
