"""What a run keeps of its samples and of the run that it started from, so that it needs that one no more."""

import shutil
from dataclasses import replace
from pathlib import Path

from oomkit.data import DataModule
from oomkit.data.leaks import SampleKeys
from oomkit.runs import migrate
from oomkit.runs.assets import as_type, by_name, load_assets, save_assets
from oomkit.runs.folder import RunFolder

_SAMPLES, _EARLIER = "_samples", "_earlier"  # folders among a run's assets


def store(data: DataModule, folder: RunFolder) -> None:
    """Save the data's assets, with its samples' keys and all that it inherited. The assets' index comes last."""
    if folder.assets.is_symlink():
        folder.assets.unlink()
    shutil.rmtree(folder.assets, ignore_errors=True)  # of an attempt that ran out of room
    save_assets(data.sample_keys, folder.assets / _SAMPLES)
    if data.earlier is not None:
        # A folder that both runs have, such as one of word vectors, is kept once.
        own = _folders(by_name(data.assets))
        inherited = {name: asset for name, asset in by_name(data.earlier).items() if name not in own}
        save_assets(inherited, folder.assets / _EARLIER)
        save_assets(data.earlier_keys, folder.assets / _EARLIER / _SAMPLES)
    save_assets(data.assets, folder.assets)


def sample_keys(assets: Path) -> SampleKeys:
    """Return the keys of the samples that the run with this folder of assets has had."""
    if (assets / _SAMPLES).exists():
        return load_assets(assets / _SAMPLES, SampleKeys)
    return migrate.sample_keys(load_assets(assets), RunFolder(assets.parent).config())


def inherit(data: DataModule, earlier: RunFolder) -> None:
    """Prepare the data of a run that starts from an earlier one's weights."""
    keys = sample_keys(earlier.assets)
    if earlier.has_refit():  # those weights have seen their validation data
        keys = replace(keys, held_out=keys.held_out[:0])
    data.inherit(load_assets(earlier.assets, data.assets_type), keys)


def restore(data: DataModule, folder: RunFolder, init_from: str | None) -> None:
    """Prepare the data of a resumed run as it was when the run began."""
    data.resumed_assets = folder.assets
    if (folder.assets / _EARLIER).exists():
        entries = _folders(load_assets(folder.assets)) | load_assets(folder.assets / _EARLIER)
        data.inherit(as_type(data.assets_type, entries), sample_keys(folder.assets / _EARLIER))
    elif not (folder.assets / _SAMPLES).exists():
        if init_from:
            inherit(data, RunFolder(migrate.earlier_run(folder.path, Path(init_from))))
        migrate.keep_split(data)


def _folders(assets: dict[str, object]) -> dict[str, object]:
    return {name: asset for name, asset in assets.items() if isinstance(asset, Path)}
