"""Row-wise Adagrad for factored.py's bags."""

from typing import Any

from torch import Tensor

from oomkit.training.optim import restore_precision
from recsys_dssm.fix import RowwiseAdagrad
from recsys_dssm.tuned import kernels
from recsys_dssm.tuned.factored import concatenate, pending


class FactoredAdagrad(RowwiseAdagrad):
    """Takes fix.py's step from a gradient's factors, in a compiled loop. It trains plain sparse tables too."""

    takes_factors = True

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        for group in self.param_groups:
            for weight in group["params"]:
                pending(weight).clear()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        restore_precision(self, state_dict)

    def _update(self, table: Tensor, squares: Tensor, lr: float, eps: float) -> None:
        super()._update(table, squares, lr, eps)
        if parts := pending(table):
            kernels.update(table.detach(), squares, *concatenate(parts), lr, eps)
