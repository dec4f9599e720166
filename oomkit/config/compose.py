"""Composing the config: shared defaults, then case, recipe, size, bug flags, and last the command line."""

import difflib
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import product
from os.path import exists, expanduser
from pathlib import Path
from typing import Any, cast

from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from oomkit.config.catalog import CONFIGS, case_files, read_yaml
from oomkit.config.limits import check_values
from oomkit.config.tree import Config, leaves, overlay, put
from oomkit.folder import RunFolder
from oomkit.messages import InputError, log
from oomkit.units import parse_bytes

_SELECTORS = ("case", "recipe", "size", "bug")
_NOT_SETTINGS = ("about", "cures", "recipes", "sizes", "bugs", "original", "paths", "limits")
# What may differ when a run is resumed. Files may have moved, as their content is checked instead.
_FREE_ON_RESUME = re.compile(r"(memory|trainer)\.(?!accumulate_grad_batches).*|data\.workers|patience|plan|save_every")


def train_config(arguments: Sequence[str], config_dir: Path | None = None) -> Config:
    typed = _by_key(arguments)
    resume = _path(typed["resume"]) if "resume" in typed else None
    stored = RunFolder(resume).config() if resume else {}
    with _hydra():
        chosen = {key: stored[key] for key in _SELECTORS if key in stored}
        chosen |= {key: _value(typed.pop(key)) for key in _SELECTORS if key in typed}
        declared = _declared(chosen, config_dir)
        own_files = stored["data"]["train"] if stored else "data.train" in typed and _path(typed["data.train"])
        if own_files and "size" in chosen and not stored:
            log.info("size=%s has no effect: it sets the generated data, and data.train is given.", chosen["size"])
        defaults = _apply_variants(declared, generated=not own_files)
        if stored:
            known = {key: value for key, value in stored.items() if key in defaults and key not in _SELECTORS}
            defaults = overlay(defaults, _escaped(known))
        config = _apply_overrides(defaults, typed, declared)
    if config["memory"]["budget"] is not None and parse_bytes(config["memory"]["budget"]) < 1024:
        raise InputError(f"memory.budget={config['memory']['budget']} is a few bytes. Add a unit, such as GiB.")
    if config["trainer"]["max_steps"] == 0:
        raise InputError("trainer.max_steps=0 would train nothing. Give at least 1, or -1 for no limit.")
    if resume:
        _check_resumable(config, stored, declared["paths"], typed)
        config["out"] = resume
    return config


def predict_config(arguments: Sequence[str]) -> Config:
    declared = read_yaml(CONFIGS / "predict.yaml")
    with _hydra():
        config = _apply_overrides(_settings(declared), _by_key(arguments), declared)
    for key, example in (("run", "runs/my-run"), ("output", "predictions.csv")):
        if config[key] is None:
            raise InputError(f"predict needs {key}=, such as {key}={example}.")
    return config


def sweep(arguments: Sequence[str]) -> list[list[str]]:
    """The command lines that `--multirun` stands for, in Hydra's sweep grammar."""
    choices = []
    for key, argument in _by_key(arguments).items():
        name, text = argument.split("=", 1)
        if key in ("out", "resume") or (key.endswith("columns") and text.count("[") < 2) or exists(expanduser(text)):
            choices.append([argument])
        elif ("/" in text or not text.isascii()) and not re.search(r"[\[{(]", text):
            choices.append([f"{name}={path}" for path in text.split(",")])
        else:
            with _hydra():
                parsed = OverridesParser.create().parse_override(argument)
                values = list(parsed.sweep_string_iterator()) if parsed.is_sweep_override() else [text]
            choices.append([f"{name}={value}" for value in values])
    return [list(job) for job in product(*choices)]


@contextmanager
def _hydra() -> Iterator[None]:
    try:
        with initialize_config_dir(str(CONFIGS), version_base="1.3"):
            yield
    except (HydraException, OmegaConfBaseException, YAMLError) as error:
        lines = [line for line in f"{error}\n{error.__cause__ or ''}".splitlines() if line and "https:" not in line]
        raise InputError(f"The settings cannot be read: {' '.join(lines[:2])}") from None


def _by_key(arguments: Sequence[str]) -> dict[str, str]:
    for argument in arguments:
        if "=" not in argument and not argument.startswith("~"):
            raise InputError(f'"{argument}" is not of the form key=value. Quote a path that has spaces; see --help.')
    return {argument.split("=")[0].lstrip("+~"): argument for argument in arguments}


def _value(argument: str) -> Any:
    parsed = OverridesParser.create().parse_override(argument)
    if parsed.is_sweep_override():
        raise InputError(f"{argument} has several values. Write a list as [a,b], or add --multirun to run each.")
    return parsed.value()


def _path(argument: str) -> str | None:
    """A path as typed. Hydra's grammar would choke on commas and Cyrillic, and turn 2024_01 into a number."""
    text = argument.partition("=")[2]
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        text = text[1:-1]
    if not text:
        raise InputError(f"{argument} names no path.")
    return None if text == "null" else str(Path(expanduser(text)).absolute())


def _declared(chosen: Config, config_dir: Path | None) -> Config:
    """train.yaml and the case's file together, with `chosen` filled in."""
    cases = case_files(config_dir)
    case = chosen.get("case") or read_yaml(CONFIGS / "train.yaml")["defaults"][-1]["case"]
    _choose("case", case, cases)
    search = [f"hydra.searchpath=['file://{config_dir.resolve()}']"] if config_dir else []
    declared = cast(Config, OmegaConf.to_container(compose("train", [f"case={case}", *search])))
    if "task" not in declared:
        raise InputError(f"{cases[case]} sets no top-level task. Its first line must be: # @package _global_")
    return {"case": case} | declared | chosen


def _choose(key: str, name: Any, options: Mapping[str, Any]) -> Any:
    if not isinstance(name, str) or name not in options:
        raise InputError(f"{key}={name} does not exist. Choose from: {', '.join(options)}.")
    return options[name] or {}


def _settings(declared: Config) -> Config:
    return {key: value for key, value in declared.items() if key not in _NOT_SETTINGS}


def _apply_variants(declared: Config, generated: bool) -> Config:
    recipe = _choose("recipe", declared["recipe"], declared.get("recipes", {"reference": {}}))
    size = _choose("size", declared["size"], declared.get("sizes", {"demo": {}}))
    bugs = declared.get("bugs", {})
    asked = declared["bug"] if isinstance(declared["bug"], list) else [declared["bug"]] if declared["bug"] else []
    for flag in asked:
        if not isinstance(flag, str) or flag not in (*bugs, "original"):
            known = ", ".join([*bugs, "original"])
            raise InputError(f"bug={flag} is no flag of {declared['case']}. Its flags are: {known}.")
    if asked and declared["recipe"] != "reference":
        raise InputError(f"Bug flags break recipe=reference, and do not go with recipe={declared['recipe']}.")
    flags = [flag for flag in bugs if flag in asked or "original" in asked]  # in the file's order, however typed

    layers: list[Config] = [recipe, size if generated else {}, *(bugs[flag]["set"] for flag in flags)]
    if flags and len(flags) == len(bugs) and generated and declared["size"] == "source":
        layers.append(declared.get("original", {}))
    config = _settings(declared) | {"bug": flags}
    for layer in layers:
        config = overlay(config, layer)
    for flag in flags:
        log.warning("bug=%s: %s.", flag, bugs[flag]["about"])
    return config


def _apply_overrides(defaults: Config, typed: dict[str, str], declared: Config) -> Config:
    known = dict(leaves(defaults))
    paths = {key: known[key] and known[key].replace("\\${", "${") for key in declared["paths"]}
    base = _without(defaults, paths)
    overrides = []
    for key, argument in typed.items():
        if key in paths:
            paths[key] = _path(argument)
        elif key == "hydra" or key.startswith("hydra."):
            raise InputError(f"{key} has no effect here. The run's folder is set with out=.")
        elif argument[0] == "~":
            raise InputError(f"{argument} would remove a setting that is needed. To unset it, write {key}=null.")
        elif (
            any(name.startswith(key + ".") for name in known)
            and not isinstance(_value(argument), dict)
            and "trainer." not in key
        ):
            raise InputError(
                f"{key} is a group of settings. Name one, such as {next(n for n in known if n.startswith(key + '.'))}."
            )
        elif argument[0] != "+" and not any(name == key or name.startswith(key + ".") for name in known):
            near = difflib.get_close_matches(key, known, n=1, cutoff=0.7)
            cure = f"Did you mean {near[0]}?" if near else "See --help."
            raise InputError(f"There is no setting {key}. {cure}" + f" To add it: +{argument}" * ("trainer." in key))
        elif (
            argument[0] == "+" and key not in known and not re.match(r"(trainer|callbacks|optimizer|model|loss)\.", key)
        ):
            raise InputError(f"There is no setting {key}, and adding it would have no effect.")
        elif key.endswith("columns"):
            put(base, key, _column_list(argument))
        else:
            if isinstance(value := _value(argument), dict) and key in known:
                put(base, key, value)  # a logger, where the default is `false`
                continue
            overrides.append(argument)
    ConfigStore.instance().store(name="oomkit_layers", node=base)
    config = cast(Config, OmegaConf.to_container(compose("oomkit_layers", overrides), resolve=True))
    check_values(config, cast(Config, OmegaConf.to_container(OmegaConf.create(base), resolve=True)), declared["limits"])
    if isinstance(config.get("trainer", {}).get("logger"), str):
        example = "{_target_:pytorch_lightning.loggers.TensorBoardLogger,save_dir:logs}"
        raise InputError(f'trainer.logger takes a class and its arguments, such as "trainer.logger={example}".')
    for key, path in paths.items():
        put(config, key, path)
    return config


def _without(config: Config, keys: Mapping[str, Any], prefix: str = "") -> Config:
    """A copy with these keys unset, so that `${` in a path is never taken for an interpolation."""
    return {
        name: _without(value, keys, f"{prefix}{name}.")
        if isinstance(value, dict)
        else (None if prefix + name in keys else value)
        for name, value in config.items()
    }


def _escaped(value: Any) -> Any:
    """Stored values are plain data: `${` in them is text."""
    if isinstance(value, dict):
        return {name: _escaped(entry) for name, entry in value.items()}
    if isinstance(value, list):
        return list(map(_escaped, value))
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def _column_list(argument: str) -> list[str | int] | None:
    """Headers such as `#1 String` or `товар` are outside Hydra's grammar too."""
    text = argument.partition("=")[2].strip()
    if text == "null":
        return None
    entries = re.findall(r"""\s*("[^"]*"|'[^']*'|[^,]+)""", text.removeprefix("[").removesuffix("]"))
    return [int(entry) if re.fullmatch(r"-?\d+\s*", entry) else entry.strip().strip("'\"") for entry in entries]


def _check_resumable(config: Config, stored: Config, paths: Mapping[str, Any], typed: Mapping[str, str]) -> None:
    if "out" in typed and config["out"] and Path(config["out"]).resolve() != Path(config["resume"]).resolve():
        raise InputError("A resumed run stays in its folder. Drop out=, or use init_from= to start a new run from it.")
    now = dict(leaves(config))
    before = dict(leaves(stored))
    added = [key for key in now if key not in before and key.startswith(tuple(typed))]  # and not by a later release
    for key in [*_SELECTORS, *before, *added]:
        if key not in paths and not _FREE_ON_RESUME.fullmatch(key) and now.get(key) != before.get(key):
            raise InputError(
                f"The run was trained with {key}={before.get(key)} and cannot be resumed with {now.get(key)}. "
                "Drop that setting, or use init_from= to start a new run from its weights."
            )
