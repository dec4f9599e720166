"""A sweep's settings. Hydra's sweeper picks the values, and each job composes its own config from them."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import ValueType
from hydra.utils import get_object
from omegaconf import DictConfig, OmegaConf, open_dict, read_write

from oomkit.config.app import composing, run_app
from oomkit.config.compose import Composer, explained
from oomkit.config.literal import escaped, key_of
from oomkit.config.tree import leaves
from oomkit.runs.sweep import run_job, supervise
from oomkit.support.messages import InputError


class Sweep:
    """The jobs that a command line asks for, together with those of `hydra.sweeper.params`."""

    def __init__(self, composer: Composer, overrides: Sequence[str]) -> None:
        self.composer = composer
        self.overrides: dict[str, str] = {}  # by key
        self.values: dict[str, list[str]] = {}  # of the keys that are swept; for an interval, only its start
        self._add(overrides)
        self.first = composer.compose(next(self.jobs()))
        if params := self.first.hydra.sweeper.get("params"):
            self.overrides.clear()
            self.values.clear()
            self._add([*(f"{key}={value}" for key, value in params.items()), *overrides])
            self.first = composer.compose(next(self.jobs()))

    def _add(self, overrides: Sequence[str]) -> None:
        with composing(self.composer.config_dir), explained():
            parser = OverridesParser.create(GlobalHydra.instance().config_loader())
            for word in overrides:
                key = key_of(word)
                parsed = parser.parse_overrides([word])[0]
                self.values.pop(key, None)
                if parsed.is_sweep_override() and parsed.is_hydra_override():
                    raise InputError(f"{key} is a setting of Hydra's own, and cannot be swept.")
                if parsed.is_interval_sweep():
                    self.values[key] = [str(parsed.value().start)]  # type: ignore[union-attr]
                elif parsed.value_type is ValueType.GLOB_CHOICE_SWEEP:  # the sweeper will not see the groups' files
                    self.values[key] = [name for name in parsed.sweep_string_iterator() if not name.startswith("_")]
                    word = f"{key}=choice({','.join(self.values[key])})"
                elif parsed.is_sweep_override():
                    self.values[key] = list(parsed.sweep_string_iterator())
                self.overrides[key] = word

    def jobs(self) -> Iterator[list[str]]:
        """Yield the overrides of each job of the grid."""
        for values in product(*self.values.values()):
            yield _with_values(self.overrides, dict(zip(self.values, values, strict=True)))

    def run(self, root: Path) -> int:
        """Run the jobs in folders under `root`, and return the exit status."""
        settings = self.first.hydra
        searches = "direction" in settings.sweeper  # as Optuna has
        if not searches:
            for job in list(self.jobs())[1:]:
                self.composer.compose(job)  # a bad setting is refused before the first job

        worst = math.nan  # the score of a job that fails
        with read_write(settings), open_dict(settings):
            settings.mode = "MULTIRUN"
            settings.sweep.dir = escaped(str(root))
            if "params" in settings.sweeper:
                settings.sweeper.params = None
            if searches:
                worst = self._direct_search(settings.sweeper)

        fixed = {key: word for key, word in self.overrides.items() if not key.startswith(("hydra.", "hydra/"))}
        run_one = partial(_job, self._job_options(), fixed, worst)
        swept = [self._as_plain_value(key) for key in self.values]
        run_all = partial(run_app, self.first.config, settings, swept, run_one)
        with explained():
            return supervise(root, run_all, searches)

    def _direct_search(self, sweeper: DictConfig) -> float:
        """Have the sweeper seek the task's best score, unless the user has set a direction. Return the worst score."""
        higher_is_better = get_object(self.first.config["task"]["_target_"]).higher_is_better
        if "hydra.sweeper.direction" not in self.overrides:
            sweeper.direction = "maximize" if higher_is_better else "minimize"
        return -math.inf if higher_is_better else math.inf

    def _job_options(self) -> list[str]:
        options = [f"--config-name={self.composer.name}"]
        if self.composer.config_dir:
            options.append(f"--config-dir={self.composer.config_dir.resolve()}")
        return options

    def _as_plain_value(self, key: str) -> str:
        """Return a swept override for the first job's config, where the choice of a group may be no key at all."""
        values = self.overrides[key].partition("=")[2]
        section = key.partition(".")[0]
        is_inside_a_swept_group = section != key and section in self.values
        if key in dict(leaves(self.first.config)) and not is_inside_a_swept_group:
            return f"{key}={values}"
        return f"++{key}={values}"


def _with_values(overrides: dict[str, str], values: dict[str, str]) -> list[str]:
    """Return the overrides, with these values in place of the swept ones. Each keeps its `+` or `++`."""
    words = []
    for key, word in overrides.items():
        if key in values:
            word = f"{word.partition('=')[0]}={values[key]}"
        words.append(word)
    return words


def _job(options: list[str], overrides: dict[str, str], worst: float, config: Any) -> float:
    """Run the job that the sweeper has picked, and return its score."""
    hydra = HydraConfig.get()
    picked: Any = OmegaConf.to_container(hydra.overrides.task)
    values = {key_of(word): word.partition("=")[2] for word in picked}
    settings = _with_values(overrides, values) + [word for word in picked if key_of(word) not in overrides]
    score = run_job(hydra.job.num, Path(hydra.runtime.output_dir), options, settings)
    return worst if score is None else score
