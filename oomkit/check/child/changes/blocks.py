"""Finding what to checkpoint in a model. For N layers, pieces of about √N need the least (Chen et al., 2016)."""

import math
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

from torch import nn

_CONTAINERS = (nn.ModuleList, nn.ModuleDict)  # they cannot be called
_SHORTEST_CHAIN = 4  # layers; below this, the ends of the segments are all that there is to keep


def find_pieces(model: nn.Module) -> tuple[list[nn.Module], list[nn.Sequential]]:
    """Return the model's repeated blocks, and its long chains of plain layers. None of them is inside another."""
    counts = Counter(map(type, model.modules()))
    ideal = math.sqrt(_count_layers(model))

    def search(module: nn.Module) -> Iterator[tuple[nn.Module, bool]]:
        """Yield each piece within the module, and whether it is a block and not a chain."""
        repeats = module is not model and counts[type(module)] > 1 and _is_block(module)
        if repeats and not _is_too_large(module, ideal):
            yield module, True
            return
        inner = [found for child in module.children() for found in search(child)]
        if inner:
            yield from inner
        elif _is_chain(module):
            yield module, False

    found = dict(search(model))
    blocks = [module for module, is_block in found.items() if is_block]
    chains = [module for module, is_block in found.items() if not is_block and isinstance(module, nn.Sequential)]
    return blocks, chains


def segments(chain: nn.Sequential) -> list[tuple[int, int]]:
    """Cut a chain into slices of about √N layers.

    None begins with a layer that overwrites its input, since a checkpoint keeps that input.
    """
    length = round(math.sqrt(len(chain)))
    starts: list[int] = []
    for index, layer in enumerate(chain):
        is_due = not starts or index - starts[-1] >= length
        if is_due and not getattr(layer, "inplace", False):
            starts.append(index)
    return list(pairwise([*starts, len(chain)]))


def _is_too_large(block: nn.Module, ideal: float) -> bool:
    """Tell whether a block's parts are the better pieces: it is a long chain, or a row of blocks as in a ResNet."""
    layers = _count_layers(block)
    is_long_chain = layers > 2 * ideal and _is_chain(block)
    is_stage = layers > ideal and _has_row_of_blocks(block)
    return is_long_chain or is_stage


def _has_row_of_blocks(module: nn.Module) -> bool:
    containers = [child for child in module.children() if isinstance(child, (nn.Sequential, *_CONTAINERS))]
    for row in (module, *containers):
        kinds = Counter(type(part) for part in row.children() if _is_block(part))
        if max(kinds.values(), default=0) > 1:
            return True
    return False


def _is_block(module: nn.Module) -> bool:
    """Tell whether a module has weights and is more than one of torch's layers, which keep nothing but their input."""
    is_plain_layer = type(module).__module__.startswith("torch.") and next(module.children(), None) is None
    has_weights = next(module.parameters(), None) is not None
    return has_weights and not is_plain_layer and not isinstance(module, _CONTAINERS)


def _is_chain(module: nn.Module) -> bool:
    runs_in_order = isinstance(module, nn.Sequential) and type(module).forward is nn.Sequential.forward
    return runs_in_order and _count_layers(module) >= _SHORTEST_CHAIN


def _count_layers(module: nn.Module) -> int:
    return sum(map(_count_layers, module.children())) or 1
