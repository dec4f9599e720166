"""The original flattened 300 padded LSTM steps into one Linear layer, whose 270 million weights cost 6 GiB under Adam.

The cure is max-pooling over each text's real steps (Conneau and colleagues, 2017, "InferSent"): 600 features, not
180,000. And of the frozen word vectors, only the rows that a batch names go to the device. A table on the host is
enough for that, as below. This project's stays on the disk: see `vectors_of` in io/corpus.py.

    lstm, head = MaskedBiLSTM(300, 300, layers=2), nn.Linear(600, 1500)
    states = lstm(table[tokens].to(device), lengths)  # tokens: [texts, time], padded with any id
    features = head(masked_max(states, real_steps(lengths, states.size(1))))

Plain torch: copy this file and it works. Every length is at least 1.
"""

import torch
from torch import Tensor, nn


def real_steps(lengths: Tensor, time: int) -> Tensor:
    """Return [texts, time], false at the padding."""
    return torch.arange(time, device=lengths.device) < lengths[:, None]


def masked_max(states: Tensor, real: Tensor) -> Tensor:
    """Pool [texts, time, features] to [texts, features], over the real steps."""
    # Padding left at zero would beat a feature that is negative at every real step.
    return states.masked_fill(~real[..., None], -torch.inf).max(dim=1).values


class MaskedBiLSTM(nn.Module):
    """Equals a packed bidirectional `nn.LSTM` at the real steps, but needs no packing.

    Each text is reversed within its own length, so both directions meet the padding only after the last word.
    """

    def __init__(self, inputs: int, hidden: int, layers: int = 1, dropout: float = 0.0) -> None:
        super().__init__()
        sizes = [inputs] + [2 * hidden] * (layers - 1)
        self.onward = nn.ModuleList(nn.LSTM(size, hidden, batch_first=True) for size in sizes)
        self.backward = nn.ModuleList(nn.LSTM(size, hidden, batch_first=True) for size in sizes)
        self.dropout = nn.Dropout(dropout)

    def forward(self, states: Tensor, lengths: Tensor) -> Tensor:
        """Map [texts, time, inputs] to [texts, time, 2 * hidden], which is meaningless at the padding."""
        for layer, (onward, backward) in enumerate(zip(self.onward, self.backward, strict=True)):
            if layer > 0:
                states = self.dropout(states)
            if torch.is_autocast_enabled("cpu"):  # given float32, torch picks a kernel that only some CPUs have in bf16
                states = states.to(torch.get_autocast_dtype("cpu"))
            from_end, _ = backward(self.reverse(states, lengths))  # [texts, time, hidden]
            from_end = self.reverse(from_end, lengths)
            from_start, _ = onward(states)  # [texts, time, hidden]
            states = torch.cat([from_start, from_end], dim=2)
        return states

    def reverse(self, states: Tensor, lengths: Tensor) -> Tensor:
        """Return each text's real steps in the opposite order, with the padding still after them."""
        texts, time, _ = states.shape
        steps = torch.arange(time, device=states.device)
        mirrored = (lengths[:, None] - 1 - steps) % time  # [texts, time]
        starts = time * torch.arange(texts, device=states.device)  # [texts]
        rows = (starts[:, None] + mirrored).flatten()  # [texts * time]
        return states.flatten(0, 1).index_select(0, rows).view_as(states)
