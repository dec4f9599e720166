"""A trained recommender as the plain arrays that single.py ranks with."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from recsys_dssm.fix import SparseBag
from recsys_dssm.model import TwoTowers
from recsys_dssm.products import Rows
from recsys_dssm.rowwise import FactoredBag
from recsys_dssm.serve.ranker import Ranker
from recsys_dssm.sharded import ShardedBag


def is_plain(model: TwoTowers) -> bool:
    """Tell whether single.py computes what this model does. Of a subclass or another kind of bag it knows nothing."""
    return type(model) is TwoTowers and {*map(type, model.tables.values())} <= {SparseBag, FactoredBag, ShardedBag}


def as_arrays(model: TwoTowers, ranker: Ranker) -> dict[str, np.ndarray]:
    """Return all that a user's list needs. The table of users is not among it, as the items are encoded already."""
    catalogue, tower, reranker = ranker.catalogue, model.user_tower, ranker.reranker
    tensors: dict[str, Any] = {f"{name}_table": bag.weight for name, bag in model.tables.items() if name != "user"}
    tensors |= {"bias": tower.bias, "item_vectors": ranker.item_vectors}
    tensors |= {f"head_{name.partition('.')[2]}": weight for name, weight in tower.head.named_parameters()}
    matrices = {"bags": catalogue.weighted, "seen": catalogue.seen}
    matrices |= {"profiles": catalogue.item_profiles, "tags": catalogue.user_keywords}
    parts: dict[str, np.ndarray | Rows] = {name: Rows.of(matrix) for name, matrix in matrices.items()}
    parts |= {"popularity": catalogue.popularity, "by_popularity": ranker.by_popularity}
    if reranker and reranker.in_use:
        tensors["form"] = reranker.form
        parts |= catalogue.voters._asdict() | {"shortlist": np.array(reranker.shortlist)}
    arrays = {name: _as_array(tensor) for name, tensor in tensors.items()}
    for name, part in parts.items():
        arrays |= (
            {f"{name}.{key}": one for key, one in part._asdict().items()} if isinstance(part, Rows) else {name: part}
        )
    return arrays


def _as_array(tensor: Tensor) -> np.ndarray:
    tensor = tensor.detach().cpu()
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()
