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
    """Patch each of these libraries as the script imports it."""
    hooks: dict[str, Callable[[ModuleType], None]] = dict.fromkeys(_NATIVE, partial(_redirect, patches, held))
    hooks["huggingface_hub.hf_api"] = partial(_hold_uploads, patches, held)
    hooks["huggingface_hub.file_download"] = partial(skip_weights, patches, held)
    hooks["huggingface_hub.repocard"] = partial(_start_cards_afresh, patches, held)
    after_import(patches, hooks)


def _redirect(patches: Patches, held: HeldBack, module: ModuleType) -> None:
    for name, position, keyword, mode in _NATIVE[module.__name__]:
        holder, _, attribute = name.rpartition(".")
        owner = getattr(module, holder) if holder else module
        patches.set(owner, attribute, _redirected(getattr(owner, attribute), held, position, keyword, mode))


def _redirected(real: Any, held: HeldBack, position: int, keyword: str, fixed_mode: str) -> Callable[..., Any]:
    """Wrap a native function or class, so that it gets the sandbox's path in place of the script's."""

    def call(*args: Any, **kwargs: Any) -> Any:
        mode = fixed_mode or _mode_given(args[position + 1 :], kwargs)
        if kwargs.get("filesystem") is None:
            if position < len(args):
                args = (*args[:position], held.place(args[position], mode), *args[position + 1 :])
            if keyword in kwargs:
                kwargs[keyword] = held.place(kwargs[keyword], mode)
        return pass_on(real, *args, **kwargs)

    if not isinstance(real, type):
        return wraps(real)(call)
    # A class stays one, so that `isinstance` still works with it.
    methods = {"__call__": staticmethod(call), "__instancecheck__": lambda _, value: isinstance(value, real)}
    metaclass = type("Redirected", (type,), methods)
    return metaclass(real.__name__, (), {})


def _mode_given(after_path: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    positional = after_path[0] if after_path else "r"
    return kwargs.get("mode", positional).replace("b", "")


class _Receipt(str):
    """What the Hub would have answered, as far as scripts look at it."""

    repo_id = property(str)
    url = repo_url = commit_url = oid = repo_id
    pr_url = pr_revision = None


def _hold_uploads(patches: Patches, held: HeldBack, module: ModuleType) -> None:
    """Replace the calls that change the Hub. Its only switch, `HF_HUB_OFFLINE`, would stop downloads too."""

    def hold(name: str, *args: Any, **kwargs: Any) -> Any:
        repo_id = kwargs.get("repo_id")
        if not repo_id and args and name == "create_repo":
            repo_id = args[0]
        receipt = _Receipt(repo_id or "")
        held.uploads.append(f"{name} {receipt}".strip())
        if not kwargs.get("run_as_future"):
            return receipt
        future: Future[_Receipt] = Future()
        future.set_result(receipt)
        return future

    for name in filter(_CHANGES_THE_HUB.match, dir(module.HfApi)):
        patches.set(module.HfApi, name, staticmethod(partial(hold, name)))
        if hasattr(module, name):
            patches.set(module, name, partial(hold, name))


def _start_cards_afresh(patches: Patches, held: HeldBack, module: ModuleType) -> None:
    """Say that a repository which was only pretended has no model card. `push_to_hub` asks for it at once."""
    download = module.hf_hub_download

    def card(repo_id: str, *args: Any, **kwargs: Any) -> Any:
        if f"create_repo {repo_id}" in held.uploads:
            raise pkgutil.resolve_name("huggingface_hub.utils:EntryNotFoundError")(f"{repo_id} has no card yet.")
        return download(repo_id, *args, **kwargs)

    patches.set(module, "hf_hub_download", card)
