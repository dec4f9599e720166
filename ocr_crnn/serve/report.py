"""The OCR model's part of a run's report: its score in words, and the worst held-out lines under their images."""

import base64
import io
from collections import Counter
from pathlib import Path
from typing import Any, cast

import numpy as np
from torchmetrics.functional.text import char_error_rate

from ocr_crnn.data import Lines, TextLines
from ocr_crnn.scoring.decode import DOUBTFUL
from ocr_crnn.task import LineReader
from oomkit.report import render
from oomkit.training import Records

SCORES = {
    "cer": "character error rate: the edits that would mend the text, for each character",
    "wer": "word error rate: the same for words",
    "exact": "the share of lines that are read without an error",
    "loss": "a line's mean CTC loss",
}
_SHOWN = 8  # lines
_LARGEST_IMAGE = 1600, 64


def headline(task: LineReader, data: TextLines) -> str:
    ((commonest, _),) = Counter(cast(Lines, data.splits["train"]).table["text"].to_pylist()).most_common(1)
    texts = task.records["text"][:200].tolist()
    constant = char_error_rate([commonest] * len(texts), texts)
    return (
        f"the character error rate is {task.scores['cer']:.1%}, against {constant:.0%} "
        f"for always answering the commonest label. Of the lines, {task.scores['exact']:.0%} are read exactly"
    )


def results_html(task: LineReader, data: TextLines) -> str:
    records = task.records
    if not records:
        return ""
    lines = cast(Lines, data.splits.get("test") or data.splits.get("val"))
    pairs = zip(records["read"], records["text"], strict=True)
    errors = np.array([0.0 if read == text else float(char_error_rate(read, text)) for read, text in pairs])
    worst = np.lexsort((records["loss"], errors))[::-1][:_SHOWN]
    shown = [_shown_line(lines, records, row) for row in worst]
    return render(Path(__file__).with_name("worst.html"), lines=shown, doubtful=DOUBTFUL)


def _shown_line(lines: Lines, records: Records, row: int) -> dict[str, Any]:
    (line,) = lines.table.slice(int(records["index"][row]), 1).to_pylist()
    image = lines.load(line["source"])
    image.thumbnail(_LARGEST_IMAGE)
    content = io.BytesIO()
    image.save(content, "PNG")
    is_doubtful = [mark == "?" for mark in records["doubts"][row]]
    return {
        "name": line["name"],
        "text": records["text"][row],
        "read": list(zip(records["read"][row], is_doubtful, strict=True)),
        "image": base64.b64encode(content.getvalue()).decode(),
    }
