"""The tracer as a Lightning callback."""

import math
from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from oomkit.memory.analysis.report import Report
from oomkit.memory.records.ledger import STEP, VALIDATION, WEIGHTS
from oomkit.memory.session import Trace
from oomkit.memory.tracing.batches import LARGER, Place, sizes_of
from oomkit.memory.tracing.growth import ITERATIONS_TO_SEE_GROWTH


class MemoryCallback(Callback):
    """Traces any Trainer's first steps, each step with a larger batch, and the first validation and test passes.

    It goes on while memory grows. Read `report` afterwards.

    Args:
        budget: A size such as "11GiB", or a number of bytes. While the callback traces, an allocation that would pass
            it raises `torch.OutOfMemoryError`.
        trace_all: Trace every step and every pass.
        within: An open `trace()` to work in, so that the building of the model is covered too. It has the budget.
    """

    def __init__(
        self, budget: str | int | None = None, *, trace_all: bool = False, within: Trace | None = None
    ) -> None:
        if within and budget is not None:
            raise ValueError("Give the budget to trace(), since the callback works within it.")
        self._trace = within or Trace(budget)
        self._owns_trace = within is None
        self._trace_all = trace_all or self._trace.storages.plan
        self._iterations = self._trace.iterations
        self._iterations.announced = True
        self._optimizer_steps = 0
        self._passes_seen: set[str] = set()  # "validation" and "test"
        self._largest: dict[Place, int] = {}  # each size of a batch, at its largest in a traced step

    @property
    def report(self) -> Report:
        """Return the report of all that has been traced so far."""
        return self._trace.report

    def _trace_if(self, wanted: bool) -> None:
        """Resume the trace if it is wanted or memory is growing, and pause it otherwise."""
        if wanted or self._trace_all or self._iterations.growth:
            self._trace.resume()
        else:
            self._iterations.skipped = True
            self._trace.pause()

    @property
    def _in_first_steps(self) -> bool:
        # The optimizer's state appears in its first step, and meets the activations in the one after.
        return self._iterations.traced[STEP] < ITERATIONS_TO_SEE_GROWTH or self._optimizer_steps < 2

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._owns_trace:
            self._trace.__enter__()
        if self._trace.running:
            for parameter in pl_module.parameters():
                self._trace.storages.add_parameter(parameter)
            self._trace.storages.label(list(pl_module.buffers()), WEIGHTS)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if not self._trace.storages.plan:  # whose tensors have no memory, and may be on a pretended GPU
            self._trace.pause()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._trace.__exit__(None, exception, None)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._optimizer_steps = 0  # a second fit has an optimizer of its own

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._trace_if(self._in_first_steps)
        if self._trace.running:
            self._iterations.enter("data")

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        sizes = dict(sizes_of(batch))
        is_larger = any(size > LARGER * self._largest.get(place, 0) for place, size in sizes.items())
        self._trace_if(self._in_first_steps or is_larger)
        if not self._trace.running:
            return
        if self._optimizer_steps:  # the same batch may need more once there is optimizer state
            for place, size in sizes.items():
                self._largest[place] = max(size, self._largest.get(place, 0))
        if self._iterations.skipped:
            self._iterations.later_steps += 1
        epochs = max(trainer.max_epochs or 0, 0)  # it is -1 for no limit
        self._set_length(STEP, trainer.num_training_batches * epochs)
        self._iterations.begin(STEP)

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        if self._trace.running:
            self._iterations.enter("backward")

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        self._optimizer_steps += 1
        if self._trace.running:
            self._iterations.enter("optimizer")

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._trace.running:
            self._iterations.enter("data")
            self._iterations.end()
            self._trace_if(self._in_first_steps)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        kind = "test" if trainer.testing else "validation"
        self._trace_if(kind not in self._passes_seen)
        if self._trace.running:
            self._iterations.enter("validation")
            batches = trainer.num_test_batches if trainer.testing else trainer.num_val_batches
            self._set_length(VALIDATION, sum(batches))
        if not trainer.sanity_checking:
            self._passes_seen.add(kind)

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._trace.running:
            self._iterations.begin(VALIDATION, batch_idx + 1)

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self._trace.running:
            self._iterations.end()

    on_test_start = on_validation_start
    on_test_batch_start = on_validation_batch_start
    on_test_batch_end = on_validation_batch_end

    def _set_length(self, loop: str, iterations: float) -> None:
        """Record a loop's length, unless it is known already: a plan cuts its loops short."""
        if self._iterations.totals[loop] is None and 0 < iterations < math.inf:
            self._iterations.totals[loop] = int(iterations)
