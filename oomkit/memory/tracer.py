"""The dispatch mode that sees every operation, counts the storages that it makes, and enforces the budget."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils.weak import WeakIdKeyDictionary

from oomkit.memory import lineage
from oomkit.memory.ledger import GRADIENTS, STATE, WEIGHTS, Block, Ledger, Snapshot
from oomkit.memory.operators import ELEMENTWISE_LOSSES, Operator, dense_parts, describe, tensors_in
from oomkit.memory.planner import Planner
from oomkit.memory.shapes import Shapes, most_pointwise_bytes, results_in
from oomkit.memory.sites import Locator, Site, layer_being_built, says_frozen
from oomkit.units import format_bytes

Observer = Callable[[Operator, list[Block], bool], None]
_MEAN = 1  # torch's number for that reduction; 0 is none


class Tracer(TorchDispatchMode):
    """Everything counts until a tensor appears on a device. From then on only the device's memory does."""

    def __init__(self, budget: int | None, cap: int | None, plan: bool, locator: Locator) -> None:
        super().__init__()
        self.ledger, self.locator = Ledger(), locator
        self.budget, self.cap = budget, cap  # the cap is the machine's free memory
        self.overflow: Snapshot | None = None  # where the budget or the cap was first passed
        self.capped = False
        self.doubts: dict[str, Site] = {}
        self.planner = Planner(self.block_of, self.doubt) if plan else None
        self.observer: Observer | None = None
        self.recorded_in_round: list[Block] = []  # blocks with a graph, made in validation
        self.has_device = False
        self.expects_device = False  # then what the set-up makes on the host is not refused
        self.simulating = False  # a pretended GPU: its tensors are on the CPU, and known by their descent
        self.outer_arguments: Any = ()  # of the torch function under way, which its inner factories follow
        self.simulated_device: bool | None = None  # where results go, while a pretended GPU is being addressed
        self._shapes = Shapes(self.planner.selected if self.planner else lambda mask: int(mask.count_nonzero()))
        self._blocks: dict[int, tuple[Block, weakref.ref[Any]]] = {}
        self._unsettled: dict[int, Block] = {}
        self._parameters = WeakIdKeyDictionary()
        self._host_bytes = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the default wraps each call for torch.compile, and imports all of it

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            return self._dispatch(func, args, kwargs or {})

    def _dispatch(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        op = describe(func)
        self.settle()
        if op.composite:
            with self:
                return func._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        if op.name in ELEMENTWISE_LOSSES and not op.in_place and (reduction := (*args, _MEAN)[2]):
            with self:
                return (torch.mean if reduction == _MEAN else torch.sum)(func(*args[:2], 0, *args[3:]))
        if op.view and op.name != "lift_fresh":
            return func(*args, **kwargs)
        arguments = tensors_in([*args, *kwargs.values()])
        if any(map(_is_wrapper, arguments)):
            return NotImplemented  # the subclass unwraps itself, and its plain tensors come back here
        tensors = dense_parts(arguments)
        inputs = [self.block_of(tensor) or self._adopt(tensor) for tensor in tensors]
        if op.view:
            return func(*args, **kwargs)
        recording = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in arguments)
        if recording:
            self._find_leaves(arguments)
        if self.observer:
            self.observer(op, inputs, recording)
        lineage.mark_inputs(op, tensors, inputs)

        if self.planner:
            self.planner.begin()
        expected = self._expect(op, args, kwargs, arguments)

        def new_block(shape: Any, dtype: torch.dtype, size: int, device: Any) -> Block:
            block = self._new_block(shape, dtype, size, self._on_device(device, inputs or self._outer_blocks()))
            block.graph = recording and block.phase != "backward"
            lineage.mark_result(block, op, tensors, inputs)
            return block

        # Autograd sums gradients in place, except under a dispatch mode. So such a sum counts once its terms are gone.
        accumulates = func is torch.ops.aten.add.Tensor and self.ledger.phase == "backward" and len(arguments) == 2
        if (
            expected is not None
            and not self.planner
            and not accumulates
            and (coming := [result for result in results_in(expected) if result.bytes])
        ):
            device = torch.device(kwargs.get("device") or (tensors[0].device if tensors else "cpu"))
            if device.type != "meta" and self._would_pass(
                sum(r.bytes for r in coming), self._on_device(device, inputs or self._outer_blocks())
            ):
                self._refuse([new_block(result.shape, result.dtype, result.bytes, device) for result in coming])
        result = self.planner.run(op, args, kwargs, inputs, expected) if self.planner else func(*args, **kwargs)

        unknown = bool(self.planner and (self.planner.skipped or any(block.unknown for block in inputs)))
        for tensor in dense_parts(tensors_in([result, *op.targets(args, kwargs)] if op.written else result)):
            block, size = self.block_of(tensor), tensor.untyped_storage().nbytes()
            if block is None or block.bytes != size:
                block = new_block(tensor.shape, tensor.dtype, size, tensor.device)
                block.tensor = weakref.ref(tensor) if block.graph else None
                self._register(block, tensor, later=accumulates)
            elif not op.in_place:
                continue
            block.unknown |= unknown and not (arguments and arguments[0].is_sparse and tensor.dtype == torch.int64)
        return result

    def _expect(self, op: Operator, args: Any, kwargs: dict[str, Any], arguments: list[Tensor]) -> Any:
        """The results that the operation will make, where it matters: a meta kernel can take a millisecond."""
        if (
            op.in_place
            and not op.name.startswith("resize")
            and not any(_is_empty(kwargs.get(n)) for _, n in op.written)
        ):
            return None
        if op.pointwise and not self.planner and not self._would_pass(most_pointwise_bytes(arguments), True):
            return None
        return self._shapes.expect(op, args, kwargs, arguments)

    def block_of(self, tensor: Tensor) -> Block | None:
        entry = self._blocks.get(tensor.untyped_storage()._cdata)
        return entry[0] if entry else None

    def doubt(self, reason: str) -> None:
        self.doubts.setdefault(reason, self.locator.here())

    def label(self, tensors: Any, owner: str) -> list[Block]:
        with _disable_current_modes():
            parts = dense_parts([tensor for tensor in tensors_in(tensors) if not _is_wrapper(tensor)])
            blocks = [self.block_of(part) or self._adopt(part, refuse=False) for part in parts]
        for block in blocks:
            block.owner = owner
        return blocks

    def add_parameter(self, parameter: Tensor) -> None:
        self._parameters[parameter] = None
        for block in self.label(parameter, WEIGHTS):
            block.trainable = parameter.requires_grad
            if parameter.layout == torch.strided and parameter.numel() * parameter.element_size() == block.bytes:
                block.shape = tuple(parameter.shape)

    def label_model(self, optimizers: Any = ()) -> None:
        """Weights move and freeze, and gradients and optimizer state are only recognised once they are in place."""
        for parameter in list(self._parameters):
            self.add_parameter(parameter)
            self.label(parameter.grad, GRADIENTS)
        for optimizer in optimizers:
            self.label(list(optimizer.state.values()), STATE)

    def use_device(self) -> None:
        if not self.has_device:
            self.has_device, self._host_bytes = True, self.ledger.bytes
            self.ledger.forget_host()
            self.overflow = None

    def _find_leaves(self, arguments: list[Tensor]) -> None:
        """A program without modules trains plain tensors."""
        for tensor in arguments:
            leaf = tensor if tensor._base is None else tensor._base
            if leaf.requires_grad and leaf.is_leaf and leaf not in self._parameters and leaf.layout == torch.strided:
                block = self.block_of(leaf)
                if isinstance(leaf, nn.Parameter) or (block and block.phase == "setup"):
                    self.add_parameter(leaf)

    def _outer_blocks(self) -> list[Block]:
        return list(filter(None, map(self.block_of, dense_parts(tensors_in(self.outer_arguments)))))

    def _on_device(self, device: torch.device, inputs: list[Block]) -> bool:
        if device.type != "cpu" or self.simulated_device:
            self.use_device()
            self.cap = self.cap if device.type == "cpu" else None  # a real device raises its own error
            return True
        if self.simulated_device is None:
            return not self.has_device or (self.simulating and any(block.counted for block in inputs))
        return not self.has_device

    def _new_block(self, shape: Any, dtype: torch.dtype, size: int, counted: bool) -> Block:
        return Block(size, tuple(shape), dtype, self.locator.here(), self.ledger.phase, self.ledger.round, counted)

    def _adopt(self, tensor: Tensor, refuse: bool = True) -> Block:
        """Count a tensor that was made before tracing, while it was paused, or outside torch."""
        size = tensor.untyped_storage().nbytes()
        block = self._new_block(tensor.shape, tensor.dtype, size, self._on_device(tensor.device, []))
        lineage.mark_outside_tensor(block, tensor)
        self._register(block, tensor, refuse)
        if isinstance(tensor, nn.Parameter) or isinstance(tensor._base, nn.Parameter):
            self.add_parameter(tensor if tensor._base is None else tensor._base)
        return block

    def _register(self, block: Block, tensor: Tensor, refuse: bool = True, later: bool = False) -> None:
        storage = tensor.untyped_storage()
        key = storage._cdata
        self._release(key)  # if it was resized
        if later:
            self._unsettled[key] = block
        else:
            self._count(block, refuse)
        block.hollow = block.unknown = bool(self.planner and key in self.planner.hollow)
        self._blocks[key] = block, weakref.ref(storage, lambda _: self._release(key))

    def settle(self) -> None:
        while self._unsettled:
            self._count(self._unsettled.popitem()[1], refuse=False)

    def _count(self, block: Block, refuse: bool = True) -> None:
        if self._would_pass(block.bytes, block.counted):
            if self.planner:
                self.overflow = self.overflow or self.ledger.now(block)
            elif refuse:  # a size that could not be told ahead
                self._refuse([block])
        self._host_bytes += 0 if block.counted else block.bytes
        self.ledger.add(block)
        if block.graph and block.phase == "validation" and block.counted:
            self.recorded_in_round.append(block)

    def _release(self, key: int) -> None:
        if (entry := self._blocks.pop(key, None)) and not self._unsettled.pop(key, None):
            self._host_bytes -= 0 if entry[0].counted else entry[0].bytes
            self.ledger.remove(entry[0])

    def _would_pass(self, size: int, counted: bool) -> bool:
        counted &= self.has_device or not (self.expects_device and self.ledger.phase == "setup")
        over_budget = counted and self.budget is not None and self.ledger.bytes + size > self.budget
        return over_budget or (self.cap is not None and self.ledger.bytes + self._host_bytes + size > self.cap)

    def _refuse(self, blocks: list[Block]) -> None:
        size = sum(block.bytes for block in blocks)
        if layer := layer_being_built():  # the weight is refused before it could be registered as one
            for block in blocks:
                block.owner, block.table = WEIGHTS, isinstance(layer, nn.Embedding | nn.EmbeddingBag)
                block.trainable = not says_frozen(block.site)
        self.overflow = self.ledger.now(*blocks)
        self.capped = self.budget is None or self.overflow.bytes <= self.budget
        limit = f"the {format_bytes(self.cap or 0)} free on this machine" if self.capped else "the budget"
        raise torch.OutOfMemoryError(
            f"Tried to allocate {format_bytes(size)} with {format_bytes(self.ledger.bytes)} of tensors alive, "
            f"which passes {limit}" + ("." if self.capped else f" of {format_bytes(self.budget or 0)}.")
        )


def _is_empty(out: Any) -> bool:
    """An empty `out=` tensor is resized to hold the result."""
    return isinstance(out, Tensor) and not out.numel()


def _is_wrapper(tensor: Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
