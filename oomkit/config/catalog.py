"""Which cases exist, and what each offers. This reads the YAML files alone, so that `--help` is quick."""

from pathlib import Path

from oomkit.support.resources import CONFIGS, read_yaml


def group_files(group: str, config_dir: Path | None) -> dict[str, Path]:
    """Return the file of each option of a group. The user's overrule ours, and those named `_*` are no options."""
    folders = [CONFIGS, config_dir] if config_dir else [CONFIGS]
    return {path.stem: path for folder in folders for path in sorted((folder / group).glob("[!_]*.yaml"))}


def case_files(config_dir: Path | None) -> dict[str, Path]:
    return group_files("case", config_dir)


def lineage(case: str, config_dir: Path | None) -> list[str]:
    """Return the cases that this one's defaults list builds on, and itself."""
    files = case_files(config_dir)
    ancestors = []
    for entry in read_yaml(files[case]).get("defaults", ()):
        if isinstance(entry, str) and entry in files and entry != case:
            ancestors += lineage(entry, config_dir)
    return [*ancestors, case]


def variants(group: str, case: str, config_dir: Path | None) -> list[str]:
    """Return a case's recipes or sizes: in files of their own, or in the case's file."""
    files = case_files(config_dir)
    names: list[str] = []
    for owner in lineage(case, config_dir):
        names += group_files(f"{group}/{owner}", config_dir)
        names += read_yaml(files[owner]).get(f"{group}s", ())
    default = {"recipe": "reference", "size": "demo"}[group]  # the case's own file, unless it says otherwise
    return list(dict.fromkeys([*names, default]))


def describe_cases(config_dir: Path | None) -> str:
    lines = ["Cases, with their recipes and bug flags:"]
    for name, path in case_files(config_dir).items():
        case = read_yaml(path)
        lines.append(f"  case={name}: {case.get('about', '')}")
        lines.append(f"    recipes: {', '.join(variants('recipe', name, config_dir))}")
        lines += [f"    bug={flag}: {bug['about']}" for flag, bug in case.get("bugs", {}).items()]
    return "\n".join([*lines, f"\nExperiments: {', '.join(group_files('experiment', config_dir))}"])
