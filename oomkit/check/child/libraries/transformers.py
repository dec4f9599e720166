"""transformers: in a plan, the loops of its Trainer and of `generate` are cut, and each epoch ends in an evaluation."""

from collections.abc import Iterator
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


def adapt_trainer(module: ModuleType, context: Context) -> None:
    if not (loops := context.loops).cut:
        return
    trainer_class = module.Trainer
    train, take, evaluate = trainer_class.train, trainer_class.get_batch_samples, trainer_class.evaluation_loop

    class Steering(_Steering, module.TrainerCallback):  # type: ignore[name-defined]
        pass

    @wraps(train)
    def trained(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        asked = trainer.args.gradient_accumulation_steps
        trainer.args.gradient_accumulation_steps = min(asked, MAX_ACCUMULATED)
        trainer.add_callback(steering := Steering(loops, asked))
        try:
            return pass_on(train, trainer, *args, **kwargs)
        finally:
            trainer.remove_callback(steering)
            trainer.args.gradient_accumulation_steps = asked

    def taken(trainer: Any, epoch: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        [steering] = [callback for callback in trainer.callback_handler.callbacks if isinstance(callback, Steering)]
        samples, items = pass_on(take, trainer, steering.batches_of(epoch), *args, **kwargs)
        trainer.control.should_epoch_stop |= not samples
        return samples, items

    def evaluated(trainer: Any, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        return pass_on(evaluate, trainer, Followed(dataloader, loops), *args, **kwargs)

    context.patches.set(trainer_class, "train", trained)
    context.patches.set(trainer_class, "get_batch_samples", taken)
    context.patches.set(trainer_class, "evaluation_loop", evaluated)


class _Steering:
    def __init__(self, loops: Loops, accumulated: int) -> None:
        self._loops, self._accumulated = loops, accumulated
        self._batches: Iterator[Any] | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, train_dataloader: Any, **_: Any) -> None:
        self._length, epochs = length_of(train_dataloader), state.num_train_epochs
        if args.max_steps > 0:
            total = args.max_steps * self._accumulated
            self._length = min(self._length or total, total)
            epochs = -(-total // self._length)
        self._epochs = self._loops.iterations(self._loops.monitor.locator.here(), epochs)
        next(self._epochs)

    def batches_of(self, epoch: Iterator[Any]) -> Iterator[Any]:
        self._batches = self._batches or iter(Followed(epoch, self._loops, self._length))
        return self._batches

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._batches = None
        control.should_evaluate |= args.eval_strategy != "no"
        control.should_save |= args.load_best_model_at_end
        control.should_training_stop |= next(self._epochs, "cut") == "cut"

    def on_train_end(self, *args: Any, **_: Any) -> None:
        del self._epochs


def adapt_generate(module: ModuleType, context: Context) -> None:
    """A plan's tokens mean nothing, so only their number ends a text."""
    if not (loops := context.loops).cut:
        return

    def is_done(criteria: Any, tokens: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        left = criteria.max_length and criteria.max_length - tokens.size(1)
        if not hasattr(criteria, "oomkit_iterations"):
            criteria.oomkit_iterations = loops.tokens(loops.monitor.locator.here(), left)
        done = next(criteria.oomkit_iterations, "cut") == "cut" or (left is not None and left <= 0)
        if done:
            del criteria.oomkit_iterations
        return torch.full((len(tokens),), done, device=tokens.device)

    context.patches.set(module.StoppingCriteriaList, "__call__", is_done)


def adapt_texts(module: ModuleType, context: Context) -> None:
    """Give the texts of a cut `generate` their greatest length, since a script may go on to train on them."""
    if not context.loops.cut:
        return
    generate, is_done = module.GenerationMixin.generate, module.StoppingCriteriaList.__call__
    stops: list[tuple[Any, int]] = []  # the criteria of the latest call, and the length of its prompts

    def noted(criteria: Any, tokens: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        if not stops or stops[0][0] is not criteria:
            stops[:] = [(criteria, tokens.size(1) - 1)]
        return is_done(criteria, tokens, *args, **kwargs)

    @wraps(generate)
    def generated(model: Any, *args: Any, **kwargs: Any) -> Any:
        stops.clear()
        result = pass_on(generate, model, *args, **kwargs)
        if not stops or not stops[0][0].max_length:
            return result
        criteria, prompt = stops.pop()
        if isinstance(result, torch.Tensor):
            return _lengthened(result, prompt, criteria)
        result["sequences"] = _lengthened(result.sequences, prompt, criteria)
        for name in {"scores", "logits"} & result.keys():
            missing = criteria.max_length - prompt - len(result[name])
            result[name] += tuple(torch.empty_like(result[name][-1]) for _ in range(missing))
        return result

    context.patches.set(module.StoppingCriteriaList, "__call__", noted)
    context.patches.set(module.GenerationMixin, "generate", generated)


def _lengthened(texts: torch.Tensor, prompt: int, criteria: Any) -> torch.Tensor:
    """Return the prompts, each followed by as many ordinary tokens as the criteria allow."""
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
