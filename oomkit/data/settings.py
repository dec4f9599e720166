"""The settings that every reader takes."""

from typing import NamedTuple

from oomkit.data.columns import Columns


class Settings(NamedTuple):
    """The user's settings for reading files. `read_table` describes each."""

    columns: Columns | None = None  # the roles' names or positions
    encoding: str | None = None
    header: bool | None = None
    prefix: str = "data."  # of those keys; `predict` has none
    skip_bad: bool = False
    layout: str | None = None
    time_format: str | None = None
    sanity_checks: bool = True
    ignore: Columns | None = None  # columns to leave out, where all others are used
    features_per_step: int | None = None  # of a row that holds a whole sequence
    separator: str | None = None  # set by a format that has its own
    trained_columns: Columns | None = None  # the training file's, for a file that has them, if `columns` is unset
    is_predicting: bool = False  # whether the file is an input of `predict`
    settled: frozenset[str] = frozenset()  # the keys of `Undecided` choices for which a trial may take any answer

    @property
    def checks_plausibility(self) -> bool:
        """Tell whether unlikely data is refused. `predict` learns nothing from its input, and takes what it gets."""
        return self.sanity_checks and not self.is_predicting
