"""The reference model's training steps on the same bucketed batches, with one change a row.

original              `nn.LSTM` over texts padded to the data's longest, and all steps flattened into the head
packed_lstm_bucketed  max-pooling over a packed `nn.LSTM`, which is torch's own way and the peer
ours                  the dense `MaskedBiLSTM` of fix.py: this case has no compiled loop

All but the original compute the same.
The lengths are those of SICK's training pairs where the real data is present, and generated ones otherwise.
"""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from benchmarks.contest import Contest
from oomkit.data import read_table
from oomkit.data.batching import shuffled
from siamese_lstm import MaskedBiLSTM, Siamese
from siamese_lstm.data import PairSamples
from siamese_lstm.io.corpus import Corpus
from siamese_lstm.io.files import TEXTS
from siamese_lstm.io.generate import generate_pairs
from siamese_lstm.model import Texts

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


class Original(Siamese):
    def __init__(self, size: int, steps: int) -> None:
        super().__init__(size, hidden=size)
        self.lstm = nn.LSTM(size, size, 2, batch_first=True, dropout=0.05, bidirectional=True)
        self.head[1], self.steps = nn.Linear(steps * 2 * size, 1500), steps

    def encode(self, texts: Texts) -> Tensor:
        words = texts.vectors[texts.tokens] * texts.real[..., None]
        states, _ = self.lstm(F.pad(words, (0, 0, 0, self.steps - words.size(1))))
        return self.head(states.flatten(1))


def epoch(model: Siamese, batches: list[tuple[Texts, Tensor]]) -> Callable[[int], None]:
    optimizer = torch.optim.Adam(model.train().parameters(), lr=1e-4, fused=True)

    def run(_: int) -> None:
        for batch in batches:
            optimizer.zero_grad()
            model.loss(*batch).backward()
            optimizer.step()

    return run


def contests(small: bool) -> Iterator[Contest]:
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    count, size = (64, 8) if small else (512, 300)
    sides = list(read_table(_SICK, TEXTS).columns.values()) if _SICK.exists() else generate_pairs(4500, 2000, 30, 0)[:2]
    chosen = rng.choice(len(sides[0]), count, replace=False)
    corpus = Corpus(pa.concat_arrays([side.take(chosen) for side in sides]), 300, None, False)
    samples = PairSamples(corpus, rng.random(count))
    steps = int(corpus.lengths.max())

    collated: Any = (samples.collate(indices, rng) for indices in shuffled(count, _BATCH, samples.lengths, rng))
    bucketed = [(texts._replace(vectors=torch.randn(len(texts.vectors), size)), alike) for texts, alike in collated]
    ours, packed = (Siamese(size, hidden=size, lstm=lstm).eval() for lstm in (MaskedBiLSTM, PackedLSTM))
    ours.head.load_state_dict(packed.head.state_dict())
    copy_weights(packed.lstm.lstm, ours.lstm)  # type: ignore[arg-type]
    torch.testing.assert_close(ours.encode(bucketed[0][0]), packed.encode(bucketed[0][0]))
    entries = {
        "ours": epoch(ours, bucketed),
        "packed_lstm_bucketed": epoch(packed, bucketed),
        "original": epoch(Original(size, steps), bucketed),
    }
    source = "SICK" if _SICK.exists() else "generated"
    title = f"{len(bucketed)} training steps of {_BATCH} {source} pairs; the original pads to {steps} tokens, not 300"
    yield Contest(title, entries, rounds=3, warm_up=1)
