"""The tables of time."""

from typing import Any

from benchmarks.rows import CASES, Rows, score
from oomkit.support.units import format_bytes

STEPS = {  # of the ladders: by case and entry, or by entry alone
    "original": "the original",
    "plain_fix": "the fix in plain torch",
    "ours": "the compiled loop",
    "keops": "peer: KeOps",
    "chunked_autograd": "autograd over blocks of rows",
    "sparse_adam": "sparse bags with SparseAdam",
    "sparse_adam_tenth": "sparse bags with SparseAdam",
    "fbgemm": "peer: FBGEMM",
    "fbgemm_tenth": "peer: FBGEMM",
    "packed_lstm_bucketed": "peer: pooling over a packed LSTM",
    "channels_last": "peer: torch's channels-last",
    ("siamese_lstm", "ours"): "the fix in plain torch",
    ("ocr_crnn", "ours"): "a few images at a time, and pooling before the ReLU",
}
ENTRIES = {  # of the benchmarks that have no ladder
    "sharded": {"ours": "sharded", "replicated": "replicated", "torchrec": "peer: TorchRec, row-wise"},
    "pretrained": {"ours": "`recipe=pretrained`", "sentence_transformers": "peer: sentence-transformers' Trainer"},
    "cached": {"ours": "`data.micro_batch_size=64`", "whole_batch": "the whole batch"},
    "search": {
        "ours": "`corpus=index`",
        "its_vector": "the query's vector alone",
        "encode_query": "peer: sentence-transformers' vector alone",
        "semantic_search": "peer: its `semantic_search`",
        "semantic_search_by_dot": "peer: the same with `dot_score`",
    },
    "links": {"ours": "with the imports", "tenfold": "ten times the nodes"},
}


def growth(results: Any) -> Rows:
    yield "case", "data", "run", "its RSS", "predict"
    for row in "recsys_dssm", "recsys_dssm with times", *list(CASES)[1:]:
        case = row.split()[0]
        small, large = results["growth"][row]["usual"], results["growth"][row]["tenfold"]
        run, predict = (f"{small[name]:.1f} → {large[name]:.1f} s" for name in ("run", "predict"))
        rss = f"{format_bytes(small['rss'])} → {format_bytes(large['rss'])}"
        yield f"`{case}`", f"{small['count']:,} → {large['count']:,} {small['unit']}", run, rss, predict


def speed(results: Any) -> Rows:
    yield "case", "set-up", "row", "time", "over oomkit's time"
    for case in CASES:
        first = f"`{case}`"
        for title, seconds in results["speed"][case]["contests"].items():
            steps = {name: STEPS.get((case, name)) or STEPS.get(name) for name in seconds}
            if "ours" not in seconds or sum(map(bool, steps.values())) < 2:
                continue  # no ladder
            for name in sorted(filter(steps.get, seconds), key=seconds.get, reverse=True):
                ratio = seconds[name] / seconds["ours"]
                time = f"{1000 * seconds[name]:,.{0 if seconds[name] > 0.1 else 1}f} ms"
                yield first, title, str(steps[name]), time, f"{ratio:.3g}×"
                first = title = ""


def serving(results: Any) -> Rows:
    yield "set-up", "oomkit", "beside", "its time"
    rivals = {"implicit": "implicit's ALS", "whole_rows": "`topk` over whole rows of scores"}
    for name in "serving", "recsys_dssm":
        for title, seconds in results["speed"][name]["contests"].items():
            for rival in rivals.keys() & seconds.keys():
                ours, theirs = (
                    f"{1000 * seconds[row]:,.{0 if seconds[row] > 0.1 else 2}f} ms" for row in ("ours", rival)
                )
                yield title, ours, rivals[rival], theirs


def index(results: Any) -> Rows:
    yield "set-up", "row", "time", "RSS beyond the vectors"
    measured = results["speed"]["search"]
    for title, seconds in measured["contests"].items():
        for place, (entry, took) in enumerate(seconds.items()):
            added = measured["figures"].get(title, {}).get(entry, {}).get("added_rss")
            memory = "" if added is None else format_bytes(added)
            yield title * (not place), ENTRIES["search"][entry], f"{1000 * took:,.1f} ms", memory


def further_cures(results: Any) -> Rows:
    yield "set-up", "row", "time", "tensors", "RSS", "test Pearson"
    for name in "sharded", "pretrained", "cached", "links":
        measured = results["speed"][name]
        for title, seconds in measured["contests"].items():
            for place, (entry, took) in enumerate(seconds.items()):
                figures = measured.get("figures", {}).get(title, {}).get(entry, {})
                sizes = (format_bytes(figures[kind]) if kind in figures else "" for kind in ("tensor", "rss"))
                time = f"{took:,.1f} s" if took >= 1 else f"{1000 * took:.0f} ms"
                yield title * (not place), ENTRIES[name][entry], time, *sizes, score(figures.get("pearson"))
