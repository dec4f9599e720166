"""Recommend items with the model in this folder, which needs only NumPy. It prints JSON Lines.

python run_model.py USER ...
python run_model.py NEW_USER --clicks ITEM ...
"""

import argparse
import json
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from recsys_dssm.products import Products
from recsys_dssm.serve.single import Numbers, SingleRanker


class Recommender:
    """Gives a user's best items as `oomkit predict` does. Its arrays are mapped, and threads may share it."""

    def __init__(self, folder: str | Path = Path(__file__).parent) -> None:
        names = json.loads(Path(folder, "names.json").read_bytes())
        self.items = names["items"]
        self._users, self._items = Numbers(names["users"]), Numbers(names["items"])
        arrays = {path.stem: np.asarray(np.load(path, mmap_mode="r")) for path in Path(folder).glob("*.npy")}
        self._ranker = SingleRanker(arrays, Products())

    def __call__(
        self,
        user: object,
        k: int = 20,
        clicks: Iterable[object] | None = None,
        items: Iterable[object] | None = None,
        exclude: Iterable[object] | None = None,
    ) -> list[dict[str, Any]]:
        """Return the user's top k among `items`, less `exclude`. `clicks` are added to theirs, if they have any."""
        if k < 1:
            raise ValueError(f"k={k} asks for no items. Give at least 1.")
        allowed = np.full(len(self.items), items is None)
        allowed[self._numbers(items)] = True
        allowed[self._numbers(exclude)] = False
        number, added = self._users.find(str(user)), self._numbers(clicks)
        if not self._ranker.knows(number) and not len(added):
            print(f"The user {user!r} has no known clicks, and gets the most popular items.", file=sys.stderr)
        best = zip(*self._ranker.rank(number, k, allowed, added), strict=True)
        return [
            {"user": str(user), "rank": rank, "item": self.items[item], "score": float(score)}
            for rank, (score, item) in enumerate(best, 1)
        ]

    def _numbers(self, items: Iterable[object] | None) -> np.ndarray:
        """Return the numbers of those items that the model knows. A text is one item."""
        items = () if items is None else [items] if isinstance(items, str | int) else items
        numbers = np.array([self._items.find(str(name)) for name in items], dtype=np.int64)
        return numbers[numbers >= 0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("users", nargs="+", metavar="USER")
    parser.add_argument("-k", "--k", type=int, default=20, help="items for each user")
    parser.add_argument("--clicks", nargs="+", metavar="ITEM", help="what each user has clicked since training")
    parser.add_argument("--items", nargs="+", metavar="ITEM", help="recommend only these")
    parser.add_argument("--exclude", nargs="+", metavar="ITEM", help="never recommend these")
    options = parser.parse_args()
    if options.k < 1:
        parser.error("k is at least 1")
    recommend = Recommender()
    for user in options.users:
        for row in recommend(user, options.k, options.clicks, options.items, options.exclude):
            print(json.dumps(row))


if __name__ == "__main__":
    main()
