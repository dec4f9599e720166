"""Each case at its source size: the original's planned peak beside the fix's measured one. Draws docs/memory.png."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

ROOT = Path(__file__).resolve().parent.parent
sys.path[0] = str(ROOT)

from oomkit.config.catalog import case_files  # noqa: E402
from oomkit.units import GiB, format_bytes  # noqa: E402

RUNS = {
    "original": ("bug=original", "plan=true", "trainer.limit_val_batches=30"),
    "reference": ("recipe=reference", "trainer.max_steps=20", "trainer.limit_val_batches=30"),
    "tuned": ("recipe=tuned", "trainer.max_steps=20", "trainer.limit_val_batches=30"),
}


def memory_of(case: str, *settings: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, str(ROOT / "train.py"), f"case={case}", "size=source", f"out={out}", *settings]
        if (done := subprocess.run(command, capture_output=True, text=True)).returncode not in (0, 3):
            sys.exit(done.stderr)
        return json.loads(Path(out, "result.json").read_text())["memory"]


def draw(peaks: dict[str, dict[str, dict[str, Any]]]) -> None:
    axes = (figure := Figure(figsize=(8, 3.8), layout="constrained")).subplots()
    for place, (run, colour) in enumerate(zip(RUNS, ("#d55e00", "#0072b2", "#009e73"), strict=True)):
        sizes = [runs[run]["peak_tensor_bytes"] for runs in peaks.values()]
        rows = [row + 0.28 * (place - 1) for row in range(len(peaks))]
        bars = axes.barh(rows, [size / GiB for size in sizes], 0.26, color=colour, label=run)
        axes.bar_label(bars, list(map(format_bytes, sizes)), padding=3, size=8)
    axes.set_yticks(range(len(peaks)), list(peaks))
    axes.set(xscale="log", xlabel="peak of live tensors at the original's size (GiB)", xlim=(1e-3, 200))
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(ROOT / "docs" / "memory.png", dpi=110)


def main() -> None:
    peaks = {case: {run: memory_of(case, *settings) for run, settings in RUNS.items()} for case in case_files(None)}
    for case, runs in peaks.items():
        for run, memory in runs.items():
            tensors, rss = (format_bytes(memory[f"peak_{name}_bytes"]) for name in ("tensor", "rss"))
            print(f"{case:14}{run:11}{tensors:>10} of tensors{rss:>10} of RSS  {memory['stopped_in'] or ''}")
    draw(peaks)


if __name__ == "__main__":
    main()
