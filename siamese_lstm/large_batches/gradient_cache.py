"""A contrastive loss wants a large batch, and a large batch's activations do not fit. Accumulation is no cure: each
small batch would meet only its own negatives.

The cure is gradient caching (Gao and others, 2021). Encode small batches and keep only their vectors. Take the loss of
all vectors together, and its gradient for each. Then encode each small batch again, with the same dropout, and pass
its part of that gradient on. This costs one more forward pass, and gives the whole batch's gradient exactly. It is
what activation checkpointing does when it is applied to each small batch, so torch has all the parts:

    queries = cached(encoder, query_tokens.split(64))  # was encoder(query_tokens)
    passages = cached(encoder, passage_tokens.split(64))
    F.cross_entropy(20 * queries @ passages.T, torch.arange(len(queries))).backward()

Plain torch: copy this file and it works, also under autocast and DDP. Batch normalisation would see the small batches.
"""

from collections.abc import Callable, Iterable
from typing import TypeVar

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

Batch = TypeVar("Batch")


def cached(encode: Callable[[Batch], Tensor], batches: Iterable[Batch], device: torch.device | None = None) -> Tensor:
    """Return the concatenated `encode` of the batches, while holding the activations of only one at a time.

    Give the encoder's `device` if no tensor of a batch is on it, as with raw texts. Its dropout is then repeated too.
    """
    witness = torch.empty(0, device=device)  # torch restores the generators of the devices that it sees
    return torch.cat([checkpoint(lambda batch, _: encode(batch), one, witness, use_reentrant=False) for one in batches])
