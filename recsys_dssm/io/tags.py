"""The keywords of a run's users and items, from their tables to matrices."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
from scipy.sparse import csr_array

from oomkit.data import Role
from oomkit.data.ids import lookup, vocabulary
from oomkit.data.reader import ReadOptions
from recsys_dssm.io.assets import Assets
from recsys_dssm.io.files import ITEM, USER
from recsys_dssm.io.keywords import read_keywords
from recsys_dssm.io.rows import ClickRows, grown, pair_matrix


class Tags(NamedTuple):
    """Pairs of an id and a keyword: `users[n]` has `user_words[n]`, and likewise for items."""

    users: pa.Array
    user_words: pa.Array
    items: pa.Array
    item_words: pa.Array

    @classmethod
    def read(cls, users: Path | None, items: Path | None, reading: ReadOptions, form: Sequence[Any]) -> "Tags":
        """Read whichever tables are given. `form` is their columns and their separator."""

        def pairs(path: Path | None, owner: Role) -> tuple[pa.Array, pa.Array]:
            return read_keywords(path, owner, reading, *form) if path else (vocabulary(), vocabulary())

        return cls(*pairs(users, USER), *pairs(items, ITEM))

    def vocabulary(self, earlier: Assets | None) -> pa.Array:
        return vocabulary(earlier and earlier.keywords, self.item_words, self.user_words)

    def matrices(self, rows: ClickRows, words: pa.Array, earlier: Assets | None = None) -> tuple[csr_array, csr_array]:
        """Return [items, words] and [users, words], with the keywords of any earlier run too."""
        items = _matrix(self.items, self.item_words, rows.items, words)
        users = _matrix(self.users, self.user_words, rows.users, words)
        if earlier:
            items += grown(earlier.item_keywords, items.shape)
            users += grown(earlier.user_keywords, users.shape)
        return items, users


def _matrix(owners: pa.Array, keywords: pa.Array, ids: pa.Array, words: pa.Array) -> csr_array:
    return pair_matrix(lookup(owners, ids), lookup(keywords, words), (len(ids), len(words)))
