"""L-BFGS: made-up gradients end its search at once, so a plan gives it the full history that real ones may leave."""

from types import ModuleType
from typing import Any

from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from oomkit.check.child.libraries import Context


def adapt(module: ModuleType, context: Context) -> None:
    """Before each step of L-BFGS, allocate the entries that its history still lacks."""
    monitor = context.loops.monitor

    def fill_history(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if not isinstance(optimizer, module.LBFGS):
            return
        [group] = optimizer.param_groups
        first = group["params"][0]
        size = sum(weight.numel() for weight in group["params"])
        state = optimizer.state[first]
        monitor.guessed("how long L-BFGS searches")
        real_entries = len(state.get("old_dirs") or ())
        missing_entries = 0 if monitor.lowest else group["history_size"] - real_entries
        vectors = 2 * missing_entries  # each entry is a step and a change of the gradient
        planned = state.setdefault("planned_history", [])
        del planned[vectors:]
        planned += [first.new_empty(size) for _ in range(vectors - len(planned))]
        monitor.count_as_state(planned)
        context.advice["adafactor"] = "lower L-BFGS's history_size, as each entry is two copies of the weights"

    if context.loops.cut:
        context.patches.enter_context(register_optimizer_step_pre_hook(fill_history))
