"""Deciding whose fault it is when a script ends in an exception. None is ever taken for a fit."""

import os
import re
import traceback
from pathlib import Path
from types import FrameType
from typing import NamedTuple

from oomkit.check.child.sandbox.journal import FLAG_ADVICE
from oomkit.memory.analysis.report import where
from oomkit.memory.records.sites import INSTRUMENTS, Locator
from oomkit.support.patches import PASS_THROUGH_CODE

_OOMKIT = f"{Path(__file__).parents[2]}{os.sep}"
_NEEDS_A_REAL_GPU = re.compile(
    r"compiled with CUDA|'CUDA' backend|ATen_cuda|_cuda_|NVIDIA driver|CUDA (error|driver)|NCCL|dummy base class|"
    r"not linked with support for cuda|cannot be planned|not resizable|"
    r"(?i:triton|flash_attn|bitsandbytes|deepspeed|libcuda)"
)
_ABOUT_SIZES = re.compile(r"size|shape|dimension|length|samples|empty|population|classes|n_splits")
_SHORT_OF_RESULTS = IndexError, KeyError, ZeroDivisionError, StopIteration, AssertionError, NameError


class Failure(NamedTuple):
    """An error that ended the script, and whose fault it is."""

    message: str
    errors: str  # for the terminal
    not_seen: str | None  # if the program may not be to blame
    lacks_results: bool = False  # whether it may only have missed those of a loop that was cut


class Circumstances(NamedTuple):
    """What oomkit has done to a script that could explain an error."""

    write_stopped: bool  # the barrier has refused a write
    changes: str | None  # those of `--with` that may have caused it
    needs_flag: bool  # the script may have missed something that only `--allow-side-effects` lets it do
    steered: bool  # loops were cut or branches forced, so that it has not run as it expects to


def assign_blame(error: BaseException, locator: Locator, circumstances: Circumstances) -> Failure:
    """Explain an error by the first cause that fits. It is the script's own only if nothing else explains it."""
    what = f"{type(error).__name__}: {error}"
    rest = _rest_of_the_script(error, locator)
    if circumstances.write_stopped:
        advice = (
            "This is probably no fault of the script's: a plan may not change your files, and oomkit stopped a write."
        )
        message = f"The script ended after oomkit's write barrier stopped a write: {error}"
        return Failure(message, _traceback(error, advice), None)
    if changes := circumstances.changes:
        advice = f"This may be no fault of the script's. If it runs without --with, then {changes} does not suit it."
        message = f"The script failed with {changes}: {what}"
        return Failure(message, _traceback(error, advice), f"{rest}, where it failed with {changes}")
    if isinstance(error, MemoryError):
        advice = "A plan skips large tensors, but NumPy's arrays and other objects take this machine's RAM for real."
        message = f"This machine's RAM ran out: {what}"
        return Failure(message, _traceback(error, advice), f"{rest}, where this machine's RAM ran out")
    if _is_ours(error, locator):
        advice = "This failure is oomkit's, and not the script's: it cannot pretend or plan what was asked for here."
        whole_traceback = "".join(traceback.format_exception(error))
        return Failure(f"oomkit failed: {what}", f"{whole_traceback}{advice}\n", f"{rest}, where oomkit failed")
    if circumstances.needs_flag and not _is_plain_mistake(error, locator):
        advice = f"This may be no fault of the script's. {FLAG_ADVICE}"
        message = f"The script could not go on without what the plan held back: {what}. {FLAG_ADVICE}"
        return Failure(message, _traceback(error, advice), f"{rest}, which needs --allow-side-effects")
    if module := _library_being_imported(error, locator):
        advice = f"If `python -c 'import {module}'` works, this failure is oomkit's. It is not the script's."
        message = f"{module} could not be imported under oomkit: {what}"
        return Failure(message, _traceback(error, advice), f"{rest}, where the import of {module} failed")
    if circumstances.steered and _may_lack_results(error):
        advice = "This may be no fault of the script's: a plan cuts loops short, so they leave fewer results."
        message = f"The script ended early, perhaps because its loops were cut short: {what}"
        not_seen = f"{rest}, where it raised {type(error).__name__}"
        return Failure(message, _traceback(error, advice), not_seen, lacks_results=True)
    advice = "The script failed for a reason of its own, which is shown above."
    if isinstance(error, KeyError) and re.search("RANK|WORLD_SIZE", str(error)):
        advice += " If it is meant for torchrun, add --nproc N."
    return Failure(f"The script failed: {what}", _traceback(error, advice), None)


def _rest_of_the_script(error: BaseException, locator: Locator) -> str:
    """Name the part of the script that the error has kept from running."""
    own = [frame for frame in traceback.extract_tb(error.__traceback__) if locator.is_users(frame.filename, "")]
    if not own:
        return "the rest of the script"
    return f"what follows {where(own[-1].filename, own[-1].lineno or 0)}"


def _may_lack_results(error: BaseException) -> bool:
    """Tell whether a list that is shorter than expected could cause this error."""
    if isinstance(error, _SHORT_OF_RESULTS):
        return True
    return isinstance(error, ValueError | RuntimeError) and _ABOUT_SIZES.search(str(error)) is not None


def _is_ours(error: BaseException, locator: Locator) -> bool:
    """Tell whether oomkit, and not the script, last had control. Libraries only do as they are asked."""
    if isinstance(error, SystemExit | OSError | SyntaxError | ModuleNotFoundError):
        return False
    if _NEEDS_A_REAL_GPU.search(str(error)):
        return True
    if isinstance(error, AttributeError) and _is_stand_in(error.obj):
        return True
    frame, _ = _last_in_control(error, locator)
    return frame.f_code.co_filename.startswith(INSTRUMENTS) and frame.f_code not in PASS_THROUGH_CODE


def _is_plain_mistake(error: BaseException, locator: Locator) -> bool:
    """Tell whether no missing answer can explain the error: a wrong name or import, or a call that torch refuses."""
    frame, _ = _last_in_control(error, locator)
    in_torch = isinstance(error, RuntimeError) and frame.f_code in PASS_THROUGH_CODE
    return in_torch or type(error) in (NameError, SyntaxError, ImportError, ModuleNotFoundError)


def _last_in_control(error: BaseException, locator: Locator) -> tuple[FrameType, list[FrameType]]:
    """Return the innermost frame of the script or of oomkit's instruments, and the libraries' frames below it."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    last = max(
        number
        for number, frame in enumerate(frames)
        if frame.f_code.co_filename.startswith(INSTRUMENTS) or _is_scripts(frame, locator)
    )
    return frames[last], frames[last + 1 :]


def _is_scripts(frame: FrameType, locator: Locator) -> bool:
    return locator.is_users(frame.f_code.co_filename, frame.f_globals.get("__name__") or "")


def _is_stand_in(value: object) -> bool:
    """Tell whether this is something that oomkit handed out in place of the real thing, such as a CUDA stream."""
    kinds = list(type(value).__mro__)
    if isinstance(value, type):
        kinds += value.__mro__
    return any(str(kind.__module__).startswith(("oomkit.memory.cuda", "oomkit.check")) for kind in kinds)


def _library_being_imported(error: BaseException, locator: Locator) -> str | None:
    """Name the installed module whose own import raised, as it may when it meets one of our patches."""
    if isinstance(error, SystemExit | OSError | ImportError):
        return None
    _, below = _last_in_control(error, locator)
    return next((frame.f_globals.get("__name__") for frame in below if frame.f_code.co_name == "<module>"), None)


def _traceback(error: BaseException, advice: str) -> str:
    """Format the traceback without oomkit's own frames, and put the advice under it."""
    summary = traceback.TracebackException.from_exception(error)
    summary.stack[:] = [frame for frame in summary.stack if not frame.filename.startswith(_OOMKIT)]
    return "".join([*summary.format(), advice, "\n"])
