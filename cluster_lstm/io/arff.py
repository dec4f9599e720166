"""Weka's ARFF files. SciPy's reader takes only ASCII, one style of quoting throughout, and no sparse rows."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from cluster_lstm.io.records import Records
from cluster_lstm.io.series import Known, Series, unpadded
from cluster_lstm.io.tables import LABEL, ROW_NUMBERS
from oomkit.data.reader import ReadOptions
from oomkit.data.text import text_lines
from oomkit.support.messages import InputError, examples, log, quoted

_TOKEN = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[{}]|%.*|[^\s,{}%]+""")
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}
_NUMERIC = "numeric", "real", "integer"
# Sparse rows may stand for this many values, and past those for this many for each character.
_VALUES_FREE = 2**24
_VALUES_PER_CHARACTER = 100


@dataclass
class _Attribute:
    name: str
    kind: str
    values: list[str] = field(default_factory=list)  # those of a nominal one
    width: int = 0  # how many attributes a relational one holds


def read_arff(path: Path, reading: ReadOptions, known: Known) -> Series:
    """Read an attribute a step, or a relational one with a row a feature, as the UCR and UEA archives have them."""
    lines = text_lines(path, reading.encoding)
    attributes = _read_header(lines, path)
    label_at, values_at = _find_roles(attributes, path)
    records = Records(path)
    for number, line in _data_lines(lines, len(attributes), path):
        try:
            row = _parse_row(line, attributes)
            label = None if label_at is None else _parse_label(row[label_at], attributes[label_at])
            steps = _parse_steps([row[position] for position in values_at], attributes[values_at[0]])
            if not records.fits(steps):
                raise ValueError("it has another number of features than the first")
        except (ValueError, IndexError) as error:
            records.problems[number] = f"this is no row of the attributes above ({error})."
        else:
            records.add(number, unpadded(steps), label)
    records.report_problems(reading.skip_bad)
    if not records.sequences:
        raise InputError(f"{path} has no rows after an @data line. Is it an ARFF file?")
    is_partly_labelled = 0 < records.labels.count(None) < len(records.labels)
    if is_partly_labelled and not reading.is_predicting:
        where = records.where(records.labels.index(None))
        raise InputError(f"{where}: the class is missing. Fill it in, or remove the row.")
    return records.to_series(known.missing)


def _data_lines(lines: Iterator[tuple[int, str]], width: int, path: Path) -> Iterator[tuple[int, str]]:
    """Yield the lines that are no comments, until a few characters would stand for too many zeros."""
    characters = 0
    values = 0
    for number, line in lines:
        if line.startswith("%"):
            continue
        characters += len(line)
        values += width
        if values > max(_VALUES_FREE, _VALUES_PER_CHARACTER * characters):
            raise InputError(f"{path}: its sparse rows stand for over {values:,} values, nearly all of them 0.")
        yield number, line


def _tokens(line: str) -> list[str]:
    """Split a line into quoted texts, braces and words, without its comment."""
    return [token for token in _TOKEN.findall(line) if token[0] != "%"]


def _unquoted(token: str) -> str:
    if token[0] not in "'\"":
        return token
    return re.sub(r"\\(.)", lambda match: _ESCAPES.get(match[1], match[1]), token[1:-1])


def _read_header(lines: Iterator[tuple[int, str]], path: Path) -> list[_Attribute]:
    """Read the lines up to `@data`, and return the attributes that they declare."""
    attributes: list[_Attribute] = []
    in_relational = False
    for number, line in lines:
        tokens = _tokens(line)
        if not tokens:
            continue
        keyword = tokens[0].lower()
        if keyword == "@data":
            break
        if keyword == "@attribute" and in_relational:
            attributes[-1].width += 1
        elif keyword == "@attribute" and len(tokens) > 2:
            attributes.append(_parse_attribute(tokens))
            in_relational = attributes[-1].kind == "relational"
        elif keyword == "@end":
            in_relational = False
        elif keyword != "@relation":
            raise InputError(f"{path}, line {number}: {quoted(line)} is no line of an ARFF header.")
    return attributes


def _parse_attribute(tokens: list[str]) -> _Attribute:
    """Parse `@attribute NAME KIND`, or `@attribute NAME {A, B}`."""
    _, name, kind, *rest = tokens
    if kind == "{":
        return _Attribute(_unquoted(name), "nominal", [_unquoted(value) for value in rest[:-1]])
    return _Attribute(_unquoted(name), kind.lower())


def _find_roles(attributes: list[_Attribute], path: Path) -> tuple[int | None, list[int]]:
    """Return the position of the class, and those of the attributes with the values."""
    names = [attribute.name for attribute in attributes]
    nominal = _positions_of(attributes, ("nominal",))
    label = nominal[0] if len(nominal) == 1 else LABEL.find(names)
    relational = _positions_of(attributes, ("relational",), besides=label)
    values = relational or _positions_of(attributes, _NUMERIC, besides=label)
    if not values or len(relational) > 1 or (nominal and label is None):
        raise InputError(f"{path} needs numeric attributes or one relational one, and one that is the class.")

    label_name = "none" if label is None else quoted(names[label])
    roles = f"label = {label_name}, values from {quoted(names[values[0]])} on"
    used = {label, *values}
    if unused := [name for position, name in enumerate(names) if position not in used]:
        roles += f"; not used: {examples(unused)}"
    log.info("%s: %s.", path, roles)
    return label, values


def _positions_of(attributes: list[_Attribute], kinds: tuple[str, ...], besides: int | None = None) -> list[int]:
    """Return the positions of the attributes of these kinds, without any that only numbers the rows."""
    return [
        position
        for position, attribute in enumerate(attributes)
        if attribute.kind in kinds and position != besides and not ROW_NUMBERS.fullmatch(attribute.name)
    ]


def _parse_row(line: str, attributes: list[_Attribute]) -> list[str]:
    """Return a row's values. One that a sparse row leaves out is 0, or the first class."""
    tokens = _tokens(line)
    if tokens[-3:-2] == ["{"] and tokens[-1] == "}":  # the instance's weight
        del tokens[-3:]
    if tokens[0] != "{":
        if len(tokens) != len(attributes):
            raise ValueError(f"it has {len(tokens)} values for {len(attributes)}")
        return [*map(_unquoted, tokens)]
    row = [attribute.values[0] if attribute.values else "0" for attribute in attributes]
    positions = tokens[1:-1:2]
    if tokens[-1] != "}" or not all(map(str.isdecimal, positions)):
        raise ValueError("a sparse row is {POSITION VALUE, …}")
    for position, token in zip(positions, tokens[2:-1:2], strict=True):
        row[int(position)] = _unquoted(token)
    return row


def _parse_label(cell: str, attribute: _Attribute) -> str | None:
    if cell == "?":
        return None
    if attribute.values and cell not in attribute.values:
        raise ValueError(f"{quoted(cell)} is none of the declared classes")
    return cell


def _parse_steps(cells: list[str], attribute: _Attribute) -> np.ndarray:
    """Return [steps, features]. The one cell of a relational attribute has a line for each feature."""
    features = [cells]
    if attribute.kind == "relational":
        features = [_tokens(line) for line in cells[0].strip().split("\n")]
        if any(len(feature) != attribute.width for feature in features):
            raise ValueError(f"a series does not have {attribute.width} values")
    values = [["nan" if cell == "?" else cell for cell in feature] for feature in features]
    return np.array(values, dtype=np.float64).T
