"""The tables of memory: the cases', and plans beside real cards."""

import statistics
from typing import Any

from benchmarks.cards.compare import measured
from benchmarks.rows import CASES, Rows
from oomkit.support.units import format_bytes

PROGRAMS = {  # of benchmarks/cards
    "losses.py": "cross-entropy and a language model's head",
    "elementary.py": "plain attention, and a transformer with and without autocast",
    "perceptrons.py": "perceptrons, under autocast and three forms of Adam",
    "gpt2.py": "GPT-2, training and decoding",
    "bert.py": "BERT, loaded and with checkpoints",
    "recurrent.py": "GRUs and LSTMs",
    "convolutional.py": "one convolutional net, under cuDNN 9 and 8",
}


def cures(results: Any) -> Rows:
    yield "case", "the original needs", "`reference` needs", "the fix to lift"
    for case, (about, cure) in CASES.items():
        peaks = (format_bytes(results["memory"][case][run]["tensor"]) for run in ("original", "reference"))
        yield f"[`{case}`](docs/{case}.md): {about}", *peaks, f"[{cure}]({case}/fix.py)"


def memory(results: Any) -> Rows:
    yield "case", "budget", "original, tensors", "reference, tensors", "its RSS", "tuned, tensors", "its RSS"
    for case in CASES:
        runs = results["memory"][case]
        fixed = [runs[run][kind] for run in ("reference", "tuned") for kind in ("tensor", "rss")]
        yield f"`{case}`", *map(format_bytes, [runs["budget"], runs["original"]["tensor"], *fixed])


def cards(results: Any) -> Rows:
    yield "case", "card", "original", "reference", "tuned"
    for case in CASES:
        plans = (results["cards"][case][run] for run in ("original", "reference", "tuned"))
        yield f"`{case}`", format_bytes(results["memory"][case]["budget"]), *map(_verdict, plans)


def _verdict(plan: Any) -> str:
    return format_bytes(plan["device"]) + (f", full in {plan['full_in']}" if plan["full_in"] else ", fits")


def card_errors(results: Any) -> Rows:
    yield "memory", "measured peaks", "a plan's median absolute error", "short by more than its margin"
    for quantity in "allocated", "reserved":
        peaks = [peak for peak in measured() if peak["quantity"] == quantity]
        plans = [results["real_cards"][peak["id"]] for peak in peaks]
        error = statistics.median(abs(plan["error"]) for plan in plans)
        short = sum(
            plan["bytes"] + plan["margin_bytes"] < peak["bytes"] for plan, peak in zip(plans, peaks, strict=True)
        )
        yield quantity, str(len(peaks)), f"{error:.1%}", str(short)


def real_cards(results: Any) -> Rows:
    yield "programs", "peaks", "error", "margin", "measured by"
    for program, about in PROGRAMS.items():
        peaks = [peak for peak in measured() if peak["command"].split()[0] == program]
        plans = [results["real_cards"][peak["id"]] for peak in peaks]
        errors = _span([plan["error"] for plan in plans], "+z.1%").replace("+0.0%", "0.0%")
        margins = _span([plan["margin_bytes"] / plan["bytes"] for plan in plans], ".0%")
        credits = dict.fromkeys(peak["source"].get("repo", "authors unknown") for peak in peaks)
        yield f"[{about}](../benchmarks/cards/{program})", str(len(peaks)), errors, margins, ", ".join(credits)


def _span(values: list[float], spec: str) -> str:
    """Return the lowest and the highest value as text, or only one if they round to the same."""
    ends = dict.fromkeys(format(value, spec) for value in (min(values), max(values)))
    return " to ".join(ends).replace("-", "−")


def on_a_card(results: Any) -> Rows:
    gpu = results.get("gpu")
    yield f"on {gpu['card']['name']}, torch {gpu['versions']['torch']}" if gpu else "on a card", "result", "figures"
    for item in gpu["items"] if gpu else ():
        sizes = (
            f"{name} {format_bytes(size)}, planned {format_bytes(item['planned'][name])}"
            for name, size in item.get("measured", {}).items()
        )
        speed = [f"{item['speedup']:.2f}× its twin's speed"] if "speedup" in item else []
        yield f"{item['name']}: {item['part']}", "yes" if item["ok"] else "failed", "; ".join([*sizes, *speed])
    if not gpu:
        yield "nobody has run it yet", "", ""


def sharded(results: Any) -> Rows:
    yield "tables", "their size in a process", "RSS gained in training", "with validation and saving"
    for name, sizes in results["sharded"].items():
        gained = (sizes[stage] - sizes["start"] for stage in ("training", "run"))
        yield name, *map(format_bytes, (sizes["tables"], *gained))
