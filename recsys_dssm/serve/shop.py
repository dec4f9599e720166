"""What a loaded model keeps between requests, and which of its items a request may get."""

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from os import PathLike
from typing import Any

import numpy as np
import pyarrow as pa

from oomkit.data.damage import NoRows
from oomkit.data.frames import is_frame
from oomkit.data.ids import lookup, vocabulary
from oomkit.data.reader import ReadOptions, Source
from oomkit.support.messages import InputError, examples, log
from recsys_dssm.catalogue import Catalogue
from recsys_dssm.data import Assets
from recsys_dssm.io.files import ITEM, read_ids
from recsys_dssm.io.keywords import read_keywords
from recsys_dssm.model import TwoTowers
from recsys_dssm.neighbours import COMPILED
from recsys_dssm.rows import pair_matrix
from recsys_dssm.serve.export import as_arrays, is_plain
from recsys_dssm.serve.ranker import Ranker
from recsys_dssm.serve.single import Numbers, SingleRanker


class Shop:
    """A catalogue with its names and its encoded items. The rest is made when a request first needs it."""

    def __init__(
        self,
        model: TwoTowers,
        encode: Callable[[Catalogue], Ranker],
        catalogue: Catalogue,
        users: pa.Array,
        items: pa.Array,
    ) -> None:
        self.model, self.encode, self.catalogue, self.users, self.items = model, encode, catalogue, users, items
        self.ranker = encode(catalogue)
        self._extended: tuple[tuple[pa.Array, pa.Array], Shop] | None = None  # by the latest new items

    @cached_property
    def single(self) -> SingleRanker | None:
        """Return the quick way for one user, if the model is on the CPU and of our own parts."""
        usable = is_plain(self.model) and self.ranker.item_vectors.is_cpu
        return SingleRanker(as_arrays(self.model, self.ranker), COMPILED) if usable else None

    @cached_property
    def user_numbers(self) -> Numbers:
        return Numbers(self.users.to_pylist())

    @cached_property
    def _item_numbers(self) -> Numbers:
        return Numbers(self.items.to_pylist())

    def allowed(self, items: Source | None, exclude: Source | None, reading: ReadOptions) -> np.ndarray | None:
        """Return the mask of the items that a request may get, or None for all."""
        if items is None and exclude is None:
            return None
        mask = np.full(len(self.items), items is None)
        if items is not None:
            numbers = self._numbers(items, reading)
            if len(numbers) and (numbers < 0).all():
                raise InputError("items= has no item that the model knows. For new ones, add item_keywords=.")
            if unknown := np.sum(numbers < 0):
                log.warning("%d of items= are unknown to the model, and cannot be recommended.", unknown)
            mask[numbers[numbers >= 0]] = True
        if exclude is not None:
            numbers = self._numbers(exclude, reading)
            mask[numbers[numbers >= 0]] = False
        return mask

    def _numbers(self, source: Source, reading: ReadOptions) -> np.ndarray:
        if (names := plain_ids(source)) is not None:
            return np.array(list(map(self._item_numbers.find, names)), dtype=np.int64)
        try:
            return lookup(read_ids(source, ITEM, reading, self.items), self.items)
        except NoRows:  # on some days nothing is sold out
            return np.zeros(0, dtype=np.int64)

    def with_new_items(self, source: Source, assets: Assets, reading: ReadOptions) -> "Shop":
        """Return a shop that has the items of a table of keywords too. Those that training knew stay as they are."""
        if not len(assets.keywords):
            raise InputError("item_keywords= needs a model that was trained with data.item_keywords.")
        given = read_keywords(source, ITEM, reading, *assets.keyword_format)
        if (kept := self._extended) and all(map(pa.Array.equals, kept[0], given)):
            return kept[1]
        ids, words = given[0], lookup(given[1], assets.keywords)
        is_new = lookup(ids, self.items) < 0
        new = vocabulary(ids.filter(usable := is_new & (words >= 0)))
        if len(lost := vocabulary(ids.filter(is_new & (lookup(ids, new) < 0)))):
            log.warning(
                "%d new item(s) have no keyword that the model knows, and are left out: %s", len(lost), examples(lost)
            )
        keywords = pair_matrix(lookup(ids.filter(usable), new), words[usable], (len(new), len(assets.keywords)))
        shop = Shop(
            self.model, self.encode, self.catalogue.with_items(keywords), self.users, vocabulary(self.items, new)
        )
        self._extended = given, shop
        return shop


def as_source(given: Any) -> Any:
    """Return ids that come as a generator, a set, an array or one number as a list. A path or a frame stays."""
    if given is None or isinstance(given, str | PathLike) or is_frame(given):
        return given
    if isinstance(given, Mapping):
        raise InputError("Give ids as a list, a frame or a path, and not as a dict.")
    ids = given.to_pylist() if isinstance(given, pa.Array | pa.ChunkedArray) else given
    # pandas turns a column of whole numbers into floats as soon as one is missing.
    return [
        int(one) if isinstance(one, float | np.floating) and one % 1 == 0 else one
        for one in (ids if isinstance(ids, Iterable) else [ids])
    ]


def plain_ids(source: Any) -> list[str] | None:
    """Return a list of texts or whole numbers as ids. Anything else is for the table reader."""
    if source is None or isinstance(source, str | PathLike) or is_frame(source):
        return None
    if not all(isinstance(one, str | int | np.integer) for one in source):
        return None
    names = [str(one).strip() for one in source]
    return names if all(names) else None
