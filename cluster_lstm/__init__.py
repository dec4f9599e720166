"""An LSTM cell that clusters its activations within a batch, as a sequence classifier. README.md says what to read.

Names are imported on first use, so that `import cluster_lstm.fix` loads torch alone.
"""

from typing import TYPE_CHECKING

__all__ = ["ClusterLSTM", "SequenceClassifier", "Sequences", "compiled_sums", "tiled_sums"]

if TYPE_CHECKING:
    from cluster_lstm.data import Sequences
    from cluster_lstm.fix import tiled_sums
    from cluster_lstm.kernels.compiled import compiled_sums
    from cluster_lstm.model import ClusterLSTM
    from cluster_lstm.task import SequenceClassifier
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from oomkit.support.lazy import import_listed

        return import_listed(__name__, name)
