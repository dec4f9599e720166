"""What `recipe=tuned` adds: residual convolutions ahead of the cell, and training on warped and mixed sequences."""

from typing import TYPE_CHECKING

__all__ = ["AugmentedClassifier", "ResidualClusterLSTM"]

if TYPE_CHECKING:
    from cluster_lstm.tuned.model import ResidualClusterLSTM
    from cluster_lstm.tuned.task import AugmentedClassifier
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from oomkit.support.lazy import import_listed

        return import_listed(__name__, name)
