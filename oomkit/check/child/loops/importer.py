"""Importing the script's own modules, and some of its libraries', with hooks in their loops."""

import sys
from collections.abc import Callable, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import CodeType, ModuleType

from oomkit.check.child.loops.rewrite import compile_with_hooks

# These have hooks from the start, which only spares a plan the second start that would find them.
_KNOWN_FOR_LOOPS = (
    "diffusers.pipelines.",
    "ultralytics.engine.",
    "sentence_transformers.sentence_transformer.model",
    "stable_baselines3.common.on_policy",
    "stable_baselines3.common.off_policy",
    "stable_baselines3.ppo.ppo",
)


class Importer(MetaPathFinder):
    """Gives hooks to the script's own modules, and to the libraries' modules that are `followed`."""

    def __init__(self, is_users: Callable[[str, str], bool], followed: Sequence[str]) -> None:
        self.is_users = is_users
        self.followed = followed

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname in sys.builtin_module_names or fullname.partition(".")[0] == "oomkit":
            return None
        spec = PathFinder.find_spec(fullname, path)
        if not spec or not isinstance(spec.loader, SourceFileLoader) or not spec.origin:
            return None
        is_users = self.is_users(spec.origin, fullname)
        if not is_users and fullname not in self.followed and not fullname.startswith(_KNOWN_FOR_LOOPS):
            return None
        loader = _Loader(fullname, spec.origin)
        loader.is_users = is_users
        spec.loader = loader
        return spec


class _Loader(SourceFileLoader):
    is_users = True

    def get_code(self, fullname: str) -> CodeType:  # neither from nor into a cached .pyc
        return compile_with_hooks(self.get_data(self.path), self.path, is_users=self.is_users)
