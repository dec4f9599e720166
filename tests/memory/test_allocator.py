"""The model of CUDA's caching allocator: against traces of real cards, and against its rules."""

import gzip
import json
from itertools import pairwise

import pytest
from helpers import REAL_DATA
from hypothesis import given
from hypothesis import strategies as st

from oomkit.memory.cuda.allocator import Allocator, replay
from oomkit.memory.cuda.usage import usage
from oomkit.memory.records.requests import EmptyCache, Free, Request, Unknown, round_up
from oomkit.support.cards import CONTEXT_BYTES, Card
from oomkit.support.units import GiB, MiB

TRACES = REAL_DATA.parent / "cards" / "traces"
INDEX = json.loads((TRACES / "index.json").read_text()) if TRACES.is_dir() else []


@pytest.mark.parametrize("entry", INDEX, ids=lambda entry: entry["file"])
def test_every_address_and_the_reserved_peak_of_a_real_trace_are_predicted(entry):
    with gzip.open(TRACES / entry["file"]) as lines:
        events = [json.loads(line) for line in lines]
    segments = iter([event for event in events if event["action"] in ("initial_segment", "segment_alloc")])

    def driver(size):  # where a new segment lies is the driver's choice, but its size is the allocator's
        segment = next(segments)
        assert size == segment["size"]
        return segment["addr"]

    allocator, initial = Allocator(driver=driver), []
    blocks = sorted((event["addr"], event["size"]) for event in events if event["action"] == "initial_block")
    for segment in (event for event in events if event["action"] == "initial_segment"):
        rest, end = (
            allocator.add_segment(segment["size"], segment["size"] == 2 * MiB),
            segment["addr"] + segment["size"],
        )
        for address, size in ((a, size) for a, size in blocks if segment["addr"] <= a < end):
            if address > rest.address:
                initial.append(Free(-address))
                allocator.used[-address] = allocator.take(rest, address - rest.address)
                rest = rest.after
            allocator.used[address] = allocator.take(rest, round_up(size, 512))
            rest = rest.after
    allocator.run(initial)
    for event in events:
        match event["action"]:
            case "alloc":
                allocator.run([Request(event["addr"], event["size"])])
                assert allocator.used[event["addr"]].address == event["addr"]
            case "free_completed":
                allocator.run([Free(event["addr"])])
            case "segment_free":
                allocator.run([EmptyCache()])
    assert allocator.peaks.reserved == entry["peak_reserved_bytes"]


@pytest.mark.parametrize(
    ("size", "allocated", "reserved"),
    [(1, 512, 2 * MiB), (MiB + 1, MiB + 512, 20 * MiB), (11 * MiB + 1, 12 * MiB, 12 * MiB), (GiB, GiB, GiB)],
)
def test_a_request_is_rounded_and_gets_a_segment_of_its_class(size, allocated, reserved):
    peaks = replay([Request(0, size)])
    assert (peaks.allocated, peaks.reserved) == (allocated, reserved)


def test_a_full_card_takes_back_free_segments_but_not_holes():
    growing = [Request(0, GiB), Free(0), Request(1, 2 * GiB, "backward")]
    assert replay(growing).reserved == 3 * GiB
    assert replay(growing, capacity=2.5 * GiB).full_in is None
    pinned = [*growing[:2], Request(2, 20 * MiB), growing[2]]
    assert replay(pinned, capacity=2.5 * GiB).full_in == "backward"
    assert replay(pinned, capacity=2.5 * GiB, expandable=True).full_in is None


@given(st.lists(st.tuples(st.integers(0, 7), st.integers(1, 2**9) | st.integers(1, 2**26))), st.booleans())
def test_blocks_never_overlap_and_all_memory_comes_back(requests, expandable):
    allocator = Allocator(expandable=expandable)
    for key, size in requests:
        allocator.run([Free(key) if key in allocator.used else Request(key, size)])
        blocks = sorted((block.address, block.size) for block in allocator.used.values())
        assert all(start + size <= following for (start, size), (following, _) in pairwise(blocks))
        assert allocator.allocated == sum(size for _, size in blocks) <= allocator.reserved
    allocator.run([*map(Free, list(allocator.used)), EmptyCache()])
    assert (allocator.allocated, allocator.reserved) == (0, 0)


@pytest.mark.parametrize(("room", "word"), [(1.3, "Fits"), (1.1, "Too tight"), (0.9, "Does not fit")])
def test_the_verdict_is_tight_only_where_the_margin_decides(room, word):
    record = [Request(0, 10 * GiB, "forward"), Unknown(GiB)]
    result = usage(record, Card("card", int(room * 10 * GiB) + CONTEXT_BYTES, (8, 0)), 10 * GiB, 0, "")
    assert result.verdict.startswith(word)
    assert (result.full_in is None) == (word == "Fits")
    assert sum(result.parts.values()) == result.total


@pytest.mark.parametrize("expandable", [False, True])
def test_a_request_beyond_the_capacity_fills_the_card(expandable):
    peaks = replay([Request(1, 100 * MiB, "forward")], 50 * MiB, expandable)
    assert (peaks.full_in, peaks.reserved) == ("forward", 100 * MiB)
