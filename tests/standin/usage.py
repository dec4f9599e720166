"""The bytes alive on the device, counted where its storages are made and so without oomkit's tracer.

They are not rounded, and a kernel's own temporaries are not among them.
"""

import weakref
from collections import Counter


class Usage:
    def __init__(self):
        self.bytes = self.peak = 0
        self._storages = Counter()  # of each stretch of memory: passing through a kernel can give it a second one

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
