"""A trained recommender as the plain arrays that single.py ranks with."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from recsys_dssm.fix import SparseBag
from recsys_dssm.model import TwoTowers
from recsys_dssm.scoring.products import Rows
from recsys_dssm.tuned.factored import FactoredBag
from recsys_dssm.tuned.ranker import TwoStageRanker
from recsys_dssm.tuned.sharded import ShardedBag, ShardedTowers
from recsys_dssm.tuned.voters import voters_of


def is_plain(model: TwoTowers) -> bool:
    """Tell whether single.py computes what this model does. Of another subclass or kind of bag it knows nothing."""
    bags = {type(bag) for bag in model.tables.values()}
    return type(model) in (TwoTowers, ShardedTowers) and bags <= {SparseBag, FactoredBag, ShardedBag}


def as_arrays(ranker: TwoStageRanker, with_voters: bool = True) -> dict[str, np.ndarray]:
    """Return all that a user's list needs. The table of users is not among it, as the items are encoded already."""
    catalogue = ranker.catalogue
    tower = ranker.model.user_tower
    parts: dict[str, Any] = {
        "bias": tower.bias,
        "item_vectors": ranker.item_vectors,
        "bags": Rows.of(catalogue.weighted),
        "seen": Rows.of(catalogue.seen),
        "profiles": Rows.of(catalogue.item_profiles),
        "tags": Rows.of(catalogue.user_keywords),
        "popularity": catalogue.popularity,
        "by_popularity": ranker.by_popularity,
    }
    parts |= {f"{name}_table": bag.weight for name, bag in ranker.model.tables.items() if name != "user"}
    parts |= {f"head_{name.partition('.')[2]}": weight for name, weight in tower.head.named_parameters()}
    if ranker.reranker and ranker.reranker.in_use:
        parts |= {"form": ranker.reranker.form, "shortlist": np.array(ranker.shortlist)}
    if "form" in parts and with_voters:
        voters = voters_of(catalogue)
        parts |= voters.graph._asdict()
        parts |= {"by_keywords": voters.by_keywords, "by_clicks": voters.by_clicks}
        parts |= {"ease": voters.ease.weights, "ease_places": voters.ease.places}

    arrays: dict[str, np.ndarray] = {}
    for name, part in parts.items():
        if isinstance(part, Rows):
            arrays |= {f"{name}.{key}": array for key, array in part._asdict().items()}
        else:
            arrays[name] = _as_array(part) if isinstance(part, Tensor) else part
    return arrays


def _as_array(tensor: Tensor) -> np.ndarray:
    tensor = tensor.detach().cpu()
    if tensor.dtype == torch.bfloat16:  # which NumPy lacks, so it goes as its bits
        tensor = tensor.view(torch.uint16)
    return tensor.numpy()
