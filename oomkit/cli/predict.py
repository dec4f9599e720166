"""`oomkit predict`."""

from itertools import chain, islice
from pathlib import Path

from torch import nn

from oomkit.config.load import load_predictor
from oomkit.config.tree import Config
from oomkit.data.writer import WRITERS, write_blocks, written_columns
from oomkit.runs.folder import RunFolder
from oomkit.runs.outputs import checked_output
from oomkit.support.messages import InputError, log

_FILES = "history", "items", "exclude", "item_keywords", "corpus"


def predict(config: Config) -> int:
    options = {name: value for name, value in config.items() if value is not None}
    run = RunFolder(options.pop("run"))
    output = Path(options.pop("output"))
    source = options.pop("input", None)
    predictor = load_predictor(run.path)
    move(predictor, options.pop("device"))

    blocks = predictor.predict_blocks(source, **options)
    first = list(islice(blocks, 1))  # by its columns, a file that an earlier request wrote is told from an input
    columns = first[0].column_names if first else None
    inputs = [source, *map(config.get, _FILES), *run.inputs()]
    target = checked_output(f"output={output}", output, WRITERS, inputs, lambda path: written_columns(path) == columns)
    rows = write_blocks(chain(first, blocks), target)
    log.info("Wrote %s rows to %s.", f"{rows:,}", output)
    return 0


def move(module: nn.Module, device: str) -> None:
    try:
        module.to(device)
    except (RuntimeError, AssertionError) as error:  # the second is torch's word for "built without CUDA"
        raise InputError(f"device={device} cannot be used: {error}") from None
