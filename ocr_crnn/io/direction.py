"""Right-to-left scripts. CTC reads in the order of the pixels, and users write in logical order (Unicode's UAX #9)."""

import re
from itertools import accumulate, groupby, pairwise
from unicodedata import bidirectional

_ARABIC_MARK = "\u061c"
_HEBREW_MARK = "\u200f"
_DIRECTION_MARKS = dict.fromkeys([0x061C, 0x200E, 0x200F, *range(0x202A, 0x202F), *range(0x2066, 0x206A)])


def _is_right_to_left(symbol: str) -> bool:
    return bidirectional(symbol) in ("R", "AL")


def _count_right_to_left(text: str) -> int:
    return 0 if text.isascii() else sum(map(_is_right_to_left, text))


def _reordered(text: str, base: str | None) -> str:
    from bidi import get_display  # this one pairs brackets as UAX #9 says, which bidi.algorithm's does not

    return without_marks(str(get_display(text, base_dir=base)))


def without_marks(text: str) -> str:
    """Remove the marks that steer the direction. They have no pixels."""
    return text.translate(_DIRECTION_MARKS)


def to_visual(text: str) -> str:
    """Order a text from left to right, as it is printed. A number or a Latin word in it keeps its own order."""
    return _reordered(text, None) if _count_right_to_left(text) else text


def _with_context_marks(shown: str, beside_latin: bool) -> str:
    """Put before each stretch without letters a mark of the letter that it was typed after, which is on its right.

    After an Arabic letter, the hyphens of a date and a percent sign are no part of their number (UAX #9, rule W2).
    A stretch that has a Latin word on its left may have been typed after that instead, and is marked only if
    `beside_latin` says so.
    """
    runs = ["".join(run) for _, run in groupby(shown, _is_right_to_left)]
    for number, (run, right) in enumerate(pairwise([*runs, " "])):
        if _is_right_to_left(run[0]):
            continue
        start = max((at + 1 for at, symbol in enumerate(run) if bidirectional(symbol) == "L"), default=0)
        if start > 0:  # the stretch begins after a Latin word
            is_last = right == " "
            if is_last or not beside_latin:
                continue
            if run[start:].startswith(" "):
                start += 1
        mark = _ARABIC_MARK if bidirectional(right[0]) == "AL" else _HEBREW_MARK
        runs[number] = run[:start] + mark + run[start:]
    return "".join(runs)


def _oddities(text: str) -> int:
    """Count the brackets that close before they open, and the percent signs that follow no number."""
    depths = accumulate((symbol in "([{") - (symbol in ")]}") for symbol in text)
    stray_percents = re.findall(r"(?<!\d)(?<!\d )%", text)
    return sum(depth < 0 for depth in depths) + len(stray_percents)


def to_logical(shown: str) -> str:
    """Return the likeliest text that is printed like this. The script with more letters sets the direction."""
    right_to_left = _count_right_to_left(shown)
    if not right_to_left:
        return shown
    left_to_right = sum(bidirectional(symbol) == "L" for symbol in shown)
    bases = "RL" if right_to_left >= left_to_right else "LR"
    versions = _with_context_marks(shown, beside_latin=False), shown, _with_context_marks(shown, beside_latin=True)
    candidates = [_reordered(text, base) for base in bases for text in versions]
    candidates.append(_reordered(shown[::-1], "R")[::-1])  # turned round, its brackets pair as they were typed
    printed_alike = [text for text in candidates if to_visual(text) == shown]
    return min(printed_alike, key=_oddities, default=candidates[0])


def spell(classes: list[int], alphabet: list[str], bidi: bool) -> str:
    """Return the text that users get for decoded classes, which count from 1 and run from left to right."""
    shown = "".join(alphabet[number - 1] for number in classes).strip()
    return to_logical(shown) if bidi else shown


def places_in(shown: str, text: str) -> list[int]:
    """For each symbol of a text, return where it stands in `shown`, from which `spell` has made the text.

    Reordering keeps whole runs, forwards or backwards, so the longest run that is still free is taken each time.
    """
    if text == shown.strip():
        indent = len(shown) - len(shown.lstrip())
        return list(range(indent, indent + len(text)))
    free = dict(enumerate(shown))
    places: list[int] = []
    while len(places) < len(text):
        rest = text[len(places) :]
        runs = [_matching_run(rest, free, start, step) for start in reversed(free) for step in (-1, 1)]
        longest = max(runs, key=len)
        if not longest:  # no free place has the next symbol
            longest = [max(free)]
        places += longest
        for place in longest:
            del free[place]
    return places


def _matching_run(text: str, free: dict[int, str], start: int, step: int) -> list[int]:
    """Return the free places, from `start` on in the direction of `step`, that spell the beginning of a text."""
    against = ("R", "AL") if step == 1 else ("L", "EN", "AN")  # the kinds of symbol that run the other way
    places = []
    for offset, symbol in enumerate(text):
        place = start + step * offset
        if free.get(place) != symbol or bidirectional(symbol) in against:
            break
        places.append(place)
    return places
