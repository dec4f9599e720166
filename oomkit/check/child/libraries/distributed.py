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
from oomkit.support.patches import pass_on, passes_through

_FIRST_RANK = {"RANK": "0", "LOCAL_RANK": "0", "GROUP_RANK": "0", "MASTER_ADDR": "localhost", "MASTER_PORT": "29500"}


def adapt(module: ModuleType, context: Context) -> None:
    if not context.pretend or not module.is_available():
        return
    patches, start = context.patches, module.init_process_group
    if context.nproc:
        sizes = dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(context.nproc))
        patches.set_variables(**_FIRST_RANK, **sizes)
        for devices in (torch.cuda, torch.accelerator):
            patches.set(devices, "device_count", lambda: context.nproc)

    def init_process_group(*args: Any, world_size: int = -1, **kwargs: Any) -> None:
        size = world_size if world_size > 0 else int(os.environ.get("WORLD_SIZE", 1))
        start("fake", rank=0, world_size=size, store=internals.fake_store())
        internals.draw_shards_locally(patches)
        patches.callback(lambda: module.is_initialized() and module.destroy_process_group())

    def gather_objects(gathered: list[Any], own: Any, *args: Any, **kwargs: Any) -> None:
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
    patches.set(nn.SyncBatchNorm, "forward", lambda layer, input: pass_on(nn.BatchNorm2d.forward, layer, input))
    patches.set(DistributedDataParallel, "__init__", partialmethod(_replicate, context.loops.monitor))
    patches.set(DistributedDataParallel, "forward", _forward)
    patches.set(nn.DataParallel, "__init__", _on_one_card)
    patches.set(nn.DataParallel, "forward", _forward)
    patches.set(DistributedDataParallel, "register_comm_hook", lambda *args: None)


def gradient_buckets(model: nn.Module, monitor: TraceController) -> list[Tensor]:
    """DDP sends gradients from buckets, which are a second copy of them."""
    buckets = [torch.empty_like(weight) for weight in model.parameters() if weight.requires_grad]
    monitor.count_as_gradients(buckets)
    return buckets


def _replicate(
    wrapper: Any, monitor: TraceController, module: nn.Module, device_ids: Any = None, *args: Any, **options: Any
) -> None:
    nn.Module.__init__(wrapper)
    wrapper.module, wrapper.device_ids, wrapper.device = module, device_ids, next(module.parameters()).device
    wrapper.require_backward_grad_sync = wrapper.require_forward_param_sync = True
    wrapper.find_unused_parameters = wrapper.static_graph = False
    wrapper.process_group = torch.distributed.group.WORLD
    wrapper.buckets = [] if options.get("gradient_as_bucket_view") else gradient_buckets(module, monitor)


def _on_one_card(wrapper: Any, module: nn.Module, *args: Any, **options: Any) -> None:
    nn.Module.__init__(wrapper)
    wrapper.module, wrapper.device_ids, wrapper.device = module.cuda(), [0], torch.device("cuda", 0)


@passes_through
def _forward(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    if wrapper.device_ids:
        args, kwargs = internals.tree_map_only(Tensor, lambda tensor: tensor.to(wrapper.device), (args, kwargs))
    return wrapper.module(*args, **kwargs)
