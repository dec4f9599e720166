"""The top 10 for every node of a generated graph, and of one with ten times the nodes. Each has its own process."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.contest import Contest
from benchmarks.growth import ROOT, edges, run
from oomkit.support.units import format_bytes

_PREDICT = """
import sys, oomkit
from oomkit.support.system import peak_rss
for block in oomkit.load(sys.argv[1]).predict_blocks(None, k=10):
    pass
print(peak_rss())
"""


def contests(small: bool) -> Iterator[Contest]:
    nodes, figures = 300 if small else 100_000, dict[str, dict[str, float]]()

    def predict(name: str, folder: Path, _: int) -> None:
        figures[name] = {"rss": int(run("-c", _PREDICT, folder / "run"))}

    with TemporaryDirectory() as scratch:
        entries = {}
        for name, count in {"ours": nodes, "tenfold": 10 * nodes}.items():
            (folder := Path(scratch, name)).mkdir()
            settings = f"data.train={edges(folder, 10 * count)}", f"out={folder}/run", "trainer.max_epochs=1", "refit=0"
            run(ROOT / "train.py", "case=latent_space", "recipe=tuned", *settings)
            entries[name] = partial(predict, name, folder)
        title = f"The top 10 for each of {nodes:,} nodes of about 20 edges"
        yield Contest(title, entries, rounds=1, warm_up=0, figures=figures)
    for name, own in figures.items():
        print(f"  {name:22} {format_bytes(int(own['rss']))} of RSS")
