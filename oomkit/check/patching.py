"""Replacing attributes for the length of a check."""

from contextlib import ExitStack
from typing import Any


class Patches(ExitStack):
    def set(self, owner: Any, name: str, value: Any) -> None:
        """Replace an attribute until the block ends."""
        self.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)
