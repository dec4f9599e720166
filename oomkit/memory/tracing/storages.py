"""The map from torch's storages to allocations: which are on the device, and whether one more would pass the budget."""

import threading
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from oomkit.memory import internals
from oomkit.memory.internals import base_of, storage_key
from oomkit.memory.records.host import HostMemory
from oomkit.memory.records.ledger import GRADIENTS, STATE, WEIGHTS, Allocation, Ledger, Snapshot, total_bytes
from oomkit.memory.records.modules import Modules
from oomkit.memory.records.operators import Args, dense_parts, is_wrapper, tensors_in
from oomkit.memory.records.sites import Locator, layer_being_built, line_freezes_weight
from oomkit.memory.tracing import lineage
from oomkit.support.units import format_bytes


class CurrentCall(threading.local):
    """Where the torch function under way puts its results, on a pretended GPU."""

    to_device: bool | None = None  # None if it names neither the device nor the host
    arguments: Args = ()  # the tensors that it makes from nothing go where these are


class Storages:
    """Keeps an allocation for each live storage, and holds their total to the budget.

    Everything counts until a tensor appears on a device. From then on only the device's memory does.
    """

    def __init__(self, budget: int | None, plan: bool, locator: Locator) -> None:
        self.plan = plan
        self.locator = locator
        self.ledger = Ledger(plan)
        self.host = HostMemory()
        self.modules = Modules()
        self.before_device: Callable[[], None] = lambda: None  # called as a device comes into use
        self.budget = budget
        self.own_limit: int | None = None  # that the program has set on its allocator
        self.cap: int | None = None  # the machine's free memory
        self.overflow: Snapshot | None = None  # where the budget or the cap was first passed
        self.capped = False  # whether it was the cap
        self.has_device = False
        self.expects_device = False  # then what the set-up makes on the host is not refused
        self.pretending = False  # a pretended GPU: its tensors are on the CPU, and known by their lineage
        self.literals_on_device = False  # as under `torch.set_default_tensor_type`
        self.differentiates_inputs = False  # as a physics-informed net does, so that its evaluation needs a graph
        self.call = CurrentCall()
        # These three are by `storage_key`.
        self._allocations: dict[int, tuple[Allocation, weakref.ref[torch.UntypedStorage]]] = {}
        self._deferred: dict[int, Allocation] = {}  # not counted until the next operation or phase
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
        """Tell whether a tensor is in the memory that is counted."""
        return any(allocation.counted for allocation in self.allocations_of(tensor))

    def on_device(self, tensor: Tensor) -> bool:
        return self.has_device and self.counts(tensor)

    def is_unbacked(self, tensor: Tensor) -> bool:
        return any(allocation.unbacked for allocation in self.allocations_of(tensor))

    def use_device(self) -> None:
        """Count only the device's memory from now on, and move all that is alive to the host's account."""
        if not self.has_device:
            self.has_device = True
            self.before_device()
            for allocation in list(self.ledger.live):
                self.host.add(allocation, allocation.bytes)
            self.ledger.forget_host()
            self.overflow = None

    def place_result(self, device: torch.device, inputs: list[Allocation]) -> bool:
        """Put the device into use if a result goes there. Return whether the result's memory is counted."""
        if device.type != "cpu" or self.call.to_device:
            self.use_device()
            if device.type != "cpu":
                self.cap = None  # a real device raises its own error
            return True
        if not self.has_device:
            return True
        if self.call.to_device is None and self.pretending:
            sources = inputs or self.allocations_of(self.call.arguments)
            return any(source.counted for source in sources)
        return False

    def label(self, tensors: Any, owner: str) -> list[Allocation]:
        """Set the owner of all the tensors in a nest of lists and dicts, and return their allocations."""
        with internals.untraced():
            allocations = self.find_or_adopt(dense_parts(tensors_in(tensors)), refuse=False)
        for allocation in allocations:
            allocation.owner = owner
        return allocations

    def add_parameter(self, parameter: Tensor) -> None:
        """Count a tensor as a weight, and watch it for gradients from now on."""
        self._parameters[parameter] = None
        with internals.no_function_modes():
            for allocation in self.label(parameter, WEIGHTS):
                allocation.trainable = parameter.requires_grad
                if parameter.layout == torch.strided and parameter.numel() * parameter.itemsize == allocation.bytes:
                    allocation.shape = tuple(parameter.shape)

    def label_model(self, optimizers: Collection[torch.optim.Optimizer]) -> None:
        """Label all weights, gradients and optimizer state anew.

        Weights move and freeze, and gradients and optimizer state are only recognised once they are in place.
        """
        with internals.untraced():
            for optimizer in optimizers:
                for group in optimizer.param_groups:
                    self._parameters.update((weight, None) for weight in group["params"])  # FSDP's shards pass no hook
            for parameter in list(self._parameters):
                self.add_parameter(parameter)
                self.label(parameter.grad, GRADIENTS)
            for optimizer in optimizers:
                self.label(list(optimizer.state.values()), STATE)

    def enter_module(self, module: nn.Module) -> None:
        """Note that a module's forward begins. At its first call, record its name and its weights."""
        node = self.modules.node(module)
        if not node.has_run:
            node.has_run = True
            if not self.modules.running:
                self.modules.attach_all(module)
            for parameter in module.parameters(recurse=False):  # some libraries put them in place past the hooks
                self.add_parameter(parameter)
                for allocation in self.allocations_of(parameter):
                    allocation.module = allocation.module or node
        self.modules.running.append(node)

    def find_leaves(self, arguments: list[Tensor]) -> None:
        """Look for new leaves of the autograd graph among an operation's arguments.

        A program without modules trains plain tensors. In an evaluation, one is an input to differentiate.
        """
        for leaf in map(base_of, arguments):
            if not (leaf.requires_grad and leaf.is_leaf):
                continue
            is_parameter = isinstance(leaf, nn.Parameter)
            if self.ledger.phase == "validation" and not is_parameter:
                self.differentiates_inputs = True
            if leaf in self._parameters or leaf.layout != torch.strided:
                continue
            allocation = None if is_wrapper(leaf) else self.allocation_of(leaf)
            if is_parameter or (allocation and allocation.phase == "setup"):
                self.add_parameter(leaf)

    def new_allocation(self, shape: Sequence[int], dtype: torch.dtype, size: int, counted: bool) -> Allocation:
        """Describe a storage that is being made now, by the running line and module. This does not count it."""
        ledger = self.ledger
        module = self.modules.running[-1] if self.modules.running else None
        site = self.locator.here()
        return Allocation(size, tuple(shape), dtype, site, ledger.phase, ledger.iteration, counted, module=module)

    def find_or_adopt(self, tensors: list[Tensor], refuse: bool = True, literal: bool = False) -> list[Allocation]:
        """Return the allocation of each strided tensor, and count those that are not known yet."""
        allocations = []
        for tensor in tensors:
            allocation = self.allocation_of(tensor)
            if allocation is None:
                allocation = self._adopt(tensor, refuse, literal)
            allocations.append(allocation)
        return allocations

    def _adopt(self, tensor: Tensor, refuse: bool, literal: bool) -> Allocation:
        """Count a tensor that was made before tracing, while it was paused, or outside torch, as a `literal` is."""
        storage = tensor.untyped_storage()
        may_move = literal and storage.resizable()  # NumPy's memory is not resizable, and stays on the host
        if tensor.is_cpu and not may_move:
            counted = not self.has_device
        else:
            counted = self.place_result(tensor.device, [])
            counted |= self.literals_on_device and self.call.to_device is None
        allocation = self.new_allocation(tensor.shape, tensor.dtype, storage.nbytes(), counted)
        allocation.base_shape = tuple(base_of(tensor).shape)
        lineage.mark_outside_tensor(allocation, tensor)
        self.register(allocation, tensor, refuse)
        if isinstance(tensor, nn.Parameter) or isinstance(base_of(tensor), nn.Parameter):
            self.add_parameter(base_of(tensor))
        return allocation

    def register(
        self, allocation: Allocation, tensor: Tensor, refuse: bool = True, deferred: bool = False, fused: bool = False
    ) -> None:
        """Tie an allocation to a tensor's storage until that is freed, and count it.

        Args:
            allocation: What to count.
            tensor: Any tensor on the storage.
            refuse: Whether to raise, outside a plan, if it passes the budget.
            deferred: Count it only at the next `count_deferred`.
            fused: Count it only if it is passed to `materialise`.
        """
        key = storage_key(tensor)
        self._release(key)  # if it was resized
        if fused:
            self._fused[key] = allocation
        elif deferred:
            self._deferred[key] = allocation
        else:
            self._count(allocation, refuse)
        self._allocations[key] = allocation, weakref.ref(tensor.untyped_storage(), lambda _: self._release(key))

    def count_deferred(self) -> None:
        """Count what was registered as `deferred`."""
        while self._deferred:
            _, allocation = self._deferred.popitem()
            self._count(allocation, refuse=False)

    def materialise(self, tensors: list[Tensor]) -> None:
        """Count those of these tensors that were taken to be fused."""
        for tensor in tensors:
            if allocation := self._fused.pop(storage_key(tensor), None):
                self._count(allocation, refuse=False)

    def _count(self, allocation: Allocation, refuse: bool) -> None:
        if self.would_pass(allocation.bytes, allocation.counted):
            if self.plan and not self.overflow:
                self.overflow = self.ledger.snapshot(allocation)
            elif refuse and not self.plan:  # a size that could not be told ahead
                self.refuse([allocation])
        if not allocation.counted:
            self.host.add(allocation, allocation.bytes)
        self.ledger.add(allocation)

    def _release(self, key: int) -> None:
        entry = self._allocations.pop(key, None)
        if entry is None:
            return
        allocation, _ = entry
        if key in self._deferred or key in self._fused:  # it was never counted
            self._deferred.pop(key, None)
            self._fused.pop(key, None)
            return
        if not allocation.counted:
            self.host.remove(allocation)
        self.ledger.remove(allocation)

    def would_pass(self, size: int, counted: bool) -> bool:
        """Tell whether so many more bytes would pass the budget, or the machine's free memory."""
        awaits_device = self.expects_device and not self.has_device and self.ledger.phase == "setup"
        if counted and not awaits_device and self.budget is not None and self.ledger.bytes + size > self.budget:
            return True
        return self.cap is not None and self.ledger.bytes + self.host.bytes + size > self.cap

    def refuse(self, allocations: list[Allocation]) -> NoReturn:
        """Record these allocations as the overflow, and raise `torch.OutOfMemoryError`."""
        layer = layer_being_built()
        if layer is not None:  # the weight is refused before it could be registered as one
            for allocation in allocations:
                self._label_refused_weight(allocation, layer)
        self.overflow = self.ledger.snapshot(*allocations)
        self.capped = self.budget is None or self.overflow.bytes <= self.budget
        if self.capped:
            limit = f"the {format_bytes(self.cap or 0)} free on this machine"
        else:
            limit = f"the budget of {format_bytes(self.budget or 0)}"
        size = format_bytes(total_bytes(allocations))
        raise torch.OutOfMemoryError(
            f"Tried to allocate {size} with {format_bytes(self.ledger.bytes)} of tensors alive, which passes {limit}."
        )

    def _label_refused_weight(self, allocation: Allocation, layer: nn.Module) -> None:
        allocation.owner = WEIGHTS
        # A bag of the user's own would have `sparse` too, to say that of its gradient.
        allocation.table = isinstance(layer, nn.Embedding | nn.EmbeddingBag) or "sparse" in vars(layer)
        allocation.module = self.modules.node(layer)
        allocation.trainable = not line_freezes_weight(allocation.site)
