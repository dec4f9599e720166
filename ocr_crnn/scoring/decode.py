"""From a network's log-probabilities to texts, and how sure it is of each."""

from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ocr_crnn.fix import BLANK, ctc_loss
from ocr_crnn.io.assets import Assets
from ocr_crnn.io.direction import places_in, spell

DOUBTFUL = 0.9  # the confidence below which a character is


class Transcript(NamedTuple):
    """What the network makes of one image."""

    text: str
    confidence: float  # the probability of the whole text
    confidences: list[float]  # of each of its characters

    @property
    def doubts(self) -> str:
        """Mark each doubtful character with `?`, and each other one with `.`."""
        return "".join("?" if chance < DOUBTFUL else "." for chance in self.confidences)


def transcribe(log_probs: Tensor, frames: Tensor, assets: Assets, allowed: Tensor | None = None) -> list[Transcript]:
    """Decode [batch, frames, classes] greedily, to only the classes that the mask `allowed` has."""
    log_probs = log_probs.detach()
    forced = None
    if allowed is not None:
        forced = ~allowed[log_probs.argmax(dim=2)]
        # Not normalised again, so that a symbol which was forced on the network is doubtful.
        log_probs = log_probs.masked_fill(~allowed, -1e4)
    decoded, probabilities = greedy_decode(log_probs, frames)
    confidences = symbol_confidences(log_probs, frames, forced)
    lines = zip(decoded, probabilities.tolist(), confidences, strict=True)
    return [_transcript(classes, whole, each, assets) for classes, whole, each in lines]


def _transcript(classes: list[int], confidence: float, each: list[float], assets: Assets) -> Transcript:
    """Spell a line, and put its symbols' confidences in the order of its text."""
    text = spell(classes, assets.alphabet, assets.bidi)
    symbols = [assets.alphabet[number - 1] for number in classes]
    printed = [chance for symbol, chance in zip(symbols, each, strict=True) for _ in symbol]
    return Transcript(text, confidence, [printed[place] for place in places_in("".join(symbols), text)])


def greedy_decode(log_probs: Tensor, frames: Tensor) -> tuple[list[list[int]], Tensor]:
    """Return each frame's best class, with repeats merged and then blanks dropped; and the probability of that text."""
    paths = zip(log_probs.argmax(dim=2).tolist(), frames.tolist(), strict=True)
    texts = [[number for number, _ in groupby(path[:count]) if number != BLANK] for path, count in paths]
    targets = nn.utils.rnn.pad_sequence([frames.new_tensor([*text, BLANK]) for text in texts], batch_first=True)
    lengths = frames.new_tensor([len(text) for text in texts])
    probabilities = ctc_loss(log_probs, frames, targets, lengths).neg().exp()  # [batch]
    return texts, probabilities.clamp(max=1)


def symbol_confidences(log_probs: Tensor, frames: Tensor, forced: Tensor | None = None) -> list[list[float]]:
    """Return for each symbol of `greedy_decode` its highest probability over the frames that it takes.

    A blank in a `forced` frame [batch, frames] stands for a symbol that was dropped. Its doubt goes to a neighbour.
    """
    scores, best = log_probs.max(dim=2)
    chances = scores.exp()
    dropped = torch.ones_like(chances) if forced is None else chances.where(forced & (best == BLANK), 1)
    lines = zip(best.tolist(), chances.tolist(), dropped.tolist(), frames.tolist(), strict=True)
    return [_line_confidences(path[:count], own, doubts) for path, own, doubts, count in lines]


def _line_confidences(path: list[int], chances: list[float], doubts: list[float]) -> list[float]:
    confidences: list[float] = []
    doubt = 1.0  # that waits for a symbol to take it
    for number, group in groupby(range(len(path)), path.__getitem__):
        run = list(group)  # the frames of one symbol, or of one blank
        if number != BLANK:
            confidences.append(max(chances[frame] for frame in run))
        doubt = min(doubt, *(doubts[frame] for frame in run))
        if confidences:
            confidences[-1] = min(confidences[-1], doubt)
            doubt = 1.0
    return confidences
