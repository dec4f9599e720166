"""A two-tower recommender over clicks."""

from recsys_dssm.data import Clicks
from recsys_dssm.fix import Bags, SparseBag
from recsys_dssm.model import CosineLogitLoss, InBatchSoftmaxLoss, TwoTowers
from recsys_dssm.rowwise import FactoredBag, RowwiseAdagrad
from recsys_dssm.task import Recommender

__all__ = [
    "Bags",
    "Clicks",
    "CosineLogitLoss",
    "FactoredBag",
    "InBatchSoftmaxLoss",
    "Recommender",
    "RowwiseAdagrad",
    "SparseBag",
    "TwoTowers",
]
