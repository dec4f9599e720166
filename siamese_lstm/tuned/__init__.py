"""The models of `recipe=tuned` and `recipe=pretrained`."""

from typing import TYPE_CHECKING

__all__ = ["AlignedSiamese"]

if TYPE_CHECKING:
    from siamese_lstm.tuned.model import AlignedSiamese
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from oomkit.support.lazy import import_listed

        return import_listed(__name__, name)
