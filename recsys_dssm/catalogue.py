"""The click matrix and the keywords, served as bags: sampled for training, and whole for prediction."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy.sparse import csr_array, vstack

from recsys_dssm.ease import fit_ease
from recsys_dssm.fix import Bags
from recsys_dssm.neighbours import COMPILED
from recsys_dssm.products import Rows
from recsys_dssm.votes import NEIGHBOURS, Voters, rarity

_KEYWORDS_PER_CLICK = 4  # sampled for each item in a user's bag
_LEAST_COUNT = 1e-12  # of a click, so that its square still fits a float32
_VOTES = 2**23  # 64 MiB: the items of a large catalogue get fewer neighbours, down to 10


@dataclass
class Catalogue:
    """Who clicked what, and the keywords of items and users."""

    clicks: csr_array  # [users, items]
    seen: csr_array  # the same, and what was shown without being clicked
    item_keywords: csr_array  # [items, keywords]
    user_keywords: csr_array  # [users, keywords]
    weights: csr_array | None = None  # [users, items], where they are known, over the log's median
    dense: bool = False  # whether EASE suits the log
    trained: "Catalogue | None" = None  # the one that this has added items to

    @property
    def sizes(self) -> dict[str, int]:
        return {"item": self.clicks.shape[1], "user": self.clicks.shape[0], "keyword": self.item_keywords.shape[1]}

    @cached_property
    def clickers(self) -> csr_array:
        return self.clicks.T.tocsr()

    @cached_property
    def popularity(self) -> np.ndarray:
        return np.diff(self.clickers.indptr)

    @cached_property
    def weighted(self) -> csr_array:
        """Return the clicks, each as log2(1 + its weight), so that a few huge counts do not drown the rest."""
        if self.weights is None or not self.clicks.nnz:
            return self.clicks
        users = np.arange(self.sizes["user"]).repeat(np.diff(self.clicks.indptr))
        weights = self.weights[users, self.clicks.indices]  # 0 for a click that came without one
        counts = np.maximum(np.log1p(weights, dtype=np.float32) / np.float32(np.log(2)), _LEAST_COUNT)
        return csr_array((np.where(weights > 0, counts, 1), self.clicks.indices, self.clicks.indptr), self.clicks.shape)

    @cached_property
    def _weighted_clickers(self) -> csr_array:
        return self.clickers if self.weights is None else self.weighted.T.tocsr()

    @cached_property
    def _keyword_rarity(self) -> np.ndarray:
        uses = np.bincount(self.item_keywords.indices, minlength=self.sizes["keyword"])
        return np.log1p(self.sizes["item"] / np.maximum(uses, 1)).astype(np.float32)

    @cached_property
    def item_profiles(self) -> csr_array:
        """Return each item's keywords as a unit vector, in which a rare keyword counts for more."""
        profiles = self.item_keywords.astype(np.float32)
        profiles.data = self._keyword_rarity[profiles.indices]
        return _unit_rows(profiles)

    @cached_property
    def bag_sizes(self) -> dict[str, np.ndarray]:
        """For each user and each item, return the most entries that its whole bags can have."""
        item_keywords = np.diff(self.item_keywords.indptr).astype(np.int64)
        users = np.diff(self.clicks.indptr) + np.diff(self.user_keywords.indptr)
        if self.item_keywords.nnz:
            users = users + np.minimum(self.clicks @ item_keywords, self.sizes["keyword"])
        return {"user": users, "item": self.popularity + item_keywords}

    @cached_property
    def click_rows(self) -> Rows:
        return Rows.of(self.clicks)

    @cached_property
    def clicker_rows(self) -> Rows:
        return Rows.of(self.clickers)

    @cached_property
    def user_norms(self) -> np.ndarray:
        return np.sqrt(self.clicks @ (self.popularity + 1).astype(np.float32) ** -0.5)

    @cached_property
    def ease(self) -> tuple[np.ndarray, np.ndarray]:
        """Return EASE's weights, and each item's place in them. A sparse log has none."""
        return fit_ease(self.clicks) if self.dense else (np.zeros((0, 0), np.float32), np.full(self.sizes["item"], -1))

    @cached_property
    def voters(self) -> Voters:
        if self.trained:
            return self.trained.voters
        votes = self._keyword_votes(), self._click_votes()
        return Voters(self.click_rows, self.clicker_rows, self.popularity, self.user_norms, *votes, *self.ease)

    def _keyword_votes(self) -> Rows:
        """Return [items, items], where column j shares one vote among j's nearest by keywords, by squared cosines."""
        items = self.sizes["item"]
        count = int(np.clip(_VOTES // items, 10, NEIGHBOURS)) + 1 if self.item_keywords.nnz else 1  # one is j itself
        profiles, ones = self.item_profiles, np.ones(items, np.float32)
        starts, columns, values = COMPILED.nearest(Rows.of(profiles), Rows.of(profiles.T.tocsr()), ones, count)
        similar = csr_array((values * (columns != np.arange(items).repeat(count)), columns, starts), (items, items))
        similar.eliminate_zeros()
        return Rows.of(_unit_rows(similar).power(2).T.tocsr())

    def _click_votes(self) -> Rows:
        """Return [items, items], where row j shares one vote among j and its nearest by clicks, by squared cosines."""
        count = int(np.clip(_VOTES // 2 // self.sizes["item"], 10, NEIGHBOURS))
        clickers, activity = self.clicker_rows, np.maximum(np.diff(self.clicks.indptr), 1).astype(np.float32)
        norms = np.sqrt(self.popularity, dtype=np.float32)
        weighted = clickers._replace(data=(activity**-0.5)[clickers.indices])
        similar = COMPILED.nearest(weighted, self.click_rows, norms, count)
        shares = np.square(similar.data, out=similar.data).reshape(-1, count)
        shares /= shares.sum(axis=1, keepdims=True).clip(min=1e-12)
        return similar

    def of_visitors(
        self, users: np.ndarray, clicks: csr_array, seen: csr_array, weights: csr_array | None
    ) -> "Catalogue":
        """Return a row for each of `users`, with these clicks added to theirs. -1 is a new user.

        Only user bags hold in it.
        """
        known = np.flatnonzero(users >= 0)
        pick = csr_array((np.ones(len(known), bool), (known, users[known])), shape=(len(users), self.sizes["user"]))
        earlier = [pick @ matrix for matrix in (self.clicks, self.seen, self.user_keywords)]
        if self.weights is not None:
            weights = pick @ self.weights if weights is None else weights + pick @ self.weights
        visitors = Catalogue(earlier[0] + clicks, earlier[1] + seen, self.item_keywords, earlier[2], weights)
        visitors.clicks.sort_indices()  # a long bag is thinned by position
        visitors.clickers, visitors.item_profiles = self.clickers, self.item_profiles  # as rare as in training
        return visitors

    def with_items(self, keywords: csr_array) -> "Catalogue":
        """Return the catalogue with further items, which have these [items, keywords] and no clicks."""
        shape = self.sizes["user"], self.sizes["item"] + keywords.shape[0]

        def wider(matrix: csr_array) -> csr_array:
            return csr_array((matrix.data, matrix.indices, matrix.indptr), shape)

        all_keywords, weights = vstack([self.item_keywords, keywords], "csr"), self.weights
        parts = wider(self.clicks), wider(self.seen), all_keywords, self.user_keywords
        larger = Catalogue(*parts, None if weights is None else wider(weights), self.dense, self)
        larger._keyword_rarity = self._keyword_rarity  # so that no vector moves
        return larger

    def knows(self, users: np.ndarray) -> np.ndarray:
        """Tell whether each user has a click or a keyword to be described by. -1 is a user who is not listed."""
        described = [matrix.indptr[users + 1] > matrix.indptr[users] for matrix in (self.clicks, self.user_keywords)]
        return (users >= 0) & (described[0] | described[1])

    def user_bags(self, users: np.ndarray, sampler: "Sampler", without: np.ndarray | None = None) -> dict[str, Bags]:
        history = _by_rarity(sampler.rows(self.weighted, users, without), self.clickers)
        bags = {"item": _unit_rows(history)}
        if self.sizes["keyword"]:
            # From the sampled history, so the keywords of the item to be predicted stay out as well.
            keywords = sampler.through(history, self.item_profiles)
            if self.user_keywords.nnz:
                keywords = _unit_rows(keywords) + _unit_rows(sampler.rows(self.user_keywords, users))
            bags["keyword"] = _unit_rows(keywords)
        return {name: as_bags(rows) for name, rows in bags.items()}

    def item_bags(self, items: np.ndarray, sampler: "Sampler", without: np.ndarray | None = None) -> dict[str, Bags]:
        clickers = _by_rarity(sampler.rows(self._weighted_clickers, items, without), self.clicks)
        keywords = {"keyword": self.keyword_bags(items, sampler)} if self.sizes["keyword"] else {}
        return {"user": as_bags(_unit_rows(clickers))} | keywords

    def keyword_bags(self, items: np.ndarray, sampler: "Sampler") -> Bags:
        return as_bags(_unit_rows(sampler.rows(self.item_profiles, items)))

    def clickers_among(self, users: slice) -> csr_array:
        """Return [items, users]: these users' part of each item's bag, before that is scaled to a length of 1."""
        clicks = self.weighted[users]
        return _by_rarity(clicks.T.tocsr(), clicks)


@dataclass
class Sampler:
    """Takes a share `keep` of a row's entries, and at most `limit`. Without a generator it takes them all."""

    rng: np.random.Generator | None = None
    keep: float = 1.0
    limit: int = 64

    def rows(self, matrix: csr_array, rows: np.ndarray, without: np.ndarray | None = None) -> csr_array:
        """Return these rows of the matrix, less the column `without[b]` in row b, which would give the answer away."""
        if self.rng is None:
            return matrix[rows]
        starts = matrix.indptr[rows].astype(np.int64)
        lengths = matrix.indptr[rows + 1] - starts
        counts = np.minimum(np.ceil(lengths * self.keep).astype(np.int64), self.limit)
        offsets = np.concatenate([[0], np.cumsum(counts)])
        # One entry from each of `count` equal stretches of the row, which is first turned by a random amount. So
        # no entry comes twice, and the cost does not depend on the row's length.
        turns = (self.rng.random(len(rows)) * lengths).astype(np.int64)
        length, count = np.repeat(lengths, counts), np.repeat(counts, counts)
        stretch = np.arange(offsets[-1]) - np.repeat(offsets[:-1], counts)
        low, high = stretch * length // count, (stretch + 1) * length // count
        picks = low + (self.rng.random(len(low)) * (high - low)).astype(np.int64)
        entries = np.repeat(starts, counts) + (picks + np.repeat(turns, counts)) % length
        values, columns = matrix.data[entries].astype(np.float32), matrix.indices[entries]
        if without is not None:
            values[columns == np.repeat(without, counts)] = 0
        sampled = csr_array((values, columns, offsets), shape=(len(rows), matrix.shape[1]))
        sampled.eliminate_zeros()
        return sampled

    def through(self, left: csr_array, right: csr_array) -> csr_array:
        """Return `left @ right`, from a few entries of each row of `right`."""
        if self.rng is None:
            return left.astype(np.float32) @ right
        picked = _unit_rows(Sampler(self.rng, 1.0, _KEYWORDS_PER_CLICK).rows(right, left.indices))
        shape = (left.shape[0], right.shape[1])
        return csr_array((picked.data, picked.indices, picked.indptr[left.indptr]), shape=shape)


def _by_rarity(rows: csr_array, transposed: csr_array) -> csr_array:
    """Weigh clicks down that are on a bestseller, or by a user who clicks on everything."""
    clicks = transposed.indptr[rows.indices + 1] - transposed.indptr[rows.indices]
    return csr_array((rows.data * rarity(clicks), rows.indices, rows.indptr), shape=rows.shape)


def _unit_rows(rows: csr_array) -> csr_array:
    values, lengths = rows.data.astype(np.float32), np.diff(rows.indptr)
    norms = np.sqrt(np.add.reduceat(values * values, rows.indptr[:-1][lengths > 0]))
    return csr_array((values / np.repeat(norms, lengths[lengths > 0]), rows.indices, rows.indptr), shape=rows.shape)


def as_bags(rows: csr_array) -> Bags:
    return Bags(*map(torch.from_numpy, (rows.indices.astype(np.int64), rows.indptr.astype(np.int64), rows.data)))
