"""Private names are used in one module, and each is still there."""

import ast
import re
from functools import reduce
from importlib import import_module
from pathlib import Path

import pytest
import torch
from helpers import ROOT

from oomkit.memory import internals

SOURCE = Path(internals.__file__).read_text()
PRIVATE = r"(?<![\w.])(?:torch|pytorch_lightning|lightning)(?:\.\w+)*\._[a-zA-Z][\w.]*"


@pytest.mark.parametrize("name", sorted(set(re.findall(PRIVATE, SOURCE))))
def test_a_private_name_of_torch_is_still_there(name):
    try:
        found = reduce(getattr, name.split(".")[1:], torch)
    except AttributeError:
        found = import_module(name)
    assert found is not None


def test_the_private_names_of_lightning_are_still_there():
    from pytorch_lightning import Trainer, callbacks
    from pytorch_lightning.trainer import trainer
    from pytorch_lightning.utilities import CombinedLoader

    from oomkit.support.patches import Patches

    internals.set_loaders(combined := CombinedLoader([[1]]), [[2]])
    assert combined.flattened == [[2]]
    assert callable(Trainer(logger=False)._checkpoint_connector.dump_checkpoint)
    with Patches() as patches:  # which refuses to set what is not there
        internals.keep_no_checkpoints(patches, trainer, callbacks)


def test_no_other_module_of_the_tracer_or_of_check_uses_one():
    found = []
    for path in (*(ROOT / "oomkit/memory").rglob("*.py"), *(ROOT / "oomkit/check").rglob("*.py")):
        if path.name == "internals.py":
            continue
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                names = [f"{node.module}.{alias.name}" for alias in node.names]
            elif isinstance(node, ast.Attribute) and node.attr.startswith("_"):
                names = [ast.unparse(node)]
            else:
                continue
            found += [(path.name, name) for name in names if re.match(PRIVATE, name)]
    assert not found
