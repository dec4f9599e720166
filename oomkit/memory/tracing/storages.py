"""Which storage is which allocation, on which side it lies, and whether one more would pass the budget."""

import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from oomkit.memory import internals
from oomkit.memory.internals import base_of, storage_key
from oomkit.memory.records.host import HostMemory
from oomkit.memory.records.ledger import GRADIENTS, STATE, WEIGHTS, Allocation, Ledger, Snapshot
from oomkit.memory.records.modules import Modules
from oomkit.memory.records.operators import dense_parts, is_wrapper, tensors_in
from oomkit.memory.records.sites import Locator, layer_being_built, says_frozen
from oomkit.memory.tracing import lineage
from oomkit.support.units import format_bytes


class Call(threading.local):
    """What the torch function under way says of its results, on a pretended GPU."""

    to_device: bool | None = None  # None if it names no side
    arguments: Any = ()  # the tensors that it makes from nothing go where these are


class Storages:
    """Everything counts until a tensor appears on a device. From then on only the device's memory does."""

    def __init__(self, budget: int | None, plan: bool, locator: Locator) -> None:
        self.ledger, self.locator, self.plan = Ledger(plan), locator, plan
        self.host, self.modules = HostMemory(), Modules()
        self.before_device: Callable[[], None] = lambda: None  # called as a device comes into use
        self.budget = budget
        self.own_limit: int | None = None  # that the program has set on its allocator
        self.cap: int | None = None  # the machine's free memory
        self.overflow: Snapshot | None = None  # where the budget or the cap was first passed
        self.capped = False
        self.has_device = False
        self.expects_device = False  # then what the set-up makes on the host is not refused
        self.pretending = False  # a pretended GPU: its tensors are on the CPU, and known by their descent
        self.literals_on_device = False  # as under `torch.set_default_tensor_type`
        self.differentiates_inputs = False  # as a physics-informed net does, so that its evaluation needs a graph
        self.call = Call()
        self._allocations: dict[int, tuple[Allocation, weakref.ref[Any]]] = {}
        self._unsettled: dict[int, Allocation] = {}
        self._fused: dict[int, Allocation] = {}  # results that a compiler need not have written to memory
        self._parameters = WeakIdKeyDictionary()

    def allocation_of(self, tensor: Tensor) -> Allocation | None:
        entry = self._allocations.get(storage_key(tensor))
        return entry[0] if entry else None

    def allocations_of(self, value: Any) -> list[Allocation]:
        """Return the allocations of all the tensors in a nest of lists and dicts."""
        with internals.no_function_modes():
            return list(filter(None, map(self.allocation_of, dense_parts(tensors_in(value)))))

    def counts(self, tensor: Tensor) -> bool:
        return any(allocation.counted for allocation in self.allocations_of(tensor))

    def on_device(self, tensor: Tensor) -> bool:
        return self.has_device and self.counts(tensor)

    def use_device(self) -> None:
        if not self.has_device:
            self.has_device = True
            self.before_device()
            for allocation in list(self.ledger.live):
                self.host.add(allocation, allocation.bytes)
            self.ledger.forget_host()
            self.overflow = None

    def result_counts(self, device: torch.device, inputs: list[Allocation]) -> bool:
        """Tell whether an operation's result goes to the memory that is counted."""
        if device.type != "cpu" or self.call.to_device:
            self.use_device()
            if device.type != "cpu":
                self.cap = None  # a real device raises its own error
            return True
        if not self.has_device:
            return True
        if self.call.to_device is None and self.pretending:
            return any(allocation.counted for allocation in inputs or self.allocations_of(self.call.arguments))
        return False

    def label(self, tensors: Any, owner: str) -> list[Allocation]:
        with internals.untraced():
            parts = dense_parts(tensors_in(tensors))
            allocations = [self.allocation_of(part) or self.adopt(part, refuse=False) for part in parts]
        for allocation in allocations:
            allocation.owner = owner
        return allocations

    def add_parameter(self, parameter: Tensor) -> None:
        self._parameters[parameter] = None
        with internals.no_function_modes():
            for allocation in self.label(parameter, WEIGHTS):
                allocation.trainable = parameter.requires_grad
                if parameter.layout == torch.strided and parameter.numel() * parameter.itemsize == allocation.bytes:
                    allocation.shape = tuple(parameter.shape)

    def label_model(self, optimizers: Any = ()) -> None:
        """Weights move and freeze, and gradients and optimizer state are only recognised once they are in place."""
        with internals.untraced():
            for group in (group for optimizer in optimizers for group in optimizer.param_groups):
                self._parameters.update((weight, None) for weight in group["params"])  # FSDP's shards pass no hook
            for parameter in list(self._parameters):
                self.add_parameter(parameter)
                self.label(parameter.grad, GRADIENTS)
            for optimizer in optimizers:
                self.label(list(optimizer.state.values()), STATE)

    def enter_module(self, module: nn.Module) -> None:
        if not (node := self.modules.node(module)).has_run:
            node.has_run = True
            if not self.modules.running:
                self.modules.attach_all(module)
            for parameter in module.parameters(recurse=False):  # some libraries put them in place past the hooks
                self.add_parameter(parameter)
                for allocation in self.allocations_of(parameter):
                    allocation.module = allocation.module or node
        self.modules.running.append(node)

    def find_leaves(self, arguments: list[Tensor]) -> None:
        """A program without modules trains plain tensors. In an evaluation, one is an input to differentiate."""
        for leaf in map(base_of, arguments):
            if self.ledger.phase == "validation" and leaf.requires_grad and leaf.is_leaf:
                self.differentiates_inputs |= not isinstance(leaf, nn.Parameter)
            if leaf.requires_grad and leaf.is_leaf and leaf not in self._parameters and leaf.layout == torch.strided:
                allocation = None if is_wrapper(leaf) else self.allocation_of(leaf)
                if isinstance(leaf, nn.Parameter) or (allocation and allocation.phase == "setup"):
                    self.add_parameter(leaf)

    def new_allocation(self, shape: Any, dtype: torch.dtype, size: int, counted: bool) -> Allocation:
        ledger, module = self.ledger, self.modules.running[-1] if self.modules.running else None
        return Allocation(
            size, tuple(shape), dtype, self.locator.here(), ledger.phase, ledger.iteration, counted, module
        )

    def adopt(self, tensor: Tensor, refuse: bool = True, literal: bool = False) -> Allocation:
        """Count a tensor that was made before tracing, while it was paused, or outside torch, as a `literal` is."""
        storage = tensor.untyped_storage()
        if tensor.is_cpu and not (literal and storage.resizable()):  # NumPy's memory is not, and stays on the host
            counted = not self.has_device
        else:
            counted = self.result_counts(tensor.device, [])
            counted |= self.literals_on_device and self.call.to_device is None
        allocation = self.new_allocation(tensor.shape, tensor.dtype, storage.nbytes(), counted)
        lineage.mark_outside_tensor(allocation, tensor)
        self.register(allocation, tensor, refuse)
        if isinstance(tensor, nn.Parameter) or isinstance(base_of(tensor), nn.Parameter):
            self.add_parameter(base_of(tensor))
        return allocation

    def register(
        self, allocation: Allocation, tensor: Tensor, refuse: bool = True, later: bool = False, fused: bool = False
    ) -> None:
        key = storage_key(tensor)
        self._release(key)  # if it was resized
        if fused:
            self._fused[key] = allocation
        elif later:
            self._unsettled[key] = allocation
        else:
            self._count(allocation, refuse)
        self._allocations[key] = allocation, weakref.ref(tensor.untyped_storage(), lambda _: self._release(key))

    def settle(self) -> None:
        """Count what was registered for `later`."""
        while self._unsettled:
            self._count(self._unsettled.popitem()[1], refuse=False)

    def materialise(self, tensors: list[Tensor]) -> None:
        """Count those of these tensors that were taken to be fused."""
        for tensor in tensors:
            if allocation := self._fused.pop(storage_key(tensor), None):
                self._count(allocation, refuse=False)

    def _count(self, allocation: Allocation, refuse: bool = True) -> None:
        if self.would_pass(allocation.bytes, allocation.counted):
            if self.plan:
                self.overflow = self.overflow or self.ledger.now(allocation)
            elif refuse:  # a size that could not be told ahead
                self.refuse([allocation])
        if not allocation.counted:
            self.host.add(allocation, allocation.bytes)
        self.ledger.add(allocation)

    def _release(self, key: int) -> None:
        if (entry := self._allocations.pop(key, None)) and not (
            self._unsettled.pop(key, None) or self._fused.pop(key, None)
        ):
            if not entry[0].counted:
                self.host.remove(entry[0])
            self.ledger.remove(entry[0])

    def would_pass(self, size: int, counted: bool) -> bool:
        counted &= self.has_device or not (self.expects_device and self.ledger.phase == "setup")
        over_budget = counted and self.budget is not None and self.ledger.bytes + size > self.budget
        return over_budget or (self.cap is not None and self.ledger.bytes + self.host.bytes + size > self.cap)

    def refuse(self, allocations: list[Allocation]) -> None:
        size = sum(allocation.bytes for allocation in allocations)
        if layer := layer_being_built():  # the weight is refused before it could be registered as one
            for allocation in allocations:
                allocation.owner, allocation.table = WEIGHTS, isinstance(layer, nn.Embedding | nn.EmbeddingBag)
                allocation.table |= "sparse" in vars(layer)  # as a bag of the user's own would say of its gradient
                allocation.module = self.modules.node(layer)
                allocation.trainable = not says_frozen(allocation.site)
        self.overflow = self.ledger.now(*allocations)
        self.capped = self.budget is None or self.overflow.bytes <= self.budget
        if self.capped:
            limit = f"the {format_bytes(self.cap or 0)} free on this machine"
        else:
            limit = f"the budget of {format_bytes(self.budget or 0)}"
        raise torch.OutOfMemoryError(
            f"Tried to allocate {format_bytes(size)} with {format_bytes(self.ledger.bytes)} of tensors alive, "
            f"which passes {limit}."
        )
