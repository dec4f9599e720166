"""The command line of `oomkit check`."""

import argparse
from pathlib import Path

from oomkit.check.catalog import CHANGES, parse_changes
from oomkit.check.job import DEFAULT_SECONDS, Job
from oomkit.support.cards import find_card
from oomkit.support.units import parse_bytes


def check_command(argv: list[str]) -> int:
    """Parse the command line, run the command, and return its exit status."""
    parser = _parser()
    options = parser.parse_args(argv)
    if fault := _fault_in(options):
        parser.error(fault)
    if options.gpu is not None:
        find_card(options.gpu)  # which refuses an unknown name
    job = _job(options)

    from oomkit.cli.check import Options, check

    paths = {"json": options.json, "html": options.html, "snapshot": options.snapshot}
    what_to_do = Options(
        measure=options.measure,
        fix=options.fix,
        largest=options.largest,
        fewest_ranks=options.nproc == "auto",
        outputs={option: path for option, path in paths.items() if path},
    )
    return check(job, what_to_do)


def _job(options: argparse.Namespace) -> Job:
    return Job(
        script=options.script if options.module else str(Path(options.script).absolute()),
        arguments=options.arguments,
        budget=None if options.budget is None else parse_bytes(options.budget),
        ram=None if options.ram is None else parse_bytes(options.ram),
        max_seconds=options.max_seconds,
        module=options.module,
        gpu=options.gpu,
        nproc=None if options.nproc in (None, "auto") else int(options.nproc),
        changes=[] if options.changes is None else parse_changes(options.changes),
        allow_side_effects=options.allow_side_effects,
        snapshot=bool(options.snapshot),
        show_output=options.show_output,
    )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "oomkit check",
        description="Say whether a PyTorch script fits a memory budget, which line is to blame, and what to change.",
        epilog="Exit status: 0 it fits, 3 it does not, 5 incomplete, 2 the script failed for a reason of its own.",
    )
    parser.add_argument("--gpu", metavar="NAME", help="the card, such as t4 or a100-80")
    parser.add_argument("--budget", help="the memory, such as 11GiB: for tensors, or with --gpu the card's size")
    parser.add_argument("--ram", metavar="SIZE", help="a limit for the tensors on the host, such as 32GiB")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--measure", action="store_true", help="run the whole script for real, and not as a plan")
    mode.add_argument("--fix", action="store_true", help="find the changes that make it fit, and plan them")
    mode.add_argument("--largest", metavar="LOW..HIGH", help="find the largest value of {} in its arguments that fits")
    parser.add_argument("--with", dest="changes", metavar="A,B", help=f"apply these changes: {', '.join(CHANGES)}")
    parser.add_argument(
        "--nproc", metavar="N", help="check one rank of a torchrun job of N; auto finds the fewest that fit"
    )
    parser.add_argument(
        "--max-seconds",
        type=float,
        default=DEFAULT_SECONDS,
        metavar="N",
        help=f"end a plan after this long, and report what it has seen (default: {DEFAULT_SECONDS:g})",
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the status, memory and findings here")
    parser.add_argument("--html", type=Path, metavar="FILE", help="write the report here")
    parser.add_argument(
        "--snapshot", type=Path, metavar="FILE.pickle", help="write the allocator's history, for PyTorch's memory_viz"
    )
    parser.add_argument("--show-output", action="store_true", help="show what the script prints in a plan")
    parser.add_argument(
        "--allow-side-effects",
        action="store_true",
        help="let a plan write to the network, and start child processes where there is no barrier",
    )
    parser.add_argument("-m", dest="module", action="store_true", help="the script is a module, as for python -m")
    parser.add_argument("script", help="a script, a notebook, or after -m a module")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="the script's own")
    return parser


def _fault_in(options: argparse.Namespace) -> str | None:
    """Describe the first option that is missing, out of range or at odds with another."""
    if options.budget is None and options.gpu is None:
        return "name the card with --gpu, such as --gpu t4, or its memory with --budget, such as --budget 11GiB"
    if options.nproc not in (None, "auto") and not (options.nproc.isdecimal() and int(options.nproc) > 0):
        return f"--nproc is {options.nproc}, but must be 1 or more, or auto"
    if options.nproc == "auto" and (options.measure or options.fix or options.largest):
        return "--nproc auto is a search of its own. Give a number beside --measure, --fix or --largest"
    if not options.max_seconds > 0:
        return f"--max-seconds is {options.max_seconds:g}, but must be above 0"
    if options.snapshot and options.measure:
        return "--snapshot is of a plan. In a real run, use torch.cuda.memory._record_memory_history"
    return None
