"""The base of every case's predictor."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from importlib import import_module
from typing import TYPE_CHECKING, Any, ClassVar, Self

import pyarrow as pa
import torch
from torch import nn

from oomkit.data.reader import ReadOptions
from oomkit.serving.requests import check_names, check_values, frame_as_file, options_of, prepare_for_forks
from oomkit.support.messages import InputError, unprefixed_keys

if TYPE_CHECKING:
    from oomkit.export import Portable

_READING = {"columns": None, "encoding": None, "header": False, "skip_bad": False}  # the options that every case takes


class Predictor(nn.Module):
    """Holds a trained model and answers requests. `oomkit.load` returns one, and threads may share it.

    A case's subclass has a method for each question, and `predictions` picks the one that a request asks.

    Args:
        model: the trained network.
        assets: what the model knows of its data, such as ids or an alphabet.
    """

    assets_type: ClassVar[type]
    reads_files: ClassVar[bool] = False  # whether a frame is needed as a file, as the input is not always a table
    answers_once = False  # the command sets it: what would make later requests quicker is then not worth preparing

    def __init__(self, model: nn.Module, assets: Any) -> None:
        super().__init__()
        self.model = model
        self.assets = assets
        self.data_settings: Mapping[str, Any] = {}  # the `data.*` of the run that it was loaded from
        prepare_for_forks()

    @classmethod
    def of(cls, task: Any) -> Self:
        """Return the predictor that shares a task's model."""
        return cls(task.model, task.assets)

    @classmethod
    def untrained(cls, assets: Any, model: Callable[..., nn.Module], settings: Mapping[str, Any]) -> Self:
        """Build the parts that a task with these `task.*` settings has, for a run's weights to be loaded into."""
        raise NotImplementedError

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)

    def predict(self, input: Any = None, **options: Any) -> pa.Table:
        """Answer a request. The input is a path, a frame or a list, and the options are those of the command."""
        with unprefixed_keys():
            blocks = list(self.predict_blocks(input, **options))
        return blocks[0] if len(blocks) == 1 else pa.concat_tables(blocks)

    @torch.no_grad()
    def predict_blocks(self, input: Any = None, **options: Any) -> Iterator[pa.Table]:
        """Yield what `predict` returns a block at a time, for outputs that are too large to hold."""
        own = options_of(type(self).predictions, 3) or {}
        options = _checked(options, own | _READING)
        reading = self.reading_of({name: options[name] for name in options.keys() & _READING})
        with frame_as_file(input) if self.reads_files else nullcontext(input) as source:
            yield from self.predictions(source, reading, **{name: options[name] for name in options.keys() & own})

    def reading_of(self, options: Mapping[str, Any]) -> ReadOptions:
        """Get ready for a request, and return how to read its input. The training file's settings fill in."""
        options = _checked(options, _READING)
        if self.model.training:
            self.eval()
        return ReadOptions(
            columns=options.get("columns"),
            encoding=options.get("encoding") or self.data_settings.get("encoding"),
            header=options.get("header"),
            prefix="",
            skip_bad=options.get("skip_bad", False),
            trained_columns=self.data_settings.get("columns"),
            is_predicting=True,
        )

    def predictions(self, input: Any, reading: ReadOptions) -> Iterator[pa.Table]:
        """Yield the answer to a request. A subclass's further arguments are the options that it takes."""
        raise NotImplementedError

    def portable(self) -> Portable:
        """Return the model as `oomkit export` takes it."""
        raise InputError(
            "This model has no export, as all that it has learnt is its vectors. Use predict export=vectors."
        )


def _checked(options: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that are set, and refuse a wrong name or value."""
    check_names(options, defaults)
    given = {name: value for name, value in options.items() if value is not None}
    check_values(given, defaults)
    return given


def predictor_type(package: str) -> type[Predictor]:
    """Return the class of a case's predictor, given the name of its `serve` package."""
    return import_module(f"{package}.predictor").Predictor
