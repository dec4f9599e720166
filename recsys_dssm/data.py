"""From a click log and keyword tables, or the generator, to the clicks of training, validation and a test."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import pyarrow as pa
from scipy.sparse import csr_array

from oomkit.data import DataModule, Parts
from oomkit.data.columns import Columns
from oomkit.data.fingerprint import Content
from oomkit.data.ids import lookup, numbered, vocabulary
from oomkit.data.leaks import keys_of_pairs
from oomkit.data.module import PathArgument
from oomkit.support.messages import InputError, examples, log, quoted
from recsys_dssm.catalogue import Catalogue
from recsys_dssm.ease import is_dense
from recsys_dssm.io.files import ITEM, USER, Log, LogReader
from recsys_dssm.io.generate import generate_clicks
from recsys_dssm.io.keywords import read_keywords
from recsys_dssm.rows import (
    MAX_VALIDATION_USERS,
    ClickRows,
    grown,
    in_units,
    only_new_clicks,
    pair_matrix,
    share_of_each_user,
    split_by_time,
)
from recsys_dssm.samples import HeldOut, Interactions


@dataclass(frozen=True)
class Assets:
    """What a recommender knows of its data. The matrices hold training and validation together."""

    users: pa.Array
    items: pa.Array
    keywords: pa.Array
    clicks: csr_array  # [users, items]
    seen: csr_array  # the same, and what was shown without being clicked
    item_keywords: csr_array  # [items, keywords]
    user_keywords: csr_array  # [users, keywords]
    log_format: dict[str, Any]  # how a log is read
    affordable_width: int = 256
    weights: csr_array | None = None  # [users, items], if the log has weights
    keyword_format: Sequence[Any] = (None, None)  # the columns and the separator of a table of keywords

    def catalogue(self) -> Catalogue:
        return Catalogue(
            self.clicks, self.seen, self.item_keywords, self.user_keywords, self.weights, is_dense(self.clicks)
        )


class Clicks(DataModule[ClickRows]):
    """Reads a log of clicks, ratings or events, with any keywords of its items and users, or generates one."""

    assets_type = Assets
    usual_val_fraction, usual_min_val = 0.05, 100
    assets: Assets
    earlier: Assets | None

    def __init__(
        self,
        *args: Any,
        item_keywords: PathArgument = None,
        user_keywords: PathArgument = None,
        keyword_columns: Columns | None = None,
        keyword_separator: str | None = None,
        min_rating: float | None = None,
        events: Sequence[object] | None = None,
        weights: str | int | None = None,
        split: str = "random",
        keep_earlier: bool = True,
        non_clicks: bool = True,
        bag_dropout: float = 0.3,
        max_bag: int = 32,
        batch_size: int = 512,
        val_batch_size: int = 2048,
        **settings: Any,
    ) -> None:
        super().__init__(*args, batch_size=batch_size, val_batch_size=val_batch_size, **settings)
        if weights is not None and not self.train:
            raise InputError("data.weights names a column of data.train. Set that too.")
        if split == "time" and not self.train:
            raise InputError("data.split=time divides the log in data.train. Set that too.")
        self.keyword_files = {"item": self.path_of(item_keywords), "user": self.path_of(user_keywords)}
        self.keyword_format = keyword_columns and list(keyword_columns), keyword_separator
        self.reader = LogReader(self.reading, min_rating, events, weights, timed=split == "time", strict=True)
        self.split, self.keep_earlier = split, keep_earlier
        self.sampling = non_clicks, bag_dropout, max_bag
        self._keywords: dict[str, tuple[pa.Array, pa.Array]] = {}  # each side's ids and keywords, in pairs
        self._earlier_weights: csr_array | None = None  # those that add to this run's

    def load_training(self) -> tuple[ClickRows, ClickRows | None]:
        """Read the logs and the keywords together, since they share one numbering of users and of items."""
        self._keywords = {side: self._read_keywords(side) for side in ("user", "item")}
        if not self.train:
            return self.generate()
        logs = [self.reader(self.train)]
        if self.val:
            logs.append(self._read_further(self.val))
        elif self.split == "time":
            logs = [*split_by_time(logs[0], self.val_share(logs[0].clicked.sum()))]
            if not logs[0].clicked.any():
                raise InputError(
                    f"{self.train}: nearly all clicks have one time, so data.split=time leaves none to train on."
                )
        logs = [one._replace(users=one.users.dictionary_encode(), items=one.items.dictionary_encode()) for one in logs]
        users = vocabulary(self.earlier and self.earlier.users, *(one.users for one in logs), self._keywords["user"][0])
        items = vocabulary(self.earlier and self.earlier.items, *(one.items for one in logs), self._keywords["item"][0])
        train, *given = (ClickRows.of(one, users, items) for one in logs)
        if repeats := len(logs[0].clicked) - train.seen.nnz:
            log.info("Merged %s repeated rows. A pair counts as clicked if any of its rows is.", f"{repeats:,}")
        return train, given[0] if given else None

    def load_rows(self, path: Path, split: str) -> ClickRows:
        """Read a test. Its new users and items are scored too, but do not enter the model."""
        test = self._read_further(path)
        test = test.filter(test.clicked)
        return ClickRows.of(test, vocabulary(self.assets.users, test.users), vocabulary(self.assets.items, test.items))

    def _read_further(self, path: Path) -> Log:
        return self.reader.for_further_file(self.reading)(path)

    def _read_keywords(self, side: str) -> tuple[pa.Array, pa.Array]:
        if not (path := self.keyword_files[side]):
            return vocabulary(), vocabulary()
        return read_keywords(path, USER if side == "user" else ITEM, self.reading, *self.keyword_format)

    def generate(self) -> tuple[ClickRows, None]:
        sizes = {"users": 2_000, "items": 1_000, "clicks": 30_000} | self.generated
        own_users, own_items = numbered("u", sizes["users"]), numbered("i", sizes["items"])
        users = vocabulary(self.earlier and self.earlier.users, own_users)
        items = vocabulary(self.earlier and self.earlier.items, own_items)
        rows, columns = generate_clicks(**sizes, seed=self.seed)
        clicks = grown(pair_matrix(rows, columns, (len(own_users), len(own_items))), (len(users), len(items)))
        return ClickRows(users, items, clicks, clicks), None

    def row_keys(self, rows: ClickRows) -> np.ndarray:
        return keys_of_pairs(rows.clickers, rows.clicks.indices)[:, None]

    def with_earlier(self, rows: ClickRows) -> ClickRows:
        return rows.plus(self.earlier.clicks, self.earlier.seen) if self.earlier and self.keep_earlier else rows

    def hold_out(self, rows: ClickRows, keys: np.ndarray, is_new: np.ndarray | None) -> np.ndarray:
        """Hold out a share of each user's new clicks. If few users have two, those who have one help out."""
        clickers = rows.clickers
        if is_new is None:
            chosen = share_of_each_user(clickers, self.val_fraction, self.rng)
            if not len(chosen) and not self.earlier:
                raise InputError("No user has two clicks, so there is nothing to validate on. Give some as data.val.")
            return np.sort(chosen)
        new = np.flatnonzero(is_new)
        chosen = new[share_of_each_user(clickers[new], self.val_fraction, self.rng)]
        lacking = min(self.min_val, self.val_count(len(new))) - len(chosen)
        return np.union1d(chosen, self.rng.permutation(only_new_clicks(clickers, is_new))[: max(lacking, 0)])

    def make_assets(self, parts: Parts[ClickRows]) -> Assets:
        whole, earlier = parts.merged, self.earlier
        if parts.given_val:
            whole = whole.plus(parts.given_val.clicks, parts.given_val.seen)
        if earlier and not self.keep_earlier:  # they are still its users' history
            whole = whole.plus(earlier.clicks, earlier.seen)
        words = vocabulary(earlier and earlier.keywords, self._keywords["item"][1], self._keywords["user"][1])
        item_tags, user_tags = self._tags(whole, words)
        if earlier:
            item_tags += grown(earlier.item_keywords, item_tags.shape)
            user_tags += grown(earlier.user_keywords, user_tags.shape)
        table_rows = len(whole.users) + len(whole.items) + len(words)
        width = _affordable_width(table_rows, len(whole.items), parts.given_train.clicks.nnz)
        log_format = self._log_format(parts.given_train)
        self._earlier_weights = earlier.weights if earlier and not self.repeats_earlier_log(parts) else None
        return Assets(
            users=whole.users,
            items=whole.items,
            keywords=words,
            clicks=whole.clicks,
            seen=whole.seen,
            item_keywords=item_tags,
            user_keywords=user_tags,
            log_format=log_format,
            affordable_width=earlier.affordable_width if earlier else width,
            weights=self._weights([parts.given_train, parts.given_val], log_format),
            keyword_format=self.keyword_format,
        )

    def _tags(self, rows: ClickRows, words: pa.Array) -> list[csr_array]:
        """Return [items, words] and [users, words], from this run's own tables of keywords."""
        tags = []
        for side, ids in (("item", rows.items), ("user", rows.users)):
            owners, keywords = self._keywords[side]
            tags.append(pair_matrix(lookup(owners, ids), lookup(keywords, words), (len(ids), len(words))))
        return tags

    def _log_format(self, train: ClickRows) -> dict[str, Any]:
        """Return how a history is to be read. An earlier run sets the unit of the weights."""
        reader = self.reader
        log_format = {"layout": self.reading.layout, "min_rating": reader.min_rating, "events": reader.events}
        log_format["weights"] = reader.weights
        if self.earlier and self.earlier.weights is not None:
            log_format["usual_weight"] = self.earlier.log_format["usual_weight"]
            if reader.weights is None:
                log_format["weights"] = self.earlier.log_format["weights"]
        elif train.weights is not None:
            log_format["usual_weight"] = float(np.median(train.weights.data))
        return log_format

    def repeats_earlier_log(self, parts: Parts[ClickRows]) -> bool:
        """Tell whether the files have weights for all the earlier clicks, which must then not be counted twice."""
        given = [rows.clicks for rows in (parts.given_train, parts.given_val) if rows and rows.weights is not None]
        if not (self.earlier and given):
            return False
        return not (grown(self.earlier.clicks, given[0].shape) > sum(given[1:], given[0])).nnz

    def _weights(self, logs: list[ClickRows | None], log_format: dict[str, Any]) -> csr_array | None:
        """Return each pair's weight, summed over these logs and the earlier run's."""
        given = [rows.weights for rows in logs if rows and rows.weights is not None]
        parts = [in_units(sum(given[1:], given[0]), log_format["usual_weight"])] if given else []
        if self._earlier_weights is not None and logs[0]:
            parts.append(grown(self._earlier_weights, logs[0].clicks.shape))
        return sum(parts[1:], parts[0]) if parts else None

    def make_samples(self, rows: ClickRows, split: str) -> Interactions | HeldOut:
        if split == "test":
            return self._test_samples(rows)
        if split == "train":
            weights = self._weights([rows], self.assets.log_format)  # without those of `data.val`
            catalogue = replace(self.assets.catalogue(), clicks=rows.clicks, seen=rows.seen, weights=weights)
            return Interactions(catalogue, *self.sampling)
        catalogue = cast(Interactions, self.splits["train"]).catalogue
        truth = rows.clicks > catalogue.clicks  # what a user has had is never recommended
        users = np.sort(self.rng.permutation(np.flatnonzero(np.diff(truth.indptr)))[:MAX_VALIDATION_USERS])
        return HeldOut(catalogue, users, truth[users])

    def complete_splits(self, parts: Parts[ClickRows]) -> None:
        if parts.val:
            self.splits["refit"] = Interactions(self.assets.catalogue(), *self.sampling)

    def _test_samples(self, rows: ClickRows) -> HeldOut:
        catalogue = self.assets.catalogue()
        tested = np.flatnonzero(np.diff(rows.clicks.indptr))
        users, truth = np.where(tested < len(self.assets.users), tested, -1), rows.clicks[tested]
        if len(unknown := rows.users.take(tested[~catalogue.knows(users)])):
            text = "%d user(s) of the test have no click in training. They are scored on the most popular items: %s"
            log.warning(text, len(unknown), examples(unknown))
        if len(new := rows.items[len(self.assets.items) :]):
            text = "%d item(s) of the test are not in training. Their clicks count as misses: %s"
            log.warning(text, len(new), examples(new))
        if again := (rows.clicks * grown(catalogue.seen, rows.clicks.shape)).nnz:
            log.warning("%d test click(s) are on items that the user has seen before. They count as misses.", again)
        return HeldOut(catalogue, users, truth)

    def fingerprinted(self, parts: Parts[ClickRows]) -> Iterator[Content]:
        assets = self.assets
        if assets.weights is not None:
            yield assets.weights.data
        yield from (assets.users, assets.items, assets.keywords)
        matrices = self._tags(parts.given_train, assets.keywords)
        for rows in filter(None, [parts.given_train, parts.given_val]):
            matrices += [rows.clicks, rows.seen]
        for matrix in matrices:
            yield from (matrix.indptr, matrix.indices)

    def describe(self, parts: Parts[ClickRows]) -> None:
        users, items, words, clicks = self.assets.users, self.assets.items, self.assets.keywords, self.assets.clicks
        self.counts = {"users": len(users), "items": len(items), "clicks": clicks.nnz, "keywords": len(words)}
        log.info("%s.", ", ".join(f"{count:,} {name}" for name, count in self.counts.items()))
        for entry in range(0, clicks.nnz, -(-clicks.nnz // 3)):
            user, item = np.searchsorted(clicks.indptr, entry, side="right") - 1, clicks.indices[entry]
            tags = examples(words.take(self.assets.item_keywords[[item]].indices))
            self.examples.append(f"user {quoted(users[user])} clicked item {quoted(items[item])}{tags and ': '}{tags}")

    def count_test(self, rows: ClickRows, samples: HeldOut) -> dict[str, int]:
        return {
            "users": len(samples),
            "items": len(np.unique(rows.clicks.indices)),
            "clicks": rows.clicks.nnz,
            "unknown_users": int(np.sum(~samples.catalogue.knows(samples.users))),
            "unknown_items": len(rows.items) - len(self.assets.items),
        }

    def known_ids(self, rows: ClickRows) -> dict[str, np.ndarray]:
        assert self.earlier
        users, items = np.flatnonzero(np.diff(rows.seen.indptr)), np.flatnonzero(np.bincount(rows.seen.indices))
        return {"users": users < len(self.earlier.users), "items": items < len(self.earlier.items)}


def _affordable_width(rows: int, items: int, clicks: int) -> int:
    """Choose the width for `model.width=null`. Wide tables tell many items apart, and cost memory and time."""
    widest = next((width for width in (1024, 512) if rows * width <= 2**27 and clicks * width <= 2**28), 256)
    return next((width for width in (128, 256, 512) if width < widest and items <= 16 * width), widest)
