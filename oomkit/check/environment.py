"""The surroundings of a plan's process: its variables, the caches that may gain downloads, and the folders to cover."""

import os
from collections.abc import Collection
from pathlib import Path

_TRACKERS_OFF = {
    "WANDB_MODE": "disabled",
    "SWANLAB_MODE": "disabled",
    "NEPTUNE_MODE": "offline",
    "COMET_START_ONLINE": "0",
    "COMET_AUTO_LOG_DISABLE": "1",  # which `comet_ml.Experiment()` reads instead
    "CLEARML_OFFLINE_MODE": "1",
}
_TRACKER_SERVERS = ("MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI", "MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID")
# A plan gives the same answer wherever it runs: it sees no real GPU, and takes no kernel from the Hub for one.
_ANY_HOST = {"PYTHONHASHSEED": "0", "PYTHONDONTWRITEBYTECODE": "1", "CUDA_VISIBLE_DEVICES": "", "USE_HUB_KERNELS": "0"}
_NO_NATIVE_DOWNLOADS = {"HF_HUB_DISABLE_XET": "1", "HF_HUB_ENABLE_HF_TRANSFER": "0"}  # the barriers would stop them
_UNBUFFERED = {"PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"}  # so that a process which dies has said why
# Code is imported from the last two, so they have to be real folders.
_IN_SCRATCH = {"TMPDIR": "tmp", "TEMP": "tmp", "TMP": "tmp", "HF_MODULES_CACHE": "hub", "TORCH_EXTENSIONS_DIR": "built"}


def variables(scratch: Path) -> dict[str, str]:
    """Return the environment variables of a plan's process."""
    inherited = {name: value for name, value in os.environ.items() if name not in _TRACKER_SERVERS}
    folders = {name: str(scratch / folder) for name, folder in _IN_SCRATCH.items()}
    return inherited | _TRACKERS_OFF | _ANY_HOST | _NO_NATIVE_DOWNLOADS | _UNBUFFERED | folders


def download_caches(folders: Collection[Path]) -> list[str]:
    """Return the caches of the Hugging Face Hub and of `torch.hub`, which keep a plan's downloads."""
    hub = _folder("HF_HUB_CACHE", _hugging_face_home() / "hub")
    sentence_transformers = _folder("SENTENCE_TRANSFORMERS_HOME", hub)
    torch_hub = _folder("TORCH_HOME", _cache_home() / "torch") / "hub"
    return _apart_from(folders, [hub, sentence_transformers, torch_hub])


def other_caches(folders: Collection[Path]) -> list[str]:
    """Return the folders in which libraries cache other things. A plan's writes there are held back."""
    datasets = _folder("HF_DATASETS_CACHE", _hugging_face_home() / "datasets")
    return _apart_from(folders, [_cache_home(), _hugging_face_home(), datasets])


def overlays(folders: Collection[Path], caches: list[str]) -> list[str]:
    """Choose the folders to cover. One that holds a cache is left out, as its overlay would swallow the downloads."""
    return _outermost({path for path in folders if not any(Path(cache).is_relative_to(path) for cache in caches)})


def _folder(variable: str, default: Path) -> Path:
    return Path(os.environ.get(variable) or default).expanduser()


def _cache_home() -> Path:
    return _folder("XDG_CACHE_HOME", Path("~/.cache"))


def _hugging_face_home() -> Path:
    return _folder("HF_HOME", _cache_home() / "huggingface")


def _apart_from(folders: Collection[Path], caches: list[Path]) -> list[str]:
    """Drop the caches that hold one of the script's `folders`, as the files there are the user's."""
    resolved = {cache.resolve() for cache in caches}
    return _outermost({cache for cache in resolved if not any(folder.is_relative_to(cache) for folder in folders)})


def _outermost(folders: set[Path]) -> list[str]:
    return sorted(str(folder) for folder in folders if folders.isdisjoint(folder.parents))
