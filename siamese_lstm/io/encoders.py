"""A pretrained encoder's files: fetched or copied once, and opened with no pickle and no code of their own."""

import hashlib
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from oomkit.support.cache import cached_folder
from oomkit.support.messages import InputError
from oomkit.support.unchanged import UnchangedFile

if TYPE_CHECKING:
    from sentence_transformers import SentenceTransformer

_KINDS = "*.json", "*.safetensors", "*.txt", "*.model", "*.codes"  # settings, weights and tokenizers
_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_GIVE_A_FOLDER = "To use a folder that sentence-transformers or transformers saved, set model.encoder=FOLDER."


def fetch_encoder(name: str) -> Path:
    """Return the cache's copy of an encoder, which is a folder or a name on the Hugging Face Hub."""
    _require_library()
    source = Path(name).expanduser()
    source = source.resolve() if source.is_dir() else _download(name)
    with _explained(name):
        module_list = source / "modules.json"
        modules = json.loads(module_list.read_bytes()) if module_list.exists() else []
        folders = {source, *(source / Path(module["path"]).name for module in modules)}
    files = sorted(file for folder in folders for kind in _KINDS for file in folder.glob(kind))
    if not any(file.suffix == ".safetensors" for file in files):
        raise InputError(f"{name} has no .safetensors file. Weights in other formats are pickles, and are not loaded.")
    version = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    return cached_folder("encoders", str(source), version, partial(_copy, source, files))


def _download(name: str) -> Path:
    from huggingface_hub import snapshot_download

    try:
        skipped = ["onnx/*", "openvino/*"]
        return Path(snapshot_download(name, allow_patterns=list(_KINDS), ignore_patterns=skipped))
    except Exception as error:  # the Hub's client raises its own errors, and those of its HTTP library
        offline = "LocalEntry" in type(error).__name__ or not isinstance(error, ValueError | OSError)
        why = "the Hub cannot be reached" if offline else "the Hub has no such OWNER/NAME, or refuses it"
        raise InputError(f"model.encoder={name} is no folder, and {why}. {_GIVE_A_FOLDER}") from None


def _copy(source: Path, files: list[Path], folder: Path) -> None:
    """Copy the files into the cache. Links would not do: a run reads the word table there, even without the source."""
    for file in files:
        target = folder / file.relative_to(source)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, target)


def encoder_digest(folder: Path) -> str:
    """Return a hash of the encoder's files, from their names and sizes."""
    sizes = sorted((file.relative_to(folder).as_posix(), file.stat().st_size) for file in folder.rglob("*.*"))
    return hashlib.sha256(repr(sizes).encode()).hexdigest()


def open_encoder(folder: Path) -> "SentenceTransformer":
    """Return the folder's `SentenceTransformer`, with its own pooling, prompts and tokenizer."""
    _require_library()
    from sentence_transformers import SentenceTransformer
    from transformers.utils import logging

    if pickled := next(folder.rglob("*.bin"), None):
        raise InputError(f"{pickled} is a pickle, and is not loaded. An encoder's weights must be safetensors.")
    logging.disable_progress_bar()
    options = {"use_safetensors": True, "dtype": torch.float32, "use_kernels": False}  # those are remote code
    with _explained(folder):
        encoder = SentenceTransformer(
            str(folder), device="cpu", local_files_only=True, trust_remote_code=False, model_kwargs=options
        )
    if encoder.transformers_model is None:
        raise InputError(f"{folder} holds no transformer, and so nothing that recipe=pretrained can fine-tune.")
    return encoder


class StoredTable(NamedTuple):
    """Where a table of words lies in a safetensors file."""

    file: UnchangedFile
    start: int
    width: int
    dtype: torch.dtype

    @classmethod
    def find(cls, folder: Path, table: Tensor) -> "StoredTable":
        """Find a loaded table by its shape and its first and last rows. Its name differs among architectures."""
        for file in sorted(folder.rglob("*.safetensors")):
            with file.open("rb") as stream:
                header_size = int.from_bytes(stream.read(8), "little")
                header = json.loads(stream.read(header_size))
                data_start = stream.tell()
            for entry in header.values():
                if entry.get("shape") == list(table.shape) and entry["dtype"] in _TYPES:
                    start = data_start + entry["data_offsets"][0]
                    stored = cls(UnchangedFile(file), start, table.size(1), _TYPES[entry["dtype"]])
                    if stored.read([0, len(table) - 1]).equal(table[[0, -1]].cpu()):
                        return stored
        raise InputError(f"The encoder in {folder} has no table of words among its weights.")

    def read(self, rows: list[int]) -> Tensor:
        """Return [rows, width] of the table, as float32."""
        with _explained(self.file.path):
            values = self.file.read_rows(rows, self.width * self.dtype.itemsize, self.start)
        return torch.from_numpy(values).view(self.dtype).float()


def _require_library() -> None:
    if not find_spec("sentence_transformers"):
        raise InputError(
            "A pretrained encoder needs sentence-transformers. In oomkit's folder: pip install '.[pretrained]'"
        )


@contextmanager
def _explained(source: object) -> Iterator[None]:
    """Turn a failure to load an encoder into an `InputError` with the first sentence of its reason."""
    try:
        yield
    except (torch.OutOfMemoryError, InputError):
        raise
    except Exception as error:  # the libraries' loaders raise a dozen kinds
        reason = " ".join(str(error).split()).split(". ")[0]
        raise InputError(f"{source} cannot be read as an encoder: {reason}.") from None
