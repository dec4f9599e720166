"""aeon's MiniRocket on the small sets of sequences, as the rival that a user of `cluster_lstm` would pick.

It needs aeon with its dependencies, whose pins may differ from ours: run it in an environment of its own.
"""

import sys
from pathlib import Path
from time import perf_counter

from aeon.classification.convolution_based import MiniRocketClassifier
from aeon.datasets import load_classification
from aeon.transformations.collection.unequal_length import Padder

ROOT = Path(__file__).resolve().parent.parent
sys.path[0] = str(ROOT)

from benchmarks.results import record  # noqa: E402

SETS = "ItalyPowerDemand", "BasicMotions", "GunPoint", "PickupGestureWiimoteZ", "ArrowHead"


def main() -> None:
    for name in SETS:
        (train, labels), (test, truth) = (load_classification(name, split) for split in ("train", "test"))
        padder = Padder(max(series.shape[1] for series in [*train, *test]))  # MiniRocket takes one length only
        train = padder.fit_transform(train)
        test = padder.transform(test)
        for seed in range(3):
            began = perf_counter()
            accuracy = MiniRocketClassifier(random_state=seed).fit(train, labels).score(test, truth)
            seconds = perf_counter() - began  # the first seed's includes compiling
            print(f"{name}, seed {seed}: {accuracy:.3f} in {seconds:.1f} s")
            record("sequences", name, {f"MiniRocket seed {seed}": round(accuracy, 4)})


if __name__ == "__main__":
    main()
