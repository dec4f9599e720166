"""The cases and recipes that the contract holds, each with data in which sample n depends on n alone.

Labels are random unless they are to be `learnable`, so only a leak can raise a score above chance.
"""

import runpy
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from helpers import ROOT
from PIL import Image

from ocr_crnn.io.generate import draw_text

RNG = np.random.default_rng


def clicks(numbers, learnable):
    users = [n % 60 for n in numbers]
    items = [
        RNG(n).integers(25) * 12 + (user % 12 if learnable else RNG([n, 1]).integers(12))
        for n, user in zip(numbers, users, strict=True)
    ]
    return pd.DataFrame({"user": users, "item": items})


def edges(numbers, learnable):
    ends = np.array([RNG(n).integers(250, size=2) for n in numbers])
    if learnable:  # five communities
        ends[:, 1] += ends[:, 0] % 5 - ends[:, 1] % 5
    return pd.DataFrame(ends, columns=["source", "target"])


def pairs(numbers, learnable):
    rows = []
    for n in numbers:
        one, two, three, four = (f"w{word}" for word in RNG(n).integers(2000, size=4))
        label = RNG([n, 1]).integers(2)
        rows.append((f"{one} {two}", f"{one} {two} {three}" if learnable and label else f"{three} {four}", label))
    return pd.DataFrame(rows, columns=["text_a", "text_b", "label"])


def sequences(numbers, learnable):
    rows = []
    for n in numbers:
        label = RNG([n, 1]).integers(4)
        steps = RNG(n).normal(size=(3, 3)).round(3) + 2 * label * learnable
        rows += [(f"s{n}", label, *step) for step in steps]
    return pd.DataFrame(rows, columns=["sequence", "label", "a", "b", "c"])


def reviews(numbers, learnable):
    stars = [1 + 4 * RNG([n, 1]).integers(2) for n in numbers]
    texts = [f"a{n} b{n} " + f"is{own}" * learnable for n, own in zip(numbers, stars, strict=True)]
    return pd.DataFrame({"text": [text.strip() for text in texts], "stars": stars})


def lines(folder):
    def rows(numbers, learnable):
        labels = ["wxyz"[RNG([n, 1]).integers(4)] for n in numbers]
        paths = [folder / f"{learnable}-{n}.png" for n in numbers]
        for n, label, path in zip(numbers, labels, paths, strict=True):
            noise = Image.fromarray(RNG(n).integers(256, size=(4, 6), dtype=np.uint8)).resize((24, 16))
            (draw_text(label, None, n) if learnable else noise).save(path)
        return pd.DataFrame({"image": list(map(str, paths)), "text": labels})

    return rows


def script(folder, name):
    return runpy.run_path(str(folder / "run_model.py"))[name]()


def exported_lists(folder, model, frame):
    return [row["score"] for row in script(folder, "Recommender")(7)], model.predict([7])["score"].to_pylist()


def exported_vectors(folder, model, frame):
    texts = list(frame.text_a[:3])
    expected = model.predict(texts, export="vectors")["vector"].to_pylist()
    if (folder / "model.pt2").exists():
        return script(folder, "Encoder")(texts), expected
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(folder), device="cpu").encode(texts, normalize_embeddings=True), expected


def exported_texts(folder, model, frame):
    images = list(frame.image[:3])
    return [row["confidence"] for row in script(folder, "Reader")(images)], model.predict(images)["confidence"]


def exported_classes(folder, model, frame):
    values = frame[["a", "b", "c"]].to_numpy(np.float32).reshape(-1, 3, 3)
    return [row["probability"] for row in script(folder, "Classifier")(list(values))], model.predict(frame)[
        "probability"
    ]


@dataclass(frozen=True)
class Subject:
    settings: str  # of a first run, which learns its training data by heart
    rows: Callable  # a frame of these samples; for images, a function of their folder that returns one
    chance: tuple[float, float]  # what the monitored score of random labels stays within
    ruin: str  # the settings with which training destroys a model
    exported: Callable | None = None  # the exported model's answers, and those of `predict`
    ids: tuple[str, ...] = ()  # the columns whose values are numbers that name something
    known: str | None = None  # the kind of id that a fine-tuned run counts
    options: tuple[str, ...] = ()  # of the command line

    def but(self, settings, **changes):
        return replace(self, settings=f"{self.settings} {settings}", **changes)


BOTH = "optimizer.sparse.lr=3 optimizer.dense.lr=3"
CLICKS = Subject(
    "case=recsys_dssm model.width=32 data.batch_size=64",
    clicks,
    (0, 0.2),
    BOTH,
    exported_lists,
    ("user", "item"),
    "users",
)
GRAPH = Subject(
    "case=latent_space model.dim=6 trainer.max_epochs=3",
    edges,
    (0.35, 0.65),
    "optimizer.lr=300",
    None,
    ("source", "target"),
    "nodes",
)
PAIRS = Subject("case=siamese_lstm trainer.max_epochs=4 patience=null", pairs, (0.25, 0.75), BOTH, exported_vectors)
WORDS = "model.hidden=16 task.subword_dim=16 task.subword_buckets=8192 optimizer.sparse.lr=0.02"
LINES = Subject(
    "case=ocr_crnn data.height=16 data.batch_size=32",
    lines,
    (0.5, 1.5),
    "optimizer.lr=3",
    exported_texts,
    known="symbols",
)
SEQUENCES = Subject(
    "case=cluster_lstm model.hidden=48 optimizer.lr=0.03 trainer.max_epochs=12",
    sequences,
    (0.05, 0.45),
    "optimizer.lr=30",
    None,
    ("label",),
    "classes",
)
SUBJECTS = {
    "recsys_dssm-reference": CLICKS,
    "recsys_dssm-tuned": CLICKS.but("recipe=tuned"),
    "latent_space-reference": GRAPH,
    "latent_space-tuned": GRAPH.but("recipe=tuned"),
    "siamese_lstm-reference": PAIRS.but(WORDS),
    "siamese_lstm-tuned": PAIRS.but(f"recipe=tuned {WORDS}"),
    "siamese_lstm-pretrained": PAIRS.but(
        "recipe=pretrained model.encoder=ENCODER optimizer.dense.lr=0.003 trainer.max_epochs=40"
    ),
    "ocr_crnn-reference": LINES.but("trainer.max_epochs=20"),
    "ocr_crnn-tuned": LINES.but(
        "recipe=tuned data.augment=0 data.epoch_lines=0 data.rendered_lines=0 trainer.max_epochs=10"
    ),
    "cluster_lstm-reference": SEQUENCES,
    "cluster_lstm-tuned": SEQUENCES.but("recipe=tuned task.mixup=0 model.dropout=0", exported=exported_classes),
    "own_case": Subject(
        "case=review_stars trainer.max_epochs=4",
        reviews,
        (1.6, 2.4),
        "optimizer.lr=300",
        options=("--config-dir", str(ROOT / "examples" / "own_case")),
    ),
}
