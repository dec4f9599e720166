"""What a trained recommender answers: a user's best items, items like an item, the scores of pairs, and vectors."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from oomkit import serving
from oomkit.data.ids import as_meant, lookup, vocabulary
from oomkit.data.reader import ReadOptions, Source
from oomkit.data.writer import ranked_table, vector_column
from oomkit.serving.requests import fork_safe_lock
from oomkit.support.messages import InputError, examples, log
from recsys_dssm.io.assets import Assets
from recsys_dssm.io.catalogue import Catalogue
from recsys_dssm.io.files import ITEM, USER, Log, read_ids
from recsys_dssm.model import TwoTowers
from recsys_dssm.scoring.ranker import USERS_PER_BLOCK
from recsys_dssm.serve.ids import Numbers
from recsys_dssm.serve.index import ItemIndex, OneOffRanker
from recsys_dssm.serve.inputs import added_clicks, as_source, read_history, read_pairs, visitors
from recsys_dssm.serve.single import SingleRanker, nearest_items
from recsys_dssm.tuned.reranker import Reranker
from recsys_dssm.tuned.sharded_ranker import make_ranker

if TYPE_CHECKING:
    from oomkit.export import Portable

_FEW = 4  # users, up to whom one at a time is quicker than a block
_POPULAR = "get the most popular items, with a score of 0"
_COLUMNS = ["user", "rank", "item", "score"]
_ENCODING = fork_safe_lock()  # so that the first requests of several threads encode the items once


class Offer(NamedTuple):
    """The items that a request may get."""

    index: ItemIndex  # type: ignore[assignment]
    allowed: np.ndarray | None = None  # [items], or None for all
    repeats: bool = False  # whether a user may get what they have had


class Users(NamedTuple):
    """The users of a request."""

    names: pa.Array
    numbers: np.ndarray  # their rows in `catalogue`, or -1
    catalogue: Catalogue


class Predictor(serving.Predictor):
    """Serves two towers, and any second stage.

    Args:
        model: the trained towers.
        assets: the ids and the clicks that they were trained with.
        reranker: the second stage, if there is one.
        encode_batch_size: how many users or items are encoded at once.
    """

    assets_type = Assets
    model: TwoTowers
    assets: Assets

    def __init__(
        self, model: TwoTowers, assets: Assets, reranker: Reranker | None = None, encode_batch_size: int = 4096
    ) -> None:
        super().__init__(model, assets)
        self.reranker = reranker
        self.encode_batch_size = encode_batch_size
        self.catalogue = assets.catalogue()
        self._index: tuple[object, ItemIndex] | None = None  # with a mark of the weights that it came from

    @classmethod
    def of(cls, task: Any) -> Self:
        return cls(task.model, task.assets, getattr(task, "reranker", None), task.encode_batch_size)

    @classmethod
    def untrained(cls, assets: Assets, model: Callable[..., Any], settings: Mapping[str, Any]) -> Self:
        towers = model(assets.sizes, affordable_width=assets.affordable_width)
        reranker = Reranker.for_log(assets, settings["shortlist"]) if settings.get("shortlist") else None
        return cls(towers, assets, reranker, settings.get("encode_batch_size", 4096))

    # The questions.

    def recommend(self, users: Users, k: int, offer: Offer) -> Iterator[pa.Table]:
        """Yield each user's top k items, a block of users at a time."""
        _warn_of_unknown(users, _POPULAR)
        ranker = offer.index.ranker.for_request(users.catalogue, offer.allowed, offer.repeats)
        for block in ranker.blocks(users.numbers, k):
            scores, items = ranker.rank(users.numbers[block], k)
            yield ranked_table(users.names[block], scores, items, offer.index.items, _COLUMNS)

    def recommend_to_few(self, names: list[str], k: int, offer: Offer, clicks: Mapping[str, np.ndarray]) -> pa.Table:
        """Return what `recommend` does, one user at a time and in NumPy, which for a few is several times as quick."""
        single = self._single(offer.index)
        people = [single.person(self._user_numbers.find(name), clicks.get(name), offer.repeats) for name in names]
        _warn_of_names([name for name, person in zip(names, people, strict=True) if not person.is_known], _POPULAR)
        scores, items = zip(*(single.rank(person, k, offer.allowed) for person in people), strict=True)
        whose = [name for name, own in zip(names, items, strict=True) for _ in range(len(own))]
        ranks = np.concatenate([np.arange(1, len(own) + 1) for own in items])
        found = offer.index.items.take(np.concatenate(items))
        return pa.Table.from_arrays(
            [pa.array(whose, pa.large_string()), ranks, found, np.concatenate(scores)], _COLUMNS
        )

    def _single(self, index: ItemIndex) -> SingleRanker:
        return OneOffRanker(index.ranker) if self.answers_once else index.single

    def similar(self, names: pa.Array, k: int, offer: Offer) -> Iterator[pa.Table]:
        """Yield each item's k nearest other items, by the cosine of the item tower."""
        index = offer.index
        items = lookup(names, index.items)
        known = items >= 0
        if not known.any():
            raise InputError(f"The model knows none of these items: {examples(names)}.")
        if not known.all():
            log.warning("%d unknown item(s), which get no rows: %s", np.sum(~known), examples(names.filter(~known)))
        names = as_meant(names.filter(known), index.items)
        items = items[known]
        blocks: Iterable[tuple[slice, np.ndarray, np.ndarray]]
        if len(items) <= _FEW and index.can_rank_singly:
            lists = (nearest_items(index.ranker.item_vectors.numpy(), item, k, offer.allowed) for item in items)
            blocks = [(slice(row, row + 1), scores[None], found[None]) for row, (scores, found) in enumerate(lists)]
        else:
            blocks = index.ranker.for_request(index.catalogue, offer.allowed).similar(items, k)
        for block, scores, found in blocks:
            yield ranked_table(names[block], scores, found, index.items, ["item", "rank", "similar", "score"])

    def score_pairs(self, users: Users, names: pa.Array, offer: Offer) -> pa.Table:
        """Return the score that each item has in its user's list, in the order given."""
        index = offer.index
        _warn_of_unknown(users, "score 0")
        items = lookup(names, index.items)
        if (items < 0).any():
            unknown = vocabulary(names.filter(items < 0))
            log.warning("%d unknown item(s), whose pairs have no score: %s", len(unknown), examples(unknown))
        ranker = index.ranker.for_request(users.catalogue, repeats=offer.repeats)
        scores = np.zeros(len(items), dtype=np.float32)
        by_user = np.argsort(users.numbers, kind="stable")
        by_user = by_user[items[by_user] >= 0]
        is_one_user = len(np.unique(users.numbers)) == 1 and users.catalogue is index.catalogue
        if is_one_user and index.can_rank_singly:
            single = self._single(index)
            scores[by_user] = single.score_pairs(single.person(users.numbers[0], repeats=offer.repeats), items[by_user])
        else:
            for start in range(0, len(by_user), USERS_PER_BLOCK):
                rows = by_user[start : start + USERS_PER_BLOCK]
                scores[rows] = ranker.score_pairs(users.numbers[rows], items[rows])
        names = as_meant(names, index.items)
        return pa.table({"user": users.names, "item": names, "score": pa.array(scores, mask=items < 0)})

    def vectors(self, users: Users, index: ItemIndex) -> Iterator[pa.Table]:
        """Yield the vectors of these users, and then those of all items."""
        _warn_of_unknown(users, "have no vector")
        known = users.catalogue.knows(users.numbers)
        encode = partial(index.ranker.for_request(users.catalogue).encode, "user")
        yield from _vector_blocks("user", users.names.filter(known), users.numbers[known], encode)
        items = np.arange(len(index.items))
        yield from _vector_blocks("item", index.items, items, index.ranker.item_vectors.__getitem__)

    # From a request to its question.

    def predictions(
        self,
        input: Any,
        reading: ReadOptions,
        k: int = 20,
        export: str | None = None,
        history: Source | None = None,
        similar: bool = False,
        items: Any = None,
        exclude: Any = None,
        pairs: bool = False,
        item_keywords: Source | None = None,
        repeats: bool | None = None,
        skip_bad: bool | None = None,
    ) -> Iterator[pa.Table]:
        """Read a request, and answer the question that it asks. docs/recsys_dssm.md has the options."""
        is_filtered = items is not None or exclude is not None
        if repeats not in (None, True, False):
            raise InputError(f"repeats={repeats!r} is not allowed: it must be True or False.")
        _check_options(similar, pairs, bool(export), history is not None, is_filtered)
        source = as_source(input)
        further = reading._replace(columns=None, header=None, trained_columns=None)  # those are the input's
        index = self.index()
        if item_keywords is not None:
            index = index.with_new_items(item_keywords, self.assets, further)
        offer = Offer(
            index, index.allowed(items, exclude, further), self.assets.repeats if repeats is None else repeats
        )

        if similar:
            reading = reading._replace(trained_columns=None)  # whose first is the user's
            names = index.items if source is None else read_ids(source, ITEM, reading, index.items)
            yield from self.similar(names, k, offer)
            return
        clicks = None
        if history is not None:
            clicks = self._read_history(history, reading if source is None else further, skip_bad)
        if pairs:
            names, asked = read_pairs(source, reading)
            yield self.score_pairs(self.users(names, clicks, offer), asked, offer)
        elif export:
            yield from self.vectors(self.users(self._read_users(source, reading), clicks, offer), index)
        else:
            yield from self._recommend_to(source, reading, clicks, k, offer)

    def _recommend_to(
        self, source: Source | None, reading: ReadOptions, clicks: Log | None, k: int, offer: Offer
    ) -> Iterator[pa.Table]:
        is_plain_list = _is_few_ids(source) and not (reading.header or reading.columns)
        names: Any = source if is_plain_list else self._read_users(source, reading)
        if names is not None and not is_plain_list and len(names) <= _FEW:
            names = as_meant(names, self.assets.users).to_pylist()
        added = {} if clicks is None else added_clicks(clicks, offer.index, self.assets)
        few = list(added) if names is None and added else names
        is_few = isinstance(few, list) and len(few) <= _FEW and offer.index.can_rank_singly
        if is_few and added is not None and added.keys() <= set(few):
            yield self.recommend_to_few(few, k, offer, added)
            return
        if isinstance(names, list):
            names = pa.array(names, pa.large_string())
        yield from self.recommend(self.users(names, clicks, offer), k, offer)

    def _read_users(self, source: Source | None, reading: ReadOptions) -> pa.Array | None:
        return None if source is None else read_ids(source, USER, reading, self.assets.users)

    def _read_history(self, source: Source, reading: ReadOptions, skip_bad: bool | None) -> Log:
        if skip_bad is None:
            reading = reading._replace(skip_bad=self.data_settings.get("skip_bad", False))
        return read_history(source, reading, self.assets, self.data_settings)

    def users(self, names: pa.Array | None, history: Log | None, offer: Offer) -> Users:
        """Look users up, and add the clicks of any history to theirs. Without names, take all that are listed."""
        listed, catalogue = self.assets.users, offer.index.catalogue
        if history is not None:
            listed, catalogue = visitors(history, names, offer.index, self.assets, offer.repeats)
        if names is None:
            names = listed
        return Users(as_meant(names, self.assets.users), lookup(names, listed), catalogue)

    # What is kept between requests.

    def index(self) -> ItemIndex:
        """Return the encoded items. They are kept until the weights change or move."""
        bias = self.model.user_tower.bias  # which every step of training moves
        watched = [bias, self.reranker.form] if self.reranker else [bias]
        mark = [(tensor.data_ptr(), tensor.detach().cpu().numpy().tobytes()) for tensor in watched]
        with _ENCODING, torch.no_grad():
            if self._index is None or self._index[0] != mark:
                encode = partial(
                    make_ranker, self.model, encode_batch_size=self.encode_batch_size, reranker=self.reranker
                )
                self._index = mark, ItemIndex(encode, self.catalogue, self.assets.items)
            return self._index[1]

    @cached_property
    def _user_numbers(self) -> Numbers:
        return Numbers(self.assets.users.to_pylist())

    def __getstate__(self) -> dict[str, Any]:
        """Leave the index out of a pickle. It has views of the weights, which multiprocessing's pickler moves."""
        return super().__getstate__() | {"_index": None}

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        self._index = None
        return super().load_state_dict(*args, **kwargs)

    def portable(self) -> Portable:
        from recsys_dssm.serve.export import portable

        return portable(self.index().ranker, self.assets)


def _check_options(similar: bool, pairs: bool, export: bool, has_history: bool, is_filtered: bool) -> None:
    if similar + pairs + export > 1 or (similar and has_history):
        raise InputError("similar=true, pairs=true and export= exclude each other, and the first one history= too.")
    if (pairs or export) and is_filtered:
        raise InputError("items= and exclude= filter lists, and do not go with pairs=true or export=.")


def _is_few_ids(source: Source | None) -> bool:
    """Tell whether an input is a short list of plain ids, which need not pass through the table reader."""
    if not isinstance(source, list) or not 0 < len(source) <= _FEW:
        return False
    return all(isinstance(name, str) and name and name[0] != "'" for name in source)


def _warn_of_unknown(users: Users, fate: str) -> None:
    _warn_of_names(users.names.filter(~users.catalogue.knows(users.numbers)).unique(), fate)


def _warn_of_names(unknown: Sequence[object], fate: str) -> None:
    if len(unknown):
        log.warning("%d unknown user(s), without clicks, %s: %s", len(unknown), fate, examples(unknown))


def _vector_blocks(
    tower: str, names: pa.Array, numbers: np.ndarray, encode: Callable[[np.ndarray], Tensor]
) -> Iterator[pa.Table]:
    for start in range(0, len(numbers), USERS_PER_BLOCK):
        block = slice(start, start + USERS_PER_BLOCK)
        vectors = vector_column(encode(numbers[block]).cpu().numpy())
        yield pa.table({"tower": pa.repeat(tower, len(vectors)), "id": names[block], "vector": vectors})
