"""The scores of held-out pairs, and the baseline beside them."""

import warnings

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torchmetrics.functional import pearson_corrcoef, spearman_corrcoef

from oomkit.training.metrics import auc
from siamese_lstm.io.corpus import clipped, tokenize

_MAX_COMPARED = 20_000  # held-out pairs that the baseline scores


def correlations(scores: np.ndarray, alike: np.ndarray) -> dict[str, float]:
    both = torch.from_numpy(scores).double(), torch.from_numpy(alike).double()
    with warnings.catch_warnings(action="ignore"):  # constant scores, as in a plan, give NaN
        return {"pearson": float(pearson_corrcoef(*both)), "spearman": float(spearman_corrcoef(*both))}


def binary_scores(scores: np.ndarray, guesses: np.ndarray, truth: np.ndarray) -> dict[str, float]:
    f1 = 2 * np.sum(guesses & truth) / max(guesses.sum() + truth.sum(), 1)
    return {"auc": auc(scores, truth), "accuracy": np.mean(guesses == truth), "f1": f1}


def word_overlap(first: pa.Array, second: pa.Array, max_tokens: int) -> np.ndarray:
    """Return the baseline's score for the first pairs: the share of their words that both texts have."""

    def word_sets(texts: pa.Array) -> list[set[str]]:
        return [set(words) for words in tokenize(pc.utf8_lower(clipped(texts[:_MAX_COMPARED], max_tokens))).to_pylist()]

    pairs = zip(word_sets(first), word_sets(second), strict=True)
    return np.array([len(one & other) / len(one | other) for one, other in pairs])
