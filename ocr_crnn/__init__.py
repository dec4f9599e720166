"""Reading lines of text in images, with a CRNN and CTC."""

from ocr_crnn.data import TextLines
from ocr_crnn.model import CRNN, CTCLoss, greedy_decode
from ocr_crnn.task import LineReader
from ocr_crnn.tuned import ResidualCRNN

__all__ = ["CRNN", "CTCLoss", "LineReader", "ResidualCRNN", "TextLines", "greedy_decode"]
