"""`oomkit predict`."""

from pathlib import Path

from oomkit.config.build import load_task
from oomkit.config.tree import Config
from oomkit.data.writer import write_blocks
from oomkit.messages import InputError, log


def predict(config: Config) -> int:
    options = {name: value for name, value in config.items() if value is not None}
    task, output, source = load_task(options.pop("run")), Path(options.pop("output")), options.pop("input", None)
    if source and output.resolve() == Path(source).resolve():
        raise InputError(f"output={output} is the input file. Choose another name.")
    try:
        task.to(options.pop("device"))
    except (RuntimeError, AssertionError) as error:  # the second is torch's word for "built without CUDA"
        raise InputError(f"device={config['device']} cannot be used: {error}") from None
    rows = write_blocks(task.predict_blocks(source, **options), output)
    log.info("Wrote %s rows to %s.", f"{rows:,}", output)
    return 0
