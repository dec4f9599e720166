"""`oomkit predict`."""

from pathlib import Path

from oomkit.config.build import load_task
from oomkit.config.tree import Config
from oomkit.data.writer import write_blocks
from oomkit.messages import InputError, log
from oomkit.training import Task


def predict(config: Config) -> int:
    options = {name: value for name, value in config.items() if value is not None}
    task, output, source = load_task(options.pop("run")), Path(options.pop("output")), options.pop("input", None)
    check_output(output, source, config["history"], config["corpus"])
    move(task, options.pop("device"))
    rows = write_blocks(task.predict_blocks(source, **options), output)
    log.info("Wrote %s rows to %s.", f"{rows:,}", output)
    return 0


def check_output(output: Path, *inputs: str | None) -> None:
    if any(source and output.resolve() == Path(source).resolve() for source in inputs):
        raise InputError(f"output={output} is the input file. Choose another name.")


def move(task: Task, device: str) -> None:
    try:
        task.to(device)
    except (RuntimeError, AssertionError) as error:  # the second is torch's word for "built without CUDA"
        raise InputError(f"device={device} cannot be used: {error}") from None
