"""Clicks as samples: pairs with their sampled bags for training, and users with their held-out clicks for scoring."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.sparse import csr_array

from oomkit.data import Samples
from recsys_dssm.catalogue import Catalogue, Sampler
from recsys_dssm.model import Pairs


class Interactions(Samples):
    """Training samples: each pair of a user and an item that they clicked or, if asked for, did not."""

    def __init__(self, catalogue: Catalogue, non_clicks: bool, dropout: float, max_bag: int) -> None:
        self.catalogue, self.keep, self.max_bag = catalogue, 1 - dropout, max_bag
        self.labelled = non_clicks and catalogue.seen.nnz > catalogue.clicks.nnz
        self.pairs = catalogue.seen if self.labelled else catalogue.clicks

    def __len__(self) -> int:
        return self.pairs.nnz

    def collate(self, indices: np.ndarray, rng: np.random.Generator) -> Pairs:
        users = np.searchsorted(self.pairs.indptr, indices.astype(self.pairs.indptr.dtype), side="right") - 1
        items = self.pairs.indices[indices]
        catalogue, sampler = self.catalogue, Sampler(rng, self.keep, self.max_bag)
        distinct, places = np.unique(users, return_inverse=True)  # a user with very many clicks fills much of a batch
        rows, columns = catalogue.clicks[distinct][:, items][places].tocoo().coords  # [batch, batch]: who clicked what
        confidence = None if catalogue.weights is None else catalogue.weighted[users, items].astype(np.float32)
        own = rows == columns
        clicked = np.bincount(rows[own], minlength=len(users)).astype(np.float32)
        return Pairs(
            catalogue.user_bags(users, sampler, without=items),
            catalogue.item_bags(items, sampler, without=users),
            torch.from_numpy(clicked) if self.labelled else None,
            torch.from_numpy((catalogue.popularity[items] / catalogue.clicks.nnz).astype(np.float32)),
            torch.from_numpy(np.stack([rows[~own], columns[~own]]).astype(np.int64)),
            None if confidence is None else torch.from_numpy(np.where(confidence > 0, confidence, 1)),
        )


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
