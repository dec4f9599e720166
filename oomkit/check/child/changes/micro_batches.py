"""`micro_batches`: a model holds the activations of only a part of its batch at a time.

transformers' Trainer does that by its own settings. Any other loop cannot be split from outside, so each call of its
model is: the parts run under checkpoints, and the loss sees their joined outputs.
"""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from oomkit.check.child.changes.change import Call, Change, around_models
from oomkit.check.child.script import TRANSFORMERS
from oomkit.memory.internals import tree_flatten, tree_map_only
from oomkit.memory.records.operators import tensors_in
from oomkit.support.patches import Patches, after_import, pass_on, passes_through

_PARTS = 8


class MicroBatches(Change):
    """Splits each batch into up to eight parts."""

    def install(self, patches: Patches) -> None:
        self._has_trainer = False
        after_import(patches, {TRANSFORMERS.module: lambda module: self._set_for_trainer(patches, module)})
        around_models(patches, self._call)

    def _set_for_trainer(self, patches: Patches, module: ModuleType) -> None:
        finish = module.TrainingArguments.__post_init__

        def finished(arguments: Any) -> None:
            self._has_trainer, size = True, arguments.per_device_train_batch_size
            parts = max(count for count in range(1, _PARTS + 1) if size % count == 0)
            # A loss over the batch's other samples, as sentence-transformers has them, would lose its negatives.
            if parts > 1 and not type(arguments).__module__.startswith("sentence_transformers"):
                smaller = size // parts, arguments.gradient_accumulation_steps * parts
                edit = "pass `per_device_train_batch_size={}, gradient_accumulation_steps={}` to {}"
                self._edits[self.script.here()] = edit.format(*smaller, type(arguments).__name__)
                if self.applied:
                    arguments.per_device_train_batch_size, arguments.gradient_accumulation_steps = smaller
            pass_on(finish, arguments)

        patches.set(module.TrainingArguments, "__post_init__", finished)

    @passes_through
    def _call(self, call: Call, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        sizes = {len(tensor) if tensor.ndim else 0 for tensor in tensors_in([args, kwargs])}
        size = sizes.pop() if len(sizes) == 1 else 0
        if self._has_trainer or size < 2 or not torch.is_grad_enabled() or not _is_per_sample(model):
            return call(model, *args, **kwargs)
        if not self.applied:
            result = call(model, *args, **kwargs)
            if _can_join(result, size, kwargs):
                self._note(size)
            return result
        step, results, counts = -(-size // _PARTS), [], []
        for start in range(0, size, step):
            part, options = tree_map_only(Tensor, lambda tensor: tensor[start : start + step], (args, kwargs))  # noqa: B023
            results.append(checkpoint(call, model, *part, **options, use_reentrant=False))
            counts.append(_labels_in(model, options))
            if not start and not _can_join(results[0], step, kwargs):
                return call(model, *args, **kwargs)
        self._note(size)
        leaves, layouts = zip(*map(tree_flatten, results), strict=True)
        return layouts[0].unflatten([_joined(parts, counts) for parts in zip(*leaves, strict=True)])

    def _note(self, size: int) -> None:
        step = -(-size // _PARTS)
        parts = -(-size // step)
        if setting := self.script.setting("accumulation"):
            self._edits[setting.site] = (
                f"use batches of {step}, and multiply `{setting.text}` of {setting.owner} by {parts}"
            )
        else:
            self._edits[self.script.here()] = (
                f"use batches of {step}, divide each loss by {parts}, and step the optimizer once in {parts} batches"
            )


def _is_per_sample(model: nn.Module) -> bool:
    """Tell whether nothing shows that the samples meet, or that the first dimension is not theirs."""
    return not any(
        (hasattr(layer, "running_mean") and layer.training) or getattr(layer, "batch_first", True) is False
        for layer in model.modules()
    )


def _can_join(result: Any, size: int, options: dict[str, Any]) -> bool:
    """Tell whether each tensor has a row for each sample, or is the mean loss of a transformers model."""
    tensors = [leaf for leaf in tree_flatten(result)[0] if isinstance(leaf, Tensor)]
    return bool(tensors) and all(len(one) == size if one.ndim else "labels" in options for one in tensors)


def _labels_in(model: nn.Module, options: dict[str, Any]) -> Tensor | None:
    if not isinstance(labels := options.get("labels"), Tensor):
        return None
    shifts = labels.ndim == 2 and any("CausalLM" in str(getattr(layer, "loss_type", "")) for layer in model.modules())
    return (labels[:, 1:] if shifts else labels).ne(-100).sum()


def _joined(parts: tuple[Any, ...], counts: list[Any]) -> Any:
    if not isinstance(parts[0], Tensor):
        return parts[0]
    if parts[0].ndim:
        return torch.cat(parts)
    return sum(torch.where(count > 0, part, 0) * count for part, count in zip(parts, counts, strict=True)) / sum(counts)
