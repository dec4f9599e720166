"""Starting a script, a module or a notebook as Python or Jupyter would, with the hooks in its loops."""

import os
import re
import sys
from functools import cached_property
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

from oomkit.check.child.kernel import Kernel
from oomkit.check.child.loops.rewrite import compile_with_hooks
from oomkit.check.child.notebook import read_cells
from oomkit.check.job import Job
from oomkit.support.messages import InputError, quoted
from oomkit.support.patches import Patches

_NAMES_A_GPU = (
    rb"""(?m)^[^#\n]*(\.cuda\(|["'](cuda|nccl)|device_map|accelerator\W+(gpu|auto)|\b(Trainer|Accelerator|Fabric)\()"""
)
_LAUNCHERS = ("torch.distributed.run", "torch.distributed.launch", "accelerate.commands.launch")


class Program:
    """A script to run. Making one runs none of its code."""

    def __init__(self, path: Path, arguments: list[str]) -> None:
        self.path = path
        self.arguments = arguments
        self.name = path.name
        self.folder = path.parent  # first on sys.path
        self.own_packages: tuple[str, ...] = ()  # the user's code, even if installed
        self.notes: list[str] = []
        self.not_seen: list[str] = []
        self.main = ModuleType("__main__")

    def source(self) -> bytes:
        return self.path.read_bytes()

    @cached_property
    def names_a_gpu(self) -> bool:
        """Tell whether the source looks as if it would use a GPU."""
        return re.search(_NAMES_A_GPU, self.source()) is not None

    def prepare(self, patches: Patches) -> None:
        """Set `__main__`, the arguments and the import path as Python would."""
        patches.callback(sys.modules.__setitem__, "__main__", sys.modules["__main__"])
        sys.modules["__main__"] = self.main
        patches.set(sys, "argv", [str(self.path), *self.arguments])
        patches.set(sys, "path", [str(self.folder), *sys.path])
        patches.callback(os.chdir, Path.cwd())

    def start(self) -> None:
        self.main.__file__ = str(self.path)
        exec(compile_with_hooks(self.source(), str(self.path)), vars(self.main))


class _Module(Program):
    """A module, run as by `python -m`."""

    def __init__(self, name: str, arguments: list[str]) -> None:
        if name in _LAUNCHERS:
            raise InputError(f"{name} starts other processes. Name the script itself, after --nproc N.")
        self.module = name
        spec = _locate(name)
        if spec and spec.submodule_search_locations is not None:
            self.module = f"{name}.__main__"
            spec = _locate(self.module)
            if not spec:
                raise InputError(f"The package {name} has no __main__.py. Name a module in it, as -m {name}.train.")
        if not spec or not spec.origin or not spec.origin.endswith(".py"):
            raise InputError(f"There is no Python module {quoted(name)}. Name it as you would for python -m.")
        super().__init__(Path(spec.origin), arguments)
        self.name = name
        self.folder = Path.cwd()
        self.own_packages = (name.partition(".")[0], "__main__")

    def start(self) -> None:
        if package := self.module.rpartition(".")[0]:
            import_module(package)
        spec = find_spec(self.module)
        loader = spec.loader if spec else None
        vars(self.main).update(__package__=package, __spec__=spec, __loader__=loader)
        super().start()


class _Notebook(Program):
    """A notebook, whose cells run in order in its own folder."""

    def __init__(self, path: Path, arguments: list[str], plan: bool) -> None:
        super().__init__(path, arguments)
        self.cells = read_cells(path)
        self.kernel = Kernel(vars(self.main), plan, self.notes, self.not_seen)

    def source(self) -> bytes:
        return "\n".join(cell.python for cell in self.cells).encode()

    def start(self) -> None:
        os.chdir(self.folder)
        self.kernel.run(self.cells)


def find_program(job: Job, plan: bool = True) -> Program:
    """Return the job's script, module or notebook. Raise `InputError` if there is none."""
    if job.module:
        return _Module(job.script, list(job.arguments))
    path = Path(job.script)
    if not path.is_file():
        raise InputError(f"{path} is no file. Name the script as you would for python.")
    if path.suffix.lower() == ".ipynb":
        return _Notebook(path.absolute(), list(job.arguments), plan)
    return Program(path, list(job.arguments))


def _locate(name: str) -> ModuleSpec | None:
    """Find a module. Unlike `find_spec`, this imports none of the packages on the way."""
    parts = name.split(".")
    if not all(parts):
        return None
    spec = PathFinder.find_spec(parts[0], [str(Path.cwd()), *sys.path])
    if not spec and parts[0] not in sys.modules:
        spec = find_spec(parts[0])  # an editable install has a finder of its own
    for part in parts[1:]:
        if not spec:
            return None
        spec = PathFinder.find_spec(part, list(spec.submodule_search_locations or ()))
    return spec
