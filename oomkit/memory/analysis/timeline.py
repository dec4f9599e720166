"""A trace over time, as the bars of a chart: the phases that ran, and the iterations that a plan only projects."""

import math
from itertools import groupby

from oomkit.memory.analysis.peak import Peak
from oomkit.memory.records.ledger import STEP, Point
from oomkit.memory.tracing.growth import Growth
from oomkit.support.account import GROWTH, Bar

_EVALUATING = "validation", "inference"
_MAX_EVALUATING_BARS = 16  # for one pass. More would squeeze the training steps into a corner.
_MAX_BARS = 240
_PROJECTED_BARS = 12


def projected_points(peak: Peak, growth: Growth | None) -> list[Point]:
    """Return some of the iterations that were not run, spread evenly. The last is the peak."""
    if not growth or not peak.projected:
        return []
    to_come = growth.iterations_to_come
    whole_rise = growth.final_peak - growth.peak
    points = []
    for ahead in sorted({math.ceil(to_come * bar / _PROJECTED_BARS) for bar in range(1, _PROJECTED_BARS + 1)}):
        share = (growth.peak_after(ahead) - growth.peak) / whole_rise if whole_rise else ahead / to_come
        iteration = growth.last._replace(number=growth.last.number + ahead)
        sizes = peak.snapshot.by_owner() | {GROWTH: round(share * peak.projected)}
        points.append(Point("step" if iteration.loop == STEP else "batch", iteration, sizes))
    return points


def bars_of(seen: list[Point], projected: list[Point], beside: dict[str, int]) -> list[Bar]:
    """Return a bar for each point, with the parts `beside` the tensors on top. A long trace keeps its highest."""
    points = []
    for phase, group in groupby(seen, key=lambda point: point.phase):
        stretch = list(group)
        points += _highest(stretch, _MAX_EVALUATING_BARS) if phase in _EVALUATING else stretch
    labelled = [(_label(point), point) for point in _highest(points, _MAX_BARS)]
    labelled += [(_numbered(point), point) for point in projected]
    return [Bar(label=label, parts=point.by_owner | beside) for label, point in labelled]


def _highest(points: list[Point], most: int) -> list[Point]:
    """Cut the points into at most so many stretches, and return the highest of each."""
    stride = math.ceil(len(points) / most) or 1
    stretches = (points[start : start + stride] for start in range(0, len(points), stride))
    return [max(stretch, key=lambda point: sum(point.by_owner.values())) for stretch in stretches]


def _label(point: Point) -> str:
    """Name a bar by its phase, with the iteration's number if that counts this kind of phase."""
    if point.iteration is None or point.phase == "data":
        return point.phase
    counts_steps = point.iteration.loop == STEP
    is_training = point.phase not in _EVALUATING
    return _numbered(point) if counts_steps == is_training else point.phase


def _numbered(point: Point) -> str:
    return f"{point.phase} {point.iteration.number:,}" if point.iteration else point.phase
