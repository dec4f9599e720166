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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=sorted(path.stem.removeprefix("time_") for path in HERE.glob("time_*.py")))
    parser.add_argument("--small", action="store_true", help="tiny sizes, to see that the benchmark runs")
    options = parser.parse_args()
    speedups: dict[str, float] = {}
    for contest in importlib.import_module(f"benchmarks.time_{options.name}").contests(options.small):
        print(contest.title)
        (_, ours), *baselines = (seconds := measure(contest)).items()
        for name, median in seconds.items():
            print(f"  {name:20} {1000 * median:10.1f} ms")
        speedups |= {name: round(median / ours, 3) for name, median in baselines}
    print(json.dumps({"speedup": speedups}))


if __name__ == "__main__":
    main()
