"""An LSTM cell that clusters its activations within a batch, as a sequence classifier."""

from cluster_lstm.data import Sequences
from cluster_lstm.fix import tiled_sums
from cluster_lstm.kernels import compiled_sums
from cluster_lstm.model import ClusterLSTM
from cluster_lstm.task import SequenceClassifier

__all__ = ["ClusterLSTM", "SequenceClassifier", "Sequences", "compiled_sums", "tiled_sums"]
