"""accelerate: in a plan, `accumulate` steps after two batches, however many the program asks for."""

from types import ModuleType

from oomkit.check.child.libraries import MAX_ACCUMULATED, Context


def adapt(module: ModuleType, context: Context) -> None:
    if not context.loops.cut:
        return
    steps_asked_for = module.GradientState.num_steps.fget

    def num_steps(state: object) -> int:
        return min(steps_asked_for(state), MAX_ACCUMULATED)

    context.patches.set(module.GradientState, "num_steps", property(num_steps))
