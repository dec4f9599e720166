"""Learning from few labelled lines: they are repeated, and rendered ones come before and beside them."""

from collections import Counter
from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, cast
from unicodedata import normalize

import numpy as np
import pyarrow as pa
from PIL import Image

from ocr_crnn.data import Lines, TextLines
from ocr_crnn.io.fonts import find_fonts
from ocr_crnn.io.images import frames_needed, prepare
from ocr_crnn.io.render import Renderer
from oomkit.data import Parts
from oomkit.data.batching import Loader
from oomkit.data.fingerprint import Content
from oomkit.data.module import PathArgument
from oomkit.data.text import text_lines
from oomkit.support.messages import InputError, examples, log

_RENDERED_FIRST = 6400  # lines, unless the run is short
_RENDERED_BESIDE = 0.5  # the share of the lines that are rendered, once the real ones have come in
_FIRST_LENGTH = 20  # symbols, of the lines before that. Short ones are cheap, and leave CTC's plateau sooner.
_MAX_RENDER_TEXT = 100_000  # lines of data.render_text that are used


@dataclass
class FewLines(Lines):
    """Repeats a small set within an epoch, and puts rendered lines in the place of some, and at first of all."""

    repeats: int = 1
    renderer: Renderer | None = None
    rendered_first: int = 0  # lines, before any real one

    def __post_init__(self) -> None:
        super().__post_init__()
        self.lengths = np.tile(self.table["width"].to_numpy(), self.repeats)
        self._is_early = False

    def __len__(self) -> int:
        return len(self.table) * self.repeats

    def after(self, seen: int) -> "FewLines":
        own = copy(self)
        own._is_early = seen < self.rendered_first
        return own

    def line(self, index: int, rng: np.random.Generator) -> tuple[np.ndarray, str]:
        index %= len(self.table)
        rendered = None
        if self.renderer and (self._is_early or rng.random() < _RENDERED_BESIDE):
            rendered = self._render_like(index, self.renderer, rng)
        return rendered or super().line(index, rng)

    def _render_like(self, index: int, renderer: Renderer, rng: np.random.Generator) -> tuple[np.ndarray, str] | None:
        """Render a line as long as a real one. It is no wider, since its batch was chosen by that one's width."""
        (row,) = self.table.slice(index, 1).to_pylist()
        length = min(len(row["text"]), _FIRST_LENGTH) if self._is_early else len(row["text"])
        rendered = renderer.line(length, " " in self.classes, rng)
        if not rendered:
            return None
        image, text = rendered
        height = self.assets.height
        room_for_text = 4 * frames_needed(text) + 9
        natural_width = int(self.assets.stretch * image.width * height) // image.height
        width = max(min(natural_width, row["width"]), room_for_text)
        return prepare(image.resize((width, height), Image.Resampling.BILINEAR), height, self.assets.channels), text


class FewTextLines(TextLines):
    """`TextLines` that make the most of a small set. Any of its own settings selects it.

    Args:
        *files: `train`, `val` and `test`.
        epoch_lines: a smaller set is repeated within an epoch, up to this many lines.
        rendered_lines: how many to draw before the real ones, after which half are. None: only if those are few.
        fonts: a font or a folder of them to draw with. By default, those that are installed.
        render_text: a file of more text to draw, beside the labels' words.
        **settings: those of `TextLines`.
    """

    def __init__(
        self,
        *files: Any,
        epoch_lines: int = 0,
        rendered_lines: int | None = 0,
        fonts: PathArgument = None,
        render_text: PathArgument = None,
        **settings: Any,
    ) -> None:
        super().__init__(*files, **settings)
        self.epoch_lines = epoch_lines
        self.rendered_lines = rendered_lines
        self.fonts = self.path_of(fonts)
        self.render_text = self.path_of(render_text)

    def symbols_to_learn(self, train: pa.Table) -> set[str]:
        return super().symbols_to_learn(train) | set("".join(self._more_text))

    def fingerprinted(self, parts: Parts[pa.Table]) -> Iterator[Content]:
        yield from super().fingerprinted(parts)
        yield self._more_text  # whose symbols are in the alphabet

    def complete_splits(self, parts: Parts[pa.Table]) -> None:
        repeats = max(self.epoch_lines // len(parts.train), 1) if self.train else 1
        renderer = self._renderer(parts.train, is_few=repeats > 1)
        if renderer or repeats > 1:
            self.splits["train"] = FewLines(parts.train, self.load_image, self.assets, self.augment, repeats, renderer)

    def train_dataloader(self) -> Loader:
        lines = self.splits["train"]
        if isinstance(lines, FewLines):
            lines.rendered_first = self._rendered_first(len(lines))
        return super().train_dataloader()

    def _rendered_first(self, epoch: int) -> int:
        """Return how many rendered lines come first. A part of a short run is left for the real ones."""
        wanted = self.rendered_lines or (0 if self.earlier else _RENDERED_FIRST)
        trainer = self.trainer
        if not trainer:
            return wanted
        by_epochs = (trainer.max_epochs or 0) * epoch
        by_steps = trainer.max_steps * self.batch_size * trainer.world_size * trainer.accumulate_grad_batches
        thirds = 2 if self.rendered_lines else 1
        most = min((limit * thirds // 3 for limit in (by_epochs, by_steps) if limit > 0), default=wanted)
        if most < (self.rendered_lines or 0):
            log.warning("The run is too short for data.rendered_lines, so only %d come first.", most)
        return min(wanted, most)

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

    def _renderer(self, train: pa.Table, is_few: bool) -> Renderer | None:
        """Return what draws lines, if that is asked for, or if it is left open and the real ones are few."""
        is_asked = bool(self.rendered_lines or self.fonts or self.render_text)
        if self.rendered_lines == 0 and is_asked:
            raise InputError("data.fonts and data.render_text are for rendered lines. Set data.rendered_lines too.")
        is_needed = self.rendered_lines is None and is_few and not self.earlier
        if not (is_asked or is_needed):
            return None
        texts = [*train["text"].to_pylist(), *self._more_text]
        fonts = find_fonts(self.fonts, Counter("".join(texts)))
        renderer = Renderer(fonts, texts, self._held_out_texts(), self.bidi)
        if not renderer.symbols:
            problem = "No lines can be rendered, as no font has the labels' symbols or all their texts are held out."
            if is_asked:
                raise InputError(f"{problem} Give a font in data.fonts, or other text in data.render_text.")
            log.warning("%s", problem)
            return None
        log.info("Lines are rendered in %d font(s), before and beside the real ones.", len(fonts))
        if lacking := sorted(set(self.assets.alphabet) - {" ", *renderer.symbols}):
            log.info("These symbols are not rendered: %s", examples(lacking, 200))
        return renderer

    def _held_out_texts(self) -> list[str]:
        tables = [cast(Lines, lines).table for split, lines in self.splits.items() if split != "train"]
        return [text for table in tables for text in table["text"].to_pylist()]
