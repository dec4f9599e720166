"""Right-to-left scripts. CTC reads in the order of the pixels, and users write in logical order (Unicode's UAX #9)."""

import re
from itertools import accumulate, count, groupby, pairwise, takewhile
from unicodedata import bidirectional

_ARABIC_MARK = "\u061c"
_HEBREW_MARK = "\u200f"
_STEERING = dict.fromkeys(
    [0x061C, 0x200E, 0x200F, *range(0x202A, 0x202F), *range(0x2066, 0x206A)]
)  # they have no pixels


def _right_to_left(text: str) -> int:
    return 0 if text.isascii() else sum(bidirectional(symbol) in ("R", "AL") for symbol in text)


def _reordered(text: str, base: str | None) -> str:
    from bidi import get_display  # this one pairs brackets as UAX #9 says, which bidi.algorithm's does not

    return without_marks(str(get_display(text, base_dir=base)))


def without_marks(text: str) -> str:
    return text.translate(_STEERING)


def to_visual(text: str) -> str:
    """Order a text from left to right, as it is printed. A number or a Latin word in it keeps its own order."""
    return _reordered(text, None) if _right_to_left(text) else text


def _with_contexts(shown: str, beside_latin: bool) -> str:
    """Put before each stretch without letters a mark of the letter that it was typed after, which is on its right.

    After an Arabic letter, the hyphens of a date and a percent sign are no part of their number (UAX #9, rule W2).
    A stretch that has a Latin word on its left may have been typed after that instead.
    """
    runs = ["".join(run) for _, run in groupby(shown, lambda symbol: bidirectional(symbol) in ("R", "AL"))]
    for number, (run, right) in enumerate(pairwise([*runs, " "])):
        start = max((at + 1 for at, symbol in enumerate(run) if bidirectional(symbol) == "L"), default=0)
        if not _right_to_left(run) and (not start or (beside_latin and right != " ")):
            start += run[start : start + 1] == " " and start > 0
            mark = _ARABIC_MARK if bidirectional(right[0]) == "AL" else _HEBREW_MARK
            runs[number] = run[:start] + mark + run[start:]
    return "".join(runs)


def _oddities(text: str) -> int:
    """Count the brackets that close before they open, and the percent signs that follow no number."""
    depths = accumulate((symbol in "([{") - (symbol in ")]}") for symbol in text)
    return sum(depth < 0 for depth in depths) + len(re.findall(r"(?<!\d)(?<!\d )%", text))


def to_logical(shown: str) -> str:
    """Return the likeliest text that is printed like this. The script with more letters sets the direction."""
    if not (letters := _right_to_left(shown)):
        return shown
    bases = "RL" if letters >= sum(bidirectional(symbol) == "L" for symbol in shown) else "LR"
    versions = _with_contexts(shown, False), shown, _with_contexts(shown, True)
    candidates = [_reordered(text, base) for base in bases for text in versions]
    candidates.append(_reordered(shown[::-1], "R")[::-1])  # turned round, its brackets pair as they were typed
    return min((text for text in candidates if to_visual(text) == shown), key=_oddities, default=candidates[0])


def spell(classes: list[int], alphabet: list[str], bidi: bool) -> str:
    """Return the text that users get for decoded classes, which count from 1 and run from left to right."""
    shown = "".join(alphabet[number - 1] for number in classes).strip()
    return to_logical(shown) if bidi else shown


def places_in(shown: str, text: str) -> list[int]:
    """For each symbol of a text, return where it stands in `shown`, from which `spell` has made the text.

    Reordering keeps whole runs, forwards or backwards, so the longest run that is still free is taken each time.
    """
    if text == shown.strip():
        return list(range(start := len(shown) - len(shown.lstrip()), start + len(text)))
    free, places = dict(enumerate(shown)), list[int]()

    def run(start: int, step: int) -> list[int]:
        pairs = zip(count(start, step), text[len(places) :], strict=False)
        against = ("R", "AL") if step == 1 else ("L", "EN", "AN")  # the kinds of symbol that run the other way
        along = takewhile(lambda pair: free.get(pair[0]) == pair[1] and bidirectional(pair[1]) not in against, pairs)
        return [place for place, _ in along]

    while len(places) < len(text):
        runs = [run(start, step) for start in reversed(free) for step in (-1, 1)]
        places += (longest := max(runs, key=len) or [max(free)])
        for place in longest:
            del free[place]
    return places
