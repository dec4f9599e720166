"""transformers: in a plan, the loops of its Trainer and of `generate` are cut, and each epoch ends in an evaluation."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import wraps
from itertools import count
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F

from oomkit.check.child.libraries import MAX_ACCUMULATED, Context, Followed
from oomkit.check.child.loops.truncation import Loops, length_of
from oomkit.support.patches import pass_on

_FIRST_ORDINARY = 5  # the ids below it are padding and the like in most vocabularies
_END = object()  # of a followed loop


def adapt_trainer(module: ModuleType, context: Context) -> None:
    """Cut the Trainer's loops over epochs, steps and evaluation batches."""
    loops = context.loops
    if not loops.cut:
        return
    trainer_class = module.Trainer
    train = trainer_class.train
    take = trainer_class.get_batch_samples
    evaluate = trainer_class.evaluation_loop

    class EpochFollower(_EpochFollower, module.TrainerCallback):  # type: ignore[name-defined]
        pass

    @wraps(train)
    def trained(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        asked = trainer.args.gradient_accumulation_steps
        trainer.args.gradient_accumulation_steps = min(asked, MAX_ACCUMULATED)
        follower = EpochFollower(loops, asked)
        trainer.add_callback(follower)
        try:
            return pass_on(train, trainer, *args, **kwargs)
        finally:
            trainer.remove_callback(follower)
            trainer.args.gradient_accumulation_steps = asked

    def taken(trainer: Any, epoch: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        callbacks = trainer.callback_handler.callbacks
        [follower] = [callback for callback in callbacks if isinstance(callback, EpochFollower)]
        samples, items = pass_on(take, trainer, follower.batches_of(epoch), *args, **kwargs)
        trainer.control.should_epoch_stop |= not samples
        return samples, items

    def evaluated(trainer: Any, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        return pass_on(evaluate, trainer, Followed(dataloader, loops), *args, **kwargs)

    context.patches.set(trainer_class, "train", trained)
    context.patches.set(trainer_class, "get_batch_samples", taken)
    context.patches.set(trainer_class, "evaluation_loop", evaluated)


class _EpochFollower:
    """The body of a callback that follows a Trainer's epochs as a loop, and stops training where that is cut."""

    def __init__(self, loops: Loops, accumulated: int) -> None:
        self._loops = loops
        self._accumulated = accumulated
        self._batches: Iterator[Any] | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, train_dataloader: Any, **_: Any) -> None:
        self._length = length_of(train_dataloader)
        epochs = state.num_train_epochs
        if args.max_steps > 0:
            total = args.max_steps * self._accumulated
            self._length = min(self._length or total, total)
            epochs = math.ceil(total / self._length)
        self._epochs = self._loops.iterations(self._loops.monitor.locator.here(), epochs)
        next(self._epochs)

    def batches_of(self, epoch: Iterator[Any]) -> Iterator[Any]:
        if self._batches is None:
            self._batches = iter(Followed(epoch, self._loops, self._length))
        return self._batches

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._batches = None
        control.should_evaluate |= args.eval_strategy != "no"
        control.should_save |= args.load_best_model_at_end
        control.should_training_stop |= next(self._epochs, _END) is _END

    def on_train_end(self, *args: Any, **_: Any) -> None:
        del self._epochs


@dataclass
class _Decoding:
    """One loop of `generate` over tokens."""

    criteria: Any  # its `StoppingCriteriaList`
    prompt_length: int


def adapt_generate(module: ModuleType, context: Context) -> None:
    """Cut the loop of `generate`, and pad its texts to their greatest length, as a script may go on to train on them.

    A plan's tokens mean nothing, so only their number ends a text.
    """
    loops = context.loops
    if not loops.cut:
        return
    generate = module.GenerationMixin.generate
    latest: _Decoding | None = None

    def is_done(criteria: Any, tokens: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        nonlocal latest
        if latest is None or latest.criteria is not criteria:
            latest = _Decoding(criteria, prompt_length=tokens.size(1) - 1)
        done = _advance(criteria, tokens.size(1), loops)
        return torch.full((len(tokens),), done, device=tokens.device)

    @wraps(generate)
    def generated(model: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        nonlocal latest
        latest = None
        result = pass_on(generate, model, *args, **kwargs)
        if latest is None or not latest.criteria.max_length:
            return result
        decoding = latest
        latest = None
        return _at_full_length(result, decoding)

    context.patches.set(module.StoppingCriteriaList, "__call__", is_done)
    context.patches.set(module.GenerationMixin, "generate", generated)


def _advance(criteria: Any, length: int, loops: Loops) -> bool:
    """Count one token in the loop that these criteria belong to. Return whether that is cut, or its texts are full."""
    left = None if criteria.max_length is None else criteria.max_length - length
    if not hasattr(criteria, "oomkit_iterations"):
        criteria.oomkit_iterations = loops.tokens(loops.monitor.locator.here(), left)
    is_cut = next(criteria.oomkit_iterations, _END) is _END
    is_full = left is not None and left <= 0
    if is_cut or is_full:
        del criteria.oomkit_iterations  # which closes the loop
    return is_cut or is_full


def _at_full_length(result: Any, decoding: _Decoding) -> Any:
    """Pad what `generate` returns: a tensor of texts, or a record that may also have each token's scores."""
    if isinstance(result, torch.Tensor):
        return _lengthened(result, decoding)
    result["sequences"] = _lengthened(result.sequences, decoding)
    new_tokens = decoding.criteria.max_length - decoding.prompt_length
    for name in {"scores", "logits"} & result.keys():
        missing = new_tokens - len(result[name])
        result[name] += tuple(torch.empty_like(result[name][-1]) for _ in range(missing))
    return result


def _lengthened(texts: torch.Tensor, decoding: _Decoding) -> torch.Tensor:
    """Return the prompts, each followed by as many ordinary tokens as the criteria allow."""
    criteria = decoding.criteria
    prompt = decoding.prompt_length
    ends = {int(token) for criterion in criteria for token in getattr(criterion, "eos_token_id", ())}
    ordinary = next(token for token in count(_FIRST_ORDINARY) if token not in ends)
    return F.pad(texts[:, :prompt], (0, criteria.max_length - prompt), value=ordinary)


def adapt_layers(module: ModuleType, context: Context) -> None:
    """Notice gradient checkpointing that is switched on, but does nothing since the model is in eval mode."""
    layer_class = module.GradientCheckpointingLayer
    call = layer_class.__call__

    def called(layer: Any, *args: Any, **kwargs: Any) -> Any:
        if layer.gradient_checkpointing and not layer.training and torch.is_grad_enabled():
            context.advice["checkpointing"] = (
                "call model.train(): gradient checkpointing is on, but only acts in that mode"
            )
        return pass_on(call, layer, *args, **kwargs)

    context.patches.set(layer_class, "__call__", called)
