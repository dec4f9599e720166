"""From labels as a data set spells them to the texts that the images show."""

import re
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from oomkit.data.refusals import Implausible
from oomkit.support.messages import InputError, quoted

_SPACE = re.compile(r"<(space|sp|spc|blank)>|\{space\}|\[space\]|▁", re.IGNORECASE)
_MARKUP = re.compile(r"</?[A-Za-z][\w-]*/?>|&(amp|quot|apos|lt|gt|#\d+);")
_COUNTER_FIRST = re.compile(r"^(\d{1,9})[_-](?=.)")
_COUNTER_LAST = re.compile(r"(?<=.)(?:[_-]| ?\()(\d{1,9})\)?$")
_SYMBOL_NUMBERS = re.compile(r"^(0|[1-9]\d{0,4})( (0|[1-9]\d{0,4}))+$")
_BOX = re.compile(r"^(-?[\d.]+[ ,]+){4}")
_SPACED = re.compile(r"^(\S|<\w+>)( (\S|<\w+>)){2,}$")
_PIPED = re.compile(r"\w\|\S")
_MIN_LABELS = 5  # from which a habit that they all share is no chance

LAYOUTS: dict[str, Callable[[str], str]] = {
    "counter_first": lambda label: _COUNTER_FIRST.sub("", label),  # 12_word
    "counter_last": lambda label: _COUNTER_LAST.sub("", label),  # word_12
    "spaced": lambda label: "".join(_SPACE.sub(" ", symbol) for symbol in label.split()),  # t o <space> b e
    "piped": lambda label: label.replace("|", " "),  # to|be
}


def text_of(label: str, layout: str | None) -> str:
    """Return a label's text, in which what looks the same in an image is the same symbol."""
    if layout:
        if layout not in LAYOUTS:
            raise InputError(f"{layout} is no layout of labels. There are {', '.join(LAYOUTS)}.")
        label = LAYOUTS[layout](label)
    return unicodedata.normalize("NFC", label).replace("\xa0", " ")


def check_labels(labels: list[str], source: Path) -> None:
    """Refuse labels that hold what no image shows: counters, markup, or the numbers of symbols."""

    def refuse(pattern: re.Pattern[str], problem: str, layout: str | None = None) -> NoReturn:
        example = next(filter(pattern.search, labels))
        cures = {"If so": {"layout": layout}} if layout else {}
        raise Implausible(f"{source}: labels such as {quoted(example)} {problem}.", cures)

    if _share(_SPACE, labels) > 0:
        refuse(_SPACE, "seem to spell out a space as <space> or the like", "spaced")
    if _share(_SYMBOL_NUMBERS, labels) > 0.9:
        refuse(_SYMBOL_NUMBERS, "seem to be the numbers of symbols in an alphabet. Give the texts themselves")
    if _share(_BOX, labels) > 0.9:
        refuse(_BOX, "seem to be boxes for a detector. Crop the lines, and give their texts alone")
    if _share(_SPACED, labels) > 0.8:
        refuse(_SPACED, "seem to have a space between all their symbols", "spaced")
    if _share(_PIPED, labels) > 0.5 and not any(" " in label for label in labels):
        refuse(_PIPED, "seem to have | for a space", "piped")
    if _share(_MARKUP, labels) > 0.05:
        refuse(_MARKUP, "seem to hold markup, which would be learnt letter for letter. Remove it")
    if _have_counters(_COUNTER_FIRST, labels):
        refuse(_COUNTER_FIRST, "seem to hold a counter", "counter_first")
    if _have_counters(_COUNTER_LAST, labels):
        refuse(_COUNTER_LAST, "seem to hold a counter", "counter_last")


def _share(pattern: re.Pattern[str], labels: list[str]) -> float:
    return sum(1 for label in labels if pattern.search(label)) / max(len(labels), _MIN_LABELS)


def _have_counters(pattern: re.Pattern[str], labels: list[str]) -> bool:
    """Tell whether nearly all labels have a number there, which counts up or is set off by an underscore."""
    if _share(pattern, labels) <= 0.9:
        return False
    matches = [match for match in map(pattern.search, labels) if match]
    numbers = {int(match[1]) for match in matches}
    count_up = len(numbers) == len(matches) and max(numbers) - min(numbers) < 2 * len(matches)
    return count_up or all("_" in match[0] for match in matches)
