"""Ranking without a whole table: among the processes of a run, and in one process from the shards on disk."""

from copy import copy

import numpy as np
import torch
from pytorch_lightning.utilities import move_data_to_device
from torch import Tensor

from oomkit.data.batching import within_budget
from oomkit.support.nearest import top_k
from oomkit.support.sharding import Peers, pieces
from recsys_dssm.catalogue import Catalogue, Sampler, as_bags
from recsys_dssm.halves import bag_sums
from recsys_dssm.model import TwoTowers
from recsys_dssm.serve.ranker import USERS_PER_BLOCK, Encode, Ranker
from recsys_dssm.sharded import ShardedBag
from recsys_dssm.tuned import Reranker

_IDS_PER_BLOCK = 2**18


class ShardedRanker(Ranker):
    """Holds the vectors of only this process's share of the items, and searches those for the users of all."""

    _found: tuple[np.ndarray, np.ndarray, np.ndarray]  # a batch's users, sorted, with their best cosines and items

    def __init__(self, vectors: Encode, reranker: Reranker | None, catalogue: Catalogue, peers: Peers) -> None:
        self.peers, self.own = peers, peers.own(catalogue.sizes["item"])
        super().__init__(vectors, reranker, catalogue, vectors(catalogue, "item", np.array(self.own, dtype=np.int64)))

    def for_batch(self, users: np.ndarray, k: int) -> Ranker:
        """Do all that needs the other processes now. Their batches differ, and so would their numbers of blocks."""
        peers, device, k = self.peers, self.item_vectors.device, min(max(k, self.shortlist), self.size)
        users = np.unique(users[self.people.knows(users)]).astype(np.int64)
        counts = peers.numbers(len(users), device)
        queries = peers.gather(self.vectors(self.people, "user", users), counts)
        everyone = peers.gather(torch.as_tensor(users, device=device), counts).cpu().numpy()
        scores, items = (
            peers.exchange(torch.as_tensor(part, device=device), counts, [len(users)] * peers.count)
            .unflatten(0, (peers.count, len(users)))
            .transpose(0, 1)
            .flatten(1)  # [users, processes * k]
            .cpu()
            .numpy()
            for part in self._search(queries, everyone, k)
        )
        best, ranker = np.argsort(-scores, kind="stable")[:, :k], copy(self)
        ranker._found = users, np.take_along_axis(scores, best, 1), np.take_along_axis(items, best, 1)
        return ranker

    def _search(self, queries: Tensor, users: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        scores, items = np.full((len(users), k), -np.inf, np.float32), np.full((len(users), k), -1)
        own, head = self.own, min(k, len(self.own))
        for block in self.blocks(users, k) if own else ():
            seen = self.people.seen[users[block]][:, own.start : own.stop]
            scores[block, :head], found = top_k(queries[block], self.item_vectors, head, seen)
            items[block, :head] = np.where(found >= 0, found + own.start, -1)
        return scores, items

    def _nearest(self, users: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        batch, scores, items = self._found
        rows = np.searchsorted(batch, users)
        return scores[rows, :k], items[rows, :k]


def streamed_item_vectors(model: TwoTowers, users: ShardedBag, catalogue: Catalogue) -> Tensor:
    """Encode all items in one pass over the stored table of users, of which one piece is held at a time."""
    assert users.stored is not None
    count, device = catalogue.sizes["item"], users.weight.device
    sums, squares = torch.zeros(count, users.shape[1], device=device), np.zeros(count)
    for piece in pieces(range(users.shape[0]), users.weight):
        rows, clickers = users.stored[piece].to(device), catalogue.clickers_among(piece)  # [items, piece]
        squares += clickers.power(2).sum(axis=1)
        clicked = np.flatnonzero(np.diff(clickers.indptr))
        for start in range(0, len(clicked), USERS_PER_BLOCK):
            items = clicked[start : start + USERS_PER_BLOCK]
            bags = move_data_to_device(as_bags(clickers[items]), device)
            sums.index_add_(0, torch.as_tensor(items, device=device), bag_sums(rows, bags))
    sums /= torch.as_tensor(np.sqrt(squares, dtype=np.float32).clip(min=1e-12), device=device)[:, None]
    vectors = sums if model.dim == sums.size(1) else sums.new_empty(count, model.dim)
    for block in within_budget(np.diff(catalogue.item_keywords.indptr), USERS_PER_BLOCK, _IDS_PER_BLOCK):
        if "keyword" in model.tables:
            keywords = catalogue.keyword_bags(np.arange(block.start, block.stop), Sampler())
            sums[block] += model.tables["keyword"](move_data_to_device(keywords, device))
        vectors[block] = model.item_tower(sums[block])
    return vectors
