"""What a trained model answers, and the picture of its results for the report."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from os import PathLike
from threading import RLock
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import torch
from pytorch_lightning.utilities import move_data_to_device
from torch import Tensor

from oomkit.data.batching import within_budget
from oomkit.data.columns import Columns
from oomkit.data.ids import lookup, vocabulary
from oomkit.data.reader import ReadOptions, Source
from oomkit.data.writer import vector_column
from oomkit.export import Portable, refuse_flagged
from oomkit.support.messages import InputError, examples, log
from oomkit.support.sharding import Peers
from oomkit.training import Task
from recsys_dssm.catalogue import Catalogue, Sampler
from recsys_dssm.data import Assets, Clicks
from recsys_dssm.io.files import ITEM, USER, Log, LogReader, read_ids
from recsys_dssm.model import TwoTowers
from recsys_dssm.rows import ClickRows, in_units
from recsys_dssm.serve import standalone
from recsys_dssm.serve.export import as_arrays, is_plain
from recsys_dssm.serve.ranker import USERS_PER_BLOCK, Ranker
from recsys_dssm.serve.sharded import ShardedRanker, streamed_item_vectors
from recsys_dssm.serve.shop import Shop, as_source, plain_ids
from recsys_dssm.sharded import ShardedBag
from recsys_dssm.tuned import Reranker

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_IDS_PER_BLOCK = 2**18  # in the bags of the users or items that are encoded at once
_FEW = 4  # users, up to whom one at a time is quicker than a block
_POPULAR = "get the most popular items, with a score of 0"
_OPENING = RLock()  # so that the first requests of several threads encode the items once


class Recommending(Task):
    """The half of `Recommender` that serves lists of items and vectors."""

    model: TwoTowers
    reranker: Reranker | None
    assets: Assets
    users: pa.Array
    items: pa.Array
    catalogue: Catalogue
    k: int
    encode_batch_size: int
    _kept: tuple[object, Shop] | None = None  # between requests, with a mark of the weights that it came from

    @property
    def peers(self) -> Peers | None:
        """Return the processes among which the tables are sharded, if they are."""
        return getattr(self.model.tables["user"], "peers", None)

    def ranker(self, catalogue: Catalogue) -> Ranker:
        """Encode the catalogue's items, to rank them for its users."""
        users = self.model.tables["user"]
        for table in self.model.tables.values():
            if isinstance(table, ShardedBag) and table is not users:  # each request reads these
                table.hold()
        if isinstance(users, ShardedBag) and users.stored is not None:
            return Ranker(self.vectors, self.reranker, catalogue, streamed_item_vectors(self.model, users, catalogue))
        if self.peers and self.peers.count > 1:
            return ShardedRanker(self.vectors, self.reranker, catalogue, self.peers)
        item_vectors = self.vectors(catalogue, "item", np.arange(catalogue.sizes["item"]))
        return Ranker(self.vectors, self.reranker, catalogue, item_vectors)

    def vectors(self, catalogue: Catalogue, side: str, ids: np.ndarray) -> Tensor:
        """Return the unit vectors of users or items, from their whole bags."""
        bags = catalogue.user_bags if side == "user" else catalogue.item_bags
        tower = self.model.user_tower if side == "user" else self.model.item_tower
        vectors = torch.empty(len(ids), self.model.dim, device=self.device)
        blocks = list(within_budget(catalogue.bag_sizes[side][ids], self.encode_batch_size, _IDS_PER_BLOCK))
        if self.peers:  # a process that has finished must still answer the others' lookups
            blocks += [slice(0)] * (max(self.peers.numbers(len(blocks), self.device)) - len(blocks))
        for rows in blocks:
            vectors[rows] = self.model.embed(tower, move_data_to_device(bags(ids[rows], Sampler()), self.device))
        return vectors

    def _shop(self) -> Shop:
        """Return the encoded catalogue, which is kept until the weights are trained, loaded or moved."""
        mark = self.model.user_tower.bias.data_ptr(), id(self.reranker), id(self)
        with _OPENING, torch.no_grad():
            if not self._kept or self._kept[0] != mark:
                self._kept = mark, Shop(self.model, self.ranker, self.catalogue, self.users, self.items)
            return self._kept[1]

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        self._kept = None
        return super().load_state_dict(*args, **kwargs)

    def predictions(
        self,
        input: Source | None,
        k: int = 20,
        export: str | None = None,
        columns: Columns | None = None,
        encoding: str | None = None,
        header: bool | None = None,
        skip_bad: bool | None = None,
        history: Source | None = None,
        similar: bool = False,
        items: Source | None = None,
        exclude: Source | None = None,
        pairs: bool = False,
        item_keywords: Source | None = None,
    ) -> Iterator[pa.Table]:
        """Yield each user's top k items, or with `export` both towers' vectors. Without an input, for all users.

        Lists hold only `items`, and none of `exclude`. `history` is a log of clicks, by new users or known ones, and
        `item_keywords` describes new items. With `similar` the input is items, and with `pairs` users with items.
        """
        if k < 1:
            raise InputError(f"k={k} asks for no items. Give at least 1.")
        if bool(similar) + bool(pairs) + bool(export) > 1 or (similar and history is not None):
            raise InputError("similar=true, pairs=true and export= exclude each other, and the first one history= too.")
        if (pairs or export) and (items is not None or exclude is not None):
            raise InputError("items= and exclude= filter lists, and do not go with pairs=true or export=.")
        input, items, exclude = map(as_source, (input, items, exclude))
        reading = self.reading(columns, encoding, header, bool(skip_bad))
        others = reading._replace(columns=None, header=None, trained_columns=None)  # those are the input's
        shop = self._shop()
        if item_keywords is not None:
            shop = shop.with_new_items(item_keywords, self.assets, others)
        allowed = shop.allowed(items, exclude, others)
        few = None if similar or pairs or export or history is not None or header or columns else plain_ids(input)
        if few and len(few) <= _FEW and shop.single:
            yield self._one_by_one(shop, few, k, allowed)
        elif similar:
            reading = reading._replace(trained_columns=None)  # whose first is the user's
            names = shop.items if input is None else read_ids(input, ITEM, reading, shop.items)
            yield from self._similar(shop, names, k, allowed)
        else:
            names, asked = _read_pairs(input, reading) if pairs else (None, None)
            names = read_ids(input, USER, reading, self.users) if input is not None and not pairs else names
            listed, people = self.users, shop.catalogue
            if history is not None:
                clicks = self._read_history(history, reading if input is None else others, skip_bad)
                listed, people = self._visitors(shop, clicks, names)
            names = listed if names is None else names
            users = lookup(names, listed)
            fate = "have no vector" if export else "score 0" if pairs else _POPULAR
            _warn_of_users(names.filter(~people.knows(users)), fate)
            if export:
                yield from _export(partial(self.vectors, people, "user"), "user", users[people.knows(users)], listed)
                yield from _export(shop.ranker.item_vectors.__getitem__, "item", np.arange(len(shop.items)), shop.items)
                return
            ranker = shop.ranker.serving(people, allowed)
            if asked is not None:
                yield _scored(ranker, names, users, asked, lookup(asked, shop.items))
                return
            for block in ranker.blocks(users, k):
                yield _lists(names[block], *ranker.rank(users[block], k), shop.items, "user", "item")

    def _one_by_one(self, shop: Shop, names: list[str], k: int, allowed: np.ndarray | None) -> pa.Table:
        assert shop.single
        users = list(map(shop.user_numbers.find, names))
        _warn_of_users([name for name, user in zip(names, users, strict=True) if not shop.single.knows(user)], _POPULAR)
        scores, items = zip(*(shop.single.rank(user, k, allowed) for user in users), strict=True)
        whose = pa.array(
            [name for name, own in zip(names, items, strict=True) for _ in range(len(own))], pa.large_string()
        )
        ranks = np.concatenate([np.arange(1, len(own) + 1) for own in items])
        found = shop.items.take(np.concatenate(items))
        return pa.Table.from_arrays([whose, ranks, found, np.concatenate(scores)], ["user", "rank", "item", "score"])

    def _read_history(self, source: Source, reading: ReadOptions, skip_bad: bool | None) -> Log:
        """Read a log as the training file was read, but for what the request says of it."""
        run, log_format = self.data_settings, self.assets.log_format
        trained = LogReader(
            ReadOptions(run.get("columns")),
            log_format["min_rating"],
            log_format["events"],
            log_format.get("weights"),
            timed=run.get("split") == "time",
        )
        if reading.header is None and isinstance(source, str | PathLike):
            reading = reading._replace(header=run.get("header"))
        skip_bad = run.get("skip_bad", False) if skip_bad is None else skip_bad
        return trained.for_further_file(reading._replace(layout=log_format.get("layout"), skip_bad=skip_bad))(source)

    def _visitors(self, shop: Shop, history: Log, asked: pa.Array | None) -> tuple[pa.Array, Catalogue]:
        names, items = vocabulary(history.users, asked), lookup(history.items, shop.items)
        if len(unknown := vocabulary(history.items.filter(items < 0))):
            text = "%d row(s) of the history are left out, as the model does not know their items: %s"
            log.warning(text, np.sum(items < 0), examples(unknown))
        # A new item has no row in the towers' table, so a click on it only marks it as seen.
        history = history._replace(clicked=history.clicked & (items < len(self.items))).filter(items >= 0)
        rows, usual = ClickRows.of(history, names, shop.items), self.assets.log_format.get("usual_weight")
        weights = in_units(rows.weights, usual) if rows.weights is not None and usual else None
        return names, shop.catalogue.of_visitors(lookup(names, self.users), rows.clicks, rows.seen, weights)

    def _similar(self, shop: Shop, names: pa.Array, k: int, allowed: np.ndarray | None) -> Iterator[pa.Table]:
        items = lookup(names, shop.items)
        if (items < 0).all():
            raise InputError(f"The model knows none of these items: {examples(names)}.")
        if len(unknown := names.filter(items < 0)):
            log.warning("%d unknown item(s), which get no rows: %s", len(unknown), examples(unknown))
        names = names.filter(items >= 0)
        for block, scores, found in shop.ranker.serving(shop.catalogue, allowed).similar(items[items >= 0], k):
            yield _lists(names[block], scores, found, shop.items, "item", "similar")

    def portable(self) -> Portable:
        refuse_flagged(self.model)
        if not is_plain(self.model):
            raise InputError("Only TwoTowers with its own bags can be exported. Use predict export=vectors.")
        names = {"users": self.users.to_pylist(), "items": self.items.to_pylist()}
        return Portable(
            None, (), (), standalone, {"names.json": names}, arrays=as_arrays(self.model, self._shop().ranker)
        )

    def plot(self, figure: Figure, data: Clicks) -> None:
        """Draw recall by the length of a user's history, beside that of the baselines."""
        groups = np.ceil(np.log2(self.records["history"] + 1)).astype(int)  # 0, 1, 2-3, 4-7 and so on
        present = np.unique(groups)
        axes = figure.subplots()
        rival = ("ease_recall", "EASE") if "ease_recall" in self.records else ("userknn_recall", "UserKNN")
        for shift, name, label in (
            (-0.27, "recall", "this model"),
            (0, *rival),
            (0.27, "popularity_recall", "most popular"),
        ):
            means = [self.records[name][groups == group].mean() for group in present]
            axes.bar(np.arange(len(present)) + shift, means, 0.27, label=label)
        ranges = [f"{2 ** (group - 1)}–{2**group - 1}" if group > 1 else str(group) for group in present]
        ticks = [f"{span}\n({np.sum(groups == group):,})" for span, group in zip(ranges, present, strict=True)]
        axes.set_xticks(range(len(present)), ticks)
        axes.set(xlabel="clicks in the user's history (users)", ylabel=f"Recall@{self.k}")
        axes.legend()


def _export(encode: Callable[[Any], Tensor], side: str, ids: np.ndarray, names: pa.Array) -> Iterator[pa.Table]:
    for start in range(0, len(ids), USERS_PER_BLOCK):
        block = ids[start : start + USERS_PER_BLOCK]
        vectors = vector_column(encode(block).cpu().numpy())
        yield pa.table({"tower": pa.repeat(side, len(block)), "id": names.take(block), "vector": vectors})


def _warn_of_users(unknown: Sequence[object], fate: str) -> None:
    if len(unknown):
        log.warning("%d unknown user(s), without clicks, %s: %s", len(unknown), fate, examples(unknown))


def _read_pairs(source: Source | None, reading: ReadOptions) -> tuple[pa.Array, pa.Array]:
    if source is None:
        raise InputError("pairs=true needs input=, a table of users and items.")
    return reading.table(source, [USER, ITEM]).convert(lambda table: (table.ids("user"), table.ids("item")))


def _scored(ranker: Ranker, names: pa.Array, users: np.ndarray, asked: pa.Array, items: np.ndarray) -> pa.Table:
    """Score pairs a block of users at a time, and return them in the order given."""
    if len(unknown := vocabulary(asked.filter(items < 0))):
        log.warning("%d unknown item(s), whose pairs have no score: %s", len(unknown), examples(unknown))
    scores, by_user = np.zeros(len(users), dtype=np.float32), np.argsort(users, kind="stable")
    by_user = by_user[items[by_user] >= 0]
    for start in range(0, len(by_user), USERS_PER_BLOCK):
        rows = by_user[start : start + USERS_PER_BLOCK]
        scores[rows] = ranker.score(users[rows], items[rows])
    return pa.table({"user": names, "item": asked, "score": pa.array(scores, mask=items < 0)})


def _lists(names: pa.Array, scores: np.ndarray, found: np.ndarray, items: pa.Array, whose: str, what: str) -> pa.Table:
    rows, ranks = np.nonzero(found >= 0)
    columns = names.take(rows), ranks + 1, items.take(found[rows, ranks]), scores[rows, ranks]
    return pa.table(dict(zip((whose, "rank", what, "score"), columns, strict=True)))
