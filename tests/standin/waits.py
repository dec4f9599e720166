"""The operations in which the host would wait for a card, as `torch.cuda.set_sync_debug_mode` reports them.

These are the waits that follow from an operation's arguments. A real kernel may have more inside it.
"""

import torch

WAITS = []  # the name of each, as it happens

# They return a Python value, or a tensor whose size depends on values.
_ALWAYS = {
    "_local_scalar_dense",
    "equal",
    "nonzero",
    "masked_select",
    "bincount",
    "_unique2",
    "unique_dim",
    "unique_consecutive",
    "_coalesce",
}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}


def note(name, args, kwargs):
    if name in _ALWAYS or (name == "repeat_interleave" and kwargs.get("output_size") is None):
        WAITS.append(name)
    elif name in INDEXING and any(index is not None and index.dtype == torch.bool for index in args[1]):
        WAITS.append("boolean mask")
    elif name == "copy_" and args[0].is_cpu != args[1].is_cpu:
        non_blocking = len(args) > 2 and args[2]
        if args[0].is_cpu:
            WAITS.append("copy to host")
        elif not non_blocking:
            WAITS.append("blocking copy to device")
