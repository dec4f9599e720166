"""Error rates, and what a high one says of a run."""

import numpy as np
from torchmetrics.functional.text import char_error_rate, word_error_rate

_PLATEAU = 0.85  # the character error rate from which a network has not begun to read
_STUCK = 0.15  # and that from which it may be guessing a part of each line


def error_rates(read: np.ndarray, texts: np.ndarray, losses: np.ndarray) -> dict[str, float]:
    losses = losses[np.isfinite(losses)]  # infinite for a label that its image cannot hold
    return {
        "cer": float(char_error_rate(read.tolist(), texts.tolist())),
        "wer": float(word_error_rate(read.tolist(), texts.tolist())),
        "exact": np.mean(read == texts),
        "loss": losses.mean() if len(losses) else np.nan,
    }


def why_still_misreading(errors: float, cure: str) -> str | None:
    """Explain a validation's character error rate, if it is high. Every process shares it, unlike the training loss."""
    if errors > _PLATEAU:
        return "the network is still on CTC's plateau"
    if errors <= _STUCK:
        return None
    return (
        f"the network still misreads {errors:.0%} of the characters (if the training loss has stalled above 0.5, "
        f"CTC may have settled on a wrong alignment: check the labels, and start anew with {cure})"
    )
