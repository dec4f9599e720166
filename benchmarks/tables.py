"""Write the docs' tables and docs/memory.png from results.json, and docs/keys.md from the configs.

A table stands between `<!-- NAME -->` and `<!-- /NAME -->`, and the function of that name in rows/ makes its rows.
"""

import re
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
sys.path[0] = str(ROOT)

from benchmarks import keys  # noqa: E402
from benchmarks.results import stored  # noqa: E402
from benchmarks.rows import CASES, accuracy, memory, speed  # noqa: E402
from oomkit.support.units import GiB, format_bytes  # noqa: E402

PAGES = ROOT / "README.md", ROOT / "docs" / "results.md", ROOT / "docs" / "cards.md"
_TABLES = vars(accuracy) | vars(memory) | vars(speed)


def filled(page: str, results: Any) -> str:
    def table(match: re.Match[str]) -> str:
        header, *rows = (re.sub(" +", " ", f"| {' | '.join(row)} |") for row in _TABLES[match[1]](results))
        rule = "|---" * (header.count("|") - 1) + "|"
        return "\n".join([f"<!-- {match[1]} -->", header, rule, *rows, f"<!-- /{match[1]} -->"])

    return re.sub(r"(?s)<!-- (\w+) -->.*?<!-- /\1 -->", table, page)


def draw(peaks: Any) -> None:
    from matplotlib.figure import Figure

    axes = (figure := Figure(figsize=(8, 3.8), layout="constrained")).subplots()
    for place, (run, colour) in enumerate({"original": "#d55e00", "reference": "#0072b2", "tuned": "#009e73"}.items()):
        sizes = [peaks[case][run]["tensor"] for case in CASES]
        rows = [row + 0.28 * (place - 1) for row in range(len(CASES))]
        bars = axes.barh(rows, [size / GiB for size in sizes], 0.26, color=colour, label=run)
        axes.bar_label(bars, list(map(format_bytes, sizes)), padding=3, size=8)
    axes.set_yticks(range(len(CASES)), list(CASES))
    axes.set(xscale="log", xlabel="peak of live tensors at the original's size (GiB)", xlim=(1e-3, 200))
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(ROOT / "docs" / "memory.png", dpi=110)


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(filled(path.read_text("utf-8"), stored()), "utf-8")
    (ROOT / "docs" / "keys.md").write_text(keys.page(), "utf-8")
    draw(stored()["memory"])
