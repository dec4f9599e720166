"""What is asked of the device: its operators, and the bytes alive on it, counted without oomkit's tracer.

The bytes are not rounded, and a kernel's own temporaries are not among them.
"""

import weakref
from collections import Counter
from typing import NamedTuple


class Call(NamedTuple):
    operator: str  # as native_functions.yaml names it
    sparse: bool
    dtypes: frozenset  # of its arguments on the device


class Usage:
    def __init__(self):
        self.bytes = self.peak = 0
        self.calls = set()
        self._storages = Counter()  # of each stretch of memory: passing through a kernel can give it a second one

    def note(self, op, tensors):
        dtypes = frozenset(tensor.dtype for tensor in tensors if not tensor.is_cpu)
        self.calls.add(Call(op.name().removeprefix("aten::"), any(tensor.is_sparse for tensor in tensors), dtypes))

    def add(self, storage):
        stretch = storage.data_ptr(), storage.nbytes()
        self._storages[stretch] += 1
        if self._storages[stretch] == 1:
            self.bytes += storage.nbytes()
            self.peak = max(self.peak, self.bytes)
        weakref.finalize(storage, self._remove, stretch)

    def _remove(self, stretch):
        self._storages[stretch] -= 1
        if not self._storages[stretch]:
            del self._storages[stretch]
            self.bytes -= stretch[1]


USAGE = Usage()
