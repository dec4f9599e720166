"""What surrounds the steps of `oomkit train`: the folder, its lock, and the results, however the run ends."""

import copy
import sys
from collections.abc import Callable
from contextlib import nullcontext, suppress
from time import perf_counter
from typing import Any

import torch
from pytorch_lightning import Callback
from pytorch_lightning.loggers import Logger

from oomkit.cli.origin import cure_of, source_of
from oomkit.cli.page import write_page
from oomkit.cli.plan import advise_sharding, make_trace
from oomkit.cli.results import Result, headline_of, metrics_of, print_results, score_names_of, start_of
from oomkit.config.build import build, build_callbacks
from oomkit.config.compose import Composed
from oomkit.data import DataModule
from oomkit.memory import MemoryCallback, Report
from oomkit.memory.cuda.machine import is_out_of_memory
from oomkit.runs import checkpoint, lineage
from oomkit.runs.confine import check_links
from oomkit.runs.folder import RunFolder
from oomkit.runs.outputs import check_place
from oomkit.support.console import is_first_process
from oomkit.support.messages import InputError, log, shell_word
from oomkit.support.signals import Interrupted, interrupt_now, on_signals
from oomkit.support.system import peak_rss, time_of_day
from oomkit.training import Task
from oomkit.training.device import WarnWithoutTritonKernel, chosen_kernels, working_device
from oomkit.training.fit import Fit
from oomkit.training.guard import Diverged
from oomkit.training.processes import has_lost_a_process
from oomkit.training.trainer import make_trainer

_EXIT_STATUS = {"ok": 0, "failed": 1, "over_budget": 3, "diverged": 4}


class Run:
    """One call of `oomkit train`."""

    def __init__(self, job: Composed) -> None:
        config = self.config = job.config
        self._config_dir = job.config_dir
        self.folder = RunFolder(config["out"])
        self._changed = job.changed
        if config["resume"]:
            self._changed = self.folder.changed_settings() | job.changed
        self.is_first = is_first_process()
        self.writes = self.is_first and not (config["plan"] and config["resume"])
        self.fallback: dict[str, Any] = {}  # the Trainer's options that change if the card cannot be used
        self.fit: Fit | None = None
        self.data: DataModule | None = None
        self.goes_on = bool(config["resume"]) and self.folder.is_set_up()  # otherwise it starts from the beginning
        self.began = perf_counter()
        self.trace = make_trace(config, gpu=config["memory"]["gpu"])
        self._named_loggers: list[Logger] = []  # those of the `logger` group

    def execute(self, steps: Callable[[], Report]) -> int:
        """Take the steps as the folder's only writer, record how they ended, and return the exit status."""
        config = self.config
        if not config["resume"]:
            check_place(f"out={self.folder.path}", self.folder.path)
        kernels = chosen_kernels(config["triton"] and not config["plan"])
        lock = self.folder.locked() if self.writes else nullcontext()
        with working_device(config["trainer"], config["plan"]) as fallback, lock, kernels:
            self.fallback = fallback
            self._check_folder()
            return self._recording(steps)

    def _check_folder(self) -> None:
        if self.config["resume"]:
            self.folder.check_resumable()
            if self.writes:
                self.folder.remove_leftovers()
            check_links(self.folder, self.config)
        elif self.is_first:
            self.folder.check_unused()

    def _recording(self, steps: Callable[[], Report]) -> int:
        try:
            with on_signals(interrupt_now):
                report = steps()
        except Diverged as error:
            return self._finish("diverged", self.trace.report, str(error))
        except Interrupted as error:
            if self.fit:
                message = f"{error} Go on with resume={shell_word(self.folder.path)}"
                self._finish("interrupted", self.trace.report, message)
            return 128 + error.signal_number
        except Exception as error:
            if is_out_of_memory(error):
                return self._finish("over_budget", self._with_advice(self.trace.report))
            if has_lost_a_process(error):
                return self._finish_without_a_process()
            self._clean_up_after(error)
            raise
        if not self.fit:  # a plan
            return self._finish(report.status, report)
        return self._finish("ok", report, self.fit.advice)

    def _finish_without_a_process(self) -> int:
        message = f"Another process has died or cannot be reached. Go on with resume={shell_word(self.folder.path)}"
        if not self.is_first:  # whose console is quiet, and the first may be the one
            print(message, file=sys.stderr)
        return self._finish("failed", self.trace.report, message)

    def _clean_up_after(self, error: Exception) -> None:
        """Record a failure in the folder. A new run that is refused before its first step frees the folder instead."""
        if not self.fit:
            return
        if not isinstance(error, InputError):
            with suppress(OSError):  # the disk may be what failed
                self._finish("failed", self.trace.report, f"{type(error).__name__}: {error}")
        elif not self.fit.history.steps_run and not self.config["resume"]:
            checkpoint.remove(self.folder.start)
            self.folder.abandon()  # Lightning builds the optimizer and its scheduler this late

    def _with_advice(self, report: Report) -> Report:
        budget = report.free_memory_cap_bytes or report.budget_bytes
        # Among several processes there is no time to plan: Lightning kills all once one of them has ended.
        is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        if self.data and budget and not is_distributed:
            advise_sharding(self.config, self.data, report, budget)
        return report

    def trainer_settings(self) -> tuple[dict[str, Any], list[Callback]]:
        """Build the Trainer's options and callbacks. Bad ones are refused here, while the folder is still empty."""
        config = self.config
        options = build(config["trainer"], "trainer") | self.fallback | {"default_root_dir": self.folder.path}
        self._named_loggers = self._loggers()
        if self._named_loggers:
            own = [options["logger"]] if isinstance(options["logger"], Logger) else []
            options["logger"] = self._named_loggers + own
        callbacks = build_callbacks(config)
        make_trainer(options, callbacks)
        if config["triton"]:
            callbacks.append(WarnWithoutTritonKernel())
        trace_all = config["memory"]["trace_all"] or bool(config["bug"])
        callbacks.append(MemoryCallback(within=self.trace, trace_all=trace_all))
        return options, callbacks

    def fit_task(self, task: Task, data: DataModule, options: dict[str, Any], callbacks: list[Callback]) -> None:
        """Run the stages of a `Fit`. If the task finds that it has ended too early, go on with more epochs."""
        config = self.config
        while True:
            self._store_setup(data)
            self.fit = Fit(
                task,
                data,
                self.folder,
                options,
                callbacks,
                refit=config["refit"],
                patience=config["patience"],
                save_every=config["save_every"],
            )
            self.fit.run()
            epochs = self.fit.epochs_with_overtime()
            if epochs is None:
                return
            options["max_epochs"] = epochs
            config["trainer"]["max_epochs"] = epochs  # so that a resumed run has the same length

    def _store_setup(self, data: DataModule) -> None:
        """Store the config, and what the model knows of the data."""
        if self.is_first:
            # The config comes first: with it, a run that a full disk stops here can be resumed or started again.
            self.folder.write_config(self.config, self._changed, data.fingerprint, data.found)
            if not self.goes_on and not self.fit:
                lineage.store(data, self.folder)
            try:
                self.folder.config()
            except InputError as error:
                log.warning("This run will not open for predict or resume. %s", error)
        for logger in self._named_loggers:
            logger.log_hyperparams(self.config)

    def _loggers(self) -> list[Logger]:
        """Build the `logger` group. A relative `save_dir` is inside the run's folder, wherever that has been moved."""
        given = copy.deepcopy(self.config["logger"])
        if "_target_" in given:  # one logger without a name
            given = {"logger": given}
        nodes = {name: node for name, node in given.items() if node}
        for node in nodes.values():
            if node.get("save_dir") is not None:
                node["save_dir"] = str(self.folder.path / node["save_dir"])
        return list(build(nodes, "logger").values())

    def _finish(self, status: str, report: Report, message: str | None = None) -> int:
        """Write and print the results, and return the exit status."""
        exit_status = _EXIT_STATUS.get(status, 0)
        if not self.is_first:
            return exit_status
        result = self._result(status, message)
        if not self.fit and not self.config["resume"]:
            self.folder.write_config(self.config, self._changed, None)
        if self._repeats_stored(result):
            log.info("Nothing was left to train, so the run's report stands. To go on, raise its trainer.max_* limit.")
            return 0
        if self.writes:
            history = self.fit.history.to_dicts() if self.fit else self.folder.rows()
            write_page(self.folder.report, result, report, history, self.fit)
            report.peak_rss_bytes = peak_rss()
            self.folder.write_result({**report.to_dict(), **result})
        print_results(result, report)
        log.info("Report: %s", self.folder.report)
        return exit_status

    def _repeats_stored(self, result: Result) -> bool:
        """Tell whether a finished run was resumed, took no step, and has the report of these results already."""
        if not self.fit or self.fit.history.steps_run or result["status"] != "ok":
            return False
        stored = self.folder.result()
        return stored.get("status") == "ok" and stored["metrics"] == result["metrics"] and self.folder.report.exists()

    def _result(self, status: str, message: str | None) -> Result:
        fit = self.fit
        if fit and fit.history.rows:
            metrics = metrics_of(fit)
            start = start_of(fit)
        else:  # a resumed run that ended before it got going keeps those that it had
            stored = self.folder.result()
            metrics = stored.get("metrics", {})
            start = stored.get("start")
        counts = dict(self.data.counts) if self.data else {}
        if fit:
            counts |= fit.scored_samples
        config = self.config
        return Result(
            case=config["case"],
            recipe=config["recipe"],
            size=config.get("size"),
            bug=config["bug"],
            status=status,
            message=message,
            cure=cure_of(config, self._changed, self._config_dir, has_failed=status in ("over_budget", "diverged")),
            metrics=metrics,
            start=start,
            score_names=score_names_of(fit, metrics) if fit else {},
            source=source_of(config, self.data),
            data=counts,
            settings=self._changed,
            monitor=f"val_{fit.task.monitor}" if fit else None,
            headline=headline_of(fit) if fit and status == "ok" else None,
            device=fit.device if fit else None,
            seconds=round(perf_counter() - self.began, 2),
            finished=time_of_day(),
        )
