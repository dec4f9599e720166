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

from oomkit.cli.plan import advise_sharding, make_trace
from oomkit.cli.results import headline_of, metrics_of, print_results, score_table, start_of
from oomkit.config.build import build
from oomkit.config.tree import Config
from oomkit.data import DataModule
from oomkit.memory import MemoryCallback, Report
from oomkit.memory.cuda.machine import is_out_of_memory
from oomkit.report import write_page
from oomkit.runs import checkpoint, lineage
from oomkit.runs.confine import check_links
from oomkit.runs.folder import RunFolder
from oomkit.runs.outputs import check_place
from oomkit.support.console import is_first_process
from oomkit.support.messages import InputError, log
from oomkit.support.signals import Interrupted, interrupt_now, on_signals
from oomkit.support.system import peak_rss
from oomkit.training.device import chosen_kernels, working_device
from oomkit.training.fit import Fit
from oomkit.training.guard import Diverged
from oomkit.training.processes import has_lost_a_process
from oomkit.training.trainer import make_trainer

_EXIT_STATUS = {"ok": 0, "failed": 1, "over_budget": 3, "diverged": 4}


class Run:
    """One call of `oomkit train`."""

    def __init__(self, config: Config) -> None:
        self.config, self.folder = config, RunFolder(config["out"])
        self.is_first = is_first_process()
        self.writes = self.is_first and not (config["plan"] and config["resume"])
        self.fallback: dict[str, Any] = {}  # the Trainer's options that change if the card cannot be used
        self.fit: Fit | None = None
        self.data: DataModule | None = None
        self.goes_on = bool(config["resume"]) and self.folder.is_set_up()  # otherwise it starts from the beginning
        self.began = perf_counter()
        self.trace = make_trace(config, gpu=config["memory"]["gpu"])

    def execute(self, steps: Callable[[], Report]) -> int:
        """Take the steps as the folder's only writer, record how they ended, and return the exit status."""
        config = self.config
        if not config["resume"]:
            check_place(f"out={self.folder.path}", self.folder.path)
        kernels = chosen_kernels(config["triton"] and not config["plan"])
        lock = self.folder.locked() if self.writes else nullcontext()
        with working_device(config["trainer"], config["plan"]) as self.fallback, lock, kernels:
            if config["resume"]:
                self.folder.check_resumable()
                if self.writes:
                    self.folder.remove_leftovers()
                check_links(self.folder, config)
            elif self.is_first:
                self.folder.check_unused()
            return self._recording(steps)

    def _recording(self, steps: Callable[[], Report]) -> int:
        config, trace = self.config, self.trace
        try:
            with on_signals(interrupt_now):
                report = steps()
        except Diverged as error:
            return self._finish("diverged", trace.report, str(error))
        except Interrupted as error:
            if self.fit:
                self._finish("interrupted", trace.report, f"{error} Go on with resume={self.folder.path}")
            return 128 + error.signal_number
        except Exception as error:
            if is_out_of_memory(error):
                return self._finish("over_budget", self._with_advice(trace.report))
            if has_lost_a_process(error):
                message = f"Another process has died or cannot be reached. Go on with resume={self.folder.path}"
                if not self.is_first:  # whose console is quiet, and the first may be the one
                    print(message, file=sys.stderr)
                return self._finish("failed", trace.report, message)
            if self.fit and isinstance(error, InputError) and not (self.fit.history.steps_run or config["resume"]):
                checkpoint.remove(self.folder.start)
                self.folder.abandon()  # Lightning builds the optimizer and its scheduler this late
            if self.fit and not isinstance(error, InputError):
                with suppress(OSError):  # the disk may be what failed
                    self._finish("failed", trace.report, f"{type(error).__name__}: {error}")
            raise
        return self._finish(report.status if config["plan"] else "ok", report)

    def _with_advice(self, report: Report) -> Report:
        budget = report.free_memory_cap_bytes or report.budget_bytes
        # Among several processes there is no time to plan: Lightning kills all once one of them has ended.
        if self.data and budget and not (torch.distributed.is_available() and torch.distributed.is_initialized()):
            advise_sharding(self.config, self.data, report, budget)
        return report

    def bring_earlier(self, data: DataModule) -> None:
        """Give the data what it needs of the run that `init_from` names. A resumed run has its own copy of that."""
        if self.goes_on:
            lineage.restore(data, self.folder, self.config["init_from"])
        elif self.config["init_from"]:
            lineage.inherit(data, self.earlier())

    def earlier(self) -> RunFolder:
        """Return the folder of the run that `init_from` names."""
        earlier = RunFolder(self.config["init_from"])
        if (case := earlier.config()["case"]) != self.config["case"]:
            raise InputError(f"init_from={earlier.path} is a run of {case}, and this is {self.config['case']}.")
        return earlier

    def accept(self, data: DataModule) -> None:
        """Show what was read, and refuse data that a resumed run did not start with."""
        self.data = data
        for example in data.examples:
            log.info("  %s", example)
        if self.goes_on and data.fingerprint != self.folder.fingerprint():
            raise InputError(
                f"The data has changed since {self.folder.path} was trained, so it cannot be resumed. "
                f"To train on from its weights, use init_from={self.folder.path}."
            )

    def trainer_settings(self) -> tuple[dict[str, Any], list[Callback]]:
        """Build the Trainer's options and callbacks. Bad ones are refused here, while the folder is still empty."""
        config = self.config
        options = build(config["trainer"], "trainer") | self.fallback | {"default_root_dir": self.folder.path}
        self._named_loggers = self._loggers()
        if self._named_loggers:
            own = [options["logger"]] if isinstance(options["logger"], Logger) else []
            options["logger"] = self._named_loggers + own
        callbacks = list(filter(None, build(config["callbacks"], "callbacks").values()))
        make_trainer(options, callbacks)
        watch = MemoryCallback(within=self.trace, trace_all=config["memory"]["trace_all"] or bool(config["bug"]))
        return options, [*callbacks, watch]

    def begin(self, data: DataModule) -> None:
        """Store the config, and what the model knows of the data."""
        if self.is_first:
            # The config comes first: with it, a run that a full disk stops here can be resumed or started again.
            self.folder.write_config(self.config, data.fingerprint, data.found)
            if not (self.goes_on or self.fit):
                lineage.store(data, self.folder)
            try:
                self.folder.config()
            except InputError as error:
                log.warning("This run will not open for predict or resume. %s", error)
        for logger in self._named_loggers:
            logger.log_hyperparams(self.config)

    def goes_into_overtime(self, options: dict[str, Any]) -> bool:
        """Double the epochs of a run that has ended too early, unless its length was the user's own choice."""
        assert self.fit
        task, last = self.fit.task, [row for row in self.fit.history.rows if row.stage == "train"][-1:]
        if not last or not (reason := task.why_unfinished(last[0].scores)):
            return False
        if not last[0].epoch == options["max_epochs"] == task.overtime_at or options["max_steps"] > 0:
            log.warning("The run has ended, though %s. Go on with resume= and a higher trainer.max_* limit.", reason)
            return False
        options["max_epochs"] = self.config["trainer"]["max_epochs"] = 2 * last[0].epoch
        log.info("Going on to epoch %d, as %s.", options["max_epochs"], reason)
        return True

    def _loggers(self) -> list[Logger]:
        """A relative `save_dir` is inside the run's folder, wherever that has been moved."""
        given = copy.deepcopy(self.config["logger"])
        nodes = {"logger": given} if "_target_" in given else {name: node for name, node in given.items() if node}
        for node in nodes.values():
            if node.get("save_dir") is not None:
                node["save_dir"] = str(self.folder.path / node["save_dir"])
        return list(build(nodes, "logger").values())

    def _finish(self, status: str, report: Report, message: str | None = None) -> int:
        if not self.is_first:
            return _EXIT_STATUS.get(status, 0)
        result = self._result(status, message)
        if not self.fit and not self.config["resume"]:
            self.folder.write_config(self.config, None)
        is_scored = self.fit and self.fit.task.records and status == "ok"
        chosen = " ".join(f"{key}={self.config[key]}" for key in ("case", "recipe"))
        title = chosen + (f" bug=[{','.join(self.config['bug'])}]" if self.config["bug"] else "")
        earlier = self.folder.result()
        idle = self.fit and not self.fit.history.steps_run and status == earlier.get("status") == "ok"
        if idle and earlier["metrics"] == result["metrics"] and self.folder.report.exists():
            log.info("Nothing was left to train, so the run's report stands. To go on, raise its trainer.max_* limit.")
            return 0
        if self.writes:
            rows = self.fit.history.to_dicts() if self.fit else self.folder.rows()
            html = self.fit.task.results_html(self.fit.data) if self.fit and status == "ok" else ""
            shown = result | {"scores": score_table(result)}
            write_page(self.folder.report, title, report, shown, rows, self._draw if is_scored else None, html)
            report.peak_rss_bytes = peak_rss()
            self.folder.write_result(report.to_dict() | result)
        print_results(result, report)
        log.info("Report: %s", self.folder.report)
        return _EXIT_STATUS.get(status, 0)

    def _draw(self, figure: Any) -> None:
        if self.fit:
            with torch.no_grad():
                self.fit.task.eval().plot(figure, self.fit.data)

    def _result(self, status: str, message: str | None) -> dict[str, Any]:
        """Return what result.json says beside the memory."""
        fit = self.fit
        if fit and fit.history.rows:
            metrics, start = metrics_of(fit), start_of(fit)
        else:  # a resumed run that ended before it got going keeps those that it had
            stored = self.folder.result()
            metrics, start = stored.get("metrics", {}), stored.get("start")
        return {
            "case": self.config["case"],
            "status": status,
            "message": message,
            "metrics": metrics,
            "start": start,
            "data": (self.data.counts if self.data else {}) | (fit.scored_samples if fit else {}),
            "monitor": f"val_{fit.task.monitor}" if fit else None,
            "headline": headline_of(fit) if fit and status == "ok" else None,
            "device": fit.device if fit else None,
            "seconds": round(perf_counter() - self.began, 2),
        }
