"""What a running script is made of: its own lines, and the library that runs its loop."""

import sys
from collections.abc import Iterator
from functools import partial, wraps
from types import FrameType, ModuleType
from typing import Any, NamedTuple

from oomkit.check import entry
from oomkit.check.patching import after_import
from oomkit.memory.sites import Locator, Site
from oomkit.patches import Patches


class Library(NamedTuple):
    """The object that takes a library's settings, and its words for ours."""

    module: str
    name: str
    settings: dict[str, str]
    constructor: str = "__init__"


_LIGHTNING = {"bf16": 'precision="bf16-mixed"', "accumulation": "accumulate_grad_batches"}
_FABRIC = {"bf16": 'precision="bf16-mixed"'}
_ACCELERATE = {"bf16": 'mixed_precision="bf16"', "accumulation": "gradient_accumulation_steps"}
TRANSFORMERS = Library(
    "transformers.training_args",
    "TrainingArguments",
    {
        "bf16": "bf16=True",
        "checkpointing": "gradient_checkpointing=True",
        "adafactor": 'optim="adafactor"',
        "accumulation": "gradient_accumulation_steps",
    },
    constructor="__post_init__",  # each subclass of a dataclass has an __init__ of its own
)
_LIBRARIES = (
    TRANSFORMERS,
    Library("lightning.pytorch.trainer.trainer", "Trainer", _LIGHTNING),
    Library("pytorch_lightning.trainer.trainer", "Trainer", _LIGHTNING),
    Library("lightning.fabric.fabric", "Fabric", _FABRIC),
    Library("lightning_fabric.fabric", "Fabric", _FABRIC),
    Library("accelerate.accelerator", "Accelerator", _ACCELERATE),
)


class Setting(NamedTuple):
    site: Site
    owner: str  # the class that takes it
    text: str

    def edit(self) -> str:
        return f"pass `{self.text}` to {self.owner}"


class Script:
    def __init__(self, own_packages: tuple[str, ...]) -> None:
        self._locator = Locator(own_packages)
        self._library: tuple[Library, Site, str] | None = None

    def install(self, patches: Patches) -> None:
        after_import(patches, {library.module: partial(self._watch, patches, library) for library in _LIBRARIES})

    def _watch(self, patches: Patches, library: Library, module: ModuleType) -> None:
        owner = getattr(module, library.name)
        construct = getattr(owner, library.constructor)

        @wraps(construct)
        def constructed(instance: Any, *args: Any, **kwargs: Any) -> None:
            # The first one counts: a Trainer goes on to make an Accelerator of its own.
            self._library = self._library or (library, self.here(), type(instance).__name__)
            construct(instance, *args, **kwargs)

        patches.set(owner, library.constructor, constructed)

    def setting(self, name: str) -> Setting | None:
        """The library's own setting for this, if the script uses a library that has one."""
        if self._library is None:
            return None
        library, site, owner = self._library
        return Setting(site, owner, library.settings[name]) if name in library.settings else None

    def here(self) -> Site:
        return self._locator.here()

    def lines(self) -> list[Site]:
        """The script's own lines among those that are running, innermost first."""
        return [Site(frame.f_code.co_filename, frame.f_lineno) for frame in running_frames() if self._is_own(frame)]

    def called_by(self, package: str) -> bool:
        """Whether code of this package stands between the script's innermost line and here."""
        for frame in running_frames():
            if self._is_own(frame):
                break
            if _module_of(frame).partition(".")[0] == package:
                return True
        return False

    def _is_own(self, frame: FrameType) -> bool:
        return self._locator.is_users(frame.f_code.co_filename, _module_of(frame))


def running_frames() -> Iterator[FrameType]:
    """From here outwards, as far as the program's start."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_filename != entry.__file__:
        yield frame
        frame = frame.f_back


def _module_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""
