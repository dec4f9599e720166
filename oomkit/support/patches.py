"""Replacing attributes for the length of a block, and telling our failures from those that only pass through us."""

import inspect
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial, wraps
from importlib.machinery import ModuleSpec
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, TypeVar

T = TypeVar("T")
Function = TypeVar("Function", bound=Callable[..., Any])

PASS_THROUGH_CODE: set[CodeType] = set()


def passes_through(function: Function) -> Function:
    """Mark a wrapper that only hands its caller's arguments on, so that an error from below is not blamed on it."""
    PASS_THROUGH_CODE.add(function.__code__)
    return function


@passes_through
def pass_on(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Make a call on the program's behalf, from a function that also has work of its own."""
    return function(*args, **kwargs)


def disguised(replacement: Callable[..., Any], real: Callable[..., Any]) -> Callable[..., Any]:
    """Return the replacement with the real function's name, signature and attributes, which libraries inspect."""

    @wraps(real)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return replacement(*args, **kwargs)
        except TypeError:
            with suppress(ValueError):  # a builtin may have no signature
                pass_on(inspect.signature(real).bind, *args, **kwargs)  # the caller's fault, if this raises too
            raise

    # `wraps` copies only `__dict__`, which lacks such methods as an `lru_cache`'s `cache_clear`.
    vars(call).update({name: getattr(real, name) for name in dir(real) if not name.startswith("__")})
    return call


class Patches(ExitStack):
    """A context whose replacements are undone when it ends."""

    def set(self, owner: Any, name: str, value: Any) -> None:
        """Replace an attribute. A function that does not yet wrap the real one is given that one's attributes."""
        real = getattr(owner, name)
        is_function = type(value) in (FunctionType, MethodType, partial)
        if callable(real) and is_function and not hasattr(value, "__wrapped__"):
            value = disguised(value, real)
        self.callback(setattr, owner, name, real)
        setattr(owner, name, value)

    def set_variables(self, **values: str) -> None:
        """Replace variables of the environment."""
        for name, value in values.items():
            if name in os.environ:
                self.callback(os.environ.__setitem__, name, os.environ[name])
            else:
                self.callback(os.environ.pop, name, None)
            os.environ[name] = value


def after_import(
    patches: Patches,
    hooks: Mapping[str, Callable[[ModuleType], None]],
    meanwhile: Callable[[Patches], None] | None = None,
) -> None:
    """Call each hook with its module, before anyone else can take a name from it.

    `meanwhile` makes patches that last only while such a module is being imported.
    """
    for name in hooks.keys() & sys.modules.keys():
        hooks[name](sys.modules[name])
    patches.set(sys, "meta_path", [_Finder(hooks, meanwhile), *sys.meta_path])


class _Finder:
    """An import finder that lets the others find a module, and calls its hook once it has run."""

    def __init__(
        self, hooks: Mapping[str, Callable[[ModuleType], None]], meanwhile: Callable[[Patches], None] | None
    ) -> None:
        self.hooks = hooks
        self.meanwhile = meanwhile

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if name not in self.hooks:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]  # one of them may have a hook for this module too
        specs = (finder.find_spec(name, path, target) for finder in later)
        spec = next(filter(None, specs), None)
        if not spec or not spec.loader:
            return None
        run = spec.loader.exec_module

        def exec_module(module: ModuleType) -> None:
            with Patches() as patches:
                if self.meanwhile:
                    self.meanwhile(patches)
                pass_on(run, module)
            self.hooks[name](module)

        spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec
