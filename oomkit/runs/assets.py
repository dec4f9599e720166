"""Storing what a model knows of its data (ids, alphabets, click histories) in formats that run no code."""

import json
import shutil
from dataclasses import fields, is_dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from zipfile import BadZipFile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from scipy import sparse

from oomkit.runs import migrate
from oomkit.runs.folder import FORMAT, check_format
from oomkit.support.cache import short_hash
from oomkit.support.files import atomic_write, write_text
from oomkit.support.messages import InputError

_INDEX = "index.json"


def by_name(assets: Any) -> dict[str, Any]:
    """Return the entries of a case's assets, which are a dataclass or a dict."""
    if not is_dataclass(assets):
        return assets
    return {field.name: getattr(assets, field.name) for field in fields(assets)}


def as_type(kind: type, entries: dict[str, Any]) -> Any:
    """Return stored entries as a case's `assets_type`."""
    if not is_dataclass(kind):
        return entries
    try:
        return kind(**{field.name: entries[field.name] for field in fields(kind) if field.name in entries})
    except TypeError as error:
        raise InputError(f"The run's assets are incomplete, or another case's: {error}.") from None


def save_assets(assets: Any, folder: Path) -> None:
    """Store Arrow arrays, NumPy arrays, SciPy sparse arrays and folders as files, and anything else as JSON."""
    folder.mkdir(parents=True, exist_ok=True)
    files = []
    values = {}
    for name, asset in by_name(assets).items():
        if path := _save(asset, name, folder):
            files.append(path.name)
        else:
            values[name] = asset
    write_text(folder / _INDEX, json.dumps({"format": FORMAT, "files": files, "values": values}))


def _save(asset: Any, name: str, folder: Path) -> Path | None:
    """Write an asset that takes a file or a folder of its own, and return its path."""
    if isinstance(asset, pa.Array):
        path = folder / f"{name}.parquet"
        with atomic_write(path) as file:
            pq.write_table(pa.table({name: asset}), file)
    elif isinstance(asset, np.ndarray):
        path = folder / f"{name}.npy"
        with atomic_write(path) as file:
            # Given a real file, NumPy writes past Python, and its error would not say that the disk is full.
            np.save(SimpleNamespace(write=file.write), asset, allow_pickle=False)
    elif sparse.issparse(asset):
        path = folder / f"{name}.npz"
        with atomic_write(path) as file:
            sparse.save_npz(file, asset, compressed=False)
    elif isinstance(asset, Path):
        path = folder / f"{name}@{_version_of(asset)}"
        shutil.copytree(asset, path, copy_function=_link_or_copy, dirs_exist_ok=True)
    else:
        return None
    return path


def _version_of(folder: Path) -> str:
    """Return a mark that differs for folders of other content.

    A run's copy is hard links that it shares with the cache and with other runs. If another run had other content under
    the same name, `cp -r` of that run over this one would write through the links, and change them all.
    """
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return short_hash([(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in files])


def _link_or_copy(source: str, target: str) -> None:
    Path(target).unlink(missing_ok=True)
    try:
        Path(target).hardlink_to(source)
    except OSError:  # another file system
        shutil.copyfile(source, target)


def load_assets(folder: Path, kind: type = dict) -> Any:
    """Read what `save_assets` has stored, as the type `kind`."""
    readers = {
        ".parquet": lambda path: pq.ParquetFile(path).read().column(0).combine_chunks(),
        ".npy": lambda path: np.load(path, allow_pickle=False),
        ".npz": sparse.load_npz,
        "": lambda path: path.resolve(strict=True),
    }
    path = folder / _INDEX
    try:
        index = json.loads(path.read_bytes())
        check_format(index, path)
        assets = dict(index["values"])
        for name in index["files"]:
            path = folder / Path(name).name
            assets[path.stem.partition("@")[0]] = readers[path.suffix](path)
        return as_type(kind, migrate.assets(assets, index["format"]))
    except InputError:
        raise
    except (OSError, ValueError, KeyError, EOFError, BadZipFile, pa.ArrowException) as error:
        reason = " ".join(str(error).split())
        raise InputError(f"{path} is missing or damaged ({reason}). Copy the whole run's folder again.") from None
