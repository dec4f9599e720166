"""`oomkit predict`."""

import sys
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pyarrow as pa
from torch import nn

from oomkit.config.build import task_package
from oomkit.config.load import load_predictor
from oomkit.config.tree import Config
from oomkit.data.writer import WRITERS, write_blocks, written_columns
from oomkit.runs.folder import RunFolder
from oomkit.runs.outputs import checked_output
from oomkit.serving import Predictor
from oomkit.support.messages import InputError, log
from oomkit.support.patches import Patches
from oomkit.support.resources import shipped_cases

_FILES = "history", "items", "exclude", "item_keywords", "corpus"


def predict(config: Config) -> int:
    options = {name: value for name, value in config.items() if value is not None}
    run = RunFolder(options.pop("run"))
    output = Path(options.pop("output"))
    source = options.pop("input", None)
    if task_package(run.config()) in shipped_cases():
        _keep_pandas_out()
    predictor = load_predictor(run.path)
    if isinstance(predictor, Predictor):
        predictor.answers_once = True
    move(predictor, options.pop("device"))

    blocks = predictor.predict_blocks(source, **options)
    first = list(islice(blocks, 1))  # by its columns, a file that an earlier request wrote is told from an input
    columns = first[0].column_names if first else None
    inputs = [source, *map(config.get, _FILES), *run.inputs()]
    target = checked_output(f"output={output}", output, WRITERS, inputs, lambda path: written_columns(path) == columns)
    rows = write_blocks(chain(first, blocks), target)
    log.info("Wrote %s rows to %s.", f"{rows:,}", output)
    return 0


def _keep_pandas_out() -> None:
    """Let Arrow find that there is no pandas. It looks once, for its first array, and the import takes 0.3 s."""
    with Patches() as patches:
        patches.set(sys, "meta_path", [_WithoutPandas(), *sys.meta_path])
        pa.array([0])
        pa.array(np.zeros(1))


class _WithoutPandas:
    def find_spec(self, name: str, *_: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)


def move(module: nn.Module, device: str) -> None:
    try:
        module.to(device)
    except (RuntimeError, AssertionError) as error:  # the second is torch's word for "built without CUDA"
        raise InputError(f"device={device} cannot be used: {error}") from None
