"""The original's validation (as we assume it) summed loss tensors with gradients on, and kept 0.3 GiB a batch.

A loss holds every activation behind it until its backward pass, and in validation that never comes. The cure is a pass
under `torch.no_grad` that keeps plain numbers. The original also told CTC (Graves and colleagues, 2006) that every
label is as long as the longest; here it gets the true lengths.

    log_probs, frames = model(images, widths)  # [batch, time, classes], and each image's own number of frames
    ctc_loss(log_probs, frames, targets, lengths).mean().backward()
    print(validate(model, ([tensor.to(device) for tensor in batch] for batch in loader)))

Plain torch: copy this file and it works.
"""

from collections.abc import Callable, Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

BLANK = 0


def ctc_loss(log_probs: Tensor, frames: Tensor, targets: Tensor, lengths: Tensor) -> Tensor:
    """Return the negative log-likelihood of each text in `targets` [batch, longest], whatever it is padded with.

    A text needs one frame a symbol, and one more between equal neighbours. With fewer, its loss is infinite:
    `zero_infinity` would hide that the sample is never learnt.
    """
    time_first = log_probs.transpose(0, 1)  # [time, batch, classes]
    if log_probs.is_mps:  # Apple's GPUs have no CTC before torch 2.14
        time_first = time_first.cpu()
    # As lists, since CUDA refuses lengths that are tensors on the host while a dispatch mode, such as a tracer, is on.
    losses = F.ctc_loss(time_first, targets, frames.tolist(), lengths.tolist(), BLANK, "none")  # type: ignore[arg-type]
    return losses.to(log_probs.device)


@torch.no_grad()
def validation_step(
    model: nn.Module,
    images: Tensor,
    widths: Tensor,
    targets: Tensor,
    lengths: Tensor,
    loss: Callable[..., Tensor] = ctc_loss,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return each line's loss per symbol, and the model's outputs to decode. None of them has a graph."""
    log_probs, frames = model(images, widths)  # [batch, time, classes], [batch]
    losses = loss(log_probs, frames, targets, lengths) / lengths.clamp(min=1).to(log_probs.device)  # [batch]
    return losses, log_probs, frames


def validate(model: nn.Module, batches: Iterable[Sequence[Tensor]]) -> float:
    """Return the mean loss over batches of images, widths, targets and lengths, in the memory of one batch.

    This is for a loop of your own. Lightning's Trainer sets the mode and runs the loop, so it needs only the step.
    """
    modes = {module: module.training for module in model.modules()}
    model.eval()  # stops dropout, but not the recording of graphs
    total = 0.0
    count = 0
    try:
        for images, widths, targets, lengths in batches:
            losses, _, _ = validation_step(model, images, widths, targets, lengths)
            total += losses.sum().item()  # a float holds no graph, and nothing on the device
            count += len(losses)
    finally:
        for module, training in modes.items():
            module.training = training
    if not count:
        raise ValueError("There are no batches to validate on. An iterator gives its batches only once.")
    return total / count
