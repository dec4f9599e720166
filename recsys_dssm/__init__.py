"""A two-tower recommender over clicks. README.md says what to read.

Names are imported on first use, so that `import recsys_dssm.fix` loads torch alone.
"""

from typing import TYPE_CHECKING

__all__ = [
    "Bags",
    "Clicks",
    "CosineLogitLoss",
    "FactoredAdagrad",
    "FactoredBag",
    "InBatchSoftmaxLoss",
    "Recommender",
    "RowwiseAdagrad",
    "ShardedTowers",
    "SparseBag",
    "TunedRecommender",
    "TwoTowers",
]

if TYPE_CHECKING:
    from recsys_dssm.data import Clicks
    from recsys_dssm.fix import Bags, RowwiseAdagrad, SparseBag
    from recsys_dssm.model import CosineLogitLoss, TwoTowers
    from recsys_dssm.task import Recommender
    from recsys_dssm.tuned.factored import FactoredBag
    from recsys_dssm.tuned.loss import InBatchSoftmaxLoss
    from recsys_dssm.tuned.optimizer import FactoredAdagrad
    from recsys_dssm.tuned.sharded import ShardedTowers
    from recsys_dssm.tuned.task import TunedRecommender
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from oomkit.support.lazy import import_listed

        return import_listed(__name__, name)
