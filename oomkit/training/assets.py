"""Storing what a model knows of its data (ids, alphabets, click histories) in formats that run no code."""

import json
import shutil
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from scipy import sparse

from oomkit.files import write_text
from oomkit.folder import FORMAT, check_format
from oomkit.messages import InputError

_INDEX = "index.json"


def save_assets(assets: dict[str, Any], folder: Path) -> None:
    """Arrow arrays, NumPy arrays, SciPy sparse arrays and folders get files. Anything else must be JSON."""
    folder.mkdir(parents=True, exist_ok=True)
    files, values = [], {}
    for name, asset in assets.items():
        if isinstance(asset, pa.Array):
            pq.write_table(pa.table({name: asset}), path := folder / f"{name}.parquet")
        elif isinstance(asset, np.ndarray):
            np.save(path := folder / f"{name}.npy", asset, allow_pickle=False)
        elif sparse.issparse(asset):
            sparse.save_npz(path := folder / f"{name}.npz", asset, compressed=False)
        elif isinstance(asset, Path):
            shutil.copytree(asset, path := folder / name, copy_function=_link_or_copy, dirs_exist_ok=True)
        else:
            values[name] = asset
            continue
        files.append(path.name)
    write_text(folder / _INDEX, json.dumps({"format": FORMAT, "files": files, "values": values}))


def _link_or_copy(source: str, target: str) -> None:
    Path(target).unlink(missing_ok=True)
    try:
        Path(target).hardlink_to(source)
    except OSError:  # another file system
        shutil.copyfile(source, target)


def load_assets(folder: Path) -> dict[str, Any]:
    readers = {
        ".parquet": lambda path: pq.ParquetFile(path).read().column(0).combine_chunks(),
        ".npy": lambda path: np.load(path, allow_pickle=False),
        ".npz": sparse.load_npz,
        "": lambda path: path.resolve(strict=True),
    }
    try:
        index = json.loads((folder / _INDEX).read_bytes())
        check_format(index, folder / _INDEX)
        paths = [folder / Path(name).name for name in index["files"]]
        return index["values"] | {path.stem: readers[path.suffix](path) for path in paths}
    except InputError:
        raise
    except (OSError, ValueError, KeyError, EOFError, BadZipFile, pa.ArrowException) as error:
        raise InputError(f"{folder} is incomplete or damaged ({error}). Copy the whole run's folder again.") from None
