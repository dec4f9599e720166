"""What `.ts` and ARFF files share: a sequence on each line after `@data`."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa

from cluster_lstm.io.series import Series, joined
from oomkit.data.damage import leave_out


@dataclass
class Records:
    """The sequences that have been read from a file so far, and its bad lines."""

    path: Path
    lines: list[int] = field(default_factory=list)
    sequences: list[np.ndarray] = field(default_factory=list)  # each is [steps, features]
    labels: list[str | None] = field(default_factory=list)
    problems: dict[int, str] = field(default_factory=dict)  # by line

    def add(self, line: int, steps: np.ndarray, label: str | None) -> None:
        self.lines.append(line)
        self.sequences.append(steps)
        self.labels.append(label)

    def fits(self, steps: np.ndarray) -> bool:
        """Tell whether a sequence has as many features as those before it."""
        return not self.sequences or steps.shape[1] == self.sequences[0].shape[1]

    def where(self, row: int) -> str:
        return f"{self.path}, line {self.lines[row]}"

    def report_problems(self, skip_bad: bool) -> None:
        """Refuse the bad lines, or with `skip_bad` log them."""
        if self.problems:
            bad = list(self.problems)
            first = f"{self.path}, line {bad[0]}: {self.problems[bad[0]]}"
            leave_out(first, bad, len(bad) + len(self.lines), skip_bad)

    def to_series(self, missing: str | None) -> Series:
        """Join the sequences. They have labels only if all of them have one."""
        labels = None if None in self.labels else pa.array(self.labels, pa.large_string())
        return joined(self.sequences, labels, missing, self.where)
