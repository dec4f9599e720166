"""Working out a text file's separator from a sample of its lines."""

import csv
import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from oomkit.data.text import extension

_SEPARATORS = ("\t", ";", ",", "|", " ")  # of two that fit equally well, the earlier is rarer inside a value
_BY_EXTENSION = {".csv": ",", ".tsv": "\t"}


class Fit(NamedTuple):
    """How well a separator fits some lines."""

    width: int  # the commonest number of cells in a row; in a tie, the larger
    share: float  # of the rows that have that many


def fit_of(lines: list[str], separator: str, quoting: bool = True) -> Fit:
    counts = Counter(_widths(lines, separator, quoting) or [1])
    width = max(counts, key=lambda width: (counts[width], width))
    return Fit(width, counts[width] / counts.total())


def _widths(lines: list[str], separator: str, quoting: bool) -> list[int]:
    """Count the cells of each row."""
    if separator == " ":
        lines = [" ".join(line.split()) for line in lines]
    if quoting and any('"' in line for line in lines):
        try:
            return [len(row) for row in csv.reader(lines, delimiter=separator, skipinitialspace=True)]
        except csv.Error:
            pass
    return [line.count(separator) + 1 for line in lines]


def choose_separator(sample: list[str], path: Path, min_columns: int, prose: bool) -> str:
    """Return the separator that gives most lines the same number of cells. A space stands for any run of blanks."""
    by_extension = _BY_EXTENSION.get(extension(path))
    if prose and min_columns == 1 and by_extension is None:
        return _separator_of_sentences(sample)
    shares = _fitting_separators(sample, prose)
    # One stray line must not hand the file to the spaces in its texts, and `New York` in a list is one name.
    if " " in shares and (len(shares) > 1 or (min_columns == 1 and by_extension)):
        blank_share = shares.pop(" ")
        if list(shares) == ["\t"] and _mixes_tabs_and_spaces(sample, shares["\t"], blank_share, by_extension):
            return " "
        if by_extension is None and min_columns > 1 and _has_late_separator(sample, min_columns):
            return " "
    if not shares:
        return by_extension or "\t"
    return max(shares, key=lambda separator: shares[separator])


def _fitting_separators(sample: list[str], prose: bool) -> dict[str, float]:
    """Return each separator that splits at least half of the lines alike, with the share of those lines."""
    candidates = _SEPARATORS[:-1] if prose else _SEPARATORS
    shares = {}
    for separator in candidates:
        fits = [fit_of(sample, separator, quoting) for quoting in (True, False)]
        best = max(fits, key=lambda fit: (fit.width > 1, fit.share))
        if best.width > 1 and best.share >= 0.5:
            shares[separator] = best.share
    return shares


def _mixes_tabs_and_spaces(sample: list[str], tab_share: float, blank_share: float, by_extension: str | None) -> bool:
    """Tell whether tabs separate the cells in some places, and spaces in others."""
    if blank_share <= 0.9:
        return False
    if by_extension is None and tab_share < 0.9:
        return True
    return all(re.fullmatch(r"\d+ \d[-+.\d\s]*", line) for line in sample)  # `1 2<tab>5`


def _has_late_separator(sample: list[str], min_columns: int) -> bool:
    """Tell whether any separator but a space comes only after the columns that are needed, as in `1 2 0,5`."""
    starts = (re.split(r"[\t;,|]", line)[0] for line in sample)
    return all(len(start.split()) > min_columns for start in starts)


def _separator_of_sentences(sample: list[str]) -> str:
    """Return a tab, so that sentences keep their punctuation, unless a header or every line has another separator."""
    if len(sample) < 2 or "\t" in sample[0]:
        return "\t"
    for separator in ";|,":
        fit = fit_of(sample, separator)
        is_in_header = separator in sample[0] and " " not in sample[0].strip()
        is_in_every_line = fit.share == 1 and separator != "," and len(sample) > 2
        if fit.width > 1 and (is_in_header or is_in_every_line):
            return separator
    return "\t"


def uses_double_colons(sample: list[str], separator: str, path: Path, min_columns: int) -> bool:
    """Tell whether `::` separates the cells, as in MovieLens.

    Where the chosen `separator` fits, as in `std::map,std::set`, the colons are part of the ids.
    """
    if sum("::" in line for line in sample) <= len(sample) / 2:
        return False
    if extension(path) == ".dat":
        return True
    return min_columns > 1 and fit_of(sample, separator).width == 1
