"""A memory report in its final words and figures, as plain data. The terminal and the page both show this record.

It needs no torch, so it can be handed from a plan's process to the one that prints.
"""

import textwrap
from typing import TypedDict

# The parts of a bar that are not the tensors of one owner.
GROWTH = "projected growth"
OVERHEAD = "context, workspaces, fragmentation"
MARGIN = "margin"


class Line(TypedDict):
    """A line of the user's program."""

    place: str
    code: str


class WordedFinding(TypedDict):
    heading: str  # its kind and its size
    made: Line
    kept: Line | None  # if another line keeps the tensor
    cause: str
    fix: str
    advice: str


class Bar(TypedDict):
    label: str
    parts: dict[str, int]  # bytes, in the order in which they are stacked


class Chart(TypedDict):
    """Bars of memory, against the limit that they are held to."""

    bars: list[Bar]
    counted: str  # what the bars add up, such as "live tensors"
    limit: int | None
    limit_name: str


class Account(TypedDict):
    """All that a report says below its verdict."""

    findings: list[WordedFinding]
    details: list[str]
    largest: list[dict[str, str]]  # the rows of a table of tensors
    chart: Chart


def account_text(account: Account) -> str:
    """Return the findings and the details for the terminal."""
    lines = []
    for number, finding in enumerate(account["findings"], 1):
        lines += ["", *_finding_lines(number, finding)]
    if lines:
        lines.append("")
    lines += [wrapped(detail, "  ") for detail in account["details"]]
    return "\n".join(lines)


def _finding_lines(number: int, finding: WordedFinding) -> list[str]:
    made = finding["made"]
    lines = [f"{number}. {finding['heading']}, {made['place']}"]
    if made["code"]:
        lines.append(f"     {made['code']}")
    if kept := finding["kept"]:
        lines += [f"   kept {kept['place']}", f"     {kept['code']}"]
    paragraphs = finding["cause"], f"Fix: {finding['fix']}", finding["advice"]
    return lines + [wrapped(text, "   ") for text in paragraphs]


def wrapped(text: str, indent: str = "") -> str:
    """Wrap a paragraph for the terminal."""
    return textwrap.fill(
        text, 118, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False, break_long_words=False
    )
