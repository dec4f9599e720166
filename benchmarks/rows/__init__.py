"""The rows of the docs' tables, from results.json. Each function makes the table of its name, header first."""

from collections.abc import Iterator

Rows = Iterator[tuple[str, ...]]
CASES = {  # what each is, and its cure
    "recsys_dssm": ("two towers over clicks", "sparse bags"),
    "latent_space": ("a graph as points", "sampled pairs"),
    "siamese_lstm": ("sentence pairs", "masked pooling"),
    "ocr_crnn": ("text in images", "validation that keeps nothing"),
    "cluster_lstm": ("a clustering LSTM cell", "sums without the cube"),
}


def score(value: float | None) -> str:
    return "" if value is None else f"{value:.{4 if value < 0.1 else 3}f}".removeprefix("0")
