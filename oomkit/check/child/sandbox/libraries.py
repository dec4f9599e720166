"""Libraries that go round Python's file functions: common native writers, and the Hugging Face Hub's client."""

import pkgutil
import re
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial, wraps
from types import ModuleType
from typing import Any

from oomkit.check.child.sandbox.held import HeldBack
from oomkit.check.child.sandbox.hub import skip_weights
from oomkit.support.patches import Patches, after_import, pass_on

# For each module: a function, the position and the name of its path, and the mode in which it opens that.
# Where that is empty, the caller gives the mode next.
_NATIVE = {
    "sqlite3.dbapi2": [("connect", 0, "database", "a")],
    "safetensors": [("serialize_file", 1, "filename", "w"), ("safe_open", 0, "filename", "r")],
    "tokenizers": [("Tokenizer.save", 1, "path", "w"), ("Tokenizer.from_file", 0, "path", "r")],
    "pyarrow": [("OSFile", 0, "path", ""), ("memory_map", 0, "path", "")],
    "pyarrow.csv": [("write_csv", 1, "output_file", "w"), ("read_csv", 0, "input_file", "r")],
    "pyarrow.feather": [("write_feather", 1, "dest", "w"), ("read_table", 0, "source", "r")],
    "pyarrow.parquet.core": [
        ("ParquetWriter.__init__", 1, "where", "w"),
        ("ParquetFile.__init__", 1, "source", "r"),
        ("read_table", 0, "source", "r"),
    ],
}
_CHANGES_THE_HUB = re.compile(
    r"(create|upload|preupload|delete|permanently|update|move|merge|duplicate|super_squash|copy|batch|sync)_"
)


def install(patches: Patches, held: HeldBack) -> None:
    hooks: dict[str, Callable[[ModuleType], None]] = dict.fromkeys(_NATIVE, partial(_redirect, patches, held))
    hooks["huggingface_hub.hf_api"] = partial(_hold_uploads, patches, held)
    hooks["huggingface_hub.file_download"] = partial(skip_weights, patches, held)
    hooks["huggingface_hub.repocard"] = partial(_start_cards_afresh, patches, held)
    after_import(patches, hooks)


def _redirect(patches: Patches, held: HeldBack, module: ModuleType) -> None:
    def redirected(real: Any, position: int, keyword: str, fixed_mode: str) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            mode = fixed_mode or kwargs.get("mode", next(iter(args[position + 1 :]), "r")).replace("b", "")
            if kwargs.get("filesystem") is None:
                args = tuple(held.place(value, mode) if n == position else value for n, value in enumerate(args))
                kwargs |= {keyword: held.place(kwargs[keyword], mode)} if keyword in kwargs else {}
            return pass_on(real, *args, **kwargs)

        if not isinstance(real, type):
            return wraps(real)(call)
        methods = {"__call__": staticmethod(call), "__instancecheck__": lambda _, value: isinstance(value, real)}
        return type("Redirected", (type,), methods)(real.__name__, (), {})

    for name, position, keyword, mode in _NATIVE[module.__name__]:
        holder, _, attribute = name.rpartition(".")
        owner = getattr(module, holder) if holder else module
        patches.set(owner, attribute, redirected(getattr(owner, attribute), position, keyword, mode))


class _Receipt(str):
    """What the Hub would have answered, as far as scripts look at it."""

    repo_id = property(str)
    url = repo_url = commit_url = oid = repo_id
    pr_url = pr_revision = None


def _hold_uploads(patches: Patches, held: HeldBack, module: ModuleType) -> None:
    """The Hub's only switch, `HF_HUB_OFFLINE`, would stop the download of the model too."""

    def hold(name: str, *args: Any, **kwargs: Any) -> Any:
        receipt = _Receipt(kwargs.get("repo_id") or (args[0] if args and name == "create_repo" else ""))
        held.uploads.append(f"{name} {receipt}".strip())
        future: Future[_Receipt] = Future()
        future.set_result(receipt)
        return future if kwargs.get("run_as_future") else receipt

    for name in filter(_CHANGES_THE_HUB.match, dir(module.HfApi)):
        patches.set(module.HfApi, name, staticmethod(partial(hold, name)))
        if hasattr(module, name):
            patches.set(module, name, partial(hold, name))


def _start_cards_afresh(patches: Patches, held: HeldBack, module: ModuleType) -> None:
    """`push_to_hub` reads the model card of the repository that it believes it has just made."""
    download = module.hf_hub_download

    def card(repo_id: str, *args: Any, **kwargs: Any) -> Any:
        if f"create_repo {repo_id}" in held.uploads:
            raise pkgutil.resolve_name("huggingface_hub.utils:EntryNotFoundError")(f"{repo_id} has no card yet.")
        return download(repo_id, *args, **kwargs)

    patches.set(module, "hf_hub_download", card)
