"""A task's arguments inside a checkpoint, in a form that loads with `weights_only=True`."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from oomkit.runs.assets import as_type, by_name, load_assets, save_assets
from oomkit.support.messages import InputError


def pack_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    """Keep plain values and the assets' files. A folder is kept as its path, and of code only the argument's name."""
    others = dict(arguments)
    assets = others.pop("assets", None)
    plain = {name: value for name, value in others.items() if type(value) in (type(None), bool, int, float, str)}
    packed = {"plain": plain, "code": sorted(others.keys() - plain.keys())}
    if assets is None:
        return packed
    assets = by_name(assets)
    folders = {name: str(asset) for name, asset in assets.items() if isinstance(asset, Path)}
    with TemporaryDirectory() as scratch:
        save_assets({name: asset for name, asset in assets.items() if name not in folders}, Path(scratch))
        files = {path.name: torch.from_numpy(np.fromfile(path, np.uint8)) for path in Path(scratch).iterdir()}
    return packed | {"files": files, "folders": folders}


def unpack_arguments(packed: dict[str, Any], given: dict[str, Any], assets_type: type) -> dict[str, Any]:
    """Return the stored arguments. Those that are `given` again overrule them."""
    missing = [name for name in packed.get("code", ()) if name not in given]
    if missing:
        raise InputError(f"A checkpoint stores no code. Pass {' and '.join(missing)} again, as in training.")
    arguments = packed.get("plain", {}) | given
    if "files" in packed and "assets" not in given:
        with TemporaryDirectory() as scratch:
            for name, content in packed["files"].items():
                content.cpu().numpy().tofile(Path(scratch, Path(name).name))
            folders = {name: Path(place) for name, place in packed["folders"].items()}
            arguments["assets"] = as_type(assets_type, load_assets(Path(scratch)) | folders)
    return arguments
