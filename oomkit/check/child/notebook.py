"""Reading a Jupyter notebook's cells, and turning IPython's syntax into Python."""

import ast
import json
import re
from dataclasses import dataclass
from pathlib import Path

from oomkit.support.messages import InputError, quoted

# These magics only measure the Python that follows them, which is therefore put in their place.
_MEASURING = "time|timeit|capture|prun|memit"
_OPTIONS = re.compile(r"^(?:-[nrplsTD]\s*\S+\s+|--?[a-z-]+\s+)*")
_MEASURED_LINE = re.compile(rf"get_ipython\(\)\.run_line_magic\('(?:{_MEASURING})', (.*)\)$", re.M)
_MEASURED_CELL = re.compile(rf"\s*%%({_MEASURING})\b(.*)\n?")
_COMMENTS = re.compile(r"(?:[ \t]*(?:#.*)?\n)*")  # Colab's forms put one above a cell's magic
_SHELL_WORDS = re.compile(r"(?:pip|conda|cd|ls|mkdir|env|run) +[\w./~\"'-].*|ls|pwd")  # as a whole cell, with no %


@dataclass(frozen=True)
class Cell:
    """A notebook's cell of code."""

    number: int  # from 1, among cells of every kind
    file: str  # what tracebacks and findings call it
    python: str


def read_cells(path: Path) -> list[Cell]:
    """Return the cells that hold code."""
    import nbformat

    try:
        notebook = nbformat.convert(nbformat.from_dict(json.loads(path.read_bytes())), 4)
        metadata = notebook.get("metadata", {})
        language = metadata.get("kernelspec", {}).get("language") or metadata.get("language_info", {}).get("name")
        code = {n: "".join(cell.source) for n, cell in enumerate(notebook.cells, 1) if cell.cell_type == "code"}
    except (ValueError, AttributeError, TypeError, KeyError, nbformat.ValidationError) as error:
        raise InputError(
            f"{path.name} cannot be read as a notebook ({error}). Look for a merge conflict or a download that was "
            "cut off, or save it again in Jupyter."
        ) from None
    if "python" not in str(language or "python").lower():
        raise InputError(f"{path.name} is a notebook in {quoted(language)}, and only Python can be checked.")
    cells = [Cell(number, f"{path}[cell {number}]", to_python(text)) for number, text in code.items() if text.strip()]
    if not cells:
        raise InputError(f"{path.name} has no cell with code, so there is nothing to check.")
    return cells


def to_python(text: str) -> str:
    """Turn magics and shell lines into calls of `get_ipython()`, keeping the blank lines that IPython would drop."""
    from IPython.core.inputtransformer2 import TransformerManager

    if "\r" in text:
        text = "\n".join(text.splitlines())
    comments = _COMMENTS.match(text)[0]  # type: ignore[index]
    text = text.removeprefix(comments)
    if magic := _MEASURED_CELL.match(text):
        name, options = magic.groups()
        setup = ""
        if name == "timeit":  # what follows its options is code that runs first
            setup = _OPTIONS.sub("", options.lstrip() + " ").strip()
        return f"{comments}{setup}\n{to_python(text[magic.end() :])}"
    if _SHELL_WORDS.fullmatch(text.strip()):
        text = f"%{text}"
    python = TransformerManager().transform_cell(text)
    return comments + _MEASURED_LINE.sub(_measured_code, python)


def _measured_code(call: re.Match[str]) -> str:
    """Return the Python that a line magic such as `%time` would measure."""
    code = _OPTIONS.sub("", ast.literal_eval(call[1]))
    return code or "None"
