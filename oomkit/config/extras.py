"""Settings that a case's plain classes know nothing of. One that is on brings in the subclass that implements it.

So `task.shortlist=200` works in any recipe, and the reference recipe's code carries nothing for it. A case's file lists
such settings under `extras`, each with the class that it needs in each section.
"""

from functools import cache

from hydra.utils import get_object

from oomkit.config.tree import Config
from oomkit.support.messages import InputError
from oomkit.support.resources import read_yaml, shipped_cases


def with_extras(config: Config, section: str) -> Config:
    """Return a section of the config as it is to be built.

    An extra is off while it has the value of the case's own file, and is then left out. So is one that is just `true`,
    since its class says all.
    """
    node = dict(config[section])
    case = _shipped_case(config)
    for key, classes in case.get("extras", {}).items():
        owner, name = key.split(".")
        off = case[owner].get(name)
        value = (config.get(owner) or {}).get(name, off)
        if owner == section and (value == off or value is True):
            node.pop(name, None)
        if value != off and section in classes:
            node["_target_"] = _subclass(node["_target_"], classes[section], key)
    return node


def _shipped_case(config: Config) -> Config:
    """Return the file of the case whose task or data the config uses, if that comes with oomkit."""
    for section in ("task", "data"):
        package = str(config[section]["_target_"]).partition(".")[0]
        if package in shipped_cases():
            return _case_file(package)
    return {}


@cache
def _case_file(case: str) -> Config:
    return read_yaml(shipped_cases()[case])


def _subclass(chosen: str, needed: str, key: str) -> str:
    """Return whichever of the two classes extends the other."""
    chosen_class, needed_class = get_object(chosen), get_object(needed)
    if issubclass(needed_class, chosen_class):
        return needed
    if issubclass(chosen_class, needed_class):
        return chosen
    raise InputError(f"{key} needs {needed} or a subclass of it, and does not go with {chosen}.")
