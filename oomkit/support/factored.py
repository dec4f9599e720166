"""Tables whose gradient is never written out, and which the framework must therefore clip and average itself."""

from torch import Tensor, nn


class FactoredTable(nn.Module):
    """A table that keeps its gradient in a compact form of its own. `weight.grad` stays None.

    Only an optimizer with `takes_factors = True` can train it.
    """

    weight: nn.Parameter
    sparse = True

    def gradient_rows(self) -> list[Tensor]:
        """Return the gradient's distinct rows, for clipping. Changing them in place changes the next update."""
        raise NotImplementedError

    def average_over_processes(self) -> None:
        """Do DDP's part, for a gradient that DDP cannot see."""


def factored_tables(module: nn.Module) -> dict[str, FactoredTable]:
    """Return a module's factored tables, by their weight's name in its state."""
    return {f"{name}.weight": one for name, one in module.named_modules() if isinstance(one, FactoredTable)}
