"""The text encoder as `oomkit export` takes it."""

import copy
import re
import sys
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from torch import Tensor, nn

from oomkit.export import Portable, Trial, refuse_flagged
from siamese_lstm.io.assets import Assets
from siamese_lstm.io.corpus import ALONE, Corpus, most_characters
from siamese_lstm.io.vectors import WordVectors
from siamese_lstm.model import PairModel, Texts
from siamese_lstm.serve import pretrained_script, standalone
from siamese_lstm.tuned.pretrained import PretrainedEncoder

_TRIAL_LENGTHS = [7, 2, 4], [1], [23], [1, 1], [3, 12, 1, 5, 12]


class _Encoder(nn.Module):
    def __init__(self, model: PairModel) -> None:
        super().__init__()
        self.model = copy.deepcopy(model)

    def forward(self, tokens: Tensor, lengths: Tensor, vectors: Tensor, hashes: Tensor, counts: Tensor) -> Tensor:
        offsets = nn.functional.pad(counts.cumsum(0), (1, 0))  # [words + 1]
        return self.model.encode(Texts(tokens, lengths, vectors, (hashes, offsets)))


def portable(model: PairModel, assets: Assets) -> Portable:
    if isinstance(model, PretrainedEncoder):
        return Portable(None, (), (), pretrained_script, {}, save=model.save)
    refuse_flagged(model)
    table = assets.word_vectors()
    settings = {
        "max_tokens": assets.max_tokens,
        "max_characters": most_characters(assets.max_tokens),
        "subwords": assets.subwords,
        "vectors": _layout_of(table) if table else None,
    }
    documents: dict[str, Any] = {"settings.json": settings | _unicode_tables()}
    words = [f"word{number}" for number in range(40)]
    if table:
        documents["words.json"] = [word for block in table.word_blocks() for word in block.to_pylist()]
        words += documents["words.json"][:200]

    rng = np.random.default_rng(0)
    trials = []
    for lengths in _TRIAL_LENGTHS:
        texts = pa.array([" ".join(rng.choice(words, length, replace=False)) for length in lengths])
        batch = Corpus(texts, max(lengths), table, assets.subwords).batch(np.arange(len(texts)))
        hashes, offsets = batch.subwords
        inputs = batch.tokens, batch.lengths, batch.vectors, hashes, offsets.diff()
        trials.append(Trial(inputs, model.encode(batch)))
    free = [(0, 1), (0,), (0,), (0,) if assets.subwords else (), (0,)]
    copies = {"vectors.f32": table.file} if table else {}
    return Portable(_Encoder(model), free, trials, standalone, documents, copies)


def _layout_of(table: WordVectors) -> dict[str, int]:
    return {"dim": table.dim, "buckets": table.layout.buckets, "min_n": table.layout.min_n, "max_n": table.layout.max_n}


@cache
def _unicode_tables() -> dict[str, Any]:
    """Spell out the tokeniser's classes of characters and its lower case, as Python's own differ from Arrow's."""
    codes = np.r_[:0xD800, 0xE000 : sys.maxunicode + 1]  # without the surrogates
    characters = pa.array(list(map(chr, codes.tolist())))

    def as_ranges(character_class: re.Match[str]) -> str:
        member = pc.match_substring_regex(characters, character_class[0]).to_numpy(zero_copy_only=False)
        runs = np.flatnonzero(np.diff(member, prepend=False, append=False)).reshape(-1, 2)
        return "[" + "".join(rf"\U{codes[start]:08x}-\U{codes[end - 1]:08x}" for start, end in runs) + "]"

    capitals = characters.filter(pc.not_equal(characters, pc.utf8_lower(characters)))
    return {
        "alone": re.sub(r"\[.*?\]|\\p\w", as_ranges, ALONE),
        "lower": dict(zip(capitals.to_pylist(), pc.utf8_lower(capitals).to_pylist(), strict=True)),
    }
