"""Trying a module on a few samples, to show that a batch in parts is the same computation."""

from collections.abc import Collection

import torch
from torch import Tensor, nn

from oomkit.check.child.changes.change import Change
from oomkit.check.child.changes.recorder import RANDOM, Recorder, Recording, RunOn
from oomkit.check.child.changes.replay import silenced
from oomkit.check.child.changes.samples import where_samples_meet
from oomkit.check.child.changes.slots import Generator
from oomkit.check.child.changes.state import ProgramState
from oomkit.memory.records.operators import tensors_in

MIN_ROWS = 4  # of a batch that is worth splitting
_MAX_ROWS = 5  # of the larger run
_SHARED = slice(1, 3)  # the rows of the smaller run: in the larger they have other places, and neighbours
_TOLERANCE = 2e-3  # of the norm. TF32 rounds float32 to 10 bits.
_TOLERANCE_IN_16_BITS = 5e-2


class _Obstacle(Exception):
    """Raised for a module that cannot run in parts. Its text says what the module does."""


class Rehearsal:
    """Runs one call of a module on some of its rows, and puts back whatever that changes."""

    def __init__(self, change: Change, module: nn.Module, run_on: RunOn, arguments: object) -> None:
        self._change = change
        self._name = type(module).__name__
        self._run_on = run_on
        self._state = ProgramState([module], arguments, change.script, values=False)

    def obstacle(self, size: int, other_sizes: Collection[int]) -> str | None:
        """Return what the module does that parts would do differently, or None if it is shown to do nothing such.

        The batch has this `size`. The `other_sizes` are tried without values, as the code may branch on them.
        """
        if self._state.has_iterator:
            return "can reach an iterator, which each part might advance"
        rows = _SHARED.stop - _SHARED.start, min(size, _MAX_ROWS)
        try:
            few = self._record(_SHARED)
            many = self._record(slice(rows[1]))
            if reason := where_samples_meet(few.steps, many.steps, rows):
                return reason
            if reason := _compare(few, many, rows, has_values=self._change.for_real):
                return reason
            return self._at_other_sizes(rows[0], other_sizes)
        except _Obstacle as obstacle:
            return str(obstacle)

    def _at_other_sizes(self, known: int, sizes: Collection[int]) -> str | None:
        """Compare the operations at each size with those at the `known` one, on tensors without values."""
        sizes = set(sizes) - {known}
        if not sizes:
            return None
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):  # which skip such tensors
            few = self._record(slice(known), on_meta=True)
            for size in sizes:
                many = self._record(slice(size), on_meta=True)
                if reason := where_samples_meet(few.steps, many.steps, (known, size)):
                    return reason
        return None

    def _record(self, rows: slice, on_meta: bool = False) -> Recording:
        """Run the call on these rows, and undo it. Raise `_Obstacle` if it was refused, or changed any state."""
        recorder = Recorder(on_meta)
        try:
            with silenced():
                recording = recorder.record(self._run_on, rows)
            changed = self._state.changed()
        finally:
            self._state.restore()
            torch.clear_autocast_cache()  # its casts have lost their graphs
        if recorder.has_left_a_tensor():
            self._change.stop(f"{self._name} keeps a tensor of each call, in a place that cannot be put back")
        if any(isinstance(slot, Generator) for slot in changed):
            raise _Obstacle(RANDOM)
        if changed:
            raise _Obstacle("keeps something of each call, in an attribute or through a hook")
        if recording is None:
            raise _Obstacle(recorder.reason)
        return recording


def _compare(few: Recording, many: Recording, rows: tuple[int, int], has_values: bool) -> str | None:
    """Return what is wrong with the two runs' results, unless each has a row a sample and the shared rows agree."""
    unjoinable = "returns something that has no row for each sample"
    if few.layout != many.layout or not tensors_in(many.leaves):
        return unjoinable
    in_16_bits = any(torch.is_autocast_enabled(device) for device in ("cpu", "cuda"))
    for part, whole in zip(few.leaves, many.leaves, strict=True):
        if whole is None:
            continue
        if not isinstance(whole, Tensor) or whole.layout is not torch.strided:
            return unjoinable
        if part.shape[:1] != (rows[0],) or whole.shape[:1] != (rows[1],):
            return unjoinable
        if has_values and not _is_close(part, whole[_SHARED], in_16_bits):
            return "gives a sample another result beside other samples"
    return None


def _is_close(found: Tensor, expected: Tensor, in_16_bits: bool) -> bool:
    if not expected.is_floating_point():
        return torch.equal(found, expected)
    tolerance = _TOLERANCE_IN_16_BITS if in_16_bits or expected.itemsize <= 2 else _TOLERANCE
    found = found.float().nan_to_num(0, 0, 0)
    expected = expected.float().nan_to_num(0, 0, 0)
    return bool((found - expected).norm() <= tolerance * expected.norm())
