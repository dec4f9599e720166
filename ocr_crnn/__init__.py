"""Reading lines of text in images, with a CRNN and CTC. README.md says what to read.

Names are imported on first use, so that `import ocr_crnn.fix` loads torch alone.
"""

from typing import TYPE_CHECKING

__all__ = [
    "CRNN",
    "CTCLoss",
    "FewTextLines",
    "FlatStartReader",
    "LineReader",
    "ResidualCRNN",
    "TextLines",
    "greedy_decode",
]

if TYPE_CHECKING:
    from ocr_crnn.data import TextLines
    from ocr_crnn.model import CRNN, CTCLoss
    from ocr_crnn.scoring.decode import greedy_decode
    from ocr_crnn.task import LineReader
    from ocr_crnn.tuned.few_lines import FewTextLines
    from ocr_crnn.tuned.flat_start import FlatStartReader
    from ocr_crnn.tuned.model import ResidualCRNN
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from oomkit.support.lazy import import_listed

        return import_listed(__name__, name)
