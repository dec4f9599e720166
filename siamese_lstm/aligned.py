"""The path by which stored configs and programs may name the network of tuned.py."""

from siamese_lstm.tuned import AlignedSiamese, Encoded

__all__ = ["AlignedSiamese", "Encoded"]
