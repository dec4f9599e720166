"""Choosing the clicks to validate on, and serving held-out clicks by user."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.sparse import csr_array

from oomkit.data import Samples
from oomkit.support.messages import InputError, examples, log
from recsys_dssm.io.assets import Assets
from recsys_dssm.io.catalogue import Catalogue
from recsys_dssm.io.files import Log
from recsys_dssm.io.rows import ClickRows, grown

_MAX_VALIDATION_USERS = 10_000
_ENOUGH_CLICKS = 100  # held out by their share alone. With fewer, every user gives one


@dataclass
class HeldOut(Samples):
    """Evaluation samples: users with clicks that the catalogue does not have."""

    catalogue: Catalogue
    users: np.ndarray  # [samples], -1 for a user whom training never saw
    truth: csr_array  # [samples, items]; columns past the catalogue's end are items that training never saw

    def __len__(self) -> int:
        return len(self.users)

    def collate(self, indices: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, csr_array]:
        return self.users[indices], self.truth[indices]

    @classmethod
    def of_validation(cls, rows: ClickRows, trained: Catalogue, rng: np.random.Generator) -> "HeldOut":
        truth = rows.clicks > trained.clicks  # what a user has had is never recommended
        users = np.flatnonzero(np.diff(truth.indptr))
        users = np.sort(rng.permutation(users)[:_MAX_VALIDATION_USERS])
        return cls(trained, users, truth[users])

    @classmethod
    def of_test(cls, rows: ClickRows, assets: Assets) -> "HeldOut":
        """Take all of a test's users, and warn of the clicks that no model could find."""
        catalogue = assets.catalogue()
        tested = np.flatnonzero(np.diff(rows.clicks.indptr))
        users = np.where(tested < len(assets.users), tested, -1)
        unknown = rows.users.take(tested[~catalogue.knows(users)])
        if len(unknown):
            text = "%d user(s) of the test have no click in training. They are scored on the most popular items: %s"
            log.warning(text, len(unknown), examples(unknown))
        new = rows.items[len(assets.items) :]
        if len(new):
            text = "%d item(s) of the test are not in training. Their clicks count as misses: %s"
            log.warning(text, len(new), examples(new))
        if again := (rows.clicks * grown(catalogue.seen, rows.clicks.shape)).nnz:
            log.warning("%d test click(s) are on items that the user has seen before. They count as misses.", again)
        return cls(catalogue, users, rows.clicks[tested])


def split_by_time(whole: Log, fraction: float, source: Path) -> list[Log]:
    """Return the rows before a moment, and those from it on, so that training sees nothing of what comes later."""
    assert whole.times is not None
    moment = np.quantile(whole.times[whole.clicked], 1 - fraction, method="higher")
    is_late = whole.times >= moment
    if not whole.clicked[~is_late].any():
        raise InputError(f"{source}: nearly all clicks have one time, so data.split=time leaves none to train on.")
    return [whole.filter(~is_late), whole.filter(is_late)]


def choose_validation_clicks(
    clickers: np.ndarray, is_new: np.ndarray | None, fraction: float, fewest: int, rng: np.random.Generator
) -> np.ndarray:
    """Return the sorted numbers of the clicks to hold out, given each click's user: a share of each user's.

    With `is_new`, only new clicks are chosen. If that gives under `fewest`, users with a single new click help out.
    """
    if is_new is None:
        return np.sort(_share_of_each_user(clickers, fraction, rng))
    new = np.flatnonzero(is_new)
    chosen = new[_share_of_each_user(clickers[new], fraction, rng)]
    lacking = max(fewest - len(chosen), 0)
    return np.union1d(chosen, rng.permutation(_only_new_clicks(clickers, is_new))[:lacking])


def _share_of_each_user(clickers: np.ndarray, fraction: float, rng: np.random.Generator) -> np.ndarray:
    """Choose a share of the clicks of a sample of users, given each click's user in order. Each keeps at least one."""
    lengths = np.bincount(clickers)
    users = np.sort(rng.permutation(np.flatnonzero(lengths > 1))[:_MAX_VALIDATION_USERS])
    counts = np.floor(lengths[users] * fraction + rng.random(len(users))).astype(np.int64)
    counts = np.clip(counts, 0 if counts.sum() >= _ENOUGH_CLICKS else 1, lengths[users] - 1)
    clicks = np.flatnonzero(np.isin(clickers, users))
    owners = np.searchsorted(users, clickers[clicks])
    shuffled = clicks[np.lexsort((rng.random(len(clicks)), owners))]  # within each user
    ranks = np.arange(len(clicks)) - np.searchsorted(owners, owners)
    return shuffled[ranks < counts[owners]]


def _only_new_clicks(clickers: np.ndarray, is_new: np.ndarray) -> np.ndarray:
    """Return the clicks that are their user's one new click, beside older ones by which the user is known."""
    all_counts = np.bincount(clickers)
    new_counts = np.bincount(clickers[is_new], minlength=len(all_counts))
    return np.flatnonzero(is_new & ((new_counts == 1) & (all_counts > 1))[clickers])
