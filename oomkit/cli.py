"""The `oomkit` command. Torch is imported only once the command line is known to be sound."""

import argparse
import gc
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from oomkit.config.catalog import describe_cases
from oomkit.messages import InputError
from oomkit.trust import vouch_for
from oomkit.units import parse_bytes

_TRAIN_HELP = """\
Settings are key=value. The main ones (--cfg prints all):
  case=NAME  recipe=reference|tuned  size=smoke|demo|source  seed=0
  data.train=PATH  data.val=PATH  data.test=PATH  data.columns=[a,b]  data.encoding=NAME  data.batch_size=N
  bug=FLAG|[a,b]|original  memory.budget=11GiB  plan=true
  out=DIR  resume=DIR  init_from=DIR  trainer.max_epochs=N  trainer.max_steps=N  trainer.devices=N

Cases, with their recipes and bug flags:
"""
_PREDICT_HELP = """\
Settings are key=value:
  run=DIR  input=PATH  output=FILE.csv|.jsonl|.parquet
  export=vectors  k=20  columns=[a,b]  encoding=NAME  header=true|false  device=cpu
"""
_EXIT_HELP = "Exit status: 0 done, 2 bad input, 3 over the memory budget, 4 loss not finite, 130 or 143 interrupted."


def main(argv: Sequence[str] | None = None) -> int:
    commands = {"train": _train, "predict": _predict, "check": _check}
    parser = argparse.ArgumentParser("oomkit", description="Try oomkit COMMAND --help.", epilog=_EXIT_HELP)
    parser.add_argument("command", choices=commands)
    argv = sys.argv[1:] if argv is None else list(argv)
    command = commands[parser.parse_args(argv[:1]).command]
    try:
        return command(argv[1:])
    except (InputError, OSError) as error:
        message = str(error).replace("data.encoding=", "encoding=") if command is _predict else error
        print(f"Error: {message}", file=sys.stderr)
        return 2 if isinstance(error, InputError | PermissionError) else 1
    except KeyboardInterrupt:
        return 130


def _parser(name: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        f"oomkit {name}", description=description, formatter_class=argparse.RawDescriptionHelpFormatter, add_help=False
    )
    parser.add_argument("settings", nargs="*", metavar="key=value")
    parser.add_argument("-h", "--help", action="store_true", help="show this help")
    return parser


def _start_output() -> None:
    from oomkit.console import show_notes

    show_notes()
    # Lightning's tips are about choices that oomkit has made on purpose.
    warnings.filterwarnings("ignore", module="pytorch_lightning|lightning_fabric")


@contextmanager
def _importing_torch() -> Iterator[None]:
    """These imports make a million objects that never die. Each pass of the collector over them takes 0.5 s."""
    if "torch" in sys.modules:
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _train(argv: list[str]) -> int:
    parser = _parser("train", "Train a case on your files, or on generated data.")
    parser.add_argument("-m", "--multirun", action="store_true", help="run every combination of key=a,b values")
    parser.add_argument("--config-dir", "-cd", type=Path, metavar="DIR", help="find more cases in DIR/case/")
    parser.add_argument("--cfg", nargs="?", const="job", choices=["job"], help="print the config and stop")
    # Hydra's `--cfg job` works too, but a setting after a bare `--cfg` is not its value.
    argv = ["--cfg=job" if word == "--cfg" and argv[n + 1 : n + 2] != ["job"] else word for n, word in enumerate(argv)]
    options = parser.parse_intermixed_args(argv)
    if options.help:
        print(parser.format_help(), _TRAIN_HELP + describe_cases(options.config_dir), "", _EXIT_HELP, sep="\n")
        return 0
    if options.config_dir:
        vouch_for(options.config_dir)  # a case's code may lie beside its config

    from oomkit.commands.sweep import new_folder, run_sweep
    from oomkit.config.compose import sweep, train_config

    _start_output()
    if options.multirun and not options.cfg:
        return run_sweep(options.settings, options.config_dir)
    if options.cfg:
        import yaml

        jobs = sweep(options.settings) if options.multirun else [options.settings]
        configs = [train_config(job, options.config_dir) for job in jobs]
        print(yaml.safe_dump_all(configs, sort_keys=False, allow_unicode=True), end="")
        return 0
    config = train_config(options.settings, options.config_dir)
    # Lightning starts further processes with this command line, and they must arrive at the same folder.
    if "LOCAL_RANK" in os.environ and "OOMKIT_OUT" in os.environ and not config["out"]:
        config["out"] = os.environ["OOMKIT_OUT"]
    config["out"] = os.environ["OOMKIT_OUT"] = config["out"] or str(new_folder(config["case"]))

    # Each large tensor comes fresh from the kernel. In huge pages that costs 1/512 of the page faults.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

    with _importing_torch():
        from oomkit.commands.train import train

    return train(config)


def _predict(argv: list[str]) -> int:
    parser = _parser("predict", "Predict with a trained run.")
    parser.add_argument("--config-dir", "-cd", type=Path, metavar="DIR", help="where the code of your own case is")
    options = parser.parse_intermixed_args(argv)
    if options.help:
        print(parser.format_help(), _PREDICT_HELP, _EXIT_HELP, sep="\n")
        return 0
    if options.config_dir:
        vouch_for(options.config_dir)

    from oomkit.config.compose import predict_config

    _start_output()
    config = predict_config(options.settings)

    with _importing_torch():
        from oomkit.commands.predict import predict

    return predict(config)


def _check(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "oomkit check",
        description="Say whether a PyTorch script fits a memory budget, which line is to blame, and what to change.",
        epilog="Exit status: 0 it fits, 3 it does not, 5 incomplete, 2 the script failed for a reason of its own.",
    )
    parser.add_argument("--budget", required=True, help="the card's memory, such as 11GiB")
    parser.add_argument("--measure", action="store_true", help="run the whole script for real, and not as a plan")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the status, memory and findings here")
    parser.add_argument("--html", type=Path, metavar="FILE", help="write the report here")
    parser.add_argument("script", type=Path)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="the script's own")
    options = parser.parse_args(argv)
    budget = parse_bytes(options.budget)
    if not options.script.is_file():
        raise InputError(f"{options.script} is no file. Name the script as you would for python.")

    from oomkit.commands.check import check

    return check(options.script.absolute(), options.arguments, budget, options.measure, options.json, options.html)
