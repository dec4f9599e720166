"""The reference model's training steps over the same pairs: our LSTM, against a packed `nn.LSTM` on shuffled batches.

The lengths are those of SICK's training pairs where the real data is present, and generated ones otherwise.
"""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from benchmarks.contest import Contest
from oomkit.data import read_table
from oomkit.data.batching import shuffled
from oomkit.training.optim import FusedAdam
from siamese_lstm import MaskedBiLSTM, Siamese
from siamese_lstm.corpus import Corpus
from siamese_lstm.data import PairSamples
from siamese_lstm.files import TEXTS
from siamese_lstm.generate import generate_pairs
from siamese_lstm.kernels import WordwiseBiLSTM
from siamese_lstm.model import BatchVectors, Texts

_SICK = Path(os.environ.get("OOMKIT_TEST_DATA", Path(__file__).parents[2] / "shared/data"), "pairs/sick/SICK_train.txt")
_BATCH = 32


class PackedLSTM(nn.Module):
    def __init__(self, inputs: int, hidden: int, layers: int, dropout: float) -> None:
        super().__init__()
        self.lstm = nn.LSTM(inputs, hidden, layers, batch_first=True, dropout=dropout, bidirectional=True)

    def forward(self, inputs: Tensor, lengths: Tensor) -> Tensor:
        packed = pack_padded_sequence(inputs, lengths, batch_first=True, enforce_sorted=False)
        return pad_packed_sequence(self.lstm(packed)[0], batch_first=True)[0]


def copy_weights(source: nn.LSTM, target: MaskedBiLSTM) -> None:
    for layers, suffix in ((target.onward, ""), (target.backward, "_reverse")):
        for number, layer in enumerate(layers):
            layer.load_state_dict(
                {name: getattr(source, f"{name[:-1]}{number}{suffix}") for name in layer.state_dict()}
            )


def contests(small: bool) -> Iterator[Contest]:
    torch.manual_seed(0)
    count, size, rng = (64, 8, np.random.default_rng(0)) if small else (512, 300, np.random.default_rng(0))
    sides = list(read_table(_SICK, TEXTS).columns.values()) if _SICK.exists() else generate_pairs(4500, 2000, 30, 0)[:2]
    chosen = rng.choice(len(sides[0]), count, replace=False)
    samples = PairSamples(
        Corpus(pa.concat_arrays([side.take(chosen) for side in sides]), 300, None, False), rng.random(count)
    )

    def batches(lengths: np.ndarray | None) -> list[tuple[Texts, Tensor]]:
        collated = (samples.collate(indices, rng) for indices in shuffled(count, _BATCH, lengths, rng))
        return [(texts._replace(vectors=torch.randn(len(texts.vectors), size)), alike) for texts, alike in collated]

    def epoch(model: Siamese, batches: list[tuple[Texts, Tensor]]) -> Callable[[int], None]:
        optimizer = FusedAdam(model.train().parameters(), lr=1e-4)

        def run(_: int) -> None:
            for batch in batches:
                optimizer.zero_grad()
                model.loss(*batch).backward()
                optimizer.step()

        return run

    ours, packed = (
        Siamese(BatchVectors(), size, hidden=size, lstm=lstm).eval() for lstm in (WordwiseBiLSTM, PackedLSTM)
    )
    ours.head.load_state_dict(packed.head.state_dict())
    copy_weights(packed.lstm.lstm, ours.lstm)  # type: ignore[arg-type]
    texts = (mixed := batches(None))[0][0]
    torch.testing.assert_close(ours.encode(texts), packed.encode(texts))
    entries = {"ours": epoch(ours, batches(samples.lengths)), "packed_lstm": epoch(packed, mixed)}
    source = "SICK" if _SICK.exists() else "generated"
    yield Contest(f"{count // _BATCH} training steps of {_BATCH} {source} pairs; outputs are equal", entries, 7, 1)
