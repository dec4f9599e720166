"""Training and scoring on sentence pairs."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Adam, Optimizer, SparseAdam
from torchmetrics.functional import pearson_corrcoef, spearman_corrcoef

from oomkit.support.messages import InputError
from oomkit.training import Schedule, SplitOptimizer
from oomkit.training.metrics import auc
from oomkit.training.task import Records
from siamese_lstm.calibration import Decision, straight
from siamese_lstm.data import Assets
from siamese_lstm.gradient_cache import cached
from siamese_lstm.io.vectors import WordVectors
from siamese_lstm.model import BatchVectors, Siamese, Subwords
from siamese_lstm.pretrained import PretrainedEncoder
from siamese_lstm.ranking import ByVectors, Model
from siamese_lstm.samples import MicroBatches
from siamese_lstm.serve.predict import Comparing
from siamese_lstm.tuned import AlignedSiamese

_OPTIMIZER = partial(SplitOptimizer, sparse=SparseAdam, dense=partial(Adam, lr=5e-4, fused=True))
_FOLDS = 5
_FEWEST_TO_REFIT = 30  # pairs, from which a new threshold or new curves replace an earlier run's


class Similarity(Comparing):
    """Trains a siamese network on `SentencePairs`, and fits its threshold or its curves on validation."""

    assets_type = Assets
    gradient_clip_val = 5.0

    def __init__(
        self,
        assets: Assets,
        model: Callable[..., Model] = Siamese,
        optimizer: Callable[..., Optimizer] = _OPTIMIZER,
        schedule: Schedule | None = None,
        subword_buckets: int = 65_536,
        subword_dim: int = 128,
        pretrained: Callable[[Any], nn.Module] = BatchVectors,
        calibrate: bool = False,
    ) -> None:
        super().__init__(optimizer, schedule or Schedule(warmup=0.03, decay=0.8))
        self.assets, self.labels = assets, assets.labels
        kind = getattr(model, "func", model)
        if bool(assets.encoder) != (isinstance(kind, type) and issubclass(kind, PretrainedEncoder)):
            raise InputError("PretrainedEncoder goes with data that was given an encoder, as in recipe=pretrained.")
        if assets.encoder:
            self.model = model(encoder=assets.encoder, max_tokens=assets.max_tokens)
            self.starts_trained = self.fits_at_start = True
        else:
            vectors = WordVectors(assets.vectors) if assets.vectors else None
            subwords = Subwords(subword_buckets, subword_dim) if assets.subwords else None
            if subwords is None and kind is AlignedSiamese:
                raise InputError("This model matches words by their spelling, so it needs data.subwords=true.")
            self.model = model(pretrained(vectors), vectors.dim if vectors else 0, subwords)
        self._by_vectors = ByVectors(self.model) if self.labels["ranked"] else None
        self.monitor = "auc" if self.labels["binary"] else "pearson"
        # These are chosen on validation.
        self.register_buffer("blend", torch.tensor(0.5))  # the share of the model's last opinion against its first
        self.register_buffer("threshold", torch.tensor(0.5))  # from which a pair counts as alike
        self.register_buffer("curves", None)  # where there are any, they replace the blend
        if calibrate and not self.labels["binary"]:
            self.curves = torch.from_numpy(straight(2 if isinstance(self.model, AlignedSiamese) else 1)).float()

    def initialise(self, data: Any) -> None:
        if isinstance(self.model, AlignedSiamese):
            corpus = data.splits["train"].corpus
            self.model.count_words(*corpus.word_counts())

    def training_step(self, batch: tuple[Any, Tensor] | MicroBatches, batch_idx: int) -> Tensor:
        if not isinstance(batch, MicroBatches):
            return self.scorer.loss(*batch)
        parts, rows, target = batch
        for table in (module for module in self.model.modules() if isinstance(module, Subwords)):
            table.in_parts = True
        if not self._by_vectors:  # each pair has a loss of its own, so a part's sum is all that is kept of it
            labelled = zip(parts, target.split(rows), strict=True)
            return cached(lambda part: self.model.loss(*part)[None] * len(part[1]), labelled, self.device).sum() / sum(
                rows
            )
        vectors = cached(self._by_vectors.embed, parts, self.device)
        sides = len(vectors) // sum(rows)
        by_side = [part.unflatten(0, (sides, -1)) for part in vectors.split([sides * count for count in rows])]
        return self._by_vectors.loss_of(torch.cat(by_side, dim=1).flatten(0, 1), target)

    def evaluate(self, batch: tuple[Any, Tensor]) -> dict[str, Tensor]:
        return {"opinions": self.scorer(batch[0]), "alike": batch[1]}

    def score(self, records: Records) -> dict[str, float]:
        opinions, alike = records["opinions"], records["alike"]
        keeps_inherited = self.starts_trained and not self.fits_at_start and not _can_refit(alike)
        if self.is_fitting and not keeps_inherited:
            scores, guess = self._cross_fitted(opinions, alike)
            self._keep(self.decision.fitted(opinions, alike))
        else:
            scores, guess = self.decision.apply(opinions)
        if not self.labels["binary"] or (alike % 1).any():  # a model that had no labels may be tested on grades
            both = torch.from_numpy(scores).double(), torch.from_numpy(alike).double()
            with warnings.catch_warnings(action="ignore"):  # constant scores, as in a plan, give NaN
                return {"pearson": float(pearson_corrcoef(*both)), "spearman": float(spearman_corrcoef(*both))}
        truth = alike > 0.5
        f1 = 2 * np.sum(guess & truth) / max(guess.sum() + truth.sum(), 1)
        return {"auc": auc(scores, truth), "accuracy": np.mean(guess == truth), "f1": f1}

    def _cross_fitted(self, opinions: np.ndarray, alike: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Score and judge each fold of the pairs with a decision that was fitted to the other folds."""
        scores, guess = np.empty(len(alike), opinions.dtype), np.empty(len(alike), bool)
        by_label = np.argsort(alike, kind="stable")  # so that all folds have the same mean
        for fold in range(min(_FOLDS, len(alike))):
            own = by_label[fold::_FOLDS]
            others = np.setdiff1d(by_label, own)
            scores[own], guess[own] = self.decision.fitted(opinions[others], alike[others]).apply(opinions[own])
        return scores, guess

    def _keep(self, decision: Decision) -> None:
        self.blend.fill_(decision.blend)
        self.threshold.fill_(decision.threshold)
        if self.curves is not None:
            self.curves.copy_(torch.from_numpy(decision.curves))

    def headline(self, data: Any) -> str:
        samples = data.splits.get("test") or data.splits["val"]
        overlap, alike = samples.word_overlap, samples.alike[: len(samples.word_overlap)]
        rival = "for the share of words that two texts have in common"
        if "auc" in self.scores:
            return f"the AUC is {self.scores['auc']:.3f}, against {auc(overlap, alike > 0.5):.3f} {rival}"
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):  # constant labels give NaN
            theirs = np.corrcoef(overlap, alike)[0, 1]
        return f"Pearson's correlation with the labels is {self.scores['pearson']:.3f}, against {theirs:.3f} {rival}"


def _can_refit(alike: np.ndarray) -> bool:
    return len(alike) >= _FEWEST_TO_REFIT and len(np.unique(alike)) > 1
