"""Which cases exist, and what each offers. A case's YAML file is its only registration."""

from pathlib import Path

import yaml

from oomkit.config.tree import Config
from oomkit.messages import InputError

_PACKAGE = Path(__file__).resolve().parent.parent
# A wheel has the configs inside the package, and a checkout beside it.
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def case_files(config_dir: Path | None) -> dict[str, Path]:
    if config_dir and not (config_dir / "case").is_dir():
        raise InputError(f"--config-dir {config_dir} has no folder named case. A case's file goes in case/NAME.yaml.")
    folders = [CONFIGS, config_dir] if config_dir else [CONFIGS]
    return {path.stem: path for folder in folders for path in sorted(folder.glob("case/*.yaml"))}


def read_yaml(path: Path) -> Config:
    try:
        content = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} holds no settings.")
    return content


def describe_cases(config_dir: Path | None) -> str:
    lines = []
    for name, path in case_files(config_dir).items():
        case = read_yaml(path)
        lines.append(f"  case={name}: {case.get('about', '')}")
        lines.append(f"    recipes: {', '.join(case.get('recipes', ['reference']))}")
        lines += [f"    bug={flag}: {bug['about']}" for flag, bug in case.get("bugs", {}).items()]
    return "\n".join(lines)


def pages_by_kind() -> dict[str, str]:
    """For each kind of finding, the page of the case that shows its fix."""
    files = case_files(None)
    return {kind: f"docs/{name}.md" for name, path in files.items() for kind in read_yaml(path).get("cures", [])}
