"""What a running script is made of: its own lines, and the library that runs its loop."""

import sys
from collections.abc import Iterator
from functools import partial, wraps
from types import FrameType, ModuleType
from typing import Any, NamedTuple

from oomkit.check.child import entry
from oomkit.check.child.monitor import TraceController
from oomkit.memory.records.sites import Site
from oomkit.support.patches import Patches, after_import, passes_through


class Library(NamedTuple):
    """A library's class that takes settings, and its name for each setting that advice may mention."""

    module: str
    name: str
    settings: dict[str, str]
    constructor: str = "__init__"


_FABRIC = {"bf16": 'precision="bf16-mixed"'}
_LIGHTNING = _FABRIC | {"accumulation": "accumulate_grad_batches", "batch": "accumulate_grad_batches"}
_ACCELERATE = {
    "bf16": 'mixed_precision="bf16"',
    "accumulation": "gradient_accumulation_steps",
    "batch": "gradient_accumulation_steps",
}
_PRETRAINED = {
    "attention": 'attn_implementation="sdpa"',
    "cache": 'max_new_tokens, cache_implementation="offloaded"',
    "half": "dtype=torch.bfloat16",
}
TRANSFORMERS = Library(
    "transformers.training_args",
    "TrainingArguments",
    {
        "bf16": "bf16=True",
        "checkpointing": "gradient_checkpointing=True",
        "adafactor": 'optim="adafactor"',
        "adam_8bit": 'optim="adamw_bnb_8bit"',
        "foreach": 'optim="adamw_torch_fused"',
        "accumulation": "gradient_accumulation_steps",
        "batch": "per_device_train_batch_size with gradient_accumulation_steps",
        "evaluation": "per_device_eval_batch_size",
        "predictions": "eval_accumulation_steps, or the Trainer's preprocess_logits_for_metrics",
    },
    constructor="__post_init__",  # each subclass of a dataclass has an __init__ of its own
)
# The first that has a setting counts: a Trainer goes on to make an Accelerator of its own.
_LIBRARIES = (
    Library("torch_geometric.nn.conv.message_passing", "MessagePassing", {"batch": "NeighborLoader"}),
    TRANSFORMERS,
    Library("lightning.pytorch.trainer.trainer", "Trainer", _LIGHTNING),
    Library("pytorch_lightning.trainer.trainer", "Trainer", _LIGHTNING),
    Library("lightning.fabric.fabric", "Fabric", _FABRIC),
    Library("lightning_fabric.fabric", "Fabric", _FABRIC),
    Library("accelerate.accelerator", "Accelerator", _ACCELERATE),
    Library("transformers.modeling_utils", "PreTrainedModel", _PRETRAINED),
)


class Setting(NamedTuple):
    """A place in the script that sets something which advice can name."""

    site: Site
    owner: str  # the class that takes it
    text: str

    def edit(self) -> str:
        return f"pass `{self.text}` to {self.owner}"


class Script:
    """What the script's source and running frames say of its libraries and settings."""

    def __init__(self, monitor: TraceController) -> None:
        self.locator = monitor.locator
        self.writes_to = monitor.writes_to
        self._in_use: dict[str, tuple[Site, str]] = {}  # by a library's module: where its object is made, and its class

    def install(self, patches: Patches) -> None:
        """Note where the script first makes each library's object."""
        after_import(patches, {library.module: partial(self._watch, patches, library) for library in _LIBRARIES})

    def _watch(self, patches: Patches, library: Library, module: ModuleType) -> None:
        owner = getattr(module, library.name)
        construct = getattr(owner, library.constructor)

        @wraps(construct)
        @passes_through
        def constructed(instance: object, *args: Any, **kwargs: Any) -> None:
            self._in_use.setdefault(library.module, (self.here(), type(instance).__name__))
            construct(instance, *args, **kwargs)

        patches.set(owner, library.constructor, constructed)

    def setting(self, name: str) -> Setting | None:
        """Return the library's own setting for this, if the script uses a library that has one."""
        for library in _LIBRARIES:
            if library.module in self._in_use and name in library.settings:
                return Setting(*self._in_use[library.module], library.settings[name])
        return None

    def settings(self) -> dict[str, tuple[str, str]]:
        """Return all the settings of the libraries in use, each with its package."""
        return {
            name: (library.module.partition(".")[0], words)
            for library in reversed(_LIBRARIES)
            if library.module in self._in_use
            for name, words in library.settings.items()
        }

    def here(self) -> Site:
        return self.locator.here()

    def lines(self) -> list[Site]:
        """Return the script's own lines among those that are running, innermost first."""
        return [Site(frame.f_code.co_filename, frame.f_lineno) for frame in running_frames() if self._is_own(frame)]

    def called_by(self, package: str) -> bool:
        """Tell whether code of this package stands between the script's innermost line and here."""
        for frame in running_frames():
            if self._is_own(frame):
                break
            if _module_of(frame).partition(".")[0] == package:
                return True
        return False

    def _is_own(self, frame: FrameType) -> bool:
        return self.locator.is_users(frame.f_code.co_filename, _module_of(frame))


def running_frames() -> Iterator[FrameType]:
    """Yield the frames from here outwards, as far as the program's start."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_filename != entry.__file__:
        yield frame
        frame = frame.f_back


def _module_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""
