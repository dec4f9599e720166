"""Sentence similarity with a shared LSTM over word vectors that stay on disk."""

from siamese_lstm.data import SentencePairs
from siamese_lstm.fix import MaskedBiLSTM
from siamese_lstm.io.vectors import WordVectors
from siamese_lstm.model import Siamese
from siamese_lstm.pretrained import PretrainedEncoder
from siamese_lstm.task import Similarity
from siamese_lstm.tuned import AlignedSiamese

__all__ = [
    "AlignedSiamese",
    "MaskedBiLSTM",
    "PretrainedEncoder",
    "SentencePairs",
    "Siamese",
    "Similarity",
    "WordVectors",
]
