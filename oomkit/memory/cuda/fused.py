"""A kernel that only CUDA has, as one step of autograd: CUDA's memory, with values computed on the side."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from oomkit.memory.tracing.tracer import Tracer


class Kernel(Protocol):
    """A model of a fused kernel. `forward` and `backward` only allocate, in the order in which CUDA's code does."""

    @property
    def random(self) -> bool:
        """Tell whether it draws random numbers, which its backward pass must then draw again."""

    def forward(self, *inputs: Any) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """Return the outputs, and what is kept for the backward pass besides the inputs."""

    def backward(self, gradients: Sequence[Tensor], *inputs: Any) -> Sequence[Tensor | None]:
        """Return a gradient for each input."""

    def compute(self, *inputs: Any) -> Sequence[Tensor]:
        """Return the values of the outputs, in plain torch."""


def run_fused(tracer: Tracer, kernel: Kernel, *inputs: Tensor | None) -> tuple[Tensor, ...]:
    """Run a kernel as one operation of the trace and one node of the autograd graph, and return its outputs."""
    with tracer.as_one_operation([tensor for tensor in inputs if tensor is not None]):
        return _Fused.apply(tracer, kernel, *inputs)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tracer: Tracer, kernel: Kernel, *inputs: Tensor | None) -> tuple[Tensor, ...]:
        def compute() -> Sequence[Tensor]:
            if kernel.random:
                ctx.random_state = torch.get_rng_state()
            return kernel.compute(*inputs)

        outputs, kept = kernel.forward(*inputs)
        ctx.tracer = tracer
        ctx.kernel = kernel
        ctx.input_count = len(inputs)
        ctx.random_state = None
        tracer.fill(outputs, inputs, compute)
        ctx.save_for_backward(*inputs, *kept)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors[: ctx.input_count]
        wanted = ctx.needs_input_grad[2:]  # after the tracer and the kernel
        create_graph = torch.is_grad_enabled()  # the gradient will be differentiated in its turn

        def compute() -> list[Tensor | None]:
            """Compute the gradients' values, by running the plain-torch forward pass again."""
            leaves = [
                tensor.detach().requires_grad_() if want and not create_graph else tensor
                for tensor, want in zip(inputs, wanted, strict=True)
            ]
            with torch.enable_grad(), torch.random.fork_rng(devices=[], device_type="cpu"):
                if ctx.random_state is not None:
                    torch.set_rng_state(ctx.random_state)
                outputs = ctx.kernel.compute(*leaves)
            chosen = [leaf for leaf, want in zip(leaves, wanted, strict=True) if want]
            found = iter(torch.autograd.grad(outputs, chosen, gradients, create_graph=create_graph, allow_unused=True))
            return [next(found) if want else None for want in wanted]

        if create_graph:
            return None, None, *compute()
        results = ctx.kernel.backward(gradients, *inputs)
        ctx.tracer.fill(results, [*inputs, *gradients], compute)
        return None, None, *(result if want else None for result, want in zip(results, wanted, strict=True))
