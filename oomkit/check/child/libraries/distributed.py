"""torch.distributed: the program is the first rank of its job, and the others are pretended."""

import os
from collections.abc import Callable
from functools import partialmethod
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from oomkit.check.child.libraries import Context
from oomkit.check.child.monitor import TraceController
from oomkit.memory import internals
from oomkit.support.patches import Patches, pass_on, passes_through

_FIRST_RANK = {"RANK": "0", "LOCAL_RANK": "0", "GROUP_RANK": "0", "MASTER_ADDR": "localhost", "MASTER_PORT": "29500"}


def adapt(module: ModuleType, context: Context) -> None:
    if not context.pretend or not module.is_available():
        return
    if context.nproc:
        _pretend_torchrun(context.patches, context.nproc)
    _pretend_process_group(context.patches, module)
    _pretend_replicas(context.patches, context.loops.monitor)


def _pretend_torchrun(patches: Patches, nproc: int) -> None:
    patches.set_variables(**_FIRST_RANK, WORLD_SIZE=str(nproc), LOCAL_WORLD_SIZE=str(nproc))
    for devices in (torch.cuda, torch.accelerator):
        patches.set(devices, "device_count", lambda: nproc)


def _pretend_process_group(patches: Patches, module: ModuleType) -> None:
    """Give the script a group whose collectives do nothing, and in which it is the only real process."""
    start = module.init_process_group

    def init_process_group(*args: Any, world_size: int = -1, **kwargs: Any) -> None:
        size = world_size if world_size > 0 else int(os.environ.get("WORLD_SIZE", 1))
        start("fake", rank=0, world_size=size, store=internals.fake_store())
        internals.draw_shards_locally(patches)
        patches.callback(end_process_group)

    def end_process_group() -> None:
        if module.is_initialized():
            module.destroy_process_group()

    def gather_objects(gathered: list[object], own: object, *args: Any, **kwargs: Any) -> None:
        gathered[:] = [own] * len(gathered)

    @passes_through
    def spawn(fn: Callable[..., Any], args: Any = (), *rest: Any, **kwargs: Any) -> None:
        fn(0, *args)

    patches.set(module, "init_process_group", init_process_group)
    patches.set(module.device_mesh, "init_process_group", init_process_group)
    patches.set(module, "is_nccl_available", lambda: True)
    patches.set(module, "all_gather_object", gather_objects)
    patches.set(module, "broadcast_object_list", lambda *args, **kwargs: None)
    patches.set(module, "barrier", lambda *args, **kwargs: None)
    patches.set(torch.multiprocessing, "spawn", spawn)


def _pretend_replicas(patches: Patches, monitor: TraceController) -> None:
    """Make the modules that span several cards run on one."""
    patches.set(nn.SyncBatchNorm, "forward", lambda layer, input: pass_on(nn.BatchNorm2d.forward, layer, input))
    patches.set(DistributedDataParallel, "__init__", partialmethod(_replicate, monitor))
    patches.set(DistributedDataParallel, "forward", _forward)
    patches.set(DistributedDataParallel, "register_comm_hook", lambda *args: None)
    patches.set(nn.DataParallel, "__init__", _on_one_card)
    patches.set(nn.DataParallel, "forward", _forward)


def gradient_buckets(model: nn.Module, monitor: TraceController) -> list[Tensor]:
    """Allocate the buckets from which DDP sends gradients. They are a second copy of those."""
    buckets = [torch.empty_like(weight) for weight in model.parameters() if weight.requires_grad]
    monitor.count_as_gradients(buckets)
    return buckets


def _replicate(
    wrapper: Any, monitor: TraceController, module: nn.Module, device_ids: Any = None, *args: Any, **options: Any
) -> None:
    """Stand in for DDP's constructor, with the attributes that libraries read."""
    nn.Module.__init__(wrapper)
    wrapper.module = module
    wrapper.device_ids = device_ids
    wrapper.device = next(module.parameters()).device
    wrapper.require_backward_grad_sync = wrapper.require_forward_param_sync = True
    wrapper.find_unused_parameters = wrapper.static_graph = False
    wrapper.process_group = torch.distributed.group.WORLD
    wrapper.buckets = [] if options.get("gradient_as_bucket_view") else gradient_buckets(module, monitor)


def _on_one_card(wrapper: Any, module: nn.Module, *args: Any, **options: Any) -> None:
    """Stand in for DataParallel's constructor."""
    nn.Module.__init__(wrapper)
    wrapper.module = module.cuda()
    wrapper.device_ids = [0]
    wrapper.device = torch.device("cuda", 0)


@passes_through
def _forward(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    if wrapper.device_ids:
        args, kwargs = internals.tree_map_only(Tensor, lambda tensor: tensor.to(wrapper.device), (args, kwargs))
    return wrapper.module(*args, **kwargs)
