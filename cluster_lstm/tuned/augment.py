"""Time warping (Um et al., 2017) and mixup (Zhang et al., 2018), for [batch, time, features] with zeros as padding.

Whether warping suits the data is judged by nearest neighbours, much as Ratanamahatana and Keogh (2004) learn a window
for dynamic time warping.
"""

import math

import torch
from torch import Tensor

from cluster_lstm.model import real_steps, to_device

_KNOTS = 4  # a warp moves this many evenly spaced steps at random, and those between them follow
_EXAMPLES, _COPIES = 500, 16  # that `warping_helps` searches; more examples would leave it fewer errors to compare


def warp(inputs: Tensor, lengths: Tensor, share: float) -> Tensor:
    """Speed each sequence up and slow it down at random. No step moves by more than this share of the length."""
    lengths = to_device(lengths, inputs.device)
    reach = share * lengths  # [batch]
    steps = torch.arange(inputs.size(1), device=inputs.device).expand(len(inputs), -1)  # [batch, time]
    knots = reach[:, None, None] * inputs.new_empty(len(inputs), _KNOTS, 1).uniform_(-1, 1)
    offsets = _interpolate(knots, _progress(lengths, inputs.size(1)) * (_KNOTS - 1))[..., 0]  # [batch, time]
    times = (steps + offsets).clamp(min=0).minimum(lengths[:, None] - 1)
    return _interpolate(inputs, times) * real_steps(lengths, inputs.size(1))[..., None]


def warping_helps(inputs: Tensor, classes: Tensor, share: float) -> bool:
    """Tell whether the nearest other sequence clearly has the right class more often, once warped copies count too.

    It does not where the class lies in the exact time of an event. `inputs` has no padding, and is in random order.
    """
    queries = inputs.flatten(1)
    examples = inputs[:_EXAMPLES]
    lengths = torch.full((len(examples),), inputs.size(1))
    distances = torch.cdist(queries, examples.flatten(1)).fill_diagonal_(torch.inf)  # [sequences, examples]
    right_before = classes[distances.argmin(dim=1)] == classes
    for _ in range(_COPIES):
        to_copies = torch.cdist(queries, warp(examples, lengths, share).flatten(1))
        distances = distances.minimum(to_copies.fill_diagonal_(torch.inf))
    right_after = classes[distances.argmin(dim=1)] == classes
    gained = int((right_after & ~right_before).sum())
    lost = int((right_before & ~right_after).sum())
    return gained - lost > 2 * math.sqrt(gained + lost)  # McNemar's test, at two standard deviations


def mix(inputs: Tensor, lengths: Tensor, targets: Tensor, alpha: float) -> tuple[Tensor, Tensor]:
    """Blend each sequence and its [classes] of probabilities with those of the row before, stretched to its length."""
    shares = torch.distributions.Beta(alpha, alpha).sample((len(inputs), 1)).to(inputs.dtype)  # [batch, 1]
    shares, lengths = to_device(shares, inputs.device), to_device(lengths, inputs.device)
    shares = shares.minimum(1 - shares)  # the sequence that gives the length also gives the larger share
    times = _progress(lengths, inputs.size(1)) * (lengths.roll(1)[:, None] - 1)  # [batch, time]
    partners = _interpolate(inputs.roll(1, dims=0), times) * real_steps(lengths, inputs.size(1))[..., None]
    return inputs.lerp(partners, shares[..., None]), targets.lerp(targets.roll(1, dims=0), shares)


def _progress(lengths: Tensor, time: int) -> Tensor:
    """Return [batch, time], from 0 at a sequence's first step to 1 at its last and on the padding."""
    steps = torch.arange(time, device=lengths.device)
    return (steps / (lengths[:, None] - 1).clamp(min=1)).clamp(max=1)


def _interpolate(values: Tensor, times: Tensor) -> Tensor:
    """Read [batch, steps, features] at the fractional steps [batch, time]."""
    rows = torch.arange(len(values), device=values.device)[:, None]
    before, after = values[rows, times.floor().long()], values[rows, times.ceil().long()]
    return before.lerp(after, times.frac()[..., None].to(values.dtype))
