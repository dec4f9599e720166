"""The worst held-out lines for the report, each under its image, with the doubtful characters marked."""

import base64
import io
from pathlib import Path

import numpy as np
from torchmetrics.functional.text import char_error_rate

from ocr_crnn.samples import Lines
from oomkit.report import render
from oomkit.training.task import Records

DOUBTFUL = 0.9  # the confidence below which a character is
_SHOWN, _SIZE = 8, (1600, 64)


def worst_lines(lines: Lines, records: Records) -> str:
    read, texts = records["read"], records["text"]
    errors = [0.0 if own == text else float(char_error_rate(own, text)) for own, text in zip(read, texts, strict=True)]
    shown = []
    for row in np.lexsort((records["loss"], np.array(errors)))[::-1][:_SHOWN]:
        (line,) = lines.table.slice(int(records["index"][row]), 1).to_pylist()
        (image := lines.load(line["source"])).thumbnail(_SIZE)
        image.save(content := io.BytesIO(), "PNG")
        characters = list(zip(read[row], (flag == "?" for flag in records["doubts"][row]), strict=True))
        shown.append(
            {
                "name": line["name"],
                "text": texts[row],
                "read": characters,
                "image": base64.b64encode(content.getvalue()).decode(),
            }
        )
    return render(Path(__file__).with_suffix(".html"), lines=shown, doubtful=DOUBTFUL)
