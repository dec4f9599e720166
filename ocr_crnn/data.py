"""From labelled images, or the generator, to the lines of training, validation and a test."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any, cast
from unicodedata import normalize
from zlib import crc32

import numpy as np
import pyarrow as pa
from PIL import Image

from ocr_crnn.io.files import list_labelled
from ocr_crnn.io.fonts import find_fonts
from ocr_crnn.io.generate import draw_text, generate_texts, natural_width
from ocr_crnn.io.images import frames_needed, frames_of, prepared_width, read_image
from ocr_crnn.io.lists import Entry
from ocr_crnn.io.render import Renderer
from ocr_crnn.samples import Assets, FewLines, Lines
from oomkit.data import DataModule, Parts, digests
from oomkit.data.batching import Loader
from oomkit.data.fingerprint import Content
from oomkit.data.module import PathArgument
from oomkit.data.text import text_lines
from oomkit.support.console import track
from oomkit.support.messages import InputError, examples, log, quoted

_RENDERED_FIRST = 6400  # lines, unless the run is short
_MAX_RENDER_TEXT = 100_000  # lines of data.render_text that are used
_MAX_NAMED = 20
_VERSION = re.compile(r"(?<=.)\.[a-z]{3}$")  # as in a.bin.png and a.nrm.png
Row = tuple[str, str, str, int, int, bytes]  # name, source, text, prepared width, and two digests of the pixels


class TextLines(DataModule[pa.Table]):
    """Reads images of single lines with their texts, or draws them."""

    assets_type = Assets
    usual_val_fraction, usual_min_val = 0.05, 10
    assets: Assets
    earlier: Assets | None

    def __init__(
        self,
        *args: Any,
        labels: PathArgument = None,
        height: int = 32,
        channels: int = 3,
        augment: float = 0.0,
        bidi: bool = True,
        epoch_lines: int = 0,
        rendered_lines: int | None = 0,
        fonts: PathArgument = None,
        render_text: PathArgument = None,
        batch_size: int = 8,
        **settings: Any,
    ) -> None:
        super().__init__(*args, batch_size=batch_size, **settings)
        self.labels, self.augment = self.path_of(labels), augment
        self.height, self.channels, self.bidi = height, channels, bidi
        self.epoch_lines, self.rendered_lines = epoch_lines, rendered_lines
        self.fonts, self.render_text = self.path_of(fonts), self.path_of(render_text)
        self._load: Callable[[str], Image.Image] = _from_file

    def load_rows(self, path: Path, split: str) -> pa.Table:
        """Decode every image once, so that no bad one turns up in the middle of training."""
        rows, problems = [], []
        for entry in track(list_labelled(path, self.labels, self.reading, self.found), "checking"):
            try:
                rows.append(self._checked(entry, must_fit=split == "train"))
            except InputError as error:
                problems.append(str(error))
        if problems:
            named = "".join(f"\n  {problem}" for problem in problems[:_MAX_NAMED])
            named += f"\n  ... and {len(problems) - _MAX_NAMED} more" * (len(problems) > _MAX_NAMED)
            if not self.reading.skip_bad or not rows:
                cure = "Mend or remove them, or set data.skip_bad=true to go on without them."
                raise InputError(f"{path}: {len(problems)} image(s) cannot be used.{named}\n{cure}")
            log.warning("%s: skipping %d image(s).%s", path, len(problems), named)
        return _table(rows)

    def _checked(self, entry: Entry, must_fit: bool) -> Row:
        if not str(entry.path).isprintable():
            raise InputError(f"{quoted(entry.path.name)} has a name that is not valid text. Rename it.")
        image = read_image(entry.path)
        width = prepared_width(image, self.height)
        if not entry.text:
            raise InputError(f"{entry.path} has no label.")
        if "\n" in entry.text:
            raise InputError(f"{entry.path} has a label of several lines, but an image holds one.")
        if must_fit and (needed := frames_needed(entry.text)) > frames_of(width):
            raise InputError(
                f"{entry.path} is too narrow for its label {quoted(entry.text)}, which needs {needed} frames "
                f"and gets {frames_of(width)}. Check the label, crop the image closer, or raise data.height."
            )
        return (
            entry.name,
            str(entry.path),
            entry.text,
            width,
            crc32(pixels := image.tobytes()),
            digests([pixels]).tobytes(),
        )

    def generate(self) -> tuple[pa.Table, pa.Table]:
        sizes: dict[str, Any] = {"train": 500, "val": 100, "symbols": 10, "longest": 6, "width": None} | self.generated
        rows = []
        for number, text in enumerate(
            generate_texts(sizes["train"] + sizes["val"], sizes["symbols"], sizes["longest"], self.seed)
        ):
            source = f"{number} {text}"  # which is all that the drawing depends on
            width = round((sizes["width"] or natural_width(text)) * self.height / 50)
            rows.append((f"generated {number}", source, text, width, 0, digests([source]).tobytes()))
        self._load = partial(_drawn, sizes["width"])
        return _table(rows[: sizes["train"]]), _table(rows[sizes["train"] :])

    def row_keys(self, rows: pa.Table) -> np.ndarray:
        """Return [lines, 3] keys. Copies have the same pixels, or one text and one name but for its endings.

        `a.png` goes with `a.bin.png` in its own folder only. Two such marked versions go together wherever they are.
        """
        in_folder, anywhere = [], []
        for source, text in zip(rows["source"].to_pylist(), rows["text"].to_pylist(), strict=True):
            path = Path(source)
            name = _VERSION.sub("", path.stem)
            in_folder.append(f"{path.parent / name}\n{text}")
            anywhere.append(in_folder[-1] if name == path.stem else f"{name}\n{text}")
        pixels = np.frombuffer(b"".join(rows["digest"].to_pylist()), "<u8")
        return np.stack([pixels, digests(in_folder), digests(anywhere)], axis=1)

    def make_assets(self, parts: Parts[pa.Table]) -> Assets:
        earlier = self.earlier.alphabet if self.earlier else []
        symbols = _symbols(parts.given_train) | set("".join(self._more_text))
        return Assets(earlier + sorted(symbols - set(earlier)), self.height, self.channels, self.bidi)

    def make_samples(self, rows: pa.Table, split: str) -> Lines:
        if unknown := self._unknown_symbols(rows):
            log.warning("Symbols that only the %s set has, which count as errors: %s", split, examples(unknown, 200))
        return Lines(rows, self._load, self.assets, self.augment if split == "train" else 0)

    def _unknown_symbols(self, rows: pa.Table) -> list[str]:
        return sorted(_symbols(rows) - set(self.assets.alphabet))

    def complete_splits(self, parts: Parts[pa.Table]) -> None:
        """Repeat a small training set within an epoch, and add rendered lines to it."""
        repeats = max(self.epoch_lines // len(parts.train), 1) if self.train else 1
        held_out = [cast(Lines, lines).table for split, lines in self.splits.items() if split != "train"]
        renderer = self._renderer(parts.train, held_out, is_few=repeats > 1)
        if renderer or repeats > 1:
            self.splits["train"] = FewLines(parts.train, self._load, self.assets, self.augment, repeats, renderer)

    def fingerprinted(self, parts: Parts[pa.Table]) -> Iterator[Content]:
        for rows in (parts.train, parts.val):
            if rows is not None:
                yield from (rows["text"].combine_chunks(), rows["checksum"].to_numpy())
        yield self._more_text  # whose symbols are in the alphabet

    def describe(self, parts: Parts[pa.Table]) -> None:
        given, alphabet = parts.given_train, self.assets.alphabet
        log.info("%s lines. The alphabet has %d symbols: %s", f"{len(given):,}", len(alphabet), "".join(alphabet[:200]))
        self.counts = {"images": len(given) + len(parts.given_val or ()), "symbols": len(alphabet)}
        self.examples = [
            f"{quoted(row['name'])}, at {row['width']} × {self.height}: {quoted(row['text'])}"
            for row in given[:: -(-len(given) // 3)].to_pylist()
        ]

    def count_test(self, rows: pa.Table, samples: Any) -> dict[str, int]:
        unknown = self._unknown_symbols(rows)
        return {"images": len(rows), "symbols": len(_symbols(rows)), "unknown_symbols": len(unknown)}

    def known_ids(self, rows: pa.Table) -> dict[str, np.ndarray]:
        assert self.earlier
        return {"symbols": np.array([symbol in self.earlier.alphabet for symbol in _symbols(rows)])}

    def train_dataloader(self) -> Loader:
        if isinstance(lines := self.splits["train"], FewLines):
            lines.rendered_first = self.rendered_lines or (0 if self.earlier else _RENDERED_FIRST)
            if self.trainer:  # a part of a short run is left for the real lines, however many are asked for
                steps = self.trainer.max_steps * self.batch_size * self.trainer.world_size
                limits = (self.trainer.max_epochs or 0) * len(lines), steps * self.trainer.accumulate_grad_batches
                thirds = 2 if self.rendered_lines else 1
                most = min((limit * thirds // 3 for limit in limits if limit > 0), default=lines.rendered_first)
                if most < (self.rendered_lines or 0):
                    log.warning("The run is too short for data.rendered_lines, so only %d come first.", most)
                lines.rendered_first = min(lines.rendered_first, most)
        return super().train_dataloader()

    @cached_property
    def _more_text(self) -> list[str]:
        """Return the lines of data.render_text, less the symbols that no font has."""
        if not self.render_text:
            return []
        read = islice(text_lines(self.render_text, self.reading.encoding), _MAX_RENDER_TEXT)
        lines = [" ".join(normalize("NFC", line).split()) for _, line in read]
        counts = Counter("".join(lines))
        lacking = set(counts).difference(*(font.symbols for font in find_fonts(self.fonts, counts)))
        if lacking >= set(counts) - {" "}:
            raise InputError(f"No font can draw most of {self.render_text}. Give one in data.fonts.")
        if lacking:
            log.warning("No font has these symbols of %s: %s", self.render_text, examples(sorted(lacking), 200))
        return [line.translate(dict.fromkeys(map(ord, lacking))) for line in lines]

    def _renderer(self, train: pa.Table, held_out: list[pa.Table], is_few: bool) -> Renderer | None:
        """Return what draws lines, if that is asked for, or if it is left open and the real ones are few."""
        is_asked = bool(self.rendered_lines or self.fonts or self.render_text)
        if self.rendered_lines == 0 and is_asked:
            raise InputError("data.fonts and data.render_text are for rendered lines. Set data.rendered_lines too.")
        if not (is_asked or (self.rendered_lines is None and is_few and not self.earlier)):
            return None
        texts = [*train["text"].to_pylist(), *self._more_text]
        banned = [text for table in held_out for text in table["text"].to_pylist()]
        fonts = find_fonts(self.fonts, Counter("".join(texts)))
        if not (renderer := Renderer(fonts, texts, banned, self.bidi)).symbols:
            problem = "No lines can be rendered, as no font has the labels' symbols or all their texts are held out."
            if is_asked:
                raise InputError(f"{problem} Give a font in data.fonts, or other text in data.render_text.")
            log.warning("%s", problem)
            return None
        lacking = sorted(set(self.assets.alphabet) - {" ", *renderer.symbols})
        log.info("Lines are rendered in %d font(s), before and beside the real ones.", len(fonts))
        if lacking:
            log.info("These symbols are not rendered: %s", examples(lacking, 200))
        return renderer


def _table(rows: list[Row]) -> pa.Table:
    return pa.table(
        list(map(list, zip(*rows, strict=True))), names=["name", "source", "text", "width", "checksum", "digest"]
    )


def _symbols(table: pa.Table) -> set[str]:
    return set("".join(table["text"].to_pylist()))


def _from_file(source: str) -> Image.Image:
    return read_image(Path(source))


def _drawn(width: int | None, source: str) -> Image.Image:
    seed, text = source.split(" ", 1)
    return draw_text(text, width, int(seed))
