"""Time a case's fast path against its baselines: `python benchmarks/run.py NAME`.

The last line of the output is JSON: {"speedup": {"BASELINE": ratio}}, above 1 where ours is faster.
"""

import argparse
import importlib
import json
import statistics
import sys
from pathlib import Path
from time import perf_counter

HERE = Path(__file__).resolve().parent
sys.path[0] = str(HERE.parent)

from benchmarks.contest import Contest  # noqa: E402
from benchmarks.results import record  # noqa: E402

Figures = dict[str, dict[str, float]]


def measure(contest: Contest) -> dict[str, float]:
    """The median seconds of each entry. They take turns, so that a slow spell of the machine hits all alike."""
    times: dict[str, list[float]] = {name: [] for name in contest.entries}
    for round_ in range(-contest.warm_up, contest.rounds):
        for name, run in contest.entries.items():
            began = perf_counter()
            run(round_ + contest.warm_up)
            if round_ >= 0:
                times[name].append(perf_counter() - began)
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def run(name: str, small: bool = False) -> tuple[Figures, dict[str, Figures]]:
    """Return for each contest, by its title, the median seconds of its entries, and any other figures of theirs."""
    results, figures = {}, {}
    for contest in importlib.import_module(f"benchmarks.time_{name}").contests(small):
        print(contest.title)
        results[contest.title] = measure(contest)
        figures[contest.title] = contest.figures
        for entry, median in results[contest.title].items():
            print(f"  {entry:20} {1000 * median:10.3f} ms")
    return results, {title: own for title, own in figures.items() if own}


def speedups(results: Figures) -> dict[str, float]:
    ratios: dict[str, float] = {}
    for seconds in results.values():
        (_, ours), *baselines = seconds.items()
        ratios |= {name: round(median / ours, 3) for name, median in baselines}
    return ratios


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=sorted(path.stem.removeprefix("time_") for path in HERE.glob("time_*.py")))
    parser.add_argument("--small", action="store_true", help="tiny sizes, to see that the benchmark runs")
    parser.add_argument("--record", action="store_true", help="store the times in results.json")
    options = parser.parse_args()
    results, figures = run(options.name, options.small)
    if options.record:
        record("speed", options.name, {"contests": results} | ({"figures": figures} if figures else {}))
    print(json.dumps({"speedup": speedups(results)}))


if __name__ == "__main__":
    main()
