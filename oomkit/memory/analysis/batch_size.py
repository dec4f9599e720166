"""The largest batch size that fits, from as few plans as possible."""

from collections.abc import Callable

_TOLERANCE = 1.03  # the search ends when the smallest size that does not fit is within this factor


def largest_fitting(
    peak_at: Callable[[int], int], budget: int, start: int, start_peak: int, ceiling: int
) -> int | None:
    """Return a batch size whose plan fits, within 3% of the largest. None if a batch of one does not.

    Args:
        peak_at: Plans a batch size, and returns its peak.
        budget: The bytes that a peak may reach.
        start: A size that has been planned already.
        start_peak: Its peak.
        ceiling: The largest size to try.
    """
    peaks = {start: start_peak}
    start_fits = start_peak <= budget
    bound = max(ceiling, start) if start_fits else 1
    if bound not in peaks:
        peaks[bound] = peak_at(bound)
    bound_fits = peaks[bound] <= budget
    if start_fits == bound_fits:
        return bound if bound_fits else None
    low, high = sorted((start, bound))
    return _search(peak_at, budget, low, high, peaks)


def _search(peak_at: Callable[[int], int], budget: int, low: int, high: int, peaks: dict[int, int]) -> int:
    """Close in from a size that fits and one that does not, by interpolation with bisection as its safeguard."""
    interpolate = True
    while high > max(low + 1, _TOLERANCE * low):
        if interpolate:  # exact where memory is linear in the batch size
            guess = low + (high - low) * (budget - peaks[low]) / (peaks[high] - peaks[low])
            guess = max(guess, _TOLERANCE * low)
        else:  # and this makes sure of progress where it is not
            guess = (low * high) ** 0.5
        size = min(max(int(guess), low + 1), high - 1)
        peaks[size] = peak_at(size)
        ratio_before = high / low
        if peaks[size] <= budget:
            low = size
        else:
            high = size
        beat_bisection = high / low < ratio_before**0.5
        interpolate = not interpolate or beat_bisection
    return low
