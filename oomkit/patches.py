"""Replacing attributes for the length of a block."""

import os
from contextlib import ExitStack
from typing import Any


class Patches(ExitStack):
    def set(self, owner: Any, name: str, value: Any) -> None:
        """Replace an attribute until the block ends."""
        self.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)

    def set_variables(self, **values: str) -> None:
        """The same for the environment."""
        for name, value in values.items():
            if name in os.environ:
                self.callback(os.environ.__setitem__, name, os.environ[name])
            else:
                self.callback(os.environ.pop, name, None)
            os.environ[name] = value
