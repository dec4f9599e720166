"""What long and wide tables share: the usual headers, and numbers with gaps."""

import re
from dataclasses import replace

import numpy as np
import pyarrow.compute as pc

from oomkit.data import Role, Table

ROW_NUMBERS = re.compile(r"|id|index|row_?id|Unnamed: \d+|__index_level_\d+__", re.IGNORECASE)  # are no features
SEQUENCE = Role("sequence", "seq series sample instance case id index")
LABEL = Role("label", "class target y", optional=True)
GAP = r"^(|\?|nan|na|n/a|null)$"


def value_columns(table: Table) -> list[str]:
    """Return the names of the spare columns, without those that only number the rows."""
    return [name for name in table.spare if not ROW_NUMBERS.fullmatch(name)]


def numbers(table: Table, roles: list[str], cure: str) -> np.ndarray:
    """Return [rows, roles], with NaN for a gap."""
    values = np.empty((len(table), len(roles)), dtype=np.float32)
    for target, role in zip(values.T, roles, strict=True):
        is_gap = pc.match_substring_regex(table.columns[role], GAP, ignore_case=True)
        with_zeros = replace(table, columns={role: pc.if_else(is_gap, "0", table.columns[role])})
        target[:] = with_zeros.numbers(role, cure)
        target[is_gap.to_numpy(zero_copy_only=False)] = np.nan
    return values
