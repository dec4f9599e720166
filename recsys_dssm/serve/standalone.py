"""Recommend items with the model in this folder, which needs only NumPy. It prints JSON Lines.

python run_model.py USER ...
python run_model.py NEW_USER --clicks ITEM ...
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np

from recsys_dssm.scoring.products import Products
from recsys_dssm.serve.ids import Numbers, as_text, item_names
from recsys_dssm.serve.single import SingleRanker


class Recommender:
    """Gives a user's best items as `oomkit predict` does. Threads may share it."""

    def __init__(self, folder: str | Path = Path(__file__).parent) -> None:
        names = json.loads(Path(folder, "names.json").read_bytes())
        self.items = names["items"]
        self._users = Numbers(names["users"])
        self._items = Numbers(names["items"])
        # Read and not mapped, so that a newer export can be copied over the folder while this one serves.
        arrays = {path.stem: np.load(path) for path in Path(folder).glob("*.npy")}
        self._ranker = SingleRanker(arrays, Products())

    def __call__(
        self, user: object, k: int = 20, clicks: Any = None, items: Any = None, exclude: Any = None
    ) -> list[dict[str, Any]]:
        """Return the user's top k among `items`, less `exclude`. `clicks` are added to theirs, if they have any.

        Each of the three is one item, a sequence of items, or a frame with a column of them.
        """
        if not isinstance(k, int | np.integer) or k < 1:
            raise ValueError(f"k={k!r} is not allowed: it must be a whole number, at least 1.")
        allowed = np.full(len(self.items), items is None)
        allowed[self._numbers(items, "items")] = True
        allowed[self._numbers(exclude, "exclude")] = False
        name = as_text(user)
        number = self._users.find(name)
        added = self._numbers(clicks, "clicks")
        if not self._ranker.knows(number) and not len(added):
            print(f"The user {user!r} has no known clicks, and gets the most popular items.", file=sys.stderr)
        best = zip(*self._ranker.rank(number, k, allowed, added), strict=True)
        return [
            {"user": name, "rank": rank, "item": self.items[item], "score": float(score)}
            for rank, (score, item) in enumerate(best, 1)
        ]

    def _numbers(self, given: Any, option: str) -> np.ndarray:
        """Return the numbers of those items that the model knows, and say how many it does not."""
        numbers = self._items.find_all([] if given is None else item_names(given, self._items, option))
        if unknown := np.sum(numbers < 0):
            print(f"{unknown} of {option} are unknown to the model, and are passed over.", file=sys.stderr)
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
