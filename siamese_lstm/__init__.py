"""Sentence similarity with a shared LSTM over word vectors that stay on disk. README.md says what to read.

Names are imported on first use, so that `import siamese_lstm.fix` loads torch alone.
"""

from typing import TYPE_CHECKING

__all__ = [
    "AlignedSiamese",
    "MaskedBiLSTM",
    "PretrainedEncoder",
    "PretrainedPairs",
    "PretrainedSimilarity",
    "SentencePairs",
    "Siamese",
    "Similarity",
    "WordVectors",
]

if TYPE_CHECKING:
    from siamese_lstm.data import SentencePairs
    from siamese_lstm.fix import MaskedBiLSTM
    from siamese_lstm.io.vectors import WordVectors
    from siamese_lstm.model import Siamese
    from siamese_lstm.task import Similarity
    from siamese_lstm.tuned.model import AlignedSiamese
    from siamese_lstm.tuned.pretrained import PretrainedEncoder
    from siamese_lstm.tuned.pretrained_task import PretrainedPairs, PretrainedSimilarity
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from oomkit.support.lazy import import_listed

        return import_listed(__name__, name)
