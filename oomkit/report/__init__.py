"""Self-contained pages: the templates, and the pictures in them. A page shows the record that the terminal does."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from oomkit.report import figures
from oomkit.report.figures import embedded


def render(template: str | Path, **values: Any) -> str:
    """Fill one of our templates, or the one at an absolute path. All values are escaped."""
    path = Path(__file__).parent / template
    environment = Environment(loader=FileSystemLoader(path.parent), autoescape=True, undefined=StrictUndefined)
    return environment.get_template(path.name).render(picture=picture, figures=figures, **values)


def picture(draw: Callable[..., None], *arguments: Any) -> str | None:
    """Return what `draw(*arguments, figure)` draws as a data URL, or None if that is nothing."""
    return embedded(partial(draw, *arguments))
