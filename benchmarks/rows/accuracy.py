"""The tables of scores, with the baselines that others measured or published."""

import statistics
from typing import Any

from benchmarks.rows import Rows, score
from oomkit.support.units import format_bytes

GRAPHS = {"cora": 0.597, "ca-grqc": 0.841, "ca-astroph": 0.942, "ca-condmat": 0.852}  # the AUC of Adamic-Adar
DATA = {  # the score, and the strongest baseline that had the same inputs
    "citeulike-a": ("Recall@20", "EASE with item keywords .364"),
    "gowalla": ("Recall@20", "ChebyCF .194 (published)"),
    "ml-100k": ("Recall@20", "implicit's ALS, with chosen settings: .364"),
    **{name: ("AUC in 2 dimensions", f"Adamic-Adar {auc:.3f}".replace("0.", ".")) for name, auc in GRAPHS.items()},
    "sick": ("Pearson", "MaLSTM .882 (published)"),
    "stsb-ru": ("Spearman", "character TF-IDF .670"),
    "mrpc": ("accuracy", "mean word vector .715"),
    "captcha-1040": ("exact lines", ""),
    "fraktur-lines": ("character error rate", "Tesseract 5.3, pretrained: .0267"),
    "mnist-5k": ("accuracy", "a plain LSTM .960"),
    "japanese-vowels": ("accuracy", "logistic regression .992"),
}
IN_ORDER = {  # the length of the lists, and published recalls and NDCGs
    "amazon-beauty": (10, "BSARec .101; .0611. TIGER .0648; .0384"),
    "online-retail": (20, ""),
}
TESSERACT = {"uw3-70": 0.0009, "fraktur-lines": 0.0267}  # character error rates
UNTRAINED = {"sick": 0.846, "stsb-ru": 0.793}  # the scores of the default encoder, as it is published


def headlines(results: Any) -> Rows:
    scores = results["accuracy"]

    def plain(case: str, name: str) -> tuple[str, ...]:
        return f"`{case}`", f"{name}, {DATA[name][0]}", score(scores[name]["tuned"]), DATA[name][1]

    def over_graphs(section: str, column: str) -> str:
        return score(statistics.mean(results[section][name][column] for name in GRAPHS))

    yield "case", "data and score", "`tuned`", "the strongest baseline"
    yield plain("recsys_dssm", "citeulike-a")
    yield plain("recsys_dssm", "gowalla")
    yield "`recsys_dssm`", "gowalla, NDCG@20", score(scores["gowalla"]["ndcg"]), "ChebyCF .162 (published)"
    beauty, retail = (results["in_order"][name] for name in IN_ORDER)
    yield (
        "`recsys_dssm`",
        "amazon-beauty, the next click, Recall@10",
        score(beauty["recall"]),
        "BSARec .101 (published)",
    )
    again = f"buying again {score(retail['counted recall'])}"
    yield "`recsys_dssm`", "online-retail, with repeats, Recall@20", score(retail["recall"]), again
    walks = f"short random walks {over_graphs('links', 'tuned walks_recall@10')}"
    yield "`latent_space`", "four graphs, mean Recall@10", over_graphs("links", "tuned recall@10"), walks
    for name, untrained in UNTRAINED.items():
        ours = f"{score(scores[name]['tuned'])}; `pretrained` {score(scores[name]['pretrained'])}"
        yield "`siamese_lstm`", f"{name}, {DATA[name][0]}", ours, f"that encoder, not fine-tuned: {score(untrained)}"
    yield plain("ocr_crnn", "fraktur-lines")
    yield plain("cluster_lstm", "mnist-5k")
    ours, theirs = (
        statistics.mean(value for runs in results["sequences"].values() for run, value in runs.items() if method in run)
        for method in ("tuned", "MiniRocket")
    )
    yield "`cluster_lstm`", "five small sets of sequences, mean accuracy", score(ours), f"MiniRocket {score(theirs)}"


def accuracy(results: Any) -> Rows:
    yield "data", "score", "reference", "tuned", "the strongest baseline with the same inputs"
    for name, (metric, baseline) in DATA.items():
        scores = results["accuracy"][name]
        yield name, metric, score(scores.get("reference")), score(scores["tuned"]), baseline


def in_order(results: Any) -> Rows:
    yield "data", "scores", "tuned", "counting", "published"
    for name, (k, published) in IN_ORDER.items():
        scores = results["in_order"][name]
        ours, counted = (f"{score(scores[f'{of}recall'])}; {score(scores[f'{of}ndcg'])}" for of in ("", "counted "))
        yield name, f"Recall@{k}; NDCG@{k}", ours, counted, published


def links(results: Any) -> Rows:
    yield "graph", "reference", "tuned", "short random walks"
    for name in GRAPHS:
        recalls = results["links"][name]
        columns = "reference recall@10", "tuned recall@10", "tuned walks_recall@10"
        yield name, *(score(recalls.get(column)) for column in columns)


def encoders(results: Any) -> Rows:
    yield "data", "score", "tuned", "the encoder, not fine-tuned", "pretrained"
    for name, untrained in UNTRAINED.items():
        scores = results["accuracy"][name]
        yield name, DATA[name][0], *map(score, (scores["tuned"], untrained, scores["pretrained"]))


def search(results: Any) -> Rows:
    scores = results["search"]["banking77"]
    yield "", "Recall@1", "Recall@10", "MRR"
    rows = {
        "test_bm25_": "BM25",
        "test_untrained_": "not fine-tuned",
        "test_": "`pretrained`",
        "val_": "its validation",
    }
    for prefix, name in rows.items():
        yield name, *(score(scores[prefix + metric]) for metric in ("recall@1", "recall@10", "mrr"))
    faster = results["search"]["banking77 faster"]
    yield (
        "with `optimizer.dense.lr=0.0002`",
        *(score(faster[f"test_{name}"]) for name in ("recall@1", "recall@10", "mrr")),
    )


def fifty_lines(results: Any) -> Rows:
    yield "50 lines of", "character error rate", "Tesseract 5.3, pretrained", "AUC of a character's confidence"
    for name, scores in results["fifty"].items():
        yield name, score(scores["cer"]), score(TESSERACT[name]), score(scores["confidence"])


def sequences(results: Any) -> Rows:
    methods = "reference", "tuned", "MiniRocket"
    yield "set", *methods
    for name, runs in results["sequences"].items():
        seeds = ([value for run, value in runs.items() if run.startswith(method)] for method in methods)
        yield name, *(f"{score(statistics.mean(own))} ({score(min(own))} to {score(max(own))})" for own in seeds)


def clustering(results: Any) -> Rows:
    yield "", *results["clustering"]["clustering"]
    for cell, by_seed in results["clustering"].items():
        yield cell, *map(score, by_seed.values())


def dimensions(results: Any) -> Rows:
    by_dim = results["dimensions"]["planted"]
    yield "`model.dim`", *by_dim
    yield "nodes in their community", *map(score, by_dim.values())


def uses(results: Any) -> Rows:
    users, graph, sick = results["after"]["citeulike-a"], results["after"]["ca-grqc"], results["unlabelled"]["sick"]
    yield "use", "result", "beside"
    known = f"{score(users['known'])} for the users trained on"
    yield "citeulike-a: a sixth of the users from `history=` alone", f"Recall@20 {score(users['new'])}", known
    yield "that run, fine-tuned on three clicks", f"Recall@20 {score(users['fine-tuned'])}", known
    cold, rival = f"Recall@20 {score(users.get('cold'))}", f"keyword TF-IDF {score(users.get('cold by TF-IDF'))}"
    yield "citeulike-a: a tenth of the items from `item_keywords=` alone, ranked among themselves", cold, rival
    before = f"{score(graph['first'])} before"
    yield "ca-grqc, fine-tuned on three edges to a new node", f"AUC {score(graph['second'])}", before
    book = results["after"]["fraktur-lines"]
    rates = f"character error rate {score(book['second'])}", f"{score(book['first'])} before"
    yield "fraktur-lines: five epochs on one book, fine-tuned on 20 lines of the other, on its further lines", *rates
    for form, pearson in sick.items():
        yield f"SICK, from {form} without labels", f"Pearson {score(pearson)}", "mean word vector .669"
    yield "1,000 texts sought among 100,000", f"{format_bytes(results['after']['search']['rss'])} of RSS", ""
    errors = f"character error rate {score(results['after']['hebrew']['cer'])}"
    yield "600 rendered lines of Hebrew letters and numbers", errors, ""
