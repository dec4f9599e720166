"""Whose fault it is when a program ends in an exception. None of them is ever taken for a fit."""

import re
import traceback
from pathlib import Path
from typing import NamedTuple

from oomkit.memory.report import where
from oomkit.memory.sites import Locator

_OOMKIT = str(Path(__file__).parent.parent)
_NEEDS_A_REAL_GPU = re.compile(
    r"compiled with CUDA|'CUDA' backend|ATen_cuda|_cuda_|NVIDIA driver|CUDA (error|driver)|NCCL|dummy base class|"
    r"not linked with support for cuda|cannot be planned|not resizable|"
    r"(?i:triton|flash_attn|bitsandbytes|deepspeed|libcuda)"
)
_PASSES_A_CALL_ON = re.compile(r"\*args|\*rest|make\(\)|next\(items\)")
_ABOUT_SIZES = re.compile(r"size|shape|dimension|length|samples|empty|population|classes|n_splits")
_SHORT_OF_RESULTS = IndexError, KeyError, ZeroDivisionError, StopIteration, AssertionError, NameError


class Failure(NamedTuple):
    message: str
    errors: str  # for the terminal
    not_seen: str | None  # if the program may not be to blame


def judge(error: BaseException, locator: Locator, steered: bool, write_stopped: bool) -> Failure:
    """`steered` says that loops were cut or branches forced, so that the program has not run as it expects to."""
    frames, what = traceback.extract_tb(error.__traceback__), f"{type(error).__name__}: {error}"
    own = [frame for frame in frames if locator.is_users(frame.filename, "")]
    rest = f"what follows {where(own[-1].filename, own[-1].lineno or 0)}" if own else "the rest of the script"
    if write_stopped:
        advice = (
            "This is probably no fault of the script's: a plan may not change your files, and oomkit stopped a write."
        )
        message = f"The script ended after oomkit's write barrier stopped a write: {error}"
        return Failure(message, f"{_traceback(error)}{advice}\n", None)
    if _is_ours(error, frames[-1]):
        advice = "This failure is oomkit's, and not the script's: it cannot pretend or plan what was asked for here."
        errors = f"{''.join(traceback.format_exception(error))}{advice}\n"
        return Failure(f"oomkit failed: {what}", errors, f"{rest}, where oomkit failed")
    short = isinstance(error, ValueError | RuntimeError) and _ABOUT_SIZES.search(str(error))
    if steered and (short or isinstance(error, _SHORT_OF_RESULTS)):
        advice = "This may be no fault of the script's: a plan cuts loops short, so they leave fewer results."
        message = f"The script ended early, perhaps because its loops were cut short: {what}"
        return Failure(message, f"{_traceback(error)}{advice}\n", f"{rest}, where it raised {type(error).__name__}")
    advice = "The script failed for a reason of its own, which is shown above."
    if isinstance(error, KeyError) and re.search("RANK|WORLD_SIZE", str(error)):
        advice += " If it is meant for torchrun, add --nproc N."
    return Failure(f"The script failed: {what}", f"{_traceback(error)}{advice}\n", None)


def _is_ours(error: BaseException, raised_in: traceback.FrameSummary) -> bool:
    if isinstance(error, SystemExit | OSError):
        return False
    traces = raised_in.filename.startswith((f"{_OOMKIT}/memory", f"{_OOMKIT}/check"))
    in_our_code = traces and not _PASSES_A_CALL_ON.search(raised_in.line or "")
    misses_a_package = isinstance(error, ModuleNotFoundError)
    return not misses_a_package and (in_our_code or _NEEDS_A_REAL_GPU.search(str(error)) is not None)


def _traceback(error: BaseException) -> str:
    """From the script's first frame on, and without the tracer's."""
    summary = traceback.TracebackException.from_exception(error)
    summary.stack[:] = [frame for frame in summary.stack if not frame.filename.startswith(_OOMKIT)]
    return "".join(summary.format())
